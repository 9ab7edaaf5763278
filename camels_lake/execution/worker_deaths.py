"""Finding the box that kills its worker.

Dask blames a death on every task that the worker had been given, and in the end raises an error
that has only a task's key. So once a worker has died, its tasks are *suspects*. They take turns,
and tell the scheduler which item they are about to start. An item that was running at two deaths
is not started again: its task raises an error that names it. This module has the scheduler's
side of that, and `suspect_tasks.py` the worker's.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from dask.typing import Key

from camels_lake.errors import ResourceError

SUSPECT_REQUEST, RUNNING_REQUEST = "camels_lake_is_suspect", "camels_lake_running"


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
