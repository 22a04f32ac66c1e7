"""Pre-norm transformer layers, with dropout on the residual branches only."""

from torch import Tensor, nn

from lit_optim.hardware.kernels import attend, dropout

KeysValues = tuple[Tensor, Tensor]


def split_heads(x: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """`(batch, length, parts * width)` to `parts` tensors of `(batch, heads, length, dim)`."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4).contiguous().unbind()


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = split_heads(self.qkv(self.norm(x)), 3, self.heads)
        return self.out(merge_heads(attend(query, key, value, mask)))


class CrossAttention(nn.Module):
    """Attention to a memory whose keys and values are projected once and then reused."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def project(self, memory: Tensor) -> KeysValues:
        key, value = split_heads(self.kv(memory), 2, self.heads)
        return key, value

    def forward(self, x: Tensor, memory: KeysValues, mask: Tensor | None = None) -> Tensor:
        (query,) = split_heads(self.query(self.norm(x)), 1, self.heads)
        return self.out(merge_heads(attend(query, *memory, mask)))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.attention = SelfAttention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + dropout(branch, self.dropout if self.training else 0.0)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.add(x, self.attention(x, mask))
        return self.add(x, self.feed_forward(x))


class DecoderLayer(EncoderLayer):
    """Unmasked self-attention, cross-attention, feed-forward."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(width, heads, hidden, dropout)
        self.cross_attention = CrossAttention(width, heads)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, memory: KeysValues | None = None
    ) -> Tensor:
        """`mask` selects from `memory`. Without one, cross-attention reads this layer's input."""
        memory = memory or self.cross_attention.project(x)
        x = self.add(x, self.attention(x))
        x = self.add(x, self.cross_attention(x, memory, mask))
        return self.add(x, self.feed_forward(x))
