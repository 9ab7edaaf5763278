"""Reading a large array of maps or grids a few at a time: from memory, a mapped file or a GPU."""

import ctypes
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

Index = tuple[int | slice, ...]

_PIXELS_PER_BATCH = 1 << 19
_HUGE_PAGE = 2 << 20  # bytes; reading one value may map this many around it
_madvise = ctypes.CDLL(None).madvise  # unlike the method of `mmap`, it releases the GIL
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def is_on_gpu(array: Any) -> bool:
    """Return whether an array is CuPy's, without importing CuPy."""
    return hasattr(array, "device") and hasattr(array, "get")


def batch_length(pixels: int) -> int:
    """Return how many maps, grids or planes of this many pixels to work on at a time."""
    return max(1, _PIXELS_PER_BATCH // max(1, pixels))


def batches(shape: tuple[int, ...], length: int) -> list[Index]:
    """Return the indices of parts that tile an array's shape, of at most `length` elements each."""
    if not math.prod(shape):
        return []
    if not shape:
        return [()]
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= length)
    step = length // math.prod(shape[axis + 1 :])
    slices = [slice(start, start + step) for start in range(0, shape[axis], step)]
    return [(*outer, part) for outer in np.ndindex(shape[:axis]) for part in slices]


def for_any_thread(array: Any, shape: tuple[int, ...]) -> Any:
    """Return an array broadcast to `shape`, whose parts other threads may pass to `on_host`."""
    if is_on_gpu(array) and array.size:
        array[
            (0,) * array.ndim
        ].get()  # waits for this thread's stream, which the others do not use
    return np.broadcast_to(array, shape)


@contextmanager
def on_host(part: Any) -> Iterator[np.ndarray]:
    """Yield part of an array as read-only, contiguous float32 or float64 in the host's memory.

    Afterwards, the pages of a mapped file are given back, or the process would grow to its size.
    """
    values = part.get() if is_on_gpu(part) else part
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    floats = np.require(values, dtype, ["C", "A", "E"]).view()
    floats.flags.writeable = False  # so that kernels are compiled for one kind of array
    try:
        yield floats
    finally:
        _release_pages(values)


def _release_pages(values: np.ndarray) -> None:
    """Unmap the pages around a view of a `numpy.memmap`. They are mapped again if they are read."""
    whole = values
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # With the mode "c", the pages are the only copy of the user's changes.
    if isinstance(whole.base, mmap.mmap) and getattr(whole, "mode", "c") != "c":
        (low, high), (first, last) = map(np.lib.array_utils.byte_bounds, (values, whole))
        start = max(low - low % _HUGE_PAGE, first - first % mmap.PAGESIZE)
        _madvise(start, min(high + -high % _HUGE_PAGE, last) - start, mmap.MADV_DONTNEED)
