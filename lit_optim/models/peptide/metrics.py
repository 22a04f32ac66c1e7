"""Accuracy of decoded peptides."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lit_optim.models.peptide.decoding import Peptides
from lit_optim.models.peptide.residues import UNK
from lit_optim.models.peptide.spectra import Batch


class SequencingAccuracy(Metric):
    """Token and sequence accuracy of each attempt at a peptide, and the last one's mass error."""

    token_hits: Tensor
    sequence_hits: Tensor
    residues: Tensor
    peptides: Tensor
    answers: Tensor
    error_ppm: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        for name in ("token_hits", "sequence_hits"):
            self.add_state(name, torch.zeros(steps, dtype=torch.long), dist_reduce_fx="sum")
        for name in ("residues", "peptides", "answers"):
            self.add_state(name, torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("error_ppm", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, predicted: Peptides, batch: Batch) -> None:
        """`predicted` has a leading axis of attempts."""
        slots = max(predicted.tokens.shape[-1], batch.targets.shape[-1])
        tokens, targets = (
            F.pad(x, (0, slots - x.shape[-1])) for x in (predicted.tokens, batch.targets)
        )
        counted = batch.position >= 0
        is_residue = (targets >= UNK) & counted[:, None]
        same = tokens == targets
        self.token_hits += (same & is_residue).sum((1, 2))
        self.sequence_hits += (same.all(-1) & counted).sum(1)
        self.residues += is_residue.sum()
        self.peptides += counted.sum()
        error = predicted.mass_error_ppm[-1].abs()
        self.answers += (counted & ~error.isnan()).sum()
        self.error_ppm += (error * counted).nansum()

    def compute(self) -> dict[str, Tensor]:
        return {
            "token_acc": self.token_hits / self.residues,
            "seq_acc": self.sequence_hits / self.peptides,
            "mass_error_ppm": self.error_ppm / self.answers.clamp(min=1),
        }
