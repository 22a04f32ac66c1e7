import itertools
import random
import resource
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from lit_optim.callbacks import BatchSizeFinder, LastCheckpoint
from lit_optim.errors import InputError
from tests.helpers import (
    BARE,
    GAN,
    ROOT,
    Cramped,
    Hooks,
    Record,
    Regressor,
    assert_identical,
    fitted,
    loader,
    make_trainer,
    on_two_ranks,
    rows,
    weights,
)


def largest(**options):
    return BatchSizeFinder(objective="largest", **options)


def sizes_seen(split):
    seen = []
    hook = {f"on_{split}_batch_start": lambda _, __, batch, *___: seen.append(len(batch[0]))}
    return seen, Hooks(**hook)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(rows(256), self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(256), self.hparams.batch_size)


class OwnLoader(Data):
    def train_dataloader(self):
        x, y = rows(256)[torch.randperm(256)]
        return iter(zip(*(t.split(self.hparams.batch_size) for t in (x, y)), strict=True))


class Stateful(Regressor):
    """Keeps state in every place that a trial could leave a trace in."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))
        self.net.append(nn.LazyLinear(1))
        self.calls, self.history, self.mean = 0, [], MeanMetric()
        self.noise = torch.Generator().manual_seed(3)

    def training_step(self, batch):
        self.calls += 1
        self.history.append(random.random())
        scale = self.calls + len(self.history) + torch.rand((), generator=self.noise)
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        self.log("loss", loss, on_epoch=True)
        return loss * (scale + self.history[-1] + self.mean.mean_value)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1e-2, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def run(model, data, *callbacks, **options):
    pl.seed_everything(0, verbose=False)
    trainer = make_trainer(*callbacks, **{"max_epochs": 2} | options)
    trainer.fit(model, data)
    return weights(model), trainer.global_step, trainer.callback_metrics.get("loss_epoch")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("objective", ["largest", "throughput"])
def test_leaves_no_trace_and_schedules_fit_the_found_size(objective, precision):
    finder, model, data = BatchSizeFinder(objective, max_batch_size=32), Stateful(), Data(4)
    found = run(model, data, finder, precision=precision)
    assert data.hparams.batch_size == finder.sizes["train"] > 4
    assert_identical(found, run(Stateful(), Data(data.hparams.batch_size), precision=precision))
    assert model.schedule.total_steps == found[1]


@pytest.mark.parametrize(
    ("model", "data"),
    [(Regressor, OwnLoader), (GAN, lambda size: loader(256, size, shuffle=True))],
)
def test_leaves_no_trace_with_other_loaders_and_manual_optimization(model, data):
    found = run(model(), data(4), largest(max_batch_size=32), max_epochs=1)
    assert_identical(found, run(model(), data(32), max_epochs=1))


def test_sets_the_modules_own_attribute():
    class Model(Regressor):
        batch_size = 4

        def loss(self, batch):
            return self.net(batch[0].view(self.batch_size, 8)).mean()

        def train_dataloader(self):
            return loader(64, self.batch_size)

        val_dataloader = train_dataloader

    model = Model()
    make_trainer(largest(max_batch_size=32)).fit(model)
    assert (model.batch_size, Model.batch_size) == (32, 4)


@pytest.mark.parametrize(("cap", "count", "expected"), [(24, 64, 24), (1000, 50, 50)])
def test_chooses_only_a_size_that_ran_within_the_cap_and_the_data(cap, count, expected):
    finder, (seen, watch), given = largest(max_batch_size=cap), sizes_seen("train"), loader(count)
    fitted(Regressor(), finder, watch, train=given)
    assert seen[0] == expected == max(trial.size for trial in finder.trials["train"])
    assert given.batch_size == 8


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("objective", ["largest", "throughput"])
def test_training_and_validation_get_their_own_sizes_with_headroom(objective, backward):
    finder, logger = BatchSizeFinder(objective), Record()
    (train, first), (val, second) = sizes_seen("train"), sizes_seen("validation")
    model = Cramped(100, val_limit=20, backward=backward)
    make_trainer(finder, first, second, logger=logger).fit(model, Data())
    assert max(train) <= 85 and max(val) <= 17
    assert objective == "throughput" or (max(train) >= 78 and max(val) == 17)
    assert logger.values["batch_size/train"] == [train[0]]
    assert logger.values["batch_size/val"] == [val[0]]


def test_a_count_of_validation_batches_keeps_its_meaning():
    seen, watch = sizes_seen("validation")
    make_trainer(largest(), watch, limit_val_batches=2).fit(Regressor(), Data(8))
    assert seen == [8, 8]


def test_allows_for_the_longest_sample_and_the_optimizers_state():
    class Model(Regressor):
        def training_step(self, batch):
            state = 2000 * bool(self.trainer.optimizers[0].state)
            if batch[..., 0].numel() + state > 4000:
                raise torch.OutOfMemoryError
            return self.net(batch).mean()

    samples = [torch.ones(100 if index == 777 else 5, 8) for index in range(1000)]
    pad = lambda items: nn.utils.rnn.pad_sequence(items, batch_first=True)  # noqa: E731
    finder = largest()
    fitted(Model(), finder, train=DataLoader(samples, collate_fn=pad))
    assert finder.sizes["train"] == 17


def test_nothing_fits():
    with pytest.raises(InputError, match=r"no train batch size works. At 1: out of memory"):
        fitted(Cramped(0), largest())


def test_a_bug_in_the_model_is_shown():
    model = Regressor()
    model.net.append(nn.Linear(3, 1))
    with pytest.raises(InputError, match="cannot be multiplied") as error:
        fitted(model, largest())
    assert isinstance(error.value.__cause__, RuntimeError)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def hidden_stream(items):
    class Hidden(IterableDataset):
        def __iter__(self):
            while chunk := list(itertools.islice(items, 7)):
                yield from chunk

    return Hidden()


class StreamData(Data):
    def train_dataloader(self):
        while chunk := list(itertools.islice(self.items, self.hparams.batch_size)):
            yield torch.utils.data.default_collate(chunk)


@pytest.mark.parametrize("kind", ["attribute", "random", "closure", "datamodule"])
def test_no_item_of_a_one_shot_stream_is_lost(kind):
    items = (
        (torch.randn(8) if kind == "random" else torch.ones(8), torch.tensor([float(n)]))
        for n in range(400)
    )
    data = DataLoader(hidden_stream(items) if kind == "closure" else Stream(items), 4)
    if kind == "datamodule":
        data = StreamData()
        data.items = items
    seen = []
    watch = Hooks(on_train_batch_start=lambda _, __, batch, ___: seen.append(batch[1]))
    make_trainer(largest(max_batch_size=32), watch, limit_val_batches=0).fit(Regressor(), data)
    assert len(seen[0]) == 32
    assert torch.cat(seen).flatten().tolist() == list(range(400))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_a_random_stream_gives_the_same_weights(workers):
    class Noise(IterableDataset):
        def __iter__(self):
            return ((torch.randn(8), torch.ones(1)) for _ in range(100))

    found = run(Regressor(), DataLoader(Noise(), 4, **workers), largest(max_batch_size=16))
    assert_identical(found, run(Regressor(), DataLoader(Noise(), 16, **workers)))


@pytest.mark.parametrize("limit", [12, 40, 1000])
def test_holds_the_effective_batch_on_any_hardware(limit):
    finder, data = largest(effective_batch_size=64), loader(256)
    found = fitted(Cramped(limit), finder, train=data)
    assert finder.sizes["train"] * finder.sizes["accumulation"] == 64
    torch.testing.assert_close(found, fitted(Regressor(0.0), train=loader(256, 64)))


def test_keeps_an_accumulating_runs_batch_and_otherwise_says_that_it_changed(capsys):
    trainer = make_trainer(largest(), accumulate_grad_batches=4, val_check_interval=8)
    trainer.fit(Cramped(20), Data(8))
    assert (trainer.accumulate_grad_batches, trainer.val_check_interval) == (2, 4)
    assert "changed" not in capsys.readouterr().out
    fitted(Regressor(), largest())
    assert "effective batch changed from 8 to 64" in capsys.readouterr().out


def test_refusals():
    with pytest.raises(InputError, match="manual optimization"):
        fitted(GAN(), largest(effective_batch_size=32))
    with pytest.raises(InputError, match="cannot change the batch size"):
        fitted(Regressor(), largest(effective_batch_size=32), train=iter(loader()))
    early = Regressor()
    early.setup = lambda stage: early.trainer.estimated_stepping_batches
    with pytest.raises(InputError, match="configure_optimizers"):
        fitted(early, largest())


def test_resumes_at_the_size_it_had():
    def fit(epochs, cap, **options):
        finder = largest(max_batch_size=cap, effective_batch_size=32)
        return fitted(Regressor(), finder, LastCheckpoint(), max_epochs=epochs, **options)

    unbroken = fit(3, 16)
    fit(1, 16)
    assert_identical(fit(3, 32, ckpt_path="checkpoints/last.ckpt"), unbroken)


def test_a_resumed_run_that_had_no_search_keeps_its_size():
    fitted(Regressor(), LastCheckpoint())
    seen, watch = sizes_seen("train")
    fitted(Regressor(), largest(), watch, max_epochs=2, ckpt_path="checkpoints/last.ckpt")
    assert seen == [8] * 8


def test_the_cache_saves_the_search_but_is_checked():
    def search(model, **options):
        finder = largest()
        fitted(model, finder, **options)
        return finder.sizes["train"], len(finder.trials["train"])

    first, second, crowded = Cramped(40), Cramped(40), Cramped(40)
    size, trials = search(first)
    assert trials > 5 and search(second) == (size, 1)
    assert search(Cramped(40), precision="bf16-mixed")[1] > 5
    crowded.loss = Cramped(20).loss  # the same key, as when another job takes memory
    assert search(crowded)[0] == 17


def test_prints_and_draws_its_trials(capsys):
    logger = TensorBoardLogger(".")
    fitted(Cramped(20), largest(), logger=logger)
    output = capsys.readouterr().out
    assert "train batch size 17" in output and "out of memory" in output
    events = EventAccumulator(logger.log_dir).Reload()
    for name in ("samples_per_sec", "memory_gib"):
        assert [e.step for e in events.Scalars(f"batch_size_search/train_{name}")][:3] == [2, 4, 8]


class CliModel(Cramped):
    def __init__(self, limit: int = 40):
        super().__init__(limit, val_limit=10, dropout=0.1)


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_the_saved_config_repeats_the_run():
    def fit(config):
        return LightningCLI(CliModel, Data, args=["fit", f"--config={config}"])

    finder = {
        "class_path": "lit_optim.callbacks.BatchSizeFinder",
        "init_args": {"objective": "largest", "effective_batch_size": 64},
    }
    trainer = BARE | {"logger": True, "max_epochs": 1, "accelerator": "cpu", "callbacks": [finder]}
    Path("run.yaml").write_text(yaml.safe_dump({"seed_everything": 1, "trainer": trainer}))
    first = fit("run.yaml")
    saved = Path("lightning_logs/version_0/config.yaml")
    config = yaml.safe_load(saved.read_text())
    assert (config["data"]["batch_size"], config["trainer"]["accumulate_grad_batches"]) == (32, 2)
    second = fit(saved)
    assert second.trainer.callbacks[0].trials == {}
    assert_identical(weights(second.model), weights(first.model))


def one_rank_is_cramped():
    class Model(Cramped):
        def training_step(self, batch):
            loss = self.loss(batch)
            self.log("loss", self.all_gather(loss).mean(), sync_dist=True)
            return loss

    finder = largest(effective_batch_size=128)
    found = run(Model(20, ranks=[1], dropout=0.1), Data(4), finder, limit_val_batches=0)
    plain = run(Model(20, dropout=0.1), Data(16), accumulate_grad_batches=4, limit_val_batches=0)
    return finder.sizes, found[:2], plain[:2]


def test_ranks_agree_when_one_runs_out():
    for sizes, found, plain in on_two_ranks(one_rank_is_cramped):
        assert sizes == {"train": 16, "accumulation": 4}
        assert_identical(found, plain)


HUNGRY = """
import resource, sys, psutil, torch
from lit_optim.callbacks import BatchSizeFinder
from lit_optim.hardware import memory
from tests.helpers import Regressor, fitted, loader

