import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.models.formula_vae.batches import Featurizer, Sample
from lit_optim.models.formula_vae.descriptors import PROPERTIES, VALENCE, describe, element_table
from lit_optim.models.formula_vae.formulas import (
    SYMBOLS,
    VOCABULARY,
    Formula,
    Unusable,
    decode,
    parse,
)

AMOUNTS = st.fractions(Fraction(1, 100), 30, max_denominator=100)
TERMS = st.dictionaries(st.sampled_from(SYMBOLS), AMOUNTS, min_size=1, max_size=5)


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("La1.85Sr0.15Cu1O4", "La(37/20)Sr(3/20)Cu1O4"),
        (" La₁.₈₅ Sr₀.₁₅\u00a0CuO₄", "La(37/20)Sr(3/20)Cu1O4"),
        ("La1,85Sr.15CuO4", "La(37/20)Sr(3/20)Cu1O4"),
        ("Mg B 2", "Mg1B2"),
        ("[Li(NH3)2]0.5(Fe0.9Co0.1)2", "Li(1/2)N1H3Fe(9/5)Co(1/5)"),
        ("Ce1/3Dy(2/6)", "Ce(1/3)Dy(1/3)"),
        ("B6Y", "B6Y1"),
        ("S2OY2", "S2O1Y2"),
        ("FOYbZn", "F1O1Yb1Zn1"),
    ],
)
def test_formulas_as_people_write_them(text, spelled):
    assert (str(parse(text)), parse(text).changes) == (spelled, ())


@pytest.mark.parametrize(
    ("text", "spelled", "change"),
    [
        *((f"CuO6.95{end}", "Cu1O(139/20)", "offset") for end in ("-z", "+d", "-Y", "+-Z", "₋δ")),
        ("CH3COOH", "C2H4O2", "summed"),
        ("Ba0La2O4", "La2O4", "amount 0"),
    ],
)
def test_a_change_is_never_silent(text, spelled, change):
    assert str(parse(text)) == spelled
    assert change in parse(text).changes[0]


@pytest.mark.parametrize(
    ("reason", "texts"),
    [
        ("variable", ["Cu3Oz", "Cu3OY", "Cu3OX", "Cu3Oy", "La2-xSrxCuO4", "Cu2Oz+0.8", "CuOd"]),
        ("unknown element", ["Ta1S2M0.5", "D0.967Pd1"]),
        ("malformed", ["O11.", "Ba-1", "O1 2", "(Ba,La)2O", "(Ba", "Ba)", "2H", "Fe³", "O1/0"]),
        ("short name", ["Bi2212", "Y-123", "YBCO", "CuSO4.5H2O"]),
        ("no formula", ["", "Ba0", "()"]),
        ("12 elements", ["".join(SYMBOLS[:13])]),
        ("60 tokens", ["".join(f"{symbol}0.123" for symbol in SYMBOLS[:6])]),
        ("1000 characters", ["H" * 1001]),
    ],
)
def test_what_cannot_be_used(reason, texts):
    for text in texts:
        with pytest.raises(Unusable, match=reason):
            parse(text)


@given(TERMS, AMOUNTS)
def test_tokens_keep_all_and_a_composition_ignores_order_and_scale(terms, scale):
    formula = Formula(tuple(terms.items()))
    assert parse(decode(formula.tokens())) == formula
    other = Formula(tuple((symbol, scale * amount) for symbol, amount in formula.terms[::-1]))
    assert other.composition() == formula.composition()


def test_element_data_and_descriptors():
    from mendeleev import element

    assert (len(SYMBOLS), len(VOCABULARY), PROPERTIES) == (118, 148, 22)
    assert [element(number).symbol for number in (26, 66, 118)] == ["Fe", "Dy", "Og"]
    table = element_table()
    assert table[26, VALENCE].tolist() == [2, 0, 6, 0]
    found = describe(table, torch.tensor([[12, 5, 0]]), torch.tensor([[1 / 3, 2 / 3, 0]]))[0]
    ionic = 1 - math.exp(-((2.04 - 1.31) ** 2) / 4)
    assert found[[0, 1, 6, 7, 8]].tolist() == pytest.approx(
        [2, 5**0.5 / 3, ionic, ionic * 4 / 9, 0]
    )
    atomic_numbers = found[9:141].view(6, 22)[:, 1].tolist()
    assert atomic_numbers == pytest.approx([5, 12, 7, 22 / 3, 28 / 9, 5])

    samples = [Sample(parse(text), 1.0) for text in ("NbTi", "Ti2Nb2", "MgB2", "HeNe")]
    featurizer = Featurizer()
    featurizer.fit(samples)
    numbers = featurizer(samples).numbers
    assert numbers.shape == (4, 146) and numbers.abs().max() < 2
    torch.testing.assert_close(numbers[0], numbers[1])
