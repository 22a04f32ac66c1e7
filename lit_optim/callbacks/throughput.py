"""Rates, padding, MFU and ETA."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_optim import internals
from lit_optim.callbacks.base import Callback, last_log_step, log_metrics, say
from lit_optim.callbacks.step_flops import StepFlops
from lit_optim.errors import require_positive
from lit_optim.hardware import device as hardware
from lit_optim.training.batches import BatchCount, count_batch, named_tensors

COUNTS = ("samples", "tokens", "slots", "flops")
BAR_REFRESH_SEC = 1.0
ANNOUNCED_ETA_SEC = 600


class ThroughputLogger(Callback):
    """Logs how fast training goes, and shows loss, rate and ETA in the progress bar.

    It logs after the second batch, at the Trainer's log steps and at the end, and only then waits
    for the device. Rates cover all ranks since the previous log, without validation time.

    Under `throughput/`: `samples_per_sec`, `tokens_per_sec` (padding left out), `padding_fraction`,
    `mfu` (0 to 1), `eta_sec`, and the run's totals `samples` and `tokens`.

    Args:
        count: For unusual batches: returns the number of samples, or a `BatchCount`.
        mfu: Count the FLOPs of a few steps, and log their share of the device's peak.
        peak_flops: One device's peak FLOP/s. By default it is measured with a short matmul.
    """

    def __init__(
        self,
        count: Callable[[Any], int | BatchCount] | None = None,
        mfu: bool = True,
        peak_flops: float | None = None,
    ) -> None:
        require_positive(peak_flops=peak_flops)
        self.count = count
        self.mfu = mfu
        self.peak_flops = peak_flops
        self._reset()

    def _reset(self) -> None:
        self.totals = dict.fromkeys(COUNTS, 0.0)
        self._pending: list[Any] = [0] * len(COUNTS)  # this rank's, not yet in the totals
        self._flops = StepFlops()
        self._batches = 0  # in this process
        self._validation_sec = 0.0
        self._timed_samples = self._timed_sec = 0.0
        self._paces: deque[float] = deque(maxlen=15)  # recent seconds per batch
        self._loss: Any = None
        self._said: set[str] = set()

    @property
    def samples_per_sec(self) -> float | None:
        """The mean rate of the latest fit, without its first batch and its validation."""
        return self._timed_samples / self._timed_sec if self._timed_samples else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._reset()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        self._first_step = trainer.global_step
        if self.mfu:
            dtype = hardware.compute_dtype(trainer.precision)
            self._peak = self.peak_flops or hardware.peak_flops(self._device, dtype)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        tensors = named_tensors(batch)
        count = self.count(batch) if self.count else count_batch(tensors)
        self._count = count if isinstance(count, tuple) else BatchCount(count)
        if self.mfu:
            elements = sum([tensor.numel() for _, tensor in tensors]) or self._count[0]
            self._flops.begin(elements, trainer.optimizers)

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._flops.pause()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        pending = self._pending
        for column, value in enumerate(self._count):
            pending[column] += value
        if self.mfu:
            pending[-1] += self._flops.end()
        self._batches += 1
        self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._batches == 1:  # warm-up: counted in the totals, but not timed
            self._start = self._open_window(trainer)
            self._paced = (self._start, 1)
        elif self._batches == 2 or internals.is_log_step(trainer):
            self._report(trainer)
        elif (now := time.perf_counter() - self._validation_sec) > self._paced[0] + BAR_REFRESH_SEC:
            self._refresh_bar(trainer, now, read_loss=hardware.is_cpu(self._device))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches and trainer.state.fn == "fit":
            self._validation_start = hardware.clock(self._device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches and trainer.state.fn == "fit":
            self._validation_sec += hardware.clock(self._device) - self._validation_start

    def on_train_epoch_end(self, *_: Any) -> None:
        self._flops.cancel()

    def on_exception(self, *_: Any) -> None:
        self._flops.cancel()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches and self._batches > self._window_batches:
            self._report(trainer, last_log_step(trainer))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._collect(trainer)
        state = {"totals": dict(self.totals), "flops": dict(self._flops.per_element)}
        state["uncounted"] = dict.fromkeys(self._flops.uncounted, 0)
        checkpoint["callbacks"][self.state_key] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.totals = state_dict["totals"]
        self._flops.per_element = state_dict["flops"]
        self._flops.uncounted = set(state_dict["uncounted"])

    def _collect(self, trainer: Trainer) -> None:
        """Move every rank's pending counts into the totals."""
        counts = [float(value) for value in self._pending]
        if trainer.world_size > 1:
            local = torch.tensor(counts, dtype=torch.float64, device=trainer.strategy.root_device)
            counts = trainer.strategy.reduce(local, reduce_op="sum").tolist()
        for name, value in zip(COUNTS, counts, strict=True):
            self.totals[name] += value
        self._pending = [0] * len(COUNTS)

    def _open_window(self, trainer: Trainer) -> float:
        self._collect(trainer)
        self._window_totals = dict(self.totals)
        self._window_batches = self._batches
        self._window_start = hardware.clock(self._device) - self._validation_sec
        return self._window_start

    def _report(self, trainer: Trainer, step: int | None = None) -> None:
        before, start, batches = self._window_totals, self._window_start, self._window_batches
        now = self._open_window(trainer)
        seconds = now - start
        samples, tokens, slots, flops = (self.totals[name] - before[name] for name in COUNTS)
        self._timed_samples += samples
        self._timed_sec += seconds
        self._samples_per_batch = samples / (self._batches - batches)

        metrics: dict[str, float] = {}
        if samples:
            metrics |= {"samples_per_sec": samples / seconds, "samples": self.totals["samples"]}
        else:
            self._say_once(trainer, "found no tensor in the batch. Pass `count` to get rates.")
        if tokens or slots:
            metrics |= {"tokens_per_sec": tokens / seconds, "tokens": self.totals["tokens"]}
        if slots:
            metrics["padding_fraction"] = 1 - tokens / slots
        if uncounted := self._flops.uncounted:
            self._say_once(trainer, f"no MFU, as the FLOPs of {min(uncounted)} cannot be counted.")
        elif flops:
            metrics["mfu"] = flops / seconds / (self._peak * trainer.world_size)
        eta = self._refresh_bar(trainer, now, read_loss=True)
        if math.isfinite(eta):
            metrics["eta_sec"] = eta
            if self._batches == 2 and eta > ANNOUNCED_ETA_SEC:
                say(trainer, f"ETA {_duration(eta)}, at {samples / seconds:.3g} samples/s so far.")
        log_metrics(trainer, {f"throughput/{key}": value for key, value in metrics.items()}, step)

    def _refresh_bar(self, trainer: Trainer, now: float, read_loss: bool) -> float:
        """Update the progress bar from the host's clock alone, and return the ETA."""
        then, batches = self._paced
        if self._batches > batches:
            self._paces.append((now - then) / (self._batches - batches))
            self._paced = (now, self._batches)
        pace = statistics.median_low(self._paces)  # blind to a stall, such as compilation
        validation = self._validation_sec / self._batches
        eta = self._batches_left(trainer) * (pace + validation)
        for timer in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(timer, "time_remaining") and (left := timer.time_remaining()) is not None:
                eta = min(eta, max(0.0, left))

        bar: dict[str, Any] = trainer.progress_bar_metrics
        if read_loss and isinstance(self._loss, torch.Tensor) and self._loss.numel() == 1:
            bar["loss"] = self._loss.item() * trainer.accumulate_grad_batches
        if self._samples_per_batch:
            bar["samples/s"] = f"{self._samples_per_batch / pace:,.1f}"
        if math.isfinite(eta):
            bar["eta"] = _duration(eta)
        return eta

    def _batches_left(self, trainer: Trainer) -> float:
        left = math.inf
        if trainer.max_steps > 0:
            if trainer.lightning_module.automatic_optimization:
                left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            elif steps := trainer.global_step - self._first_step:
                left = (trainer.max_steps - trainer.global_step) * self._batches / steps
        if (epochs := trainer.max_epochs or -1) > 0:
            if trainer.current_epoch >= epochs:
                return 0
            planned = (epochs - trainer.current_epoch) * trainer.num_training_batches
            left = min(left, planned - internals.batches_done_this_epoch(trainer))
        return max(0, left)

    def _say_once(self, trainer: Trainer, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(trainer, f"ThroughputLogger: {message}")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
