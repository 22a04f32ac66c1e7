"""The sequencer's two losses."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.peptide.gaps import FAR_DA, nearest
from lit_optim.models.peptide.residues import PAD, UNK
from lit_optim.models.peptide.simulator import fragment_masses
from lit_optim.models.peptide.spectra import Spectra

StepWeighting = Literal["linear", "uniform", "exponential"]


def refinement_loss(logits: Tensor, targets: Tensor, weighting: StepWeighting) -> Tensor:
    """Cross-entropy over non-PAD slots, as a weighted mean over the supervision steps."""
    steps = len(logits)
    per_slot = F.cross_entropy(
        logits.flatten(0, 2), targets.flatten().repeat(steps), ignore_index=PAD, reduction="none"
    )
    per_step = per_slot.view(steps, -1).sum(1) / (targets != PAD).sum()
    number = torch.arange(1.0, steps + 1, device=logits.device)
    weights = {"linear": number, "uniform": number**0, "exponential": (number / 2).exp()}[weighting]
    return (per_step * weights).sum() / weights.sum()


def spectrum_loss(logits: Tensor, targets: Tensor, spectra: Spectra, masses: Tensor) -> Tensor:
    """Mean log(1 + Da) from each expected b and y ion to its nearest peak.

    It keeps growing with the distance, so a prediction that matches nothing scores worst.
    """
    is_residue = targets[:, 1:] >= UNK
    # A product and a sum, because autocast would run a matmul in half precision.
    expected = (logits[:, 1:].softmax(-1) * masses).sum(-1) * is_residue
    ions = torch.cat([series[:, :-1] for series in fragment_masses(expected)], 1)
    is_bond = is_residue[:, 1:].repeat(1, 2)
    distance, _ = nearest(ions, spectra.mz.where(spectra.mask, FAR_DA))
    return (distance.log1p() * is_bond).sum() / is_bond.sum().clamp(min=1)
