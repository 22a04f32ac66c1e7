"""Cutting a batch of any form in two, and joining the outputs of its parts."""

import copy
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_optim.training.batches import count_batch, named_tensors

COUNTS = (torch.int32, torch.int64)


class CannotSplit(Exception):
    """The message says why."""


def halves(batch: Any, expected: int | None = None) -> list[tuple[Any, int]]:
    """Two parts and their numbers of samples. `expected` is the batch's size, if that is known."""
    tensors = named_tensors(batch)
    first = next((tensor for _, tensor in tensors if tensor.ndim), None)
    size = count_batch(tensors).samples
    listed = _listed_samples(batch)
    if listed and (listed == expected != 2 or any(t.shape[:1] != (size,) for _, t in tensors)):
        size, cut_rows = listed, _entries
    elif first is None or (size != expected and first.shape[1:2] == (expected,)):
        raise CannotSplit("the batch has no first axis of samples; pass `split` to OOMGuard")
    else:
        cut_rows = functools.partial(_rows, size=size)
    if size == 1:
        raise CannotSplit("a single sample does not fit")
    cuts = (slice(0, size // 2), slice(size // 2, size))
    return [(cut_rows(batch, cut), cut.stop - cut.start) for cut in cuts]


def _listed_samples(batch: Any) -> int | None:
    """Detection models take `(images, targets)`, as lists with one entry for each sample."""
    if type(batch) not in (list, tuple) or any(type(part) not in (list, tuple) for part in batch):
        return None
    sizes = {len(part) for part in batch}
    named = all(len(part) == 2 and isinstance(part[0], str) for part in batch)
    return sizes.pop() if len(sizes) == 1 and not named else None


def _entries(batch: Any, cut: slice) -> Any:
    return type(batch)(part[cut] for part in batch)


def equal_parts(batch: Any, count: int) -> list[Any]:
    if count == 1:
        return [batch]
    size = count_batch(named_tensors(batch)).samples
    if not size or size % count:
        raise CannotSplit(f"a batch of {size} samples has no {count} equal parts")
    step = size // count
    return [_rows(batch, slice(start, start + step), size) for start in range(0, size, step)]


def _rows(item: Any, cut: slice, size: int) -> Any:
    if item is None or isinstance(item, Number | str | bytes) or getattr(item, "ndim", 1) == 0:
        return item
    if isinstance(item, Tensor | np.ndarray):
        if len(item) == size:
            return item[cut]
    elif isinstance(item, MutableMapping):
        part = copy.copy(item)
        part.update({key: _rows(value, cut, size) for key, value in item.items()})
        return part
    elif hasattr(item, "__dataclass_fields__"):
        part = copy.copy(item)
        for name in item.__dataclass_fields__:
            object.__setattr__(part, name, _rows(getattr(item, name), cut, size))
        return part
    elif isinstance(item, list | tuple):
        if hasattr(item, "_fields"):
            return type(item)(*(_rows(value, cut, size) for value in item))
        tensors = [tensor for _, tensor in named_tensors(item)]
        if tensors and all(not tensor.ndim or len(tensor) == size for tensor in tensors):
            return type(item)(_rows(value, cut, size) for value in item)
        if len(item) == size and not (tensors and size == 2):  # one entry for each sample
            return item[cut]
        if tensors:
            return type(item)(_rows(value, cut, size) for value in item)
    raise CannotSplit(
        f"the batch holds a {type(item).__name__} that does not have one row for each of its "
        f"{size} samples; pass `split` to OOMGuard"
    )


def join(parts: Sequence[Any], shares: Sequence[float]) -> Any:
    """Counts are added, other numbers averaged and rows joined. Anything else is the last's."""
    last = parts[-1]
    if type(last) is int or (isinstance(last, Tensor) and not last.ndim and last.dtype in COUNTS):
        return sum(parts)
    if isinstance(last, float) or (isinstance(last, Tensor) and not last.ndim):
        return sum(part * share for part, share in zip(parts, shares, strict=True)) / sum(shares)
    if isinstance(last, Tensor) and all(part.shape[1:] == last.shape[1:] for part in parts):
        return torch.cat(list(parts))
    if isinstance(last, Mapping):
        return {key: join([part[key] for part in parts], shares) for key in last}
    if type(last) is tuple:
        return tuple(join(column, shares) for column in zip(*parts, strict=True))
    return [row for part in parts for row in part] if isinstance(last, list) else last
