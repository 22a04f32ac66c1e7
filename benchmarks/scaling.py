"""From one single-thread process to two under DDP, and the memory that sharding saves."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile

from lightning.pytorch import Callback

from benchmarks.common import header, lit_optim, row, speedup_row, spread
from lit_optim.hardware import memory

COMMON = ["--trainer.accelerator=cpu", "--trainer.limit_val_batches=0"]
COMMON += ["--trainer.enable_checkpointing=false", "--trainer.enable_progress_bar=false"]
STEPS = {"peptide_quick": 150, "gpt_quick": 50}


def rate(output):
    return float(re.search(r"throughput +([\d,.]+)", output)[1].replace(",", ""))


def scaling(recipe, rounds):
    """Two unconnected runs side by side show what the machine itself allows."""
    flags = ["fit", f"--config={recipe}", f"--trainer.max_steps={STEPS[recipe]}", *COMMON]
    one, two, apart = [], [], []
    for _ in range(rounds):
        one.append(rate(lit_optim(*flags)))
        two.append(rate(lit_optim(*flags, "--config=multi_gpu", "--trainer.devices=2")))
        command = [sys.executable, "-m", "lit_optim", *flags]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        runs = [
            subprocess.Popen([*command, f"--trainer.default_root_dir={n}"], **options) for n in "ab"
        ]
        apart.append(sum(rate(run.communicate()[0]) for run in runs))
    row(f"{recipe}: one process, samples/s", spread(one, 0))
    speedup_row(f"{recipe}: two, times one", two, one, 1.8)
    speedup_row(f"{recipe}: two unconnected runs, times one", apart, one)


class Footprint(Callback):
    def on_train_end(self, trainer, module):
        state = trainer.optimizers[0].state.values()
        held = sum(value.nbytes for each in state for value in each.values())
        print(
            "footprint", json.dumps([held / 2**30, memory.used(module.device) / 2**30]), flush=True
        )


def sharding(recipe):
    flags = ["fit", f"--config={recipe}", "--trainer.max_steps=2", *COMMON, "--data.batch_size=2"]
    for overlay in ("multi_gpu", "sharded"):
        more = ["--trainer.devices=2", "--trainer.callbacks=[benchmarks.scaling.Footprint]"]
        output = lit_optim(*flags, f"--config={overlay}", *more)
        state, process = map(
            max, zip(*map(json.loads, re.findall(r"footprint (\[.*?\])", output)), strict=True)
        )
        row(
            f"{recipe}, {overlay}: GiB on the larger rank",
            f"optimizer {state:.2f}, process {process:.2f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=os.getcwd())  # noqa: PTH109
    header("Several processes")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for recipe in STEPS:
            scaling(recipe, arguments.rounds)
        sharding("formula_vae_4060")
