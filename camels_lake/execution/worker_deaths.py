"""Finding the box that kills its worker.

Dask blames a death on every task that the worker had been given, and in the end raises an error
that has only a task's key. So once a worker has died, its tasks are *suspects*. They take turns,
and tell the scheduler which item they are about to start. An item that was running at two deaths
is not started again: its task raises an error that names it.
"""

import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dask.typing import Key

from camels_lake.errors import ResourceError
from camels_lake.execution.dashboard_events import sanitise
from camels_lake.execution.dask_internals import ask_scheduler, run_on_scheduler_of

if TYPE_CHECKING:
    from distributed import Worker

SUSPECT_REQUEST, RUNNING_REQUEST = "camels_lake_is_suspect", "camels_lake_running"
_TRUST_SECONDS = 0.25  # for how long a worker relies on the answer that there are no suspects

# When each worker of this process last heard that there are no suspects.
_cleared_at: "weakref.WeakKeyDictionary[Worker, float]" = weakref.WeakKeyDictionary()
_suspects_turn = threading.Lock()


def killed_worker_error(label: str) -> ResourceError:
    """Return the error for the item `label`, which kills every worker that runs it."""
    return ResourceError(
        f"Every worker that ran {label or 'this task'} died, most likely for lack of memory. "
        "Use fewer, larger workers, or leave it out."
    )


class WorkerDeaths:
    """A scheduler's record of its suspects, and of the items that were running when workers died.

    Dask gives up on a task once more than `allowed_deaths` workers have died with it.
    """

    def __init__(self, allowed_deaths: int) -> None:
        self._allowed_deaths = allowed_deaths
        self._deaths: Counter[Key] = Counter()  # by suspect
        self._kills: defaultdict[Key, Counter[str]] = defaultdict(Counter)  # by suspect and item
        self._running: dict[str, tuple[Key, str]] = {}  # the suspect and item, by worker's address

    def record(self, worker: str, keys: Iterable[Key]) -> str:
        """Note that a worker died with these tasks. Return the item that it ran, if it is known."""
        self._deaths.update(keys)
        key, label = self._running.pop(worker, ("", ""))
        if key in self._deaths:
            self._kills[key][label] += 1
        return label

    def forget(self, key: Key) -> None:
        """Drop the record of a task that has ended."""
        self._deaths.pop(key, None)
        self._kills.pop(key, None)

    def is_suspect(self, key: Key) -> bool | None:
        """Return whether a task is a suspect, or None if no task is. Workers ask this."""
        return key in self._deaths if self._deaths else None

    def set_running(self, worker: str, key: Key, label: str | None) -> bool:
        """Note the item that a worker starts, or None at its end. Return False to forbid it."""
        self._running.pop(worker, None)
        if label is None:
            return True
        kills = self._kills[key][label] if key in self._kills else 0
        if kills >= 2 or (kills and self._deaths[key] >= self._allowed_deaths):
            return False
        self._running[worker] = key, label
        return True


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
