"""The ladder sequencer's two networks. Both read peptides from the C-terminus.

The proposer scores one more residue by the peaks at the cleavage that it makes, as DeepNovo does
(Tran et al., 2017). It is trained to tell each right extension from the wrong ones on its own, so
its logit is a prior plus a log-likelihood ratio, and the sums along different paths compare fairly.
The ranker then reads each whole peptide that the search has found, and says how likely it is.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_optim.models.peptide.evidence import IONS, Evidence, Peaks
from lit_optim.models.peptide.residues import PAD, ResidueTable
from lit_optim.models.peptide.search import Beams
from lit_optim.models.peptide.spectra import MAX_CHARGE, Spectra

POSITION_FEATURES = 6


class Read(NamedTuple):
    """Spectra as both networks see them."""

    spectra: Spectra
    peaks: Peaks
    summary: Tensor  # (spectra, width)


class Ranking(NamedTuple):
    logits: Tensor  # (spectra, candidates), -inf where there is none
    found: Tensor  # (spectra,), the logit that any of them is right
    residues: Tensor  # (all candidates' residues,), the logit that each is right


def positions(suffix: Tensor, prefix: Tensor) -> Tensor:
    """Where in a peptide a cleavage lies, from the masses on its two sides."""
    sides = torch.stack([suffix, prefix.clamp(min=0)], -1)
    return torch.cat([sides / 1000, (-sides / 150).exp(), (-sides / 500).exp()], -1)


class Proposer(nn.Module):
    masses: Tensor
    basic: Tensor

    def __init__(self, table: ResidueTable, width: int, max_mz: float) -> None:
        super().__init__()
        self.register_buffer("masses", table.masses.clone(), persistent=False)
        self.register_buffer("basic", table.among("KRH").float(), persistent=False)
        self.evidence = Evidence(width, max_mz)
        self.charge = nn.Embedding(MAX_CHARGE + 1, width)
        self.summary = nn.Linear(width + 2, width)
        self.last, self.next = (nn.Embedding(len(table), width) for _ in range(2))
        self.history = nn.Linear(width + POSITION_FEATURES + 1, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, 1)
        for table_of_vectors in (self.charge, self.last, self.next):
            nn.init.normal_(table_of_vectors.weight, std=0.3)
        nn.init.constant_(self.head.bias, -math.log(len(table)))

    def read(self, spectra: Spectra) -> Read:
        peaks, count = self.evidence.peaks(spectra), spectra.mask.sum(1, keepdim=True).clamp(min=1)
        mean = (peaks.vectors.view(*spectra.mask.shape, -1) * spectra.mask[..., None]).sum(
            1
        ) / count
        sizes = [count.log() - 4, spectra.precursor_mass[:, None] / 1000 - 1.5]
        summary = self.summary(torch.cat([mean, *sizes], 1)) + self.charge(spectra.charge)
        return Read(spectra, peaks, summary)

    def cleavages(
        self, read: Read, row: Tensor, mass: Tensor, goal: Tensor, last: Tensor, token: Tensor
    ) -> tuple[Tensor, ...]:
        """The evidence for adding `token` to a suffix that weighs `mass` and ends in `last`."""
        residue = self.masses.index_select(0, token)
        pair = (residue + self.masses.index_select(0, last)) * (last != PAD)
        sums = torch.stack([mass + residue, goal - mass - residue, residue, pair], 1)
        vectors, hits = self.evidence(read.peaks, row, sums)
        return vectors, *hits

    def forward(
        self, read: Read, beams: Beams, parent: Tensor, token: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A `Scorer`."""
        evidence = self.extend(read, beams, parent, token)
        return self.logits(read, beams, parent, token, evidence), evidence

    def extend(self, read: Read, beams: Beams, parent: Tensor, token: Tensor) -> Tensor:
        columns = (beams.row, beams.mass, beams.goal, beams.last())
        row, mass, goal, last = (column.index_select(0, parent) for column in columns)
        return self.cleavages(read, row, mass, goal, last, token)[0]

    def logits(
        self, read: Read, beams: Beams, parent: Tensor, token: Tensor, evidence: Tensor
    ) -> Tensor:
        """`beams.state` holds the evidence for each beam's last cleavage."""
        place = positions(beams.mass, beams.goal - beams.mass)
        basic = self.basic[beams.tokens].sum(1, keepdim=True)
        history = self.history(torch.cat([beams.state, place, basic], 1))
        context = self.layers[0](
            (history + self.last(beams.last()) + read.summary[beams.row]).relu()
        )
        x = self.layers[1](evidence).add_(context.index_select(0, parent)).add_(self.next(token))
        return self.head(self.layers[2](x.relu_()).relu_())[:, 0].float()


