"""The checkpoint format: Lightning's, plus one `lit_optim` entry, in plain data only."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_optim.errors import InputError, require

FORMAT_VERSION = 1
KEY = "lit_optim"
MODEL_BY_STATE = {"residues": "peptide", "compositions": "formula_vae", "tokenizer": "gpt"}


def plain(value: Any) -> Any:
    """`value` with dataclasses and paths replaced by what `weights_only=True` can load."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def settings(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that LightningCLI adds for itself."""
    return {key: value for key, value in hyperparameters.items() if not key.startswith("_")}


def stamp(checkpoint: dict[str, Any], module: LightningModule, **state: Any) -> None:
    """Record the format, the classes that wrote the checkpoint, and the model's own `state`."""
    owners = {"model": module, "data": module.trainer.datamodule}  # type: ignore[attr-defined]
    classes = {
        key: f"{type(owner).__module__}.{type(owner).__qualname__}"
        for key, owner in owners.items()
        if owner is not None
    }
    checkpoint[KEY] = {"format": FORMAT_VERSION, "classes": classes, **state}


def read_stamp(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    require(KEY in checkpoint, "This checkpoint was not written by one of lit_optim's models.")
    version = checkpoint[KEY]["format"]
    require(
        version <= FORMAT_VERSION,
        f"This checkpoint has format {version}, and this lit_optim reads up to {FORMAT_VERSION}. "
        "Upgrade lit_optim.",
    )
    return checkpoint[KEY]


def model_in(checkpoint: Mapping[str, Any]) -> str | None:
    """The folder under `models` that can read the checkpoint without a Trainer."""
    return next(
        (MODEL_BY_STATE[key] for key in read_stamp(checkpoint) if key in MODEL_BY_STATE), None
    )


def require_unchanged(
    checkpoint: Mapping[str, Any], module: LightningModule, names: Iterable[str]
) -> None:
    """Refuse settings that the checkpoint's state would contradict or silently override."""
    stored = checkpoint["hyper_parameters"]
    for name in names:
        require(
            stored[name] == module.hparams[name],
            f"The checkpoint was trained with {name}={stored[name]}, which cannot change to "
            f"{module.hparams[name]}. Leave {name} as it was, or start a new run.",
        )


@contextlib.contextmanager
def replacing(path: str, writer: bool = True, suffix: str = ".partial") -> Iterator[str]:
    """A name to write to, which then becomes `path`. Lightning's move may cross file systems."""
    yield f"{path}{suffix}"
    if writer:
        filesystem, name = fsspec.url_to_fs(path)
        filesystem.mv(f"{name}{suffix}", name)


class StreamingIO(TorchCheckpointIO):
    """Writes straight to the file. Lightning's own first builds the whole of it in memory."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        require(storage_options is None, "Checkpoints take no storage_options.")
        filesystem, _ = fsspec.url_to_fs(str(path))
        filesystem.makedirs(os.path.dirname(path), exist_ok=True)  # noqa: PTH120
        with replacing(str(path)) as partial, filesystem.open(partial, "wb") as file:
            torch.save(checkpoint, file)


def load(path: str, device: str = "cpu") -> dict[str, Any]:
    """Read a checkpoint without running any code from it. For `meta`, no tensor is read."""
    filesystem, name = fsspec.url_to_fs(path)
    require(filesystem.isfile(name), f"There is no checkpoint file at {path}.")
    with filesystem.open(name) as file:
        try:
            checkpoint = torch.load(file, map_location=device, weights_only=True)
        except Exception as error:  # torch raises a different type for each kind of damage
            raise InputError(
                f"Cannot load {path}: it is truncated, is no checkpoint, or holds objects that "
                f"would run code ({type(error).__name__})."
            ) from error
    require(
        isinstance(checkpoint, dict) and "state_dict" in checkpoint,
        f"{path} is not a Lightning checkpoint.",
    )
    return checkpoint
