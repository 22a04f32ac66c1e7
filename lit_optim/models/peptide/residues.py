"""The residue table: tokens, their masses, and the ways that people spell a peptide."""

import re
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F

from lit_optim.errors import InputError, require

# Monoisotopic masses in Da.
WATER, PROTON, AMMONIA, CARBON_MONOXIDE = 18.01056, 1.00727, 17.02655, 27.99491
ISOTOPE = 1.00335
AMINO_ACIDS = {
    "G": 57.021464, "A": 71.037114, "S": 87.032028, "P": 97.052764, "V": 99.068414,
    "T": 101.047670, "C": 103.009185, "L": 113.084064, "I": 113.084064, "N": 114.042927,
    "D": 115.026943, "Q": 128.058578, "K": 128.094963, "E": 129.042593, "M": 131.040485,
    "H": 137.058912, "F": 147.068414, "R": 156.101111, "Y": 163.063329, "W": 186.079313,
}  # fmt: skip
# Name: (Unimod accession, shift in Da).
MODIFICATIONS = {
    "Acetyl": (1, 42.010565),
    "Carbamidomethyl": (4, 57.021464),
    "Carbamyl": (5, 43.005814),
    "Deamidated": (7, 0.984016),
    "Oxidation": (35, 15.994915),
    "Ammonia-loss": (385, -17.026549),
}
_SHIFT = {name: shift for name, (_, shift) in MODIFICATIONS.items()}

STANDARD_RESIDUES = {
    **{letter: mass for letter, mass in AMINO_ACIDS.items() if letter != "C"},
    "C[Carbamidomethyl]": AMINO_ACIDS["C"] + _SHIFT["Carbamidomethyl"],
}
USUAL_RESIDUES = {
    **STANDARD_RESIDUES,
    "M[Oxidation]": AMINO_ACIDS["M"] + _SHIFT["Oxidation"],
    "N[Deamidated]": AMINO_ACIDS["N"] + _SHIFT["Deamidated"],
    "Q[Deamidated]": AMINO_ACIDS["Q"] + _SHIFT["Deamidated"],
    "[Acetyl]-": _SHIFT["Acetyl"],
    "[Carbamyl]-": _SHIFT["Carbamyl"],
    "[Ammonia-loss]-": _SHIFT["Ammonia-loss"],
    "[+25.980265]-": _SHIFT["Carbamyl"] + _SHIFT["Ammonia-loss"],
}

PAD, SOS, EOS, UNK = range(4)
SPECIAL_TOKENS = 4
# Files round shifts to as few as two decimals; acetyl and trimethyl differ by 0.036 Da.
SHIFT_TOLERANCE_DA = 0.02

_MODIFICATION = r"\[[^\[\]]+\]|\([^()]+\)|[+-](?:\d+\.?\d*|\.\d+)"
_PEPTIDE = re.compile(rf"((?:{_MODIFICATION})*)-?((?:[A-Za-z](?:{_MODIFICATION})*)+)")
_RESIDUE = re.compile(rf"([A-Za-z])((?:{_MODIFICATION})*)")
_TOKEN = re.compile(r"([A-Z])(?:\[([^\[\]]+)\])?|\[([^\[\]]+)\]-")


def with_ends(tokens: torch.Tensor) -> torch.Tensor:
    """`(rows, length)` residues and PAD, between SOS and EOS."""
    lengths = (tokens != PAD).sum(1, keepdim=True)
    return F.pad(F.pad(tokens, (1, 0), value=SOS), (0, 1), value=PAD).scatter(1, lengths + 1, EOS)


