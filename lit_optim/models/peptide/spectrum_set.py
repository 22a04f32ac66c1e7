"""A fixed set of preprocessed spectra in memory, and how a file becomes one."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.errors import InputError, require
from lit_optim.models.peptide.mgf import RawSpectrum, read_mgf
from lit_optim.models.peptide.residues import PAD, USUAL_RESIDUES, ResidueTable
from lit_optim.models.peptide.spectra import MAX_CHARGE, Batch, Preprocessing, Spectra

CHUNK_PEAKS = 200_000  # raw peaks, padding included, that are preprocessed together


@dataclass
class SpectrumFile:
    """The usable spectra of a file. `peptides` holds residue names, and is empty if unlabelled."""

    path: str
    spectra: Spectra
    positions: Tensor
    peptides: list[list[str]]
    skipped: Counter[str] = field(default_factory=Counter)

    def summary(self) -> str:
        text = f"{self.path}: {len(self.positions):,} spectra"
        return f"{text}; skipped {_by_reason(self.skipped)}." if self.skipped else f"{text}."

    def encode(self, table: ResidueTable) -> Batch:
        """The whole file as one batch, with as many slots as its longest peptide needs."""
        rows = [table.encode(peptide) for peptide in self.peptides]
        slots = max(map(len, rows), default=0)
        targets = torch.tensor([row + [PAD] * (slots - len(row)) for row in rows], dtype=torch.long)
        return Batch(self.spectra, targets.view(len(self.positions), slots), self.positions)


def select(batch: Batch, rows: Tensor) -> Batch:
    """Some rows of a batch. Row -1 gives a copy that is marked as not to be counted."""
    return Batch(
        Spectra(*(column[rows] for column in batch.spectra)),
        batch.targets[rows],
        batch.position[rows].where(rows >= 0, -1),
    )


def load_file(
    path: str,
    preprocessing: Preprocessing,
    table: ResidueTable | None = None,
    max_length: float = math.inf,
) -> SpectrumFile:
    """Read and preprocess a file. With a `table`, its labels are read too, and required."""
    skipped: Counter[str] = Counter()
    peptides: dict[int, list[str]] = {}
    usual = ResidueTable(USUAL_RESIDUES)

    def usable() -> Iterator[RawSpectrum]:
        for raw in read_mgf(path):
            reason = _reason_to_skip(raw, labelled=table is not None)
            if not reason and table is not None:
                peptides[raw.position] = _parse(path, raw, table, usual)
                if len(peptides[raw.position]) > max_length:
                    reason = f"longer than the model's max_length of {max_length}"
            if reason:
                skipped[reason] += 1
            else:
                yield raw

    parts, positions = [], []
    for chunk in _chunks(usable()):
        spectra = _preprocess(chunk, preprocessing)
        enough = spectra.mask.sum(1) >= preprocessing.min_peaks
        if too_few := int((~enough).sum()):
            skipped[f"with fewer than {preprocessing.min_peaks} usable peaks"] += too_few
        parts.append([column[enough] for column in spectra])
        positions += [
            raw.position for raw, keep in zip(chunk, enough.tolist(), strict=True) if keep
        ]
    require(bool(positions), f"{path} has no usable spectrum: {_by_reason(skipped)}.")

    spectra = Spectra(*(torch.cat(column) for column in zip(*parts, strict=True)))
    peaks = int(spectra.mask.sum(1).max())
    spectra = Spectra(*(column[:, :peaks] if column.ndim == 2 else column for column in spectra))
    labels = [peptides[position] for position in positions] if table is not None else []
    return SpectrumFile(path, spectra, torch.tensor(positions), labels, skipped)


def _by_reason(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())


def _reason_to_skip(raw: RawSpectrum, labelled: bool) -> str | None:
    if labelled and not raw.peptide:
        return "without a label (SEQ=)"
    if raw.precursor_mz is None or not 0 < raw.precursor_mz < math.inf:
        return "without a precursor m/z (PEPMASS=)"
    if len(raw.charges) != 1:
        return "with several charges" if raw.charges else "without a charge (CHARGE=)"
    if not 1 <= raw.charges[0] <= MAX_CHARGE:
        return f"with a charge outside 1 to {MAX_CHARGE}"
    return None


def _parse(path: str, raw: RawSpectrum, table: ResidueTable, usual: ResidueTable) -> list[str]:
    assert raw.peptide is not None
    try:
        return table.parse(raw.peptide, fallback=usual)
    except InputError as error:
        raise InputError(f"{path}, spectrum {raw.position}, SEQ={raw.peptide}: {error}.") from error


def _chunks(spectra: Iterable[RawSpectrum]) -> Iterator[list[RawSpectrum]]:
    chunk: list[RawSpectrum] = []
    widest = 0
    for raw in spectra:
        widest = max(widest, len(raw.mz), 100)
        if chunk and widest * (len(chunk) + 1) > CHUNK_PEAKS:
            yield chunk
            chunk, widest = [], len(raw.mz)
        chunk.append(raw)
    if chunk:
        yield chunk


def _preprocess(chunk: list[RawSpectrum], preprocessing: Preprocessing) -> Spectra:
    """Spectra of exactly `max_peaks` columns, so that chunks can be joined."""
    peaks = np.zeros((2, len(chunk), max(1, *(len(raw.mz) for raw in chunk))))
    for row, raw in enumerate(chunk):
        peaks[:, row, : len(raw.mz)] = raw.mz, raw.intensity
    mz, intensity = F.pad(
        torch.from_numpy(peaks), (0, max(0, preprocessing.max_peaks - peaks.shape[2]))
    )
    precursor_mz = torch.tensor([raw.precursor_mz for raw in chunk], dtype=torch.float64)
    charge = torch.tensor([raw.charges[0] for raw in chunk])
    return preprocessing.apply(mz, intensity, precursor_mz, charge)
