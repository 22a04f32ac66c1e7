"""Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`."""

import importlib
from typing import Any

from lit_optim.errors import require


def kinds(item: Any) -> set[str]:
    """The names of an object's classes, which `isinstance` would tie to one namespace."""
    return {kind.__name__ for kind in type(item).__mro__}


def trainer_class_for(model: Any) -> Any:
    require("LightningModule" in kinds(model), f"A {type(model).__name__} is no LightningModule.")
    base = next(kind for kind in type(model).__mro__[::-1] if kind.__name__ == "LightningModule")
    return importlib.import_module(base.__module__.removesuffix(".core.module")).Trainer
