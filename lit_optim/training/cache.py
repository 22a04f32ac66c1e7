"""The user's cache folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from lit_optim.training.checkpoints import replacing


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lit_optim"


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
