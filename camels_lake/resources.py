"""This process's cores and memory, shared by every task that runs in it."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from camels_lake.errors import ResourceError, byte_size

T = TypeVar("T")
R = TypeVar("R")

# The rest is left to the interpreter, to results, and to Dask's own pause threshold of 80%.
BUDGET_SHARE = 0.6

_this_thread = threading.local()


@cache
def cores() -> int:
    """Threads to compute with: CAMELS_LAKE_THREADS, else what affinity and cgroups allow."""
    from dask.system import CPU_COUNT

    return max(1, int(os.environ.get("CAMELS_LAKE_THREADS", CPU_COUNT)))


@cache
def _pool() -> ThreadPoolExecutor:
    def mark() -> None:
        _this_thread.in_pool = True

    return ThreadPoolExecutor(cores(), "camels-lake", initializer=mark)


def in_order(
    work: Callable[[T], R], items: Iterable[T], *, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `work(item)` in order, computing at most `ahead` items at once on the shared pool."""
    items = list(items)
    # A pool thread that waited on the pool could starve it.
    if len(items) < 2 or getattr(_this_thread, "in_pool", False):
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) >= (ahead or 4 * cores()):
                yield pending.popleft().result()
            pending.append(_pool().submit(work, item))
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def in_lanes(work: Callable[[Iterator[T]], R], items: Iterable[T], lanes: int) -> list[R]:
    """Call `work` on up to `lanes` threads that draw from one queue, each with its own scratch."""
    queue = deque(items)

    def draw() -> Iterator[T]:
        while True:
            try:
                item = queue.popleft()
            except IndexError:
                return
            yield item

    def lane(_: int) -> R:
        try:
            return work(draw())
        finally:
            queue.clear()  # after a failure, the other lanes stop too

    try:
        futures = in_order(lane, range(max(1, min(lanes, cores(), len(queue)))))
        return list(futures)
    finally:
        queue.clear()


class MemoryGate:
    """Admits tasks in order of arrival while their declared bytes fit in the budget."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a Dask worker's own limit; None means the machine's
        self._used = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()
        self._held = threading.local()

    @property
    def budget(self) -> int:
        """The bytes that all running tasks may hold together."""
        if self.limit is None:
            from distributed.system import MEMORY_LIMIT

            self.limit = MEMORY_LIMIT
        return int(self.limit * BUDGET_SHARE)

    @contextmanager
    def reserve(self, size: int, purpose: str) -> Iterator[None]:
        """Wait until `size` bytes are free. A nested call raises the thread's share to `size`."""
        if size > self.budget:
            raise ResourceError(
                f"{purpose} needs {byte_size(size)} of memory, but this process may use "
                f"{byte_size(self.budget)} ({BUDGET_SHARE:.0%} of its limit). "
                "Use fewer, larger workers, or ask for less."
            )
        outer = getattr(self._held, "size", 0)
        try:
            if size > outer:
                # Giving up the outer share first keeps two growing tasks from deadlocking.
                self._hold(0)
                self._wait_for(size)
            yield
        finally:
            self._hold(outer)

    def _wait_for(self, size: int) -> None:
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._queue[0] is ticket
                    and (self._used == 0 or self._used + size <= self.budget)
                )
                self._hold(size)
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _hold(self, size: int) -> None:
        with self._changed:
            self._used += size - getattr(self._held, "size", 0)
            self._held.size = size
            self._changed.notify_all()


memory = MemoryGate()
