"""Predictions, as a TSV file or as mzTab 1.0.0."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from lit_optim.callbacks.prediction_writer import PredictionWriter, tsv_line
from lit_optim.models.peptide.decoding import Peptides
from lit_optim.models.peptide.residues import MODIFICATIONS, PROTON, UNK, WATER, ResidueTable
from lit_optim.models.peptide.spectra import Batch, Source

COLUMNS = ("index", "peptide", "score", "mass_error_ppm")
PSM_COLUMNS = (
    "sequence", "PSM_ID", "accession", "unique", "database", "database_version", "search_engine",
    "search_engine_score[1]", "modifications", "retention_time", "charge", "exp_mass_to_charge",
    "calc_mass_to_charge", "spectra_ref", "pre", "post", "start", "end", "opt_global_aa_scores",
    "opt_global_cv_MS:1003169_proforma_peptidoform_sequence",
)  # fmt: skip
SOFTWARE = "[MS, MS:1001456, analysis software, lit_optim]"


class Prediction(NamedTuple):
    position: int
    peptide: str
    score: float
    mass_error_ppm: float
    residues: list[str]
    residue_scores: list[float]
    charge: int
    source: Source


def predictions(peptides: Peptides, batch: Batch, table: ResidueTable) -> list[Prediction]:
    spectra, found = batch.spectra, []
    columns = (batch.position, *peptides, spectra.charge, spectra.precursor_mass)
    for number, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        position, tokens, score, error, scores, charge, mass = row
        names = [table.names[token] for token in tokens if token >= UNK]
        simulated = Source(f"index={position}", mass / charge + PROTON, None)
        source = batch.sources[number] if batch.sources else simulated
        if position >= 0:
            scores = scores[: len(names)]
            found.append(
                Prediction(position, "".join(names), score, error, names, scores, charge, source)
            )
    return found


class Writer(PredictionWriter):
    """The name of the file decides its format."""

    def __init__(self, path: str | None) -> None:
        super().__init__(path, tsv_line(COLUMNS), _tsv_row)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._path.suffix.lower() == ".mztab":
            model: Any = pl_module
            source = getattr(trainer.datamodule, "paths", {}).get("predict")  # type: ignore[attr-defined]
            numbers = itertools.count(1)
            self.header = _mztab_header(source, model.table)
            self.line = lambda row: _psm(row, next(numbers), model.table) if row.peptide else ""
        super().on_predict_start(trainer, pl_module)


def _tsv_row(row: Prediction) -> str:
    error = "" if math.isnan(row.mass_error_ppm) else f"{row.mass_error_ppm:.2f}"
    return tsv_line([row.position, row.peptide, f"{row.score:.6g}", error])


def _accession(table: ResidueTable, name: str) -> str:
    label = name.partition("[")[2].partition("]")[0]
    known = MODIFICATIONS.get(label)
    return f"UNIMOD:{known[0]}" if known else f"CHEMMOD:{table.shift(name):+.6f}"


def _mztab_header(source: str | None, table: ResidueTable) -> str:
    entries = {
        "mzTab-version": "1.0.0",
        "mzTab-mode": "Summary",
        "mzTab-type": "Identification",
        "description": "Peptides sequenced de novo",
        "ms_run[1]-location": Path(source).expanduser().resolve().as_uri() if source else "null",
        "software[1]": SOFTWARE,
        "psm_search_engine_score[1]": "[MS, MS:1001143, search engine specific score for PSMs, ]",
    }
    modified = [name for name in table.residues if "[" in name]
    fixed = [name for name in modified if name[0] != "[" and name[0] not in table.residues]
    groups = (
        ("fixed", 1002453, fixed),
        ("variable", 1002454, [x for x in modified if x not in fixed]),
    )
    for kind, none, names in groups:
        entries[f"{kind}_mod[1]"] = f"[MS, MS:{none}, No {kind} modifications searched, ]"
        for number, name in enumerate(names, 1):
            accession, label = _accession(table, name), name.partition("[")[2].partition("]")[0]
            entries[f"{kind}_mod[{number}]"] = (
                f"[{accession.partition(':')[0]}, {accession}, {label}, ]"
            )
            entries[f"{kind}_mod[{number}]-site"] = "N-term" if name[0] == "[" else name[0]
    lines = [tsv_line(["MTD", *entry]) for entry in entries.items()]
    return "".join([*lines, "\n", tsv_line(["PSH", *PSM_COLUMNS])])


def _psm(row: Prediction, number: int, table: ResidueTable) -> str:
    first = 0 if row.residues[0].endswith("-") else 1  # position 0 is the N-terminus
    modifications = [
        f"{place}-{_accession(table, name)}"
        for place, name in enumerate(row.residues, first)
        if "[" in name
    ]
    mass = WATER + sum(table.residues[name] for name in row.residues)
    scores = row.residue_scores[1 - first :]
    cells = {
        "sequence": "".join(name[0] for name in row.residues[1 - first :]),
        "PSM_ID": number,
        "search_engine": SOFTWARE,
        "search_engine_score[1]": f"{row.score:.6g}",
        "modifications": ",".join(modifications) or None,
        "retention_time": row.source.retention_sec,
        "charge": row.charge,
        "exp_mass_to_charge": row.source.precursor_mz,
        "calc_mass_to_charge": f"{mass / row.charge + PROTON:.6f}",
        "spectra_ref": f"ms_run[1]:{row.source.reference}",
        "opt_global_aa_scores": ",".join(f"{score:.4f}" for score in scores),
        PSM_COLUMNS[-1]: row.peptide,
    }
    return tsv_line(["PSM", *("null" if cells.get(x) is None else cells[x] for x in PSM_COLUMNS)])
