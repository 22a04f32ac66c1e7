"""Spectra like those of a high-resolution instrument, a whole batch at a time.

Fragmentation follows the mobile-proton picture (Wysocki et al., 2000) in rough numbers. Each
spectrum draws its own collision energy, mass accuracy, noise and depth, so that a model cannot
come to rely on one instrument's. Intensities are natural logarithms until the peaks are pooled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.peptide import digest
from lit_optim.models.peptide.evidence import NOMINAL_DA
from lit_optim.models.peptide.residues import (
    AMMONIA,
    CARBON_MONOXIDE,
    ISOTOPE,
    PAD,
    PROTON,
    WATER,
    ResidueTable,
    with_ends,
)
from lit_optim.models.peptide.spectra import Batch, Preprocessing

# How often a site is modified. Other entries of the table get the default.
MODIFIED = {"M[Oxidation]": 0.3, "N[Deamidated]": 0.05, "Q[Deamidated]": 0.01, "[Acetyl]-": 0.015}
OTHER_RESIDUE, OTHER_TERMINAL = 0.05, 0.003
# How a residue favours the bond on its C-terminal side, and on its N-terminal side.
BOND_AFTER = {
    "P": -2.0,
    "G": -0.8,
    "S": -0.4,
    "N": -0.2,
    "V": 0.5,
    "L": 0.4,
    "I": 0.4,
    "H": 0.5,
    "Q": 0.2,
}
BOND_BEFORE = {
    "P": 1.6,
    "G": 0.5,
    "S": 0.4,
    "H": 0.2,
    "V": -0.3,
    "L": -0.3,
    "I": -0.3,
    "D": -0.2,
    "E": -0.3,
}
ACIDIC = {"D": 1.6, "E": 0.7}  # bonds after these break when no proton is mobile
BASICITY = {"R": 1.0, "K": 0.8, "H": 0.7}
IMMONIUM = {
    "H": 5.0,
    "Y": 4.2,
    "F": 4.2,
    "W": 4.0,
    "L": 3.2,
    "I": 3.2,
    "V": 2.5,
    "Q": 2.3,
    "E": 2.5,
    "K": 1.5,
    "M": 2.0,
    "C": 2.0,
    "P": 2.2,
}
# Low-mass ions that lysine and arginine give, and the neutral that oxidised methionine loses.
MARKERS = {"K": (84.0808, 129.1022, 130.0863), "R": (112.0869, 116.0706, 158.0924)}
SULFENIC_ACID = 63.9983
INTERNAL_LENGTHS = (2, 3, 4, 5)
STRONGEST, NOISE_PEAKS, MERGE_DA = 140, 120, 0.006
ABSENT = -30.0


class Ions(NamedTuple):
    mz: Tensor  # (spectra, ions)
    level: Tensor
    charge: int = 1


class Dice(NamedTuple):
    """Draws of `(size, columns)`, so that a single column is a setting for each spectrum."""

    size: int
    generator: torch.Generator

    def uniform(self, low: float = 0.0, high: float = 1.0, columns: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(self.size, columns, generator=self.generator)

    def normal(self, columns: int = 1) -> Tensor:
        return torch.randn(self.size, columns, generator=self.generator)


class RealisticSimulator:
    """`peptides` are rows of letters to draw from. By default, they are random tryptic ones."""

    def __init__(
        self,
        table: ResidueTable,
        preprocessing: Preprocessing,
        longest: int,
        peptides: Tensor | None = None,
    ) -> None:
        self.table, self.preprocessing, self.longest, self.peptides = (
            table,
            preprocessing,
            longest,
            peptides,
        )
        self.plain = torch.full((128,), PAD)
        fallback = table.plain_tokens()[0]
        for letter in digest.FREQUENCIES:
            self.plain[ord(letter)] = table.tokens.get(table.resolve(letter, ""), fallback)
        self.modified = [
            name for name in table.residues if "[" in name and table.tokens[name] not in self.plain
        ]

    def __call__(self, size: int, generator: torch.Generator) -> Batch:
        dice = Dice(size + 1, generator)  # one more, so that each has another to be mixed with
        tokens = self._peptides(dice)
        mass = self.table.masses[tokens].sum(1, keepdim=True) + WATER
        basicity = self._by_letter(BASICITY, tokens).sum(1, keepdim=True)
        charge = 0.85 + 0.5 * basicity + mass / 2000 + 0.4 * dice.normal()
        charge = charge.round().clamp(2, 4)
        mz, intensity = _pooled(self._ions(tokens, mass, charge, dice), dice)
        mz, intensity = _measured(mz, intensity, mass, dice)

        ppm = dice.uniform(0, 2.3).exp() * dice.normal()
        observed = mass * (1 + 1e-6 * ppm) + ISOTOPE * (dice.uniform() < 0.06)
        precursor_mz = (observed / charge + PROTON)[:size, 0]
        spectra = self.preprocessing.apply(
            mz[:size], intensity[:size], precursor_mz, charge[:size, 0].long()
        )
        tokens = F.pad(tokens[:size], (0, self.longest - tokens.shape[1]), value=PAD)
        return Batch(spectra, with_ends(tokens), torch.arange(size))

    def _by_letter(self, values: dict[str, float], tokens: Tensor) -> Tensor:
        return torch.tensor([values.get(name[0], 0.0) for name in self.table.names])[tokens]

    def _peptides(self, dice: Dice) -> Tensor:
        if self.peptides is None:
            letters = digest.random_peptides(dice.size, self.longest, dice.generator)
        else:
            letters = self.peptides[
                torch.randint(len(self.peptides), (dice.size,), generator=dice.generator)
            ].long()
        tokens = F.pad(self.plain[letters], (0, 1), value=PAD)
        for name in self.modified:
            token = self.table.tokens[name]
            if self.table.terminal[token]:
                free = ~self.table.terminal[tokens[:, :1]] & (tokens[:, -2:-1] == PAD)
                chosen = free & (dice.uniform() < MODIFIED.get(name, OTHER_TERMINAL))
                tokens = F.pad(tokens[:, :-1], (1, 0), value=token).where(chosen, tokens)
            else:
                chosen = dice.uniform(columns=tokens.shape[1]) < MODIFIED.get(name, OTHER_RESIDUE)
                tokens = tokens.masked_fill(chosen & (tokens == self.plain[ord(name[0])]), token)
        return tokens[:, : int((tokens != PAD).sum(1).max())]

    def _ions(self, tokens: Tensor, mass: Tensor, charge: Tensor, dice: Dice) -> list[Ions]:
        """Column `i` is the bond after residue `i`."""
        columns, real = tokens.shape[1], (tokens != PAD) & ~self.table.terminal[tokens]
        masses, following = self.table.masses[tokens], F.pad(tokens[:, 1:], (0, 1), value=PAD)

        def noise(deviation: float) -> Tensor:
            return deviation * dice.normal(columns)

        def sides(values: Tensor) -> tuple[Tensor, Tensor]:
            before = values.float().cumsum(1)
            return before, before[:, -1:] - before

        (b_count, y_count), b_mass = sides(real), masses.cumsum(1)
        y_mass, (b_basic, y_basic) = mass - b_mass, sides(self._by_letter(BASICITY, tokens))
        stuck = (b_basic[:, -1:] - charge + 1).clamp(0, 1)
        energy = dice.uniform()  # from an ion trap's gentle collisions to a hard beam's
        bond = self._by_letter(BOND_AFTER, tokens) + self._by_letter(BOND_BEFORE, following)
        bond = dice.uniform(0.5, 1.2) * bond + stuck * self._by_letter(ACIDIC, tokens) + noise(0.5)
        bond = bond.where(real & (y_count > 0), ABSENT)

        place = y_count / real.sum(1, keepdim=True)
        y = bond + noise(0.5) - dice.uniform(0, 4) * (place - dice.uniform(0.4, 0.8)).square()
        y -= dice.uniform(0, 2) * ((y_mass - dice.uniform(800, 1500)) / 600).clamp(min=0)
        y -= dice.uniform(1, 3) * (b_count == 1) * (1 - b_basic).clamp(min=0)
        y += (energy + 0.1) * (y_count == 1) - 0.5 * b_basic - 1.5 * (y_basic == 0)
        b = bond + noise(0.6) - 0.8 + 0.6 * dice.normal() + 0.9 * b_basic.clamp(max=1.5)
        b += (b_count == 2) * energy - (0.1 + 0.7 * energy) * (b_count - 2).clamp(0, 6) * (
            1 - 0.6 * b_basic.clamp(max=1)
        )
        b -= (b_count == 1) * ~self.table.terminal[tokens[:, :1]] * (6 - 6 * b_basic)
        a = b + noise(0.7) - 3.0 + (b_count == 2) * (1.6 + 2 * energy)

        ions = [Ions(b_mass - CARBON_MONOXIDE + PROTON, a)]
        water, ammonia, oxidised = (
            sides(has[tokens])
            for has in (
                self.table.among("STED"),
                self.table.among("RKNQ"),
                torch.tensor([x == "M[Oxidation]" for x in self.table.names]),
            )
        )
        ease = 0.6 * dice.normal()
        for side, (neutral, level, basic) in enumerate(
            [(b_mass, b, b_basic), (y_mass, y, y_basic)]
        ):
            protons = (
                2.2 * (charge - 2) + 2.0 * (basic - 1) + (neutral - 1000) / 500 + 3 * neutral / mass
            )
            second = protons - 4.5 + 0.7 * dice.normal() + noise(0.7)
            single, double = level + F.logsigmoid(-second), level + F.logsigmoid(second)
            triple = double + (second - 6).clamp(max=0) + ABSENT * (charge < 3)
            losses = [(0.0, torch.zeros(()))]
            first = following if side else tokens[:, :1]  # E and Q lose most at the N-terminus
            for loss, able, letter in ((WATER, water[side], "E"), (AMMONIA, ammonia[side], "Q")):
                rate = ease - 1.7 - 1.1 * side + 0.4 * stuck + noise(0.8) - 3 * (able == 0)
                losses.append((loss, rate + 2 * self.table.among(letter)[first]))
            for loss, rate in losses:
                ions += [
                    Ions((neutral - loss) / z + PROTON, x + rate, z)
                    for z, x in ((1, single), (2, double))
                ]
            ions.append(
                Ions(
                    neutral - SULFENIC_ACID + PROTON,
                    single - 0.7 + noise(0.7) + ABSENT * (oxidised[side] == 0),
                )
            )
            ions.append(Ions(neutral / 3 + PROTON, triple, 3))

        start = self._by_letter(BOND_BEFORE, tokens) + 1.2 * self._by_letter(BASICITY, tokens)
        start = (start + 2.2 * energy - 3.9 + 0.4 * dice.normal()).where(
            real & (b_count > 1), ABSENT
        )
        for length in INTERNAL_LENGTHS:
            end = (torch.arange(columns) + length - 1).clamp(max=columns - 1)
            level = start + 0.6 * bond[:, end] + noise(0.8) - 0.55 * (length - 2)
            ion = b_mass[:, end] - b_mass + masses + PROTON
            ions += [Ions(ion, level), Ions(ion - CARBON_MONOXIDE, level - 1.3 + noise(0.8))]
            ions.append(Ions(ion - WATER, level - 1.5 + noise(0.8)))
        small = 2.5 * energy + 0.5 * dice.normal()
        level = self._by_letter(IMMONIUM, tokens) + small - 6.0 + 1.3 * (b_count == 1) + noise(0.6)
        ions.append(Ions(masses - CARBON_MONOXIDE + PROTON, level.where(real, ABSENT)))
        for letter, markers in MARKERS.items():
            has = self.table.among(letter)[tokens].any(1, keepdim=True)
            level = small - (2.8 if letter == "K" else 3.8) + 0.7 * dice.normal(3) - 2.5 * ~has
            ions.append(Ions(torch.tensor(markers).expand(dice.size, -1), level))
        unbroken = (mass - torch.tensor([0, WATER, AMMONIA])) / charge + PROTON
        return [*ions, Ions(unbroken, stuck - 2 + 1.2 * dice.normal(3), 2)]


def _pooled(ions: list[Ions], dice: Dice) -> tuple[Tensor, Tensor]:
    """The strongest ions with their isotopes, and those of a peptide that was isolated too."""
    level, order = torch.cat([ion.level for ion in ions], 1).topk(STRONGEST)
    mz = torch.cat([ion.mz for ion in ions], 1).gather(1, order)
    charge = torch.cat([torch.full_like(ion.mz, ion.charge) for ion in ions], 1).gather(1, order)
    intensity = (level - level[:, :1]).exp()

    # A narrow isolation window, or the export, leaves the heavier isotopes out.
    heavier = mz * charge / 1800 * dice.uniform(-0.4, 1.1).clamp(min=0)
    heavier = heavier * (0.3 * dice.normal(STRONGEST)).exp()
    other = dice.uniform(-6.0, -0.7).exp() * intensity.roll(1, 0)
    mz = torch.cat([mz, mz + ISOTOPE / charge, mz + 2 * ISOTOPE / charge, mz.roll(1, 0)], 1)
    return mz, torch.cat([intensity, intensity * heavier, intensity * heavier**2 / 2, other], 1)


def _measured(mz: Tensor, intensity: Tensor, mass: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """With noise added, close peaks merged, weak ones lost, and an error on each m/z."""
    floor = dice.uniform(-5.5, -1.7).exp()
    stray = 60 + dice.uniform(columns=NOISE_PEAKS) ** 1.6 * mass
    chemical = (stray / NOMINAL_DA).round() * NOMINAL_DA + 0.04 * dice.normal(NOISE_PEAKS)
    stray = chemical.where(dice.uniform(columns=NOISE_PEAKS) < dice.uniform(0.3, 1), stray)
    loudness = floor * (dice.uniform(0.2, 1.1) * dice.normal(NOISE_PEAKS).abs()).exp()
    loudness *= dice.uniform(columns=NOISE_PEAKS) < dice.uniform(0.15, 1) ** 2.5
    mz, order = torch.cat([mz, stray], 1).sort(1)
    intensity = torch.cat([intensity, loudness], 1).gather(1, order)

    group = F.pad(mz.diff() > MERGE_DA, (1, 0)).cumsum(1)
    moment = torch.zeros_like(mz).scatter_add(1, group, mz * intensity)
    intensity = torch.zeros_like(mz).scatter_add(1, group, intensity)
    mz = moment / intensity.clamp(min=1e-30)
    intensity *= (0.2 * dice.normal(mz.shape[1])).exp()
    seen = (intensity >= floor) & (mz > dice.uniform(-60, 160))

    ppm = dice.uniform(0.3, 2.4).exp()
    scatter = (0.6 + (floor / intensity.clamp(min=floor)).sqrt()) * dice.normal(mz.shape[1])
    error = 1e-6 * ppm * (scatter * (mz * 500).sqrt() + 0.8 * dice.normal() * mz)
    return mz + error, intensity * seen
