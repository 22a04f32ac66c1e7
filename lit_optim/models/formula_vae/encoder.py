"""From a composition and its Tc to a latent vector, and back to those numbers.

Sizes are multiples of `unit`, which is 128 in the full model.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_optim.models.formula_vae.batches import mole_fractions
from lit_optim.models.formula_vae.descriptors import DESCRIPTORS
from lit_optim.models.formula_vae.formulas import SLOTS, SYMBOLS

POOLING_HEADS = 8
# Waves with these periods tell an amount's decimal digits, and its halves, quarters and fifths.
PERIODS = [10.0**power / part for power in range(-2, 4) for part in (1, 2, 4, 5)]
QUIET_LOG_VARIANCE = -4.0


def stack(inputs: int, *layers: tuple[int, str], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers, each followed by any of N (LayerNorm), G (GELU) and D (dropout)."""
    modules: list[nn.Module] = []
    for outputs, letters in layers:
        after = {"N": nn.LayerNorm(outputs), "G": nn.GELU(), "D": nn.Dropout(dropout)}
        modules += [nn.Linear(inputs, outputs), *(after[letter] for letter in letters)]
        inputs = outputs
    return nn.Sequential(*modules)


class Rebuilt(NamedTuple):
    """`numbers` is Tc and the descriptors. `amounts` is 12 mole fractions and the element count."""

    numbers: Tensor
    amounts: Tensor
    summary: Tensor


class ElementPooling(nn.Module):
    """Attention over the slots, with a learned query for each head. It is blind to their order."""

    def __init__(self, unit: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(len(SYMBOLS) + 1, unit)
        self.query = nn.Parameter(torch.empty(POOLING_HEADS, unit // POOLING_HEADS))
        self.kv = nn.Linear(unit, 2 * unit)
        self.out = stack(unit, (unit, "N"), (2 * unit, "NGD"), dropout=dropout)

    def forward(self, elements: Tensor, fractions: Tensor) -> Tensor:
        slots = self.embedding(elements) * fractions[..., None]
        key, value = self.kv(slots).unflatten(-1, (2, *self.query.shape)).unbind(2)
        scores = (key * self.query).sum(-1) / math.sqrt(self.query.shape[1])
        weights = scores.masked_fill(elements[..., None] == 0, -math.inf).softmax(1)
        weights = F.dropout(weights, self.dropout, self.training)
        return self.out((weights[..., None] * value).sum(1).flatten(1))


class Terms(nn.Module):
    """`unit` more latent dimensions for each slot, from its element and its amount as written."""

    frequencies: Tensor

    def __init__(self, unit: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.tau / torch.tensor(PERIODS))
        self.embedding = nn.Embedding(len(SYMBOLS) + 1, unit)
        self.mix = stack(unit + 2 * len(PERIODS), (8 * unit, "NG"), (2 * unit, ""))

    def forward(self, elements: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
        phases = amounts[..., None] * self.frequencies
        inputs = torch.cat([self.embedding(elements), phases.sin(), phases.cos()], -1)
        mean, log_variance = self.mix(inputs).chunk(2, -1)
        return mean.flatten(1), log_variance.flatten(1) + QUIET_LOG_VARIANCE


class Encoder(nn.Module):
    def __init__(self, unit: int, latent: int, dropout: float, ordered: bool) -> None:
        super().__init__()

        def layers(inputs: int, *rest: tuple[int, str]) -> nn.Sequential:
            return stack(inputs, *rest, dropout=dropout)

        self.latent = latent
        self.elements = ElementPooling(unit, dropout)
        self.descriptors = layers(DESCRIPTORS, (4 * unit, "NGD"), (2 * unit, "NG"))
        self.tc = layers(1, (unit, "G"), (2 * unit, "NG"))
        self.fusion = layers(6 * unit, (6 * unit, "NGD"), (4 * unit, "NG"), (2 * unit, "NG"))
        self.mean, self.log_variance = nn.Linear(2 * unit, latent), nn.Linear(2 * unit, latent)
        self.terms = Terms(unit) if ordered else None

        self.trunk = layers(latent, (2 * unit, "NGD"), (4 * unit, "NGD"))
        self.tc_head = layers(4 * unit, (2 * unit, "G"), (1, ""))
        self.descriptor_head = layers(4 * unit, (4 * unit, "G"), (DESCRIPTORS, ""))
        self.summary = layers(4 * unit, (2 * unit, "N"))
        self.amount_head = layers(latent, (2 * unit, "NGD"), (unit, "G"), (SLOTS + 1, ""))

    def forward(self, elements: Tensor, amounts: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The latent vector's mean and log-variance, in float32."""
        parts = [
            self.elements(elements, mole_fractions(amounts)),
            self.descriptors(numbers[:, 1:]),
            self.tc(numbers[:, :1]),
        ]
        fused = self.fusion(torch.cat(parts, 1))
        mean, log_variance = self.mean(fused), self.log_variance(fused)
        if self.terms:
            more = self.terms(elements, amounts)
            mean, log_variance = (
                torch.cat([mean, more[0]], 1),
                torch.cat([log_variance, more[1]], 1),
            )
        return mean.float(), log_variance.float()

    def rebuild(self, z: Tensor) -> Rebuilt:
        z = z[:, : self.latent]
        trunk = self.trunk(z)
        numbers = torch.cat([self.tc_head(trunk), self.descriptor_head(trunk)], 1)
        return Rebuilt(numbers.float(), self.amount_head(z).float(), self.summary(trunk))
