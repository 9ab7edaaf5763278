"""Sharing this process's GPU: tasks take turns on it, stay within its memory, and read ahead.

All work is queued on the current stream. Only copies from and to the host use other streams.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import cupy
import numpy as np

from camels_lake.errors import ResourceError, byte_size, clear_tracebacks
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.gpu import fft, pinned
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_map

T = TypeVar("T")

IN_FLIGHT = 3  # blocks on the GPU: one being copied, one being used, and one between
_USABLE_SHARE = 0.9  # of the free memory; the rest is for the pool's rounding and for code
_MIN_REQUIRED = 2 << 30  # bytes; enough for grids, which do not call `require_memory`
_MAX_READ_AHEAD = 4 << 30  # bytes; nearly a full-size box of float32 positions
# These are fractions of the host's memory budget, but use memory that the budget leaves free.
_READ_AHEAD_SHARE, _PINNED_SHARE = 0.1, 0.25
_ALLOCATION_FAILED = 2  # CUDA's cudaErrorMemoryAllocation


@dataclass
class _GpuTask:
    """The state of one thread's task: its turn, its memory need, and what must end with it."""

    has_turn: bool = False
    required: int = _MIN_REQUIRED
    downloads: list[Future[None]] = field(default_factory=list)
    writes: list[Future[None]] = field(default_factory=list)
    releases: list[Callable[[], None]] = field(default_factory=list)


_this_thread = threading.local()
_turn = threading.Lock()
_next_in_line = threading.Lock()
_tasks: set[int] = set()  # the IDs of the threads that are in a task
_tasks_lock = threading.Lock()


@contextmanager
def task() -> Iterator[None]:
    """Return a context for work that uses the GPU. Entering it does not wait for the GPU.

    The task has the GPU to itself from `take_turn` to the end of the context. A nested task is part
    of the outer one. Running out of GPU memory raises `ResourceError`. When no other task is left,
    CuPy's memory pool is given back to the driver.
    """
    if hasattr(_this_thread, "task"):
        yield
        return
    current = _this_thread.task = _GpuTask()
    with _tasks_lock:
        _tasks.add(threading.get_ident())
    try:
        # Waiting for host memory could deadlock, since the tasks that have it may wait for the GPU.
        with memory.unchecked():
            yield
    except BaseException as error:
        clear_tracebacks(error)  # a notebook keeps the last traceback, and so its arrays on the GPU
        if _is_out_of_memory(error):
            raise ResourceError(f'The GPU ran out of memory ({error}). Try device="cpu".') from None
        raise
    finally:
        del _this_thread.task
        _end_task(current)
        wait(current.writes)  # after a failure too, since the caller may then exit or drop the box
    for write in current.writes:
        write.result()


def _is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that the GPU's memory ran out.

    Only the memory pool raises CuPy's own error. Other allocations raise CUDA's.
    """
    if isinstance(error, cupy.cuda.runtime.CUDARuntimeError):
        return error.status == _ALLOCATION_FAILED
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


def _end_task(current: _GpuTask) -> None:
    """Release a task's arrays, wait for its work on the GPU, and give up its turn."""
    try:
        for release in current.releases:
            release()
        if current.has_turn:
            wait(current.downloads)
            cupy.cuda.Device().synchronize()
            pinned.trim(int(memory.budget * _PINNED_SHARE))
    finally:
        if current.has_turn:
            _turn.release()
        with _tasks_lock:
            _tasks.remove(threading.get_ident())
            is_last = not _tasks
        if is_last:
            cupy.get_default_memory_pool().free_all_blocks()


def at_task_end(release: Callable[[], None]) -> None:
    """Register a function that frees arrays on the GPU when this task ends, even by an error."""
    _this_thread.task.releases.append(release)


def take_turn(blocks: Iterable[LazyBlock[T]] = ()) -> list[LazyBlock[T]]:
    """Wait until this task has the GPU to itself, and return the blocks as a list.

    The task that is next in line decodes its blocks while it waits, up to a limit of memory.
    """
    current, blocks = _this_thread.task, list(blocks)
    if current.has_turn:
        return blocks
    read_ahead_bytes, done = min(_MAX_READ_AHEAD, memory.budget * _READ_AHEAD_SHARE), 0
    with _next_in_line:
        while not _turn.acquire(blocking=done == len(blocks) or read_ahead_bytes <= 0):
            batch = blocks[done : done + cores()]
            for block, columns in zip(batch, thread_map(decode_to_pinned, batch), strict=True):
                blocks[done] = _with_decoded_columns(block, columns)
                read_ahead_bytes -= sum(map(pinned.buffer_bytes, columns))
                done += 1
        current.has_turn = True
    _free_bytes()
    return blocks


def _with_decoded_columns(block: LazyBlock[T], columns: list[np.ndarray]) -> LazyBlock[T]:
    """Return the block with a `load` that returns these columns once, and then forgets them.

    Later calls of `load` decode the block again.
    """
    unused = [columns]
    return replace(block, load=lambda empty: unused.pop() if unused else block.load(empty))


