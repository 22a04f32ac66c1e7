"""The quick peptide recipe with every lever on, against plain float32, judged by `compare`."""

import re
import statistics
import tempfile
from pathlib import Path

import yaml

from benchmarks.common import header, lit_optim, row, spread
from lit_optim.tuning.project import callback_specs

# All that apply to this model. It has no convolution, no dropout and a fused optimizer already.
EVERY_LEVER = {
    "batch_size": 32,
    "effective_batch_size": 64,
    "compile": {"modules": ["network.core"], "dynamic": False},
    "checkpointing": ["network.encoder"],
    "num_workers": 1,
    "attention": "math",
    "tf32": True,
}


def accuracies(seed, folder):
    common = ["fit", "--config=peptide_quick", f"--seed_everything={seed}"]
    sides = {"plain": "--trainer.precision=32-true", "tuned": f"--config={folder}/levers.yaml"}
    for name, flag in sides.items():
        lit_optim(*common, flag, f"--trainer.default_root_dir={folder}/{name}{seed}")
    table = lit_optim("compare", *(f"{folder}/{name}{seed}" for name in sides))
    return map(float, re.search(r"val/seq_acc, final +(\S+) +(\S+)", table).groups())


if __name__ == "__main__":
    callbacks = [
        {"class_path": f"lit_optim.callbacks.{kind.__name__}", "init_args": arguments}
        for kind, arguments in callback_specs(EVERY_LEVER, ranks=1)
    ]
    overlay = {"trainer": {"precision": "bf16-mixed", "callbacks+": callbacks}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "levers.yaml").write_text(yaml.safe_dump(overlay))
        plain, tuned = zip(*(accuracies(seed, folder) for seed in range(3)), strict=True)
    header("peptide_quick with every lever on, 3 seeds")
    row("val/seq_acc in plain float32", spread(plain, 4))
    row("val/seq_acc with every lever", spread(tuned, 4))
    points = 100 * (statistics.fmean(tuned) - statistics.fmean(plain))
    row("difference of the means, points", f"{points:+.2f}", "within 0.5", abs(points) <= 0.5)
