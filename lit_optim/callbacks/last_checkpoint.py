"""`last.ckpt`: always whole, always the newest, and saved when the run is told to stop."""

import os
import signal
import threading
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_optim import internals
from lit_optim.callbacks.base import Checkpoint, run_folder, say
from lit_optim.errors import require_positive
from lit_optim.hardware.randomness import get_random_state, set_random_state
from lit_optim.training.checkpoints import replacing
from lit_optim.training.ranks import gather


class LastCheckpoint(Checkpoint):
    """Keeps `checkpoints/last.ckpt` in the run's folder, with every rank's random state.

    It saves after the first step, after each validation, at the end, and by the count and the
    clock below; only ever between optimizer steps. Ctrl-C and SIGTERM let the step finish, save,
    and stop the run. A second Ctrl-C stops it at once.

    Args:
        every_n_steps: Save at multiples of this optimizer step.
        every_sec: Save when the previous save is this old.
    """

    def __init__(self, every_n_steps: int | None = 5000, every_sec: float | None = 300.0) -> None:
        require_positive(every_n_steps=every_n_steps, every_sec=every_sec)
        self.every_n_steps = every_n_steps
        self.every_sec = every_sec
        self.path = ""
        self._handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.path = f"{run_folder(trainer)}/checkpoints/last.ckpt"
            self._random_states: list[dict[str, Any]] = []
            self._saved_batches: int | None = None
            self._signal = 0
            self._due = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_rank < len(self._random_states):
            set_random_state(trainer.strategy.root_device, self._random_states[trainer.global_rank])
            internals.restart_loader_of_resumed_epoch(trainer)
        self._saved_time = time.monotonic()
        self._step = trainer.global_step
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._request_stop)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if internals.accumulating(trainer):
            return
        previous, self._step = self._step, trainer.global_step
        every = self.every_n_steps
        counted = every is not None and self._step // every > previous // every
        self._due |= counted or self._saved_batches is None
        if not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._due = True
            if not internals.accumulating(trainer) and not trainer.is_last_batch:
                self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Resumed from an epoch's last batch, Lightning miscounts epochs. From here it does not.
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved_batches != internals.batches_done(trainer):
            self._save(trainer)
        self._restore_handlers()

    def on_exception(self, *_: Any) -> None:
        self._restore_handlers()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = get_random_state(trainer.strategy.root_device)
        checkpoint["callbacks"][self.state_key] = {"random": gather(trainer, state)}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        internals.close_finished_epoch(trainer, checkpoint)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._random_states = state_dict["random"]

    def _request_stop(self, number: int, frame: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        os.write(2, b"\nStopping once this step is done and saved. Ctrl-C stops at once.\n")

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _save_if_due(self, trainer: Trainer) -> None:
        stale = self.every_sec is not None and time.monotonic() > self._saved_time + self.every_sec
        stop = self._signal
        if trainer.world_size > 1:  # clocks and signals differ between ranks
            flags = torch.tensor([stale, stop], device=trainer.strategy.root_device)
            stale, stop = trainer.strategy.reduce(flags, reduce_op="max").tolist()
        if self._due or stale or stop:
            self._save(trainer)
        if stop:
            say(trainer, f"Stopped at step {trainer.global_step}, saved to {self.path}")
            raise SystemExit(128 + stop)

    def _save(self, trainer: Trainer) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with replacing(self.path, trainer.is_global_zero) as partial:
                trainer.save_checkpoint(partial, weights_only=False)
            trainer.strategy.barrier()
        self._due = False
        self._saved_batches = internals.batches_done(trainer)
        self._saved_time = time.monotonic()
