"""The peptide sequencer as a competent researcher would first write it, from torch's own layers.

It pads every spectrum to 100 peaks and every answer to 25 slots, simulates one spectrum at a time
in Python, and reads each loss back to the host. It is the baseline of the benchmarks and the oracle
of the tests.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from lit_optim.models.peptide.residues import EOS, PAD, PROTON, SOS, STANDARD_RESIDUES, WATER

MASSES = [0.0] * 4 + list(STANDARD_RESIDUES.values())
MAX_PEAKS, MAX_SLOTS = 100, 25


class MassEmbedding(nn.Module):
    def __init__(self, channels, max_mass):
        super().__init__()
        frequency = torch.logspace(0, math.log10(20_000), channels // 2, dtype=torch.float64)
        self.register_buffer("frequency", frequency / max_mass, persistent=False)
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, mass):
        phase = 2 * math.pi * self.frequency * mass[..., None]
        return torch.cat([phase.sin(), phase.cos()], -1).float() * self.scale


class PlainSequencer(nn.Module):
    """With `residual_dropout_only`, it computes what the product's network does."""

    def __init__(self, width=256, hidden=1024, steps=8, dropout=0.1, residual_dropout_only=False):
        super().__init__()
        self.steps = steps
        layer = {"activation": "gelu", "batch_first": True, "norm_first": True, "dropout": dropout}
        self.peak_mass = MassEmbedding(width - 32, 2000)
        self.intensity = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 32))
        self.precursor_mass = MassEmbedding(width - 16, 3000)
        self.charge = nn.Embedding(7, 16)
        self.precursor = nn.Parameter(0.02 * torch.randn(width))
        self.encoder = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, hidden, **layer) for _ in range(2)
        )
        self.encoder_norm = nn.LayerNorm(width)
        self.core = nn.ModuleList(
            nn.TransformerDecoderLayer(width, 4, hidden, **layer) for _ in range(2)
        )
        self.core_norm = nn.LayerNorm(width)
        self.y_start = nn.Parameter(torch.zeros(MAX_SLOTS, len(MASSES)))
        self.z_start = nn.Parameter(0.02 * torch.randn(MAX_SLOTS, width))
        self.position = nn.Parameter(torch.randn(MAX_SLOTS, width))
        self.embed = nn.Linear(len(MASSES), width)
        self.head = nn.Linear(width, len(MASSES))
        if residual_dropout_only:
            for block in [*self.encoder, *self.core]:
                block.dropout.p = block.self_attn.dropout = 0.0
            for block in self.core:
                block.multihead_attn.dropout = 0.0

    def run_core(self, x, memory=None, padding=None):
        for layer in self.core:
            x = layer(x, x if memory is None else memory, memory_key_padding_mask=padding)
        return self.core_norm(x)

    def forward(self, mz, intensity, mask, precursor_mass, charge, slots=MAX_SLOTS):
        log_intensity = intensity.clamp(min=1e-8).log()[..., None]
        peaks = torch.cat([self.peak_mass(mz), self.intensity(log_intensity)], -1)
        precursor = torch.cat([self.precursor_mass(precursor_mass), self.charge(charge)], -1)
        memory = torch.cat([(self.precursor + precursor)[:, None], peaks], 1)
        padding = F.pad(~mask, (1, 0), value=False)
        for layer in self.encoder:
            memory = layer(memory, src_key_padding_mask=padding)
        memory = self.encoder_norm(memory)

        y = self.y_start[:slots].expand(len(mz), -1, -1)
        z = self.z_start[:slots].expand(len(mz), -1, -1)
        guesses = []
        for _ in range(self.steps):
            e = self.embed(y.softmax(-1)) + self.position[:slots]
            for _ in range(4):
                z = self.run_core(e + z, memory, padding) + z
            y = self.head(self.run_core(e + z))
            guesses.append(y)
        return guesses


def step_losses(guesses, targets):
    return [F.cross_entropy(y.flatten(0, 1), targets.flatten(), ignore_index=PAD) for y in guesses]


