"""Simulated spectra, a whole batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_optim.errors import require, require_positive
from lit_optim.models.peptide import residues
from lit_optim.models.peptide.residues import PAD, PROTON, WATER, ResidueTable, with_ends
from lit_optim.models.peptide.spectra import Batch, Preprocessing

NEUTRAL_LOSSES = ((WATER, "STED"), (residues.AMMONIA, "RKNQ"))
NEUTRAL_LOSS_INTENSITY = 0.3


@dataclass
class Stage:
    """One stage of the curriculum.

    Args:
        steps: Optimizer steps. The last stage goes on for as long as training does.
        min_length: Fewest residues.
        max_length: Most residues.
        noise_peaks: Peaks added at random masses.
        dropped: Probability that a fragment's peak is missing.
        mass_error_ppm: Deviation of the Gaussian error on every mass.
        intensity_noise: Deviation of a Gaussian factor, around 1, on every intensity.
        spectrum_loss: Weight of the auxiliary spectrum loss.
        a_ions: Add a ions to the b and y ions.
        neutral_losses: Add the water and ammonia losses of b and y ions.
    """

    steps: int = 8000
    min_length: int = 7
    max_length: int = 10
    noise_peaks: int = 0
    dropped: float = 0.0
    mass_error_ppm: float = 0.0
    intensity_noise: float = 0.0
    spectrum_loss: float = 0.0
    a_ions: bool = False
    neutral_losses: bool = False

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)
        require(
            2 <= self.min_length <= self.max_length,
            f"A stage needs 2 <= min_length <= max_length, not {self.min_length} and "
            f"{self.max_length}.",
        )
        require(0 <= self.dropped < 1, f"dropped must be in [0, 1), not {self.dropped}.")
        for name in ("noise_peaks", "mass_error_ppm", "intensity_noise", "spectrum_loss"):
            require(getattr(self, name) >= 0, f"{name} cannot be {getattr(self, name)}.")


CURRICULUM = (
    Stage(8000, 7, 10),
    Stage(8000, 7, 10, spectrum_loss=0.1),
    Stage(6000, 7, 12, 1, 0.02, 2.0, spectrum_loss=0.1),
    Stage(6000, 7, 12, 2, 0.05, 5.0, spectrum_loss=0.12),
    Stage(10000, 7, 15, 5, 0.10, 10.0, spectrum_loss=0.15),
    Stage(12000, 7, 18, 8, 0.15, 15.0, intensity_noise=0.2, spectrum_loss=0.15),
)


def fragment_masses(masses: Tensor) -> tuple[Tensor, Tensor]:
    """Singly charged b and y ions of the bond after each of `(batch, length)` residue masses."""
    prefix = masses.cumsum(1)
    return prefix + PROTON, prefix[:, -1:] - prefix + WATER + PROTON


class Simulator:
    """Random peptides and their spectra. Tensor shapes depend on the stage alone."""

    def __init__(self, table: ResidueTable, preprocessing: Preprocessing) -> None:
        self.table = table
        self.preprocessing = preprocessing
        self.alphabet = torch.tensor(table.plain_tokens())
        self.losses = [(mass, table.among(letters)) for mass, letters in NEUTRAL_LOSSES]

    def __call__(self, stage: Stage, size: int, generator: torch.Generator) -> Batch:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(size, *shape, generator=generator)

        def jitter(x: Tensor, deviation: float) -> Tensor:
            return x * (1 + deviation * torch.randn(x.shape, generator=generator, dtype=x.dtype))

        def beta(a: int, b: int) -> Tensor:
            """The a-th smallest of a + b - 1 uniform draws is Beta(a, b)."""
            return uniform(stage.max_length - 1, a + b - 1).kthvalue(a).values.clamp(min=0.01)

        length = torch.randint(
            stage.min_length, stage.max_length + 1, (size, 1), generator=generator
        )
        draws = torch.randint(len(self.alphabet), (size, stage.max_length), generator=generator)
        is_residue = torch.arange(stage.max_length) < length
        tokens = self.alphabet[draws].where(is_residue, PAD)
        masses = self.table.masses[tokens].double()
        is_bond = is_residue[:, 1:]

        b, y = (ions[:, :-1] for ions in fragment_masses(masses))
        b_intensity, y_intensity = beta(2, 5) * is_bond, beta(2, 2) * is_bond
        series = [(b, b_intensity), (y, y_intensity)]
        if stage.a_ions:
            series.append((b - residues.CARBON_MONOXIDE, beta(2, 5) * is_bond))
        if stage.neutral_losses:
            for loss, can_lose in self.losses:
                seen = can_lose[tokens].cumsum(1)
                in_b, in_y = seen[:, :-1] > 0, seen[:, :-1] < seen[:, -1:]
                series.append((b - loss, NEUTRAL_LOSS_INTENSITY * b_intensity * in_b))
                series.append((y - loss, NEUTRAL_LOSS_INTENSITY * y_intensity * in_y))
        mz, intensity = (torch.cat(column, 1) for column in zip(*series, strict=True))

        intensity = intensity * (uniform(mz.shape[1]) >= stage.dropped)
        mz = jitter(mz, stage.mass_error_ppm * 1e-6)
        mass = jitter(masses.sum(1) + WATER, stage.mass_error_ppm * 1e-6)
        mz = torch.cat([mz, 50 + uniform(stage.noise_peaks) * (mass[:, None] - 50)], 1)
        intensity = torch.cat([intensity, 0.01 + 0.19 * uniform(stage.noise_peaks)], 1)
        intensity = jitter(intensity, stage.intensity_noise).clamp(min=0)
        charge = 2 + (uniform() >= 0.7).long()

        spectra = self.preprocessing.apply(mz, intensity, mass / charge + PROTON, charge)
        return Batch(spectra, with_ends(tokens), torch.arange(size), stage.spectrum_loss)
