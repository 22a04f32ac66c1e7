"""A GPT: pretraining, chat fine-tuning and generation."""

from lit_optim.errors import import_extra

import_extra("tokenizers", "gpt")

from lit_optim.models.gpt.data import ChatData, TextData  # noqa: E402
from lit_optim.models.gpt.module import GPT  # noqa: E402

__all__ = ["GPT", "ChatData", "TextData"]
