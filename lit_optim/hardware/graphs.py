"""CUDA graphs: a function's kernels, recorded once and replayed without the Python between them."""

import collections
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from lit_optim.errors import InputError, require
from lit_optim.hardware.memory import is_out_of_memory

WARM_CALLS = 2  # compilation and the libraries' own set-up must be over before a recording
MAX_RECORDINGS = 64
PLAIN_VALUES = (bool, int, float, str, type(None))


class RecordingFailed(InputError):
    """The function does something that a graph cannot hold, such as reading a value back."""


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record[T](
    function: Callable[[], T], device: torch.device, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Nothing runs yet. Each `replay` reads the same tensors, and overwrites the result."""
    graph = torch.cuda.CUDAGraph()
    try:
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream(device)),  # put back even after a failure
            # Other threads, such as a loader's pinning thread, may go on using the device.
            torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local"),
            _refusing_reads(),
        ):
            return graph, function()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        raise RecordingFailed(f"This cannot be replayed as a CUDA graph: {cause}") from error


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _refusing_reads() -> Iterator[None]:
    """A read that CUDA itself refuses leaves torch's allocator and generator mid-recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Recording:
    """Both passes of one call. `inputs` are the tensors that the graphs read."""

    def __init__(self, function: Callable[[], Any], inputs: list[Tensor], pool: Any) -> None:
        self.inputs = inputs
        self.forward, result = record(function, inputs[0].device, pool)
        outputs, self.layout = pytree.tree_flatten(result)
        require(
            all(isinstance(output, Tensor) for output in outputs),
            "A replayed module must return tensors, alone or in tuples, lists and dicts.",
        )
        self.seeds = {i: torch.zeros_like(x) for i, x in enumerate(outputs) if x.requires_grad}
        learned = [i for i, x in enumerate(inputs) if x.requires_grad]

        def backward() -> tuple[Tensor, ...]:
            ends, starts = [outputs[i] for i in self.seeds], [inputs[i] for i in learned]
            return torch.autograd.grad(ends, starts, [*self.seeds.values()], allow_unused=True)

        if self.seeds:
            with torch.autocast("cuda", enabled=False):
                self.backward, found = record(backward, inputs[0].device, pool)
            self.gradients = {i: g for i, g in zip(learned, found, strict=True) if g is not None}
        self.outputs = [output.detach() for output in outputs]


class _Replay(torch.autograd.Function):
    """Results are copied out of the graphs' memory, which the next replay overwrites."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, waiting: Any, *inputs: Tensor) -> Any:
        for kept, given in zip(recording.inputs, inputs, strict=True):
            if kept.data_ptr() != given.data_ptr():
                kept.copy_(given)
        recording.forward.replay()
        outputs = tuple(output.clone() for output in recording.outputs)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in recording.seeds))
        ctx.recording, ctx.waiting = recording, waiting
        waiting.add(ctx)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        require(ctx in ctx.waiting, "A replayed module allows one backward pass for each call.")
        ctx.waiting.remove(ctx)
        recording = ctx.recording
        for index, kept in recording.seeds.items():
            kept.copy_(seeds[index])
        recording.backward.replay()
        copies = torch._foreach_mul([*recording.gradients.values()], 1)
        gradients = dict(zip(recording.gradients, copies, strict=True))
        return None, None, *map(gradients.get, range(len(recording.inputs)))


class Replayer:
    """Calls a module's `forward`. Once a kind of call has come often enough, it is replayed.

    torch's `reduce-overhead` mode records each compiled call apart, and its bookkeeping for a block
    that runs many times in a step costs more than the block.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.recordings: dict[Hashable, _Recording] = {}
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._pool = torch.cuda.graph_pool_handle()
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # for their backward pass

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # All recordings share their memory, so one call must be over before the next begins.
        if self._waiting or not torch.is_grad_enabled() or _is_watched():
            return forward(*args, **kwargs)
        leaves, layout = pytree.tree_flatten((args, kwargs))
        weights = dict(self.module.named_parameters())
        kind = (str(layout), *map(_describe, leaves), *self._state(weights))
        if kind not in self.recordings:
            if len(self.recordings) == MAX_RECORDINGS or self._calls[kind] < WARM_CALLS:
                self._calls[kind] += len(self.recordings) < MAX_RECORDINGS
                return forward(*args, **kwargs)
            self.recordings[kind] = self._record(forward, (args, kwargs), weights)
        recording = self.recordings[kind]
        outputs = _Replay.apply(recording, self._waiting, *_tensors(leaves), *weights.values())
        return pytree.tree_unflatten(outputs, recording.layout)

    def _state(self, weights: dict[str, nn.Parameter]) -> tuple[Hashable, ...]:
        return (
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            *(part.training for part in self.module.modules()),
            *((x.data_ptr(), x.requires_grad) for x in (*weights.values(), *self.module.buffers())),
        )

    def _record(
        self, forward: Callable[..., Any], arguments: Any, weights: dict[str, nn.Parameter]
    ) -> _Recording:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments
        )
        # Twins share the weights' memory, but not their gradient hooks or cached autocasts.
        twins: dict[str, Tensor] = {
            name: nn.Parameter(x.detach(), x.requires_grad) for name, x in weights.items()
        }
        inputs = [*_tensors((args, kwargs)), *twins.values()]
        with _reparametrize_module(self.module, twins, tie_weights=True):
            return _Recording(lambda: forward(*args, **kwargs), inputs, self._pool)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _describe(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor) and leaf.is_cuda:
        return leaf.shape, leaf.dtype, leaf.requires_grad
    require(
        isinstance(leaf, PLAIN_VALUES),
        "A replayed module takes GPU tensors, numbers and strings, alone or in tuples, lists and "
        f"dicts. It was given a {type(leaf).__name__} that is none of these.",
    )
    return leaf


def _is_watched() -> bool:
    """Whether something wants to see each operation, as a FLOP counter or a NaN hunt does."""
    forced_eager = torch._dynamo.eval_frame._stance.stance == "force_eager"
    return forced_eager or torch._C._len_torch_dispatch_stack() > 0
