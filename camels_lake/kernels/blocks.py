"""Particles on their way to a kernel, on either device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from camels_lake.devices import Device

T = TypeVar("T")

# A processor uses a block before it leaves its cache. A GPU needs more to be worth a launch.
ROWS = {"cpu": 1 << 17, "gpu": 1 << 20}


def short_ranges(start: int, end: int, device: Device = "cpu") -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(end, (start // ROWS[device] + 1) * ROWS[device])
        yield start, stop
        start = stop


@dataclass(frozen=True)
class Block(Generic[T]):
    load: Callable[[Callable[..., np.ndarray]], list[np.ndarray]]  # decodes, given an allocator
    make: Callable[[list[Any]], T]  # array code on them, wherever they are by then

    def on_host(self) -> T:
        return self.make(self.load(np.empty))
