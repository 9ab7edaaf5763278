"""What work on a cluster tells the dashboard. Without a cluster, nothing here does anything."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from camels_lake.errors import LakeError
from camels_lake.execution.active import active_client, active_worker

LAKE, DONE, FAILED = "camels-lake-lake", "camels-lake-done", "camels-lake-failed"
_LONGEST_TEXT = 4096


def announce_lake(location: str, suite: str, volume: str) -> None:
    """Have the dashboard show the coverage of what `open_lake` opens with these arguments."""
    _send(LAKE, location, suite, volume)


def announce_failure(task: str, unit: str, why: Exception | str) -> None:
    named = isinstance(why, Exception) and not isinstance(why, LakeError)
    _send(FAILED, task, unit, f"{type(why).__name__}: {why}" if named else str(why))


@contextmanager
def counted(task: str) -> Iterator[None]:
    """On a worker, count the block towards the throughput of `task`, unless it raises."""
    start = time.monotonic()
    yield
    if active_worker():
        _send(DONE, task, time.monotonic() - start)


@contextmanager
def watched(task: str, unit: str, location: str, suite: str, volume: str) -> Iterator[None]:
    """On a worker, announce the lake that the block reads, and how the block ends."""
    if not active_worker():
        yield
        return
    announce_lake(location, suite, volume)
    try:
        with counted(task):
            yield
    except Exception as error:
        announce_failure(task, unit, error)
        raise


def _send(topic: str, *facts: str | float) -> None:
    if sender := active_worker() or active_client():
        with suppress(OSError):  # a lost connection is for the computation to report
            sender.log_event(topic, [_sendable(f) if isinstance(f, str) else f for f in facts])


def _sendable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which Dask cannot send."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
