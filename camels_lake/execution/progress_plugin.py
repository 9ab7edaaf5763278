"""The scheduler plugin that follows all work on a cluster, for the dashboard and clients' bars.

Only the scheduler knows a lazy result's graph after culling and fusion, so a sweep is counted from
the tracked tasks that it receives. Eager work is announced by its client.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from camels_lake.errors import counted, listing
from camels_lake.execution import dashboard_events as events
from camels_lake.execution.dask_internals import add_scheduler_request
from camels_lake.execution.tally import Progress, Tally
from camels_lake.execution.task_descriptions import (
    DescribedCall,
    find_tracked,
    tally_of,
    tracked_calls,
)
from camels_lake.execution.worker_deaths import RUNNING_REQUEST, SUSPECT_REQUEST, WorkerDeaths
from camels_lake.store.stored_products import product_label

BAR_TOPIC = "camels-lake-progress"  # tells clients when their computations start and end
MOST_ENDED = 50

State = Literal["running", "finished", "failed", "stopped"]


@dataclass(eq=False)
class Work:
    """One piece of work on the cluster: a computation, or a stage of an ingestion."""

    id: str
    client_id: str
    tally: Tally
    is_overall: bool = False  # it is made of the other work that its client does meanwhile
    is_repeat: bool = False  # it only waits for tasks that other work counts already
    overall: "Work | None" = None  # the work that this is a part of
    state: State = "running"
    ended_at: float = 0  # Unix time
    error: str = ""  # that of a tracked task which raised, and so ended it
    failed: set[str] = field(default_factory=set)  # the labels of the items that failed
    keys: set[Key] = field(default_factory=set)  # of its unfinished tracked tasks
    outputs: set[Key] = field(default_factory=set)  # of a computation: those not ready yet


class ProgressPlugin(SchedulerPlugin):
    """The scheduler plugin that keeps a tally of each piece of work, and watches workers' deaths.

    Attributes
    ----------
    running
        The work in progress, by ID.
    ended
        The latest work to have ended, newest first.
    calls
        The tracked calls of each unfinished task, by its key.
    """

    name = "camels-lake-progress"

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.running: dict[str, Work] = {}
        self.ended: deque[Work] = deque(maxlen=MOST_ENDED)
        self.calls: dict[Key, list[DescribedCall]] = {}
        self._by_task: defaultdict[Key, list[Work]] = defaultdict(list)
        self._by_output: defaultdict[Key, list[Work]] = defaultdict(list)
        self._deaths = WorkerDeaths(scheduler.allowed_failures)
        add_scheduler_request(scheduler, SUSPECT_REQUEST, self._deaths.is_suspect)
        add_scheduler_request(scheduler, RUNNING_REQUEST, self._deaths.set_running)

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
        """Add a submitted task to its eager work, or start to follow a submitted computation.

        A graph is ignored if it has no tracked task, if all its outputs are ready, or if one has
        failed.
        """
        tracked = find_tracked((key, scheduler.tasks[key].run_spec) for key in tasks)
        for key, (call, *_) in list(tracked.items()):
            if call.kind.work_id:
                if work := self.running.get(call.kind.work_id):
                    work.tally.add_task(key, call.items, call.size)
                    self._follow(work, {key: [call]})
                del tracked[key]
        if not tracked:
            return
        states = scheduler.get_task_status(keys)
        outputs = {key for key, state in states.items() if state not in ("memory", None)}
        if not outputs or "erred" in states.values():
            return
        work = Work(stimulus_id, client, tally_of(tracked), outputs=outputs)
        for key, state in scheduler.get_task_status(list(tracked)).items():
            if state == "memory":
                work.tally.finish(key)
                del tracked[key]
        work.is_repeat = tracked.keys() <= self._by_task.keys()
        self._begin(work)
        self._follow(work, tracked)
        for key in outputs:
            self._by_output[key].append(work)
        scheduler.log_event(BAR_TOPIC, {"action": "start", "client": client, "id": work.id})

    def _begin(self, work: Work) -> None:
        """List a piece of work as running, and as a part of its client's overall work, if any."""
        same_client = (each for each in self.running.values() if each.client_id == work.client_id)
        work.overall = next((each for each in same_client if each.is_overall), None)
        self.running[work.id] = work

    def _follow(self, work: Work, tracked: dict[Key, list[DescribedCall]]) -> None:
        """Make the tasks `tracked` count towards a piece of work."""
        self.calls |= tracked
        work.keys.update(tracked)
        for key in tracked:
            self._by_task[key].append(work)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Count a task that has ended, and end the computations that it completes or spoils."""
        if finish not in ("memory", "erred", "forgotten"):
            return
        self._deaths.forget(key)
        self.calls.pop(key, None)
        for work in self._by_task.pop(key, ()):
            work.keys.discard(key)
            if finish == "memory":
                work.tally.finish(key)
            elif error := kwargs.get("exception_text"):
                work.error = events.sanitise(error)
        for work in self._by_output.pop(key, ()):
            work.outputs.discard(key)
            # The error of one box is raised only after all the others have been computed.
            has_run_all = finish == "erred" and work.failed and not (work.keys or work.error)
            if finish != "memory" and not has_run_all:
                self._end(work, "failed" if finish == "erred" else "stopped")
            elif has_run_all or not work.outputs:
                self._end(work, "finished")

    def _end(self, work: Work, state: State) -> None:
        """Move a piece of work to those that have ended, and tell its client."""
        del self.running[work.id]
        for index, keys in ((self._by_task, work.keys), (self._by_output, work.outputs)):
            for key in keys:
                index[key].remove(work)
                if not index[key]:
                    del index[key]
        for key in work.keys - self._by_task.keys():
            del self.calls[key]
        work.keys, work.outputs = set(), set()
        work.state, work.ended_at = state, time.time()
        work.tally.stop(is_complete=state == "finished")
        if not work.is_repeat:
            self.ended.appendleft(work)
        event = {"action": "end", "client": work.client_id, "id": work.id}
        self._scheduler.log_event(BAR_TOPIC, event)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """Mark the work of a client that has gone as stopped."""
        for work in list(self.running.values()):
            if work.client_id == client:
                self._end(work, "stopped")

    def restart(self, scheduler: Scheduler) -> None:
        """Mark all work as stopped, since a restart of the cluster discards every task."""
        for work in list(self.running.values()):
            self._end(work, "stopped")

    def log_event(self, topic: str, msg: Any) -> None:
        """Apply an event from `dashboard_events.py`, or Dask's report that a busy worker died."""
        if topic == events.ADVANCE_TOPIC:
            key, done, received, pending, planned = msg
            for work in self._by_task.get(key, ()):
                work.tally.advance(key, done, received, pending, planned)
                if work.overall and work.overall.state == "running" and not work.is_repeat:
                    work.overall.tally.add(received=received)
        elif topic == events.FAILED_TOPIC:
            _, key, _, label, message = msg
            for work in self._by_task.get(key, ()):
                if message is not None:
                    _add_failures(work, [label])
                if self.calls[key][0].kind.work_id:  # its task returns the error, and so succeeds
                    work.tally.finish(key, failed=True)
        elif topic == events.OUTCOMES_TOPIC:
            *_, work_id, _, failures = msg
            if found := self._find(work_id):
                _add_failures(found, [label for label, _ in failures])
        elif topic == events.BEGIN_TOPIC:
            work_id, client, label, total, size, is_overall = msg
            self._begin(Work(work_id, client, Tally(label, total, size), is_overall))
        elif topic == events.STEP_TOPIC and msg[0] in self.running:
            self.running[msg[0]].tally.add(done=msg[1])
        elif topic == events.END_TOPIC and msg[0] in self.running:
            self._end(self.running[msg[0]], "finished" if msg[1] else "stopped")
        elif topic == "all" and msg.get("processing-tasks"):
            self._lose_worker(msg["worker"], msg["processing-tasks"], msg.get("expected"))

    def _lose_worker(self, worker: str, keys: Iterable[Key], is_expected: bool | None) -> None:
        """Take back the progress of a worker's tasks and, unless it was meant to go, report it."""
        keys = list(keys)
        for key in keys:
            for work in self._by_task.get(key, ()):
                work.tally.restart(key)
        if not is_expected:
            self._report_death(worker, [key for key in keys if key in self._scheduler.tasks])

    def _report_death(self, worker: str, keys: list[Key]) -> None:
        """Record that a worker died with these tasks, and publish that with their items' names."""
        running, tasks = self._deaths.record(worker, keys), self._scheduler.tasks
        calls = [call for key in keys for call in tracked_calls(tasks[key].run_spec)]
        labels = {product_label(*box) for call in calls for box in call.boxes}
        labels |= {call.label for call in calls if call.label}
        given = listing(sorted(labels)) if labels else counted(len(keys), "task")
        message = f"It died while it ran {running}." if running else f"It died with {given} to do."
        has_given_up = "erred" in self._scheduler.get_task_status(keys).values()
        event = [worker, events.sanitise(message), [] if has_given_up else keys]
        self._scheduler.log_event(events.DEATH_TOPIC, event)

    def _find(self, work_id: str) -> Work | None:
        """Return the recent work with this ID or, given a client's ID, its overall work."""
        for work in (*self.running.values(), *self.ended):
            is_clients = work.is_overall and work.state == "running" and work.client_id == work_id
            if work.id == work_id or is_clients:
                return work
        return None


def _add_failures(work: Work, labels: list[str]) -> None:
    """Count failed items in a piece of work, and in the overall work that it is a part of."""
    for each in filter(None, (work, work.overall)):
        each.failed.update(labels)


def progress_plugin(scheduler: Scheduler) -> ProgressPlugin:
    """Return a scheduler's `ProgressPlugin`, which is added first if it has none."""
    if ProgressPlugin.name not in scheduler.plugins:
        scheduler.add_plugin(ProgressPlugin(scheduler))
    plugin = scheduler.plugins[ProgressPlugin.name]
    assert isinstance(plugin, ProgressPlugin)
    return plugin


def add_progress_plugin(dask_scheduler: Scheduler) -> None:
    """Add a `ProgressPlugin` to a scheduler that has none. Clients and workers have this run."""
    progress_plugin(dask_scheduler)


def measure_work(work_id: str, dask_scheduler: Scheduler) -> Progress | None:
    """Return the progress of running work, or else None. `Client.run_on_scheduler` runs this."""
    work = progress_plugin(dask_scheduler).running.get(work_id)
    return work.tally.measure() if work else None
