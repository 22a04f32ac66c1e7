"""The 4090 recipe through the real command line, against the plain reference.

The recipe's `fit` stops between steps while the references take theirs, so that all sides meet
the same machine. The references run in another process, with the default memory allocator.
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from lightning.pytorch import Callback

from benchmarks.common import DEVICE, header, quiet, row, spread
from benchmarks.reference.peptide import PlainTraining
from lit_optim.cli import main as lit_optim
from lit_optim.hardware.device import clock, peak_flops
from lit_optim.hardware.flops import FlopCounter
from lit_optim.models.peptide import PeptideSequencer
from lit_optim.models.peptide.simulator import CURRICULUM, Simulator

ON_GPU = DEVICE.type == "cuda"
WARM_STEPS = 10 if ON_GPU else 5
STEPS, PLAIN_STEPS = (50, 5) if ON_GPU else (3, 1)
RECIPE_BATCH, PLAIN_BATCH = 192, 64
_plain = {}
results = {}


def plain_rate(stage, options):
    key = json.dumps(options)
    if key not in _plain:
        _plain[key] = PlainTraining(stage, DEVICE, **options)
        _plain[key].step()
    start = clock(DEVICE)
    for _ in range(PLAIN_STEPS):
        _plain[key].step()
    return PLAIN_STEPS * PLAIN_BATCH / (clock(DEVICE) - start)


class TakeTurns(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        timed = trainer.global_step - WARM_STEPS
        if timed < 0 or timed % STEPS:
            return
        if timed:
            rate = STEPS * len(batch.targets) / (clock(DEVICE) - self.start)
            results["rates"]["recipe"].append(rate)
            results["utilization"].append(torch.cuda.utilization() if ON_GPU else None)
            for name, options in results["references"].items():
                job = results["pool"].submit(plain_rate, results["stage"], options)
                results["rates"][name].append(job.result())
        results["compile"] = float(trainer.callback_metrics.get("compile/seconds", 0))
        self.start = clock(DEVICE)


def flops_per_sample(stage):
    model = PeptideSequencer()
    batch = Simulator(model.table, model.preprocessing)(stage, 1, torch.Generator())
    with FlopCounter() as counter:
        model.losses(batch)["loss"].backward()
    return counter.flops


def measure(stage_name, same_computation, repeats):
    stage = CURRICULUM[0 if stage_name == "first" else -1]
    same = (
        {"slots": stage.max_length + 2, "residual_dropout_only": True} if same_computation else {}
    )
    references = {"float32": {"bfloat16": False, **same}, "bfloat16": {"bfloat16": True, **same}}
    rates = {name: [] for name in ("recipe", *references)}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool, tempfile.TemporaryDirectory() as folder:
        results.update(stage=stage, references=references, rates=rates, pool=pool, utilization=[])
        lit_optim(
            [
                "fit",
                "--config=peptide_4090",
                f"--data.batch_size={PLAIN_BATCH if same_computation else RECIPE_BATCH}",
                f"--data.curriculum={json.dumps([dataclasses.asdict(stage)])}",
                f"--trainer.max_steps={WARM_STEPS + repeats * STEPS}",
                f"--trainer.default_root_dir={folder}",
                f"--trainer.callbacks+={TakeTurns.__module__}.TakeTurns",
                "--trainer.devices=1",
                "--trainer.enable_progress_bar=false",
                "--trainer.enable_model_summary=false",
                "--trainer.enable_checkpointing=false",
            ]
        )

    header(f"{stage_name} stage, {'same computation' if same_computation else 'recipe to recipe'}")
    targeted = stage_name == "first" and not same_computation
    targets = {"float32": 18} if ON_GPU else {"float32": 10, "bfloat16": 5}
    for name, values in rates.items():
        row(f"{name}, samples/s", spread(values))
    for name in references:
        ratios = [ours / plain for ours, plain in zip(rates["recipe"], rates[name], strict=True)]
        target = targets.get(name) if targeted else None
        met = statistics.median(ratios) >= target if target else None
        row(f"times the {name} reference", spread(ratios), target or "", met)
    flops = statistics.median(rates["recipe"]) * flops_per_sample(stage)
    peak = peak_flops(DEVICE, torch.bfloat16, seconds=2)
    row("share of the bfloat16 matmul peak", f"{flops / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s")
    row("compilation, s", f"{results['compile']:.0f}")
    if ON_GPU:
        busy = results["utilization"]
        row("GPU utilisation, %", spread(busy), 85, statistics.median(busy) >= 85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=["first", "last"], default="first")
    parser.add_argument("--same-computation", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    quiet()
    measure(arguments.stage, arguments.same_computation, arguments.repeats)
