import time

import pytest
import torch

from lit_optim.callbacks import BatchCount, LastCheckpoint, ThroughputLogger
from lit_optim.hardware import device
from lit_optim.training.optimizers import Muon
from tests.helpers import Hooks, Record, Regressor, loader, make_trainer, on_two_ranks


@pytest.fixture
def ticking(monkeypatch):
    """A clock on which a training batch takes 0.5 s and a validation batch 10 s."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    return Hooks(on_train_batch_start=taking(0.5), on_validation_batch_start=taking(10))


def test_rates_leave_out_validation_and_the_eta_includes_it(ticking):
    record = Record()
    callback = ThroughputLogger(lambda batch: BatchCount(8, 30, 40), peak_flops=1e6)
    trainer = make_trainer(ticking, callback, logger=record, max_epochs=3, log_every_n_steps=4)
    trainer.fit(Regressor(), loader(), loader(8))
    assert record.steps["throughput/samples_per_sec"] == [1, 3, 7, 11, 15, 19, 23]
    assert set(record.values["throughput/samples_per_sec"]) == {16}
    assert set(record.values["throughput/tokens_per_sec"]) == {60}
    assert set(record.values["throughput/padding_fraction"]) == {0.25}
    eta = record.values["throughput/eta_sec"]
    assert eta[0] == 22 * 0.5
    assert eta[3] == pytest.approx(12 * 0.5 + 10)
    assert eta[-1] == 0
    assert trainer.progress_bar_metrics.keys() == {"loss", "samples/s", "eta"}


def test_mfu_counts_the_model_and_not_the_optimizer(ticking):
    class WithMuon(Regressor):
        def configure_optimizers(self):
            return Muon([self.net[0].weight, self.net[3].weight])

    trainer = make_trainer(ticking, ThroughputLogger(peak_flops=1e6))
    trainer.fit(WithMuon(), loader())
    flops = 2 * 8 * (2 * 8 * 16 + 3 * 16)  # the input needs no gradient
    assert trainer.callback_metrics["throughput/mfu"] == pytest.approx(flops / 0.5 / 1e6)


def test_the_device_is_waited_for_only_when_logging(monkeypatch):
    waits = []
    trainer = make_trainer(ThroughputLogger(mfu=False), log_every_n_steps=20)
    monkeypatch.setattr(device, "synchronize", lambda _: waits.append(trainer.global_step))
    trainer.fit(Regressor(), loader(400))
    assert waits == [1, 2, 20, 40, 50]


def test_totals_go_on_after_a_resume():
    saver = LastCheckpoint()
    make_trainer(ThroughputLogger(), saver).fit(Regressor(), loader(60))
    trainer = make_trainer(ThroughputLogger(), LastCheckpoint(), max_epochs=2)
    trainer.fit(Regressor(), loader(60), ckpt_path=saver.path, weights_only=True)
    assert trainer.callback_metrics["throughput/samples"] == 120


def uneven_ranks():
    trainer = make_trainer(ThroughputLogger(), use_distributed_sampler=False)
    size = 2 + 3 * trainer.global_rank
    trainer.fit(Regressor(), loader(4 * size, size))
    return trainer.callback_metrics["throughput/samples"]


def test_totals_are_summed_over_ranks():
    assert on_two_ranks(uneven_ranks) == [28, 28]


def test_a_batch_without_tensors_is_explained(capsys):
    class Strings(Regressor):
        def training_step(self, batch, batch_idx):
            return self.net(torch.ones(8)).sum()

    trainer = make_trainer(ThroughputLogger())
    trainer.fit(Strings(), iter([["a"], ["b"], ["c"]]))
    assert capsys.readouterr().out.count("Pass `count`") == 1
    assert "throughput/samples_per_sec" not in trainer.callback_metrics
