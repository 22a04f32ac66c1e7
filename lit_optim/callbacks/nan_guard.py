"""Keeping non-finite losses and gradients away from the weights."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_optim import internals
from lit_optim.callbacks.base import Callback, log_metrics, run_folder, say
from lit_optim.diagnosis import replay
from lit_optim.diagnosis.nonfinite import Cause, RecordedStep, find_cause
from lit_optim.errors import TrainingStopped, require, require_positive
from lit_optim.hardware.randomness import get_random_state
from lit_optim.patching import Patches
from lit_optim.training.batches import with_own_containers
from lit_optim.training.precision import loss_scaler, reset_scaler
from lit_optim.training.ranks import gather
from lit_optim.training.running_state import RunningState, has_running_state

MAX_RECORDED_BATCHES = 1024  # of one optimizer step


class _SkipStep(Exception):
    """Leaves `optimizer.step` from inside its closure, before anything is updated."""


class NaNGuard(Callback):
    """Skips, on all ranks, each optimizer step whose loss or gradient is not finite.

    Buffers and metrics are put back too. The first few such steps are run
    again to name the module at fault, and are saved under `nan_guard/` for `NaNGuard.replay`.
    The check reads one value from the device at each optimizer step.

    Logs `nan_guard/skipped_steps`, the run's total, at each event.

    Args:
        patience: Stop the fit at this many skipped steps in a row.
        max_saved: Examine and save this many steps. Each file holds a copy of the weights.
    """

    def __init__(self, patience: int = 10, max_saved: int = 3) -> None:
        require_positive(patience=patience)
        require(max_saved >= 0, f"NaNGuard: max_saved cannot be {max_saved}.")
        self.patience = patience
        self.max_saved = max_saved
        self.skipped_steps = 0
        self.saved: list[str] = []  # by this rank
        self.cause: Cause | None = None  # the latest, from any rank
        self._patches = Patches()
        self._hooks: list[Any] = []

    @staticmethod
    def replay(path: str, model: LightningModule, **trainer_options: Any) -> Cause | None:
        """Give `model` the saved weights, and run the saved step again with its random state.

        Returns where the first non-finite value arose. `datamodule` goes to `fit`, and any other
        option, such as `precision`, to the Trainer.
        """
        return replay.replay(path, model, **trainer_options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.skipped_steps, self.saved, self.cause = 0, [], None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._folder = f"{run_folder(trainer)}/nan_guard"
        self._device = trainer.strategy.root_device
        self._owners = list(filter(has_running_state, pl_module.modules()))
        self._in_a_row: Counter[int] = Counter()  # by optimizer
        self._losses: list[Tensor] = []
        self._stepped, self._skipped, self._checking = True, False, True
        self._patches.wrap(trainer.strategy, "training_step", self._record)
        self._patches.wrap(
            trainer.strategy, "optimizer_step", functools.partial(self._step_or_skip, trainer)
        )
        if not pl_module.automatic_optimization:
            check = functools.partial(self._check_unwrapped_step, trainer)
            self._hooks = [each.register_step_pre_hook(check) for each in trainer.optimizers]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._stepped:
            self._stepped = False
            self._steps: list[RecordedStep] = []
            self._before: RunningState | None = RunningState(self._stateful(trainer))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._losses.append(loss.detach().float().sum().to(self._device))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._must_skip(trainer, optimizer):
            raise _SkipStep

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._skipped:
            return
        self._skipped = False
        self._restore(trainer)
        self.skipped_steps += 1
        log_metrics(trainer, {"nan_guard/skipped_steps": self.skipped_steps})
        message = f"NaNGuard: skipped step {trainer.global_step}, whose {self._what} was not finite"
        if len(self.saved) < self.max_saved:
            say(trainer, f"{message}{self._examine(trainer)}")
        elif str(self.skipped_steps).rstrip("0") in ("1", "3"):  # ever more rarely
            say(trainer, f"{message}. That makes {self.skipped_steps}.")
        if max(self._in_a_row.values()) >= self.patience:
            raise TrainingStopped(
                f"NaNGuard: {self.patience} steps in a row were not finite"
                f"{f', {self.cause}' if self.cause else ''}. None of them changed the weights. "
                "Check the data, lower the learning rate, or clip the gradients."
                + (f" NaNGuard.replay runs one again: {self.saved[-1]}" if self.saved else "")
            )

    def on_train_end(self, *_: Any) -> None:
        self._patches.undo()
        while self._hooks:
            self._hooks.pop().remove()
        self._steps, self._before, self._owners = [], None, []

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_steps = state_dict["skipped_steps"]

    def _record(self, inner: Callable[..., Any], *args: Any) -> Any:
        step = RecordedStep(with_own_containers(args), get_random_state(self._device))
        output = inner(*args)
        if len(self._steps) < MAX_RECORDED_BATCHES:
            self._steps.append(step)
        return output

    def _step_or_skip(
        self, trainer: Trainer, inner: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._checking = False
        try:
            return inner(*args, **kwargs)
        except _SkipStep:
            reset_scaler(trainer)
            return None
        finally:
            self._checking = True

    def _check_unwrapped_step(self, trainer: Trainer, optimizer: Optimizer, *_: Any) -> None:
        """Lightning has no part in such a step. Without gradients it does nothing."""
        if self._checking:
            self._must_skip(trainer, optimizer)

    def _must_skip(self, trainer: Trainer, optimizer: Optimizer) -> bool:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        losses, self._losses, self._stepped = self._losses, [], True
        norm = torch.nn.utils.get_total_norm(dense).float().to(self._device)
        values = torch.stack([norm, *losses])
        if trainer.world_size > 1:
            pair = torch.stack([norm, values[1:].sum()])
            values = trainer.strategy.reduce(pair, reduce_op="sum")
        gradient_ok, *losses_ok = map(math.isfinite, values.tolist())
        # The scaler skips an overflow by itself. Once the scale is down to 1, it was no overflow.
        if all(losses_ok) and not gradient_ok and (scaler := loss_scaler(trainer)):
            gradient_ok = scaler.get_scale() > 1
        if gradient_ok and all(losses_ok):
            self._in_a_row[id(optimizer)] = 0
            return False
        self._in_a_row[id(optimizer)] += 1
        self._skipped, self._what = True, "gradient" if all(losses_ok) else "loss"
        for parameter in parameters:
            parameter.grad = None
        self._restore(trainer)
        return True

    def _stateful(self, trainer: Trainer) -> list[Any]:
        return [*self._owners, *internals.epoch_accumulators(trainer)]

    def _restore(self, trainer: Trainer) -> None:
        if self._before:
            self._before.restore(self._stateful(trainer))

    def _examine(self, trainer: Trainer) -> str:
        path = f"{self._folder}/step_{trainer.global_step}_rank_{trainer.global_rank}.pt"
        cause, self._checking = None, False
        self.saved.append(path)
        try:
            replay.save(path, trainer, self._steps)
            cause = find_cause(trainer, self._steps)
            note = f"Saved to {path}"
        except Exception as error:  # the run is safe, and must not end over its diagnosis
            note = f"It could not be examined: {error}"
        self._checking = True
        reports = gather(trainer, (cause, note))
        self.cause, note = next((report for report in reports if report[0]), reports[0])
        return f", {self.cause}. {note}" if self.cause else f". {note}"
