"""This process's GPU: one task at a time, within its memory, fed without pause."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, TypeVar

import cupy
import cupyx
import numpy as np

from camels_lake.errors import ResourceError, byte_size
from camels_lake.kernels.blocks import Block
from camels_lake.resources import cores, in_order, memory

T = TypeVar("T")

IN_FLIGHT = 3  # blocks on the card: one being copied, one being used, and one between
_USABLE_SHARE = 0.9  # of the free memory; the rest is for the pool's rounding and for code

_turn = threading.RLock()
_depth = 0


@contextmanager
def reserved() -> Iterator[None]:
    """Have the card alone, and leave it empty: cached FFT plans hold as much as their arrays."""
    global _depth
    # Tasks that hold host memory may be waiting for the card, so its holder must not wait for them.
    with _turn, memory.unchecked():
        _depth += 1
        try:
            yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise ResourceError(f'The GPU ran out of memory ({error}). Try device="cpu".') from None
        finally:
            _depth -= 1
            if not _depth:
                cupy.cuda.Device().synchronize()
                cupy.fft.config.get_plan_cache().clear()
                cupy.get_default_memory_pool().free_all_blocks()


def budget() -> int:
    """The bytes that a task may allocate."""
    free = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
    return int(free * _USABLE_SHARE)


def require(needed: Callable[[int], int], size: int, what: str) -> None:
    """Refuse a job that the card cannot hold. `needed` gives its bytes for any size."""
    room = budget()
    if needed(size) > room:
        fits = next((smaller for smaller in range(size - 1, 1, -1) if needed(smaller) <= room), 0)
        advice = f"Up to {what}={fits} would fit; or use" if fits else "Use"
        raise ResourceError(
            f"{what}={size} needs {byte_size(needed(size))} on the GPU, which has "
            f'{byte_size(room)} to give. {advice} device="cpu".'
        )


@cache
def _copy_stream() -> Any:
    # Only one, since the memory pool keeps separate blocks for each stream.
    return cupy.cuda.Stream(non_blocking=True)


def pinned(block: Block[Any]) -> list[np.ndarray]:
    """A block's columns in memory that the card can copy from while it computes."""
    return block.load(cupyx.empty_pinned)


def upload(array: np.ndarray) -> Any:
    """Unlike `cupy.asarray`, this leaves no pinned copy of a large array in a pool."""
    on_card = cupy.empty(array.shape, array.dtype)
    on_card.set(array)
    return on_card


def stream(blocks: Iterable[Block[T]]) -> "closing[Generator[T, None, None]]":
    """A context that gives the blocks on the card, and waits for their kernels as it ends."""
    return closing(_stream(blocks))


def _stream(blocks: Iterable[Block[T]]) -> Generator[T, None, None]:
    """Yield each block on the card. The kernels that use it are to be launched before the next.

    While they run, the next block is copied on another stream, and host threads decode more.
    """
    blocks, copying = list(blocks), _copy_stream()
    computing = cupy.cuda.get_current_stream()
    # Memory that went back to a pool while a copy or a kernel still used it would be overwritten.
    in_use: deque[tuple[Any, ...]] = deque()
    try:
        with closing(in_order(pinned, blocks, ahead=cores() + 1)) as decoded:
            for block, on_host in zip(blocks, decoded, strict=True):
                with copying:
                    on_card = [cupy.empty(array.shape, array.dtype) for array in on_host]
                for target, array in zip(on_card, on_host, strict=True):
                    target.set(array, stream=copying)
                computing.wait_event(copying.record())
                yield block.make(on_card)
                in_use.append((computing.record(), on_host, on_card))
                if len(in_use) == IN_FLIGHT:
                    in_use[0][0].synchronize()
                    in_use.popleft()
    finally:
        copying.synchronize()
        computing.synchronize()
