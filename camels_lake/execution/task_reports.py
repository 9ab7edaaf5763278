"""What a running task reports: its bytes, the items that it finishes, and those that fail."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from camels_lake.errors import message_of
from camels_lake.execution.active import active_worker
from camels_lake.execution.dashboard_events import (
    ADVANCE_TOPIC,
    DONE_TOPIC,
    FAILED_TOPIC,
    GAP_TOPIC,
    sanitise,
    send_from_worker,
)
from camels_lake.execution.suspect_tasks import is_suspect, watched_item
from camels_lake.runtime.transfers import current_listener, listening

REPORT_SECONDS = 0.25  # the least time between a task's reports of progress to its scheduler

# Takes the changes in a task's finished items, its received bytes, and the bytes that it awaits.
# A task that plans for others adds the bytes that those will read.
Advance = Callable[..., None]


class _RunningTask:
    """The listener to a running task's bytes, which passes them on with its finished items.

    On a Dask worker they go to the scheduler, a few times a second. Elsewhere they go to `report`.
    """

    def __init__(self, report: Advance | None) -> None:
        self.worker, self._report = active_worker(), report
        self.key = self.worker.get_current_task() if self.worker else None
        self.is_suspect = bool(self.worker and is_suspect(self.worker, self.key))
        self._unsent, self._awaited = [0, 0, 0], 0
        self._sent_at = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self, received: int, pending: int) -> None:
        """Report bytes that have arrived, and the change in those that are due."""
        self.advance(0, received, pending)

    def advance(self, done: int, received: int, pending: int) -> None:
        """Report finished items and bytes."""
        if self._report:
            self._report(done, received, pending)
        elif self.worker:
            with self._lock:
                changes = zip(self._unsent, (done, received, pending), strict=True)
                self._unsent = [unsent + change for unsent, change in changes]
                is_due = time.monotonic() - self._sent_at >= REPORT_SECONDS
                # A download's end is sent at once, since a long computation may follow it.
                self._awaited += pending
                if is_due or pending > 0 or (pending and not self._awaited):
                    self._send()

    def plan(self, size: int) -> None:
        """Report that the tasks which wait for this one are expected to read `size` bytes."""
        if self._report:
            self._report(0, 0, 0, size)
        elif self.worker:
            with self._lock:
                self._send(size)

    def close(self) -> None:
        """Send the bytes that the scheduler has not heard of. It counts the task's end itself."""
        with self._lock:
            if self._unsent[1]:
                self._send()

    def _send(self, planned: int = 0) -> None:
        """Send the unsent changes to the scheduler."""
        send_from_worker(self.worker, ADVANCE_TOPIC, self.key, *self._unsent, planned)
        self._unsent, self._sent_at = [0, 0, 0], time.monotonic()


@contextmanager
def running_task(report: Advance | None) -> Iterator[None]:
    """Run a block as one task, whose progress goes to `report` or else to a worker's scheduler."""
    task = _RunningTask(report)
    try:
        with listening(task):
            yield
    finally:
        task.close()


def report_planned_bytes(size: int) -> None:
    """Tell the running task's progress bar how many bytes the rest of its sweep will fetch."""
    if size and isinstance(task := current_listener(), _RunningTask):
        task.plan(int(size))


class TaskReporter:
    """A reporter of the items that a task of the kind `name` finishes, and of those that fail.

    Create it inside the task. Any thread may then use it. With `lists_failures=False`, the
    dashboard counts failures but does not list them, since the task's caller will.
    """

    def __init__(self, name: str, *, lists_failures: bool = True) -> None:
        listener = current_listener()
        self._task = listener if isinstance(listener, _RunningTask) else _RunningTask(None)
        self._name, self._lists_failures = name.replace("_", "-"), lists_failures

    @property
    def is_suspect(self) -> bool:
        """Whether a worker has died with this task, which must then do its items one by one."""
        return self._task.is_suspect

    @contextmanager
    def counting(self, labels: Sequence[str], lake: str = "") -> Iterator[None]:
        """Report a block as the items `labels` of the lake at `lake`, unless the block raises."""
        start, task = time.monotonic(), self._task
        yield
        task.advance(len(labels), 0, 0)
        if task.worker:
            seconds, names = time.monotonic() - start, list(map(sanitise, labels))
            send_from_worker(task.worker, DONE_TOPIC, self._name, seconds, lake, names)

    @contextmanager
    def reading(
        self, label: str, lake: str = "", *, gaps: tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        """Report a block that does the one item `label`: its duration or its failure.

        The errors in `gaps` say that the item does not exist, which is no failure.
        Raises `ResourceError`, without running the block, if the item keeps killing its worker.
        """
        task = self._task
        watch = partial(watched_item, task.worker, task.key) if task.is_suspect else nullcontext
        try:
            with watch(label), self.counting([label], lake):
                yield
        except gaps:
            send_from_worker(task.worker, GAP_TOPIC, self._name, lake, label)
            raise
        except Exception as error:
            message = message_of(error) if self._lists_failures else None
            send_from_worker(task.worker, FAILED_TOPIC, self._name, task.key, lake, label, message)
            raise
