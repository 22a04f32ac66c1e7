"""A split that has been tokenized once, and the batches that are cut from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_optim.models.latent_prompt.examples import Example
from lit_optim.models.latent_prompt.template import Tokens
from lit_optim.training.batches import IGNORED_LABEL

FIRST_TOKENS = 4  # of an answer, which get the teacher's distribution and more weight


class Targets(NamedTuple):
    """For one language model. The counts are known here, so a step never waits for the device."""

    answers: Tensor  # (rows, longest), through the stop token, then IGNORED_LABEL
    teacher: Tensor | None  # (rows, up to FIRST_TOKENS, width), its final hidden states
    tokens: int  # in all answers
    first_tokens: int  # among the FIRST_TOKENS of each


class Batch(NamedTuple):
    text: Tensor  # (rows, length) bytes, or (rows, length, width) states of the text encoder
    mask: Tensor  # (rows, length), False on padding
    rows: Tensor  # (rows,), in the split; -1 for one that only evens out the ranks
    targets: list[Targets]


@dataclass
class Split:
    """`tokens` and `teachers` have a list for each language model."""

    examples: list[Example]
    texts: list[Tensor]
    tokens: list[list[Tokens]]
    teachers: list[list[Tensor]] | None = None

    def batch(self, rows: Tensor) -> Batch:
        numbers = rows.tolist()
        texts = [self.texts[n] for n in numbers]
        text = pad_sequence(texts, batch_first=True)
        mask = torch.arange(text.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
        targets = [self._targets(model, numbers) for model in range(len(self.tokens))]
        return Batch(text if text.is_floating_point() else text.int(), mask, rows, targets)

    def _targets(self, model: int, numbers: list[int]) -> Targets:
        rows = [torch.tensor(self.tokens[model][n].answer) for n in numbers]
        answers = pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL)
        teacher = None
        if self.teachers:
            teacher = pad_sequence([self.teachers[model][n] for n in numbers], batch_first=True)
        real = answers != IGNORED_LABEL
        return Targets(answers, teacher, int(real.sum()), int(real[:, :FIRST_TOKENS].sum()))
