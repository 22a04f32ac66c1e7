"""From one single-thread process to two under DDP, and the memory that sharding saves."""

import argparse
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile

from lightning.pytorch import Callback

from benchmarks.common import header, lit_optim, row, speedup_row, spread
from benchmarks.turns import Turn, take_turns
from lit_optim.cli import main
from lit_optim.hardware import memory

COMMON = ["--trainer.accelerator=cpu", "--trainer.limit_val_batches=0"]
COMMON += ["--trainer.enable_checkpointing=false", "--trainer.enable_progress_bar=false"]
RECIPES = ("peptide_quick", "gpt_quick")


class Samples(Callback):
    def on_train_batch_end(self, trainer, *_):
        if Turn.current:  # the second rank has none, and waits for the first's gradients
            Turn.current(trainer.datamodule.batch_size * trainer.world_size)


def fit(recipe, ranks):
    flags = ["fit", f"--config={recipe}", "--trainer.max_steps=100000", *COMMON]
    flags += ["--trainer.callbacks+=benchmarks.scaling.Samples"]
    if ranks == 2:
        flags += ["--config=multi_gpu", "--trainer.devices=2"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ.update(MASTER_PORT=str(free.getsockname()[1]), LOCAL_RANK="0")
        silent = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        second = os.environ | {"LOCAL_RANK": "1"}
        subprocess.Popen([sys.executable, "-m", "lit_optim", *flags], env=second, **silent)
    main(flags)


def scaling(recipe, rounds):
    loops = {ranks: functools.partial(fit, recipe, ranks) for ranks in (1, 2)}
    _, rates = take_turns(loops, rounds, seconds=2)
    row(f"{recipe}: one process, samples/s", spread(rates[1], 0))
    speedup_row(f"{recipe}: two, times one", rates[2], rates[1], 1.8)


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
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=os.getcwd())  # noqa: PTH109
    header("Several processes")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for recipe in RECIPES:
            scaling(recipe, arguments.rounds)
        sharding("formula_vae_4060")
