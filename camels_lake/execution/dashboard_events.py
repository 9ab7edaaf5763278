"""What work on a cluster tells the dashboard. Without a cluster, nothing here does anything."""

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
    """Have the dashboard show the coverage of what `open_lake` opens with these arguments."""
    _send(active_client(), LAKE_TOPIC, location, suite, volume)


def announce_failure(task: str, unit: str, why: str) -> None:
    _send(active_client(), FAILED_TOPIC, task, unit, why)


class TaskReporter:
    """Reports from a worker. Made on the thread of a task, it serves the task's other threads."""

    def __init__(self, task: str) -> None:
        self._task, self._worker = task, active_worker()
        self._lake: tuple[str, str, str] | None = None

    @contextmanager
    def counting(self, count: int = 1) -> Iterator[None]:
        """Count the block as so many boxes towards the task's throughput, unless it raises."""
        start = time.monotonic()
        yield
        _send(self._worker, DONE_TOPIC, self._task, time.monotonic() - start, count)

    def announce(self, lake: tuple[str, str, str]) -> None:
        """Have the dashboard show a lake, given by its location, suite and volume."""
        if lake != self._lake:
            self._lake = lake
            _send(self._worker, LAKE_TOPIC, *lake)

    @contextmanager
    def reading(self, unit: str, lake: tuple[str, str, str]) -> Iterator[None]:
        """Also announce the lake, and the block's failure."""
        self.announce(lake)
        try:
            with self.counting():
                yield
        except Exception as error:
            _send(self._worker, FAILED_TOPIC, self._task, unit, message_of(error))
            raise


def _send(sender: Any, topic: str, *facts: str | float) -> None:
    if sender is not None:
        with suppress(OSError):  # a lost connection is for the computation to report
            sender.log_event(topic, [_sendable(f) if isinstance(f, str) else f for f in facts])


def _sendable(text: str) -> str:
    """Another library's error may tell a secret, and Dask cannot send bytes that are not UTF-8."""
    return without_secrets(text)[:_LONGEST_TEXT].encode(errors="replace").decode()
