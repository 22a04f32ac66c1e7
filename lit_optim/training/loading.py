"""Loaders whose every batch is a pure function of its number, the seed and the rank.

Nothing about them needs saving: a resumed Trainer knows how many batches it has seen, and workers
can build any batch in any order.
"""

import bisect
import functools
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lit_optim import internals
from lit_optim.hardware.device import can_pin_for

LENGTH_GROUP = 64  # batches whose rows are sorted by length together


def seeded_generator(*keys: int) -> torch.Generator:
    """An independent random stream for each tuple of non-negative keys."""
    seed = np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0]
    return torch.Generator().manual_seed(int(seed))


@functools.lru_cache(maxsize=2)
def _permutation(size: int, seed: int, lap: int) -> Tensor:
    return torch.randperm(size, generator=seeded_generator(seed, lap))


def shuffled_rows(size: int, seed: int, start: int, count: int) -> Tensor:
    """`count` rows from `start` in an endless stream that reshuffles `range(size)` at each lap."""
    laps = range(start // size, (start + count - 1) // size + 1)
    return torch.cat(
        [
            _permutation(size, seed, lap)[max(0, start - lap * size) : start + count - lap * size]
            for lap in laps
        ]
    )


def within_budget(rows: Tensor, lengths: Tensor, count: int, budget: float) -> list[Tensor]:
    """Consecutive batches of up to `count` rows, and `budget` tokens once they are padded.

    A row that is longer than the budget is a batch of its own.
    """
    sizes, longest = [0], 0
    for length in lengths[rows].tolist():
        longest = max(longest, length)
        if sizes[-1] == count or (sizes[-1] and (sizes[-1] + 1) * longest > budget):
            sizes.append(0)
            longest = length
        sizes[-1] += 1
    return list(rows.split(sizes))


class GroupedRows:
    """The batches of `shuffled_rows`, with nearby ones regrouped by their rows' lengths.

    Args:
        lengths: Of each row.
        seed: Of the order.
        count: The most rows in a batch.
        budget: The most tokens in a batch, with its padding.
        kinds: Rows are grouped by these numbers first, and then by length.
    """

    def __init__(
        self,
        lengths: Tensor,
        seed: int,
        count: int,
        budget: float = math.inf,
        kinds: Tensor | int = 0,
    ) -> None:
        self.lengths, self.seed, self.count, self.budget = lengths, seed, count, budget
        self._keys = kinds * (lengths.max() + 1) + lengths
        self._group_rows = count * max(1, min(LENGTH_GROUP, len(lengths) // count))
        self._starts = [0]  # each group's first batch
        self._held: dict[int, list[Tensor]] = {}

    def __call__(self, number: int) -> Tensor:
        if self.budget == math.inf:  # all groups have as many batches
            group, place = divmod(number, self._group_rows // self.count)
            return self._group(group)[place]
        while self._starts[-1] <= number:
            self._starts.append(self._starts[-1] + len(self._group(len(self._starts) - 1)))
        group = bisect.bisect(self._starts, number) - 1
        return self._group(group)[number - self._starts[group]]

    def batches_per_lap(self) -> float:
        """Under a budget, this is an estimate from the first group."""
        return len(self._group(0)) * len(self.lengths) / self._group_rows

    def _group(self, group: int) -> list[Tensor]:
        if group not in self._held:
            size = self._group_rows
            rows = shuffled_rows(len(self.lengths), self.seed, group * size, size)
            rows = rows[self._keys[rows].argsort(stable=True)]
            batches = within_budget(rows, self.lengths, self.count, self.budget)
            generator = seeded_generator(self.seed, group, len(batches))
            order = torch.randperm(len(batches), generator=generator)
            self._held = {group: [batches[place] for place in order]}
        return self._held[group]


def worker_start() -> str | None:
    """How to start loader workers: on Linux by forking, unless the program asked for `spawn`.

    Python's default, a fork server, pickles the data set and runs the script's imports again for
    each worker in each epoch.
    """
    spawning = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not spawning else None


class _Batches(Dataset):
    def __init__(self, make_batch: Callable[..., Any]) -> None:
        self.make_batch = make_batch

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        return self.make_batch(*key)


def _leave_process_group(worker: int) -> None:
    """Keep Ctrl-C from killing a worker while the main process finishes its step."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _load[BatchT](
    trainer: Trainer, make_batch: Callable[..., BatchT], keys: Any, workers: int
) -> Iterator[BatchT]:
    yield from DataLoader(
        _Batches(make_batch),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        multiprocessing_context=worker_start() if workers else None,
        worker_init_fn=_leave_process_group,
        pin_memory=can_pin_for(trainer.strategy.root_device),
        generator=torch.Generator(),  # or starting it would draw from the global generator
    )


class TrainLoader[BatchT]:
    """Continues from wherever its Trainer is.

    Args:
        trainer: The Trainer that it feeds.
        make_batch: Takes the batch's number, unique across ranks, and its optimizer step.
        epoch_batches: Batches per rank in an epoch. A run that is bounded by `max_steps` alone is
            one long epoch, so that workers start once and the progress bar covers the run.
        workers: Loader processes.
        keep_epochs: Never make one long epoch, as the model's schedules go by epochs.
        first: Added to each batch's number.
    """

    def __init__(
        self,
        trainer: Trainer,
        make_batch: Callable[[int, int], BatchT],
        epoch_batches: int,
        workers: int = 0,
        keep_epochs: bool = False,
        first: int = 0,
    ) -> None:
        self.trainer = trainer
        self.make_batch = make_batch
        self.epoch_batches = epoch_batches
        self.workers = workers
        self.keep_epochs = keep_epochs
        self.first = first

    def __len__(self) -> int:
        by_steps = self.trainer.max_steps > 0 and self.trainer.max_epochs in (None, -1)
        if by_steps and not self.keep_epochs:
            return self.trainer.max_steps * self.trainer.accumulate_grad_batches
        return self.epoch_batches

    def __iter__(self) -> Iterator[BatchT]:
        # A generator reads the position at the first batch, after a checkpoint has been restored.
        trainer = self.trainer
        done, step = internals.batches_done(trainer), trainer.global_step
        keys = (
            (
                self.first + (done + n) * trainer.world_size + trainer.global_rank,
                step + n // trainer.accumulate_grad_batches,
            )
            for n in range(len(self) - internals.batches_done_this_epoch(trainer))
        )
        yield from _load(trainer, self.make_batch, keys, self.workers)

    # These two tell Lightning that resuming in the middle of an epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvalLoader[BatchT]:
    """Gives each of `size` rows to exactly one rank, and each rank as many batches as the others.

    `make_batch` takes a tensor of rows. A rank with nothing left gets the single row -1, which
    must not be counted.
    """

    def __init__(
        self, trainer: Trainer, make_batch: Callable[[Tensor], BatchT], size: int, batch_size: int
    ) -> None:
        self.trainer = trainer
        self.make_batch = make_batch
        batches = list(torch.arange(size).split(batch_size))
        ranks = trainer.world_size
        batches += [torch.tensor([-1])] * (ranks * math.ceil(len(batches) / ranks) - len(batches))
        self.rows: Sequence[Tensor] = batches[trainer.global_rank :: ranks]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[BatchT]:
        return _load(self.trainer, self.make_batch, [(rows,) for rows in self.rows], workers=0)
