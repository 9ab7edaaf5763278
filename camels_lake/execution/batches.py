"""Runs many short calls now, a batch to a task."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import dask
import dask.threaded

from camels_lake.execution.active import active_client
from camels_lake.execution.tasks import prepare_process
from camels_lake.resources import taking_turns
from camels_lake.store.network import side_by_side

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = 0.01  # seconds


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and Dask would wait for them for ever."""
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()


os.register_at_fork(after_in_child=_start_afresh)


def in_batches(
    work: Callable[[T], R], items: Sequence[T], name: str, size: int, *, remote: bool = False
) -> list[R]:
    """`work` of each item, in order, wherever Dask computes. The first failure is raised."""
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    batches = (items[at : at + size] for at in range(0, len(items), size))
    return run_calls([partial(map_reads, work, batch, remote=remote) for batch in batches], name)


def run_calls(calls: Sequence[Callable[[], list[R]]], name: str) -> list[R]:
    """Make each call a task, wherever Dask computes, and join the lists that they return."""
    if len(calls) == 1 and not active_client():
        return calls[0]()
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def map_reads(work: Callable[[T], R], items: Sequence[T], *, remote: bool = False) -> list[R]:
    """`work` of each item, where that is a few small reads.

    They are done many at once if they are `remote`, or as soon as most of the time goes in
    waiting, as for a cold disk.
    """
    prepare_process()
    results = [] if remote else _while_busy(work, items)
    return results + list(side_by_side(work, items[len(results) :]))


def _while_busy(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    results = []
    with taking_turns(patience=1):
        start, busy_before = time.perf_counter(), time.thread_time()
        for item in items:
            results.append(work(item))
            elapsed = time.perf_counter() - start
            if elapsed > _PATIENCE + 3 * (time.thread_time() - busy_before):
                break
    return results
