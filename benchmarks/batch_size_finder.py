"""BatchSizeFinder against Lightning's binary search, and against a sweep of real fits.

Each model raises an out-of-memory error above a fixed size, so that both meet the same limit.
"""

import contextlib
import functools
import io
import itertools
import statistics
import tempfile
import time

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import BARE, DEVICE, header, quiet, row, spread
from lit_optim.callbacks import BatchSizeFinder
from lit_optim.hardware.device import clock

SWEEP_ROUNDS, REMATCH_ROUNDS, SWEEP_SEC = 5, 11, 0.4
# A network, the shape of a sample, and the largest batch that fits.
PROJECTS = {
    "MLP": (lambda: [nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024)], (256,), 3000),
    "CNN": (
        lambda: [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2)],
        (3, 32, 32),
        700,
    ),
    "transformer": (
        lambda: [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)],
        (64, 128),
        200,
    ),
}


class Project(LightningModule):
    def __init__(self, name, batch_size=32):
        super().__init__()
        layers, shape, self.limit = PROJECTS[name]
        self.net = nn.Sequential(*layers())
        self.batch_size = batch_size
        self.data = TensorDataset(torch.randn(1, *shape).expand(100_000, *shape))

    def training_step(self, batch):
        if len(batch[0]) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size)


class Done(Exception):
    pass


def search(name, finder):
    """The seconds until the real run is about to start, and the size that it has."""

    class StopAtStart(Callback):
        def on_train_start(self, *_):
            raise Done

    model, start = Project(name), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Done):
        options = BARE | {"default_root_dir": folder, "devices": 1, "max_epochs": 1}
        with contextlib.redirect_stdout(io.StringIO()):
            Trainer(callbacks=[finder, StopAtStart()], **options).fit(model)
    return time.perf_counter() - start, model.batch_size


def fit_rate(name, size):
    ends = []

    class Stopwatch(Callback):
        def on_train_batch_end(self, trainer, *_):
            ends.append(clock(DEVICE))
            trainer.should_stop = len(ends) > 3 and ends[-1] - ends[1] > SWEEP_SEC

    Trainer(callbacks=[Stopwatch()], devices=1, max_epochs=1, **BARE).fit(Project(name, size))
    return size / statistics.median(b - a for a, b in itertools.pairwise(ends[1:]))


def measure(name, repeats=3):
    finders = {
        "Lightning": lambda: stock.BatchSizeFinder("binsearch"),
        "largest": lambda: BatchSizeFinder("largest", cache=False),
        "throughput": lambda: BatchSizeFinder(cache=False),
    }
    runs = [{key: search(name, make()) for key, make in finders.items()} for _ in range(repeats)]
    row(f"{name}: Lightning's search, s", spread([run["Lightning"][0] for run in runs]))
    for key in ("largest", "throughput"):
        shares = [run[key][0] / run["Lightning"][0] for run in runs]
        row(
            f"{name}: `{key}`, share of that",
            spread(shares, 2),
            0.5,
            statistics.median(shares) <= 0.5,
        )

    chosen, limit = [run["throughput"][1] for run in runs], PROJECTS[name][2]
    ladder = {int(factor * 2**power) for power in range(2, 13) for factor in (1, 1.5)}
    sizes = sorted({size for size in ladder if size <= limit} | {*chosen, runs[0]["Lightning"][1]})
    rounds = [[fit_rate(name, size) for size in sizes] for _ in range(SWEEP_ROUNDS)]
    rates = dict(zip(sizes, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = max(rates, key=rates.get)
    row(
        f"{name}: in the sweep, share of its best",
        spread([rates[x] / rates[best] for x in chosen], 2),
    )

    @functools.cache
    def rematch(size):
        """The best of twenty noisy rates was partly lucky, so it has to win again."""
        if size == best:
            return 1.0
        return statistics.median(
            fit_rate(name, size) / fit_rate(name, best) for _ in range(REMATCH_ROUNDS)
        )

    shares = list(map(rematch, chosen))
    met = statistics.median(shares) >= 0.95
    row(f"{name}: rate at {chosen}, share of the best (at {best})", spread(shares, 2), 0.95, met)
    size = runs[0]["Lightning"][1]
    row(f"{name}: the same at Lightning's {size}", f"{rematch(size):.2f}")


if __name__ == "__main__":
    quiet()
    header("BatchSizeFinder")
    search("MLP", BatchSizeFinder(max_batch_size=4, cache=False))  # imports and first calls
    for name in PROJECTS:
        measure(name)
