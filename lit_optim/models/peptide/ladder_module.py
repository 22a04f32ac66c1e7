"""The ladder sequencer's LightningModule: its losses, and how it decodes."""

import functools
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_optim.errors import require_positive
from lit_optim.models.peptide.base import Sequencer
from lit_optim.models.peptide.decoding import Peptides, written
from lit_optim.models.peptide.ladder import Proposer, Ranker, Ranking, Read
from lit_optim.models.peptide.residues import ISOTOPE, PAD, UNK, USUAL_RESIDUES, WATER
from lit_optim.models.peptide.search import Beams, Search
from lit_optim.models.peptide.spectra import Batch, Preprocessing, Spectra

TRAINING_BEAMS = 8
RANKED_SHARE = 0.5  # of a training batch, whose search costs far more than its teacher forcing
SAME_MASS_DA = 0.01


class LadderSequencer(Sequencer):
    """Follows the ladder of fragment ions through a noisy spectrum, by beam search.

    Args:
        width: Channels of both networks.
        depth: Layers of the ranker.
        max_length: The most residues in a peptide.
        residues: Changes to the table, which has the usual modifications: a mass in Da adds an
            entry, such as `S[Phospho]: 166.998359`, and null removes one.
        preprocessing: How raw peaks become the network's input.
        pretrained: A checkpoint to fine-tune. It decides the width and the depth.
        beams: Partial peptides that the search keeps for each spectrum.
        precursor_tolerance_ppm: How far a peptide's mass may be from the precursor's.
        isotope_errors: The precursor may be this many isotopes too heavy. By default, 0 or 1.
        optimizer: `muon` trains the layers' matrices with Muon, and the rest with AdamW.
        learning_rate: The peak of a linear warm-up, which a cosine takes down to 1%.
        weight_decay: Decoupled weight decay.
        warmup_steps: Length of the warm-up.
    """

    network_settings = ("width", "depth")
    standard_residues = USUAL_RESIDUES

    def __init__(
        self,
        width: int = 64,
        depth: int = 2,
        max_length: int = 40,
        residues: dict[str, float | None] | None = None,
        preprocessing: Preprocessing | None = None,
        pretrained: str | None = None,
        beams: int = 32,
        precursor_tolerance_ppm: float = 50.0,
        isotope_errors: list[int] | None = None,
        optimizer: Literal["adamw", "muon"] = "muon",
        learning_rate: float = 5e-3,
        weight_decay: float = 0.01,
        warmup_steps: int = 50,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        self.save_hyperparameters()
        self.adopt_hyperparameters()

    def make_network(self) -> nn.Module:
        width, depth = self.hparams["width"], self.hparams["depth"]
        proposer = Proposer(self.table, width, self.preprocessing.max_mz)
        return nn.ModuleDict(
            {"proposer": proposer, "ranker": Ranker(len(self.table), width, depth)}
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        read, truth = self.network.proposer.read(batch.spectra), _reversed(batch.targets[:, 1:-1])
        losses = {"proposal": self._proposal_loss(read, truth)}
        ranked = math.ceil(RANKED_SHARE * len(truth))
        found = self._found(read, TRAINING_BEAMS, ranked)
        ranking = self.network.ranker(self.network.proposer, read, found, TRAINING_BEAMS)
        losses |= self._ranking_losses(ranking, found, truth, ranked)
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def sequence(self, spectra: Spectra) -> Peptides:
        read = self.network.proposer.read(spectra)
        return self.choose(read, self._found(read, self.hparams["beams"], len(spectra.mz)))

    def search(self, beams: int) -> Search:
        return Search(self.table, self.tolerance, beams, self.max_length, True, self.device)

    def choose(self, read: Read, found: Beams) -> Peptides:
        """The ranker's choice for each spectrum, turned round to start at the N-terminus."""
        count = read.summary.shape[0]
        ranking = self.network.ranker(self.network.proposer, read, found, self.hparams["beams"])
        share, place = ranking.logits.softmax(1).max(1)
        residues = torch.zeros_like(found.tokens, dtype=share.dtype)
        residues[(found.tokens != PAD).nonzero().unbind(1)] = ranking.residues.sigmoid()
        best = (found.places(count) == place[found.row]).nonzero()[:, 0]
        found, confidence = found.pick(best), share * ranking.found.sigmoid()
        order = _reversing_order(found.tokens)
        found = found._replace(tokens=found.tokens.gather(1, order), score=confidence[found.row])
        return written(found, residues[best].gather(1, order), count)

    @torch.no_grad()
    def _found(self, read: Read, beams: int, rows: int) -> Beams:
        scorer = functools.partial(self.network.proposer, read)
        start = torch.zeros_like(read.summary[:rows])
        return self.search(beams)(scorer, start, read.spectra.precursor_mass[:rows])

    def _proposal_loss(self, read: Read, truth: Tensor) -> Tensor:
        """Each true suffix is a beam, and each of its extensions a question of yes or no."""
        proposer, masses = self.network.proposer, self.masses[truth]
        excess = read.spectra.precursor_mass - WATER - masses.sum(1)
        error = excess - ISOTOPE * (excess / ISOTOPE).round()
        fits = error.abs() <= 1e-6 * self.tolerance.ppm * read.spectra.precursor_mass
        goal = masses.sum(1) + error * fits

        row, step = (truth != PAD).nonzero().unbind(1)
        tokens = truth[row] * (torch.arange(truth.shape[1], device=row.device) < step[:, None])
        mass = (masses.cumsum(1) - masses)[row, step]
        beams = Beams(row, tokens, mass, goal[row], isotope=mass, score=mass, state=mass)  # unread
        usable = (self.table.inner | self.table.terminal).to(row.device)
        parent, token = usable.expand(len(row), -1).nonzero().unbind(1)
        right = token == truth[row, step][parent]
        evidence = proposer.extend(read, beams, parent, token)
        beams = beams._replace(state=evidence[right].roll(1, 0) * (step > 0)[:, None])
        logits = proposer.logits(read, beams, parent, token, evidence)
        return F.binary_cross_entropy_with_logits(logits, right.float(), reduction="sum") / len(row)

    def _ranking_losses(
        self, ranking: Ranking, found: Beams, truth: Tensor, rows: int
    ) -> dict[str, Tensor]:
        truth = F.pad(truth, (0, self.max_length - truth.shape[1]), value=PAD)[found.row]
        right = (found.tokens == truth).all(1)
        solved, places = found.row[right], found.places(rows)[right]
        choice = F.cross_entropy(ranking.logits[solved], places, reduction="sum")
        is_found = torch.zeros_like(ranking.found).index_fill(0, solved, 1)
        sure = F.binary_cross_entropy_with_logits(ranking.found[:rows], is_found[:rows])

        ours, theirs = self.masses[found.tokens].cumsum(1), self.masses[truth].cumsum(1)
        same = (ours[:, :, None] - theirs[:, None]).abs() < SAME_MASS_DA
        same = (same & (found.tokens[:, :, None] == truth[:, None])).any(2)[found.tokens != PAD]
        residues = F.binary_cross_entropy_with_logits(
            ranking.residues, same.float(), reduction="sum"
        )
        return {
            "ranking": choice / rows,
            "confidence": sure,
            "residues": residues / max(1, len(same)),
        }


def _reversing_order(tokens: Tensor) -> Tensor:
    """Reverses each row's residues, and leaves what follows them in place."""
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    lengths = (tokens >= UNK).sum(1, keepdim=True)
    return (lengths - 1 - columns).where(columns < lengths, columns)


def _reversed(tokens: Tensor) -> Tensor:
    return tokens.where(tokens >= UNK, PAD).gather(1, _reversing_order(tokens))
