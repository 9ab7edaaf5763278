"""The events by which work on a cluster reports to the dashboard's Lake tab.

Without a cluster, nothing here has any effect.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from camels_lake.errors import message_of
from camels_lake.execution.active import active_client, active_worker
from camels_lake.runtime.http import without_secrets

LAKE_TOPIC, DONE_TOPIC, FAILED_TOPIC = "camels-lake-lake", "camels-lake-done", "camels-lake-failed"
_LONGEST_TEXT = 4096


def announce_lake(location: str, suite: str, volume: str) -> None:
    """Make the dashboard show the coverage of this suite and volume of the lake at `location`."""
    _log_event(active_client(), LAKE_TOPIC, location, suite, volume)


def announce_failure(task: str, label: str, message: str) -> None:
    """Tell the dashboard that a task of the kind `task` failed on the item named `label`."""
    _log_event(active_client(), FAILED_TOPIC, task, label, message)


class TaskReporter:
    """A reporter of one task's throughput and failures, from a worker to the dashboard.

    Create it on the task's own thread, where the worker can be found. Any thread may then use it.
    """

    def __init__(self, task: str) -> None:
        self._task, self._worker = task, active_worker()
        self._lake: tuple[str, str, str] | None = None

    @contextmanager
    def counting(self, count: int = 1) -> Iterator[None]:
        """Report the block's duration as `count` finished items, unless the block raises."""
        start = time.monotonic()
        yield
        _log_event(self._worker, DONE_TOPIC, self._task, time.monotonic() - start, count)

    def announce(self, lake: tuple[str, str, str]) -> None:
        """Make the dashboard show the coverage of a lake, given as (location, suite, volume)."""
        if lake != self._lake:
            self._lake = lake
            _log_event(self._worker, LAKE_TOPIC, *lake)

    @contextmanager
    def reading(self, label: str, lake: tuple[str, str, str]) -> Iterator[None]:
        """Report a block that reads the box `label`: its lake, and its duration or its failure."""
        self.announce(lake)
        try:
            with self.counting():
                yield
        except Exception as error:
            _log_event(self._worker, FAILED_TOPIC, self._task, label, message_of(error))
            raise


def _log_event(sender: Any, topic: str, *values: str | float) -> None:
    """Send an event to the scheduler through `sender`, a client or worker, unless that is None."""
    if sender is not None:
        with suppress(OSError):  # a lost connection is for the computation to report
            sender.log_event(
                topic, [_sanitise(value) if isinstance(value, str) else value for value in values]
            )


def _sanitise(text: str) -> str:
    """Return `text` without secrets, shortened, and as valid UTF-8, which Dask requires.

    Another library's error message may contain a password or a key.
    """
    return without_secrets(text)[:_LONGEST_TEXT].encode(errors="replace").decode()
