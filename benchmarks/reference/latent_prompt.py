"""The latent-prompt recipe as first written: ten passes with gradients for each frozen model.

It borrows a `LatentPrompt`'s weights and templates, so that both compute the same thing.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

K, TEMPERATURE, TEACHER_ROWS, RMS_ROWS = 4, 2.0, 4, 65_536


class PlainLatentPrompt(nn.Module):
    def __init__(self, model, examples):
        super().__init__()
        self.encoder, self.adapters = copy.deepcopy(model.encoder), copy.deepcopy(model.adapters)
        self.max_bytes, self.templates = model.hparams.max_bytes, model.templates
        self.frozen = [each.model for each in model.language_models]
        self.longest = [max(len(x.answer) for x in t.tokenize(examples)) for t in self.templates]

    def encode(self, examples, device):
        rows = [torch.tensor(list(x.text().encode()[: self.max_bytes])) for x in examples]
        text = pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        x = self.encoder.embed(text.clamp(min=0))
        for layer in self.encoder.layers:
            x = nn.TransformerEncoderLayer.forward(layer, x, src_key_padding_mask=text < 0)
        return self.encoder.pooler(self.encoder.norm(x), text >= 0)

    def loss(self, examples, autocast=False):
        device = self.frozen[0].device
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            latent = self.encode(examples, device)
        parts = zip(self.frozen, self.adapters, self.templates, self.longest, strict=True)
        return sum(model_loss(latent.float(), examples, *part) for part in parts) / len(self.frozen)

    def step(self, optimizer, examples, autocast):
        optimizer.zero_grad()
        loss = self.loss(examples, autocast)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        optimizer.step()
        return loss.item()


def model_loss(latent, examples, model, adapter, template, longest):
    embed, device = model.get_input_embeddings(), model.device
    tokens = template.tokenize(examples)
    padded = [x.answer + [-100] * (longest - len(x.answer)) for x in tokens]
    labels = torch.tensor(padded, device=device)
    table = embed.weight[torch.randperm(len(embed.weight))[:RMS_ROWS]]
    adapter.embedding_rms.fill_(table.float().square().mean().sqrt().item())
    prefix = adapter(latent).to(model.dtype)
    anchor = torch.tensor([template.after_latent] * len(examples), device=device)

    def logits(count):
        """At every position, after the first `count` tokens of the answer."""
        text = torch.cat([anchor, labels[:, :count].clamp(min=0)], 1)
        return model(inputs_embeds=torch.cat([prefix, embed(text)], 1), use_cache=False).logits

    steps = range(min(K, longest))
    present = [labels[:, step] >= 0 for step in steps]
    positions = sum(bool(rows.any()) for rows in present)

    def mean(values, rows):
        return (values * rows).sum() / rows.sum().clamp(min=1) / positions

    whole = F.cross_entropy(
        logits(longest - 1)[:, -longest:].flatten(0, 1).float(), labels.flatten()
    )
    first = F.cross_entropy(logits(0)[:, -1].float(), labels[:, 0])
    leading = sum(
        mean(F.cross_entropy(logits(step)[:, -1].float(), labels[:, step], reduction="none"), rows)
        for step, rows in zip(steps, present, strict=True)
    )
    teacher, distillation = teacher_logits(model, template, tokens), 0
    for step, rows in zip(steps, present, strict=True):
        ours = (logits(step)[:, -1].float() / TEMPERATURE).log_softmax(-1)
        theirs = (teacher[:, step] / TEMPERATURE).softmax(-1)
        divergence = F.kl_div(ours, theirs, reduction="none").sum(-1)
        distillation = distillation + TEMPERATURE**2 * mean(divergence, rows)
    boost = min(8.0, max(1.0, first.item() / whole.item()))
    return whole + 0.5 * boost * first + 0.5 * leading + distillation


@torch.no_grad()
def teacher_logits(model, template, tokens):
    """`(rows, K, vocabulary)`, from one pass over each full prompt."""
    found = []
    for start in range(0, len(tokens), TEACHER_ROWS):
        part = tokens[start : start + TEACHER_ROWS]
        prompts = [template.framed(template.full_text(x)) for x in part]
        rows = [
            torch.tensor(p + (x.answer + [0] * K)[:K]) for p, x in zip(prompts, part, strict=True)
        ]
        text = pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
        logits = model(text.clamp(min=0), attention_mask=text >= 0, use_cache=False).logits
        found += [row[len(p) - 1 :][:K].float() for row, p in zip(logits, prompts, strict=True)]
    return torch.stack(found)
