"""Large zeroed arrays, in memory or in a file, whose pages cost nothing until they are written."""

import contextlib
import math
import mmap
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

from rltrain import UserError

_HUGE_PAGES_FROM = 1 << 24


def allocate(shape: tuple[int, ...], dtype: DTypeLike, directory: str | None = None) -> np.ndarray:
    """Zeros. Given a directory, they live in a nameless file there, which vanishes with the array or the process."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    if directory is None:
        if not hasattr(mmap, "MAP_PRIVATE"):  # Windows, which also backs a page only once it is written
            return np.zeros(shape, dtype)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
        advice = "MADV_HUGEPAGE" if size >= _HUGE_PAGES_FROM else "MADV_NORMAL"  # random reads are bound by the TLB
    else:
        with tempfile.TemporaryFile(prefix="rltrain-replay-", dir=directory) as file:
            file.truncate(size)
            pages = mmap.mmap(file.fileno(), size)
        advice = "MADV_RANDOM"  # reading ahead would fetch rows that nobody sampled
    with contextlib.suppress(AttributeError, OSError):  # not every system takes advice
        pages.madvise(getattr(mmap, advice))
    return np.ndarray(shape, dtype, pages)


def enlarged(array: np.ndarray, length: int, used: int, directory: str | None = None) -> np.ndarray:
    """A copy of the first `used` items, with room for `length`."""
    larger = allocate((length, *array.shape[1:]), array.dtype, directory)
    larger[:used] = array[:used]
    return larger


def storage_directory(storage: str, directory: str | None) -> str | None:
    """Where rows go: None for memory, else a directory that exists."""
    if storage == "memory":
        return None
    directory = tempfile.gettempdir() if directory is None else str(directory)
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"buffer.directory={directory} cannot be written to: {error.strerror}.") from error
    return directory


def check_fits(capacity: int, size: int, directory: str | None) -> None:
    """Refuse now what would otherwise end the run hours later, when the buffer has filled."""
    if directory is None:
        free, place, remedy = psutil.virtual_memory().available, "memory", "buffer.storage=disk"
    else:
        free, place, remedy = shutil.disk_usage(directory).free, f"disk in {directory}", "another buffer.directory"
    if size > free:
        raise UserError(
            f"buffer.capacity={capacity} takes {size / 1e9:,.1f} GB of {place}, where {free / 1e9:,.1f} GB are free. "
            f"Lower it to {capacity * free // size} or less, or pass {remedy}."
        )
