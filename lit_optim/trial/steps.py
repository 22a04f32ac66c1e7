"""Real steps of a Trainer that is about to fit, after which it is as it was."""

import contextlib
import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from lit_optim import internals
from lit_optim.hardware import memory
from lit_optim.hardware.device import clock
from lit_optim.patching import Patches
from lit_optim.training.batches import copied
from lit_optim.training.precision import reset_scaler
from lit_optim.training.ranks import alone, gather
from lit_optim.trial.feeds import TooFewSamples
from lit_optim.trial.sizing import Split
from lit_optim.trial.snapshot import Snapshot

OUT_OF_MEMORY, TOO_FEW = "out of memory", "too few samples"
# Fast steps are repeated for this long. A slow one is timed from its first run.
TIMING_SEC, SLOW_STEP_SEC = 0.05, 1.0
PRETENDED_EPOCH_BATCHES = 10_000
HOOKS_INSIDE_A_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


@dataclass
class Trial:
    """One batch size's result, the same on every rank."""

    size: int
    memory_bytes: int = 0
    rates: list[float] = field(default_factory=list)  # samples/s on one rank, from each timing
    failure: str | None = None
    took_sec: float = 0.0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates) if self.rates else 0.0


@contextlib.contextmanager
def rehearsal(
    trainer: Trainer, splits: list[Split], effective: int | None
) -> Iterator["Rehearsal"]:
    """Call it just before the strategy is set up: the model is whole, and not yet wrapped."""
    strategy = trainer.strategy
    trainer.precision_plugin.convert_module(trainer.lightning_module)
    strategy.model_to_device()
    patches = Patches()
    with Snapshot(trainer, device=strategy.root_device), contextlib.ExitStack() as stack:
        stack.callback(patches.undo)
        for callback, hook in itertools.product(trainer.callbacks, HOOKS_INSIDE_A_STEP):  # type: ignore[attr-defined]
            patches.wrap(callback, hook, lambda *_: None)
        trainer.loggers = [_MuteLogger(logger) for logger in trainer.loggers]
        trainer.accumulate_grad_batches = 1
        for split in splits:
            internals.pretend_loaded(trainer, split.name, split.loaders, PRETENDED_EPOCH_BATCHES)
        strategy.setup_optimizers(trainer)
        # They may be objects that the real run gets too, as LightningCLI's are.
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        stack.enter_context(Snapshot(*trainer.optimizers, *schedulers, parameters=False))
        yield Rehearsal(trainer, effective, patches)
    memory.release(strategy.root_device)


class _MuteLogger(DummyLogger):
    """Records nothing, and knows the real logger's folders."""

    def __init__(self, real: Any) -> None:
        super().__init__()
        self._real = real

    log_dir = property(lambda self: self._real.log_dir)
    save_dir = property(lambda self: self._real.save_dir)
    root_dir = property(lambda self: self._real.root_dir)


