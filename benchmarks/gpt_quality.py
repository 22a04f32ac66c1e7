"""Time to a plain GPT's best bits per byte on Shakespeare, with the last tenth held out.

Both have depth 4, width 256 and one tokenizer. Evaluation is off the clock; compilation is on it.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F

from benchmarks.common import BARE, DATA, DEVICE, header, quiet, row
from benchmarks.reference.gpt import PlainGPT, train
from lit_optim.hardware.device import clock
from lit_optim.models.gpt import GPT, TextData

VOCABULARY, LENGTH, ROWS = 2048, 256, 8


def bits_per_byte(model, held_out, token_bytes):
    nats = size = 0
    for rows in torch.arange(len(held_out)).split(16):
        inputs, targets = (x.to(DEVICE) for x in held_out.in_order(rows)[:2])
        with torch.no_grad():
            nats += F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        size += token_bytes[targets[targets >= 0].cpu()].sum()
    return float(nats / (math.log(2) * size))


def plain_run(data, token_bytes, steps, rate):
    """The best score, and the seconds that it took."""

    def batches(step):
        return [x.to(DEVICE) for x in data._rows("train").shuffled(0, step * ROWS, ROWS)[:2]]

    torch.manual_seed(0)
    model, seconds, scores = PlainGPT(VOCABULARY, LENGTH, 4, 256, 2).to(DEVICE), 0, []
    progress = train(model, batches, steps, rate)
    for _ in range(steps // 100):
        start = clock(DEVICE)
        list(itertools.islice(progress, 100))
        seconds += clock(DEVICE) - start
        scores.append((bits_per_byte(model, data._rows("val"), token_bytes), seconds))
    return min(scores)


def our_run(data, steps):
    torch.manual_seed(0)
    model = GPT(4, vocab_size=VOCABULARY, context=LENGTH, decay_share=0.6)
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "limit_val_batches": 0}
    start = clock(DEVICE)
    pl.Trainer(**BARE, **options, devices=1, max_steps=steps).fit(model, data)
    seconds = clock(DEVICE) - start
    return bits_per_byte(model.to(DEVICE), data._rows("val"), model.tokenizer.token_bytes), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    parser.add_argument("--plain-steps", type=int, nargs="+", default=[1500])
    parser.add_argument("--steps", type=int, nargs="+", default=[500])
    arguments = parser.parse_args()
    quiet()
    text = (DATA / "text" / "tinyshakespeare.txt").read_text()
    with tempfile.TemporaryDirectory() as folder:
        paths, cut = [Path(folder, name) for name in ("train.txt", "val.txt")], len(text) * 9 // 10
        for path, part in zip(paths, (text[:cut], text[cut:]), strict=True):
            path.write_text(part)
        data = TextData(*paths, batch_size=ROWS)
        header("GPT time to quality")
        ours, plain = [], []
        for steps in arguments.steps:
            ours.append(our_run(data, steps))
            row(f"ours, {steps} steps", "{:.4f} bits per byte in {:.0f} s".format(*ours[-1]))
        token_bytes = data.trainer.lightning_module.tokenizer.token_bytes
        for steps, rate in itertools.product(arguments.plain_steps, arguments.rates):
            plain.append(plain_run(data, token_bytes, steps, rate))
            row(f"plain, {steps} steps at {rate}", "{:.4f} in {:.0f} s".format(*plain[-1]))
    best, seconds = min(plain)
    share = min((taken for score, taken in ours if score <= best), default=math.inf) / seconds
    row("our share of the time", f"{share:.2f}", 0.33, share <= 1 / 3)
