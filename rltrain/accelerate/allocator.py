"""A setting of the C library's allocator that large updates depend on."""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands large activations back to the system after each update. Faulting them in again can take 40% of it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        libc.mallopt(_TRIM_THRESHOLD, 2**29)
