"""Errors that the user can fix. The command line prints them without a traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the remedy."""


class TrainingStopped(RuntimeError):
    """A guard ended the run. The message says why, and how to go on."""


def require(condition: bool, message: str) -> None:
    """Refuse bad input where it enters."""
    if not condition:
        raise InputError(message)


def require_positive(**values: float | None) -> None:
    """Refuse any named value that is zero, negative or NaN. `None` means "not set" and passes."""
    for name, value in values.items():
        require(value is None or value > 0, f"{name} must be positive, not {value}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that belongs to one of this package's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        raise InputError(
            f"{library} is not installed. Run `pip install {library}`, or "
            f"`pip install '.[{extra}]'` in a clone of lit_optim."
        ) from error
