"""The FLOPs of each training batch, counted on a few batches and scaled for the rest."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lit_optim.hardware.flops import FlopCounter

# A batch is counted afresh when its size falls in a new bucket; buckets are this factor apart.
BUCKET_RATIO = 1.15


class StepFlops:
    def __init__(self) -> None:
        self.per_element: dict[int, float] = {}
        self.uncounted: set[str] = set()
        self.counter: FlopCounter | None = None
        self._hooks: list[Any] = []
        self._elements = 1
        self._bucket = 0

    def begin(self, elements: int, optimizers: Sequence[Optimizer]) -> None:
        """Start a batch whose tensors hold this many elements."""
        if self.counter is not None:  # the previous batch was skipped
            self.cancel()
        if elements != self._elements:
            self._elements = max(1, elements)
            self._bucket = round(math.log(self._elements, BUCKET_RATIO))
        if self._bucket not in self.per_element:
            self.counter = FlopCounter().__enter__()
            self._hooks = [
                optimizer.register_step_post_hook(lambda *_: self.pause(False))
                for optimizer in optimizers
            ]

    def pause(self, paused: bool = True) -> None:
        """An optimizer's own matmuls are not the model's work."""
        if self.counter is not None:
            self.counter.paused = paused

    def end(self) -> float:
        if (counter := self.counter) is not None:
            self.cancel()
            self.uncounted |= counter.uncounted
            counted = counter.flops / self._elements
            nearest = min(self.per_element, key=lambda b: abs(b - self._bucket), default=None)
            # CUDA graphs hide their operators: a count that collapses is not believed.
            if nearest is not None and counted < self.per_element[nearest] / 4:
                counted = self.per_element[nearest]
            self.per_element[self._bucket] = counted
        return self.per_element[self._bucket] * self._elements

    def cancel(self) -> None:
        if self.counter is not None:
            self.counter.__exit__(None, None, None)
            self.counter = None
            for hook in self._hooks:
                hook.remove()
            self._hooks = []
