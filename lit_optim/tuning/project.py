"""What is tuned, and the callbacks that apply a choice of settings to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_optim.callbacks import BatchSizeFinder, Compile, Speedups

# `precision`, `compile` (Compile's arguments), `batch_size`, `effective_batch_size` (on one rank),
# and the arguments of Speedups.
Settings = dict[str, Any]


@dataclass
class Project:
    """A run that has not started: `trainer_class(**trainer).fit(model, **data)`."""

    model: LightningModule
    data: dict[str, Any]
    trainer: dict[str, Any]
    trainer_class: Callable[..., Trainer]


def as_list(items: Any) -> list[Any]:
    """Lightning takes nothing, one item or a list."""
    return list(items) if isinstance(items, list | tuple) else [] if items is None else [items]


def callback_specs(settings: Settings, ranks: int) -> list[tuple[type, dict[str, Any]]]:
    """Each callback's class and arguments."""
    rest = {key: value for key, value in settings.items() if key != "precision"}
    specs: list[tuple[type, dict[str, Any]]] = []
    if size := rest.pop("batch_size", None):
        effective = ranks * rest.pop("effective_batch_size")
        specs.append(
            (BatchSizeFinder, {"sizes": {"train": size}, "effective_batch_size": effective})
        )
    if (arguments := rest.pop("compile", None)) is not None:
        specs.append((Compile, arguments))
    return [(Speedups, rest), *specs] if rest else specs
