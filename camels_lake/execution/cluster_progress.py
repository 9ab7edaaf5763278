"""Progress bars for lazy results that are computed on a Dask cluster.

The scheduler's plugin publishes an event when a computation starts and when it ends. The client
that asked for the computation opens a bar at the first event and closes it at the second. In
between, the bar polls the plugin.

This module is also a client preload, which is how clients that are created later get bars.
"""

import asyncio
import atexit
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client

from camels_lake.execution.dask_internals import existing_clients, is_waiting_for_a_client
from camels_lake.execution.progress_bar import ProgressBar, lazy_bars_wanted
from camels_lake.execution.progress_plugin import BAR_TOPIC, add_progress_plugin, measure_work
from camels_lake.execution.tally import Progress

_watched_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_open_bars: dict[str, ProgressBar] = {}  # by the computation's ID


def watch_existing_clients() -> None:
    """Make every running client of this process show bars, if it does not already."""
    for client in existing_clients():
        # An asynchronous client needs no bars, since no call waits for it.
        needs_bars = client.status == "running" and not client.asynchronous
        if needs_bars and client not in _watched_clients:
            client.sync(dask_setup, client)


async def dask_setup(client: Client) -> None:
    """Add the plugin to a client's scheduler, and subscribe the client to its events.

    This does nothing if this process has not asked for bars, and any failure is ignored.
    """
    if not lazy_bars_wanted.is_set():  # a worker has inherited the preload with Dask's settings
        return
    _watched_clients.add(client)
    # A scheduler that lacks camels_lake must stay usable for other work.
    with suppress(Exception):
        await client.run_on_scheduler(add_progress_plugin)
        client.subscribe_topic(BAR_TOPIC, partial(_handle_event, weakref.proxy(client)))


async def _handle_event(client: Client, timed_event: tuple[float, dict[str, Any]]) -> None:
    """Open or close the bar of a computation that this client asked for."""
    _, event = timed_event
    computation_id = event["id"]
    if event["client"] != client.id:
        return
    if event["action"] == "start":
        _open_bars[computation_id] = ProgressBar(partial(_poll, client, computation_id))
    elif computation_id in _open_bars:
        # The client hears of the results only after this handler returns, so the bar is gone
        # before the waiting call prints anything. Closing needs a thread, because the bar may be
        # in a poll that needs this event loop.
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            await asyncio.to_thread(_close_bar, computation_id)


def _poll(client: Client, computation_id: str) -> Progress | None:
    """Return a computation's progress, as the scheduler counts it, or None if that fails.

    If no thread is waiting for any result, this closes the computation's bar and returns None.
    """
    if not is_waiting_for_a_client():
        _close_bar(computation_id)
        return None
    return poll_work(client, computation_id)


def poll_work(client: Client, work_id: str) -> Progress | None:
    """Return the progress of running work, as the scheduler counts it, or None if that fails."""
    try:
        return client.run_on_scheduler(measure_work, work_id)
    except Exception:  # a lost connection is for the computation to report
        return None


def _close_bar(computation_id: str) -> None:
    """Close a computation's bar, if it is still open."""
    if bar := _open_bars.get(computation_id):
        bar.close()
        _open_bars.pop(computation_id, None)


@atexit.register
def _close_all_bars() -> None:
    """Close any bars that Ctrl-C has left open, so that the terminal gets its cursor back."""
    for computation_id in list(_open_bars):
        _close_bar(computation_id)
