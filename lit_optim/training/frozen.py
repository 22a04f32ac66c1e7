"""Models that a LightningModule uses and does not train."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn


class Shared:
    """It escapes checkpoints, optimizers and `train()`, and EMA's copy of its owner shares it."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


@dataclass
class Teacher[ModelT: nn.Module](Shared):
    model: ModelT
