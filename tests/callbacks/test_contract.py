"""Every callback, in every kind of project: alone, and all together in either order."""

import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import lit_optim.callbacks as package
from lit_optim.training.batches import named_tensors
from tests.helpers import (
    BATCH_FORMS,
    Record,
    assert_identical,
    make_trainer,
    on_two_ranks,
    rows,
    weights,
)

CLASSES = {
    name: kind
    for name, kind in vars(package).items()
    if isinstance(kind, type) and issubclass(kind, pl.Callback)
}


class Speller:
    """Reads the regressor's inputs as tokens, and its network as a language model."""

    def __call__(self, module, batch):
        tokens = (named_tensors(batch)[0][1][:, :4] > 0).long()

        def logits(tokens):
            return module.net(nn.functional.one_hot(tokens.flatten(), 8).float())

        def model(tokens):
            return logits(tokens).unflatten(0, tokens.shape)

        return package.DecodingTask(model, tokens[:, :2], tokens[:, 2:])


# With these, no callback changes the live weights. EMA's own arithmetic is tested apart.
ARGUMENTS = {
    "BatchSizeFinder": {"objective": "largest", "max_batch_size": 8, "cache": False},
    "Compile": {"backend": "eager"},
    "Doctor": {"steps": 2},
    "EMA": {"decay": 0.0},
    "KVCacheEval": {"task": Speller(), "max_new_tokens": 2},
    "TrueARExactMatch": {"task": Speller(), "max_samples": 12},
}
GROUPS = {name: [name] for name in CLASSES} | {"all": [*CLASSES], "reversed": [*CLASSES][::-1]}
SCENARIOS = {
    "automatic": {},
    "manual": {"manual": True},
    "accumulation": {"accumulate_grad_batches": 3},
    "no length": {"endless": True},
    "no logger": {"logger": False},
    "pytorch_lightning": {"namespace": pytorch_lightning, "logger": True},
    **{form: {"form": form} for form in BATCH_FORMS},
}


def make_model(namespace, manual):
    class Model(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual
            self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
            self.head = nn.Linear(8, 1)

        def loss(self, batch):
            values = torch.cat([tensor for _, tensor in named_tensors(batch)], 1)
            return nn.functional.mse_loss(self.head(self.net(values[:, :8])), values[:, 8:])

        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), batch_size=8)
            if not manual:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
            return None

        def validation_step(self, batch):
            self.log("val/loss", self.loss(batch), batch_size=8, sync_dist=True)

        def configure_optimizers(self):
            parts = (self.net, self.head) if manual else (self,)
            return [torch.optim.Adam(part.parameters(), 1e-2) for part in parts]

    return Model()


def make_callbacks(group):
    return [CLASSES[name](**ARGUMENTS.get(name, {})) for name in GROUPS[group]]


def fit(callbacks, namespace=pl, manual=False, endless=False, form="list", resume=None, **options):
    torch.manual_seed(0)
    data = DataLoader(
        rows(), 8, collate_fn=lambda items: BATCH_FORMS[form](*default_collate(items))
    )
    model = make_model(namespace, manual)
    defaults = {"logger": Record(), "log_every_n_steps": 1, "max_epochs": 2}
    trainer = make_trainer(*callbacks, namespace=namespace, **defaults | options)
    trainer.fit(model, iter(list(data)) if endless else data, data, ckpt_path=resume)
    assert not {"training_step", "optimizer_step", "setup"} & vars(trainer.strategy).keys()
    return weights(model), trainer.global_step, trainer.callback_metrics["val/loss"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("group", GROUPS)
def test_training_is_unchanged(group, scenario, device):
    options = SCENARIOS[scenario]
    assert_identical(fit(make_callbacks(group), **options), fit([], **options))


@pytest.mark.parametrize("group", GROUPS)
def test_resume(group, device):
    def callbacks():
        return make_callbacks(group) + [package.LastCheckpoint()] * (
            "LastCheckpoint" not in GROUPS[group]
        )

    fit(callbacks(), max_epochs=1, logger=False)
    torch.load("checkpoints/last.ckpt", weights_only=True)
    assert_identical(fit(callbacks(), resume="checkpoints/last.ckpt"), fit([]))


@pytest.mark.parametrize("group", GROUPS)
def test_one_object_serves_a_second_trainer_and_can_be_sent_to_a_spawned_rank(group):
    callbacks = pickle.loads(pickle.dumps(make_callbacks(group)))
    assert_identical(fit(callbacks), fit(callbacks))


def every_group(manual):
    return fit([], manual=manual), {g: fit(make_callbacks(g), manual=manual) for g in GROUPS}


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True])
def test_two_ranks(manual):
    (plain, first), (_, second) = on_two_ranks(every_group, manual)
    for group in GROUPS:
        assert_identical(first[group], plain)
        assert_identical(second[group][0]["head.weight"], plain[0]["head.weight"])
