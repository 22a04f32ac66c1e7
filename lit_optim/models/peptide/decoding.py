"""From logits to peptides. Nothing here sees a target."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.peptide.residues import EOS, PAD, SOS, SPECIAL_TOKENS, WATER, ResidueTable


class Peptides(NamedTuple):
    tokens: Tensor  # (..., slots): SOS, residues, EOS, then PAD
    score: Tensor  # (...), the product of the probabilities of the residues and the stop
    mass_error_ppm: Tensor  # (...), predicted minus observed neutral mass


def allowed_tokens(table: ResidueTable, slots: int) -> Tensor:
    """`(slots - 1, tokens)`: what can stand in each slot after SOS."""
    terminal = torch.tensor([name.endswith("-") for name in table.names])
    # This leaves out I, whose token is never a target.
    own = torch.tensor([table.tokens[name] == token for token, name in enumerate(table.names)])
    allowed = (own & ~terminal).repeat(slots - 1, 1)
    allowed[:, :SPECIAL_TOKENS] = False
    allowed[0] |= terminal
    allowed[2:, EOS] = True  # so that a terminal group is never all there is
    allowed[-1] = torch.arange(len(table)) == EOS
    return allowed


def decode(logits: Tensor, precursor_mass: Tensor, table: ResidueTable) -> Peptides:
    """The likeliest token of each slot, up to the model's own first stop."""
    allowed = allowed_tokens(table, logits.shape[-2]).to(logits.device)
    log_probs, tokens = logits[..., 1:, :].log_softmax(-1).masked_fill(~allowed, -math.inf).max(-1)
    is_stop = tokens == EOS
    kept = is_stop.cumsum(-1) == is_stop.long()
    tokens = tokens.where(kept, PAD)
    mass = table.masses.to(logits.device)[tokens].sum(-1) + WATER
    return Peptides(
        tokens=F.pad(tokens, (1, 0), value=SOS),
        score=log_probs.where(kept, 0.0).sum(-1).exp(),
        mass_error_ppm=1e6 * (mass - precursor_mass) / precursor_mass,
    )
