import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric, SumMetric

from lit_optim.callbacks import LastCheckpoint, OOMGuard, ThroughputLogger
from lit_optim.training import ranks
from tests.helpers import (
    GAN,
    Cramped,
    Hooks,
    Record,
    Regressor,
    assert_identical,
    exit_codes_of_two_ranks,
    fitted,
    loader,
    make_trainer,
    on_two_ranks,
)

pytestmark = pytest.mark.filterwarnings("ignore:OOMGuard")


class Logging(Cramped):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.samples = SumMetric()

    def training_step(self, batch):
        self.log("before", batch[0].mean(), sync_dist=True)
        loss = self.loss(batch)
        self.samples.update(len(batch[0]))
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("rows", float(len(batch[0])), reduce_fx="sum")
        return {"loss": loss, "inputs": batch[0]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)  # Adam would hide a wrong scale


def observe(model, *callbacks, **options):
    logger, outputs = Record(), []
    keep = Hooks(on_train_batch_end=lambda _, __, output, *___: outputs.append(output))
    data = {"train": loader(66, 11), "val": loader(66, 11)}
    result = fitted(model, *callbacks, keep, logger=logger, log_every_n_steps=1, **data | options)
    logged = {key: values for key, values in logger.values.items() if "oom_guard" not in key}
    return result, logged, outputs, model.samples.sum_value


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("limit", [1, 5, 8])
def test_a_split_batch_gives_the_same_update_logs_and_outputs(
    limit, backward, accumulation, device
):
    guard, options = OOMGuard(), {"accumulate_grad_batches": accumulation, "gradient_clip_val": 1.0}
    split = observe(Logging(limit, backward=backward), guard, **options)
    torch.testing.assert_close(split, observe(Logging(100), **options), rtol=1e-4, atol=1e-5)
    assert guard.split_batches == 12


def test_logs_the_event_and_warns_once():
    logger = Record()
    with pytest.warns(UserWarning, match="not exact for batch statistics") as caught:
        fitted(Cramped(2), OOMGuard(), logger=logger)
    assert sum("OOMGuard" in str(warning.message) for warning in caught) == 1
    assert logger.values["oom_guard/split_batches"] == list(range(1, 9))
    assert set(logger.values["oom_guard/parts"]) == {4}


def test_running_statistics_see_a_batch_once():
    model = Cramped(4, backward=True)
    model.net.insert(1, nn.BatchNorm1d(16))
    assert fitted(model, OOMGuard())["net.1.num_batches_tracked"] == 8


def test_a_real_failed_allocation_and_a_function_for_unusual_batches(device):
    class TimeFirst(Regressor):
        def loss(self, batch):
            batch[0].new_empty(2**50 if batch[0].shape[1] > 4 else 0)
            return super().loss([tensor.T for tensor in batch])

    def split(batch):
        return [(part, 4) for part in zip(*(tensor.chunk(2, 1) for tensor in batch), strict=True)]

    data = iter([(x.T, y.T) for x, y in loader()])
    torch.testing.assert_close(
        fitted(TimeFirst(0.0), OOMGuard(split), train=data), fitted(Regressor(0.0))
    )


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fitted(Regressor(), OOMGuard(), train=iter([(torch.ones(2, 3), None)]))
    assert not Path("checkpoints").exists()


def cramp_at(index, limit):
    def start(trainer, module, batch, batch_idx):
        module.limit = limit if (trainer.current_epoch, batch_idx) == (1, index) else 100

    return Hooks(on_train_batch_start=start)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("index", [0, 3, 7])
def test_stops_with_a_checkpoint_when_one_sample_is_too_big(index, accumulation):
    same = lambda: torch.utils.data.DataLoader([loader().dataset[0]] * 64, 8)  # noqa: E731
    options = {"max_epochs": 3, "accumulate_grad_batches": accumulation}
    with pytest.raises(torch.OutOfMemoryError, match=r"single sample.*Lower the batch.*oom\.ckpt"):
        fitted(Cramped(100), OOMGuard(), cramp_at(index, 0), train=same(), **options)
    resumed = fitted(Cramped(100), train=same(), ckpt_path="checkpoints/oom.ckpt", **options)
    assert_identical(resumed, fitted(Cramped(100), train=same(), **options))


