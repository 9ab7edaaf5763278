"""The scheduler's record of a cluster's throughput, failures and lakes, in bounded memory."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from camels_lake.dashboard.failures import INGEST, FailureLog
from camels_lake.dashboard.requested import SuiteRequests, output_bits
from camels_lake.execution import dashboard_events as events
from camels_lake.execution.progress_plugin import ProgressPlugin
from camels_lake.store.stored_products import parse_label

MINUTES = 30  # of throughput that are kept
MOST_SUITES = 16
WORKER = "worker"  # the activity under which a worker's death is listed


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
    """The scheduler plugin that collects the lakes, throughput and failures for the Lake tab.

    It must be added after `progress`, which finds the tracked tasks.
    """

    name = "camels-lake-activity"

    def __init__(self, progress: ProgressPlugin) -> None:
        self.progress = progress
        self.suites: dict[tuple[str, str, str], SuiteRequests] = {}  # by location, suite, volume
        self.tasks: dict[str, TaskTally] = defaultdict(TaskTally)
        self.failures = FailureLog()
        self._orphans: dict[str, set[Key]] = {}  # the unfinished tasks of each dead worker

    def _requests(self, location: str, suite: str, volume: str) -> SuiteRequests:
        """Return the record of a lake's suite. A new one may push out the oldest."""
        key = location, suite, volume
        if key not in self.suites:
            self.suites[key] = SuiteRequests(*key)
            if len(self.suites) > MOST_SUITES:
                del self.suites[next(iter(self.suites))]
        return self.suites[key]

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **kwargs: Any) -> None:
        """Note the boxes that a submitted sweep is asked for, and the products that they need."""
        snapshots = defaultdict(list)
        for key in tasks:
            for call in self.progress.calls.get(key, ()):
                for run, number in call.boxes:
                    snapshots[call.kind, run].append(number)
        for (kind, (suite, volume, name)), numbers in snapshots.items():
            requests = self._requests(events.sanitise(kind.lake), suite, volume)
            requests.add(name, "", kind.products, output_bits(numbers))

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Mark a worker's death as resolved once all its tasks have ended elsewhere."""
        if self._orphans and finish in ("memory", "erred", "forgotten"):
            for worker, keys in list(self._orphans.items()):
                keys.discard(key)
                if not keys:
                    del self._orphans[worker]
                    self.failures.resolve("", WORKER, worker)

    def log_event(self, topic: str, msg: Any) -> None:
        """Record an event from `dashboard_events.py`."""
        if topic == events.DONE_TOPIC:
            name, seconds, lake, labels = msg
            self.tasks[name].add(seconds, time.monotonic(), len(labels))
            for label in labels:
                self.failures.resolve(lake, name, label)
        elif topic == events.FAILED_TOPIC:
            name, _, lake, label, message = msg
            self.tasks[name].failed += 1
            if message is not None:
                self.failures.add(lake, name, label, message)
        elif topic == events.GAP_TOPIC:
            self._expect_no_more(*msg)
        elif topic == events.OUTCOMES_TOPIC:
            lake, activity, call_id, _, successes, failures = msg
            self.failures.apply_outcomes(lake, activity, call_id, successes, failures)
            if activity == INGEST:
                self._expect_failed(lake, (label for label, _ in failures))
        elif topic == events.LAKE_TOPIC:
            *suite, may_be_new = msg
            self._requests(*suite).may_be_new = may_be_new
        elif topic == events.REQUEST_TOPIC:
            *suite, set_name, product, runs, numbers = msg
            requests, bits = self._requests(*suite), output_bits(numbers)
            for run in runs:
                requests.add(run, set_name, [product] if product else [], bits)
        elif topic == events.DEATH_TOPIC:
            worker, message, keys = msg
            self.failures.add("", WORKER, worker, message)
            if keys:
                self._orphans[worker] = set(keys)

    def _expect_no_more(self, name: str, lake: str, label: str) -> None:
        """Take a box that proved absent out of the coverage, and out of the current failures."""
        self.failures.resolve(lake, name, label)
        if parsed := parse_label(label):
            (suite, volume, run), _, number = parsed
            if number is not None and (requests := self.suites.get((lake, suite, volume))):
                requests.remove(run, output_bits([number]))

    def _expect_failed(self, lake: str, labels: Iterable[str]) -> None:
        """Expect those failed products whose runs were asked for, so that coverage shows them."""
        for (suite, volume, run), product, number in filter(None, map(parse_label, labels)):
            requests = self.suites.get((lake, suite, volume))
            if requests and run in requests.sets and number is not None:
                requests.add(run, "", [product], output_bits([number]))