def _free_bytes() -> int:
    """Return the bytes of GPU memory that are free, in the driver or in CuPy's pool.

    On a crowded GPU this empties the pool, whose free blocks may be of the wrong sizes.
    """
    pool = cupy.get_default_memory_pool()
    free, total = cupy.cuda.runtime.memGetInfo()
    if 2 * free < total:
        pool.free_all_blocks()
        return cupy.cuda.runtime.memGetInfo()[0]
    return free + pool.free_bytes()


def available_bytes() -> int:
    """Wait for the GPU, and return the bytes that this task may still allocate."""
    take_turn()
    return int(_free_bytes() * _USABLE_SHARE)


def require_memory(needed: Callable[[int], int], size: int, option: str) -> None:
    """Raise `ResourceError`, naming the largest size that fits, if a job is too large for the GPU.

    `needed(size)` returns the job's bytes, and `option` is the name of that size, such as "mesh".
    The need is also recorded for `has_required_memory`. If memory is short, this waits for the
    task's turn on the GPU.
    """
    current = _this_thread.task
    current.required = max(current.required, needed(size))
    # What another task uses now will be free in this one's turn, so there is no need to wait.
    obtainable = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().total_bytes()
    if needed(size) <= obtainable * _USABLE_SHARE:
        return
    take_turn()
    fft.forget_plans()
    if needed(size) > (available := available_bytes()):
        fits = next(
            (smaller for smaller in range(size - 1, 1, -1) if needed(smaller) <= available), 0
        )
        advice = f"Up to {option}={fits} would fit; or use" if fits else "Use"
        raise ResourceError(
            f"{option}={size} needs {byte_size(needed(size))} on the GPU, which has "
            f'{byte_size(available)} available. {advice} device="cpu".'
        )


def has_required_memory() -> bool:
    """Return whether the memory that this task asked for by `require_memory` is still available.

    That is at least 2 GiB, even if the task asked for none. This waits for the task's turn on the
    GPU.
    """
    return available_bytes() >= _this_thread.task.required


@cache
def _copy_stream(direction: str) -> Any:
    """Return the CUDA stream for copies in one direction, "to host" or "to GPU"."""
    # Only one each way, since the memory pool keeps separate blocks for each stream.
    return cupy.cuda.Stream(non_blocking=True)


def decode_to_pinned(block: LazyBlock[Any]) -> list[Any]:
    """Decode a block's columns into pinned host memory. Columns already on the GPU stay there."""
    return block.load(pinned.empty)


def download_in_background(array: Any, write: Callable[[np.ndarray], object]) -> None:
    """Copy an array to the host and call `write` on it, both in the background.

    The task gives up the GPU once the copy is done, and ends once `write` has returned.
    """
    copying, on_gpu, on_host = _copy_stream("to host"), [array], []
    copying.wait_event(cupy.cuda.get_current_stream().record())

    def download() -> None:
        """Move the array from the list `on_gpu` to `on_host`, copying it to the host."""
        on_host.append(on_gpu.pop().get(stream=copying))

    def write_when_downloaded() -> None:
        """Wait for the download, and call `write` on the host's copy."""
        downloaded.result()
        write(on_host.pop())

    thread = ThreadPoolExecutor(1, "camels-lake-download")
    downloaded = thread.submit(download)
    _this_thread.task.downloads.append(downloaded)
    _this_thread.task.writes.append(thread.submit(write_when_downloaded))
    thread.shutdown(wait=False)


def stream_blocks(blocks: Iterable[LazyBlock[T]]) -> "closing[Generator[T, None, None]]":
    """Wait for the GPU, and return a context that gives an iterator over the blocks on it.

    Launch a block's kernels before taking the next block. The end of the context waits for all
    those kernels.
    """
    return closing(_upload_blocks(take_turn(blocks)))


def _upload_blocks(blocks: list[LazyBlock[T]]) -> Generator[T, None, None]:
    """Yield each block on the GPU. The caller must launch its kernels before it takes the next.

    While they run, the next block is copied on another stream, and host threads decode more.
    """
    copying, computing = _copy_stream("to GPU"), cupy.cuda.get_current_stream()

    def upload(column: Any) -> Any:
        """Start copying a column to the GPU, unless it is there, and return the GPU's array."""
        if isinstance(column, cupy.ndarray):
            return column
        with copying:
            copy = cupy.empty(column.shape, column.dtype)
        copy.set(column, stream=copying)
        return copy

    # Memory that went back to a pool while a copy or a kernel still used it would be overwritten.
    in_use: deque[tuple[Any, ...]] = deque()
    try:
        with closing(thread_map(decode_to_pinned, blocks, ahead=2 * cores())) as decoded:
            for block, columns in zip(blocks, decoded, strict=True):
                on_gpu = list(map(upload, columns))
                computing.wait_event(copying.record())
                yield block.make(on_gpu)
                in_use.append((computing.record(), columns, on_gpu))
                if len(in_use) == IN_FLIGHT:
                    in_use[0][0].synchronize()
                    in_use.popleft()
    finally:
        copying.synchronize()
        computing.synchronize()
