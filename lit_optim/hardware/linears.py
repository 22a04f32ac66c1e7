"""Linear layers on a CPU, for inference, with weights in the order in which oneDNN reads them.

For a few rows, torch's usual float32 kernel takes two to three times as long.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_optim.hardware import memory
from lit_optim.hardware.device import HOST, has_fast_bfloat16

SMALLEST_PRODUCT = 100_000  # multiplications, below which oneDNN's cost per call is not repaid
# So many calls save about as much as a copy into fresh memory costs.
CALLS_WITH_ONE_ROW, CALLS_WITH_SEVERAL = 128, 4
FEW_ROWS = 2  # for so many in float32, a call to oneDNN costs more than its layout saves
GPT2_LINEAR = ("transformers.pytorch_utils", "Conv1D")  # it holds its weight transposed
_packed: dict[tuple[Any, ...], Tensor] = {}
_calls: collections.Counter[tuple[Any, ...]] = collections.Counter()


@contextlib.contextmanager
def packed_linears(model: nn.Module) -> Iterator[None]:
    """The weights must not change inside the block, and get no gradient."""
    layers: dict[Any, Any] = {layer: type(layer) for layer in model.modules() if _can_pack(layer)}
    size = sum(layer.weight.nbytes for layer in layers)
    if not layers or 2 * size > memory.free(HOST):
        yield
        return
    for layer, kind in layers.items():
        layer.__class__ = _packing(kind)  # unlike a new `forward`, it causes no recompilation
    try:
        yield
    finally:
        for layer, kind in layers.items():
            layer.__class__ = kind
        _packed.clear()
        _calls.clear()
        _strips.cache_clear()


def _can_pack(layer: nn.Module) -> bool:
    kind = type(layer)
    return (
        (kind is nn.Linear or (kind.__module__, kind.__name__) == GPT2_LINEAR)
        and type(layer.weight) is nn.Parameter  # not quantised or sharded
        and layer.weight.is_cpu
        and _has_kernel(layer.weight.dtype)
    )


@functools.cache
def _has_kernel(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bfloat16(HOST))
    return x86 and native and torch.backends.mkldnn.is_available()


@functools.cache
def _packing(kind: type[nn.Module]) -> type[nn.Module]:
    def forward(self: Any, input: Tensor) -> Tensor:
        casting = torch.is_autocast_enabled("cpu")
        if (
            not (casting or torch.compiler.is_compiling())
            and input.numel() <= FEW_ROWS * input.shape[-1]
            and (strips := _strips(self))
        ):
            return _in_strips(input, *strips)
        weight, bias = self.weight if kind is nn.Linear else self.weight.T, self.bias
        if casting:
            input = input.to(torch.get_autocast_dtype("cpu"))
            bias = None if bias is None else bias.to(input.dtype)
        if not torch.compiler.is_compiling():
            return _linear(input, weight, bias)
        if kind is nn.Linear and input.numel() == input.shape[-1] and input.dtype == weight.dtype:
            # For one row, the compiler's own loop reads the weight as fast as memory allows.
            product = (input.float()[..., None, :] * weight.float()).sum(-1)
            return (product if bias is None else product + bias).to(input.dtype)
        return torch.ops.lit_optim.packed_linear(input, weight, bias)  # it cannot trace a packing

    return type(kind.__name__, (kind,), {"forward": forward})


@functools.cache
def _strips(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """A view of the weight as `(strips, inputs, outputs of each)`, and the bias."""
    weight, threads = layer.weight.detach(), torch.get_num_threads()
    count = math.gcd(len(weight), 2 ** (threads.bit_length() + 1))
    suits = isinstance(layer, nn.Linear) and weight.dtype == torch.float32 and count >= threads
    if not suits or weight.numel() < SMALLEST_PRODUCT:
        return None
    return weight.unflatten(0, (count, -1)).mT, layer.bias


def _in_strips(x: Tensor, strips: Tensor, bias: Tensor | None) -> Tensor:
    """Threads share out a batch of products, where a single one may be left to one thread."""
    count, inputs, outputs = strips.shape
    product = torch.bmm(x.reshape(-1, inputs).expand(count, -1, -1), strips)
    product = product.transpose(0, 1).reshape(*x.shape[:-1], count * outputs)
    return product if bias is None else product.add_(bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() * weight.shape[0] < SMALLEST_PRODUCT or not _has_kernel(x.dtype):
        return F.linear(x, weight.to(x.dtype), bias)
    key = (weight.data_ptr(), weight.stride(), x.dtype)
    if (packed := _packed.get(key)) is None:
        _calls[key] += 1
        due = CALLS_WITH_ONE_ROW if x.numel() == x.shape[-1] else CALLS_WITH_SEVERAL
        packed = weight.detach().to(x.dtype).contiguous()
        if packed.data_ptr() != weight.data_ptr() or _calls[key] >= due:
            packed = _packed[key] = torch.ops.mkldnn._reorder_linear_weight(packed, 16)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


_library = torch.library.Library("lit_optim", "FRAGMENT")
_library.define("packed_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("packed_linear", _linear, "CPU")
_library.impl("packed_linear", lambda x, w, _: x.new_empty(*x.shape[:-1], w.shape[0]), "Meta")
