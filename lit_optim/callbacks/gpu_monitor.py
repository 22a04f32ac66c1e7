"""GPU and host readings, taken off the training thread."""

import statistics
import threading
import warnings
from collections import defaultdict, deque
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_optim import internals
from lit_optim.callbacks.base import Callback, last_log_step, log_metrics, say
from lit_optim.errors import require_positive
from lit_optim.hardware import sensors

SUSTAINED_READINGS = 60
SUSTAINED_SHARE = 0.9
MAX_UNLOGGED_READINGS = 10_000


class GPUMonitor(Callback):
    """Reads the GPU and the host on a background thread, and logs means at the log steps.

    Under `gpu/`: `utilization` (%), `memory_gib` (reserved by this process), `fragmentation` (the
    share of it stranded in split blocks), `power_w`, `temperature_c`, `energy_wh` (the run's
    total) and `throttled` (share of readings). Under `cpu/`: `utilization` (% of the machine) and
    `memory_gib` (this process). Rank zero logs its device, and every rank can warn.

    Args:
        interval_sec: Time between readings.
        low_utilization: Warn once when nine in ten of 60 readings are below this percentage.
    """

    def __init__(self, interval_sec: float = 1.0, low_utilization: float = 50.0) -> None:
        require_positive(interval_sec=interval_sec)
        self.interval_sec = interval_sec
        self.low_utilization = low_utilization
        self.energy_wh = 0.0
        self._sampler: _Sampler | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.energy_wh = 0.0
            self._warned: set[str] = set()
            self._recent: deque[dict[str, float]] = deque(maxlen=SUSTAINED_READINGS)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gpu = sensors.gpu_sensor(trainer.strategy.root_device)
        if gpu and gpu.problem:
            say(trainer, f"GPUMonitor: NVML is not usable ({gpu.problem}), so only memory is read.")
        self._sampler = _Sampler(gpu, self.interval_sec)
        self._sampler.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._sampler and self._sampler.readings and internals.is_log_step(trainer):
            self._log(trainer, self._sampler)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if sampler := self._stop():
            self._log(trainer, sampler, last_log_step(trainer))

    def on_exception(self, *_: Any) -> None:
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        unlogged = list(self._sampler.readings) if self._sampler else []
        return {"energy_wh": self.energy_wh + sum(r.get("gpu/energy_wh", 0) for r in unlogged)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.energy_wh = state_dict["energy_wh"]

    def _stop(self) -> "_Sampler | None":
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.stopping.set()
            sampler.join()
        return sampler

    def _log(self, trainer: Trainer, sampler: "_Sampler", step: int | None = None) -> None:
        columns = defaultdict(list)
        while sampler.readings:
            self._recent.append(sampler.readings.popleft())
            for key, value in self._recent[-1].items():
                columns[key].append(value)
        metrics = {key: statistics.fmean(values) for key, values in columns.items()}
        if "gpu/energy_wh" in columns:
            self.energy_wh += sum(columns["gpu/energy_wh"])
            metrics["gpu/energy_wh"] = self.energy_wh
        log_metrics(trainer, metrics, step)

        idle = [r.get("gpu/utilization", 100) < self.low_utilization for r in self._recent]
        self._warn_if_sustained(
            "idle",
            idle,
            f"GPU utilisation has stayed below {self.low_utilization:g}%. Try a larger batch, more "
            "loader workers, or fewer reads from the device.",
        )
        if sampler.gpu and (reasons := ", ".join(sorted(sampler.gpu.throttle_reasons))):
            throttled = [bool(r.get("gpu/throttled")) for r in self._recent]
            self._warn_if_sustained(
                "throttled", throttled, f"The GPU keeps lowering its clocks: {reasons}."
            )

    def _warn_if_sustained(self, kind: str, flags: list[bool], message: str) -> None:
        if kind not in self._warned and sum(flags) >= SUSTAINED_SHARE * SUSTAINED_READINGS:
            self._warned.add(kind)
            warnings.warn(f"GPUMonitor: {message}", stacklevel=1)


class _Sampler(threading.Thread):
    def __init__(self, gpu: sensors.GPUSensor | None, interval_sec: float) -> None:
        super().__init__(name="GPUMonitor", daemon=True)
        self.gpu = gpu
        self.host = sensors.HostSensor()
        self.interval_sec = interval_sec
        self.readings: deque[dict[str, float]] = deque(maxlen=MAX_UNLOGGED_READINGS)
        self.stopping = threading.Event()

    def run(self) -> None:
        if self.gpu:
            self.gpu.read()  # energy counts from here
        stopped = False
        while not stopped:
            stopped = self.stopping.wait(self.interval_sec)
            self.readings.append(self.host.read() | (self.gpu.read() if self.gpu else {}))
        if self.gpu:
            self.gpu.close()
