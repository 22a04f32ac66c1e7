"""The formula VAE as one would first write it: torch's layers, padding to 60, rewards in a loop.

The encoder and the memory's projections have no fast path, so they are copies of the model's own.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from lit_optim.models.formula_vae.formulas import END, MAX_TOKENS, PAD, START, VOCABULARY


def reward(sample, target):
    """Both are lists of tokens, through END."""
    misses = matches = penalty = 0
    inside = False
    for place in range(max(len(sample), len(target))):
        got, wanted = (VOCABULARY[x[place]] if place < len(x) else "" for x in (sample, target))
        inside = (inside or wanted == "(") and wanted != ")"
        if got == wanted:
            matches += 1
            continue
        misses += 1
        if wanted in ("(", ")", "/"):
            penalty -= 5
        elif inside:
            penalty -= 10 * (1 + 2 * abs(int(wanted) - (int(got) if got.isdigit() else 0)) / 9)
    if misses <= 3:
        return [100, 50 + penalty, 25 + penalty, 10 + penalty][misses]
    score = matches - 0.5 * misses - 2 * abs(len(sample) - len(target)) + penalty
    return min(5, max(-100, score))


def padded(rows, device):
    """START, the row, and PAD up to 60."""
    full = [[START, *row] + [PAD] * (MAX_TOKENS - 1 - len(row)) for row in rows]
    return torch.tensor(full, device=device)


class PlainVAE(nn.Module):
    """With the weights of a FormulaVAE."""

    def __init__(self, model):
        super().__init__()
        source, settings = copy.deepcopy(model.decoder), model.hparams
        self.encoder, self.memory = copy.deepcopy(model.encoder), copy.deepcopy(model.memory)
        self.embedding, self.drop = source.embedding, nn.Dropout(settings.dropout)
        self.register_buffer("positions", source.positions)
        self.head = nn.Sequential(source.hidden, self.drop, source.head)
        self.layers = nn.ModuleList()
        for ours in source.layers:
            sizes = settings.width, settings.heads, 4 * settings.width, settings.dropout
            layer = nn.TransformerDecoderLayer(*sizes, "gelu", batch_first=True, norm_first=True)
            # As in ours, only the residual branches have dropout.
            layer.self_attn.dropout = layer.multihead_attn.dropout = layer.dropout.p = 0.0
            own, cross = ours.attention, ours.cross_attention
            layer.norm1, layer.norm2 = own.norm, cross.norm
            layer.norm3, layer.linear1, _, layer.linear2 = ours.feed_forward
            layer.self_attn.out_proj, layer.multihead_attn.out_proj = own.out, cross.out
            for name in ("weight", "bias"):
                joined = torch.cat([getattr(cross.query, name), getattr(cross.kv, name)])
                setattr(layer.self_attn, f"in_proj_{name}", getattr(own.qkv, name))
                setattr(layer.multihead_attn, f"in_proj_{name}", nn.Parameter(joined.detach()))
            self.layers.append(layer)

    def logits(self, tokens, memory):
        x = self.drop(self.embedding(tokens) + self.positions)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.layers:
            x = layer(x, memory, tgt_mask=mask, tgt_is_causal=True)
        return self.head(x).float()

    @torch.no_grad()
    def decode(self, memory, temperature=0.0, steps=None):
        """Self-attention is cached, and cross-attention projects the memory at each position."""
        token = torch.full((len(memory), 1), START, device=memory.device)
        caches, written = [[] for _ in self.layers], []
        for position in self.positions[:steps]:
            x = self.embedding(token) + position
            for layer, cache in zip(self.layers, caches, strict=True):
                own = layer.self_attn
                parts = F.linear(layer.norm1(x), own.in_proj_weight, own.in_proj_bias)
                query, *pair = parts.unflatten(2, (3, own.num_heads, -1)).permute(2, 0, 3, 1, 4)
                cache[:] = [torch.cat(p, 2) for p in zip(cache, pair, strict=False)] or pair
                x = x + own.out_proj(
                    F.scaled_dot_product_attention(query, *cache).flatten(1)[:, None]
                )
                x = x + layer.multihead_attn(layer.norm2(x), memory, memory, need_weights=False)[0]
                x = x + layer.linear2(F.gelu(layer.linear1(layer.norm3(x))))
            logits = self.head(x)[:, 0].float()
            if temperature:
                token = torch.multinomial((logits / temperature).softmax(-1), 1)
            else:
                token = logits.argmax(-1, keepdim=True)
            written.append(token)
            if not steps and (torch.cat(written, 1) == END).any(1).all():
                break
        rows = torch.cat(written, 1).tolist()
        return [row[: row.index(END) + 1] if END in row else row for row in rows]

    def reconstruct(self, batch, steps=None):
        with torch.no_grad():
            z = self.encoder(batch.elements, batch.amounts, batch.numbers)[0]
            return self.decode(self.memory(z, self.encoder.rebuild(z)), steps=steps)

    def loss(self, batch, ratio=1.0, reinforce_weight=0.0, samples=None):
        """In the first epoch. `samples` stands in for the two rollouts of each formula."""
        mean, log_variance = self.encoder(batch.elements, batch.amounts, batch.numbers)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        rebuilt = self.encoder.rebuild(z)
        memory = self.memory(z, rebuilt)
        rows = [[token for token in row if token >= 0] for row in batch.labels.tolist()]
        tokens = padded(rows, z.device)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        if ratio < 1:
            with torch.no_grad():
                predicted = self.logits(inputs, memory).argmax(-1)
            kept = torch.rand(inputs.shape, device=z.device) < ratio
            inputs = torch.where(kept, inputs, torch.cat([inputs[:, :1], predicted[:, :-1]], 1))
        logits, targets = self.logits(inputs, memory)[targets != PAD], targets[targets != PAD]
        right = (-F.cross_entropy(logits, targets, reduction="none")).exp()
        smoothed = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)

        occupied = (batch.elements > 0).float()
        errors = (rebuilt.amounts[:, :12] - F.normalize(batch.amounts, 1)) ** 2
        loss = (
            ((1 - right) ** 2 * smoothed).mean()
            + 5 * F.mse_loss(rebuilt.numbers[:, 0], batch.numbers[:, 0])
            + F.mse_loss(rebuilt.numbers[:, 1:], batch.numbers[:, 1:])
            + 2 * ((errors * occupied).sum(1) / occupied.sum(1)).mean()
            + 0.5 * F.mse_loss(rebuilt.amounts[:, 12], occupied.sum(1))
            - 0.0001 * 0.5 * (1 + log_variance - mean**2 - log_variance.exp()).mean()
        )
        if reinforce_weight:
            loss = loss + reinforce_weight * self.reinforce(memory, rows, samples)
        return loss

    def reinforce(self, memory, rows, samples):
        self.eval()
        memory = memory.repeat_interleave(2, 0)
        samples = samples or self.decode(memory, 0.8)
        tokens = padded(samples, memory.device)
        logits = self.logits(tokens[:, :-1], memory)
        self.train()
        log_probs = -F.cross_entropy(logits.mT / 0.8, tokens[:, 1:], reduction="none")
        entropies = torch.distributions.Categorical(logits=logits.detach()).entropy().tolist()
        gains = [
            reward(sample, rows[n // 2]) + 0.2 * sum(entropies[n][: len(sample)]) / len(sample)
            for n, sample in enumerate(samples)
        ]
        terms = [
            (gains[n] - gains[n ^ 1]) * log_probs[n, : len(sample)].sum()
            for n, sample in enumerate(samples)
        ]
        return -torch.stack(terms).mean()

    def step(self, optimizer, batch, bfloat16, **options):
        with torch.autocast(batch.labels.device.type, torch.bfloat16, enabled=bfloat16):
            loss = self.loss(batch, **options)
        optimizer.zero_grad()
        loss.backward()
        encoder = set(self.encoder.parameters())
        nn.utils.clip_grad_norm_(self.encoder.parameters(), 1.0)
        nn.utils.clip_grad_norm_([x for x in self.parameters() if x not in encoder], 1.0)
        optimizer.step()
