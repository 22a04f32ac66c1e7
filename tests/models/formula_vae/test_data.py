import random
from pathlib import Path

import pytest
import torch

from lit_optim.errors import InputError
from lit_optim.models.formula_vae import FormulaData, table
from lit_optim.training.loading import GroupedRows
from tests.helpers import shared_file

ROWS = [(f"La{2 - n / 100:.2f}Sr{n / 100}CuO4", n / 2) for n in range(1, 80)]


def written(text, name="table.csv"):
    Path(name).write_bytes(text.encode())
    return name


def lines(rows):
    return "formula,tc\n" + "".join(f"{formula},{tc}\n" for formula, tc in rows)


@pytest.mark.parametrize(
    "text",
    [
        "formula,tc\nMgB2,39.5\nNb3Sn,18\n",
        'formula, note, tc\nMgB2, "a, b", 39.5\nNb3Sn, , 18\n',
        "Mo,Tc,critical_temp,material\n0,0,39.5,MgB2\n0,0,18,Nb3Sn\n",
        "\ufeffMy samples, 2024;\r\n;\r\nFORMULA;Tc (K)\r\nMgB₂;39,5\r\n;\r\nNb3Sn;18 K\r\n",
        'Tc\tnote\t Chemical Formula \n39.5\t"a\tb"\tMg B2\n\n1.8e1\t\tNb3Sn',
    ],
)
def test_a_table_as_people_save_it(text):
    found = table.read(written(text, "é table.txt"), needs_tc=True)
    assert [(str(x.formula), x.tc) for x in found.samples] == [("Mg1B2", 39.5), ("Nb3Sn1", 18)]
    assert not found.notes


def test_rows_are_counted_and_listed():
    text = "formula,tc\nMgB2\nCuOz,3\nCuO4-y,5\nNb,nan\n=A1,2\nNb,-1\nNb,9\n"
    found = table.read(written(text), needs_tc=True)
    assert [x.line for x in found.samples] == [4, 8]
    assert "3 left out: Tc is not a number" in found.summary()
    assert "line 4: used: the variable offset was left off: 'CuO4-y'\n" in found.listing()
    assert len(found.listing().splitlines()) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("formula,mass\nNb,9\n", "no column named Tc"),
        ("name,tc\nNb,9\n", "no column named formula"),
        ("Nb,9\n", "no header"),
        ("formula,tc\nOz,9\n", "0 usable rows"),
        ("formula,tc\nNb,9,2\n", "table.csv:2: the row has more fields"),
        (lines(ROWS[:1]), "too few compositions"),
    ],
)
def test_a_wrong_file_is_refused(text, message):
    data = FormulaData(train_path=written(text))
    with pytest.raises(InputError, match=message):
        data.samples("train"), data.samples("val")


def test_the_nims_file_as_published():
    found = table.read(shared_file("superconductors/mdr_supercon_primary.tsv"), needs_tc=True)
    left_out = sum(reason.startswith("left out") for *_, reason in found.notes)
    assert len(found.samples) + left_out == 26_321
    assert len(found.samples) > 23_800
    assert (str(found.samples[0].formula), found.samples[0].tc) == ("Ba(1/5)La(9/5)Cu1O4", 29)


def compositions(rows, **paths):
    data = FormulaData(train_path=written(lines(rows)), **paths)
    return [[x.formula.composition() for x in data.samples(s)] for s in ("train", "val", "test")]


def test_the_split_goes_by_composition_alone():
    respelled = [(f"O8({formula.removesuffix('O4')})2", tc) for formula, tc in ROWS]
    train, val, test = compositions(ROWS)
    again = compositions(random.Random(0).sample(ROWS + respelled, 2 * len(ROWS)))
    assert (sorted(again[0]), *again[1:]) == (sorted(2 * train), val, test)
    assert len({*train, *val, *test}) == len(train + val + test) == len(ROWS)


def test_a_validation_file_is_not_trained_on():
    train, val, test = compositions(ROWS, val_path=written(lines(ROWS[:30]), "val.csv"))
    assert len(val) == 30 and not set(val) & {*train, *test}


def test_grouped_batches_cover_the_rows_with_little_padding():
    lengths = torch.randint(4, 60, (1024,))
    batches = torch.stack(list(map(GroupedRows(lengths, 0, 8), range(128))))
    assert batches.flatten().sort().values.tolist() == list(range(1024))
    longest = lengths[batches].amax(1)
    assert 8 * longest.sum() < 1.05 * lengths.sum()
    assert 40 < (longest.diff() > 0).sum() < 88  # in no order
