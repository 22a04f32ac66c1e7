"""Every use of the Trainer's private attributes, so that a Lightning upgrade is checked here."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.data import _replace_value_in_saved_args
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader

from lit_optim.patching import Patches


def batches_done(trainer: Trainer) -> int:
    """Training batches that this rank has been through, over all epochs and resumes."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def batches_done_this_epoch(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def accumulating(trainer: Trainer) -> bool:
    """Whether the current batch's gradients wait for more before the optimizer steps."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def log_step(trainer: Trainer) -> int:
    """The x-axis value that Lightning gives to what `self.log` records for the current batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_log_step(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (log_step(trainer) + 1) % every == 0 and not accumulating(trainer)


def is_fitting(module: LightningModule) -> bool:
    return module._trainer is not None and module._trainer.state.fn == "fit"


def close_finished_epoch(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Mark the epoch of a checkpoint from `on_train_epoch_end` as complete, before it is restored.

    Under `max_steps`, Lightning would enter that epoch again and count it twice.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if trainer.max_steps != -1 and epochs["total"]["processed"] > epochs["total"]["completed"]:
        for counts in epochs.values():
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def restart_loader_of_resumed_epoch(trainer: Trainer) -> None:
    """A resumed run opens its loader early. An unbroken one does so as each epoch starts.

    Opening draws random numbers, so do it again at that point, unless it would lose data.
    """
    loop, patches = trainer.fit_loop.epoch_loop, Patches()

    def start(inner: Callable[[Any], None], fetcher: Any) -> None:
        patches.undo()
        stateful = any(hasattr(part, "state_dict") for part in fetcher.combined_loader.flattened)
        fresh = trainer.current_epoch > 0 and not loop.batch_progress.current.ready
        skipped = trainer.fit_loop.is_resuming or loop.restarting
        if fresh and skipped and fetcher.length is not None and not stateful:
            iter(fetcher)
        inner(fetcher)

    patches.wrap(loop, "on_run_start", start)


def dump_checkpoint_before_this_step(trainer: Trainer) -> dict[str, Any]:
    """A checkpoint from which the unfinished optimizer step, if there is one, is done again."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if lost := batches["current"]["completed"] % trainer.accumulate_grad_batches:
        lost *= not (batches["is_last_batch"] and not trainer.training)
    if lost or batches["current"]["ready"] > batches["current"]["completed"]:
        for scope in ("current", "total"):
            batches[scope] = dict.fromkeys(batches[scope], batches[scope]["completed"] - lost)
        batches["is_last_batch"] = False
    return checkpoint


def train_without_end(patches: Patches, trainer: Trainer) -> None:
    """`max_steps` and `max_epochs` keep their values, which a module may read."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        patches.wrap(inspect.getmodule(type(loop)), "_is_max_limit_reached", lambda *_: False)


def callbacks_of_trainer_being_built() -> list[Any]:
    """For an entry point, which Lightning calls with no arguments."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    return list(frame.f_locals["self"].trainer.callbacks) if frame else []


# Data


def data_source(trainer: Trainer, split: str) -> Any:
    """What `fit` gets its loaders from: `instance` is the loader or its owner."""
    loop = trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop
    return loop._data_source


def is_sequential(loaders: CombinedLoader) -> bool:
    return loaders._mode == "sequential"


def initial_hparams(owner: Any) -> Any:
    """The hyperparameters that Lightning gives to loggers. The public property is a copy."""
    return getattr(owner, "_hparams_initial", {})


def record_batch_size(loader: DataLoader, size: int) -> None:
    """Correct the arguments from which Lightning rebuilds a loader to give it another sampler."""
    state = vars(loader)
    if "__pl_saved_args" in state:
        _, state["__pl_saved_args"], state["__pl_saved_kwargs"] = _replace_value_in_saved_args(
            "batch_size",
            size,
            state["__pl_saved_args"],
            dict(state["__pl_saved_kwargs"]),
            state["__pl_saved_default_kwargs"],
            state["__pl_saved_arg_names"],
        )


def pretend_loaded(trainer: Trainer, split: str, loaders: Any, batches: int) -> None:
    """Let the Trainer answer questions about its loaders without starting them."""
    loop: Any = trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop
    loop._combined_loader = loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders)
    if split == "train":
        loop.max_batches = batches
    else:
        loop._max_batches = [batches] * len(loop._combined_loader.flattened)


def around_waiting_for_data(
    patches: Patches, trainer: Trainer, begin: Callable[[], None], end: Callable[[], None]
) -> None:
    """Call `begin` and `end` around each fetch, and around each restart of the loader."""

    loop = trainer.fit_loop.epoch_loop
    patches.notify(loop, "_on_before_fetch", after=begin)
    patches.notify(loop, "_on_after_fetch", before=end)
    patches.notify(loop, "on_run_start", begin, end)


# Steps


def call_module(trainer: Trainer, hook: str, *args: Any) -> Any:
    """Call one of the module's hooks in such a way that it may use `self.log`."""
    return call._call_lightning_module_hook(trainer, hook, *args)


def run_training_batch(trainer: Trainer, batch: Any, index: int) -> None:
    """What the loop does with a fetched batch, without its schedulers and its logging."""
    loop = trainer.fit_loop.epoch_loop
    batch = _transfer(trainer, batch, None)
    call_module(trainer, "on_train_batch_start", batch, index)
    kwargs = loop._build_kwargs(OrderedDict(), batch, index)
    if trainer.lightning_module.automatic_optimization:
        outputs = loop.automatic_optimization.run(trainer.optimizers[0], index, kwargs)
    else:
        outputs = loop.manual_optimization.run(kwargs)
    call_module(trainer, "on_train_batch_end", outputs, batch, index)


def run_validation_batch(trainer: Trainer, batch: Any, loader: int | None) -> None:
    """`loader` is the loader's index, if there are several."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    kwargs = loop._build_kwargs(_transfer(trainer, batch, loader), 0, loader)
    call_module(trainer, "on_validation_batch_start", *kwargs.values())
    args = loop._build_step_args_from_hook_kwargs(kwargs, "validation_step")
    call._call_strategy_hook(trainer, "validation_step", *args)


def _transfer(trainer: Trainer, batch: Any, loader: int | None) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, loader or 0)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=loader or 0)
    trainer._logger_connector.on_batch_start(batch, loader)
    return batch


class Step(NamedTuple):
    """One batch's work in pieces. In training, `forward` gives a dict whose `loss` may be None."""

    batch: Any
    forward: Callable[[Any], Any]
    zero_grad: Callable[[], None] | None = None
    backward: Callable[[Tensor], None] | None = None


def take_over_training_steps(
    patches: Patches, trainer: Trainer, run: Callable[[Step], dict[str, Any]]
) -> None:
    """Under automatic optimization, `run` does each batch's forward and backward passes."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def make_closure(inner: Callable[..., Any], kwargs: Any, *args: Any) -> Any:
        def forward(batch: Any) -> dict[str, Any]:
            result = loop._training_step(OrderedDict(kwargs, batch=batch))
            return {"loss": result.closure_loss, **result.extra}

        def replacement() -> Any:
            outputs = run(step)
            return loop.output_result_cls(outputs.pop("loss"), extra=outputs)

        closure = inner(kwargs, *args)
        if "batch" in kwargs:
            step = Step(kwargs["batch"], forward, closure._zero_grad_fn, closure._backward_fn)
            closure.closure = torch.enable_grad()(replacement)
        return closure

    patches.wrap(loop, "_make_closure", make_closure)


def around_logging(patches: Patches, trainer: Trainer, around: Callable[..., None]) -> None:
    """`self.log` ends in `around(original, hook, name, value, **options)`."""
    fit = trainer.fit_loop.epoch_loop
    for loop in (fit, fit.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop._results, "log", around)


def epoch_accumulators(trainer: Trainer) -> list[Any]:
    """The metrics in which `self.log(on_epoch=True)` sums up the training epoch."""
    return [
        result for result in trainer.fit_loop.epoch_loop._results.values() if result.meta.on_epoch
    ]


def batch_value(metric: Any, replacement: Any = None) -> Any:
    """What Lightning logs for the step when it is given a torchmetrics object."""
    if replacement is not None:
        metric._forward_cache = replacement
    return metric._forward_cache
