import csv
import signal
import socket
from pathlib import Path

import pytest
import torch
from pyteomics import mgf, mztab

from lit_optim.cli import main
from lit_optim.errors import InputError
from lit_optim.models.peptide import LadderSequencer, PeptideData, reports, spectrum_set
from lit_optim.models.peptide.mzml import read_mzml
from lit_optim.models.peptide.spectra import Preprocessing, Source
from tests.helpers import assert_identical, make_trainer, on_two_ranks, shared_file

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"


def table_of(path):
    with Path(path).open(encoding="utf-8") as file:
        return mztab.MzTab(file, table_format="dict")


def test_from_simulation_through_fine_tuning_to_mztab():
    small = ["--config=peptide_real", "--model.width=8", "--model.beams=4", "--data.batch_size=8"]
    small += ["--trainer.max_steps=1"]
    main(
        [
            "fit",
            *small,
            "--data.eval_size=4",
            "--trainer.val_check_interval=1",
            "--trainer.default_root_dir=first",
        ]
    )
    labelled = shared_file("spectra/casanovo_sample_massivekb.mgf")
    main(["fit", *small, f"--model.pretrained=first/{LAST}", f"--data.train_path={labelled}"])

    source = shared_file("spectra/hct116_1_unannotated.mgf")
    for output in ("out.tsv", "out.mzTab"):
        main(["predict", "--ckpt_path", LAST, f"--data.predict_path={source}", "--output", output])
    rows = csv.DictReader(Path("out.tsv").read_text().splitlines(), delimiter="\t")
    rows, report = [row for row in rows if row["peptide"]], table_of("out.mzTab")
    with mgf.MGF(source) as reader:
        spectra = [spectrum["params"] for spectrum in reader]
    assert len(rows) > 50
    assert report.version == "1.0.0"
    for row, psm in zip(rows, report.spectrum_match_table["rows"], strict=True):
        facts = spectra[int(row["index"])]
        assert psm["spectra_ref"] == f"ms_run[1]:index={row['index']}"
        assert psm[reports.PSM_COLUMNS[-1]] == row["peptide"]
        assert (psm["exp_mass_to_charge"], psm["charge"]) == (
            facts["pepmass"][0],
            facts["charge"][0],
        )
        assert psm["retention_time"] == facts["rtinseconds"]
        excess = (psm["exp_mass_to_charge"] - psm["calc_mass_to_charge"]) * psm["charge"]
        assert min(abs(excess), abs(excess - 1.00335)) < 51e-6 * facts["pepmass"][0] * psm["charge"]
        assert len(psm["opt_global_aa_scores"].split(",")) == len(psm["sequence"])


def test_sigterm_stops_predict_and_leaves_no_output(monkeypatch):
    main(["fit", "--config=peptide_noisy", "--model.width=8", "--trainer.max_steps=1"])
    monkeypatch.setattr(
        LadderSequencer, "predict_step", lambda *_: signal.raise_signal(signal.SIGTERM) or []
    )
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["predict", "--ckpt_path", LAST, "--output=out.tsv"])
    signal.signal(signal.SIGTERM, before)
    assert not Path("out.tsv").exists()


def test_modifications_in_mztab():
    table = LadderSequencer(width=8, residues={"S[Phospho]": 166.998359}).table
    names = table.parse("[Acetyl]-AM[Oxidation]S[Phospho]C")
    row = reports.Prediction(
        0, "".join(names), 0.5, 0, names, [1] * 5, 2, Source("scan=7", 1, None)
    )
    Path("a.mztab").write_text(reports._mztab_header(None, table) + reports._psm(row, 1, table))
    (psm,) = table_of("a.mztab").spectrum_match_table["rows"]
    assert (psm["sequence"], psm["retention_time"]) == ("AMSC", None)
    assert psm["modifications"] == "0-UNIMOD:1,2-UNIMOD:35,3-CHEMMOD:+79.966331,4-UNIMOD:4"


def test_mzml_is_read_without_the_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    path = shared_file("spectra/TMT10-Trial-8.mzML")
    scans = list(read_mzml(path))
    first = next(scan for scan in scans if not scan.unusable)
    assert (len(scans), sum(not scan.unusable for scan in scans)) == (11, 4)
    assert (first.reference, first.charges) == ("scan=501", [3])
    assert (first.precursor_mz, first.retention_sec) == pytest.approx((804.774963, 64.194897))
    assert len(first.mz) == len(first.intensity) > 10

    Path("cut.mzML").write_bytes(Path(path).read_bytes()[:200_000])
    with pytest.raises(InputError, match=r"cut.mzML, spectrum \d+: cannot read it as mzML"):
        list(read_mzml("cut.mzML"))


def streamed(path):
    model = LadderSequencer(width=8)
    model.predict_step = lambda batch: (batch.position, batch.spectra.intensity.sum(1))
    return make_trainer().predict(model, PeptideData(7, predict_path=path))


def assert_is_the_whole_file(batches, path):
    positions, sums = map(torch.cat, zip(*batches, strict=True))
    whole = spectrum_set.load_file(path, Preprocessing())
    assert_identical(positions[positions >= 0], whole.positions)
    torch.testing.assert_close(sums[positions >= 0], whole.spectra.intensity.sum(1))


def test_a_stream_holds_what_the_whole_file_does(monkeypatch):
    monkeypatch.setattr(spectrum_set, "CHUNK_PEAKS", 5000)
    path = shared_file("spectra/hct116_1_unannotated.mgf")
    assert_is_the_whole_file(streamed(path), path)


@pytest.mark.slow
def test_ranks_share_a_stream():
    path = shared_file("spectra/hct116_1_unannotated.mgf")
    turns = zip(*on_two_ranks(streamed, path), strict=True)
    assert_is_the_whole_file([batch for turn in turns for batch in turn], path)
