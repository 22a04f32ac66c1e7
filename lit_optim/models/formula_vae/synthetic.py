"""Doped families of well-known superconductors. Their Tc values are made up."""

import itertools

from lit_optim.models.formula_vae.batches import Sample
from lit_optim.models.formula_vae.formulas import parse

# The rest of the formula, the doped site's atoms, its hosts, its dopants, and the highest Tc.
FAMILIES = [
    ("{}CuO4", 2, "La Nd Pr Sm Eu Gd", "Sr Ba Ca Ce Na Th", 38),
    ("{}Ba2Cu3O7", 1, "Y Ho Er Dy Tm Yb", "Ca Pr La Ce Tb", 92),
    ("{}Fe2As2", 1, "Ba Sr Ca Eu", "K Na Rb Cs La", 38),
    ("Ba{}As2", 2, "Fe", "Co Ni Rh Ir Pd Pt Ru", 24),
    ("{}Ni2B2C", 1, "Y Lu Tm Er", "Sc Ho Dy Gd", 16),
    ("{}B2", 1, "Mg Nb Ta", "Al Li Zr Ti Mo", 39),
    ("Nb3{}", 1, "Sn Ge Al", "Ga In Si Sb", 20),
]
PERCENTS, BEST_PERCENT, DOME_WIDTH = range(1, 41), 16, 25


def doped_families() -> list[Sample]:
    samples: list[Sample] = []
    for frame, atoms, hosts, dopants, highest in FAMILIES:
        for host, dopant, percent in itertools.product(hosts.split(), dopants.split(), PERCENTS):
            site = f"{host}{atoms * 100 - percent}/100{dopant}{percent}/100"
            tc = highest * (1 - ((percent - BEST_PERCENT) / DOME_WIDTH) ** 2)
            samples.append(Sample(parse(frame.format(site)), tc, len(samples) + 1))
    return samples