class Neighbourhood(nn.Module):
    """Mixes each residue with the two beside it, and with the mean of its peptide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.local, self.whole = nn.Linear(3 * width, width), nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, owner: Tensor, follows: Tensor, lengths: Tensor) -> Tensor:
        """`x` lists all peptides' residues. `follows` is False at each `owner`'s first."""
        y = self.norm(x)
        before, after = F.pad(y, (0, 0, 1, 0))[:-1] * follows, F.pad(y * follows, (0, 0, 0, 1))[1:]
        whole = self.whole(_sums(y, owner, lengths.shape[0]) / lengths).index_select(0, owner)
        return x + self.out((self.local(torch.cat([before, y, after], 1)) + whole).relu())


class Ranker(nn.Module):
    def __init__(self, tokens: int, width: int, depth: int) -> None:
        super().__init__()
        self.residue = nn.Embedding(tokens, width)
        self.cleavage = nn.Linear(width + POSITION_FEATURES + len(IONS), width)
        self.layers = nn.ModuleList(Neighbourhood(width) for _ in range(depth))
        self.residue_head = nn.Linear(width, 2)
        self.peptide_head = nn.Sequential(
            nn.Linear(width + 9, width), nn.ReLU(), nn.Linear(width, 2)
        )
        self.trust = nn.Parameter(torch.tensor(0.5))  # in the proposer's score
        nn.init.normal_(self.residue.weight, std=0.3)

    def forward(self, proposer: Proposer, read: Read, found: Beams, most: int) -> Ranking:
        """Here the ions follow from each peptide's own mass, free of the precursor's error."""
        spectra, count = read.spectra, found.row.shape[0]
        owner, step = (found.tokens != PAD).nonzero().unbind(1)
        row, token, total = found.row[owner], found.tokens[owner, step], found.mass[owner]
        last = F.pad(found.tokens, (1, 0), value=PAD)[owner, step]
        suffix = proposer.masses[found.tokens].double().cumsum(1).float()[owner, step]
        evidence, cleavage, ion, peak = proposer.cleavages(
            read, row, suffix - proposer.masses[token], total, last, token
        )

        # A peak can be explained only once, however many ions claim it.
        most_peaks = spectra.mz.shape[1]
        claim = (owner - row)[cleavage] * most_peaks + peak
        claims = _sums(torch.ones_like(claim, dtype=suffix.dtype), claim, count * most_peaks)
        shared = suffix.new_zeros(owner.shape[0], len(IONS))
        shared[cleavage, ion] = 1 - 1 / claims[claim]
        weights = torch.stack([spectra.intensity**power * spectra.mask for power in (0, 1, 2)], 2)
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-9)
        explained = ((claims.view(count, most_peaks, 1) > 0) * weights[found.row]).sum(1)

        x = self.cleavage(torch.cat([evidence, positions(suffix, total - suffix), shared], 1))
        x = x + self.residue(token) + read.summary.index_select(0, row)
        lengths = (found.tokens != PAD).sum(1, keepdim=True)
        for layer in self.layers:
            x = layer(x, owner, step[:, None] > 0, lengths)
        gain, right = self.residue_head(x).float().unbind(1)

        places = found.places(spectra.mz.shape[0])
        best = found.score[torch.arange(count, device=row.device) - places]
        ppm = (1e6 * (found.mass - found.goal) / found.goal).abs()
        facts = [
            (-ppm / 5).exp(),
            ppm / 20,
            found.isotope != 0,
            best / 30,
            (found.score - best) / 10,
        ]
        facts = [torch.stack([fact.float() for fact in facts], 1), 4 * explained - 2, lengths / 15]
        pooled = _sums(x, owner, count) / lengths
        bonus, sure = self.peptide_head(torch.cat([pooled, *facts], 1)).float().unbind(1)
        scores = self.trust * (found.score - best) + _sums(gain, owner, count) + 4 * bonus
        logits = scores.new_full((spectra.mz.shape[0], most), -math.inf)
        logits[found.row, places] = scores
        shares = logits.detach().softmax(1)[found.row, places]
        return Ranking(logits, _sums(shares * sure, found.row, logits.shape[0]), right)


def _sums(x: Tensor, owner: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, *x.shape[1:]).index_add(0, owner, x)
