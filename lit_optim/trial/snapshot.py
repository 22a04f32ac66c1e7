"""Putting objects back as they were: weights, counters, lists, metrics and random state."""

import copy
import functools
import itertools
import random
import sys
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_optim import namespaces
from lit_optim.hardware.randomness import get_random_state, set_random_state

# Base classes by name, to match both of Lightning's namespaces.
OUTSIDE_WORLD = {
    "Trainer", "Callback", "Logger", "Profiler", "SummaryWriter", "_MultiProcessingDataLoaderIter",
}  # fmt: skip
GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
DATA_HOLDERS = {"Dataset", "DataLoader", "LightningDataModule"}
# Past these sizes a container or a loose tensor is taken for data, which a step only reads.
MAX_ITEMS, MAX_BYTES = 2_000, 2**26


class Snapshot:
    """The state of all that `roots` refer to. As a context manager, it restores on exit.

    Objects keep their identity, and tensors are copied to the host. An iterator that is an
    attribute is replaced by an `itertools.tee`, so that what is read from it can be read again.

    Args:
        roots: Where to start. Other Trainers, callbacks, loggers and the standard library's
            objects, such as queues and files, are left alone.
        device: Restore the global random state too, with this device's.
        parameters: Whether to include parameters and their gradients.
    """

    def __init__(
        self, *roots: Any, device: torch.device | None = None, parameters: bool = True
    ) -> None:
        self.generators = 0  # of random numbers, among the objects
        self._parameters = parameters
        self._undo: list[Callable[[], Any]] = []
        self._tees: dict[int, tuple[Any, Any]] = {}
        if device is not None:
            self._later(set_random_state, device, get_random_state(device))
        seen: dict[int, Any] = {}
        model = list(roots)
        data: list[Any] = []
        while model or data:
            is_data = not model
            item = (model or data).pop()
            kinds = namespaces.kinds(item)
            if id(item) in seen or (kinds & OUTSIDE_WORLD and not any(item is r for r in roots)):
                continue
            seen[id(item)] = item
            is_data = is_data or bool(kinds & DATA_HOLDERS)
            (data if is_data else model).extend(self._record(item, is_data))

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _later(self, function: Callable[..., Any], *args: Any) -> None:
        self._undo.append(functools.partial(function, *args))

    def _record(self, item: Any, is_data: bool) -> Iterator[Any]:
        """Note how to restore `item` itself, and yield what it refers to."""
        kind = type(item)
        self.generators += issubclass(kind, GENERATORS)
        if issubclass(kind, Tensor):
            self._record_tensor(
                item, not is_data and item.nbytes <= MAX_BYTES if _is_dense(item) else False
            )
        elif issubclass(kind, np.ndarray):
            if not is_data and item.flags.writeable and item.nbytes <= MAX_BYTES:
                self._later(np.copyto, item, item.copy())
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            self._later(item.set_state, item.get_state())
        elif issubclass(kind, np.random.Generator):
            self._later(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif kind is random.Random:
            self._later(item.setstate, item.getstate())
        else:
            yield from self._record_container(item)
            if _has_own_state(type(item)) and hasattr(item, "__dict__"):
                yield vars(item)
            if issubclass(kind, nn.Module):
                self._later(setattr, item, "__class__", kind)  # a lazy module changes its class
                for buffer in item.buffers(recurse=False):
                    if _is_dense(buffer) and buffer.nbytes > MAX_BYTES:
                        self._record_tensor(buffer, True)

    def _record_container(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if issubclass(kind, dict):
            saved = dict(item)
            if len(item) <= MAX_ITEMS:
                for key, value in saved.items():
                    if _is_bare_iterator(type(value)):
                        item[key], saved[key] = self._tee(value)
            self._later(_refill_dict, item, saved)
            return saved.values() if len(item) <= MAX_ITEMS else ()
        if issubclass(kind, list | deque | set):
            self._later(_refill, item, list(item))
        elif not issubclass(kind, tuple):
            return ()
        return item if len(item) <= MAX_ITEMS else ()

    def _tee(self, iterator: Iterator[Any]) -> tuple[Any, Any]:
        if id(iterator) not in self._tees:
            kept = itertools.tee(iterator, 1)[0]
            self._tees[id(iterator)] = (copy.copy(kept), kept)
        return self._tees[id(iterator)]

    def _record_tensor(self, tensor: Tensor, wanted: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            self._later(_make_lazy, tensor, type(tensor), tensor.data)
            return
        if isinstance(tensor, nn.Parameter):
            wanted = self._parameters and _is_dense(tensor)
            if self._parameters:
                self._later(setattr, tensor, "grad", tensor.grad)
                self._later(tensor.requires_grad_, tensor.requires_grad)
        if wanted:
            self._later(_refill_tensor, tensor, tensor.data, tensor.data.to("cpu", copy=True))


def _has_own_state(kind: type) -> bool:
    if issubclass(kind, SimpleNamespace | Namespace | UserDict):
        return True
    library = str(kind.__module__).partition(".")[0]
    code = issubclass(kind, type | type(sys))
    return not code and (library == "__main__" or library not in sys.stdlib_module_names)


def _is_bare_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools")


def _is_dense(tensor: Tensor) -> bool:
    """Whether values can be copied back into it."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_meta and not tensor.is_inference() and 0 not in tensor.stride()


def _same(now: Iterable[Any], before: Iterable[Any]) -> bool:
    return all(a is b for a, b in itertools.zip_longest(now, before, fillvalue=_same))


def _refill_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(target, saved) and _same(target.values(), saved.values())):
        target.clear()
        target.update(saved)


def _refill(target: Any, saved: list[Any]) -> None:
    if not _same(target, saved):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)


def _refill_tensor(tensor: Tensor, storage: Tensor, values: Tensor) -> None:
    tensor.data = storage.copy_(values)


def _make_lazy(tensor: Tensor, kind: type, empty: Tensor) -> None:
    tensor.grad, tensor.data, tensor.__class__ = None, empty, kind
