import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.models.peptide import matching
from lit_optim.models.peptide.decoding import decode, decode_to_mass
from lit_optim.models.peptide.residues import (
    EOS,
    ISOTOPE,
    USUAL_RESIDUES,
    WATER,
    ResidueTable,
)
from lit_optim.models.peptide.search import Tolerance

FEW = ("G", "A", "N", "Q", "K", "[Acetyl]-", "[Ammonia-loss]-")
TABLE, USUAL = ResidueTable({x: USUAL_RESIDUES[x] for x in FEW}), ResidueTable(USUAL_RESIDUES)
TOLERANCE = Tolerance(50, (0, 1))
EVERY = [
    [*group, *rest]
    for group in ((), *((name,) for name in FEW[5:]))
    for length in range(2 - len(group), 5 - len(group))
    for rest in itertools.product(FEW[:5], repeat=length)
]


def mass_of(names):
    return WATER + sum(USUAL_RESIDUES[name] for name in names)


@given(st.sampled_from(EVERY), st.integers(0, 99), st.sampled_from([0, 1]))
def test_the_search_finds_what_trying_every_peptide_does(peptide, seed, isotope):
    logits = torch.randn(1, 6, len(TABLE), generator=torch.Generator().manual_seed(seed))
    mass, log_probs = mass_of(peptide) * (1 + 3e-5) + isotope * ISOTOPE, logits[0].log_softmax(-1)

    def log_probability(names):
        return sum(float(log_probs[n, x]) for n, x in enumerate(TABLE.encode(names)) if n)

    fitting = [
        (log_probability(names) - 3 * error, names)
        for names in EVERY
        for error in (0, 1)
        if abs(mass_of(names) + error * ISOTOPE - mass) <= 5e-5 * mass
    ]
    score, best = max(fitting)
    found = decode_to_mass(logits, torch.tensor([mass]), TABLE, TOLERANCE, beams=64)
    assert TABLE.spell(found.tokens[0].tolist()) == "".join(best)
    assert float(found.score.log()) == pytest.approx(score, abs=1e-4)
    assert abs(found.mass_error_ppm) <= 50.1


def test_a_peptide_that_fits_nothing_ranks_below_all_that_fit(device):
    logits = torch.randn(3, 6, len(TABLE), device=device)
    masses = torch.tensor([mass_of("GAK"), mass_of("GAK") + 0.5, 5000], device=device)
    found = decode_to_mass(logits, masses, TABLE, TOLERANCE, beams=4)
    free = decode(logits, masses, TABLE)
    assert found.score[0] > 0
    assert torch.equal(found.tokens[1:], free.tokens[1:])
    assert torch.equal(found.score[1:], free.score[1:] - 1)
    assert (found.tokens == EOS).sum(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("predicted", "true", "matched"),
    [
        ("PEPTLDEK", "PEPTIDEQ", 8),
        ("PEPN[Deamidated]K", "PEPDK", 5),
        ("EPPTK", "PEPTK", 3),
        ("AGGSK", "ANSK", 3),
        ("AWSK", "AGSK", 3),
        ("AWSWK", "AGSGK", 2),
        ("AAK", "AAAK", 3),
        ("G", "W", 0),
    ],
)
def test_residues_match_by_mass_from_either_end(predicted, true, matched):
    ours, theirs = ([USUAL_RESIDUES[x] for x in USUAL.parse(text)] for text in (predicted, true))
    assert matching.matched_residues(ours, theirs) == matched


def test_scores_of_the_field():
    found = [matching.Match(*row) for row in ((0.5, 2, 4, 5), (0.9, 5, 5, 5), (-1, 0, 0, 10))]
    assert matching.precisions(found).tolist() == [1, 1 / 2, 1 / 3]
    expected = [7 / 9, 7 / 20, 1 / 3, 1 / 3, 11 / 18]
    assert list(matching.scores(found).values()) == pytest.approx(expected)
