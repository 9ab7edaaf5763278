"""Telling the dashboard what became of each product, as an ingestion adds that to its report.

A task's success is not yet the product's: its commit may still fail. And a task's failure may be
retried. So the dashboard lists what the caller reports, and not what the tasks do.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import uuid4

from camels_lake.execution.active import active_client
from camels_lake.execution.client_events import send_from_client
from camels_lake.execution.dashboard_events import OUTCOMES_TOPIC, sanitise

_SEND_SECONDS = 0.5  # successes are sent at most this often, and failures at once
_MOST_PER_EVENT = 10_000

# Takes a number n, and returns the (label, action, message) of each outcome after the first n.
OutcomesAfter = Callable[[int], list[tuple[str, str, str]]]


class OutcomeSender:
    """Sends a growing list of outcomes in the lake at `lake` to the scheduler.

    `activity` is "ingest" or "verify". Failures are counted in the work whose ID is `work_id`.
    With an `outer` sender, whose list will repeat this one's, the two report as one call.
    """

    def __init__(
        self, lake: str, activity: str, outcomes_after: OutcomesAfter, outer: "OutcomeSender | None"
    ) -> None:
        self._call: tuple[str, str, str] = outer._call if outer else (lake, activity, uuid4().hex)
        self._sent_failures: set[tuple[str, str]] = outer._sent_failures if outer else set()
        self._outcomes_after = outcomes_after
        self._unsent: list[tuple[str, str, str]] = []
        self._seen, self._sent_at = 0, 0.0
        self.work_id = ""

    def send(self, *, everything: bool = False) -> None:
        """Send the new outcomes if one is a failure, if it is time to, or if asked for them all."""
        new = self._outcomes_after(self._seen)
        self._seen += len(new)
        self._unsent += new
        is_urgent = everything or any(action == "failed" for _, action, _ in new)
        if not (is_urgent or time.monotonic() - self._sent_at > _SEND_SECONDS):
            return
        for start in range(0, len(self._unsent), _MOST_PER_EVENT):
            part = self._unsent[start : start + _MOST_PER_EVENT]
            successes = [(label, action) for label, action, _ in part if action != "failed"]
            failed = [(label, sanitise(why)) for label, action, why in part if action == "failed"]
            failures = [failure for failure in failed if failure not in self._sent_failures]
            self._sent_failures.update(failures)
            send_from_client([(OUTCOMES_TOPIC, *self._call, self.work_id, successes, failures)])
        self._unsent, self._sent_at = [], time.monotonic()


_sender: ContextVar[OutcomeSender | None] = ContextVar("outcome_sender", default=None)


def outcome_sender() -> OutcomeSender | None:
    """Return the sender of the enclosing `sending_outcomes` block, if it has a cluster."""
    return _sender.get()


@contextmanager
def sending_outcomes(lake: str, activity: str, outcomes_after: OutcomesAfter) -> Iterator[None]:
    """Keep the active cluster, if any, informed of the outcomes that the block adds to a list.

    `run_each` sends the new ones whenever its caller has dealt with an item.
    """
    client, outer = active_client(), _sender.get()
    if client and outer:
        outer.work_id = client.id  # what it has found since its last work belongs to none
        outer.send(everything=True)
    sender = OutcomeSender(lake, activity, outcomes_after, outer) if client else None
    token = _sender.set(sender)
    try:
        yield
    finally:
        _sender.reset(token)
        if sender:
            sender.send(everything=True)
