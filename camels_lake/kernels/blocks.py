"""Blocks of particle rows that are read only when a kernel needs them, on the CPU or the GPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from camels_lake.runtime.devices import Device

T = TypeVar("T")

# A block must fit in the CPU's cache, while a GPU needs more rows to be worth a kernel launch.
ROWS_PER_BLOCK = {"cpu": 1 << 18, "gpu": 1 << 20}


def block_ranges(start: int, end: int, device: Device = "cpu") -> Iterator[tuple[int, int]]:
    """Yield (start, stop) ranges that split the rows `start` to `end` into blocks for a device.

    Blocks end where a stored chunk ends, so that no chunk is decoded twice.
    """
    chunk = max(1, ROWS_PER_BLOCK[device] // 16)
    while start < end:
        stop = min(end, start // chunk * chunk + ROWS_PER_BLOCK[device])
        yield start, stop
        start = stop


class ReusedBuffers:
    """An allocator for one thread, which reuses the memory of one block for the next.

    Reuse saves time, since the operating system is as slow to provide new pages as a decoder is to
    fill them.
    """

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._in_use = 0

    def release(self) -> None:
        """Allow all arrays that `empty` has returned so far to be overwritten."""
        self._in_use = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array that is valid only until `release` is called."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._in_use == len(self._buffers):
            self._buffers.append(np.empty(size, np.uint8))
        elif len(self._buffers[self._in_use]) < size:
            self._buffers[self._in_use] = np.empty(size, np.uint8)
        self._in_use += 1
        return np.ndarray(shape, dtype, self._buffers[self._in_use - 1].data)


@dataclass(frozen=True)
class LazyBlock(Generic[T]):
    """A block of particles that has not been read yet, with the two steps that read it.

    `load(allocator)` decodes the stored columns into host arrays from `allocator(shape, dtype)`.
    `make(columns)` turns those columns, which may have been copied to the GPU, into the block.
    """

    load: Callable[[Callable[..., np.ndarray]], list[np.ndarray]]
    make: Callable[[list[Any]], T]

    def read_on_host(self, buffers: ReusedBuffers | None = None) -> T:
        """Read the block into host memory and return it.

        With `buffers`, the block overwrites the last one that was read into those buffers.
        """
        if buffers is None:
            return self.make(self.load(np.empty))
        buffers.release()
        return self.make(self.load(buffers.empty))
