"""Pinned host memory, from which the GPU copies while it computes.

Pinning memory takes longer than filling it, so buffers are kept from one box to the next.
"""

import math
import threading
import weakref
from functools import cache
from typing import Any

import cupy
import numpy as np

_allocations: "weakref.WeakSet[Any]" = weakref.WeakSet()
_lock = threading.Lock()


def _allocate(size: int) -> Any:
    allocation = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
    with _lock:
        _allocations.add(allocation)
    return cupy.cuda.PinnedMemoryPointer(allocation, 0)


@cache
def _pool() -> Any:
    """CuPy's default pool cannot tell how many bytes it holds, so this one counts them."""
    return cupy.cuda.PinnedMemoryPool(_allocate)


def empty(shape: int | tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """Return an uninitialised array, whose buffer goes back to the pool with its last view."""
    size = math.prod(shape if isinstance(shape, tuple) else [shape]) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, _pool().malloc(size)) if size else np.empty(shape, dtype)


def buffer_bytes(array: np.ndarray) -> int:
    """Return the size of the buffer that holds an array. The pool rounds up to powers of two."""
    return 1 << (array.nbytes - 1).bit_length()


def total_bytes() -> int:
    """Return the size of all buffers, in use or not."""
    with _lock:
        return sum(allocation.size for allocation in _allocations)


def trim(most_bytes: int) -> None:
    """Free the unused buffers if the pool has outgrown `most_bytes`."""
    if total_bytes() > most_bytes:
        _pool().free_all_blocks()
