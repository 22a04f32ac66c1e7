"""Float16's loss scaler."""

import torch
from lightning.pytorch import Trainer


def loss_scaler(trainer: Trainer) -> torch.amp.GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def reset_scaler(trainer: Trainer, scale: float | None = None) -> None:
    """Make the scaler forget an unfinished step, and take `scale` if that is given."""
    if scaler := loss_scaler(trainer):
        scaler.scale(torch.ones((), device=trainer.strategy.root_device))  # it starts lazily
        scaler.update(scale or scaler.get_scale())