class Rehearsal:
    """Runs trials. Each rank steps by itself, so one that fails leaves no other waiting.

    Args:
        effective: Samples per rank and optimizer step, if accumulation is to hold that constant.
    """

    def __init__(self, trainer: Trainer, effective: int | None, patches: Patches) -> None:
        self.trainer = trainer
        self.effective = effective
        self.device = trainer.strategy.root_device
        self.error: Exception | None = None  # the latest that was not about memory
        self._indices = itertools.count()
        self._has_stepped = False
        self._tried: set[tuple[str, int]] = set()
        module = trainer.lightning_module
        self._trainable = [(p, p.requires_grad) for p in module.parameters()]

        # What the real run holds besides: DDP's buckets, accumulated gradients, an average.
        averages = sum(hasattr(c, "should_update") for c in trainer.callbacks)  # type: ignore[attr-defined]
        copies = (trainer.world_size > 1) + bool(effective) + averages
        sizes = (
            p.nbytes
            for p, wanted in self._trainable
            if wanted and not torch.nn.parameter.is_lazy(p)
        )
        gradient_bytes = sum(sizes)
        self.reserved_bytes = copies * gradient_bytes
        self._sync_sec = self._time_all_reduce(gradient_bytes) if trainer.world_size > 1 else 0.0

        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            internals.call_module(trainer, hook)
        patches.wrap(trainer.precision_plugin, "post_backward", self._note_backward_end)

        memory.release(self.device)
        self.idle_bytes = memory.used(self.device)
        self._free_bytes = memory.free(self.device, trainer.num_devices)
        self.free_bytes = min(gather(trainer, self._free_bytes))

    def limit_bytes(self, headroom: float) -> float:
        """The most that a trial may hold, on the rank that has least."""
        return min(gather(self.trainer, self.idle_bytes + (1 - headroom) * self._free_bytes))

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Validation trials go in here, with the optimizer's state still in memory."""
        self.trainer.validating = True
        self.trainer.lightning_module.zero_grad()
        for hook in ("model_eval", "start", "epoch_start"):
            internals.call_module(self.trainer, f"on_validation_{hook}")
        with torch.no_grad():
            yield

    def run(self, split: Split, size: int, timed: bool) -> Trial:
        """A step on the longest batch for its memory. Then, if `timed`, typical ones for a rate.

        A size that has run before is only timed.
        """
        start, trial = time.perf_counter(), Trial(size)
        again = (split.name, size) in self._tried
        self._tried.add((split.name, size))
        if not again:
            memory.release(self.device)
        room = self._free_bytes - (memory.used(self.device) - self.idle_bytes)
        try:
            with split.setting.at(size), alone(self.trainer):
                if again:
                    trial.rates = [
                        self._rate(split, [feed.draw(size)[1] for feed in split.feeds], size)
                    ]
                else:
                    self._measure(split, trial, timed, max(0, room))
        except Exception as error:
            trial.failure = self._recover(error)
        trial.took_sec = time.perf_counter() - start

        trials = gather(self.trainer, trial)
        return Trial(
            size,
            max(other.memory_bytes for other in trials),
            min(other.rates for other in trials),
            next((other.failure for other in trials if other.failure), None),
            max(other.took_sec for other in trials),
        )

    def _measure(self, split: Split, trial: Trial, timed: bool, room: int) -> None:
        longest, typical = zip(*(feed.draw(trial.size) for feed in split.feeds), strict=True)
        step = self._step(split)
        with memory.Peak(self.device) as peak, memory.failing_past(self.device, room):
            if not self._has_stepped:
                step(longest, trial.size)  # makes the optimizer's state
                self._has_stepped = True
            seconds = step(longest, trial.size)
        trial.memory_bytes = peak.bytes + self.reserved_bytes
        if timed and (seconds < SLOW_STEP_SEC or longest[0] is not typical[0]):
            trial.rates = [self._rate(split, typical, trial.size)]
        else:
            trial.rates = [trial.size / seconds]

    def _rate(self, split: Split, batches: Sequence[Any], size: int) -> float:
        seconds: list[float] = []
        start = time.perf_counter()
        while not seconds or time.perf_counter() - start < TIMING_SEC:
            seconds.append(self._step(split)(batches, size))
        return size / statistics.median_low(seconds)

    def _step(self, split: Split) -> Callable[[Sequence[Any], int], float]:
        return self._train if split.name == "train" else self._validate

    def _train(self, batches: Sequence[Any], size: int) -> float:
        """Seconds per batch, of which the optimizer's part is spread over the accumulation."""
        batch = copied(batches[0])
        for config in self.trainer.lr_scheduler_configs:  # or a module may step past their end
            config.scheduler.last_epoch = 0
        reset_scaler(self.trainer, 1.0)  # an overflow would skip the optimizer
        start = self._backward_end = clock(self.device)
        internals.run_training_batch(self.trainer, batch, next(self._indices))
        end = clock(self.device) + self._sync_sec
        share = min(1.0, size / self.effective) if self.effective else 1.0
        return self._backward_end - start + share * (end - self._backward_end)

    def _validate(self, batches: Sequence[Any], size: int) -> float:
        batches = copied(batches)
        start = clock(self.device)
        for index, batch in enumerate(batches):
            internals.run_validation_batch(self.trainer, batch, index if len(batches) > 1 else None)
        return (clock(self.device) - start) / len(batches)

    def _note_backward_end(self, inner: Callable[..., Any], *args: Any) -> Any:
        if self.effective:
            self._backward_end = clock(self.device)
        return inner(*args)

    def _recover(self, error: Exception) -> str:
        for parameter, wanted in self._trainable:  # the step may have toggled an optimizer
            parameter.grad, parameter.requires_grad = None, wanted
        for optimizer in [] if self._has_stepped else self.trainer.optimizers:
            optimizer.state.clear()
        if memory.is_out_of_memory(error):
            return OUT_OF_MEMORY
        if isinstance(error, TooFewSamples):
            return TOO_FEW
        traceback.clear_frames(error.__traceback__)
        self.error = error
        return f"{type(error).__name__}: {error}".partition("\n")[0]

    def _time_all_reduce(self, size_bytes: int) -> float:
        """From one bucket of DDP's default size, or less."""
        bucket = torch.zeros(min(size_bytes, 25 * 2**20) // 4 + 1, device=self.device)
        seconds = []
        for _ in range(3):
            start = clock(self.device)
            torch.distributed.all_reduce(bucket)
            seconds.append(clock(self.device) - start)
        return min(seconds) * max(1, size_bytes / bucket.nbytes)
