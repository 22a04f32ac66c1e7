"""From logits to peptides. Nothing here sees a target."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.peptide.residues import EOS, PAD, SOS, WATER, ResidueTable, with_ends
from lit_optim.models.peptide.search import Beams, Search, Tolerance


class Peptides(NamedTuple):
    tokens: Tensor  # (..., slots): SOS, residues, EOS, then PAD
    score: Tensor  # (...), from 0 to 1; lower by 1 for a peptide that does not fit the precursor
    mass_error_ppm: Tensor  # (...), predicted minus observed neutral mass, past any isotope error
    residue_scores: Tensor  # (..., slots - 2)


def allowed_tokens(table: ResidueTable, slots: int) -> Tensor:
    """`(slots - 1, tokens)`: what can stand in each slot after SOS."""
    allowed = table.inner.repeat(slots - 1, 1)
    allowed[0] |= table.terminal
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
        residue_scores=log_probs[..., :-1].exp(),
    )


def decode_to_mass(
    logits: Tensor, precursor_mass: Tensor, table: ResidueTable, tolerance: Tolerance, beams: int
) -> Peptides:
    """The likeliest peptide that fits the precursor. Where none is found, that of `decode`."""
    log_probs = logits[:, 1:].log_softmax(-1)

    def scorer(live: Beams, parent: Tensor, token: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        row, length = live.row[parent], live.lengths()[parent]
        stop = log_probs[row, length + 1, EOS].where(ends, 0.0)
        return log_probs[row, length, token] + stop, live.state[parent]

    search = Search(table, tolerance, beams, logits.shape[1] - 2, False, logits.device)
    found = search(scorer, logits.new_zeros(len(logits), 0), precursor_mass)
    found = found.pick(found.places(len(logits)) == 0)
    chosen = log_probs[found.row, :-1].gather(2, found.tokens[..., None])[..., 0]
    fitting = written(found._replace(score=found.score.exp()), chosen.exp(), len(logits))
    free = decode(logits, precursor_mass, table)
    peptides = free._replace(score=free.score - 1)
    for column, replacement in zip(peptides, fitting, strict=True):
        column[found.row] = replacement[found.row]
    return peptides


def written(found: Beams, residue_scores: Tensor, count: int) -> Peptides:
    """`found` has at most one peptide for each of `count` spectra. The rest get an empty one."""

    def spread(values: Tensor, otherwise: float) -> Tensor:
        return values.new_full((count, *values.shape[1:]), otherwise).index_copy(
            0, found.row, values
        )

    error = 1e6 * (found.mass - found.goal) / (found.goal + WATER)
    return Peptides(
        with_ends(spread(found.tokens, PAD)),
        spread(found.score, -1.0),
        spread(error, math.nan),
        spread(residue_scores, 0.0),
    )
