"""Two causal transformers, which differ only in their parts.

`Modern` follows Karpathy's nanochat: rotary positions, parameter-free RMS norms (on queries and
keys too), grouped keys and values, squared ReLU, no biases, and softly capped logits. `Classic` has
learned positions, LayerNorm and GELU. Neither ties its head to its embedding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_optim.generation.cache import KVCache
from lit_optim.hardware import kernels
from lit_optim.hardware.device import autocast_dtype
from lit_optim.nn.transformer import merge_heads

ROTARY_BASE, LOGIT_CAP, RMS_EPSILON = 10_000, 15.0, 1e-6
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]


class Shape(NamedTuple):
    vocab_size: int
    context: int
    depth: int
    width: int
    heads: int
    kv_heads: int


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Channel i is paired with i + dim / 2. The sines carry the pair's signs."""
    cos, sin = rotation
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return x * cos + swapped * sin


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """cap * tanh(logits / cap), by way of the sigmoid, which a CPU computes much faster."""
    if cap is None:
        return logits.float()
    return ((logits.float() * (2 / cap)).sigmoid_() * (2 * cap)).sub_(cap)


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return x * x  # a GPU's autocast would run `square` in float32


class RMSNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x)


class Block(nn.Module):
    def __init__(self, shape: Shape, norm: Callable[[], nn.Module], mlp: nn.Sequential) -> None:
        super().__init__()
        width, self.dim = shape.width, shape.width // shape.heads
        # Apart, because Muon orthogonalises each matrix on its own.
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, shape.kv_heads * self.dim, bias=False)
        self.value = nn.Linear(width, shape.kv_heads * self.dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.attention_norm, self.mlp_norm, self.mlp = norm(), norm(), mlp

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            linear(normed).unflatten(-1, (-1, self.dim))
            for linear in (self.query, self.key, self.value)
        )
        if rotation:
            query, key = (rms_norm(rotate(part, rotation)).to(value.dtype) for part in (query, key))
        mixed = attend(*(part.transpose(1, 2) for part in (query, key, value)))
        x = x + self.out(merge_heads(mixed))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    cap: float | None = None

    def __init__(self, shape: Shape, blocks: list[Block], norm: nn.Module) -> None:
        super().__init__()
        self.shape = shape
        self.checkpointing = False
        self.embedding = nn.Embedding(shape.vocab_size, shape.width)
        self.blocks, self.norm = nn.ModuleList(blocks), norm
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.hidden(tokens))

    def hidden(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """`(rows, length, width)`. Wherever `positions` is 0, a new sequence begins."""
        columns, mask = torch.arange(tokens.shape[1], device=tokens.device), None
        if positions is not None:
            first = (columns - positions)[:, None, :, None]
            mask = (columns >= first) & (columns <= columns[:, None])
        x, rotation = self.embed(tokens, columns[None] if positions is None else positions)
        layer: Any = self.layer
        if self.checkpointing and torch.is_grad_enabled():
            layer = functools.partial(checkpoint, layer, use_reentrant=False)
        for block in self.blocks:
            x = layer(block, x, rotation, mask)
        return self.norm(x)

    def layer(self, block: Block, x: Tensor, rotation: Rotation | None, mask: Any) -> Tensor:
        """Every block goes through here, so one compiled graph serves them all."""
        return block(x, rotation, functools.partial(kernels.attend, mask=mask, causal=mask is None))

    def logits(self, hidden: Tensor) -> Tensor:
        return capped(self.head(hidden), self.cap)

    def cached_hidden(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x, rotation = self.embed(tokens, cache.positions)
        for depth, block in enumerate(self.blocks):
            x = block(x, rotation, functools.partial(cache.attend, depth))
        return self.norm(x)


class Modern(Transformer):
    cap = LOGIT_CAP

    def __init__(self, shape: Shape) -> None:
        def block() -> Block:
            up = nn.Linear(shape.width, 4 * shape.width, bias=False)
            down = nn.Linear(4 * shape.width, shape.width, bias=False)
            built = Block(shape, RMSNorm, nn.Sequential(up, SquaredReLU(), down))
            for linear in (built.query, built.key, built.value, up):
                rows, columns = linear.weight.shape
                nn.init.normal_(linear.weight, std=min(1, math.sqrt(rows / columns)) / columns**0.5)
            for linear in (built.out, down):
                nn.init.zeros_(linear.weight)
            return built

        super().__init__(shape, [block() for _ in range(shape.depth)], RMSNorm())
        nn.init.zeros_(self.head.weight)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        x = rms_norm(self.embedding(tokens))
        x = x.to(autocast_dtype(x.device, x.dtype))  # halves the residual stream's traffic
        half = self.shape.width // self.shape.heads // 2
        steps = torch.arange(half, device=x.device, dtype=torch.float32)
        angles = positions[..., None, None] * ROTARY_BASE ** (steps / -half)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return x, (torch.cat([cos, cos], -1), torch.cat([sin, -sin], -1))


class Classic(Transformer):
    def __init__(self, shape: Shape) -> None:
        width = shape.width
        norm = functools.partial(nn.LayerNorm, width)

        def block() -> Block:
            mlp = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            return Block(shape, norm, nn.Sequential(*mlp))

        super().__init__(shape, [block() for _ in range(shape.depth)], norm())
        self.position = nn.Embedding(shape.context, width)
        for table in (self.embedding, self.position, self.head):
            nn.init.normal_(table.weight, std=width**-0.5)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return self.embedding(tokens) + self.position(positions), None
