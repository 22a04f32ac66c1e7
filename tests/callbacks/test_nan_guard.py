import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torchmetrics import MeanMetric

from lit_optim.callbacks import EMA, NaNGuard
from lit_optim.errors import TrainingStopped
from lit_optim.training.batches import named_tensors
from tests.helpers import (
    BATCH_FORMS,
    GAN,
    Hooks,
    Record,
    Regressor,
    assert_identical,
    fitted,
    loader,
    make_trainer,
    on_two_ranks,
)


def batches(bad=(), without=(), value=math.nan):
    for index, (x, y) in enumerate(loader()):
        if index not in without:
            yield (x * value if index in bad else x), y


class Normalized(Regressor):
    def __init__(self, optimizer=torch.optim.AdamW, **options):
        super().__init__(0.0)
        self.net.insert(1, nn.BatchNorm1d(16))
        self.optimizer = optimizer(self.parameters(), **options)

    def configure_optimizers(self):
        return self.optimizer


class Root(nn.Module):
    """Finite forwards, and infinitely steep at zero."""

    def forward(self, x):
        return x + (x * 0).sqrt()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.LBFGS])
@pytest.mark.parametrize(("accumulation", "lost"), [(1, [2]), (2, [2, 3])])
def test_a_bad_step_leaves_weights_buffers_and_optimizer_untouched(
    accumulation, lost, optimizer, value, device
):
    options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 1.0}
    guarded, clean, logger = (
        Normalized(optimizer, lr=0.01),
        Normalized(optimizer, lr=0.01),
        Record(),
    )
    result = fitted(guarded, NaNGuard(), train=batches([2], value=value), logger=logger, **options)
    assert_identical(result, fitted(clean, train=batches(without=lost), **options))
    assert logger.values["nan_guard/skipped_steps"] == [1]
    if optimizer is torch.optim.AdamW:
        assert_identical(*(model.optimizer.state_dict()["state"] for model in (guarded, clean)))


def test_an_infinite_loss_with_a_finite_gradient_is_skipped():
    model, guard = Regressor(), NaNGuard()
    model.training_step = lambda batch, batch_idx: (
        model.loss(batch) + (math.inf if batch_idx == 1 else 0)
    )
    fitted(model, guard)
    assert (guard.skipped_steps, guard.cause[:2]) == (1, ("training_step", "forward"))


def test_names_the_module_whose_backward_pass_breaks(capsys, device):
    model, guard = Regressor(), NaNGuard(patience=3, max_saved=2)
    model.net.insert(2, Root())
    before = fitted(Regressor(), max_steps=0)["net.0.weight"]
    with pytest.raises(TrainingStopped, match=r"3 steps in a row.*net\.2, in the backward.*Sqrt"):
        fitted(model, guard)
    assert_identical(model.net[0].weight.data, before)
    assert len(guard.saved) == 2 and "gradient was not finite" in capsys.readouterr().out


def test_masked_scores_are_not_blamed():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(16) == 0, -math.inf)

    class Log(nn.Module):
        def forward(self, x):
            return (x - 2).log()

    model, guard = Regressor(), NaNGuard()
    model.net = nn.Sequential(nn.Linear(8, 16), Mask(), nn.Softmax(-1), Log(), nn.Linear(16, 1))
    fitted(model, guard, max_steps=1)
    assert guard.cause[:2] == ("net.3", "forward")


class Unlucky(Regressor):
    """Breaks only for some draws of the random generator."""

    def loss(self, batch):
        self.seen = batch
        x = named_tensors(batch)[0][1][:, :8]
        return self.net(x * (torch.rand(()) - 0.2).log()).mean()


@pytest.mark.parametrize("form", BATCH_FORMS)
def test_replay_repeats_the_failure_in_a_fresh_model(form):
    guard, model, bad = NaNGuard(max_saved=1), Unlucky(), []
    keep = Hooks(
        on_train_batch_end=lambda _, __, out, batch, ___: out["loss"].isnan() and bad.append(batch)
    )
    data = (BATCH_FORMS[form](*batch) for batch in loader(256))
    fitted(model, guard, keep, train=data, accumulate_grad_batches=2)
    fresh, seen = Unlucky(), []
    fresh.net.register_forward_hook(lambda *_: seen.append(fresh.seen))
    assert NaNGuard.replay(guard.saved[0], fresh) == guard.cause
    assert guard.cause.module == "net.0"
    assert type(seen[-1]) is type(bad[0])
    assert_identical(*([t for _, t in named_tensors(batch)] for batch in (seen[-1], bad[0])))


def test_only_an_unbroken_run_stops_the_fit():
    guard = NaNGuard(patience=3)
    result = fitted(Normalized(), EMA(), guard, train=batches([0, 1, 3, 4, 6, 7]))
    assert guard.skipped_steps == 6 and all(value.isfinite().all() for value in result.values())


@pytest.mark.parametrize("fused", [False, True])
def test_float16s_overflows_raise_no_alarm_and_a_nan_does(fused, device):
    def fit(*callbacks, **bad):
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18)
        plugin = MixedPrecision("16-mixed", device.type, scaler)
        result = fitted(Normalized(fused=fused), *callbacks, train=batches(**bad), plugins=[plugin])
        assert scaler.get_scale() < 2.0**18
        return result

    guard = NaNGuard()
    assert_identical(fit(guard), fit())
    assert guard.skipped_steps == 0
    assert_identical(fit(guard, bad=[6]), fit(without=[6]))
    assert guard.skipped_steps == 1


@pytest.mark.parametrize("wrapped", [True, False])
def test_manual_optimization(wrapped, device):
    model, guard = GAN(), NaNGuard()
    if not wrapped:
        model.optimizers = lambda: model.trainer.optimizers
    result = fitted(model, guard, train=batches([2]))
    assert all(value.isfinite().all() for value in result.values())
    assert (guard.skipped_steps, guard.cause.module) == (1, "critic.0")
    assert NaNGuard.replay(guard.saved[0], GAN()).module == "critic.0"


def one_rank_has_a_nan():
    rank = make_trainer().strategy.cluster_environment.local_rank()
    guard = NaNGuard()
    skipped = fitted(Normalized(), guard, train=batches([2] if rank else []))
    return skipped, fitted(Normalized(), train=batches(without=[2])), guard.cause


def test_all_ranks_skip_together():
    for skipped, clean, cause in on_two_ranks(one_rank_has_a_nan):
        assert_identical(skipped, clean)
        assert cause.module == "net.0"


@pytest.mark.parametrize("bad", [0, 3])
def test_the_epochs_means_leave_the_step_out_and_a_popped_batch_is_examined(bad):
    class Logging(Regressor):
        def training_step(self, batch):
            loss = self.loss((batch["x"], batch.pop("y")))
            self.mean(loss)
            self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True)
            return loss

    def means(data, *callbacks):
        model, trainer = Logging(0.0), make_trainer(*callbacks)
        model.mean = MeanMetric(nan_strategy="disable")
        trainer.fit(model, ({"x": x, "y": y} for x, y in data))
        return [trainer.callback_metrics[key] for key in ("loss", "mean")]

    guard = NaNGuard()
    assert_identical(means(batches([bad]), guard), means(batches(without=[bad])))
    assert guard.cause.module == "net.0"
