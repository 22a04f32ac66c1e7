"""Found batch sizes, kept in the user's cache folder under all that they depend on."""

import contextlib
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_optim.hardware.device import device_name
from lit_optim.training.batches import named_tensors
from lit_optim.training.cache import cache_folder
from lit_optim.trial.sizing import Split


def cache_file(trainer: Trainer, split: Split, free_bytes: int, *options: Any) -> Path:
    module = trainer.lightning_module
    settings = {
        f"{path}.{name}": value
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if isinstance(value, int | float) and not name.startswith("_")
    }
    hyperparameters = {k: v for k, v in module.hparams.items() if isinstance(v, int | str)}
    code = type(module).training_step.__code__
    facts = (
        [type(owner).__qualname__ for owner in (*module.modules(), *trainer.optimizers)],
        [(tuple(p.size()), p.requires_grad) for p in module.parameters()],
        {
            key: value
            for key, value in (settings | hyperparameters).items()
            if "batch_size" not in key
        },
        (code.co_code, code.co_names),
        [[t.shape for _, t in named_tensors(feed.draw(2)[0])] for feed in split.feeds],
        (split.name, trainer.precision, trainer.world_size, torch.__version__),
        (device_name(trainer.strategy.root_device), round(2 * math.log2(1 + free_bytes))),
        options,
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return cache_folder() / "batch_size" / f"{digest[:32]}.json"


def read(file: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return int(json.loads(file.read_text()))
    return None


def write(file: Path, size: int) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs the next run a search
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(size))
