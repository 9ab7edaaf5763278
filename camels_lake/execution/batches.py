"""Runs many short calls now, a batch to a task."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import dask

from camels_lake.execution.active import active_client
from camels_lake.execution.tasks import prepare_process

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 16
_PATIENCE = 0.01  # seconds

# Two threads of short reads take twice as long as one, handing the interpreter back and forth.
_turn = threading.RLock()


def in_batches(work: Callable[[T], R], items: Sequence[T], name: str, size: int) -> list[R]:
    """`work` of each item, in order, wherever Dask computes. The first failure is raised."""
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    calls = [partial(map_reads, work, items[at : at + size]) for at in range(0, len(items), size)]
    if len(calls) == 1 and not active_client():
        return calls[0]()
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def map_reads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` of each item, where that is a few small reads.

    They are done one by one until most of the time goes in waiting, as for a network or a cold
    disk, and then many at once.
    """
    prepare_process()
    results = []
    has_turn = _turn.acquire(timeout=1)  # its holder may be waiting for this very work
    try:
        start, busy_before = time.perf_counter(), time.thread_time()
        for item in items:
            results.append(work(item))
            elapsed = time.perf_counter() - start
            if elapsed > _PATIENCE + 3 * (time.thread_time() - busy_before):
                break
    finally:
        if has_turn:
            _turn.release()
    if rest := items[len(results) :]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "camels-lake-read") as pool:
            results += pool.map(work, rest)
    return results
