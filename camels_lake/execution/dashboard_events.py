"""The events by which workers and clients tell a cluster's scheduler how their work is going.

Without a cluster, nothing here has any effect.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from camels_lake.execution.active import active_client
from camels_lake.runtime.http import without_secrets

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

# Each topic is followed by the values of its events.
ADVANCE_TOPIC = "camels-lake-advance"  # a task's key; changes in its items, bytes and bytes due
DONE_TOPIC = "camels-lake-done"  # the kind of task, seconds, lake, and the items' labels
FAILED_TOPIC = "camels-lake-failed"  # the kind of task, its key, lake, label, and message or None
DEATH_TOPIC = "camels-lake-death"  # the worker, the keys of its tasks, and the running item or ""
BEGIN_TOPIC = "camels-lake-begin"  # the work's ID, client, label, items, bytes, and `is_overall`
STEP_TOPIC = "camels-lake-step"  # the work's ID, and how many more of its items are done
END_TOPIC = "camels-lake-end"  # the work's ID, and whether it is complete
LAKE_TOPIC = "camels-lake-lake"  # lake, suite, volume, and whether the lake may not exist yet
REQUEST_TOPIC = "camels-lake-request"  # lake, suite, volume, set, product, runs and snapshots
# The lake, "ingest" or "verify", the IDs of the call and of the work, (label, action) of each
# success, and (label, message) of each failure.
OUTCOMES_TOPIC = "camels-lake-outcomes"

_LONGEST_TEXT = 4096


def announce_lake(location: str, suite: str, volume: str, *, may_be_new: bool = False) -> None:
    """Make the dashboard show the coverage of this suite and volume of the lake at `location`."""
    send_from_client([(LAKE_TOPIC, location, suite, volume, may_be_new)])


def send_from_client(events: Iterable[tuple[Any, ...]]) -> None:
    """Hand events, each a topic and its values, to the active client's scheduler, and wait.

    They do not go through Dask's log of events, which would keep them however large they are.
    """
    if client := active_client():
        # A lost connection is for the computation to report.
        with suppress(Exception):
            client.run_on_scheduler(_deliver, [_sanitised(event) for event in events])


def _deliver(events: list[tuple[Any, ...]], dask_scheduler: "Scheduler") -> None:
    """Pass events to our plugins. `Client.run_on_scheduler` runs this."""
    from camels_lake.execution.progress_plugin import add_progress_plugin

    add_progress_plugin(dask_scheduler)
    for name, plugin in list(dask_scheduler.plugins.items()):
        if name.startswith("camels-lake-"):
            for topic, *values in events:
                plugin.log_event(topic, values)


def send_from_worker(worker: "Worker | None", topic: str, *values: Any) -> None:
    """Send an event to a worker's scheduler without waiting, unless `worker` is None."""
    if worker is not None:
        with suppress(OSError):  # a lost connection is for the computation to report
            worker.log_event(topic, _sanitised(values))


def _sanitised(values: Iterable[Any]) -> list[Any]:
    """Return the values of an event, with `sanitise` applied to those that are text."""
    return [sanitise(value) if isinstance(value, str) else value for value in values]


def sanitise(text: str) -> str:
    """Return `text` without secrets, shortened, and as valid UTF-8, which Dask requires.

    Another library's error message may contain a password or a key.
    """
    return without_secrets(text)[:_LONGEST_TEXT].encode(errors="replace").decode()
