"""Counting the tensors that are alive, on any device."""

import gc
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor


class Growth(NamedTuple):
    tensors: float
    size_bytes: float
    graphs: float


class Census:
    def __init__(self, step: int) -> None:
        self.step = step
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) is Tensor]
        tensors = [t for t in tensors if t.layout == torch.strided and not t.is_nested]
        self.shapes = Counter(tuple(tensor.shape) for tensor in tensors)
        storages = [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]
        size = sum({id(storage): storage.nbytes() for storage in storages}.values())
        self.totals = Growth(len(tensors), size, sum(t.grad_fn is not None for t in tensors))

    def per_step_since(self, before: "Census") -> Growth:
        steps = self.step - before.step
        return Growth(*((a - b) / steps for a, b in zip(self.totals, before.totals, strict=True)))

    def most_added_shape(self, before: "Census") -> tuple[int, ...]:
        return (self.shapes - before.shapes).most_common(1)[0][0]
