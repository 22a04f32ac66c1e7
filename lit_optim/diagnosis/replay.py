"""A failed step in a file, and running it again in another process."""

import collections
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import fsspec
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_optim.diagnosis.nonfinite import Cause, RecordedStep, find_cause
from lit_optim.errors import InputError, require
from lit_optim.namespaces import trainer_class_for
from lit_optim.patching import Patches
from lit_optim.training import checkpoints


def save(path: str, trainer: Trainer, steps: Sequence[RecordedStep]) -> None:
    """As plain data, so that loading it runs no code."""
    record = {
        "state_dict": trainer.lightning_module.state_dict(),
        "precision": trainer.precision,
        "accelerator": trainer.strategy.root_device.type,
        "steps": [{"args": _encode(args), "random_state": state} for args, state in steps],
    }
    with fsspec.open(path, "wb", auto_mkdir=True) as file:
        torch.save(record, file)


def replay(path: str, model: LightningModule, **trainer_options: Any) -> Cause | None:
    record = checkpoints.load(path)
    require("steps" in record, f"{path} is a checkpoint, not a step that NaNGuard saved.")
    options = {"precision": record["precision"], "accelerator": record["accelerator"], "devices": 1}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    datamodule = trainer_options.pop("datamodule", None)
    trainer = trainer_class_for(model)(
        **options | quiet | trainer_options, max_steps=1, limit_val_batches=0
    )
    trainer.callbacks = []
    found = []

    def instead_of_an_epoch(_: Any) -> None:
        model.load_state_dict(record["state_dict"])
        steps = [
            RecordedStep(_decode(step["args"], model.device), step["random_state"])
            for step in record["steps"]
        ]
        found.append(find_cause(trainer, steps))
        raise StopIteration

    Patches().wrap(trainer.fit_loop, "advance", instead_of_an_epoch)
    trainer.fit(model, None if datamodule else range(1), datamodule=datamodule)
    return found[0]


def _encode(item: Any) -> Any:
    """Each container becomes `(kind, content)`."""
    if isinstance(item, Tensor):
        return item.detach().to("cpu", copy=True)  # a view would save all that it is a view of
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, np.ndarray | np.generic) and item.dtype != object:
        return ("array", (item.tolist(), item.dtype.str))
    if isinstance(item, Mapping):
        return ("dict", {key: _encode(value) for key, value in item.items()})
    name = f"{type(item).__module__}:{type(item).__name__}"
    if fields := getattr(item, "_fields", None) or getattr(item, "__dataclass_fields__", None):
        kind = "namedtuple" if isinstance(item, tuple) else "dataclass"
        return (kind, (name, {field: _encode(getattr(item, field)) for field in fields}))
    if isinstance(item, list | tuple):
        return ("list" if isinstance(item, list) else "tuple", [_encode(value) for value in item])
    return ("unsupported", name)


def _decode(item: Any, device: torch.device) -> Any:
    if not isinstance(item, tuple):
        return item.to(device) if isinstance(item, Tensor) else item
    kind, content = item
    if kind == "unsupported":
        raise InputError(f"The batch held a {content}, which cannot be saved as plain data.")
    if kind == "array":
        return np.array(*content)
    if kind == "dict":
        return {key: _decode(value, device) for key, value in content.items()}
    if kind in ("list", "tuple"):
        values = [_decode(value, device) for value in content]
        return values if kind == "list" else tuple(values)

    # The batch's own class is used only if it is imported already. None of its code runs here.
    module, _, name = content[0].partition(":")
    fields = {field: _decode(value, device) for field, value in content[1].items()}
    known: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if kind == "namedtuple":
        known = known if hasattr(known, "_fields") else collections.namedtuple(name, fields)
        return tuple.__new__(known, fields.values())
    if not (isinstance(known, type) and dataclasses.is_dataclass(known)):
        return SimpleNamespace(**fields)
    batch = object.__new__(known)
    for field, value in fields.items():
        object.__setattr__(batch, field, value)
    return batch
