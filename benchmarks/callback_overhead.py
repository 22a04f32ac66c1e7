"""What the callbacks add to a step, beside Lightning's own, and how true their rate is."""

import contextlib
import io
import statistics
import tempfile

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.common import BARE, DEVICE, header, quiet, row, spread
from lit_optim.callbacks import Doctor, GPUMonitor, NaNGuard, OOMGuard, ThroughputLogger
from lit_optim.hardware.device import clock

BATCH, LENGTH, WARM_STEPS = 8, 16, 150
DOCTOR_LIMIT_US = 200  # 1% of a 20 ms step


class Tiny(LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.embed = torch.nn.Embedding(2, width)
        self.layer = torch.nn.Linear(width, width)
        self.flops_per_batch = 6 * BATCH * LENGTH * width**2

    def training_step(self, batch):
        return self.layer(self.embed(batch["input_ids"])).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


class Stopwatch(Callback):
    def __init__(self, warm_steps):
        self.warm_steps = warm_steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.warm_steps:
            self.start = clock(DEVICE)
        elif trainer.global_step == trainer.max_steps:
            self.step_sec = (clock(DEVICE) - self.start) / (trainer.max_steps - self.warm_steps)


def step_sec(callbacks, steps, width=1, warm_steps=WARM_STEPS):
    ids = torch.ones(BATCH, LENGTH, dtype=torch.long)
    batches = ({"input_ids": ids, "attention_mask": ids} for _ in range(steps + 1))
    watch = Stopwatch(warm_steps)
    with tempfile.TemporaryDirectory() as folder:
        options = BARE | {"logger": TensorBoardLogger(folder), "max_steps": steps, "devices": 1}
        with contextlib.redirect_stdout(io.StringIO()):
            Trainer(callbacks=[*callbacks, watch], **options).fit(Tiny(width), batches)
    return watch.step_sec


def monitors(repeats=15):
    setups = {
        "no monitor": list,
        "Lightning's ThroughputMonitor": lambda: [
            ThroughputMonitor(
                lambda batch: len(batch["input_ids"]), lambda batch: batch["input_ids"].numel()
            )
        ],
        "ThroughputLogger and GPUMonitor": lambda: [ThroughputLogger(), GPUMonitor()],
        "Doctor, after its window,": lambda: [Doctor()],
        "OOMGuard": lambda: [OOMGuard()],
        "NaNGuard": lambda: [NaNGuard()],
    }
    times = {name: [] for name in setups}
    for _ in range(repeats):
        for name, callbacks in setups.items():
            times[name].append(1e6 * step_sec(callbacks(), WARM_STEPS + 1000))
    bare = times.pop("no monitor")
    added = {name: [t - b for t, b in zip(side, bare, strict=True)] for name, side in times.items()}
    theirs, ours, doctor, *_ = added.values()
    limit = statistics.median(theirs)
    row("a bare step, µs", spread(bare, 0))
    row("Lightning's ThroughputMonitor adds, µs", spread(theirs, 0))
    met = statistics.median(ours) <= limit
    row("ThroughputLogger and GPUMonitor add, µs", spread(ours, 0), f"{limit:.0f}", met)
    met = statistics.median(doctor) <= DOCTOR_LIMIT_US
    row("Doctor adds after its window, µs", spread(doctor, 0), DOCTOR_LIMIT_US, met)
    for name in ("OOMGuard", "NaNGuard"):
        row(f"{name} adds, µs", spread(added[name], 0))

    logger = ThroughputLogger()
    true_rate = BATCH / step_sec([logger], 300, width=1024, warm_steps=1)
    error = abs(logger.samples_per_sec / true_rate - 1)
    row("rate against a stopwatch", f"{error:.2%}", "3%", error <= 0.03)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    header("Callback overhead")
    monitors()
