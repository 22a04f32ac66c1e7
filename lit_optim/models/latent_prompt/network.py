"""The trainable parts: an encoder from a prompt to a few vectors, and an adapter for each model."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_optim.hardware.device import is_cpu
from lit_optim.hardware.kernels import attend
from lit_optim.nn.transformer import merge_heads, split_heads

CPU_PIECE_BYTES = 1024
LENGTH_MULTIPLE = 64  # each new size of a matrix product costs oneDNN a new kernel


class PostNormLayer(nn.TransformerEncoderLayer):
    """Torch's layer, with the attention kernel that suits the device."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, 4 * width, 0.0, "gelu", batch_first=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        attention = self.self_attn
        qkv = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = split_heads(qkv, 3, attention.num_heads)
        mixed = attend(query, key, value, mask[:, None, None])
        x = self.norm1(x + attention.out_proj(merge_heads(mixed)))
        return self.norm2(x + self.linear2(F.gelu(self.linear1(x))))


class Pooler(nn.Module):
    """Learned queries read `(rows, length, width)` states, and become `(rows, slots, width)`."""

    def __init__(self, width: int, heads: int, slots: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(slots, width) / math.sqrt(width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.gate = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        queries = self.queries.expand(len(states), -1, -1)
        read = self.attention(queries, states, states, key_padding_mask=~mask)[0]
        x = queries + self.gate(queries + read).sigmoid() * read
        return x + self.mlp(x)


class ByteEncoder(nn.Module):
    def __init__(self, width: int, heads: int, slots: int, depth: int, checkpointing: bool) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(PostNormLayer(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.pooler = Pooler(width, heads, slots)

    def embed(self, text: Tensor) -> Tensor:
        width = self.embedding.embedding_dim
        rates = 1e-4 ** (torch.arange(0, width, 2, device=text.device) / width)
        phases = torch.arange(text.shape[1], device=text.device)[:, None] * rates
        return self.embedding(text) + torch.cat([phases.sin(), phases.cos()], 1)

    def forward(self, text: Tensor, mask: Tensor) -> Tensor:
        """`text` is `(rows, length)` bytes.

        A CPU takes a few rows at a time, which stay in its cache. Recomputing them for the
        backward pass then costs less than that saves.
        """
        size = max(1, CPU_PIECE_BYTES // text.shape[1]) if is_cpu(text.device) else len(text)
        if size >= len(text):
            return self._encode(text, mask)
        pieces = map(_trimmed, text.split(size), mask.split(size))
        return torch.cat([checkpoint(self._encode, *x, use_reentrant=False) for x in pieces])

    def _encode(self, text: Tensor, mask: Tensor) -> Tensor:
        x = self.embed(text)
        for layer in self.layers:
            x = (
                checkpoint(layer, x, mask, use_reentrant=False)
                if self.checkpointing
                else layer(x, mask)
            )
        return self.pooler(self.norm(x), mask)


def _trimmed(text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    length = math.ceil(int(mask.sum(1).max()) / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
    return text[:, :length], mask[:, :length]


class StateEncoder(nn.Module):
    """Pools the token states of a frozen text encoder."""

    def __init__(self, width: int, heads: int, slots: int, state_width: int) -> None:
        super().__init__()
        self.pooler = Pooler(state_width, math.gcd(state_width, heads), slots)
        self.projection = nn.Linear(state_width, width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.projection(self.pooler(states.float(), mask))


class Adapter(nn.Module):
    """From a latent to one model's input embeddings, at the RMS of that model's own."""

    embedding_rms: Tensor

    def __init__(self, width: int, slots: int, model_width: int) -> None:
        super().__init__()
        hidden = 2 * width
        self.slots = nn.Parameter(0.02 * torch.randn(slots, width))
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            *(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU()),
            nn.Linear(hidden, model_width),
        )
        self.skip, self.gate, self.shift = (nn.Linear(width, model_width) for _ in range(3))
        self.last_norm = nn.LayerNorm(model_width)
        self.register_buffer("embedding_rms", torch.zeros(()))  # until the model has been loaded

    def forward(self, latent: Tensor) -> Tensor:
        x = self.norm(latent + self.slots)
        x = (self.mlp(x) + self.skip(x)) * self.gate(latent).sigmoid() + self.shift(latent)
        x = self.last_norm(x.float())
        return x * (self.embedding_rms * x.square().mean((1, 2), keepdim=True).rsqrt())
