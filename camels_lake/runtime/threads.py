"""This process's threads: `thread_map` computes on all cores, and `io_map` waits for I/O."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

from camels_lake import limits
from camels_lake.runtime.environment import positive_setting
from camels_lake.runtime.transfers import in_this_task

T = TypeVar("T")
R = TypeVar("R")

# The longest single wait, in seconds. A thread that gets Ctrl-C just as it falls asleep misses it.
WAKE_EVERY = 0.1

REQUESTS_AT_ONCE = 32
_TOLERATED_WAIT = 0.01  # seconds that local reads may wait before more threads are started


class _ThreadState(threading.local):
    """What each thread knows of itself: whether it is of the shared pool, or of `io_map`."""

    in_pool = False
    in_io_map = False


_this_thread = _ThreadState()
_blocked_pool_threads: set[int] = set()  # those that are within `may_block_pool`


@cache
def cores() -> int:
    """Return the number of threads to compute with.

    That is CAMELS_LAKE_THREADS if set, or else what the CPU affinity and cgroups allow.
    """
    from dask.system import CPU_COUNT

    if count := positive_setting("CAMELS_LAKE_THREADS", int):
        limits.THREADS.check("The environment variable CAMELS_LAKE_THREADS", count)
    return count or CPU_COUNT


@cache
def _pool() -> ThreadPoolExecutor:
    """Return the thread pool that all computing in this process shares."""

    def mark() -> None:
        """Record that the calling thread belongs to the shared pool."""
        _this_thread.in_pool = True

    return ThreadPoolExecutor(cores(), "camels-lake", initializer=mark)


def on_pool_thread() -> bool:
    """Return whether the caller runs on the shared pool, and so cannot use further threads."""
    return _this_thread.in_pool


def works_for_another_thread() -> bool:
    """Return whether the caller runs an item of `thread_map` or `io_map` for a waiting thread."""
    return _this_thread.in_pool or _this_thread.in_io_map


@contextmanager
def may_block_pool() -> Iterator[None]:
    """Mark a block in which a thread of the shared pool may wait for a thread outside it.

    The outside thread may need the pool before it can release a lock or a download. So while all
    the pool's threads are in such blocks, `thread_map` computes in its caller's thread instead.
    """
    thread = threading.get_ident()
    if not on_pool_thread() or thread in _blocked_pool_threads:
        yield
        return
    _blocked_pool_threads.add(thread)
    try:
        yield
    finally:
        _blocked_pool_threads.discard(thread)


def _wait_for_result(work: Callable[[T], R], future: Future[R], item: T) -> R:
    """Return the result of a future of `work(item)`, or compute that here if the pool is blocked.

    It waits in short steps, so that Ctrl-C is noticed.
    """
    while not future.done():
        if len(_blocked_pool_threads) >= cores() and future.cancel():
            return work(item)
        wait([future], WAKE_EVERY)
    return future.result()


def thread_map(
    work: Callable[[T], R], items: Iterable[T], *, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `work(item)` in order, computing at most `ahead` items at once on the shared pool.

    The default is four items per core. A single item, or a call from the pool itself, runs in the
    calling thread.
    """
    items = list(items)
    # A pool thread that waited on the pool could starve it.
    if len(items) < 2 or on_pool_thread():
        yield from map(work, items)
        return
    work = in_this_task(work)
    pending: deque[tuple[Future[R], T]] = deque()
    try:
        for item in items:
            if len(pending) >= (ahead or 4 * cores()):
                yield _wait_for_result(work, *pending.popleft())
            pending.append((_pool().submit(work, item), item))
        while pending:
            yield _wait_for_result(work, *pending.popleft())
    finally:
        running = [future for future, _ in pending if not future.cancel()]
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
        """Work on items from the shared queue until it is empty. A failure empties it for all."""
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
    items, mark = iter(items), partial(setattr, _this_thread, "in_io_map", True)
    if not remote:
        yield from _map_until_slow(work, items)
    while len(batch := list(islice(items, 16 * REQUESTS_AT_ONCE))) > 1:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "camels-lake-request", mark) as pool:
            yield from pool.map(in_this_task(work), batch)
    yield from map(work, batch)


def _map_until_slow(work: Callable[[T], R], items: Iterator[T]) -> list[R]:
    """Return `work(item)` of the first items, stopping once most of the time goes in waiting.

    The remaining items are left in the iterator.
    """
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
def _turn_lock(process: int) -> "threading.RLock":
    """Return the lock of `taking_turns` for a process ID: a forked child needs its own."""
    return threading.RLock()


@contextmanager
def taking_turns(timeout: float = 10) -> Iterator[None]:
    """Run a block on one thread at a time, for many short calls that each release the GIL.

    Two threads of such calls, small reads for instance, take longer than one, since they hand the
    GIL back and forth. After `timeout` seconds of waiting the block runs anyway, in case the
    thread that has the turn is waiting for this one.
    """
    has_turn = (turn := _turn_lock(os.getpid())).acquire(timeout=timeout)
    try:
        yield
    finally:
        if has_turn:
            turn.release()


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)
os.register_at_fork(after_in_child=_blocked_pool_threads.clear)
