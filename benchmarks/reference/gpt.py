"""A plain GPT with AdamW in float32, the plain loss, and fine-tuning on padded batches."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class PlainGPT(nn.Module):
    def __init__(self, vocab_size, context, depth, width, heads):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
            )
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def train(model, batches, steps, rate):
    """Yields after each step. The rate rises for 5% of the steps, then follows a cosine."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0.1)
    for step in range(steps):
        factor = min((step + 1) / (0.05 * steps), 0.55 + 0.45 * math.cos(math.pi * step / steps))
        optimizer.param_groups[0]["lr"] = rate * factor
        inputs, targets = batches(step)
        F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step + 1


def plain_loss(hidden, head, targets):
    logits = 15 * torch.tanh(F.linear(hidden, head).float() / 15)
    return F.cross_entropy(logits, targets, reduction="sum")


def padded_batch(conversations, length=None):
    """From pairs of tokens and supervised flags, to the longest's length or to `length`."""
    tokens = pad_sequence([torch.tensor(tokens) for tokens, _ in conversations], True)
    supervised = pad_sequence([torch.tensor(flags) for _, flags in conversations], True)
    extra = (0, length + 1 - tokens.shape[1] if length else 0)
    tokens, supervised = F.pad(tokens, extra), F.pad(supervised, extra)
    return tokens[:, :-1], tokens.where(supervised, -100)[:, 1:]
