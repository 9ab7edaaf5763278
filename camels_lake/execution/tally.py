"""The running count of one piece of work, such as a sweep, and the estimate of its time left.

The bars of terminals and notebooks and the dashboard's rows all show a `Tally`'s figures.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from camels_lake.errors import byte_size

_RATE_SECONDS = 30  # the longest time over which the present rate of bytes is averaged
_HEADER_BYTES = 2_000_000  # so few bytes are likely to be only a box's header
_MOST_SAMPLES = 200  # about this many are kept of a quantity's history


class Progress(NamedTuple):
    """How far a piece of work is at one moment."""

    label: str
    done: int  # items, including those that failed
    total: int
    fraction: float  # of the work, including what running tasks have done
    bytes: int
    total_bytes: int | None  # None while it is unknown
    rate: float  # bytes per second
    elapsed: float  # seconds
    left: float | None  # seconds; None while it is unknown

    @property
    def bytes_text(self) -> str:
        """The bytes so far and, if more are known to come, in all: "1.2 GB of 5.0 GB"."""
        if self.total_bytes and self.total_bytes > self.bytes:
            return f"{byte_size(self.bytes)} of {byte_size(self.total_bytes)}"
        return byte_size(self.bytes) if self.bytes else ""

    @property
    def rate_text(self) -> str:
        """The rate in bytes or, for work that fetches none, in items; empty if nothing is done."""
        if self.bytes:
            return f"{byte_size(self.rate)}/s"
        if not (self.done and self.elapsed):
            return ""
        rate = self.done / self.elapsed
        for unit, seconds in (("s", 1), ("min", 60)):
            if rate * seconds >= 1:
                return f"{rate * seconds:,.1f}/{unit}"
        return f"{rate * 3600:.1f}/h"


def duration(seconds: float) -> str:
    """Return a time as text, such as "0:03:10"."""
    return str(timedelta(seconds=round(seconds)))


class _History:
    """The recent values of a growing quantity, with the times at which it reached them."""

    def __init__(self, start: float) -> None:
        self._start = start
        self._samples = deque([(start, 0.0)])

    def record(self, now: float, value: float) -> None:
        """Note the present value. If it has fallen, the samples above it were wrong, and go."""
        samples = self._samples
        if value == samples[-1][1]:
            return
        while samples and samples[-1][1] >= value:
            samples.pop()
        if len(samples) > 1 and samples[-1][0] - samples[-2][0] < self._spacing(now):
            samples.pop()
        samples.append((now, value))
        while len(samples) > 1 and samples[1][0] <= (self._start + now) / 2:
            samples.popleft()

    def _spacing(self, now: float) -> float:
        """Return the least number of seconds between the samples that are kept."""
        return (now - self._start) / _MOST_SAMPLES

    def since(self, moment: float) -> tuple[tuple[float, float], tuple[float, float]]:
        """Return the (time, value) of the last sample up to `moment`, and of the latest."""
        earlier = (sample for sample in reversed(self._samples) if sample[0] <= moment)
        return next(earlier, self._samples[0]), self._samples[-1]


@dataclass(slots=True)
class _Task:
    """An unfinished task: its items and expected bytes, and what it has reported so far."""

    items: int
    size: int
    done: int = 0
    received: int = 0
    pending: int = 0
    credit: float = 0  # its present share of `Tally._position`

    @property
    def bytes_to_come(self) -> int:
        """The bytes that the task has announced or, if that is more, is still expected to read."""
        return max(self.pending, self.size - self.received)


class Tally:
    """The count of the items and bytes of one piece of work. Any thread may use it.

    `total_size` is the bytes that all `total` items are expected to read. If it is given, items
    weigh as much as their sizes in the time left, and otherwise all weigh the same.
    """

    def __init__(
        self,
        label: str,
        total: int,
        total_size: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.label, self.total, self._total_size, self._clock = label, total, total_size, clock
        self._start = clock()
        self._end: float | None = None
        self._tasks: dict[Hashable, _Task] = {}
        self._done = self._received = 0
        self._bytes_to_come = total_size
        self._planned_bytes = 0  # an estimate of all of them, for tasks without sizes
        self._position = 0.0  # the weight of what is done
        self._fetching_items = self._fetched_bytes = 0  # of the finished tasks that read any
        self._positions, self._byte_counts = _History(self._start), _History(self._start)
        self._lock = threading.Lock()

    def add_task(self, key: Hashable, items: int = 1, size: int = 0) -> None:
        """List a task that does `items` of the total, and is expected to read `size` bytes."""
        self._tasks[key] = _Task(items, size)

    def advance(
        self, key: Hashable, done: int, received: int, pending: int, planned: int = 0
    ) -> None:
        """Add to a running task's finished items, its bytes, and the bytes that it still awaits.

        `planned` is the task's estimate of the bytes that the tasks which wait for it will read.
        """
        with self._lock:
            if task := self._tasks.get(key):
                self._update(task, done, received, pending)
                if planned:
                    self._planned_bytes += task.received + planned

    def restart(self, key: Hashable) -> None:
        """Take back the progress of a task whose worker has died. Its bytes stay counted."""
        with self._lock:
            if task := self._tasks.get(key):
                self._received += task.received
                self._update(task, -task.done, -task.received, -task.pending)

    def finish(self, key: Hashable, *, failed: bool = False) -> None:
        """Count a task as done. If it succeeded and counted no bytes, it read the expected ones."""
        with self._lock:
            if task := self._tasks.pop(key, None):
                uncounted = 0 if failed or task.received else task.size
                self._update(task, task.items - task.done, uncounted, -task.pending)
                self._bytes_to_come -= task.bytes_to_come
                if task.received and task.items:
                    self._fetching_items += task.items
                    self._fetched_bytes += task.received

    def add(self, done: int = 0, received: int = 0) -> None:
        """Count items and bytes that belong to no listed task."""
        with self._lock:
            self._done += done
            self._received += received
            self._position += done
            self._record()

    def stop(self, *, is_complete: bool) -> None:
        """Stop the clock. If the work `is_complete`, items that never had to run count as done."""
        with self._lock:
            self._end, self._bytes_to_come, self._planned_bytes = self._clock(), 0, 0
            self._tasks.clear()
            if is_complete:
                self._done, self._position = self.total, self._total_size or self.total

    def _update(self, task: _Task, done: int, received: int, pending: int) -> None:
        """Apply changes to a task and to the sums over all tasks."""
        done = min(done, task.items - task.done)
        self._bytes_to_come -= task.bytes_to_come
        task.done += done
        task.received += received
        task.pending = max(0, task.pending + pending)
        self._bytes_to_come += task.bytes_to_come
        self._done += done
        self._received += received
        credit = self._share_done(task) * (task.size if self._total_size else task.items)
        self._position += credit - task.credit
        task.credit = credit
        self._record()

    def _share_done(self, task: _Task) -> float:
        """Return the fraction of a task that is done, by its items or else by its bytes."""
        by_items = task.done / task.items if task.items else 1
        expected = task.received + task.bytes_to_come
        if not task.size:
            # One download among several must not pass for the whole task.
            if self._fetching_items:
                expected = max(expected, task.items * self._fetched_bytes // self._fetching_items)
            elif task.items > 1:
                return by_items
            else:
                expected = max(expected, _HEADER_BYTES)
        return max(by_items, task.received / expected if expected else 0)

    def _record(self) -> None:
        """Add the present position and bytes to their histories."""
        now = self._clock()
        self._positions.record(now, self._position)
        self._byte_counts.record(now, self._received)

    def measure(self) -> Progress:
        """Return the present figures. Once the work has stopped, the rate is its average."""
        with self._lock:
            now = self._clock() if self._end is None else self._end
            elapsed, whole = now - self._start, self._total_size or self.total
            since, bytes_then = self._start, 0.0
            if self._end is None:
                (since, bytes_then), _ = self._byte_counts.since(
                    now - min(elapsed / 2, _RATE_SECONDS)
                )
            to_come = self._remaining_bytes()
            rate = (self._received - bytes_then) / (now - since) if now > since else 0
            left = self._time_left(now, whole - self._position) if self._end is None else None
            # Until a box has been fetched, the plan says more than the tasks' shares do.
            trusts_plan = self._planned_bytes and not self._fetching_items
            if (left is None or trusts_plan) and to_come and rate:
                left = to_come / rate
            return Progress(
                self.label,
                self._done,
                self.total,
                min(1, self._position / whole) if whole else 0,
                self._received,
                None if to_come is None else self._received + to_come,
                rate,
                elapsed,
                left,
            )

    def _remaining_bytes(self) -> int | None:
        """Return the bytes that are still to come, or None if there is no estimate of them."""
        if self._total_size:
            return self._bytes_to_come
        unstarted = self._planned_bytes - self._received
        if self.total - self._done == 1 and (self._bytes_to_come or unstarted <= 0):
            return self._bytes_to_come
        return max(unstarted, self._bytes_to_come) if unstarted > 0 else None

    def _time_left(self, now: float, remaining: float) -> float | None:
        """Return the seconds that the `remaining` weight will take, or None if that is unknown.

        The pace is that of the later half of the time so far, since cached items, which take no
        time, mostly come first. It is measured between two advances, so that it does not swing
        while a long task runs.
        """
        (then, before), (latest, position) = self._positions.since((self._start + now) / 2)
        if position <= before or latest <= then:
            return None
        left = remaining * (latest - then) / (position - before) - (now - latest)
        return left if left > 0.001 else None