class Hungry(Regressor):
    def loss(self, batch):
        return (self.net(batch[0]) * torch.ones(len(batch[0]), 2**18)).tanh().mean()

torch.set_num_threads(1)
fitted(Regressor())
start = psutil.Process().memory_info()
if sys.argv[1] == "rlimit":
    resource.setrlimit(resource.RLIMIT_AS, (start.vms + 2**29, -1))
else:
    memory._cgroup_room = lambda: [start.rss + 2**29 - psutil.Process().memory_info().rss]
finder = BatchSizeFinder("largest")
fitted(Hungry(), finder, train=loader(4096), max_steps=3)
print(finder.sizes["train"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - start.rss)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
@pytest.mark.parametrize("limit", ["rlimit", "cgroup"])
def test_stays_under_a_real_memory_limit_on_a_cpu(limit):
    command = [sys.executable, "-c", HUNGRY, limit]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    size, peak = map(int, done.stdout.split()[-2:])
    assert 2**28 < peak < 2**29 and size > 32


def test_limits_are_restored():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    fitted(Cramped(20), largest())
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@pytest.mark.gpu
def test_finds_a_gpus_real_limit():
    class Hungry(Regressor):
        def loss(self, batch):
            return (self.net(batch[0]) * batch[0].new_ones(len(batch[0]), 2**24)).tanh().mean()

    finder = largest()
    fitted(Hungry(), finder, train=loader(8192), accelerator="cuda", devices=1, max_steps=3)
    total = torch.cuda.get_device_properties().total_memory
    assert total / 2 < max(t.memory_bytes for t in finder.trials["train"]) <= total


def test_an_optimizer_that_was_built_beforehand_keeps_no_trace():
    def model():
        built = Regressor()
        optimizer = torch.optim.Adam(built.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        built.configure_optimizers = lambda: ([optimizer], [schedule])
        return built

    assert_identical(run(model(), Data(4), largest(max_batch_size=32)), run(model(), Data(32)))


def test_a_stream_shuffles_anew_in_each_epoch():
    class Shuffled(IterableDataset):
        def __init__(self):
            self.random, self.epoch = random.Random(0), 0

        def __iter__(self):
            order = self.random.sample(range(64), 64)
            return (rows()[(index + self.epoch) % 64] for index in order)

    class Streamed(Data):
        def train_dataloader(self):
            return DataLoader(Shuffled(), self.hparams.batch_size)

    def fit(size, *callbacks):
        def next_epoch(trainer, _):
            trainer.train_dataloader.dataset.epoch += 1

        return run(Regressor(), Streamed(size), *callbacks, Hooks(on_train_epoch_end=next_epoch))

    assert_identical(fit(4, largest(max_batch_size=16)), fit(16))


def test_a_module_may_ask_its_trainer_and_its_hooks_about_the_run():
    class Curious(Regressor):
        def train_dataloader(self):
            return loader(64, 4)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            self.batches = len(self.train_dataloader())
            return super().configure_optimizers()

        def loss(self, batch):
            trainer = self.trainer
            assert Path(self.logger.log_dir) and trainer.checkpoint_callback
            assert len(trainer.val_dataloaders) and trainer.num_val_batches[0]
            return super().loss(batch)

    model, options = Curious(), {"logger": TensorBoardLogger("."), "enable_checkpointing": True}
    make_trainer(largest(max_batch_size=32), **options).fit(model)
    assert model.batches == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"limit_val_batches": 0.25}, {"train": 256, "val": 8}),
        ({"limit_train_batches": 0.1}, {"train": 25, "val": 256}),
        ({"val_check_interval": 4}, {"train": 64, "val": 256}),
    ],
)
def test_sizes_suit_the_trainers_settings(options, expected):
    finder = largest()
    make_trainer(finder, **options).fit(Regressor(), Data(8))
    assert finder.sizes == expected | {"accumulation": 1}


def test_a_scaled_interval_stays_within_the_epoch():
    trainer = make_trainer(largest(effective_batch_size=16, max_batch_size=8), val_check_interval=8)
    trainer.fit(Regressor(), loader(64), loader())
    assert "val/loss" in trainer.callback_metrics


def test_no_sample_is_left_alone_in_training_or_dropped_in_validation():
    finder = largest(max_batch_size=16)
    fitted(Regressor(), finder, train=loader(177, 10), val=loader(50, 10, drop_last=True))
    assert (finder.sizes["train"], finder.sizes["val"]) == (15, 10)


def test_a_data_set_that_fetches_whole_batches():
    class Whole(list):
        def __getitems__(self, keys):
            return rows()[keys]

    def data(size):
        return DataLoader(Whole(range(64)), size, collate_fn=list)

    assert_identical(
        run(Regressor(), data(4), largest(max_batch_size=32)), run(Regressor(), data(32))
    )
