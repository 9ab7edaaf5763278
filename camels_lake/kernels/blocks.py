"""Particles on their way to a kernel, on either device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Block(Generic[T]):
    load: Callable[[Callable[..., np.ndarray]], list[np.ndarray]]  # decodes, given an allocator
    make: Callable[[list[Any]], T]  # array code on them, wherever they are by then

    def on_host(self) -> T:
        return self.make(self.load(np.empty))
