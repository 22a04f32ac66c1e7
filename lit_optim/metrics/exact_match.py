"""Whole sequences, right or wrong."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lit_optim.errors import require
from lit_optim.training.batches import IGNORED_LABEL


def through_stop(tokens: Tensor, counted: Tensor, stop_tokens: Sequence[int]) -> Tensor:
    """`counted`, up to and including each row's first stop token in it."""
    stops = torch.zeros_like(counted)
    for stop in stop_tokens:
        stops |= counted & (tokens == stop)
    return counted & (stops.cumsum(1) == stops)


def token_errors(
    predicted: Tensor, target: Tensor, counted: Tensor, stop_tokens: Sequence[int] = ()
) -> Tensor:
    """For each row, how many counted tokens are wrong, missing, or behind an early stop."""
    predicted = F.pad(predicted, (0, target.shape[1] - predicted.shape[1]), value=IGNORED_LABEL)
    right = (predicted == target) & through_stop(predicted, counted, stop_tokens)
    return (counted & ~right).sum(1)


class SequenceExactMatch(Metric):
    """The share of rows that are right in every token, through the target's stop token.

    `compute` gives that share as `exact_match`, and the numbers of rows with `errors_1`, `errors_2`
    and `errors_3_or_more` wrong tokens. Rows whose target is all padding are left out.

    >>> metric = SequenceExactMatch(stop_tokens=2)
    >>> predicted, target = torch.tensor([[5, 2, 7], [5, 6, 2]]), torch.tensor([[5, 2, 0]] * 2)
    >>> metric(predicted, target)["exact_match"]
    tensor(0.5000)

    Args:
        stop_tokens: Whatever follows the first of these is padding.
        pad_token: Targets with this value are padding, as those of -100 always are.
        kwargs: As for any torchmetrics class.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    rows_by_errors: Tensor

    def __init__(
        self, stop_tokens: int | Sequence[int] = (), pad_token: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.stop_tokens = [stop_tokens] if isinstance(stop_tokens, int) else list(stop_tokens)
        self.pad_token = pad_token
        self.add_state("rows_by_errors", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, target: Tensor) -> None:
        """Tokens `(rows, length)`, whose lengths may differ. `predicted` may also be logits."""
        predicted = predicted.argmax(-1) if predicted.ndim == 3 else predicted
        require(
            predicted.ndim == target.ndim == 2 and len(predicted) == len(target),
            f"Predictions {tuple(predicted.shape)} and targets {tuple(target.shape)} must both be "
            "(rows, length).",
        )
        counted = target != IGNORED_LABEL
        if self.pad_token is not None and self.pad_token not in self.stop_tokens:
            counted &= target != self.pad_token
        counted = through_stop(target, counted, self.stop_tokens)
        errors = token_errors(predicted, target, counted, self.stop_tokens)
        self.rows_by_errors.index_add_(0, errors.clamp(max=3), counted.any(1).long())

    def compute(self) -> dict[str, Tensor]:
        exact, *wrong = self.rows_by_errors.float()
        names = ("errors_1", "errors_2", "errors_3_or_more")
        share = exact / self.rows_by_errors.sum()
        return {"exact_match": share, **dict(zip(names, wrong, strict=True))}
