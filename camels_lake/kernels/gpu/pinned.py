"""Pinned host memory, from which the GPU copies while it computes.

Pinning memory takes longer than filling it, so buffers are kept from one box to the next.
"""

import math
import weakref
from typing import Any

import cupy
import numpy as np

# The size of each allocation. It has no lock, because one could deadlock with the pool's own lock,
# which the garbage collector takes on any thread.
_sizes: dict[int, int] = {}


def _allocate(size: int) -> Any:
    """Allocate `size` bytes of pinned memory for the pool, and count them until they are freed."""
    allocation = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
    _sizes[id(allocation)] = size
    weakref.finalize(allocation, _sizes.pop, id(allocation))
    return cupy.cuda.PinnedMemoryPointer(allocation, 0)


# CuPy's default pool cannot tell how many bytes it has, so this one counts them. It is not made
# at first use: two threads could make one each, and the one discarded would free a buffer in use.
_pool = cupy.cuda.PinnedMemoryPool(_allocate)


def empty(shape: int | tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """Return an uninitialised array in pinned memory, which is reused once no view is left."""
    size = math.prod(shape if isinstance(shape, tuple) else [shape]) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, _pool.malloc(size)) if size else np.empty(shape, dtype)


def buffer_bytes(array: np.ndarray) -> int:
    """Return the bytes of the pool's buffer for an array. The pool rounds up to powers of two."""
    return 1 << (array.nbytes - 1).bit_length()


def total_bytes() -> int:
    """Return the bytes of all pinned buffers, in use or not."""
    return sum(_sizes.copy().values())


def trim(max_bytes: int) -> None:
    """Free the unused buffers if the pool has outgrown `max_bytes`."""
    if total_bytes() > max_bytes:
        _pool.free_all_blocks()
