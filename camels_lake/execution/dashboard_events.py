"""The events by which workers and clients tell a cluster's scheduler how their work is going.

Without a cluster, nothing here has any effect.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from camels_lake.runtime.http import without_secrets

if TYPE_CHECKING:
    from distributed import Worker

# Each topic is followed by the values of its events.
# A task's key, the changes in its items, bytes and bytes due, and the bytes that it has planned.
ADVANCE_TOPIC = "camels-lake-advance"
DONE_TOPIC = "camels-lake-done"  # the kind of task, seconds, lake, and the items' labels
FAILED_TOPIC = "camels-lake-failed"  # the kind of task, its key, lake, label, and message or None
GAP_TOPIC = "camels-lake-gap"  # the kind of task, lake, and the label of a box that proved absent
DEATH_TOPIC = "camels-lake-death"  # the worker, a message, and its tasks if they will be retried
BEGIN_TOPIC = "camels-lake-begin"  # the work's ID, client, label, items, bytes, and `is_overall`
STEP_TOPIC = "camels-lake-step"  # the work's ID, and how many more of its items are done
END_TOPIC = "camels-lake-end"  # the work's ID, and whether it is complete
LAKE_TOPIC = "camels-lake-lake"  # lake, suite, volume, and whether the lake may not exist yet
REQUEST_TOPIC = "camels-lake-request"  # lake, suite, volume, set, product, runs and snapshots
# The lake, "ingest" or "verify", the IDs of the call and of the work, (label, action) of each
# success, and (label, message) of each failure.
OUTCOMES_TOPIC = "camels-lake-outcomes"

_LONGEST_TEXT = 4096


def send_from_worker(worker: "Worker | None", topic: str, *values: Any) -> None:
    """Send an event to a worker's scheduler without waiting, unless `worker` is None."""
    if worker is not None:
        with suppress(OSError):  # a lost connection is for the computation to report
            worker.log_event(topic, sanitised(values))


def sanitised(values: Iterable[Any]) -> list[Any]:
    """Return the values of an event, with `sanitise` applied to those that are text."""
    return [sanitise(value) if isinstance(value, str) else value for value in values]


def sanitise(text: str) -> str:
    """Return `text` without secrets, shortened, and as valid UTF-8, which Dask requires.

    Another library's error message may contain a password or a key.
    """
    return without_secrets(text)[:_LONGEST_TEXT].encode(errors="replace").decode()
