"""Prompts of unequal length, lined up so that all rows end in the same column."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_optim.errors import require


class Prompts(NamedTuple):
    """`tokens` is `(rows, length)`, or `(rows, length, width)` for embeddings.

    Each row starts with `pads[row]` columns of padding. `context` has a row for each prompt.
    """

    tokens: Tensor
    pads: Tensor
    ragged: bool
    context: Mapping[str, Tensor]

    def pick(self, rows: Tensor | slice) -> "Prompts":
        pads = self.pads[rows]
        least, most = map(int, pads.aminmax())
        context = {name: value[rows] for name, value in self.context.items()}
        return Prompts(self.tokens[rows, least:], pads - least, least < most, context)

    def common_start(self) -> "Prompts":
        """As one row: the tokens that all rows begin with, short of any row's last."""
        rows, length = self.tokens.shape[:2]
        columns = torch.arange(length - int(self.pads.max()) - 1, device=self.pads.device)
        numbers = torch.arange(rows, device=columns.device)[:, None]
        starts = self.tokens[numbers, columns + self.pads[:, None]]
        same = (starts == starts[:1]).all((0, *range(2, starts.ndim)))
        return Prompts(starts[:1, : int(same.cumprod(0).sum())], 0 * self.pads[:1], False, {})


def padded(rows: Sequence[Sequence[int] | Tensor]) -> tuple[Tensor, Tensor]:
    """Tokens and their mask, padded on the right."""
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    require(
        bool(tensors) and all(row.ndim == 1 for row in tensors),
        "Prompts must be a list of token lists, even if there is only one.",
    )
    mask = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in tensors], True)
    return pad_sequence(tensors, batch_first=True), mask


def checked_mask(tokens: Tensor, mask: Tensor | None, context: Mapping[str, Tensor]) -> Tensor:
    """The mask as booleans, once it is known that the three fit together."""
    require(
        tokens.ndim == (3 if tokens.is_floating_point() else 2) and len(tokens) > 0,
        "Prompts must be token ids (rows, length) or embeddings (rows, length, width), with at "
        f"least one row. These are {tokens.dtype} {tuple(tokens.shape)}.",
    )
    mask = tokens.new_ones(tokens.shape[:2]) if mask is None else mask
    require(
        mask.shape == tokens.shape[:2],
        f"The attention mask is {tuple(mask.shape)}, and the prompts {tuple(tokens.shape[:2])}.",
    )
    for name, value in context.items():
        require(
            isinstance(value, Tensor) and value.shape[:1] == tokens.shape[:1],
            f"context[{name!r}] must be a tensor with a row for each of the {len(tokens)} prompts.",
        )
    mask = mask.bool()
    empty = (~mask.any(1)).nonzero().flatten().tolist()
    require(not empty, f"Prompts {empty[:5]} are empty. Give each at least a start token.")
    return mask


def lined_up(tokens: Tensor, mask: Tensor, context: Mapping[str, Tensor]) -> Prompts:
    """The padding may be anywhere, and hold anything."""
    lengths = mask.sum(1)
    shortest, longest = map(int, lengths.aminmax())
    pads = longest - lengths
    aligned = tokens.new_zeros(len(tokens), longest, *tokens.shape[2:])
    aligned[torch.arange(longest, device=tokens.device) >= pads[:, None]] = tokens[mask]
    return Prompts(aligned, pads, shortest < longest, context)
