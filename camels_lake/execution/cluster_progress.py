"""Progress bars for lazy results that are computed on a Dask cluster.

A scheduler plugin publishes an event when a computation starts and when it ends. The client that
asked for the computation opens a bar at the first event and closes it at the second. In between,
the bar polls the plugin, since only the scheduler knows the graph after culling and fusion.

This module is also a client preload, which is how clients that are created later get bars.
"""

import asyncio
import atexit
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin

from camels_lake.execution.dask_internals import (
    existing_clients,
    is_waiting_for_a_client,
    task_layers,
)
from camels_lake.execution.progress_bar import ProgressBar, ProgressCount
from camels_lake.execution.progress_layers import (
    TaskLabels,
    count_progress,
    label_tasks,
    layer_labels,
)

_TOPIC = "camels-lake-progress"
_FINISHED_STATES = "memory", "released", None  # None: the scheduler has forgotten the task

_watched_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_open_bars: dict[str, ProgressBar] = {}  # by the computation's ID


@dataclass
class _Computation:
    """A graph that a client has submitted and that is still running."""

    client_id: str
    outputs: set[Key]
    pending: set[Key]  # the outputs that are not ready yet
    task_labels: TaskLabels | None = None  # found when a bar first asks


class ProgressPlugin(SchedulerPlugin):
    """The scheduler plugin that announces computations and counts their finished tasks."""

    name = "camels-lake-progress"
    idempotent = True

    def __init__(self) -> None:
        self._computations: dict[str, _Computation] = {}  # by ID
        self._ids_by_output: defaultdict[Key, set[str]] = defaultdict(set)

    async def start(self, scheduler: Scheduler) -> None:
        """Remember the scheduler that this plugin was added to."""
        self._scheduler = scheduler

    def update_graph(
        self,
        scheduler: Scheduler,
        *,
        client: str,
        keys: set[Key],
        tasks: list[Key],
        stimulus_id: str,
        **kwargs: Any,
    ) -> None:
        """Start tracking a submitted graph, and publish a "start" event with its layers' names.

        A graph is ignored if all its outputs are ready, if one has failed, or if it has no layers.
        """
        states = scheduler.get_task_status(keys)
        pending = {key for key, state in states.items() if state not in ("memory", None)}
        layers = {layer for key in tasks for layer in task_layers(scheduler.tasks[key].run_spec)}
        if not (pending and layers) or "erred" in states.values():
            return
        self._computations[stimulus_id] = _Computation(client, set(keys), pending)
        for key in pending:
            self._ids_by_output[key].add(stimulus_id)
        event = {"action": "start", "client": client, "id": stimulus_id, "layers": list(layers)}
        scheduler.log_event(_TOPIC, event)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Note that an output task has finished, and end the computations that it completes.

        If the task failed or was forgotten, every computation that waits for it is ended. Other
        tasks and other changes of state are ignored.
        """
        if key not in self._ids_by_output or finish not in ("memory", "erred", "forgotten"):
            return
        for computation_id in self._ids_by_output.pop(key):
            pending = self._computations[computation_id].pending
            pending.remove(key)
            if finish != "memory" or not pending:
                self._end(computation_id)

    def _end(self, computation_id: str) -> None:
        """Forget a computation, and announce that it has ended."""
        computation = self._computations.pop(computation_id)
        for key in computation.pending:
            self._ids_by_output[key].remove(computation_id)
            if not self._ids_by_output[key]:
                del self._ids_by_output[key]
        event = {"action": "end", "client": computation.client_id, "id": computation_id}
        self._scheduler.log_event(_TOPIC, event)

    def count(self, computation_id: str, labels: dict[str, str]) -> ProgressCount | None:
        """Return a computation's progress in the layers of `labels`, or None if it has ended.

        It is also None if the computation has no task in those layers. `labels` gives the bar's
        label by layer name.
        """
        computation = self._computations.get(computation_id)
        if computation is None:
            return None
        if computation.task_labels is None:
            computation.task_labels = label_tasks(self._needed_tasks(computation.outputs), labels)
        if not computation.task_labels:
            return None
        states = self._scheduler.get_task_status(computation.task_labels)
        return count_progress(computation.task_labels, lambda key: states[key] in _FINISHED_STATES)

    def _needed_tasks(self, outputs: Iterable[Key]) -> list[tuple[Key, object]]:
        """Return (key, task) for the outputs and for every task that they depend on."""
        stack = [self._scheduler.tasks[key] for key in outputs]
        needed = set(stack)
        while stack:
            unseen = stack.pop().dependencies - needed
            needed |= unseen
            stack += unseen
        return [(task.key, task.run_spec) for task in needed]


def _count_on_scheduler(
    computation_id: str, labels: dict[str, str], dask_scheduler: Scheduler
) -> ProgressCount | None:
    """Return the plugin's count of a computation. `Client.run_on_scheduler` runs this."""
    plugin = dask_scheduler.plugins[ProgressPlugin.name]
    assert isinstance(plugin, ProgressPlugin)
    return plugin.count(computation_id, labels)


def watch_existing_clients() -> None:
    """Make every running client of this process show bars, if it does not already."""
    for client in existing_clients():
        # An asynchronous client needs no bars, since no call waits for it.
        needs_bars = client.status == "running" and not client.asynchronous
        if needs_bars and client not in _watched_clients:
            client.sync(dask_setup, client)


async def dask_setup(client: Client) -> None:
    """Add the plugin to a client's scheduler, and subscribe the client to its events.

    This does nothing if no layer has a progress bar in this process, and any failure is ignored.
    """
    if not layer_labels:  # a worker process has inherited the preload with Dask's settings
        return
    _watched_clients.add(client)
    # A scheduler that lacks camels_lake must stay usable for other work.
    with suppress(Exception):
        await client.register_plugin(ProgressPlugin())
        client.subscribe_topic(_TOPIC, partial(_handle_event, weakref.proxy(client)))


async def _handle_event(client: Client, timed_event: tuple[float, dict[str, Any]]) -> None:
    """Open or close the bar of a computation that this client asked for."""
    _, event = timed_event
    computation_id = event["id"]
    if event["client"] != client.id:
        return
    if event["action"] == "start":
        tracked = layer_labels.copy()
        labels = {layer: tracked[layer] for layer in event["layers"] if layer in tracked}
        if labels:
            _open_bars[computation_id] = ProgressBar(partial(_poll, client, computation_id, labels))
    elif computation_id in _open_bars:
        # The client hears of the results only after this handler returns, so the bar is gone
        # before the waiting call prints anything. Closing needs a thread, because the bar may be
        # in a poll that needs this event loop.
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            await asyncio.to_thread(_close_bar, computation_id)


def _poll(client: Client, computation_id: str, labels: dict[str, str]) -> ProgressCount | None:
    """Return a computation's progress, as the scheduler counts it, or None if that fails.

    If no thread is waiting for any result, this closes the computation's bar and returns None.
    """
    if not is_waiting_for_a_client():
        _close_bar(computation_id)
        return None
    try:
        return client.run_on_scheduler(_count_on_scheduler, computation_id, labels)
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
