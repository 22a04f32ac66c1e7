"""The speed levers that the Trainer has no argument for."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from lit_optim.callbacks.base import Callback, submodule
from lit_optim.errors import require, require_positive
from lit_optim.hardware import kernels, memory
from lit_optim.hardware.device import can_pin_for
from lit_optim.patching import Patches
from lit_optim.training.loading import worker_start
from lit_optim.trial.feeds import is_plain, whole_dataset
from lit_optim.trial.sizing import Setting

FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Speedups(Callback):
    """Applies settings for the length of a fit. `tune` measures which of them help.

    Args:
        tf32: Let float32 matmuls on a GPU use TensorFloat-32.
        attention: The kernel for `scaled_dot_product_attention` to prefer.
        fused_optimizer: Use the fused kernels of Adam, AdamW and SGD.
        channels_last: Keep the convolutions' weights, and so their outputs, channels-last.
        fast_dropout: Draw dropout's masks on a CPU with a cheaper generator.
        batched_fetch: Index a TensorDataset once for each batch, not once for each sample.
        num_workers: For loaders of map-style data sets, and any `num_workers` attribute.
        prefetch_factor: Batches that each worker prepares ahead.
        pin_memory: Pin batches, where the device can use that.
        threads: torch's threads on the CPU.
        checkpointing: Names of submodules whose activations are recomputed, not kept.
        keep_freed_memory: Make glibc reuse freed memory. This one lasts until the process ends.
    """

    def __init__(
        self,
        tf32: bool = False,
        attention: Literal["math", "flash", "efficient", "cudnn"] | None = None,
        fused_optimizer: bool = False,
        channels_last: bool = False,
        fast_dropout: bool = False,
        batched_fetch: bool = False,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        threads: int | None = None,
        checkpointing: list[str] | None = None,
        keep_freed_memory: bool = False,
    ) -> None:
        require_positive(threads=threads, prefetch_factor=prefetch_factor)
        require((num_workers or 0) >= 0, f"num_workers cannot be {num_workers}.")
        kinds = list(kernels.ATTENTION_KERNELS)
        require(
            attention in (None, *kinds), f"attention must be one of {kinds}, not {attention!r}."
        )
        self.tf32 = tf32
        self.attention = attention
        self.fused_optimizer = fused_optimizer
        self.channels_last = channels_last
        self.fast_dropout = fast_dropout
        self.batched_fetch = batched_fetch
        self.num_workers = num_workers
        self.prefetch_factor = prefetch_factor
        self.pin_memory = pin_memory
        self.threads = threads
        self.checkpointing = checkpointing
        self.keep_freed_memory = keep_freed_memory
        self._undo: contextlib.ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._undo, patches = contextlib.ExitStack(), Patches()
        self._undo.callback(patches.undo)
        if self.keep_freed_memory:
            memory.keep_freed_memory()
        if self.threads:
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
        if self.tf32:
            self._undo.enter_context(kernels.tf32_matmuls())
        if self.fast_dropout:
            self._undo.enter_context(kernels.cheap_dropout_masks())
        if self.attention:
            self._undo.enter_context(kernels.preferring_attention(self.attention))
        if self.num_workers is not None:
            self._undo.enter_context(Setting(trainer, "num_workers").at(self.num_workers))
        pin = self.pin_memory and can_pin_for(trainer.strategy.root_device)
        patches.wrap(trainer.strategy, "process_dataloader", functools.partial(self._loader, pin))
        # By then the model is whole, and DDP has not yet laid out its buckets.
        patches.notify(trainer.strategy, "setup", lambda: self._adapt_model(pl_module, patches))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            if self.fused_optimizer and can_fuse(optimizer):
                for group in optimizer.param_groups:
                    group.update(fused=True, foreach=None)
            _match_state_to_parameters(optimizer)

    def on_fit_end(self, *_: Any) -> None:
        if self._undo:
            self._undo.close()
        self._undo = None

    def on_exception(self, *_: Any) -> None:
        self.on_fit_end()

    def _adapt_model(self, model: LightningModule, patches: Patches) -> None:
        assert self._undo is not None
        if self.channels_last:
            _lay_out(model, torch.channels_last)
            self._undo.callback(_lay_out, model, torch.contiguous_format)
        for name in self.checkpointing or []:
            patches.wrap(submodule(model, name, "Speedups"), "forward", _recomputed)

    def _loader(self, pin: bool, inner: Callable[[Any], Any], loader: Any) -> Any:
        if isinstance(loader, DataLoader):
            # Each worker would read the whole of a stream that does not share itself out.
            keep = self.num_workers is None or isinstance(loader.dataset, IterableDataset)
            workers = loader.num_workers if keep else self.num_workers
            changes: dict[str, Any] = {
                "num_workers": workers,
                "pin_memory": pin or loader.pin_memory,
                "prefetch_factor": (self.prefetch_factor or loader.prefetch_factor or 2)
                if workers
                else None,
                "persistent_workers": bool(workers and loader.persistent_workers),
            }
            if self.batched_fetch and can_fetch_batches(loader):
                changes |= {"dataset": _fetching_batches(loader.dataset), "collate_fn": list}
            forking = workers and not keep and loader.multiprocessing_context is None
            if forking or any(getattr(loader, name) != value for name, value in changes.items()):
                loader = copy.copy(loader)
                vars(loader).update(changes, _iterator=None)
            if forking:
                loader.multiprocessing_context = worker_start()
        return inner(loader)


def can_fuse(optimizer: Optimizer) -> bool:
    return type(optimizer) in FUSABLE and not any(
        group.get("fused") or group.get("differentiable") for group in optimizer.param_groups
    )


def can_fetch_batches(loader: Any) -> bool:
    if not is_plain(loader) or loader.collate_fn is not default_collate:
        return False
    return type(whole_dataset(loader.dataset)) is TensorDataset


def _fetching_batches(dataset: Any) -> Any:
    dataset = copy.copy(dataset)
    if type(dataset) is Subset:
        dataset.dataset = _fetching_batches(dataset.dataset)
    else:
        dataset.__getitems__ = functools.partial(_rows, dataset)
    return dataset


def _rows(dataset: TensorDataset, keys: list[int]) -> list[torch.Tensor]:
    index = torch.from_numpy(np.asarray(keys)) % len(dataset)
    return [
        tensor.index_select(0, index.to(tensor.device)).contiguous() for tensor in dataset.tensors
    ]


def _match_state_to_parameters(optimizer: Optimizer) -> None:
    """Fused kernels assume this, and a checkpoint's state may have another layout or device."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else []:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if name == "step":
                    state[name] = value.to(parameter.device, torch.float32)
                elif value is not None and value.stride() != parameter.stride():
                    state[name] = torch.empty_like(parameter).copy_(value)


def _lay_out(model: LightningModule, layout: torch.memory_format) -> None:
    for parameter in model.parameters():
        if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=layout)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
