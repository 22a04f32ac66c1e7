import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_optim.callbacks import LastCheckpoint
from tests.helpers import Hooks, Regressor, loader, make_trainer, on_two_ranks


def saved_step():
    return torch.load("checkpoints/last.ckpt", weights_only=True)["global_step"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"every_n_steps": 3}, [1, 1, 3, 3, 3, 6, 6]), ({"every_sec": 1e-9}, [1, 2, 3, 4, 5, 6, 7])],
)
def test_saves_by_count_and_by_time(options, expected):
    seen = []
    watch = Hooks(on_train_batch_start=lambda _, __, b, index: index and seen.append(saved_step()))
    make_trainer(watch, LastCheckpoint(**options)).fit(Regressor(), loader())
    assert seen == expected
    assert saved_step() == 8


def test_stays_newest_beside_a_stalled_monitor_in_a_reused_folder():
    for epochs in (2, 3):
        worst = ModelCheckpoint(monitor="val/loss", mode="max")
        trainer = make_trainer(worst, LastCheckpoint(), max_epochs=epochs)
        trainer.fit(Regressor(), loader(), loader())
        assert saved_step() == 8 * epochs
    assert [path.name for path in Path("checkpoints").glob("last*")] == ["last.ckpt"]


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    make_trainer(LastCheckpoint()).fit(Regressor(), loader())

    def full_disk(path, **_):
        Path(path).write_bytes(b"half")
        raise OSError("No space left")

    trainer = make_trainer(LastCheckpoint())
    monkeypatch.setattr(trainer, "save_checkpoint", full_disk)
    with pytest.raises(OSError, match="No space"):
        trainer.fit(Regressor(), loader())
    assert saved_step() == 8


def stopped_by(number):
    def send(trainer, module, batch, index):
        if index == 3 and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(number)

    before = signal.getsignal(signal.SIGINT)
    trainer = make_trainer(
        Hooks(on_train_batch_start=send), LastCheckpoint(), accumulate_grad_batches=3
    )
    with pytest.raises(SystemExit) as stop:
        trainer.fit(Regressor(), loader(256))
    assert signal.getsignal(signal.SIGINT) is before
    return stop.value.code, saved_step()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_optimizer_step(number):
    assert stopped_by(number) == (128 + number, 2)


def test_a_signal_to_one_rank_stops_all():
    assert on_two_ranks(stopped_by, signal.SIGTERM) == [(143, 2)] * 2
