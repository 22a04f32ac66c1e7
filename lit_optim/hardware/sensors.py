"""Readings of the GPU and the host. A value that is not available is left out, never zero."""

import contextlib

import psutil
import pynvml
import torch

from lit_optim.hardware.memory import GIB

# Bits of nvmlDeviceGetCurrentClocksEventReasons. The others, such as idle, are not throttling.
THROTTLE_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
MILLIJOULES_PER_WH = 3.6e6


class HostSensor:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._times = self._cpu_seconds()

    @staticmethod
    def _cpu_seconds() -> tuple[float, float]:
        times = psutil.cpu_times()
        return times.user + times.system + getattr(times, "nice", 0.0), times.idle

    def read(self) -> dict[str, float]:
        """Utilisation since the previous reading, and this process's resident memory."""
        before, self._times = self._times, self._cpu_seconds()
        busy, idle = (now - then for now, then in zip(self._times, before, strict=True))
        values = {"cpu/memory_gib": self._process.memory_info().rss / GIB}
        if busy + idle > 0:
            values["cpu/utilization"] = 100 * busy / (busy + idle)
        return values


class GPUSensor:
    """One CUDA device. `problem` says why NVML's fields are missing, if they are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.problem: str | None = None
        self.throttle_reasons: set[str] = set()
        self._handle = None
        self._energy_mj: int | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            pynvml.nvmlInit()
            self._cleanup.callback(pynvml.nvmlShutdown)
            # NVML's index need not be CUDA's, and torch's UUID lacks NVML's prefix.
            uuid = torch.cuda.get_device_properties(device).uuid
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError as error:
            self.problem = str(error)

    def read(self) -> dict[str, float]:
        """`gpu/energy_wh` is the energy used since the previous reading."""
        stats = torch.cuda.memory_stats(self.device)
        values = {}
        if reserved := stats.get("reserved_bytes.all.current"):
            values["gpu/memory_gib"] = reserved / GIB
            values["gpu/fragmentation"] = stats["inactive_split_bytes.all.current"] / reserved
        if (handle := self._handle) is None:
            return values
        with contextlib.suppress(pynvml.NVMLError):
            values["gpu/utilization"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        with contextlib.suppress(pynvml.NVMLError):
            values["gpu/power_w"] = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
        with contextlib.suppress(pynvml.NVMLError):
            values["gpu/temperature_c"] = pynvml.nvmlDeviceGetTemperatureV(
                handle, pynvml.NVML_TEMPERATURE_GPU
            )
        with contextlib.suppress(pynvml.NVMLError):
            energy = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
            if self._energy_mj is not None:
                values["gpu/energy_wh"] = (energy - self._energy_mj) / MILLIJOULES_PER_WH
            self._energy_mj = energy
        with contextlib.suppress(pynvml.NVMLError):
            bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            self.throttle_reasons = {name for bit, name in THROTTLE_REASONS.items() if bits & bit}
            values["gpu/throttled"] = float(bool(self.throttle_reasons))
        return values

    def close(self) -> None:
        self._cleanup.close()


def gpu_sensor(device: torch.device) -> GPUSensor | None:
    return GPUSensor(device) if device.type == "cuda" else None
