"""Sending the events of `dashboard_events.py` from a client. Without one, this has no effect."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from camels_lake.execution.active import active_client
from camels_lake.execution.dashboard_events import sanitised

if TYPE_CHECKING:
    from distributed import Scheduler


def send_from_client(events: Iterable[tuple[Any, ...]]) -> None:
    """Hand events, each a topic and its values, to the active client's scheduler, and wait.

    They do not go through Dask's log of events, which would keep them however large they are.
    """
    if client := active_client():
        # A lost connection is for the computation to report.
        with suppress(Exception):
            client.run_on_scheduler(_deliver, [sanitised(event) for event in events])


def _deliver(events: list[tuple[Any, ...]], dask_scheduler: "Scheduler") -> None:
    """Pass events to our plugins. `Client.run_on_scheduler` runs this."""
    from camels_lake.execution.progress_plugin import add_progress_plugin

    add_progress_plugin(dask_scheduler)
    for name, plugin in list(dask_scheduler.plugins.items()):
        if name.startswith("camels-lake-"):
            for topic, *values in events:
                plugin.log_event(topic, values)