def test_manual_optimization_stops_with_advice():
    model = GAN()
    model.critic.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"manual optimization.*oom\.ckpt"):
        fitted(model, OOMGuard())


def test_half_updated_weights_are_not_saved():
    def fail(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError, match="half updated"):
        fitted(Regressor(), OOMGuard(), Hooks(on_before_optimizer_step=fail))
    assert not Path("checkpoints").exists()


def one_rank_splits():
    def model(limit):
        model = Logging(limit, ranks=[1])
        model.register_buffer("shared_by_ddp", torch.ones(1))
        return model

    return [
        observe(model(limit), OOMGuard(), accumulate_grad_batches=accumulation)
        for accumulation in (1, 2)
        for limit in (3, 100)
    ]


def test_one_rank_splits_in_forward_and_the_others_do_not_notice():
    for results in on_two_ranks(one_rank_splits):
        torch.testing.assert_close(results[::2], results[1::2], rtol=1e-4, atol=1e-5)


def one_rank_cannot_go_on(rank, kind):
    class Gathering(Cramped):
        def loss(self, batch):
            self.all_gather(batch[0])
            return super().loss(batch)

    ranks.GRACE_SEC = 1
    model = (Gathering if kind == "gather" else Cramped)(
        100, backward=kind != "gather", ranks=[rank]
    )
    callbacks = (OOMGuard(), ThroughputLogger(), LastCheckpoint(), cramp_at(2, 4))
    trainer = make_trainer(*callbacks, max_epochs=2)
    try:
        trainer.fit(model, loader())
    except RuntimeError as error:
        Path(f"error{trainer.global_rank}").write_text(str(error))
        time.sleep(4 if kind == "lingers" else 0)
        raise SystemExit(1) from None


@pytest.mark.parametrize(
    ("rank", "kind"), [(0, "backward"), (1, "backward"), (1, "gather"), (1, "lingers")]
)
def test_every_rank_stops_promptly_with_a_checkpoint(rank, kind):
    assert exit_codes_of_two_ranks(one_rank_cannot_go_on, rank, kind) == [1, 1]
    for speaker in [rank] if kind == "lingers" else [0, 1]:
        assert "Resume with ckpt_path=" in Path(f"error{speaker}").read_text()
    trainer = make_trainer(max_epochs=2)
    trainer.fit(Regressor(), loader(32), ckpt_path="checkpoints/oom.ckpt")
    assert trainer.global_step == 8


def test_a_step_that_rearranges_its_batch_gets_the_original_again():
    class Rearranging(Cramped):
        def training_step(self, batch):
            batch["x"] = batch["x"] / 2
            return self.loss((batch["x"], batch.pop("y")))

    def fit(limit):
        return fitted(Rearranging(limit), OOMGuard(), train=({"x": x, "y": y} for x, y in loader()))

    torch.testing.assert_close(fit(3), fit(100))


def test_a_batch_that_was_changed_in_place_is_not_used_again():
    model = Cramped(3)
    model.training_step = lambda batch: model.loss((batch[0].div_(2), batch[1]))
    with pytest.raises(torch.OutOfMemoryError, match="changed its batch in place"):
        fitted(model, OOMGuard())


def test_evaluation_outside_training_with_counts_and_metric_objects():
    class Counting(Cramped):
        def validation_step(self, batch):
            self.loss(batch)
            self.mean(batch[1])
            self.log("mean", self.mean, on_step=True)
            return {"positive": (batch[1] > 0).sum(), "rows": len(batch[1])}

        test_step = validation_step

    def evaluate(limit):
        model, outputs, logger = Counting(100, val_limit=limit), [], Record()
        model.mean = MeanMetric()
        keep = Hooks(on_validation_batch_end=lambda _, __, output, *___: outputs.append(output))
        trainer = make_trainer(OOMGuard(), keep, logger=logger, num_sanity_val_steps=2)
        trainer.fit(model, loader(), loader())
        trainer.validate(model, loader())
        return outputs, trainer.test(model, loader())[0]["mean_epoch"], logger.values["mean_step"]

    torch.testing.assert_close(evaluate(3), evaluate(100), rtol=1e-4, atol=1e-5)
