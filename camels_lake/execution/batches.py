"""Running many short calls through Dask, grouped so that each task makes a batch of them."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import dask

from camels_lake.execution.active import active_client
from camels_lake.execution.dask_internals import forget_thread_pools
from camels_lake.execution.tasks import prepare_process
from camels_lake.runtime.threads import io_map

T = TypeVar("T")
R = TypeVar("R")


os.register_at_fork(after_in_child=forget_thread_pools)


def map_in_batches(
    work: Callable[[T], R], items: Sequence[T], name: str, size: int, *, remote: bool = False
) -> list[R]:
    """Return `work(item)` for each item in order, computed by Dask in tasks of `size` items.

    `work` should be a few small reads, which are made concurrently if `remote` is true. `name`
    prefixes the tasks' keys. The first failure is raised.
    """
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    batches = (items[start : start + size] for start in range(0, len(items), size))
    return run_calls([partial(_run_batch, work, batch, remote=remote) for batch in batches], name)


def run_calls(calls: Sequence[Callable[[], list[R]]], name: str) -> list[R]:
    """Run each call as a Dask task whose key starts with `name`, and join the returned lists.

    This waits for all the calls. Without a cluster, a single call is made directly, not through
    Dask.
    """
    if len(calls) == 1 and not active_client():
        return calls[0]()
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def _run_batch(work: Callable[[T], R], items: Sequence[T], *, remote: bool) -> list[R]:
    """Return `work(item)` for each item of one batch. This is the function that a task runs.

    The calls are concurrent if `remote` is true, or once they prove to spend most time waiting.
    """
    prepare_process()
    return list(io_map(work, items, remote=remote))
