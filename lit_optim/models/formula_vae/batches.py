"""Formulas as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_optim.models.formula_vae.descriptors import (
    DESCRIPTORS,
    TABLE_SHAPE,
    describe,
    element_table,
)
from lit_optim.models.formula_vae.formulas import ATOMIC_NUMBERS, MAX_TOKENS, SLOTS, Formula
from lit_optim.training.batches import IGNORED_LABEL

ROWS_AT_ONCE = 4096


class Sample(NamedTuple):
    """`tc` is in kelvin, or NaN. `line` is its place in its file."""

    formula: Formula
    tc: float
    line: int = 0


class Batch(NamedTuple):
    """`elements` and `amounts` are `(rows, 12)`, with zeros in empty slots.

    `numbers` holds the standardised Tc and then the descriptors. `labels` run through END, and
    `mean_length` is their mean length over the whole data set.
    """

    elements: Tensor
    amounts: Tensor
    numbers: Tensor
    labels: Tensor
    line: Tensor
    mean_length: float


def select(whole: Batch, rows: Tensor) -> Batch:
    """Row -1 is a filler, with no labels."""
    elements, amounts, numbers, labels, line = (x[rows] for x in whole[:5])
    labels = labels[:, : int((labels >= 0).sum(1).max())]
    labels[rows < 0], line[rows < 0] = IGNORED_LABEL, -1
    return Batch(elements, amounts, numbers, labels, line, whole.mean_length)


def mole_fractions(amounts: Tensor) -> Tensor:
    return amounts / amounts.sum(1, keepdim=True)


class Featurizer(nn.Module):
    """The element data and the training rows' statistics, which travel with the weights."""

    table: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(TABLE_SHAPE))
        self.register_buffer("mean", torch.zeros(1 + DESCRIPTORS))
        self.register_buffer("deviation", torch.ones(1 + DESCRIPTORS))

    def fit(self, samples: Sequence[Sample]) -> None:
        self.table.copy_(element_table())
        numbers = self._raw(samples)[2].double()
        mean = numbers.nanmean(0)
        deviation = (numbers - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean.nan_to_num())
        self.deviation.copy_(deviation.where(deviation > 1e-5 * mean.abs(), 1))  # else constant

    def forward(self, samples: Sequence[Sample]) -> Batch:
        """On the CPU. An unknown Tc becomes the training rows' mean."""
        elements, amounts, numbers = self._raw(samples)
        numbers = self.standardized(numbers)
        labels = np.full((len(samples), MAX_TOKENS - 1), IGNORED_LABEL, np.int64)
        for row, sample in zip(labels, samples, strict=True):
            tokens = sample.formula.tokens()
            row[: len(tokens)] = tokens
        line, length = torch.tensor([x.line for x in samples]), (labels >= 0).sum(1).mean()
        return Batch(elements, amounts, numbers, torch.from_numpy(labels), line, float(length))

    def standardized(self, numbers: Tensor) -> Tensor:
        return ((numbers - self.mean.cpu()) / self.deviation.cpu()).nan_to_num()

    def kelvin(self, tc: Tensor) -> Tensor:
        return tc * self.deviation[0] + self.mean[0]

    def _raw(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor, Tensor]:
        slots = np.zeros((2, len(samples), SLOTS), np.float32)
        terms = [term for sample in samples for term in sample.formula.terms]
        filled = np.arange(SLOTS) < np.array([[len(sample.formula.terms)] for sample in samples])
        slots[0, filled] = [ATOMIC_NUMBERS[symbol] for symbol, _ in terms]
        slots[1, filled] = [amount.numerator / amount.denominator for _, amount in terms]
        elements, amounts = torch.from_numpy(slots[0]).long(), torch.from_numpy(slots[1])
        pieces = (x.split(ROWS_AT_ONCE) for x in (elements, mole_fractions(amounts)))
        descriptors = [describe(self.table.cpu(), *piece) for piece in zip(*pieces, strict=True)]
        tc = torch.tensor([[sample.tc] for sample in samples], dtype=torch.float32)
        return elements, amounts, torch.cat([tc, torch.cat(descriptors)], 1)
