"""A worker's part in finding the box that kills workers, which `worker_deaths.py` explains."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from camels_lake.execution.dashboard_events import sanitise
from camels_lake.execution.dask_internals import ask_scheduler, run_on_scheduler_of
from camels_lake.execution.worker_deaths import (
    RUNNING_REQUEST,
    SUSPECT_REQUEST,
    killed_worker_error,
)

if TYPE_CHECKING:
    from distributed import Worker

_TRUST_SECONDS = 0.25  # for how long a worker relies on the answer that there are no suspects

# When each worker of this process last heard that there are no suspects.
_cleared_at: "weakref.WeakKeyDictionary[Worker, float]" = weakref.WeakKeyDictionary()
_suspects_turn = threading.RLock()


def is_suspect(worker: "Worker", key: Any) -> bool:
    """Return whether a worker has died with the task `key`. This may ask the scheduler.

    A worker's first call makes sure that the scheduler keeps the record.
    """
    from camels_lake.execution.progress_plugin import add_progress_plugin

    asked_at = time.monotonic()
    if worker in _cleared_at and asked_at - _cleared_at[worker] < _TRUST_SECONDS:
        return False
    with suppress(OSError):  # a lost connection is for the computation to report
        if worker not in _cleared_at:
            run_on_scheduler_of(worker, add_progress_plugin)
        answer = ask_scheduler(worker, SUSPECT_REQUEST, key=key)
        _cleared_at[worker] = asked_at if answer is None else -_TRUST_SECONDS
        return bool(answer)
    return False


@contextmanager
def watched_item(worker: Any, key: Any, label: str) -> Iterator[None]:
    """Run a suspect's item `label` while no other does, and with the scheduler's knowledge.

    Raises `ResourceError` instead if the item has already killed its workers.
    """
    task = {"worker": worker.address, "key": key}
    with _suspects_turn:
        if not ask_scheduler(worker, RUNNING_REQUEST, label=sanitise(label), **task):
            raise killed_worker_error(label)
        try:
            yield
        finally:
            with suppress(OSError):
                ask_scheduler(worker, RUNNING_REQUEST, label=None, **task)
