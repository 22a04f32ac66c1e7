import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.errors import InputError
from lit_optim.models.peptide.residues import STANDARD_RESIDUES, USUAL_RESIDUES, ResidueTable

TABLE = ResidueTable(USUAL_RESIDUES)


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("AM[Oxidation]K", "AM[UNIMOD:35]K AM[+15.995]K AM+15.995K AM(+15.99)K AM[15.9949]K"),
        ("AM[Oxidation]K", "am[oxidation]k AM[U:Oxidation]K"),
        ("C[Carbamidomethyl]K", "CK C+57.021K C(+57.02)K C[UNIMOD:4]K"),
        ("N[Deamidated]L", "N(+.98)I N+0.984L"),
        ("[Acetyl]-PEP", "[Acetyl]-PEP +42.011PEP [+42.0106]-PEP [UNIMOD:1]-PEP"),
        ("[+25.980265]-PEP", "+43.006-17.027PEP [Carbamyl][Ammonia-loss]-PEP"),
        ("[Ammonia-loss]-QK", "-17.027QK"),
    ],
)
def test_spellings(expected, spellings):
    for spelling in spellings.split():
        assert "".join(TABLE.parse(spelling)) == expected


@pytest.mark.parametrize(
    "peptide", ["AS[Phospho]K", "AM+14.016K", "AXK", "A K", "M[15,99]", "M[nan]"]
)
def test_unknown_spellings_are_refused(peptide):
    with pytest.raises(InputError):
        TABLE.parse(peptide)


def test_a_custom_residue_is_found_by_name_and_by_mass():
    table = ResidueTable(STANDARD_RESIDUES | {"S[Phospho]": 166.998359})
    assert table.parse("S[phospho]S+79.966S") == ["S[Phospho]", "S[Phospho]", "S"]


@given(st.lists(st.sampled_from([n for n in USUAL_RESIDUES if n[0] not in "I["]), min_size=1))
def test_round_trip(names):
    assert TABLE.parse(TABLE.spell(TABLE.encode(names))) == names
