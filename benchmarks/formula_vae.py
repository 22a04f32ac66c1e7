"""The full formula VAE on the NIMS data, against the plain reference: training, evaluation, memory.

All sides start from the same briefly trained weights, so that samples end much as formulas do.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Callback

from benchmarks.common import (
    DATA,
    DEVICE,
    header,
    lit_optim,
    peak_memory_gib,
    quiet,
    race,
    row,
    speedup_row,
    spread,
)
from benchmarks.reference.formula_vae import PlainVAE
from benchmarks.turns import Turn, take_turns
from lit_optim.cli import main
from lit_optim.generation.api import driver_for, prepare, ready_to_decode
from lit_optim.generation.loop import decode
from lit_optim.hardware.memory import keep_freed_memory
from lit_optim.models.formula_vae import FormulaData, FormulaVAE, decoding_task
from lit_optim.models.formula_vae.batches import select
from lit_optim.training.batches import copied

NIMS = (DATA / "superconductors" / "mdr_supercon_primary.tsv").resolve()
FIT = ["fit", "--config=formula_vae_4060", f"--data.train_path={NIMS}", "--trainer.devices=1"]
FIT += ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
BATCH, RATIO, WEIGHT, FORMULAS = 16, 0.2, 0.001, 2000


class Midway(Callback):
    """Puts a run where it would be later on, with scheduled sampling at work."""

    def __init__(self, path: str, timed: bool = True):
        self.path, self.timed = path, timed

    def on_train_start(self, trainer, module):
        module.load_state_dict(torch.load(self.path, mmap=True)["state_dict"])
        module.teacher_forcing, module.best_exact_match = RATIO, 1.0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if self.timed:
            Turn.current(len(batch.labels))


def flags(path, weight, timed=True):
    midway = {
        "class_path": "benchmarks.formula_vae.Midway",
        "init_args": {"path": str(path), "timed": timed},
    }
    return [
        *FIT,
        f"--model.reinforce_weight={weight}",
        f"--trainer.callbacks+={json.dumps(midway)}",
    ]


def restored(path):
    model = FormulaVAE.restored(torch.load(path, mmap=True)).to(DEVICE).eval()
    return model, model.featurizer(FormulaData(train_path=str(NIMS)).samples("train"))


def plain_training(path, weight, bfloat16):
    model, whole = restored(path)
    plain = PlainVAE(model).train()
    del model
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-4)
    for rows in itertools.cycle(torch.randperm(len(whole.line)).split(BATCH)):
        batch = copied(select(whole, rows), DEVICE)
        plain.step(optimizer, batch, bfloat16, ratio=RATIO, reinforce_weight=weight)
        Turn.current(len(rows))


def training(path, weight, rounds):
    loops = {
        "ours": functools.partial(main, flags(path, weight)),
        "float32": functools.partial(plain_training, path, weight, False),
        "bfloat16": functools.partial(plain_training, path, weight, True),
    }
    _, rates = take_turns(loops, rounds, seconds=6 if DEVICE.type == "cpu" else 1)
    what = f"REINFORCE {'on' if weight else 'off'}"
    for name in loops:
        row(f"{what}: {name}, samples/s", spread(rates[name]))
    best = max(rates["float32"], rates["bfloat16"], key=statistics.median)
    target = (4 if DEVICE.type == "cpu" else 10) if weight else None
    speedup_row(f"{what}: times the faster reference", rates["ours"], best, target)


def evaluation(path, rounds):
    """Each row ends at its true length, as with an accurate model, which is the most work.

    The reference's rate is steady, so it gets only a sample of the formulas.
    """
    model, whole = restored(path)
    plain, rows = PlainVAE(model).eval(), torch.randperm(len(whole.line))[:FORMULAS]

    grouped = rows[(whole.labels[rows] >= 0).sum(1).argsort()]  # as the callback and `test` do
    keep_freed_memory()

    def run(evaluate, rows, size, bfloat16):
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=bfloat16):
            for part in rows.split(size):
                evaluate(copied(select(whole, part), DEVICE))

    def decoded(batch):
        task, lengths = decoding_task(model, batch), (batch.labels >= 0).sum(1)
        driver = driver_for(task.model)
        with ready_to_decode(task.model):
            prompts = prepare(driver, task.prompts, None, task.context)
            decode(driver, prompts, int(lengths.max()), goes_on=lambda r, n, _: lengths[r] > n + 1)

    def reference(batch):
        plain.reconstruct(batch, steps=batch.labels.shape[1])

    size = FormulaData().hparams.eval_batch_size
    sides = {
        "decoding": functools.partial(run, decoded, grouped, size, True),
        "one parallel pass": functools.partial(run, model.passes, rows, size, True),
        f"float32, batch {BATCH}": functools.partial(
            run, reference, rows[: 2 * BATCH], BATCH, False
        ),
        f"bfloat16, batch {size}": functools.partial(run, reference, rows[:size], size, True),
    }
    rates = {
        name: [len(sides[name].args[1]) / each for each in seconds]
        for name, seconds in race(sides, rounds)[0].items()
    }
    for name in sides:
        row(f"evaluation: {name}, formulas/s", spread(rates[name]))
    decoding, parallel, *references = rates.values()
    both = [1 / (1 / a + 1 / b) for a, b in zip(decoding, parallel, strict=True)]
    best = max(references, key=statistics.median)
    for name, ours in {"decoding": decoding, "one pass": parallel, "both": both}.items():
        speedup_row(f"evaluation: {name}, times the faster reference", ours, best, 15)


def peak_memory(path, folder):
    """The process's peak over 30 steps, a validation and the checkpoints."""
    short = ["--trainer.limit_train_batches=30", "--trainer.max_epochs=1"]
    peak = peak_memory_gib(
        *flags(path, WEIGHT, False), *short, f"--trainer.default_root_dir={folder}"
    )
    row("peak memory of the process, GiB", f"{peak:.2f}", 4, peak < 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["memory", "on", "off", "evaluation"])
    parser.add_argument("--checkpoint", help="by default, that of 200 steps of training")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.checkpoint or Path(
            folder, "lightning_logs/version_0/checkpoints/last.ckpt"
        )
        if not arguments.checkpoint:
            lit_optim(*FIT, "--trainer.max_steps=200", f"--trainer.default_root_dir={folder}")
        header("Formula VAE")
        for case in arguments.cases:
            if case == "memory":
                peak_memory(path, folder)
            elif case == "evaluation":
                evaluation(path, arguments.rounds)
            else:
                training(path, WEIGHT * (case == "on"), arguments.rounds)
