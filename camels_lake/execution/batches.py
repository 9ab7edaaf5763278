"""Runs many short calls now, a batch to a task."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import dask

from camels_lake.execution.tasks import prepare_process

T = TypeVar("T")
R = TypeVar("R")


def in_batches(work: Callable[[T], R], items: Sequence[T], name: str, size: int) -> list[R]:
    """`work` of each item, in order, wherever Dask computes. The first failure is raised."""
    # Inside a partial, the items are safe from Dask's search for keys and collections.
    calls = [partial(_each, work, items[at : at + size]) for at in range(0, len(items), size)]
    tasks = [dask.delayed(call)(dask_key_name=f"{name}-{uuid.uuid4().hex}") for call in calls]
    return [result for batch in dask.compute(*tasks) for result in batch]


def _each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    prepare_process()
    return list(map(work, items))
