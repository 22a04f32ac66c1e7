"""What the callbacks share."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from tqdm import tqdm

from lit_optim import internals
from lit_optim.errors import InputError

if TYPE_CHECKING:
    Callback = pl.Callback
    Checkpoint = pl.callbacks.Checkpoint
else:

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both namespaces accept."""

    class Checkpoint(pl.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint):
        """A callback that the Trainers of both namespaces run last."""


def log_metrics(trainer: pl.Trainer, metrics: Mapping[str, float], step: int | None = None) -> None:
    """Send values to the loggers and to `trainer.callback_metrics`.

    `self.log` would cost tens of microseconds on every later step, and copy to the device.
    """
    values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu")
    trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), internals.log_step(trainer) if step is None else step)


def last_log_step(trainer: pl.Trainer) -> int:
    """The x-axis value of the final batch, once training has ended."""
    return max(0, internals.log_step(trainer) - 1)


def tensorboards(trainer: pl.Trainer) -> Iterator[Any]:
    """The TensorBoard writers of this run, on rank zero."""
    for logger in trainer.loggers:
        if trainer.is_global_zero and type(logger).__name__ == "TensorBoardLogger":
            yield logger.experiment  # type: ignore[attr-defined]


def log_text(trainer: pl.Trainer, tag: str, text: str) -> None:
    """As a code block, which TensorBoard does not read as Markdown."""
    block = "\n".join(f"    {line}" for line in text.splitlines())
    for board in tensorboards(trainer):
        board.add_text(tag, block, internals.log_step(trainer))


def say(trainer: pl.Trainer, message: str) -> None:
    """Print once across ranks, above any progress bar."""
    if trainer.is_global_zero:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def submodule(model: torch.nn.Module, name: str, asker: str) -> torch.nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        children = [child for child, _ in model.named_children()]
        raise InputError(
            f"{asker}: the model has no submodule {name!r}. Its children are {children}."
        ) from error


def put_first(trainer: pl.Trainer, callback: pl.Callback) -> None:
    """Run `callback` before the others, from the next hook on."""
    others = [other for other in trainer.callbacks if other is not callback]  # type: ignore[attr-defined]
    trainer.callbacks = [callback, *others]  # type: ignore[attr-defined]


def run_folder(trainer: pl.Trainer) -> str:
    """The folder that holds Lightning's own `checkpoints`. Every rank must call this."""
    folder = trainer.default_root_dir
    if (logger := trainer.logger) is not None:
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        folder = f"{logger.save_dir or folder}/{logger.name}/{version}"
    return trainer.strategy.broadcast(folder)