def weighted(losses):
    return sum(n * loss for n, loss in enumerate(losses, 1)) / sum(range(len(losses) + 1))


def spectrum_loss(logits, targets, mz, mask):
    masses = torch.tensor(MASSES, device=logits.device)
    is_residue = targets[:, 1:] > EOS
    expected = (logits[:, 1:].float().softmax(-1) * masses).sum(-1) * is_residue
    b = expected.cumsum(1)[:, :-1] + PROTON
    y = expected.sum(1, keepdim=True) - b + WATER + 2 * PROTON
    distance = (torch.stack([b, y])[..., None] - mz[:, None]).abs()
    distance = distance.masked_fill(~mask[:, None], 1e5).amin(-1)
    return distance[:, is_residue[:, 1:]].log1p().mean()


def fragments(tokens):
    """The b and y ions of a peptide."""
    masses = [MASSES[token] for token in tokens]
    cuts = range(1, len(masses))
    b = [sum(masses[:cut]) + PROTON for cut in cuts]
    return b, [sum(masses[cut:]) + WATER + PROTON for cut in cuts]


def preprocess(peaks, precursor_mz):
    peaks = [(mz, i**0.5) for mz, i in peaks if 50 <= mz <= 2000 and abs(mz - precursor_mz) > 2]
    highest = max(i for _, i in peaks)
    peaks = sorted((p for p in peaks if p[1] >= 0.01 * highest), key=lambda p: -p[1])[:MAX_PEAKS]
    norm = math.sqrt(sum(i * i for _, i in peaks))
    return [(mz, i / norm) for mz, i in peaks]


def simulate(stage, slots=MAX_SLOTS):
    """One padded example: the network's inputs, then the target."""
    length = random.randint(stage.min_length, stage.max_length)
    tokens = [random.randrange(4, len(MASSES)) for _ in range(length)]
    b, y = fragments(tokens)
    peaks = [(mz, max(0.01, random.betavariate(2, 5))) for mz in b]
    peaks += [(mz, max(0.01, random.betavariate(2, 2))) for mz in y]
    error = stage.mass_error_ppm * 1e-6
    peaks = [
        (mz * random.gauss(1, error), i) for mz, i in peaks if random.random() >= stage.dropped
    ]
    mass = (sum(MASSES[token] for token in tokens) + WATER) * random.gauss(1, error)
    peaks += [
        (random.uniform(50, mass), random.uniform(0.01, 0.2)) for _ in range(stage.noise_peaks)
    ]
    peaks = [(mz, max(0.0, i * random.gauss(1, stage.intensity_noise))) for mz, i in peaks]
    charge = 2 if random.random() < 0.7 else 3
    peaks = preprocess(peaks, mass / charge + PROTON)
    mz, intensity = torch.tensor(peaks + [(0.0, 0.0)] * (MAX_PEAKS - len(peaks))).T
    target = torch.tensor([SOS, *tokens, EOS] + [PAD] * (slots - length - 2))
    return mz, intensity, intensity > 0, torch.tensor(mass), torch.tensor(charge), target


class PlainTraining:
    """The training loop's body, with its optimizer, clipping and moving average."""

    def __init__(self, stage, device, bfloat16, batch_size=64, slots=MAX_SLOTS, **network):
        self.stage, self.device, self.bfloat16 = stage, device, bfloat16
        self.batch_size, self.slots = batch_size, slots
        self.model = PlainSequencer(**network).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, weight_decay=0.01)
        self.average = torch.optim.swa_utils.AveragedModel(
            self.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
        )

    def step(self):
        examples = [simulate(self.stage, self.slots) for _ in range(self.batch_size)]
        *inputs, targets = (x.to(self.device) for x in torch.utils.data.default_collate(examples))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            guesses = self.model(*inputs, slots=self.slots)
            losses = step_losses(guesses, targets)
            loss = weighted(losses)
            if weight := self.stage.spectrum_loss:
                loss = loss + weight * spectrum_loss(guesses[-1], targets, inputs[0], inputs[2])
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.average.update_parameters(self.model)
        return [value.item() for value in (loss, *losses)]
