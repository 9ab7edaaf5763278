"""Runs many short calls now, a batch to a task."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import dask

from camels_lake.execution.tasks import prepare_process
from camels_lake.store.storage import Folder, Storage

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 16


def in_batches(
    work: Callable[[T], R], items: Sequence[T], name: str, size: int, storage: Storage | None = None
) -> list[R]:
    """`work` of each item, in order, wherever Dask computes. The first failure is raised.

    Give the `storage` of work that mostly waits for it.
    """
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    calls = [
        partial(_each, work, items[at : at + size], storage) for at in range(0, len(items), size)
    ]
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def map_reads(work: Callable[[T], R], items: Sequence[T], storage: Storage | None) -> list[R]:
    """`work` of each item, where it is a few small reads: over a network, many at once."""
    if isinstance(storage, Folder | None):
        return list(map(work, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "camels-lake-read") as pool:
        return list(pool.map(work, items))


def _each(work: Callable[[T], R], items: Sequence[T], storage: Storage | None) -> list[R]:
    prepare_process()
    return map_reads(work, items, storage)
