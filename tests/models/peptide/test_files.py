from pathlib import Path

import pytest

from lit_optim.errors import InputError
from lit_optim.models.peptide import Preprocessing
from lit_optim.models.peptide.residues import STANDARD_RESIDUES, ResidueTable
from lit_optim.models.peptide.spectrum_set import load_file
from tests.helpers import assert_identical, shared_file

TABLE = ResidueTable(STANDARD_RESIDUES)
PEAKS = "".join(f"{100.25 + 60 * n} {n + 1}.5\n" for n in range(8))
ONE = f"BEGIN IONS\nTITLE=a=b\nPEPMASS=462.29\nCHARGE=2+\nSEQ=PEPTIDEK\n{PEAKS}END IONS\n"


def load(text, table=TABLE, encoding="utf-8", **options):
    Path("é x.mgf").write_bytes(text.encode(encoding))
    return load_file("é x.mgf", Preprocessing(), table, **options)


@pytest.mark.parametrize(
    "text",
    [
        ONE.replace("\n", "\r\n") * 2,
        ONE.replace("\n", "\r") * 2,
        ("\ufeff" + ONE) * 2,
        ONE.lower() * 2,
        ONE.replace("\n", " \n\n") * 2,
        ONE.replace("\n", "\n  ") * 2,
        ONE.replace(".25 ", ".25\t") * 2,
        ONE.replace("=", " = ") * 2,
        ONE.replace("TITLE=a=b\n", "") * 2,
        ONE.replace("TITLE=a=b", "SCANS=F1:2478\nRTINSECONDS=\n# a comment") * 2,
        ONE.replace("2+", "2") * 2,
        ONE.replace("462.29\nCHARGE=2+", "462.29 1000.5 2+") * 2,
        ONE.replace(".5\n", ".5 1+\n") * 2,
        "Exported spectra\nCHARGE=2+\n" + ONE.replace("CHARGE=2+\n", "") * 2,
        (ONE * 2).rstrip(),
    ],
)
def test_files_as_people_save_them(text):
    actual, expected = load(text), load(ONE * 2)
    assert_identical(actual.encode(TABLE), expected.encode(TABLE))


def test_a_title_in_another_encoding_does_no_harm():
    assert len(load(ONE.replace("a=b", "café"), encoding="cp1252").positions) == 1


def test_skips_are_counted_and_positions_kept():
    edits = [("2+", ""), ("CHARGE=2+\n", ""), ("PEPMASS=462.29\n", ""), (PEAKS, ""), ("2+", "9+")]
    edits += [("2+", "2+ and 3+"), ("SEQ=PEPTIDEK\n", ""), ("PEPTIDEK", "A" * 30)]
    file = load("".join(ONE.replace(*edit) for edit in edits) + ONE, max_length=23)
    assert file.positions.tolist() == [8]
    assert sorted(file.skipped.values()) == [1, 1, 1, 1, 1, 1, 2]
    assert "2 without a charge" in file.summary()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE + ONE.replace("160.25", "160,25"), r"spectrum 1.*160,25.*point"),
        (ONE.replace("462.29", "462,29"), r"spectrum 0.*462,29"),
        (ONE.replace("160.25 2.5", "160.25"), "160.25 needs an intensity"),
        (ONE.replace("2+", "two"), "two"),
        (ONE + ONE[:70], "spectrum 1.*(truncated|intensity)"),
        (ONE + ONE[:8], "truncated"),
        (ONE + ONE.replace("BEGIN IONS", ""), "no BEGIN IONS"),
        (ONE.replace("END IONS", "") + ONE, "no END IONS"),
        (ONE.replace("PEPTIDEK", "PEPS[Phospho]K"), r"SEQ=PEPS\[Phospho\]K.*residues"),
        (ONE.replace("SEQ=PEPTIDEK\n", ""), r"1 without a label \(SEQ=\)"),
        ("", "no BEGIN IONS"),
    ],
)
def test_bad_files_are_refused_by_name(text, message):
    with pytest.raises(InputError, match=f"é x.mgf.*{message}"):
        load(text)


def test_both_spellings_of_the_real_sample_agree():
    proforma, massive = (
        load_file(shared_file(f"spectra/casanovo_sample_{name}.mgf"), Preprocessing(), TABLE)
        for name in ("proforma", "massivekb")
    )
    assert len(proforma.peptides) == 128
    assert proforma.peptides == massive.peptides
    assert_identical(proforma.spectra, massive.spectra)


def test_raw_instrument_output():
    file = load_file(shared_file("spectra/hct116_1_unannotated.mgf"), Preprocessing())
    assert file.skipped["without a precursor m/z (PEPMASS=)"] == 3
    assert len(file.positions) + file.skipped.total() == 100
