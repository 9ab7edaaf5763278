"""The scheduler's record of a cluster's throughput and failures, in bounded memory."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed import SchedulerPlugin

from camels_lake.execution.dashboard_events import DONE_TOPIC, FAILED_TOPIC, LAKE_TOPIC

MINUTES = 30  # of throughput that are kept
MOST_FAILURES = 100
MOST_LAKES = 8


class TaskFailure(NamedTuple):
    """One failure: its Unix time, the kind of task, the name of the item or worker, and why."""

    time: float
    task: str
    label: str
    message: str


@dataclass
class TaskTally:
    """The counts and total duration of one kind of task, and its recent completions by second."""

    done: int = 0
    failed: int = 0
    seconds: float = 0
    by_second: Counter[int] = field(default_factory=Counter)

    def add(self, seconds: float, now: float, count: int = 1) -> None:
        """Record `count` items that took `seconds` in all and finished at the time `now`.

        Counts by second that are more than `MINUTES` minutes old are discarded; the totals remain.
        """
        self.done += count
        self.seconds += seconds
        self.by_second[int(now)] += count
        while now - (oldest := next(iter(self.by_second))) > 60 * MINUTES:
            del self.by_second[oldest]

    def by_minute(self, now: float) -> list[int]:
        """Return how many items finished in each of the last `MINUTES` minutes, oldest first."""
        counts: Counter[int] = Counter()
        for second, count in self.by_second.items():
            counts[int(now - second) // 60] += count
        return [counts[ago] for ago in reversed(range(MINUTES))]


class Activity(SchedulerPlugin):
    """The scheduler plugin that collects the lakes, throughput and failures for the Lake tab."""

    name = "camels-lake-activity"

    def __init__(self) -> None:
        self.lakes: deque[tuple[str, str, str]] = deque(maxlen=MOST_LAKES)
        self.tasks: dict[str, TaskTally] = defaultdict(TaskTally)
        self.failures: deque[TaskFailure] = deque(maxlen=MOST_FAILURES)

    def log_event(self, topic: str, msg: Any) -> None:
        """Record an event from `dashboard_events.py`, or Dask's report that a busy worker died."""
        if topic == LAKE_TOPIC and tuple(msg) not in self.lakes:
            self.lakes.append(tuple(msg))
        elif topic == DONE_TOPIC:
            task, seconds, count = msg
            self.tasks[task].add(seconds, time.monotonic(), count)
        elif topic == FAILED_TOPIC:
            self.tasks[msg[0]].failed += 1
            self.failures.appendleft(TaskFailure(time.time(), *msg))
        elif topic == "all" and msg.get("processing-tasks") and not msg.get("expected"):
            message = f"The worker died with {len(msg['processing-tasks']):,} of the tasks."
            self.failures.appendleft(TaskFailure(time.time(), "worker", msg["worker"], message))
