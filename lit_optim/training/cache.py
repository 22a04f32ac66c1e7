"""The user's cache folder."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock
from torch import nn

from lit_optim.training.checkpoints import replacing


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lit_optim"


def weights_digest(model: nn.Module, settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for weight in model.parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def cached_file(name: str, write: Callable[[BinaryIO], None]) -> Path:
    """One process writes it while the others wait. It gets its name only once it is whole."""
    path = cache_folder() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with replacing(str(path)) as partial, Path(partial).open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
    return path
