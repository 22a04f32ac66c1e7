"""An exponential moving average of the weights."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lit_optim import internals
from lit_optim.callbacks.base import Callback, log_metrics, put_first
from lit_optim.errors import require


class EMA(WeightAveraging, Callback):
    """Lightning's weight averaging, with a warm-up and an average in at least float32.

    Validation, every other callback's validation hooks, a checkpoint's `state_dict` and the model
    after `fit` all have the average, or the live weights until it starts. Logs `ema/decay`.

    Args:
        decay: The share of the average that each optimizer step keeps.
        warmup: Cap the decay of update n at (1 + n) / (10 + n), so that the average forgets the
            initial weights however short the run.
        start_step: The first optimizer step to average.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = True, start_step: int = 0) -> None:
        require(0 <= decay < 1, f"EMA: decay must be in [0, 1), not {decay}.")
        super().__init__()
        self.decay = decay
        self.warmup = warmup
        self.start_step = start_step
        self.updates = 0
        self._live: list[Tensor] = []  # set aside while the model holds the average

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        put_first(trainer, self)
        self._average_model = None  # made once the model is complete
        self._live = []
        self.updates = self._latest_update_step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A checkpoint is restored before the model moves to its device.
        self._average(pl_module).to(pl_module.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._restore_live(pl_module)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step <= max(self._latest_update_step, self.start_step):
            return
        self._latest_update_step = trainer.global_step
        n, self.updates = self.updates, self.updates + 1
        decay = 0.0 if n == 0 else min(self.decay, (1 + n) / (10 + n) if self.warmup else 1)
        # `AveragedModel.update_parameters` would read its counter from the device twice a step.
        averages, targets = [], []
        average_model = self._average(pl_module)
        for average, live in zip(_tensors(average_model), _tensors(pl_module), strict=True):
            if n and average.is_floating_point():
                averages.append(average)
                targets.append(live.to(average.dtype))
            else:
                average.copy_(live)
        if averages:
            torch._foreach_lerp_(averages, targets, 1 - decay)
        if internals.is_log_step(trainer):
            log_metrics(trainer, {"ema/decay": decay})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_average(pl_module)

    def on_validation_epoch_start(self, *_: Any) -> None:
        """The average goes in earlier, and stays until training needs the live weights."""

    def on_validation_epoch_end(self, *_: Any) -> None:
        """See `on_validation_epoch_start`."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_live(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_average(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._restore_live(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates": self.updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.updates = state_dict["updates"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self.updates or self._average_model is None:
            return
        if installed := bool(self._live):
            self._restore_live(pl_module)
            live = pl_module.state_dict()
            checkpoint["state_dict"] = {
                key: value.clone() if isinstance(value, Tensor) else value
                for key, value in live.items()
            }
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if installed:
            self._install_average(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and "averaging_state" in checkpoint:
            self._average(pl_module)
            super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def _average(self, pl_module: LightningModule) -> nn.Module:
        if self._average_model is None:
            # Lightning's own `setup` fails on a `pytorch_lightning` module.
            self._average_model = AveragedModel(pl_module, pl_module.device, use_buffers=True)
            for tensor in _tensors(self._average_model):
                if tensor.dtype in (torch.float16, torch.bfloat16):
                    tensor.data = tensor.data.float()
        return self._average_model.module

    @torch.no_grad()
    def _install_average(self, pl_module: LightningModule) -> None:
        if self.updates and self._average_model is not None and not self._live:
            tensors = _tensors(pl_module)
            self._live = [tensor.clone() for tensor in tensors]
            torch._foreach_copy_(tensors, _tensors(self._average_model.module))

    @torch.no_grad()
    def _restore_live(self, pl_module: LightningModule) -> None:
        if self._live:
            torch._foreach_copy_(_tensors(pl_module), self._live)
            self._live = []


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
