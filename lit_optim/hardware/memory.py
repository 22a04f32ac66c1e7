"""Host and device memory: how much is used, how much is left, and running out of it."""

import contextlib
import ctypes
import functools
import gc
import platform
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from lit_optim.hardware.device import is_cpu

GIB = 2**30
OUT_OF_MEMORY = (
    "out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",
)  # fmt: skip
CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which is "" in version 2: the limit, the usage, and the reclaimable part of it.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_keeping = threading.Event()
_LINUX = sys.platform == "linux"


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, for the rest of this process.

    By default it returns a step's activations to the system and faults them in again, page by
    page, in the next step.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, GIB)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _keeping.set()


def could_keep_freed_memory() -> bool:
    """Whether `keep_freed_memory` would change anything."""
    return _glibc() is not None and not _keeping.is_set()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in OUT_OF_MEMORY)
    )


def release(device: torch.device) -> None:
    """Hand back what the allocator holds and nobody uses."""
    gc.collect(1)  # a full collection takes 0.1 s, and a failed step's cycles are young
    if not is_cpu(device):
        torch.accelerator.empty_cache()
    elif libc := _glibc():
        libc.malloc_trim(0)


def used(device: torch.device) -> int:
    """Bytes that this process holds."""
    if is_cpu(device):
        return psutil.Process().memory_info().rss
    return torch.accelerator.memory_reserved(device)


def free(device: torch.device, processes: int = 1) -> int:
    """Bytes that this process can still get, if so many processes share the host."""
    if not is_cpu(device):
        left, total = torch.accelerator.get_memory_info(device)
        share = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
        return min(left, int(share * total) - used(device))
    left = min([psutil.virtual_memory().available, *_cgroup_room()]) // processes
    if _LINUX:
        process = psutil.Process()
        info = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, info.vms), (psutil.RLIMIT_DATA, info.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left = min(left, limit - taken)
    return max(0, left)


def _cgroup_room() -> Iterator[int]:
    """What is left under the limit of each control group that holds this process."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # not mounted, or the limit is "max"
                limit, usage = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - usage + int(stats.get(cache_key, 0))


@contextlib.contextmanager
def failing_past(device: torch.device, more_bytes: int) -> Iterator[None]:
    """Make host allocations fail, as a GPU's do, where Linux would kill the process instead."""
    if not (_LINUX and is_cpu(device)):
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + more_bytes
    limit = limit if soft == psutil.RLIM_INFINITY else min(limit, soft)
    process.rlimit(psutil.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


class Peak:
    """`bytes` is the most that was held inside the block. No global peak counter is reset."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Peak":
        if is_cpu(self.device):  # a device's allocator keeps its peak reserved
            self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bytes = max(self.bytes, used(self.device))
        self._done.set()
        if is_cpu(self.device):
            self._sampler.join()

    def _sample(self) -> None:
        process = psutil.Process()
        with contextlib.suppress(MemoryError):
            while not self._done.wait(0.001):
                self.bytes = max(self.bytes, process.memory_info().rss)
