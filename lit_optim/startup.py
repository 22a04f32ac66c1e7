"""Starting and ending a command sooner."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """While torch and Lightning load, the garbage collector takes seconds and frees nothing."""
    if "torch" in sys.modules or not gc.isenabled():  # a program of the user's own is running
        return importlib.import_module(name)
    atexit.unregister(_prepare_exit)  # a command may import in two stages
    atexit.register(_prepare_exit)  # before the libraries' handlers, so it runs after them
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()  # later collections skip these objects too
        gc.enable()


def _prepare_exit() -> None:
    """Freeing the frozen objects takes seconds, and matters only if they may hold an open file."""
    files = [
        x
        for x in gc.get_objects()
        if issubclass(type(x), io.BufferedWriter | io.BufferedRandom | io.TextIOWrapper)
    ]
    unfinished = False
    for file in files:
        with contextlib.suppress(ValueError, OSError):  # it is closed, or for reading
            file.flush()  # the collector may close a file before it empties its buffer
            unfinished |= file.writable() and file.fileno() > 2
    if unfinished:
        gc.unfreeze()
    else:  # extension modules would list them as leaks; Python's own errors still show
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