class ResidueTable:
    """Maps peptides to tokens and back.

    Args:
        residues: Mass in Da by ProForma name: `G`, `M[Oxidation]`, or `[Acetyl]-` for a group on
            the N-terminus. I and L weigh the same, so I is always read as L.
    """

    def __init__(self, residues: Mapping[str, float]) -> None:
        self.residues = dict(residues)
        self.names = ["<pad>", "<sos>", "<eos>", "X", *residues]
        self.masses = torch.tensor([0.0] * SPECIAL_TOKENS + list(residues.values()))
        self.tokens = {name: token for token, name in enumerate(self.names)}
        if "I" in residues and "L" in residues:
            self.tokens["I"] = self.tokens["L"]
        # What a decoder may choose. This leaves out I, whose token is never a target.
        self.terminal = torch.tensor([name.endswith("-") for name in self.names])
        own = [
            self.tokens[name] == token >= SPECIAL_TOKENS for token, name in enumerate(self.names)
        ]
        self.inner = torch.tensor(own) & ~self.terminal
        # Site (a letter, or "" for the N-terminus) -> the shift of each residue at that site.
        self._shifts: dict[str, dict[str, float]] = {}
        self._named = {name.lower(): shift for name, shift in _SHIFT.items()}
        self._named |= {f"unimod:{number}": shift for number, shift in MODIFICATIONS.values()}
        for name, mass in residues.items():
            match = _TOKEN.fullmatch(name)
            if match is None or (match[1] and not mass > 0):
                raise InputError(
                    f"residues: cannot use {name}: {mass}. Write entries as G: 57.021464, "
                    "M[Oxidation]: 147.0354 or [Acetyl]-: 42.010565."
                )
            site, label = match[1] or "", match[2] or match[3]
            shift = mass - AMINO_ACIDS.get(site, residues.get(site, 0.0)) if label else 0.0
            self._shifts.setdefault(site, {})[name] = shift
            if label:
                self._named[label.lower()] = shift
        require(bool(self._shifts.keys() - {""}), "residues must hold at least one amino acid.")
        self._resolved: dict[tuple[str, str], str] = {}

    def __len__(self) -> int:
        return len(self.names)

    def among(self, letters: str) -> torch.Tensor:
        """For each token, whether it is one of these amino acids, modified or not."""
        return torch.tensor([name[0] in letters for name in self.names])

    def shift(self, name: str) -> float:
        """The mass of a residue's modification."""
        return next(shifts[name] for shifts in self._shifts.values() if name in shifts)

    def plain_tokens(self) -> list[int]:
        """For each amino acid, the token that its bare letter stands for."""
        return [self.tokens[self.resolve(site, "")] for site in self._shifts if site]

    def parse(self, peptide: str, fallback: "ResidueTable | None" = None) -> list[str]:
        """The names of a peptide's residues, from any supported spelling.

        A residue that this table lacks takes its name from `fallback`.
        """
        match = _PEPTIDE.fullmatch(peptide)
        if match is None:
            raise InputError("it is not a peptide in a known spelling")
        parts = [("", match[1])] if match[1] else []
        parts += _RESIDUE.findall(match[2])
        names = []
        for part in parts:
            name = self.resolve(*part) or (fallback and fallback.resolve(*part))
            if not name:
                raise InputError(
                    f"{''.join(part)} is not in the residue table; add it to the model's `residues`"
                )
            names.append(name)
        return names

    def encode(self, names: Iterable[str]) -> list[int]:
        """SOS, a token for each residue (UNK for one that this table lacks), EOS."""
        return [SOS, *(self.tokens.get(name, UNK) for name in names), EOS]

    def spell(self, tokens: Iterable[int]) -> str:
        """ProForma text of the residues among `tokens`."""
        return "".join(self.names[token] for token in tokens if token >= UNK)

    def resolve(self, letter: str, modifications: str) -> str:
        """The name of the residue that matches by mass, or "" if none does."""
        if (letter, modifications) not in self._resolved:
            self._resolved[letter, modifications] = self._match(letter, modifications)
        return self._resolved[letter, modifications]

    def _match(self, letter: str, modifications: str) -> str:
        site = letter.upper()
        if site == "I" and "L" in self._shifts:
            site = "L"
        candidates = self._shifts.get(site, {})
        if not modifications and candidates:
            # With no unmodified form in the table, the first modification is a fixed one.
            return site if site in candidates else next(iter(candidates))
        labels = [text.strip("[]()") for text in re.findall(_MODIFICATION, modifications)]
        shift = sum(self._shift_of(label) for label in labels)
        name = min(candidates, key=lambda name: abs(candidates[name] - shift), default=None)
        return name if name and abs(candidates[name] - shift) <= SHIFT_TOLERANCE_DA else ""

    def _shift_of(self, label: str) -> float:
        try:
            return float(label)
        except ValueError:
            return self._named.get(label.lower().removeprefix("u:"), float("nan"))
