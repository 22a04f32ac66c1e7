"""One encoder that compresses a prompt into a few vectors, for any number of frozen models."""

from lit_optim.models.latent_prompt.data import QuestionData
from lit_optim.models.latent_prompt.module import LatentPrompt

__all__ = ["LatentPrompt", "QuestionData"]
