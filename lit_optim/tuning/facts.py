"""What the run as it stands reveals about which levers can apply."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lit_optim.callbacks import BatchSizeFinder, Compile
from lit_optim.callbacks.speedups import can_fetch_batches, can_fuse
from lit_optim.diagnosis.module_calls import ModuleCalls
from lit_optim.hardware import memory
from lit_optim.hardware.compiler import compiled_so_far
from lit_optim.hardware.device import device_name, has_fast_bfloat16
from lit_optim.hardware.flops import FlopCounter
from lit_optim.trial.feeds import is_plain
from lit_optim.trial.sizing import BATCH_SIZE_NAMES, Setting
from lit_optim.trial.snapshot import Snapshot
from lit_optim.tuning.probe import dropout_rates

REPEATED_CALLS = 4


@dataclass
class Facts:
    device: str  # its type
    machine: str
    ranks: int
    fast_bfloat16: bool
    cores: int  # for each rank
    threads: int
    memory_bytes: int  # that a process can have
    precision: str | None  # None if a plugin sets it
    planned_samples: float  # for each rank, in the whole run
    max_time_sec: float
    batch_size: int | None  # None if it cannot be changed
    accumulation: int
    found_sizes: dict[str, int] | None  # by the run's own BatchSizeFinder
    num_workers: int | None  # None if it cannot be changed
    pinned: bool
    fusable: bool
    compiled: bool
    keeps_freed_memory: bool
    convolves: bool
    attends: bool
    drops_out: bool
    holds_tensors: bool  # its data set can be indexed a batch at a time
    repeated_modules: list[str]
    blocks: list[str]
    left_out: list[str]  # callbacks that trials do not run
    same_shapes: bool = False


class Survey(FlopCounter):
    """Notes the operators and the module calls of what runs inside it."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root
        self.operators: set[str] = set()
        self.calls: Counter[str] = Counter()

    def __enter__(self) -> "Survey":
        self._watch = ModuleCalls(self.root)
        self._watch.listeners.append(self)
        return super().__enter__()

    def __exit__(self, *args: Any) -> None:
        self._watch.close()
        super().__exit__(*args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(str(func))
        return func(*args, **(kwargs or {}))

    def module_starts(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[name] += 1

    def module_returns(self, name: str, module: nn.Module) -> None:
        pass


def gather_facts(trainer: Trainer, survey: Survey, batches: int, **known: Any) -> Facts:
    """`survey` has seen so many `batches`."""
    module, device, loader = (
        trainer.lightning_module,
        trainer.strategy.root_device,
        trainer.train_dataloader,
    )
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    finder = next((c for c in callbacks if isinstance(c, BatchSizeFinder)), None)
    scheduled = any(hasattr(callback, "get_accumulate_grad_batches") for callback in callbacks)
    size = (
        loader.batch_sampler.batch_size
        if loader is not None and is_plain(loader)
        else Setting(trainer, *BATCH_SIZE_NAMES).get()
    )
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    repeated = [
        name
        for name, part in module.named_modules()
        if survey.calls[name] >= REPEATED_CALLS * batches and 4 * _size(part) >= _size(module)
    ]
    return Facts(
        device=device.type,
        machine=device_name(device),
        fast_bfloat16=has_fast_bfloat16(device),
        cores=max(1, cores // known.pop("local_ranks")),
        threads=torch.get_num_threads(),
        memory_bytes=memory.used(device) + memory.free(device),
        batch_size=size if module.automatic_optimization and not (finder or scheduled) else None,
        accumulation=trainer.accumulate_grad_batches,
        found_sizes={k: v for k, v in finder.sizes.items() if k == "train"} if finder else None,
        num_workers=_workers(trainer),
        pinned=getattr(loader, "pin_memory", True),
        fusable=any(map(can_fuse, trainer.optimizers)),
        compiled=any(isinstance(c, Compile) and c.applies_to(device) for c in callbacks)
        or bool(compiled_so_far()[0]),
        keeps_freed_memory=not memory.could_keep_freed_memory(),
        convolves=any(
            isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in module.modules()
        ),
        attends=any("attention" in operator for operator in survey.operators),
        drops_out=any(True for _ in dropout_rates(module)),
        holds_tensors=can_fetch_batches(loader),
        repeated_modules=[n for n in repeated if not any(n.startswith(f"{m}.") for m in repeated)],
        blocks=_blocks(module),
        **known,
    )


def planned_batches(trainer: Trainer, ranks: int) -> float:
    """On each of the real run's ranks."""
    epochs, steps = (
        math.inf if n in (None, -1) else n for n in (trainer.max_epochs, trainer.max_steps)
    )
    return min(
        epochs * trainer.num_training_batches / ranks, steps * trainer.accumulate_grad_batches
    )


def _workers(trainer: Trainer) -> int | None:
    """Workers would repeat a stream's samples, or a data set's own random numbers each epoch."""
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader):
        return Setting(trainer, "num_workers").get()
    with Snapshot(loader.dataset) as contents:
        unsafe = isinstance(loader.dataset, IterableDataset) or contents.generators
    return None if unsafe or _reads_an_open_file() else loader.num_workers


def _reads_an_open_file() -> bool:
    """Forked workers would share its position, and read each other's samples."""
    process = psutil.Process()
    files = [file for file in process.open_files() if getattr(file, "position", 0)]
    read = {file.path for file in files if file.mode not in ("w", "a")}
    return bool(read and read - {mapped.path for mapped in process.memory_maps()})


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _blocks(root: nn.Module) -> list[str]:
    """The largest stack of like layers. Recomputing BatchNorm would count its batches twice."""
    stacks = [
        (_size(stack), [f"{name}.{child}" for child, _ in stack.named_children()])
        for name, stack in root.named_modules()
        if isinstance(stack, nn.ModuleList | nn.Sequential)
        and len(stack) > 1
        and len({type(block) for block in stack}) == 1
        and not any(getattr(part, "track_running_stats", False) for part in stack.modules())
    ]
    return max(stacks, default=(0, []))[1]
