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
from lit_optim.nn.transformer import DecoderLayer, KeysValues

causal_attention = functools.partial(attend, causal=True)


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


class Layer(DecoderLayer):
    def forward(  # type: ignore[override]
        self, x: Tensor, memory: KeysValues, rate: float, mix: Callable[..., Tensor]
    ) -> Tensor:
        """Adjacent rows of `x` may share a row of `memory`, and then read it as one long query."""
        x = x + dropout(self.attention(x, mix=mix), rate)
        read = self.cross_attention(x.reshape(len(memory[0]), -1, x.shape[2]), memory)
        x = x + dropout(read.view_as(x), rate)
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

    def logits(self, tokens: Tensor, projected: list[KeysValues], rate: float = 0.0) -> Tensor:
        """`rate` is the dropout, which does not follow train mode: samples are scored without."""
        x = dropout(self.embedding(tokens) + self.positions[: tokens.shape[1]], rate)
        recompute = self.checkpointing and torch.is_grad_enabled()
        for layer, memory in zip(self.layers, projected, strict=True):
            run = functools.partial(checkpoint, layer, use_reentrant=False) if recompute else layer
            x = run(x, memory, rate, causal_attention)
        return self.head(dropout(self.hidden(x), rate))

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        return self.logits(tokens, self.project(memory))

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x = self.embedding(tokens) + self.positions[cache.positions]
        for number, layer in enumerate(self.layers):
            project = functools.partial(layer.cross_attention.project, cache.context["memory"])
            x = layer(x, cache.once(number, project), 0.0, functools.partial(cache.attend, number))
        return self.head(self.hidden(x[:, -1]))
