"""Make PyTorch Lightning training runs fast, and prove that they are still right."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_optim.generation.api import generate
    from lit_optim.tuning.api import tune

__all__ = ["generate", "tune"]
_HOMES = {"generate": "lit_optim.generation.api", "tune": "lit_optim.tuning.api"}


def __getattr__(name: str) -> Any:
    """Every Trainer imports this package for its entry point, so nothing is loaded until used."""
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_optim' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
