import pickle

import pytest
import torch

from lit_optim.callbacks import Compile, ThroughputLogger
from lit_optim.errors import InputError
from tests.helpers import Regressor, assert_identical, fitted, loader, make_trainer, weights


class Logging(Regressor):
    def forward(self, x):
        y = self.net(x)
        self.log("mean", y.mean())
        return y

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()


@pytest.mark.parametrize("model_class", [Regressor, Logging])
def test_compiles_a_bare_sequential_and_a_forward_that_logs(model_class):
    plain = model_class()
    make_trainer().fit(plain, loader())
    model, callback = model_class(), Compile(backend="aot_eager")
    trainer = make_trainer(callback, ThroughputLogger())
    trainer.fit(model, loader(), loader(20))
    assert trainer.callback_metrics["compile/graphs"] >= 1
    assert trainer.callback_metrics["compile/seconds"] > 0
    assert callback.recompilations == 0
    assert ("mean" in trainer.callback_metrics) == (model_class is Logging)
    assert_identical(weights(model), weights(plain))
    assert weights(pickle.loads(pickle.dumps(model))).keys() == weights(plain).keys()


def test_a_new_shape_is_reported():
    callback = Compile(backend="eager", dynamic=False)
    make_trainer(callback).fit(Regressor(), loader(20))
    assert (callback.graphs, callback.recompilations) == (2, 1)


@pytest.mark.parametrize("options", [{"devices": ["cuda"]}, {"start_step": 8}])
def test_waits_for_its_device_and_step(options):
    callback = Compile(backend="eager", **options)
    make_trainer(callback).fit(Regressor(), loader())
    assert callback.graphs == 0


def test_a_method_can_be_named_and_replay_waits_for_a_gpu():
    model, callback = Regressor(), Compile(["loss"], backend="aot_eager", replay="net")
    assert_identical(fitted(model, callback), fitted(Regressor()))
    assert callback.graphs == 1 and "loss" not in vars(model)


@pytest.mark.gpu
@pytest.mark.parametrize("modules", [[], None])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_replayed_module_trains_the_same(modules, precision):
    def fit(*callbacks):
        model, calls = Regressor(), []
        model.net.insert(1, torch.nn.BatchNorm1d(16))
        model.net[0].register_forward_hook(torch.compiler.disable(lambda *_: calls.append(1)))
        options = {"precision": precision, "accumulate_grad_batches": 2, "max_epochs": 5}
        data = {"train": loader(60), "val": loader(8), "accelerator": "cuda"}
        return fitted(model, *callbacks, ThroughputLogger(), **data | options), len(calls)

    replayed, calls = fit(Compile(modules, backend="eager", replay="net"))
    plain, plain_calls = fit()
    torch.testing.assert_close(replayed, plain)
    assert calls < plain_calls / 2


def test_an_unknown_module_is_named():
    with pytest.raises(InputError, match=r"no submodule 'nett'.*\['net'\]"):
        make_trainer(Compile(["nett"])).fit(Regressor(), loader())


@pytest.mark.slow
def test_falls_back_without_a_compiler(capsys):
    trainer = make_trainer(Compile())
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-c++",), "force_disable_caches": True}):
        trainer.fit(Regressor(), loader())
    assert trainer.global_step == 8
    assert capsys.readouterr().out.count("training uncompiled") == 1


@pytest.mark.slow
def test_inductor_gives_the_same_weights():
    plain, model = Regressor(dropout=0), Regressor(dropout=0)
    make_trainer().fit(plain, loader())
    trainer = make_trainer(Compile(), ThroughputLogger())
    trainer.fit(model, loader())
    assert trainer.callback_metrics["compile/graphs"] == 1
    assert trainer.callback_metrics["throughput/mfu"] > 0
    torch.testing.assert_close(weights(model), weights(plain))
