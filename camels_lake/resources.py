"""This process's cores and memory, shared by every task that runs in it."""

import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from camels_lake import limits
from camels_lake.errors import ResourceError, UsageError, byte_size

T = TypeVar("T")
R = TypeVar("R")

# The rest is left to the interpreter, to results, and to Dask's own pause threshold of 80%.
BUDGET_SHARE = 0.6

# A thread that gets Ctrl-C just as it falls asleep misses it, so no wait may be endless.
WAKE_EVERY = 0.1

REQUESTS_AT_ONCE = 32
_TOLERATED_WAIT = 0.01  # seconds that local reads may wait before more threads are started


class _ThreadState(threading.local):
    in_pool = False


_this_thread = _ThreadState()


@cache
def cores() -> int:
    """Threads to compute with: CAMELS_LAKE_THREADS, else what affinity and cgroups allow."""
    from dask.system import CPU_COUNT

    if count := _setting("CAMELS_LAKE_THREADS", int):
        limits.THREADS.check("The environment variable CAMELS_LAKE_THREADS", count)
    return count or CPU_COUNT


@cache
def machine_memory() -> int:
    """Bytes to compute in: CAMELS_LAKE_MEMORY, else what the machine, cgroups and ulimit allow."""
    from dask.utils import parse_bytes

    caps = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError):
        # A batch system sets its limit on some ancestor of this process's own cgroup.
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            for group in (own, *own.parents):
                for name in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        caps.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return _setting("CAMELS_LAKE_MEMORY", parse_bytes) or min(n for n in caps if n > 0)


def _setting(name: str, parse: Callable[[str], int]) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    with suppress(ValueError, OverflowError):
        if parse(text) > 0:
            return parse(text)
    raise UsageError(f"The environment variable {name} is {text!r}, not a positive amount.")


@cache
def _pool() -> ThreadPoolExecutor:
    def mark() -> None:
        _this_thread.in_pool = True

    return ThreadPoolExecutor(cores(), "camels-lake", initializer=mark)


def on_pool_thread() -> bool:
    """Whether the caller is part of a task on the shared pool, and so has only its own thread."""
    return _this_thread.in_pool


def _result(future: Future[R]) -> R:
    while not future.done():
        wait([future], WAKE_EVERY)
    return future.result()


