"""How a file becomes preprocessed spectra: a set in memory, or a stream of batches."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor

from lit_optim.callbacks.base import say
from lit_optim.errors import InputError, require
from lit_optim.models.peptide.mgf import read_mgf
from lit_optim.models.peptide.mzml import read_mzml
from lit_optim.models.peptide.residues import PAD, USUAL_RESIDUES, ResidueTable
from lit_optim.models.peptide.spectra import (
    MAX_CHARGE,
    Batch,
    Preprocessing,
    RawSpectrum,
    Source,
    Spectra,
)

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
        return _summary(self.path, len(self.positions), self.skipped)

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
        sources=tuple(batch.sources[row] for row in rows.tolist()) if batch.sources else (),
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

    def objection(raw: RawSpectrum) -> str | None:
        reason = _reason_to_skip(raw, labelled=table is not None)
        if not reason and table is not None:
            peptides[raw.position] = _parse(path, raw, table, usual)
            if len(peptides[raw.position]) > max_length:
                return f"longer than the model's max_length of {max_length}"
        return reason

    whole = _joined(
        [x._replace(sources=()) for x in _parts(path, preprocessing, objection, skipped)]
    )
    labels = [peptides[position] for position in whole.position.tolist()] if table else []
    return SpectrumFile(path, whole.spectra, whole.position, labels, skipped)


@dataclass
class SpectrumStream:
    """A file's usable spectra, a batch at a time. Ranks take turns, with as many batches each."""

    path: str
    preprocessing: Preprocessing
    batch_size: int
    trainer: Trainer

    def __iter__(self) -> Iterator[Batch]:
        skipped: Counter[str] = Counter()
        size, ranks, count = self.batch_size, self.trainer.world_size, 0
        parts = _parts(self.path, self.preprocessing, _reason_to_skip, skipped)
        rows = ((part, row) for part in parts for row in range(len(part.position)))
        for turn in itertools.batched(rows, size * ranks):
            count += len(turn)
            own = turn[self.trainer.global_rank * size :][:size] or [(turn[0][0], -1)]
            runs = (list(run) for _, run in itertools.groupby(own, lambda pair: id(pair[0])))
            yield _joined(
                [select(run[0][0], torch.tensor([row for _, row in run])) for run in runs]
            )
        say(self.trainer, _summary(self.path, count, skipped))


def _parts(
    path: str,
    preprocessing: Preprocessing,
    objection: Callable[[RawSpectrum], str | None],
    skipped: Counter[str],
) -> Iterator[Batch]:
    """The usable spectra in pieces, without targets. The others are counted in `skipped`."""
    require(Path(path).is_file(), f"There is no file at {path}.")

    def usable() -> Iterator[RawSpectrum]:
        for raw in (read_mzml if path.lower().endswith(".mzml") else read_mgf)(path):
            if reason := objection(raw):
                skipped[reason] += 1
            else:
                yield raw

    found = False
    for chunk in _chunks(usable()):
        spectra = _preprocess(chunk, preprocessing)
        enough = (spectra.mask.sum(1) >= preprocessing.min_peaks).nonzero()[:, 0]
        if too_few := len(chunk) - len(enough):
            skipped[f"with fewer than {preprocessing.min_peaks} usable peaks"] += too_few
        positions = torch.tensor([raw.position for raw in chunk])
        sources = tuple(Source(x.reference, x.precursor_mz, x.retention_sec) for x in chunk)
        found |= bool(len(enough))
        yield select(
            Batch(spectra, positions.new_zeros(len(chunk), 0), positions, 0.0, sources), enough
        )
    require(found, f"{path} has no usable spectrum: {_by_reason(skipped)}.")


def _joined(parts: list[Batch]) -> Batch:
    """As one batch, without the columns that no spectrum fills."""
    spectra = Spectra(*map(torch.cat, zip(*(part.spectra for part in parts), strict=True)))
    peaks = int(spectra.mask.sum(1).max())
    return Batch(
        Spectra(*(column[:, :peaks] if column.ndim == 2 else column for column in spectra)),
        torch.cat([part.targets for part in parts]),
        torch.cat([part.position for part in parts]),
        sources=tuple(source for part in parts for source in part.sources),
    )


def _summary(path: str, count: int, skipped: Counter[str]) -> str:
    text = f"{path}: {count:,} spectra"
    return f"{text}; skipped {_by_reason(skipped)}." if skipped else f"{text}."


def _by_reason(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())


def _reason_to_skip(raw: RawSpectrum, labelled: bool = False) -> str | None:
    if raw.unusable:
        return raw.unusable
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
    peaks[:, ~np.isfinite(peaks).all(0) | (peaks[1] < 0)] = 0
    mz, intensity = F.pad(
        torch.from_numpy(peaks), (0, max(0, preprocessing.max_peaks - peaks.shape[2]))
    )
    precursor_mz = torch.tensor([raw.precursor_mz for raw in chunk], dtype=torch.float64)
    charge = torch.tensor([raw.charges[0] for raw in chunk])
    return preprocessing.apply(mz, intensity, precursor_mz, charge)
