"""Surviving a batch that does not fit in memory."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_optim import internals
from lit_optim.callbacks.base import Callback, log_metrics, run_folder, say
from lit_optim.callbacks.split_step import Accumulations, SplitStep
from lit_optim.hardware.memory import is_out_of_memory
from lit_optim.patching import Patches
from lit_optim.training.checkpoints import replacing
from lit_optim.training.ranks import StopSignal, alone
from lit_optim.training.splitting import CannotSplit, halves

ADVICE = (
    "Lower the batch size (BatchSizeFinder can choose it), shorten the longest samples, or use "
    "mixed precision or activation checkpointing."
)


class OOMGuard(Callback):
    """Splits a training or evaluation batch that runs out of memory, and goes on.

    The gradient is the same for a loss that is a mean over samples. If the batch cannot be split,
    all ranks stop, with `checkpoints/oom.ckpt` to resume from.

    Under `oom_guard/`, at each event: `split_batches` (this rank's total) and `parts`.

    Args:
        split: For unusual batches: returns two or more `(part, number of samples)` pairs, or
            fewer if the batch is one sample.
    """

    def __init__(self, split: Callable[[Any], list[tuple[Any, int]]] | None = None) -> None:
        self.split = split
        self.split_batches = 0
        self._patches = Patches()
        self._signal: StopSignal | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.split_batches = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._path = f"{run_folder(trainer)}/checkpoints/oom.ckpt"
        self._signal = StopSignal(trainer)
        self._accumulations = Accumulations(pl_module)
        self._running: SplitStep | None = None
        self._reason: str | None = None
        self._updating = False

        def evaluate(inner: Callable[..., Any], batch: Any, *args: Any) -> Any:
            return self._run(trainer, internals.Step(batch, lambda part: inner(part, *args)))

        internals.take_over_training_steps(self._patches, trainer, lambda s: self._run(trainer, s))
        internals.around_logging(self._patches, trainer, self._log)
        for method in ("validation_step", "test_step"):
            self._patches.wrap(trainer.strategy, method, evaluate)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._signal is None:
            self.on_fit_start(trainer, pl_module)

    on_test_start = on_validation_start

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._updating = True

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._updating = False

    def teardown(self, *_: Any, **__: Any) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if (signal := self._close()) is None:
            return
        if is_out_of_memory(exception):
            message = self._explain(trainer, pl_module)
            exception.args = (f"{exception}\n{message}",)
            signal.send(message)
        elif signal.message:
            exception.args = (signal.message,)

    def state_dict(self) -> dict[str, Any]:
        return {"split_batches": self.split_batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.split_batches = state_dict["split_batches"]

    def _run(self, trainer: Trainer, step: internals.Step) -> Any:
        def split(batch: Any, size: int | None) -> list[tuple[Any, int]]:
            return self.split(batch) if self.split else halves(batch, size)

        loader = trainer.train_dataloader if trainer.training else None
        self._running = running = SplitStep(trainer, step, split, self._accumulations)
        try:
            outputs = running.run(step.batch, getattr(loader, "batch_size", None))
        except CannotSplit as reason:
            self._reason = str(reason)
            raise torch.OutOfMemoryError(str(reason.__cause__ or "Out of memory.")) from reason
        finally:
            self._running = None
        if running.parts > 1:
            self._report(trainer, running.parts)
        return outputs

    def _log(self, inner: Callable[..., None], *args: Any, **options: Any) -> None:
        if self._running:
            self._running.log(inner, *args, **options)
        else:
            inner(*args, **options)

    def _report(self, trainer: Trainer, parts: int) -> None:
        self.split_batches += 1
        log_metrics(
            trainer, {"oom_guard/split_batches": self.split_batches, "oom_guard/parts": parts}
        )
        if self.split_batches == 1:
            warnings.warn(
                f"OOMGuard: a batch ran out of memory at step {trainer.global_step} on rank "
                f"{trainer.global_rank}, and was split into {parts} parts. That is exact for a "
                "loss that is a mean over samples. It is not exact for batch statistics, such as "
                "BatchNorm's, or for a loss that couples samples.",
                stacklevel=1,
            )
        elif self.split_batches in (10, 100, 1000):
            say(trainer, f"OOMGuard: {self.split_batches} batches split so far. {ADVICE}")

    def _explain(self, trainer: Trainer, pl_module: LightningModule) -> str:
        manual = trainer.training and not pl_module.automatic_optimization
        reason = self._reason or (
            "a step under manual optimization cannot be repeated"
            if manual
            else "it happened outside a batch's forward and backward passes"
        )
        message = (
            f"OOMGuard: rank {trainer.global_rank} ran out of memory at step "
            f"{trainer.global_step}, and splitting cannot help: {reason}. {ADVICE}"
        )
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return message
        if self._updating and not manual:
            return f"{message} The weights may be half updated, so they are not saved."
        if any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
            return f"{message} Other ranks hold parts of the optimizer, so nothing is saved."
        try:
            suffix = f".partial{trainer.global_rank}"  # several ranks may fail at once
            with alone(trainer), replacing(self._path, suffix=suffix) as partial:
                checkpoint = internals.dump_checkpoint_before_this_step(trainer)
                trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, partial)
        except Exception as error:  # the other ranks must still be told
            return f"{message} No checkpoint could be saved: {error}"
        return f"{message} Resume with ckpt_path={self._path}"

    def _close(self) -> StopSignal | None:
        signal, self._signal = self._signal, None
        if signal:
            signal.close()
            self._accumulations.close()
            self._patches.undo()
        return signal
