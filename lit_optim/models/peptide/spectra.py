"""A batch of spectra, and the one preprocessing path for simulated and real ones."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_optim.errors import require, require_positive
from lit_optim.models.peptide.residues import PROTON

MAX_CHARGE = 6
MAX_RAW_PEAKS = 1_000_000


class RawSpectrum(NamedTuple):
    position: int  # in the file, from 0
    mz: np.ndarray
    intensity: np.ndarray
    precursor_mz: float | None
    charges: list[int]
    peptide: str | None
    reference: str  # as mzTab's `spectra_ref` names it
    retention_sec: float | None
    unusable: str | None = None  # why


@dataclass
class Source:
    """What a report says about a spectrum."""

    reference: str
    precursor_mz: float | None
    retention_sec: float | None


class Spectra(NamedTuple):
    """Preprocessed spectra. Peaks come strongest first, then padding."""

    mz: Tensor  # (batch, peaks)
    intensity: Tensor  # (batch, peaks), unit L2 norm
    mask: Tensor  # (batch, peaks), True for a real peak
    precursor_mass: Tensor  # (batch,), neutral, in Da
    charge: Tensor  # (batch,)


class Batch(NamedTuple):
    spectra: Spectra
    targets: Tensor  # (batch, slots): SOS, residues, EOS, then PAD
    position: Tensor  # (batch,), in the input; -1 for a row that only evens out the ranks
    spectrum_loss_weight: float = 0.0
    sources: tuple[Source, ...] = ()


@dataclass
class Preprocessing:
    """How raw peaks become the network's input.

    Args:
        min_mz: Lowest m/z kept.
        max_mz: Highest m/z kept.
        precursor_window_da: Peaks this close to the precursor's m/z are removed.
        min_intensity: Share of the highest peak, after the square root, that a peak must reach.
        max_peaks: Only this many of the strongest peaks are kept.
        min_peaks: A file's spectra that are left with fewer peaks are skipped.
    """

    min_mz: float = 50.0
    max_mz: float = 2000.0
    precursor_window_da: float = 2.0
    min_intensity: float = 0.01
    max_peaks: int = 100
    min_peaks: int = 6

    def __post_init__(self) -> None:
        require_positive(min_peaks=self.min_peaks)
        require(self.min_mz < self.max_mz, f"min_mz {self.min_mz} must be below max_mz.")
        require(self.min_peaks <= self.max_peaks, f"max_peaks {self.max_peaks} is below min_peaks.")

    def apply(self, mz: Tensor, intensity: Tensor, precursor_mz: Tensor, charge: Tensor) -> Spectra:
        """Preprocess `(batch, peaks)` raw peaks, in which an intensity of 0 marks padding."""
        keep = (mz >= self.min_mz) & (mz <= self.max_mz)
        keep &= (mz - precursor_mz[:, None]).abs() > self.precursor_window_da
        intensity, order = (intensity * keep).sqrt().sort(dim=1, descending=True, stable=True)
        intensity, order = intensity[:, : self.max_peaks], order[:, : self.max_peaks]
        mask = (intensity > 0) & (intensity >= self.min_intensity * intensity[:, :1])
        return Spectra(
            mz=(mz.gather(1, order) * mask).float(),
            intensity=torch.nn.functional.normalize(intensity * mask, dim=1).float(),
            mask=mask,
            precursor_mass=((precursor_mz - PROTON) * charge).float(),
            charge=charge,
        )
