"""Particles on their way to a kernel, on either device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from camels_lake.runtime.devices import Device

T = TypeVar("T")

# A processor uses a block before it leaves its cache. A GPU needs more to be worth a launch.
ROWS_PER_BLOCK = {"cpu": 1 << 18, "gpu": 1 << 20}


def block_ranges(start: int, end: int, device: Device = "cpu") -> Iterator[tuple[int, int]]:
    """Split rows into blocks. Those end with a stored chunk, so that none is decoded twice."""
    chunk = max(1, ROWS_PER_BLOCK[device] // 16)
    while start < end:
        stop = min(end, start // chunk * chunk + ROWS_PER_BLOCK[device])
        yield start, stop
        start = stop


class ReusedBuffers:
    """An allocator for one thread, which gives each block the memory of the block before.

    The operating system takes as long to provide fresh pages as a decoder takes to fill them.
    """

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._in_use = 0

    def release(self) -> None:
        """Allow the arrays given out so far to be overwritten."""
        self._in_use = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Like `numpy.empty`, but the array is valid only until `release` is called."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._in_use == len(self._buffers):
            self._buffers.append(np.empty(size, np.uint8))
        elif len(self._buffers[self._in_use]) < size:
            self._buffers[self._in_use] = np.empty(size, np.uint8)
        self._in_use += 1
        return np.ndarray(shape, dtype, self._buffers[self._in_use - 1].data)


@dataclass(frozen=True)
class LazyBlock(Generic[T]):
    load: Callable[[Callable[..., np.ndarray]], list[np.ndarray]]  # decodes, given an allocator
    make: Callable[[list[Any]], T]  # array code on them, wherever they are by then

    def read_on_host(self, buffers: ReusedBuffers | None = None) -> T:
        """Read the block for the CPU. With `buffers`, it overwrites their last block."""
        if buffers is None:
            return self.make(self.load(np.empty))
        buffers.release()
        return self.make(self.load(buffers.empty))
