"""What a spectrum says about a proposed cleavage: the peaks that lie where its ions would."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_optim.models.peptide.residues import AMMONIA, CARBON_MONOXIDE, ISOTOPE, PROTON, WATER
from lit_optim.models.peptide.spectra import Spectra

# Each ion's m/z is `scale * mass + shift`, for one of four sums of residues.
SUFFIX, PREFIX, RESIDUE, PAIR = range(4)
IONS = {
    "y": (SUFFIX, 1.0, WATER + PROTON),
    "b": (PREFIX, 1.0, PROTON),
    "y2+": (SUFFIX, 0.5, WATER / 2 + PROTON),
    "b2+": (PREFIX, 0.5, PROTON),
    "a": (PREFIX, 1.0, PROTON - CARBON_MONOXIDE),
    "b-H2O": (PREFIX, 1.0, PROTON - WATER),
    "y-NH3": (SUFFIX, 1.0, WATER + PROTON - AMMONIA),
    "immonium": (RESIDUE, 1.0, PROTON - CARBON_MONOXIDE),
    "internal": (PAIR, 1.0, PROTON),
}
SATELLITES = (ISOTOPE, ISOTOPE / 2, WATER, AMMONIA, CARBON_MONOXIDE)  # sought on both sides
MATCH_DA, MATCH_PPM = 0.04, 40.0  # together, how far from an ion its peak may lie
BINS_PER_DA = 24
NOMINAL_DA = 1.0005  # peptide masses cluster at its multiples
PEAK_FEATURES, ERROR_FEATURES = 8 + 4 * len(SATELLITES), 5


class Peaks(NamedTuple):
    """All spectra's peaks in one list, with a table that finds the nearest to any m/z."""

    mz: Tensor  # (spectra * peaks,)
    nearest: Tensor  # (spectra, bins)
    vectors: Tensor  # (spectra * peaks, width)

    def find(self, row: Tensor, mz: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest peak to each `mz`, and by how much it is heavier."""
        bins = self.nearest.shape[1]
        cell = row * bins + (mz * BINS_PER_DA).clamp(0, bins - 1).long()
        peak = self.nearest.view(-1).index_select(0, cell.flatten()).long()
        return peak.view_as(mz), self.mz.index_select(0, peak).view_as(mz) - mz


class Hits(NamedTuple):
    cleavage: Tensor
    ion: Tensor
    peak: Tensor


class Evidence(nn.Module):
    source: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, width: int, max_mz: float) -> None:
        super().__init__()
        self.bins = math.ceil(max_mz * BINS_PER_DA) + 1
        for name, column in zip(
            ("source", "scale", "shift"), zip(*IONS.values(), strict=True), strict=True
        ):
            self.register_buffer(name, torch.tensor(column), persistent=False)
        self.peak = nn.Sequential(
            nn.Linear(PEAK_FEATURES, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.gain = nn.Parameter(1 + 0.5 * torch.randn(len(IONS), width))
        self.match = nn.Linear(len(IONS) + ERROR_FEATURES, width, bias=False)
        nn.init.normal_(self.match.weight, std=0.5)

    def peaks(self, spectra: Spectra) -> Peaks:
        count, most = spectra.mz.shape
        rows = torch.arange(count, device=spectra.mz.device)[:, None]
        mz = spectra.mz.where(spectra.mask, 1e6)
        ordered, order = mz.sort(dim=1, stable=True)
        # A bin's entry moves on to the next peak half way between the two.
        middles = (
            ((ordered[:, 1:] + ordered[:, :-1]) * (BINS_PER_DA / 2)).round().clamp(max=self.bins)
        )
        order = (order + rows * most).int()
        moves = order.new_zeros(count, self.bins + 1)
        moves[:, 0] = order[:, 0]
        moves.scatter_add_(1, middles.long(), order.diff())
        peaks = Peaks(mz.flatten(), moves.cumsum(1, dtype=torch.int32), mz)

        # From 0 for the weakest peak to 1 for the strongest, whatever root a file has taken.
        level = (
            spectra.intensity.where(spectra.mask, spectra.intensity[:, :1]).clamp(min=1e-12).log()
        )
        level = level - level.amin(1, keepdim=True)
        level = level / level[:, :1].clamp(min=1e-3)
        offsets = mz.new_tensor([sign * mass for mass in SATELLITES for sign in (1, -1)])
        other, error = peaks.find(rows[..., None], spectra.mz[..., None] + offsets)
        close = (1 - error.abs() / _window(spectra.mz[..., None])).clamp(min=0).square()
        rank = torch.arange(1, most + 1, device=mz.device).expand_as(mz)
        phase = (2 * math.pi / NOMINAL_DA) * spectra.mz
        precursor_mz = (spectra.precursor_mass / spectra.charge)[:, None] + PROTON
        own = [level, 1 - rank.log() / 3, rank / spectra.mask.sum(1, keepdim=True).clamp(min=1)]
        own += [spectra.mz / 1000, (-spectra.mz / 200).exp(), phase.cos(), phase.sin()]
        own += [((spectra.mz - precursor_mz) / 100).tanh()]
        ratio = level.flatten()[other] - level[..., None]
        features = torch.cat([torch.stack(own, -1), close, 2 * close * ratio], -1)
        return peaks._replace(vectors=self.peak(features.flatten(0, 1)))

    def forward(self, peaks: Peaks, row: Tensor, sums: Tensor) -> tuple[Tensor, Hits]:
        """`sums` is `(cleavages, 4)`. Few ions meet a peak, and only those cost any more work."""
        mz = torch.addcmul(self.shift, sums.index_select(1, self.source), self.scale)
        peak, error = peaks.find(row[:, None], mz)
        window = _window(mz)
        cleavage, ion = (error.abs() < window).nonzero().unbind(1)
        cell = cleavage * len(IONS) + ion
        peak, error, window = (x.view(-1).index_select(0, cell) for x in (peak, error, window))
        error = error / window
        close = 1 - error.abs()
        errors = torch.stack([error, (6 * error).tanh(), close, close**4, close**16], 1)
        kind = (ion[:, None] == torch.arange(len(IONS), device=ion.device)).to(errors.dtype)
        vectors = peaks.vectors.index_select(0, peak) * (kind @ self.gain)
        vectors = (vectors + self.match(torch.cat([kind, errors], 1))).relu_()
        summed = vectors.new_zeros(sums.shape[0], vectors.shape[1]).index_add_(0, cleavage, vectors)
        return summed, Hits(cleavage, ion, peak)


def _window(mz: Tensor) -> Tensor:
    return MATCH_DA + 1e-6 * MATCH_PPM * mz
