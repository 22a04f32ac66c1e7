"""Operations whose fastest form depends on the device."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Up to this many keys, or scores in all, plain matmuls beat the CPU's fused attention, whose
# backward pass is slow.
SHORT_ATTENTION_KEYS, FEW_ATTENTION_SCORES = 512, 2**23
MANY_HEADS = 128  # over all rows, from which that kernel's cost for each head outweighs its work
FLOAT32_SOFTMAX_KEYS = range(16, 32)  # these fill a CPU's vector in float32, and not in bfloat16
SMALLEST_COARSE_RATE = 0.01  # below it, rounding a rate to 16 bits would change it noticeably

ATTENTION_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Scaled dot-product attention over `(batch, heads, length, dim)`; `mask` is True to attend.

    There may be fewer key and value heads than query heads.
    """
    groups, length = query.shape[1] // key.shape[1], key.shape[2]
    if torch.compiler.is_exporting():  # no choice may depend on a size
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    if query.shape[2] == 1 and not (causal or query.requires_grad):
        return attend_from_one_token(query, key, value, mask)
    large = length > SHORT_ATTENTION_KEYS and query[..., 0].numel() * length > FEW_ATTENTION_SCORES
    if query.device.type != "cpu" or large:
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, enable_gqa=bool(groups > 1)
        )
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if causal:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf).to(scores.dtype)
    if not torch.compiler.is_compiling() and length in FLOAT32_SOFTMAX_KEYS:
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return scores.softmax(-1).to(value.dtype) @ value


def attend_from_one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """As `attend`, for a step of decoding. Query heads that share their keys read them together."""
    rows, heads, _, dim = query.shape
    query = query.reshape(rows, key.shape[1], -1, dim)
    if query.is_cpu and not torch.compiler.is_compiling() and rows * key.shape[1] >= MANY_HEADS:
        scores = (key @ (query * dim**-0.5).mT).mT
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        scores = scores if mask is None else scores.where(mask, -math.inf)
        mixed = scores.softmax(-1).to(value.dtype) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return mixed.reshape(rows, heads, 1, -1)


def _draw(seed: int, count: int) -> np.ndarray:
    return np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.int16)[:count]


def _threshold(p: float) -> int:
    """A share `p` of the draws lie below it."""
    return round(p * 2**16) - 2**15


@torch.library.custom_op("lit_optim::random_int16", mutates_args=())
def _random_int16(seed: Tensor, count: int) -> Tensor:
    return torch.from_numpy(_draw(int(seed), count))


@_random_int16.register_fake
def _(seed: Tensor, count: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.int16)


def dropout(x: Tensor, p: float) -> Tensor:
    """Dropout. On a CPU each 64-bit draw decides four elements, where torch draws for each.

    The draws are seeded from torch's global generator, so seeding and resuming work as usual.
    """
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    noise = _random_int16(torch.randint(2**62, ()), x.numel()).view(x.shape)
    return x * (noise >= _threshold(p)) * (1 / (1 - p))


@contextlib.contextmanager
def cheap_dropout_masks() -> Iterator[None]:
    """All of torch's dropout on a CPU, in recurrent layers and attention too, draws as above."""

    def bernoulli_(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
        if SMALLEST_COARSE_RATE <= p <= 1 - SMALLEST_COARSE_RATE:
            noise = _draw(int(torch.randint(2**62, (), generator=generator)), x.numel())
            return x.copy_(torch.from_numpy((noise < _threshold(p)).view(np.uint8)).view(x.shape))
        return x.copy_(torch.rand(x.shape, dtype=torch.float64, generator=generator) < p)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("bernoulli_.float", bernoulli_, "CPU")
        yield


@contextlib.contextmanager
def preferring_attention(kernel: str) -> Iterator[None]:
    """Plain matmuls stand behind `kernel`, and stay in half precision as the fused kernels do."""
    switches = torch.backends.cuda  # despite the name, this one covers the CPU too
    before = switches.fp16_bf16_reduction_math_sdp_allowed()
    switches.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        order = list(dict.fromkeys([ATTENTION_KERNELS[kernel], SDPBackend.MATH]))
        with sdpa_kernel(order, set_priority=True):
            yield
    finally:
        switches.allow_fp16_bf16_reduction_math_sdp(before)


@contextlib.contextmanager
def tf32_matmuls() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
