"""Looking into batches of any form: tensors, dicts, dataclasses, tuples, lists of named pairs."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

IGNORED_LABEL = -100  # the default `ignore_index` of torch's losses


class BatchCount(NamedTuple):
    """`tokens` may be a tensor on the device. `slots` counts real tokens and padding together."""

    samples: int
    tokens: int | Tensor = 0
    slots: int = 0


def named_tensors(batch: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """Every tensor in the batch, with the nearest key or field name above it."""
    if isinstance(batch, Tensor):
        return [(name, batch)]
    if isinstance(batch, list | tuple):
        if hasattr(batch, "_fields"):
            items: Any = zip(batch._fields, batch, strict=True)
        elif len(batch) == 2 and isinstance(batch[0], str):
            items = [batch]
        else:
            items = [(name, item) for item in batch]
    elif isinstance(batch, Mapping):
        items = batch.items()
    elif hasattr(batch, "__dataclass_fields__"):
        items = [(field, getattr(batch, field)) for field in batch.__dataclass_fields__]
    else:
        return []
    found = []
    for key, item in items:
        if isinstance(item, Tensor):
            found.append((str(key), item))
        else:
            found += named_tensors(item, str(key))
    return found


def count_batch(tensors: list[tuple[str, Tensor]]) -> BatchCount:
    """Samples from the first tensor's first axis; tokens from a mask, or else from the labels."""
    samples = next((tensor.shape[0] for _, tensor in tensors if tensor.ndim), 0)
    sequences = []
    for name, tensor in tensors:
        if tensor.ndim != 2:
            continue
        if name == "attention_mask" or (name == "mask" and tensor.dtype == torch.bool):
            return BatchCount(tensor.shape[0], tensor.count_nonzero(), tensor.numel())
        if name.endswith("padding_mask"):  # torch's convention: True marks padding
            return BatchCount(tensor.shape[0], (tensor == 0).sum(), tensor.numel())
        if tensor.dtype == torch.long:
            sequences.append((name, tensor))
    labels = next((tensor for name, tensor in sequences if name == "labels"), None)
    if labels is None and len(sequences) == 2 and sequences[0][1].shape == sequences[1][1].shape:
        labels = sequences[1][1]
    if labels is not None and len(sequences) > 1:
        return BatchCount(samples, (labels != IGNORED_LABEL).sum(), labels.numel())
    ids = next((tensor for name, tensor in sequences if name == "input_ids"), None)
    return BatchCount(samples) if ids is None else BatchCount(samples, ids.numel(), ids.numel())


def with_own_containers(batch: Any) -> Any:
    """The same tensors in new containers, which a step's `pop` or assignment does not reach."""
    if type(batch) in (list, tuple):
        return type(batch)(map(with_own_containers, batch))
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch)
        copied.update({key: with_own_containers(value) for key, value in batch.items()})
        return copied
    return copy.copy(batch) if hasattr(batch, "__dataclass_fields__") else batch


def copied(batch: Any, device: torch.device | None = None) -> Any:
    """With tensors of its own, as a step may change its batch in place."""
    return apply_to_collection(batch, Tensor, lambda x: x.to(device, copy=True), allow_frozen=True)


def versions(batch: Any) -> list[int]:
    """They differ after any of the batch's tensors has been changed in place."""
    return [tensor._version for _, tensor in named_tensors(batch) if not tensor.is_inference()]
