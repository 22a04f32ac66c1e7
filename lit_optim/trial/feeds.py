"""Batches of any size from a user's data, without using the data up."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from lit_optim import internals
from lit_optim.training.batches import count_batch, named_tensors

POOL_SAMPLES = 256
# The look for the longest sample ends at the first limit, or at the second if lengths vary.
SCAN_SEC, LONG_SCAN_SEC = 0.2, 3.0
MAX_STREAM_ELEMENTS = 2**26
DRAWN_BATCHES = 4


class TooFewSamples(Exception):
    """The data cannot fill a batch of this size."""


class Feed(Protocol):
    samples: float  # in the data set, or infinity if that is unknown

    def draw(self, size: int) -> tuple[Any, Any]:
        """The longest batch that is known, and a typical one."""


class SampleFeed:
    """Reads some samples of a plain DataLoader once, and collates them again and again.

    `unread` is a stream from its start, with the samples that were taken from it.
    """

    def __init__(self, loader: DataLoader, most: int) -> None:
        self.collate = loader.collate_fn
        self.unread: Iterator[Any] | None = None
        self.pool: list[Any] = []
        self.ragged = False
        streaming = isinstance(loader.dataset, IterableDataset)
        known = sized_len(loader.dataset if streaming else loader.sampler)
        self.samples = math.inf if known is None else known

        samples = _stream(loader) if streaming else _spread(loader)
        # A data set that fetches whole batches is asked for each, so keys stand in for samples.
        fetch = None if streaming else _batch_fetcher(loader.dataset)
        if fetch:
            self.collate = lambda keys: loader.collate_fn(fetch(keys))
        elif not streaming:
            samples = (loader.dataset[key] for key in samples)
        start, extents = time.perf_counter(), []
        self.longest, longest, total = None, -1, 0
        for sample in samples:
            extents.append(size := extent(fetch([sample]) if fetch else sample))
            if streaming or len(self.pool) < POOL_SAMPLES:
                self.pool.append(sample)
                total += size
            if size > longest:
                self.longest, longest = sample, size
            self.ragged |= size != extents[0]
            late = time.perf_counter() - start > (LONG_SCAN_SEC if self.ragged else SCAN_SEC)
            full = streaming and (len(extents) > most or total > MAX_STREAM_ELEMENTS)
            if len(extents) >= 8 and (late or full):
                break
        else:
            self.samples = len(extents)
        if streaming and not loader.num_workers:
            self.unread = itertools.chain(self.pool, samples)

    def draw(self, size: int) -> tuple[Any, Any]:
        if not self.pool:
            raise TooFewSamples
        samples = list(itertools.islice(itertools.cycle(self.pool), size))
        typical = self.collate(_fresh(samples))
        if not self.ragged:
            return typical, typical
        return self.collate(_fresh([self.longest, *samples[1:]])), typical


class LoaderFeed:
    """For any other loader: `read(size, count)` builds it anew, and gives its first batches."""

    def __init__(self, loader: Any, read: Callable[[int, int], list[Any]]) -> None:
        self.read = read
        self.samples = sized_len(getattr(loader, "dataset", None)) or math.inf
        small, large = read(2, 1), read(4, 1)
        self.responds = extent(small) != extent(large)
        self._counts_rows = _rows(small) == 2

    def draw(self, size: int) -> tuple[Any, Any]:
        batches = self.read(size, DRAWN_BATCHES)
        if not batches or (self._counts_rows and _rows(batches) < size):
            raise TooFewSamples
        return max(batches, key=extent), batches[0]


def is_plain(loader: Any) -> bool:
    """Whether a loader's batches are just `collate_fn` of a list of samples."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return type(loader.batch_sampler) is BatchSampler


def resized(loader: DataLoader, size: int, unread: Iterator[Any] | None = None) -> DataLoader:
    """A copy of a plain loader. Its first pass goes through `unread`, if that is given."""
    clone, sampler = copy.copy(loader), copy.copy(loader.batch_sampler)
    sampler.batch_size = size  # type: ignore[union-attr]
    vars(clone).update(batch_sampler=sampler, _iterator=None)
    if loader.batch_size is not None:
        vars(clone)["batch_size"] = size
        internals.record_batch_size(clone, size)
    if unread is not None:
        vars(clone)["dataset"] = _Continued(loader.dataset, unread)
    return clone


def whole_dataset(dataset: Any) -> Any:
    return whole_dataset(dataset.dataset) if type(dataset) is Subset else dataset


def extent(item: Any) -> int:
    """How many numbers or characters a sample or a batch holds."""
    if shape := getattr(item, "shape", None):
        return math.prod(shape)
    if isinstance(item, Mapping):
        item = list(item.values())
    elif hasattr(item, "__dataclass_fields__"):
        item = [getattr(item, field) for field in item.__dataclass_fields__]
    if isinstance(item, list | tuple):
        return (
            len(item)
            if item and isinstance(item[-1], int) and isinstance(item[0], int)
            else sum(map(extent, item))
        )
    return len(item) if isinstance(item, str | bytes) else 1


class _Continued(IterableDataset):
    def __init__(self, dataset: Any, unread: Iterator[Any]) -> None:
        vars(self).update(_source=dataset, _unread=unread)

    def __iter__(self) -> Iterator[Any]:
        # Lightning may open a loader and drop it unread, so the stream is taken at the first item.
        yield from vars(self).pop("_unread", self._source)

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)


def _rows(batches: list[Any]) -> int:
    return count_batch(named_tensors(batches[:1])).samples


def _fresh(samples: list[Any]) -> list[Any]:
    """Collate functions often pop keys from their samples."""
    return [copy.copy(sample) if isinstance(sample, dict | list) else sample for sample in samples]


def _as_it_is(sample: Any) -> Any:
    return sample


def _stream(loader: DataLoader) -> Iterator[Any]:
    if not loader.num_workers:
        return iter(loader.dataset)
    names = ("num_workers", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in names}
    return iter(
        DataLoader(
            loader.dataset, None, collate_fn=_as_it_is, generator=torch.Generator(), **options
        )
    )


def _spread(loader: DataLoader) -> Iterator[Any]:
    """Keys from all over the data set. Its ends come early, in case it is sorted by length."""
    keys: Iterable[Any] = loader.batch_sampler.sampler  # type: ignore[union-attr]
    if type(keys) in (SequentialSampler, RandomSampler):
        size = len(loader.dataset)  # type: ignore[arg-type]
        stride = next(n for n in itertools.count(int(0.618 * size)) if math.gcd(n, size) == 1)
        ends = {0, size - 1} if size else set()
        middle = (key for n in range(size) if (key := n * stride % size) not in ends)
        keys = itertools.chain(ends, middle)
    return iter(keys)


def _batch_fetcher(dataset: Any) -> Callable[[list[Any]], Any] | None:
    return dataset.__getitems__ if getattr(whole_dataset(dataset), "__getitems__", None) else None
