"""Beam search among the peptides that weigh what the precursor does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_optim.models.peptide.residues import ISOTOPE, PAD, WATER, ResidueTable

ISOTOPE_PENALTY = 3.0  # nats: instruments pick the wrong isotope for about one precursor in twenty
MARGIN = 12.0  # nats behind a spectrum's best beam at which another is dropped
# Masses up to this many Da are checked against all sums of residues. Beyond it, those are dense.
REACH_DA, GRID_DA, GRID_SLACK_DA = 1500, 0.001, 0.005


class Tolerance(NamedTuple):
    ppm: float
    isotope_errors: Sequence[int]


class Beams(NamedTuple):
    """Partial or whole peptides, for all spectra in one list: by spectrum, and then best first."""

    row: Tensor  # the spectrum
    tokens: Tensor  # (beams, max_length), in the order chosen, then PAD
    mass: Tensor  # of the residues so far
    goal: Tensor  # what the residues must add up to
    isotope: Tensor
    score: Tensor
    state: Tensor  # (beams, channels), the scorer's own

    def pick(self, index: Tensor) -> "Beams":
        return Beams(*(column[index] for column in self))

    def places(self, spectra: int) -> Tensor:
        """Each one's rank within its spectrum."""
        ones = torch.ones_like(self.row)
        counts = self.row.new_zeros(spectra).index_add(0, self.row, ones)
        return ones.cumsum(0) - 1 - (counts.cumsum(0) - counts)[self.row]

    def lengths(self) -> Tensor:
        return (self.tokens != PAD).sum(1)

    def last(self) -> Tensor:
        """The latest token, or PAD."""
        return self.tokens.gather(1, (self.lengths()[:, None] - 1).clamp(min=0))[:, 0]


# Takes beams and some extensions of them, as the parent, the token and whether it completes the
# mass. Gives each extension's gain in score, and its state.
Scorer = Callable[[Beams, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Search:
    """Finds up to `width` whole peptides for each spectrum."""

    def __init__(
        self,
        table: ResidueTable,
        tolerance: Tolerance,
        width: int,
        max_length: int,
        from_c_terminus: bool,
        device: torch.device,
    ) -> None:
        self.tolerance, self.width, self.max_length = tolerance, width, max_length
        self.from_c_terminus = from_c_terminus
        self.masses, self.terminal = table.masses.to(device), table.terminal.to(device)
        self.inner = table.inner.to(device)
        self.distances = _distances_to_sums(table, from_c_terminus, device)

    def __call__(self, scorer: Scorer, start: Tensor, precursor_mass: Tensor) -> Beams:
        """`start` is the scorer's first state, `(spectra, channels)`."""
        live, whole = self.begin(start, precursor_mass)
        while len(live.row):
            live, whole = self.step(scorer, live, whole, precursor_mass)
        return self.best(whole, len(start))

    def begin(self, start: Tensor, precursor_mass: Tensor) -> tuple[Beams, Beams]:
        """An empty beam for each spectrum and isotope error, and no whole peptide."""
        errors = torch.tensor(list(self.tolerance.isotope_errors), device=start.device)
        rows = torch.arange(start.shape[0], device=start.device)[:, None]
        row, isotope = (rows + 0 * errors).flatten(), (errors + 0 * rows).flatten()
        goal = precursor_mass[row] - WATER - ISOTOPE * isotope
        tokens = row.new_full((row.shape[0], self.max_length), PAD)
        score = -ISOTOPE_PENALTY * isotope.abs()
        live = Beams(row, tokens, torch.zeros_like(goal), goal, isotope, score, start[row])
        return live, live.pick(row[:0])

    def step(
        self, scorer: Scorer, live: Beams, whole: Beams, precursor_mass: Tensor
    ) -> tuple[Beams, Beams]:
        """Each beam grows by one residue. Those that reach their mass join `whole`."""
        count, tokens, length = precursor_mass.shape[0], len(self.masses), live.lengths()[:, None]
        left = (live.goal - live.mass)[:, None] - self.masses
        near = 1e-6 * self.tolerance.ppm * precursor_mass[live.row, None]
        ends, size = left.abs() <= near, len(self.distances)
        bins = (left / GRID_DA).round().long() + size - round(REACH_DA / GRID_DA)
        goes_on = self.distances[bins.clamp(0, size - 1)] <= near + GRID_SLACK_DA
        goes_on &= left <= (self.max_length - 1 - length) * self.masses.max() + near
        fits = (ends & (length > 0)) | (~ends & goes_on & (length + 1 < self.max_length))
        at_n_terminus = ends if self.from_c_terminus else length == 0
        parent, token = (fits & (self.inner | self.terminal & at_n_terminus)).nonzero().unbind(1)
        ending = ends.flatten()[parent * tokens + token]
        gain, state = scorer(live, parent, token, ending)
        score = live.score[parent] + gain

        cells = max(self.width, len(self.tolerance.isotope_errors)) * tokens
        cell = (live.row * cells + live.places(count) * tokens)[parent] + token
        scores = score.new_full((count * cells,), -math.inf)
        scores = scores.scatter(0, cell, score.masked_fill(ending, -math.inf))
        numbers = cell.new_zeros(count * cells).scatter(
            0, cell, torch.ones_like(cell).cumsum(0) - 1
        )
        best, where = scores.view(count, cells).topk(self.width)
        ahead = (best > best[:, :1] - MARGIN).flatten().nonzero()[:, 0]

        def grown(chosen: Tensor) -> Beams:
            beams, added = live.pick(parent[chosen]), token[chosen]
            return beams._replace(
                tokens=beams.tokens.scatter(1, beams.lengths()[:, None], added[:, None]),
                mass=beams.mass + self.masses[added],
                score=score[chosen],
                state=state[chosen],
            )

        kept = numbers.view(count, cells).gather(1, where).flatten()[ahead]
        finished = grown(ending.nonzero()[:, 0])
        return grown(kept), Beams(*map(torch.cat, zip(whole, finished, strict=True)))

    def best(self, whole: Beams, spectra: int) -> Beams:
        order = whole.score.sort(descending=True, stable=True).indices
        whole = whole.pick(order[whole.row[order].sort(stable=True).indices])
        return whole.pick((whole.places(spectra) < self.width).nonzero()[:, 0])


@functools.lru_cache(maxsize=4)
def _distances_to_sums(table: ResidueTable, with_terminal: bool, device: torch.device) -> Tensor:
    """On a grid that ends at `REACH_DA`: how far the nearest sum of residues is. The last is 0."""
    bins = (table.masses.double() / GRID_DA).round().long()
    steps, groups = bins[table.inner].tolist(), bins[table.terminal].tolist() * with_terminal
    zero = round(1 / GRID_DA) - min([0, *groups])
    sums = torch.zeros(zero + round(REACH_DA / GRID_DA), dtype=torch.bool)
    sums[[zero, *(zero + group for group in groups)]] = True
    for low in range(0, len(sums), min(steps)):  # a block depends only on those below it
        for step in steps:
            landing = sums[low + step : low + step + min(steps)]
            landing |= sums[low : low + len(landing)]
    sums[-1] = True
    index = torch.arange(len(sums))
    below = index.where(sums, -len(sums)).cummax(0).values
    above = index.where(sums, len(sums)).flip(0).cummin(0).values.flip(0)
    distances = torch.minimum(index - below, above - index) * GRID_DA
    distances[0] = math.inf
    return distances.to(device)
