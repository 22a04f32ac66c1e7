"""Latent prompts on SQuAD against the plain ten-pass reference: samples/s and peak memory.

Both sides have the full byte encoder and the default pair of models.
"""

import argparse
import functools
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.common import BARE, DATA, DEVICE, header, quiet, row, speedup_row, spread
from benchmarks.reference.latent_prompt import PlainLatentPrompt
from benchmarks.turns import Turn, take_turns
from lit_optim.hardware.device import clock
from lit_optim.hardware.memory import keep_freed_memory
from lit_optim.models.latent_prompt import LatentPrompt, QuestionData, examples

SQUAD = DATA / "text" / "dev-v1.1.json"
ON_CPU = DEVICE.type == "cpu"
BATCH = 16 if ON_CPU else 64


class Samples(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if Turn.current:
            Turn.current(len(batch.rows))


class TimedData(QuestionData):
    def train_dataloader(self):
        start = clock(DEVICE)
        loader = super().train_dataloader()
        self.seconds = (clock(DEVICE) - start) / len(self.split("train").examples)
        return loader


def ours(path, max_bytes, batch=BATCH, precision="bf16-mixed", steps=10**6):
    """Returns the seconds that preparing an example took."""
    keep_freed_memory()
    data = TimedData(
        batch, path, f"{path}.held.jsonl", f"{path}.held.jsonl", max_tokens=2048 * batch
    )
    options = {"precision": precision, "max_steps": steps, "gradient_clip_val": 1.0, "devices": 1}
    trainer = Trainer(callbacks=[Samples()], limit_val_batches=0, **options, **BARE)
    trainer.fit(LatentPrompt(max_bytes=max_bytes), data)
    return data.seconds


def plain(path, max_bytes, batch, dtype, autocast=False, steps=10**6):
    model, found = LatentPrompt(max_bytes=max_bytes).to(DEVICE), examples.read(path)
    model.load_frozen(DEVICE, dtype)
    reference = PlainLatentPrompt(model, found)
    optimizer, shuffler = torch.optim.AdamW(reference.parameters(), 1e-4), random.Random(0)
    for _ in range(steps):
        reference.step(optimizer, shuffler.sample(found, batch), autocast)
        if Turn.current:
            Turn.current(batch)


def _measured(function):
    quiet()
    result = function()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result, (host if ON_CPU else torch.accelerator.max_memory_allocated()) / 2**30


def alone(function, *args, **options):
    """In a process of its own: the result, and the peak memory in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, functools.partial(function, *args, **options)).result()


def write_sample(folder, count):
    """Whole paragraphs from all articles, as a file that is quick to cache."""
    found = sorted(examples.read(SQUAD), key=lambda x: examples._digest(x.context))
    lines = [json.dumps(x._asdict()) + "\n" for x in found]
    path = Path(folder, "sample.jsonl")
    path.write_text("".join(lines[:count]))
    Path(f"{path}.held.jsonl").write_text(lines[-1])
    return str(path)


def speed(path, max_bytes, preparing, rounds):
    half, limit = torch.bfloat16, f"{max_bytes:,} bytes"
    loops = {
        "ours": functools.partial(ours, path, max_bytes),
        "reference, batch 1, float32": functools.partial(plain, path, max_bytes, 1, torch.float32),
        "reference, batch 1, bfloat16 models": functools.partial(plain, path, max_bytes, 1, half),
        "reference, equal batch and precision": functools.partial(
            plain, path, max_bytes, BATCH, half, True
        ),
    }
    _, rates = take_turns(loops, rounds, seconds=6 if ON_CPU else 2)
    for name in loops:
        row(f"{limit}: {name}, samples/s", spread(rates[name], 2))
    cached, *baselines, equal = rates.values()
    first = [1 / (1 / rate + preparing) for rate in cached]
    best = max(baselines, key=statistics.median)
    for what, rate, target in (("cached", cached, 12), ("first epoch", first, 4)):
        speedup_row(f"{limit}: {what}, times the faster at batch 1", rate, best, target)
        speedup_row(f"{limit}: {what}, at equal batch and precision", rate, equal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-bytes", type=int, nargs="+", default=[2048, 512])
    parser.add_argument("--examples", type=int, default=160 if ON_CPU else 4096)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = folder
        path, longest = write_sample(folder, arguments.examples), max(arguments.max_bytes)
        header("Latent prompts")
        preparing, peak = alone(ours, path, longest, steps=4)
        row("tokenizing and caching, samples/s", f"{1 / preparing:.1f}")
        _, theirs = alone(plain, path, longest, BATCH, torch.bfloat16, True, steps=4)
        what = f"peak memory at batch {BATCH}, ours and the reference's, GiB"
        row(what, f"{peak:.2f} and {theirs:.2f}", "half", peak <= theirs / 2)
        for max_bytes in arguments.max_bytes:
            speed(path, max_bytes, preparing, arguments.rounds)
