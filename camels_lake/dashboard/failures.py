"""The failures that the Lake tab lists, each of which is current until its item has succeeded."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.stored_products import parse_label, product_label

MOST_CURRENT = 200_000  # enough for every box of a suite, which coverage shows
MOST_LISTED = 100  # of the current failures, and of those that were resolved
_MOST_WHOLE_MESSAGES = 1000  # further ones are shortened, to bound the scheduler's memory
_SHORT_MESSAGE = 200

INGEST, VERIFY = "ingest", "verify"
_REWRITING_ACTIONS = "ingested", "replaced", "repaired", "restored"

FailureKey = tuple[str, str, str]  # the lake's location, the activity and the item's label


@dataclass(slots=True)
class Failure:
    """One failure: the activity, such as "ingest" or a statistic's name, the item, and why."""

    activity: str
    label: str
    message: str
    call_id: str  # of the ingestion or verification that reported it
    time: float = field(default_factory=time.time)
    number: int = field(default_factory=itertools.count().__next__)  # identifies its row


class FailureLog:
    """A cluster's failures. Both `current` and `resolved` have their oldest first."""

    def __init__(self) -> None:
        self.current: dict[FailureKey, Failure] = {}
        self.resolved: dict[FailureKey, Failure] = {}
        self._general: set[FailureKey] = set()  # those of no run, such as an unreadable folder

    def add(self, lake: str, activity: str, label: str, message: str, call_id: str = "") -> None:
        """Record a failure, in place of any earlier one of the same item."""
        key = lake, activity, label
        self.resolved.pop(key, None)
        earlier = self.current.pop(key, None)
        if earlier and call_id and earlier.call_id == call_id and message not in earlier.message:
            message = f"{earlier.message[:4096]}\n{message}"  # such as two folders of one call
        if len(self.current) >= _MOST_WHOLE_MESSAGES:
            message = message[:_SHORT_MESSAGE]
        if len(self.current) < MOST_CURRENT:
            self.current[key] = Failure(activity, label, message, call_id)
        if call_id and label.count(" ") < 2:  # a run's label has three words
            self._general.add(key)

    def resolve(self, lake: str, activity: str, label: str, call_id: str | None = None) -> None:
        """Mark an item's failure as resolved, if it has one that is not from the call `call_id`."""
        key = lake, activity, label
        if key in self.current and self.current[key].call_id != call_id:
            self.resolved[key] = self.current.pop(key)
            self._general.discard(key)
            if len(self.resolved) > MOST_LISTED:
                del self.resolved[next(iter(self.resolved))]

    def apply_outcomes(
        self,
        lake: str,
        activity: str,
        call_id: str,
        successes: Iterable[tuple[str, str]],
        failures: Iterable[tuple[str, str]],
    ) -> None:
        """Record (label, action) successes and (label, message) failures of one call.

        The call also resolves what earlier calls reported of the same runs as a whole, or of no
        run, since it reports those failures again if they remain.
        """
        for key in [key for key in self._general if key[:2] == (lake, activity)]:
            self.resolve(*key, call_id)
        for label, action in successes if self.current else ():
            if action == "planned":  # a dry run repairs nothing
                continue
            for each in (INGEST, VERIFY) if action in _REWRITING_ACTIONS else (activity,):
                self.resolve(lake, each, label)
            for wider in _wider_labels(label):
                self.resolve(lake, activity, wider, call_id)
        for label, message in failures:
            self.add(lake, activity, label, message, call_id)


def _wider_labels(label: str) -> Iterator[str]:
    """Yield the labels of a product's run, of that product at any output, and of its results."""
    if parsed := parse_label(label):
        run, product, number = parsed
        yield " ".join(run)
        yield product_label(run, None, product)
        yield product_label(run, number, KEPT_RESULTS)


def latest(failures: dict[FailureKey, Failure]) -> list[Failure]:
    """Return the last `MOST_LISTED` of some failures, newest first."""
    return list(itertools.islice(reversed(failures.values()), MOST_LISTED))
