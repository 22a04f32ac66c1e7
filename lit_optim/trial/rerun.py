"""Doing a running fit's steps again, without a trace and without an update."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lit_optim import internals
from lit_optim.patching import Patches
from lit_optim.training.batches import with_own_containers
from lit_optim.training.ranks import alone
from lit_optim.trial.snapshot import Snapshot


@contextlib.contextmanager
def rerun(
    trainer: Trainer,
    backward: Callable[..., None],
    at_update: Callable[[Optimizer], None] = lambda _: None,
) -> Iterator[Callable[..., None]]:
    """Gives a function that takes `training_step`'s arguments, and does forward and backward.

    `backward` gets each loss, with any arguments of `manual_backward`. `at_update` is called in
    place of a step that the module takes under manual optimization.
    """
    module = trainer.lightning_module
    manual = not module.automatic_optimization
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    roots = [module, *trainer.optimizers, *schedulers] if manual else [module]

    def update(_: Any, optimizer: Optimizer, closure: Callable[[], Any], **__: Any) -> None:
        closure()
        at_update(optimizer)

    @torch.enable_grad()
    def step(*args: Any) -> None:
        with trainer.precision_plugin.train_step_context():
            output = internals.call_module(trainer, "training_step", *with_own_containers(args))
        loss = output["loss"] if isinstance(output, dict) and not manual else output
        if not manual and loss is not None:
            backward(loss)

    def manual_backward(_: Any, loss: Tensor, __: Any, *args: Any, **kwargs: Any) -> None:
        backward(loss, *args, **kwargs)

    patches = Patches()
    with Snapshot(*roots, device=trainer.strategy.root_device), alone(trainer):
        try:
            internals.around_logging(patches, trainer, lambda *_, **__: None)
            patches.wrap(trainer.strategy, "backward", manual_backward)
            patches.wrap(trainer.strategy, "optimizer_step", update)
            module.zero_grad()
            yield step
        finally:
            patches.undo()
