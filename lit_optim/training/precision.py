"""The Trainer's precision: what a model can use, and float16's loss scaler."""

import torch
from lightning.pytorch import Trainer

from lit_optim.errors import require


def require_float32_inputs(trainer: Trainer, what: str) -> None:
    """Refuse a precision that would cast the batch."""
    require(
        trainer.precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"{what} need float32, so precision {trainer.precision} cannot be used. "
        "Choose 32-true, bf16-mixed or 16-mixed.",
    )


def loss_scaler(trainer: Trainer) -> torch.amp.GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def reset_scaler(trainer: Trainer, scale: float | None = None) -> None:
    """Make the scaler forget an unfinished step, and take `scale` if that is given."""
    if scaler := loss_scaler(trainer):
        scaler.scale(torch.ones((), device=trainer.strategy.root_device))  # it starts lazily
        scaler.update(scale or scaler.get_scale())