def thread_map(
    work: Callable[[T], R], items: Iterable[T], *, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `work(item)` in order, computing at most `ahead` items at once on the shared pool."""
    items = list(items)
    # A pool thread that waited on the pool could starve it.
    if len(items) < 2 or on_pool_thread():
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) >= (ahead or 4 * cores()):
                yield _result(pending.popleft())
            pending.append(_pool().submit(work, item))
        while pending:
            yield _result(pending.popleft())
    finally:
        running = [future for future in pending if not future.cancel()]
        # The collector may close an abandoned generator on the very thread that does its work.
        wait([] if on_pool_thread() else running)


def thread_for_each(
    work: Callable[..., object],
    items: Iterable[Any],
    *,
    threads: int | None = None,
    scratch: Callable[[], Any] | None = None,
) -> None:
    """Call `work(item)` for its effect on every item, in any order and on at most `threads` cores.

    This is `thread_map` over the threads, which take items from one queue, so an item costs far
    less than a future. With `scratch`, each thread calls that once to make its own buffers, and
    the calls are `work(item, buffers)`.
    """
    queue = deque(items)

    def drain_queue(_: int) -> None:
        try:
            buffers = () if scratch is None else (scratch(),)
            while True:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                work(item, *buffers)
        finally:
            queue.clear()  # after a failure, the other threads stop too

    thread_count = min(cores() if threads is None else max(1, threads), cores(), len(queue))
    try:
        list(thread_map(drain_queue, range(thread_count)))
    finally:
        queue.clear()


def io_map(work: Callable[[T], R], items: Iterable[T], *, remote: bool = True) -> Iterator[R]:
    """Yield `work(item)` in order, where the work is a few small reads or requests.

    Many items wait for their replies at once. If the files are not `remote`, the calling thread
    works alone, which is quicker, until it finds that it mostly waits, as on a cold disk.
    """
    items = iter(items)
    if not remote:
        yield from _map_until_slow(work, items)
    while len(batch := list(islice(items, 16 * REQUESTS_AT_ONCE))) > 1:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "camels-lake-request") as pool:
            yield from pool.map(work, batch)
    yield from map(work, batch)


def _map_until_slow(work: Callable[[T], R], items: Iterator[T]) -> list[R]:
    """Return `work(item)` of the first items, stopping once most of the time goes in waiting."""
    results = []
    with taking_turns(timeout=1):
        start, busy_before = time.perf_counter(), time.thread_time()
        for item in items:
            results.append(work(item))
            elapsed = time.perf_counter() - start
            if elapsed > _TOLERATED_WAIT + 3 * (time.thread_time() - busy_before):
                break
    return results


@cache
def _turn(process: int) -> "threading.RLock":
    """A forked process may not use its parent's."""
    return threading.RLock()


@contextmanager
def taking_turns(timeout: float = 10) -> Iterator[None]:
    """For many short calls that each release the GIL, such as small reads.

    Two threads of them take longer than one, handing the interpreter back and forth. After so many
    seconds of waiting the block runs anyway, since the thread in turn may be waiting for it.
    """
    has_turn = (turn := _turn(os.getpid())).acquire(timeout=timeout)
    try:
        yield
    finally:
        if has_turn:
            turn.release()


def retain_freed_blocks() -> None:
    """Call before a pass over blocks of particles.

    Until glibc has freed this much at once, it gives each block's arrays back to the system, and
    faulting their pages in again takes as long as all the work.
    """
    np.empty(30 << 20, np.uint8)


class MemoryGate:
    """Admits tasks in order of arrival while their declared bytes fit in the budget."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a Dask worker's own limit; None means the machine's
        self._used = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()
        self._held = threading.local()

    def __reduce__(self) -> str:
        return "memory"  # each process has its own

    @property
    def budget(self) -> int:
        """The bytes that all running tasks may hold together."""
        return int((self.limit or machine_memory()) * BUDGET_SHARE)

    def check(
        self, size: int, purpose: str, advice: str = "Use fewer, larger workers, or ask for less."
    ) -> None:
        """Raise a ResourceError if `size` bytes exceed the whole budget."""
        if size > self.budget:
            raise ResourceError(
                f"{purpose} needs {byte_size(size)} of memory, but this process may use "
                f"{byte_size(self.budget)} ({BUDGET_SHARE:.0%} of its limit). {advice}"
            )

    @contextmanager
    def reserve(self, size: int, purpose: str) -> Iterator[None]:
        """Wait until `size` bytes are free. A nested call raises the thread's share to `size`."""
        self.check(size, purpose)
        outer = getattr(self._held, "size", 0)
        try:
            # Work on the pool is part of a task that has its share already.
            exempt = on_pool_thread() or getattr(self._held, "exempt", False)
            if size > outer and not exempt:
                # Giving up the outer share first keeps two growing tasks from deadlocking.
                self._hold(0)
                self._wait_for(size)
            yield
        finally:
            self._hold(outer)

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """Within this, the thread's calls of `reserve` never wait."""
        before, self._held.exempt = getattr(self._held, "exempt", False), True
        try:
            yield
        finally:
            self._held.exempt = before

    def _wait_for(self, size: int) -> None:
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or 0 < self._used > self.budget - size:
                    self._changed.wait(WAKE_EVERY)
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


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, nor their shares of memory."""
    _pool.cache_clear()
    limit = memory.limit
    MemoryGate.__init__(memory)
    memory.limit = limit


os.register_at_fork(after_in_child=_start_afresh)
