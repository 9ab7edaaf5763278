"""Running many short calls through Dask, grouped so that each task makes a batch of them."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import dask

from camels_lake.execution.active import active_client
from camels_lake.execution.dask_internals import forget_thread_pools
from camels_lake.execution.progress import show_bars
from camels_lake.execution.task_descriptions import WorkKind
from camels_lake.execution.task_reports import TaskReporter
from camels_lake.execution.tasks import label_of, prepare_process
from camels_lake.execution.tracked_tasks import TrackedCall
from camels_lake.runtime.threads import io_map

T = TypeVar("T")
R = TypeVar("R")


os.register_at_fork(after_in_child=forget_thread_pools)


def map_in_batches(
    work: Callable[[T], R],
    items: Sequence[T],
    name: str,
    size: int,
    *,
    remote: bool = False,
    label: str = "",
) -> list[R]:
    """Return `work(item)` for each item in order, computed by Dask in tasks of `size` items.

    `work` should be a few small reads, which are made concurrently if `remote` is true. `name`
    prefixes the tasks' keys. With a `label`, the items and the bytes that they fetch are shown in a
    progress bar and on the dashboard. The first failure is raised.
    """
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    calls: list[Callable[[], list[R]]] = [
        partial(_run_batch, work, batch, name if label else "", remote=remote) for batch in batches
    ]
    if label:
        show_bars()
        kind, pairs = WorkKind(name, label), zip(calls, batches, strict=True)
        calls = [TrackedCall(call, kind, items=len(batch)) for call, batch in pairs]
    return run_calls(calls, name)


def run_calls(calls: Sequence[Callable[[], list[R]]], name: str) -> list[R]:
    """Run each call as a Dask task whose key starts with `name`, and join the returned lists.

    This waits for all the calls. Without a cluster, a single call that has no bar is made
    directly, not through Dask.
    """
    if len(calls) == 1 and not (active_client() or isinstance(calls[0], TrackedCall)):
        return calls[0]()
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def _run_batch(work: Callable[[T], R], items: Sequence[T], name: str, *, remote: bool) -> list[R]:
    """Return `work(item)` for each item of one batch. This is the function that a task runs.

    The calls are concurrent if `remote` is true, or once they prove to spend most time waiting.
    Each is reported under `name`, unless that is empty.
    """
    prepare_process()
    if not name:
        return list(io_map(work, items, remote=remote))
    reporter = TaskReporter(name)

    def reported(item: T) -> R:
        """Return `work(item)`, and report the item as done or failed."""
        with reporter.reading(label_of(item)):
            return work(item)

    return list(io_map(reported, items, remote=remote))
