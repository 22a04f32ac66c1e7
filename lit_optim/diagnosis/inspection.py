"""A close look at a real step: its host reads, its repeated calls and its float32 work."""

import contextlib
import functools
import inspect
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lit_optim.hardware.device import clock
from lit_optim.hardware.flops import FlopCounter

aten = torch.ops.aten
READS = (
    "item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__repr__",
)  # fmt: skip
# The host must know how large these operators' results are.
SHAPED_BY_DATA = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive}
FRAMEWORK = (
    "lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.optim.", "lit_optim.callbacks.",
    "lit_optim.diagnosis.examination.",
)  # fmt: skip
LIBRARIES = ("torch.", "torchmetrics.", "numpy.", "lightning_utilities.", "lit_optim.diagnosis.")
FINGERPRINT_VALUES = 1024


class HostReads:
    """Counts, by file and line, the reads that make the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sites: Counter[str] = Counter()
        self.calls: dict[str, str] = {}
        self.waited_sec = 0.0
        self.paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in READS:
                stack.enter_context(mock.patch.object(Tensor, name, self._watched(name)))
            yield

    def note(self, call: str, read: Callable[[], Any]) -> Any:
        if self.paused or not (site := _users_line()):
            return read()
        self.sites[site] += 1
        self.calls.setdefault(site, call)
        self.paused, start = True, time.perf_counter()
        try:
            return read()
        finally:
            self.paused = False
            self.waited_sec += time.perf_counter() - start

    def _watched(self, name: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        @torch.compiler.disable
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            read = functools.partial(original, tensor, *args, **kwargs)
            real = type(tensor) in (Tensor, nn.Parameter) and tensor.device.type == self.device.type
            return self.note(name.strip("_"), read) if real else read()

        return method


class Operators(FlopCounter):
    """Besides the FLOPs: those done in float32, their heaviest operator, and hidden reads."""

    def __init__(self, reads: HostReads) -> None:
        super().__init__()
        self.reads = reads
        self.float32_flops = 0
        self._heaviest: tuple[int, Any, Any] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(super().__torch_dispatch__, func, types, args, kwargs)
        operator, before = getattr(func, "_overloadpacket", func), self.flops
        masked = operator is aten.index and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if (masked or operator in SHAPED_BY_DATA) and args[0].device.type == self.reads.device.type:
            return self.reads.note("a boolean mask" if masked else operator.__name__, run)
        result = run()
        if (flops := self.flops - before) and tree_leaves(result)[0].dtype == torch.float32:
            self.float32_flops += flops
            if self._heaviest is None or flops > self._heaviest[0]:
                shapes = tree_map_only(Tensor, lambda t: torch.empty_like(t, device="meta"), args)
                self._heaviest = (flops, func, shapes)
        return result

    def seconds_in(self, dtype: torch.dtype) -> float:
        """What the float32 work would take, from timing its heaviest operator with its casts."""
        if self._heaviest is None:
            return 0.0
        flops, func, shapes = self._heaviest
        device = self.reads.device
        args = tree_map_only(Tensor, lambda t: torch.ones_like(t, device=device), shapes)
        best = math.inf
        with contextlib.suppress(RuntimeError):  # it has no such kernel, or there is no memory
            for _ in range(4):
                start = clock(device)
                func(
                    *tree_map_only(
                        Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, args
                    )
                )
                best = min(best, clock(device) - start)
        return best * self.float32_flops / flops


class _Call(NamedTuple):
    number: int
    repeated: bool
    flops_before: int


class RepeatedCalls:
    """Finds modules that one caller runs twice on the same input, between two backward passes."""

    def __init__(self, operators: Operators) -> None:
        self.operators = operators
        self.flops: Counter[str] = Counter()  # of the repeats, by module
        self.sites: dict[str, str | None] = {}
        self.active = False
        self._numbers = itertools.count(1)
        self._stack: list[_Call] = []
        self._seen: dict[Any, list[Any]] = {}

    def forget(self) -> None:
        self._seen = {}

    def module_starts(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.active or _recomputing():
            return
        self.operators.reads.paused = True
        leaves = tree_leaves((args, kwargs))
        caller = self._stack[-1].number if self._stack else 0
        key = (id(module), module.training, caller, *map(_fingerprint, leaves))
        self.operators.reads.paused = False
        repeated = key in self._seen and any(isinstance(leaf, Tensor) for leaf in leaves)
        # What is known by its identity is kept, or another object could take its place.
        self._seen[key] = [
            leaf for leaf, mark in zip(leaves, key[3:], strict=True) if mark == id(leaf)
        ]
        if repeated:
            self.sites[name] = _users_line()
        self._stack.append(_Call(next(self._numbers), repeated, self.operators.flops))

    def module_returns(self, name: str, module: nn.Module) -> None:
        if not self.active or _recomputing():
            return
        if (call := self._stack.pop()).repeated:
            self.flops[name] += self.operators.flops - call.flops_before


def _recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


def _fingerprint(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return (value,) if value is None or isinstance(value, int | float | str) else id(value)
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return id(value)
    flat = value.detach().flatten()
    sample = flat[:: 1 + len(flat) // FINGERPRINT_VALUES].tolist()
    if len(set(sample)) < 2:  # zeros and padding are equal by chance
        return id(value)
    return (value.shape, value.requires_grad, flat.sum().item(), hash(tuple(sample)))


def _users_line() -> str | None:
    """The innermost caller outside the libraries, unless the framework itself is the caller."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        name = f"{frame.f_globals.get('__name__')}."
        if name.startswith(FRAMEWORK) and name != "lit_optim.callbacks.compile.":
            return None
        if not name.startswith(LIBRARIES) and name.split(".")[0] not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return None
