"""From cached tokens to batches: windows of running text, and packed conversations."""

import bisect
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_optim.models.gpt.store import Tokens
from lit_optim.training.batches import IGNORED_LABEL
from lit_optim.training.loading import seeded_generator, shuffled_rows


class Batch(NamedTuple):
    """The tensors are `(rows, length)`. Each target is the token that follows its input.

    Args:
        positions: For packed rows, each token's place in its own conversation.
        supervised: How many targets are not ignored.
        per_row: The mean of that over the rows of the whole optimizer step, on all ranks.
    """

    input_ids: Tensor
    targets: Tensor
    positions: Tensor | None
    supervised: int
    per_row: float


class Windows:
    """Rows of `length` tokens from `start` to `stop`."""

    def __init__(self, tokens: Tokens, start: int, stop: int, length: int) -> None:
        self.tokens, self.start, self.size, self.length = tokens, start, stop - start, length

    def __len__(self) -> int:
        return -(-(self.size - 1) // self.length)

    def in_order(self, rows: Tensor) -> Batch:
        """Every target once. Row -1 is empty."""
        places = self._places(rows * self.length)
        counted = (places[:, 1:] < self.size) & (rows[:, None] >= 0)
        return self._batch(places, counted)

    def shuffled(self, seed: int, first: int, size: int) -> Batch:
        """Rows of an endless stream. Each lap has its own order, and cuts the text elsewhere."""
        laps = (torch.arange(first, first + size) // len(self)).tolist()
        shifts = {
            lap: int(torch.randint(self.length, (), generator=seeded_generator(seed, lap, 1)))
            for lap in set(laps)
        }
        starts = shuffled_rows(len(self), seed, first, size) * self.length
        places = self._places(starts + torch.tensor([shifts[lap] for lap in laps]))
        return self._batch(places, torch.ones(size, self.length, dtype=torch.bool))

    def _places(self, starts: Tensor) -> Tensor:
        return starts[:, None] + torch.arange(self.length + 1)

    def _batch(self, places: Tensor, counted: Tensor) -> Batch:
        stored = self.tokens.array[(self.start + places % self.size).numpy()]
        tokens = torch.from_numpy(stored.astype(np.int64))
        targets = tokens[:, 1:].where(counted, IGNORED_LABEL)
        return Batch(tokens[:, :-1].contiguous(), targets, None, int(counted.sum()), self.length)


def best_fit(sizes: list[int], capacity: int) -> list[list[int]]:
    """Rows of item numbers: the largest item first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    waiting: dict[int, list[list[int]]] = {}  # rows by their free room
    rooms: list[int] = []  # its keys, in order
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        if (place := bisect.bisect_left(rooms, sizes[item])) == len(rooms):
            room, row = capacity, []  # type: ignore[var-annotated]
            rows.append(row)
        else:
            row = waiting[room := rooms[place]].pop()
            if not waiting[room]:
                del waiting[rooms.pop(place)]
        row.append(item)
        if (room := room - sizes[item]) not in waiting:
            bisect.insort(rooms, room)
        waiting.setdefault(room, []).append(row)
    return rows


def conversation_spans(tokens: Tokens, bos: int) -> np.ndarray:
    """For each conversation: its start, its number of inputs and its number of targets."""
    starts = np.flatnonzero(tokens.array == bos)
    sizes = np.diff(starts, append=len(tokens.array)) - 1  # the last token is no input
    return np.stack([starts, sizes, np.add.reduceat(tokens.array < 0, starts, dtype=np.int64)], 1)


class Packed:
    """Whole conversations, several to a row of `length` tokens."""

    def __init__(self, tokens: Tokens, spans: np.ndarray, length: int) -> None:
        self.tokens, self.spans, self.length = tokens, spans, length
        self.rows = best_fit(spans[:, 1].tolist(), length)
        # Row -1 is empty.
        self.supervised = torch.tensor([*(spans[row, 2].sum() for row in self.rows), 0])

    def __len__(self) -> int:
        return len(self.rows)

    def in_order(self, rows: Tensor, per_row: float = 1.0) -> Batch:
        inputs, positions = np.zeros((2, len(rows), self.length), np.int64)
        targets = np.full_like(inputs, IGNORED_LABEL)
        for place, row in enumerate(rows.tolist()):
            column = 0
            for start, size, _ in self.spans[self.rows[row] if row >= 0 else []]:
                stored, part = (
                    self.tokens.array[start : start + size + 1],
                    slice(column, column + size),
                )
                inputs[place, part] = np.maximum(stored, ~stored)[:-1]
                targets[place, part] = np.where(stored < 0, ~stored, IGNORED_LABEL)[1:]
                positions[place, part] = np.arange(size)
                column += size
        tensors = map(torch.from_numpy, (inputs, targets, positions.astype(np.int32)))
        return Batch(*tensors, int(self.supervised[rows].sum()), per_row)  # type: ignore[call-arg,arg-type]

    def steps(self, step_rows: int) -> int:
        return -(-len(self) // step_rows)

    def shuffled(self, seed: int, size: int, step_batches: int, number: int, step: int) -> Batch:
        """Every row once in an epoch, shared evenly among its steps. Empty rows fill them up."""
        step_rows, part = size * step_batches, number % step_batches
        epoch, step = divmod(step, steps := self.steps(step_rows))
        first, last = (len(self) * n // steps for n in (step, step + 1))
        rows = torch.full((step_rows,), -1)
        rows[: last - first] = shuffled_rows(
            len(self), seed, epoch * len(self) + first, last - first
        )
        per_row = max(1, int(self.supervised[rows].sum())) / step_rows
        return self.in_order(rows[part * size : (part + 1) * size], per_row)
