"""Host and device memory."""

import ctypes
import platform

GIB = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, for the rest of this process.

    By default it returns a step's activations to the system and faults them in again, page by
    page, in the next step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, GIB)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
