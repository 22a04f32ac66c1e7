"""The batch sizes that a run's data and its Trainer's settings allow."""

import math

from lightning.pytorch import Trainer

from lit_optim.errors import require
from lit_optim.trial.sizing import Split


def divisors(trainer: Trainer, effective: int, most: int) -> list[int]:
    """The sizes up to `most` at which accumulation can make up the effective batch."""
    per_rank, rest = divmod(effective, trainer.world_size)
    require(
        not rest,
        f"BatchSizeFinder: an effective batch of {effective} cannot be shared equally by "
        f"{trainer.world_size} ranks.",
    )
    return [size for size in range(1, most + 1) if per_rank % size == 0]


def allowed_sizes(trainer: Trainer, split: Split, cap: int, effective: int | None) -> list[int]:
    most = min(cap, split.samples)
    if split.name == "val":
        limit = trainer.limit_val_batches
        if split.drops_last or isinstance(limit, int) or limit < 1:  # the size picks the samples
            most = min(most, split.configured or most)
        return list(range(1, max(1, int(most)) + 1))

    interval, limit = trainer.val_check_interval, trainer.limit_train_batches
    used = split.samples * (limit if isinstance(limit, float) else 1)
    counted = isinstance(interval, int) and trainer.check_val_every_n_epoch and not effective
    most = max(1, int(min(most, used / (interval if counted else 1))))
    sizes = divisors(trainer, effective, most) if effective else list(range(1, most + 1))
    if split.drops_last or math.isinf(split.samples):
        return sizes
    # A last batch of one sample breaks BatchNorm, and any `squeeze()`.
    return [size for size in sizes if split.samples % size != 1 or size == split.configured]
