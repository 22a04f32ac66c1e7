"""`formula_vae_quick` on the NIMS data: exact match under real decoding, a composition at a time.

The best checkpoint by validation is scored on the test split, and on the training compositions.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

from benchmarks.common import header, lit_optim, row
from benchmarks.formula_vae import NIMS
from lit_optim.models.formula_vae import FormulaData

# A step with REINFORCE costs more, so it gets fewer epochs.
CASES = {
    "ordered": ["--trainer.max_epochs=8"],
    "reinforce": ["--trainer.max_epochs=4", "--model.reinforce_weight=0.001"],
    "unordered": ["--trainer.max_epochs=8", "--model.ordered=false"],
}


def score(checkpoint, *flags):
    output = lit_optim("test", f"--ckpt_path={checkpoint}", *flags)
    return float(re.search(r"test/ar_exact_match\D+([\d.]+)", output)[1])


def measure(name, folder):
    flags = [f"--data.train_path={NIMS}", "--trainer.check_val_every_n_epoch=1", *CASES[name]]
    root = f"--trainer.default_root_dir={folder}"
    start = time.perf_counter()
    lit_optim("fit", "--config=formula_vae_quick", *flags, root)
    seconds = time.perf_counter() - start
    best, seen = (
        Path(folder, "lightning_logs/version_0/checkpoints/best.ckpt"),
        Path(folder, "seen.csv"),
    )
    samples = FormulaData(train_path=str(NIMS)).samples("train")
    seen.write_text("formula,tc\n" + "".join(f"{x.formula},{x.tc}\n" for x in samples))
    training, held_out = score(best, root, f"--data.test_path={seen}"), score(best, root)
    measured = f"{held_out:.1%} held out, {training:.1%} in training, after {seconds:.0f} s"
    row(name, measured, "50% in 1,800 s", held_out >= 0.5 and seconds <= 1800)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    header("Formula VAE, exact match")
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, folder)
