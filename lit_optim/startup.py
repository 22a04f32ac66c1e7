"""Starting a command sooner."""

import atexit
import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """While torch and Lightning load, the garbage collector takes seconds and frees nothing."""
    if "torch" in sys.modules or not gc.isenabled():  # a program of the user's own is running
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()  # later collections skip these objects too
        atexit.register(gc.unfreeze)  # or extension modules report leaks
        gc.enable()
