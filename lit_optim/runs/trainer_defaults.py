"""The Trainer arguments that a command fills in or corrects for this machine."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_optim.callbacks import LastCheckpoint
from lit_optim.hardware.device import default_device, usable_precision
from lit_optim.runs.arguments import run_folder
from lit_optim.training.checkpoints import StreamingIO

WHOLE = ("DDPStrategy", "ShardedDDP")  # strategies whose checkpoint is one plain file


def trainer_overrides(
    config: dict[str, Any], command: str, ckpt_path: str | None
) -> dict[str, Any]:
    """`config` holds the Trainer's arguments, with its callbacks already built."""
    overrides = {"callbacks": _callbacks(config)}
    if config["logger"] in (None, True) and not config["barebones"]:
        overrides["logger"] = _logger(config, ckpt_path if command == "fit" else None)
    strategy = config["strategy"]
    if not config["plugins"] and (strategy in ("auto", "ddp") or type(strategy).__name__ in WHOLE):
        overrides["plugins"] = [StreamingIO()]
    device = torch.device("cpu") if config["accelerator"] == "cpu" else default_device()
    asked = str(config["precision"])
    if (precision := usable_precision(asked, device)) != asked:
        rank_zero_info(f"This {device.type} has no fast {asked}, so the run uses {precision}.")
        overrides["precision"] = precision
    return overrides


def _callbacks(config: dict[str, Any]) -> Any:
    given = config["callbacks"] or []
    callbacks = list(given) if isinstance(given, list) else [given]
    if config["barebones"]:
        return callbacks
    # The plain bar, unlike Rich's, also shows in a log file.
    for switch, family, default in (
        ("enable_progress_bar", ProgressBar, TQDMProgressBar),
        ("enable_checkpointing", Checkpoint, LastCheckpoint),
    ):
        if config[switch] is False:
            callbacks = [callback for callback in callbacks if not isinstance(callback, family)]
        elif not any(isinstance(c, default if family is Checkpoint else family) for c in callbacks):
            callbacks.append(default())
    return callbacks


def _logger(config: dict[str, Any], ckpt_path: str | None) -> Any:
    """A new run folder, or the old one when a run goes on from its own `last.ckpt`."""
    root = str(config["default_root_dir"] or Path.cwd())
    version = None
    if ckpt_path and Path(ckpt_path).name == "last.ckpt":
        run = run_folder(ckpt_path)
        if run.parent.name == "lightning_logs" and (
            config["default_root_dir"] is None or run.parent.parent == Path(root).resolve()
        ):
            root, version = str(run.parent.parent), run.name
    return TensorBoardLogger(root, version=version, default_hp_metric=False)
