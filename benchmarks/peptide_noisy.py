"""The ladder sequencer as a user runs it: accuracy on noisy and on real spectra, and `predict`."""

import argparse
import re
import tempfile
import time
from pathlib import Path

from benchmarks.common import DATA, header, lit_optim, peak_memory_gib, row

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
LABELLED, RAW = (
    DATA / "spectra" / f"{x}.mgf" for x in ("casanovo_sample_proforma", "hct116_1_unannotated")
)


def train(recipe, folder, limit):
    start = time.perf_counter()
    lit_optim("fit", f"--config={recipe}", f"--trainer.default_root_dir={folder}")
    minutes = (time.perf_counter() - start) / 60
    row(f"{recipe}: minutes of training", f"{minutes:.1f}", limit, minutes <= limit)
    return Path(folder, LAST)


def report(what, checkpoint, folder, targets, *flags):
    output = lit_optim(
        "test", f"--ckpt_path={checkpoint}", f"--trainer.default_root_dir={folder}", *flags
    )
    for name, value in re.findall(r"test/(\w+)\W+(\d[\d.]*)", output):
        target = targets.get(name)
        row(
            f"{what}: {name}",
            f"{float(value):.3f}",
            target or "",
            target and float(value) >= target,
        )


def predict(checkpoint, folder, count, beams):
    """The file is the 100 raw spectra, over and over."""
    path = Path(folder, "many.mgf")
    with path.open("w") as file:
        file.writelines([RAW.read_text()] * (count // 100))
    flags = [f"--ckpt_path={checkpoint}", f"--data.predict_path={path}", f"--output={path}.mztab"]
    flags += [f"--trainer.default_root_dir={folder}", f"--model.beams={beams}"]
    start = time.perf_counter()
    peak = peak_memory_gib("predict", *flags)
    measured = f"{time.perf_counter() - start:.0f} s, peak {1024 * peak:.0f} MiB"
    row(f"predict, {count:,} spectra, {beams} beams", measured)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["noisy", "real", "streaming", "rate"])
    parser.add_argument("--checkpoint", help="of peptide_real; by default, one is trained")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    header("Noisy and real spectra")
    with tempfile.TemporaryDirectory() as folder:
        if "noisy" in arguments.cases:
            noisy = train("peptide_noisy", f"{folder}/noisy", 15)
            report("last stage", noisy, folder, {"seq_acc": 0.75})
        if arguments.cases != ["noisy"]:
            real = arguments.checkpoint or train("peptide_real", f"{folder}/real", 60)
        if "real" in arguments.cases:
            targets = {"peptide_recall": 0.3}
            report("128 real spectra", real, folder, targets, f"--data.test_path={LABELLED}")
        if "streaming" in arguments.cases:
            for count in arguments.counts:
                predict(real, folder, count, beams=1)
        if "rate" in arguments.cases:
            predict(real, folder, 5000, beams=32)
