"""Runs many short calls now, a batch to a task."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import dask
import dask.threaded

from camels_lake.execution.active import active_client
from camels_lake.execution.tasks import prepare_process
from camels_lake.runtime.threads import io_map

T = TypeVar("T")
R = TypeVar("R")


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and Dask would wait for them for ever."""
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()


os.register_at_fork(after_in_child=_start_afresh)


def map_in_batches(
    work: Callable[[T], R], items: Sequence[T], name: str, size: int, *, remote: bool = False
) -> list[R]:
    """`work` of each item, in order, wherever Dask computes. The first failure is raised."""
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    batches = (items[at : at + size] for at in range(0, len(items), size))
    return run_calls([partial(_run_batch, work, batch, remote=remote) for batch in batches], name)


def run_calls(calls: Sequence[Callable[[], list[R]]], name: str) -> list[R]:
    """Make each call a task, wherever Dask computes, and join the lists that they return."""
    if len(calls) == 1 and not active_client():
        return calls[0]()
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def _run_batch(work: Callable[[T], R], items: Sequence[T], *, remote: bool) -> list[R]:
    prepare_process()
    return list(io_map(work, items, remote=remote))
