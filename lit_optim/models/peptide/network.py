"""The recursive sequencer, after Jolicoeur-Martineau's Tiny Recursive Model (2025).

An encoder reads the spectrum once. One small decoder, the core, is then applied again and again to
refine a guess `y` at all answer slots together, by way of a latent state `z`.
"""

import math

import torch
from torch import Tensor, nn

from lit_optim.models.peptide.gaps import gap_feature_count, gap_features, with_hidden_peak
from lit_optim.models.peptide.residues import SPECIAL_TOKENS
from lit_optim.models.peptide.spectra import MAX_CHARGE, Spectra
from lit_optim.nn.transformer import DecoderLayer, EncoderLayer, KeysValues

INTENSITY_CHANNELS = 32
CHARGE_CHANNELS = 16
MAX_FREQUENCY = 20_000


class MassEmbedding(nn.Module):
    """Sines and cosines of a mass, at log-spaced frequencies, with a learned scale."""

    def __init__(self, channels: int, max_mass: float) -> None:
        super().__init__()
        self.max_mass = max_mass
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, mass: Tensor) -> Tensor:
        # Not a buffer, which `.half()` would round. Phases reach 1e5, so they take float64.
        count = len(self.scale) // 2
        steps = torch.arange(count, device=mass.device).double()
        frequency = MAX_FREQUENCY ** (steps / max(1, count - 1))
        turns = (mass.double()[..., None] / self.max_mass * frequency).frac().float()
        phase = 2 * math.pi * turns
        return torch.cat([phase.sin(), phase.cos()], -1) * self.scale


class SpectrumEncoder(nn.Module):
    def __init__(
        self, width: int, layers: list[EncoderLayer], gap_masses: Tensor | None = None
    ) -> None:
        super().__init__()
        self.peak_mass = MassEmbedding(width - INTENSITY_CHANNELS, max_mass=2000)
        self.intensity = nn.Sequential(
            nn.Linear(1, INTENSITY_CHANNELS),
            nn.ReLU(),
            nn.Linear(INTENSITY_CHANNELS, INTENSITY_CHANNELS),
        )
        self.precursor_mass = MassEmbedding(width - CHARGE_CHANNELS, max_mass=3000)
        self.charge = nn.Embedding(MAX_CHARGE + 1, CHARGE_CHANNELS)
        self.precursor = nn.Parameter(0.02 * torch.randn(width))
        self.gap_masses: Tensor | None
        self.register_buffer("gap_masses", gap_masses, persistent=False)
        if gap_masses is not None:
            self.gaps = nn.Linear(gap_feature_count(len(gap_masses)), width)
            # A peak has only a few active gaps. They must outweigh its raw mass from the start.
            nn.init.normal_(self.gaps.weight, std=0.3)
            nn.init.constant_(self.peak_mass.scale, 0.1)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def forward(self, spectra: Spectra) -> tuple[Tensor, Tensor]:
        """The memory `(batch, precursor and peaks, width)` and its attention mask."""
        if self.gap_masses is not None:
            spectra = with_hidden_peak(spectra, self.gap_masses)
        log_intensity = spectra.intensity.where(spectra.mask, 1.0).log()[..., None]
        peaks = torch.cat([self.peak_mass(spectra.mz), self.intensity(log_intensity).float()], -1)
        if self.gap_masses is not None:
            peaks = peaks + self.gaps(gap_features(spectra, self.gap_masses))
        precursor = self.precursor + torch.cat(
            [self.precursor_mass(spectra.precursor_mass), self.charge(spectra.charge)], -1
        )
        x = torch.cat([precursor[:, None], peaks], 1)
        mask = nn.functional.pad(spectra.mask, (1, 0), value=True)[:, None, None]
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x), mask


class Core(nn.Module):
    def __init__(self, width: int, layers: list[DecoderLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def project(self, memory: Tensor) -> list[KeysValues]:
        """Each layer's keys and values of the spectrum, which all latent passes share."""
        return [layer.cross_attention.project(memory) for layer in self.layers]  # type: ignore[union-attr,operator]

    def forward(
        self, x: Tensor, memory: list[KeysValues] | None = None, mask: Tensor | None = None
    ) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(x, mask, memory[depth] if memory else None)
        return self.norm(x)


class RecursiveSequencer(nn.Module):
    """See `PeptideSequencer` for the arguments. `masses` holds the mass of each token."""

    def __init__(
        self,
        masses: Tensor,
        *,
        max_length: int = 23,
        width: int = 256,
        heads: int = 4,
        hidden: int = 1024,
        encoder_layers: int = 2,
        core_layers: int = 2,
        supervision_steps: int = 8,
        latent_steps: int = 4,
        dropout: float = 0.1,
        mass_gaps: bool = False,
    ) -> None:
        super().__init__()
        self.supervision_steps = supervision_steps
        self.latent_steps = latent_steps
        shape = (width, heads, hidden, dropout)
        max_slots = max_length + 2
        self.encoder = SpectrumEncoder(
            width,
            [EncoderLayer(*shape) for _ in range(encoder_layers)],
            masses[SPECIAL_TOKENS:].clone() if mass_gaps else None,
        )
        self.core = Core(width, [DecoderLayer(*shape) for _ in range(core_layers)])
        self.y_start = nn.Parameter(torch.zeros(max_slots, len(masses)))
        self.z_start = nn.Parameter(0.02 * torch.randn(max_slots, width))
        self.position = nn.Parameter(torch.randn(max_slots, width))
        self.embed = nn.Linear(len(masses), width)
        self.head = nn.Linear(width, len(masses))

    def forward(self, spectra: Spectra, slots: int) -> Tensor:
        """Logits after each supervision step: `(steps, batch, slots, tokens)`, in float32."""
        encoded, mask = self.encoder(spectra)
        memory = self.core.project(encoded)
        # Copies, not views, so that every step has the same layout and compiles once.
        y, z = (
            start[:slots].repeat(encoded.shape[0], 1, 1) for start in (self.y_start, self.z_start)
        )
        guesses = []
        for _ in range(self.supervision_steps):
            y, z = self.refine(y, z, memory, mask)
            guesses.append(y)
        return torch.stack(guesses)

    def refine(
        self, y: Tensor, z: Tensor, memory: list[KeysValues], mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One supervision step."""
        guess = self.embed(y.softmax(-1)) + self.position[: y.shape[1]]
        for _ in range(self.latent_steps):
            z = self.core(guess + z, memory, mask) + z
        return self.head(self.core(guess + z)).float(), z
