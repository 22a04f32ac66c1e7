"""A transformer that spells a formula. All that it reads of the formula is the latent vector."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_optim.generation.cache import KVCache
from lit_optim.hardware.kernels import attend, dropout
from lit_optim.models.formula_vae.encoder import Rebuilt, stack
from lit_optim.models.formula_vae.formulas import END, MAX_TOKENS, SLOTS, VOCABULARY
from lit_optim.nn.transformer import DecoderLayer, KeysValues, merge_heads, split_heads

# Tokens for each formula, in all of its samples, above which a pass is always recomputed.
# The few batches of long formulas would otherwise set a run's peak memory.
LONG_PASS = 50
PACKED_MULTIPLE = 64  # each new size of a matrix product costs oneDNN a new kernel


class Memory(nn.Module):
    """28 vectors, and with `ordered` one more for each slot."""

    def __init__(self, width: int, latent: int, ordered: bool) -> None:
        super().__init__()
        self.width, self.latent = width, latent
        self.from_z = stack(latent, (8 * width, "G"), (16 * width, ""))
        self.from_summary = stack(width // 2, (4 * width, "G"), (8 * width, ""))
        self.from_amounts = stack(SLOTS + 1, (width, "NG"), (4 * width, ""))
        self.from_terms = stack(width // 4, (2 * width, "G"), (width, "")) if ordered else None
        self.slots = nn.Embedding(SLOTS, width) if ordered else None

    def forward(self, z: Tensor, rebuilt: Rebuilt) -> Tensor:
        parts = [
            self.from_z(z[:, : self.latent]),
            self.from_summary(rebuilt.summary),
            self.from_amounts(rebuilt.amounts),
        ]
        if self.from_terms and self.slots:
            terms = self.from_terms(z[:, self.latent :].unflatten(1, (SLOTS, -1)))
            parts.append((terms + self.slots.weight).flatten(1))
        return torch.cat(parts, 1).unflatten(1, (-1, self.width))


class Packing:
    """Between `(rows, length, channels)` and the `real` tokens alone, for linear layers."""

    def __init__(self, real: Tensor | None = None) -> None:
        self.real = real
        if real is not None:
            count = (int(real.sum()) // PACKED_MULTIPLE + 1) * PACKED_MULTIPLE
            self.places = (~real).flatten().byte().argsort(stable=True)[:count]

    def pack(self, x: Tensor) -> Tensor:
        return x if self.real is None else x.flatten(0, 1).index_select(0, self.places)

    def unpack(self, x: Tensor) -> Tensor:
        if self.real is None:
            return x
        whole = x.new_zeros(self.real.numel(), x.shape[1]).index_copy_(0, self.places, x)
        return whole.unflatten(0, self.real.shape)


class Layer(DecoderLayer):
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        memory: KeysValues,
        mix: Callable[..., Tensor],
        rate: float,
        packing: Packing,
    ) -> Tensor:
        """Adjacent rows may share a row of `memory`, and then read it as one long query."""
        own, cross = self.attention, self.cross_attention
        mixed = mix(*split_heads(packing.unpack(own.qkv(own.norm(x))), 3, own.heads))
        x = x + dropout(own.out(packing.pack(merge_heads(mixed))), rate)
        query = packing.unpack(cross.query(cross.norm(x)))
        (folded,) = split_heads(query.view(memory[0].shape[0], -1, query.shape[2]), 1, cross.heads)
        read = merge_heads(attend(folded, *memory)).view_as(query)
        x = x + dropout(cross.out(packing.pack(read)), rate)
        return x + dropout(self.feed_forward(x), rate)


class Decoder(nn.Module):
    """A model for `lit_optim.generate`, with the context `memory`."""

    positions: Tensor
    context_limit, stop_tokens, replayable = MAX_TOKENS - 1, (END,), True

    def __init__(self, width: int, depth: int, heads: int, checkpointing: bool) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.embedding = nn.Embedding(len(VOCABULARY), width)
        self.layers: Any = nn.ModuleList(Layer(width, heads, 4 * width, 0.0) for _ in range(depth))
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, len(VOCABULARY))
        rates = torch.exp(-math.log(10_000) * torch.arange(0, width, 2) / width)
        phases = torch.arange(self.context_limit)[:, None] * rates
        self.register_buffer("positions", torch.stack([phases.sin(), phases.cos()], 2).flatten(1))

    def project(self, memory: Tensor) -> list[KeysValues]:
        """Each layer's keys and values, which serve every pass over these formulas."""
        return [layer.cross_attention.project(memory) for layer in self.layers]

    def logits(
        self,
        tokens: Tensor,
        projected: list[KeysValues],
        rate: float = 0.0,
        real: Tensor | None = None,
    ) -> Tensor:
        """`rate` is the dropout, which does not follow train mode: samples are scored without.

        With `real`, the other positions are skipped, and their logits mean nothing.
        """
        packing, causal = Packing(real), functools.partial(attend, causal=True)
        x = dropout(packing.pack(self.embedding(tokens) + self.positions[: tokens.shape[1]]), rate)
        recompute = torch.is_grad_enabled() and (
            self.checkpointing or x.shape[:-1].numel() > LONG_PASS * len(projected[0][0])
        )
        for layer, memory in zip(self.layers, projected, strict=True):
            run = functools.partial(checkpoint, layer, use_reentrant=False) if recompute else layer
            x = run(x, memory, causal, rate, packing)
        return packing.unpack(self.head(dropout(self.hidden(x), rate)))

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        return self.logits(tokens, self.project(memory))

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x = self.embedding(tokens) + self.positions[cache.positions]
        for number, layer in enumerate(self.layers):
            project = functools.partial(layer.cross_attention.project, cache.context["memory"])
            mix = functools.partial(cache.attend, number)
            x = layer(x, cache.once(number, project), mix, 0.0, Packing())
        return self.head(self.hidden(x[:, -1]))
