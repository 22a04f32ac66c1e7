"""The field's measures, by which residues match if their masses do. I equals L, and K equals Q."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_optim.models.peptide.decoding import Peptides
from lit_optim.models.peptide.residues import UNK, ResidueTable
from lit_optim.models.peptide.spectra import Batch

RESIDUE_DA, RUNNING_DA = 0.1, 0.5  # as in DeepNovo and Casanovo


class Match(NamedTuple):
    score: float
    matched: int
    predicted: int
    true: int

    @property
    def right(self) -> bool:
        return self.matched == self.predicted == self.true


def matched_residues(predicted: Sequence[float], true: Sequence[float]) -> int:
    """Of two lists of masses: those that match when scanned from the start, or from the end."""
    forward = _scan(predicted, true)
    backward = _scan(predicted[::-1], true[::-1])
    pairs = forward | {(len(predicted) - 1 - i, len(true) - 1 - j) for i, j in backward}
    return min(len(set(side)) for side in zip(*pairs, strict=True)) if pairs else 0


def _scan(ours: Sequence[float], theirs: Sequence[float]) -> set[tuple[int, int]]:
    pairs, i, j, lead = set(), 0, 0, 0.0
    while i < len(ours) and j < len(theirs):
        ahead = lead + ours[i] - theirs[j]
        if abs(ahead) < RUNNING_DA:
            if abs(ours[i] - theirs[j]) < RESIDUE_DA:
                pairs.add((i, j))
            i, j, lead = i + 1, j + 1, ahead
        elif ahead < 0:
            i, lead = i + 1, lead + ours[i]
        else:
            j, lead = j + 1, lead - theirs[j]
    return pairs


def matches(peptides: Peptides, batch: Batch, table: ResidueTable) -> list[Match]:
    masses, found = table.masses.tolist(), []
    columns = (peptides.score, peptides.tokens, batch.targets, batch.position)
    for score, *rows, position in zip(*(x.tolist() for x in columns), strict=True):
        ours, theirs = ([masses[token] for token in row if token >= UNK] for row in rows)
        if position >= 0:
            found.append(Match(score, matched_residues(ours, theirs), len(ours), len(theirs)))
    return found


def precisions(found: Sequence[Match]) -> np.ndarray:
    """Peptide precision among the 1, 2, ... best-scoring spectra. In a tie, wrong ones go first."""
    right = [match.right for match in sorted(found, key=lambda x: (-x.score, x.right))]
    return np.cumsum(right) / np.arange(1, len(right) + 1)


def scores(found: Sequence[Match]) -> dict[str, float]:
    """With no answer counted as a wrong one, peptide precision and recall are the same."""
    matched, curve = sum(match.matched for match in found), precisions(found)
    return {
        "residue_precision": matched / max(1, sum(match.predicted for match in found)),
        "residue_recall": matched / sum(match.true for match in found),
        "peptide_precision": float(curve[-1]),
        "peptide_recall": float(curve[-1]),
        "precision_coverage_area": float(curve.mean()),
    }
