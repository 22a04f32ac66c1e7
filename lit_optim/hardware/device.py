"""What a device can do, and how fast."""

import contextlib
import functools
import time
from typing import Any

import torch

HOST = torch.device("cpu")


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def can_pin_for(device: torch.device) -> bool:
    return device.type == "cuda"


def synchronize(device: torch.device) -> None:
    if not is_cpu(device):
        torch.accelerator.synchronize(device)


def clock(device: torch.device) -> float:
    """Seconds, read once the device has finished its queued work."""
    synchronize(device)
    return time.perf_counter()


def stamp(device: torch.device) -> Any:
    """The moment at which the device gets this far in its queue. Nothing waits for it."""
    if is_cpu(device):
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Of two stamps. It waits only if the device has not reached the second yet."""
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}" if is_cpu(device) else device.type


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 matmuls run in hardware. Emulated ones are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if is_cpu(device):
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def usable_precision(precision: str, device: torch.device) -> str:
    """The nearest of Lightning's precision settings that the device runs in hardware."""
    if precision in ("bf16-mixed", "bf16") and not has_fast_bfloat16(device):
        return "16-mixed" if device.type == "cuda" else "32-true"
    if precision in ("16-mixed", "16") and is_cpu(device):
        return usable_precision("bf16-mixed", device)
    return precision


def compute_dtype(precision: str) -> torch.dtype:
    """The type in which matmuls run under one of Lightning's precision settings."""
    types = {"16": torch.float16, "32": torch.float32, "64": torch.float64}
    return types.get(precision.partition("-")[0], torch.bfloat16)


def autocast_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    kind = device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casting else otherwise


def sharing_casts(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Under autocast, passes with gradients share one cast of each weight. Lightning's do not."""
    if not torch.is_grad_enabled() or autocast_dtype(device, torch.float32) == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device.type, cache_enabled=True)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """The best FLOP/s of square matmuls over a short measurement, so no table goes stale."""
    size = 768 if is_cpu(device) else 4096
    matrix = torch.randn(size, size, generator=torch.Generator()).to(device, dtype)
    product = torch.empty_like(matrix)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = clock(device)
        for _ in range(4):
            torch.mm(matrix, matrix, out=product)
        times.append(clock(device) - start)
    return 4 * 2 * size**3 / min(times)
