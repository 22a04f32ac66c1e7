"""Wall time of each command as a user meets it, on a small input and on a larger one."""

import argparse
import itertools
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks.common import DATA, header, lit_optim, row

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
ONE_STEP = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0"]


def seconds(*args):
    start = time.perf_counter()
    lit_optim(*args)
    return f"{time.perf_counter() - start:.1f}"


def write_inputs(scale):
    """At scale 10: 12,800 spectra, 11 MB of text and 100,000 formulas."""
    spectra = (DATA / "spectra" / "casanovo_sample_massivekb.mgf").read_text()
    Path(f"{scale}.mgf").write_text(spectra * 10 * scale)
    words, dice = (DATA / "text" / "gsm8k-train.jsonl").read_text().split(), random.Random(0)
    Path(f"{scale}.txt").write_text(" ".join(dice.choices(words, k=200_000 * scale)))
    metals = ["Nb", "V", "Ta", "Mo", "W", "Zr", "Ti", "Hf", "Re", "Ru", "Rh", "Pd"]
    rows = (
        "".join(f"{x}{dice.randint(1, 999) / 100}" for x in dice.sample(metals, 3)) + f",{n % 30}\n"
        for n in range(10_000 * scale)
    )
    Path(f"{scale}.csv").write_text("".join(["formula,Tc\n", *rows]))


def commands(scale):
    def fit(recipe, suffix):
        folder = f"--trainer.default_root_dir={suffix}{scale}"
        return "fit", f"--config={recipe}", f"--data.train_path={scale}.{suffix}", folder, *ONE_STEP

    mgf, txt, csv = (f"--ckpt_path={kind}{scale}/{LAST}" for kind in ("mgf", "txt", "csv"))
    return {
        "fit to the first checkpoint: spectra": fit("peptide_quick", "mgf"),
        "fit to the first checkpoint: text": fit("gpt_quick", "txt"),
        "fit to the first checkpoint: formulas": fit("formula_vae_quick", "csv"),
        "validate: text": ("validate", txt),
        "validate: formulas": ("validate", csv),
        "test: spectra": ("test", mgf, f"--data.test_path={scale}.mgf"),
        "predict: spectra": ("predict", mgf, f"--data.predict_path={scale}.mgf"),
        "generate: 2 or 20 texts": ("generate", txt, f"--num_samples={2 * scale}"),
        "generate: 10 or 100 formulas": (
            "generate",
            csv,
            "--prompt=Nb3V",
            f"--num_samples={10 * scale}",
        ),
        "compare: 2 or 20 runs": ("compare", *itertools.repeat(f"csv{scale}", 2 * scale)),
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    header("Commands, in seconds")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        for words in (["--help"], ["fit", "--help"], ["export", "--help"]):
            row(" ".join(words), seconds(*words))
        write_inputs(1), write_inputs(10)
        for (name, small), large in zip(commands(1).items(), commands(10).values(), strict=True):
            row(name, f"{seconds(*small)}, and {seconds(*large)} at ten times the size")
        for kind in ("mgf", "txt", "csv"):
            row(
                f"export: the model of the {kind} file",
                seconds("export", f"--ckpt_path={kind}1/{LAST}"),
            )
