"""Every use of the Trainer's private attributes, so that a Lightning upgrade is checked here."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer


def batches_done(trainer: Trainer) -> int:
    """Training batches that this rank has been through, over all epochs and resumes."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def batches_done_this_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def accumulating(trainer: Trainer) -> bool:
    """Whether the current batch's gradients wait for more before the optimizer steps."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def log_step(trainer: Trainer) -> int:
    """The x-axis value that Lightning gives to what `self.log` records for the current batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_log_step(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (log_step(trainer) + 1) % every == 0 and not accumulating(trainer)


def is_fitting(module: LightningModule) -> bool:
    return module._trainer is not None and module._trainer.state.fn == "fit"


def close_finished_epoch(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Mark the epoch of a checkpoint from `on_train_epoch_end` as complete, before it is restored.

    Under `max_steps`, Lightning would enter that epoch again and count it twice.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if trainer.max_steps != -1 and epochs["total"]["processed"] > epochs["total"]["completed"]:
        for counts in epochs.values():
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
