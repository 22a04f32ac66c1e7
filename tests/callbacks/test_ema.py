import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_optim.callbacks import EMA
from tests.helpers import Hooks, Regressor, assert_identical, loader, make_trainer, weights


def trajectory(**options):
    steps = []
    watch = Hooks(on_train_batch_end=lambda _, module, *__: steps.append(weights(module)))
    make_trainer(watch, **options).fit(Regressor(), loader())
    return steps


def averaged(steps, decay, warmup=True):
    average = {key: value.float() for key, value in steps[0].items()}
    for n, live in enumerate(steps[1:], 1):
        keep = min(decay, (1 + n) / (10 + n)) if warmup else decay
        average = {key: keep * average[key] + (1 - keep) * live[key].float() for key in live}
    return average


@pytest.mark.parametrize("ema_first", [True, False])
def test_every_validation_hook_and_the_checkpoint_see_the_average(ema_first, device):
    steps, seen = trajectory(), []
    hooks = ("start", "epoch_start", "batch_end", "epoch_end", "end")
    watch = Hooks(
        **{f"on_validation_{h}": lambda _, m, *__: seen.append(weights(m)) for h in hooks}
    )
    model, saver = Regressor(), ModelCheckpoint(save_on_train_epoch_end=False)
    callbacks = [EMA(0.9), watch] if ema_first else [watch, EMA(0.9)]
    make_trainer(*callbacks, saver).fit(model, loader(), loader(8))
    checkpoint = torch.load(saver.best_model_path, weights_only=True)
    assert len(seen) == 5
    for state in (*seen, weights(model), checkpoint["state_dict"]):
        torch.testing.assert_close(state, averaged(steps, 0.9), check_device=False)
    assert_identical(checkpoint["current_model_state"], steps[-1])


def test_live_weights_stay_until_the_start_step():
    model = Regressor()
    make_trainer(EMA(start_step=100)).fit(model, loader(), loader(8))
    assert_identical(weights(model), trajectory()[-1])


def test_the_average_moves_in_true_half_precision():
    trainer = make_trainer(EMA(0.999, warmup=False), precision="bf16-true")
    trainer.fit(Regressor(), loader())
    trainer.save_checkpoint("a.ckpt")
    expected = averaged(trajectory(precision="bf16-true"), 0.999, warmup=False)
    torch.testing.assert_close(torch.load("a.ckpt")["state_dict"], expected)


def test_a_crash_in_validation_saves_the_two_sets_the_right_way_round():
    def crash(trainer, *_):
        trainer.save_checkpoint("a.ckpt")
        raise RuntimeError("crash")

    model = Regressor()
    with pytest.raises(RuntimeError, match="crash"):
        make_trainer(EMA(0.9), Hooks(on_validation_batch_end=crash)).fit(model, loader(), loader())
    checkpoint, steps = torch.load("a.ckpt"), trajectory()
    torch.testing.assert_close(checkpoint["state_dict"], averaged(steps, 0.9))
    assert_identical(checkpoint["current_model_state"], steps[-1])
    assert_identical(weights(model), steps[-1])


def test_a_restored_average_follows_the_model_to_its_device():
    ema, model, trainer = EMA(), Regressor(), make_trainer()
    ema.on_fit_start(trainer, model)
    ema.on_fit_start(trainer, model.to("meta"))
    assert all(weight.is_meta for weight in ema._average(model).parameters())
