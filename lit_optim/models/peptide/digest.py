"""Tryptic peptides: random ones at natural frequencies, or those of a FASTA file's proteins."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_optim.errors import require
from lit_optim.training.records import text_pieces

# Percent of the residues in UniProtKB/Swiss-Prot.
FREQUENCIES = {
    "A": 8.25, "R": 5.53, "N": 4.06, "D": 5.46, "C": 1.38, "Q": 3.93, "E": 6.72, "G": 7.07,
    "H": 2.27, "I": 5.91, "L": 9.65, "K": 5.80, "M": 2.41, "F": 3.86, "P": 4.74, "S": 6.65,
    "T": 5.36, "W": 1.10, "Y": 2.92, "V": 6.85,
}  # fmt: skip
SHORTEST, MEDIAN_LENGTH = 6, 12
MISSED_CLEAVAGE = 0.3  # how often K and R occur inside a peptide, against their share in proteins
NOT_TRYPTIC = 0.05
MAX_FASTA_BYTES = 2**28


def random_peptides(size: int, longest: int, generator: torch.Generator) -> Tensor:
    """`(size, longest)` ASCII letters, and then zeros."""
    letters, shares = (
        torch.tensor(list(map(ord, FREQUENCIES))),
        torch.tensor([*FREQUENCIES.values()]),
    )
    cut = (letters == ord("K")) | (letters == ord("R"))
    # Real peptides are more lopsided than independent draws, so each has frequencies of its own.
    shares = shares * (0.6 * torch.randn(size, len(shares), generator=generator)).exp()
    inner = shares * torch.where(cut, MISSED_CLEAVAGE, 1.0)
    peptides = letters[torch.multinomial(inner, longest, True, generator=generator)]
    last = letters[
        torch.multinomial(shares * torch.where(cut, 1.0, NOT_TRYPTIC / 8), 1, generator=generator)
    ]
    length = MEDIAN_LENGTH * (0.36 * torch.randn(size, 1, generator=generator)).exp()
    length = length.round().long().clamp(SHORTEST, longest)
    return peptides.scatter(1, length - 1, last) * (torch.arange(longest) < length)


def digest(path: str, longest: int) -> Tensor:
    """A FASTA file's distinct peptides, with up to one missed cleavage, in the same form."""
    peptides: set[str] = set()
    for protein in _proteins(Path(path).expanduser()):
        pieces = re.split(r"(?<=[KR])(?!P)", protein)
        both = (*pieces, *map(str.__add__, pieces, pieces[1:]))
        peptides.update(x.replace("I", "L") for x in both if SHORTEST <= len(x) <= longest)
    usable = sorted(peptide for peptide in peptides if FREQUENCIES.keys() >= set(peptide))
    require(bool(usable), f"{path} has no tryptic peptide of {SHORTEST} to {longest} residues.")
    return torch.from_numpy(np.array(usable, f"S{longest}").view(np.uint8)).view(-1, longest)


def _proteins(file: Path) -> list[str]:
    require(file.is_file(), f"There is no file at {file}.")
    require(file.stat().st_size <= MAX_FASTA_BYTES, f"{file} is over 256 MiB. Use a part of it.")
    _, *entries = re.split(r"(?m)^\W*?>.*$", "".join(text_pieces(file)))
    require(bool(entries), f"{file} has no line that starts with >. It must be a FASTA file.")
    return [re.sub(r"(?m)^;.*|[^A-Z]", "", entry.upper()) for entry in entries]
