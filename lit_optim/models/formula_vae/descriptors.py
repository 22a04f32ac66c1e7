"""The 145 composition descriptors, after Ward et al.'s Magpie, from mendeleev's element data."""

import importlib.metadata
import re
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from lit_optim.errors import import_extra
from lit_optim.training.cache import cached_file

ORBITALS = {"s": 2, "p": 6, "d": 10, "f": 14}
# The last four stand in for Magpie's ground-state volume, band gap, moment and space group.
MEASURED = [
    "en_pauling", "atomic_number", "mendeleev_number", "atomic_weight", "melting_point",
    "group_id", "period", "covalent_radius_pyykko",
    "density", "dipole_polarizability", "thermal_conductivity", "electron_affinity",
]  # fmt: skip
PROPERTIES = len(MEASURED) + 2 * (len(ORBITALS) + 1)
VALENCE = slice(len(MEASURED), len(MEASURED) + len(ORBITALS))
TABLE_SHAPE = (119, PROPERTIES + 1)
NORMS = (2, 3, 5, 7, 10)
DESCRIPTORS = 145
LANTHANIDE_GROUP = 3


def element_table() -> Tensor:
    """By atomic number: 22 properties, then 1 for a transition metal."""
    try:
        version = importlib.metadata.version("mendeleev")
    except importlib.metadata.PackageNotFoundError:
        version = import_extra("mendeleev", "formula").__version__
    # Importing mendeleev takes seconds.
    return torch.from_numpy(np.load(cached_file(f"elements-{version}.npy", _write_table)))


def _write_table(file: BinaryIO) -> None:
    fetch = import_extra("mendeleev.fetch", "formula").fetch_table
    elements = fetch("elements").set_index("atomic_number", drop=False)
    elements["melting_point"] = (
        fetch("phasetransitions").groupby("atomic_number").melting_point.max()
    )
    elements["group_id"] = elements.group_id.fillna(LANTHANIDE_GROUP)
    table = np.zeros(TABLE_SHAPE, np.float32)
    for number, element in elements.iterrows():
        shells = re.findall(r"\d([spdf])(\d*)", element.electronic_configuration)
        filled = [sum(int(n or 1) for kind, n in shells if kind == each) for each in ORBITALS]
        unfilled = [-count % room for count, room in zip(filled, ORBITALS.values(), strict=True)]
        electrons = [*filled, sum(filled), *unfilled, sum(unfilled)]
        table[number] = [*element[MEASURED], *electrons, element.block == "d"]
    np.save(file, np.where(np.isnan(table), np.nanmean(table[1:], 0), table))  # gaps get the mean


def describe(table: Tensor, elements: Tensor, fractions: Tensor) -> Tensor:
    """From `(formulas, slots)` to `(formulas, 145)`."""
    # In order of atomic number, so that a tie for the majority does not depend on the spelling.
    elements, order = elements.sort(1)
    fractions, present = fractions.gather(1, order), (elements > 0)[..., None]
    values, weights = table[elements, :PROPERTIES], fractions[..., None]
    low = values.masked_fill(~present, torch.inf).amin(1)
    high = values.masked_fill(~present, -torch.inf).amax(1)
    mean = (weights * values).sum(1)
    deviation = (weights * (values - mean[:, None]).abs()).sum(1)
    majority = values[torch.arange(values.shape[0]), fractions.argmax(1)]

    negativity, pairs = values[..., :1], weights * weights.mT
    ionic = (1 - torch.exp(-((negativity - negativity.mT) ** 2) / 4)) * (pairs > 0)  # Pauling's
    singles = [
        present.sum((1, 2)).float(),
        *(fractions.norm(p, dim=1) for p in NORMS),
        ionic.amax((1, 2)),
        (pairs * ionic).sum((1, 2)),
        (fractions * table[elements, -1]).sum(1),
    ]
    statistics = [low, high, high - low, mean, deviation, majority]
    return torch.cat([torch.stack(singles, 1), *statistics, mean[:, VALENCE]], 1)
