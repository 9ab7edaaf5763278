"""The queues in which requests to a web server wait for a connection, and for their time.

A process has one `HostQueues`. A Dask cluster has one on its scheduler instead, which
`execution/cluster_queues.py` reaches.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from camels_lake.runtime.threads import WAKE_EVERY

_LONGEST_WAIT = 600  # seconds
_CLOCK_TOLERANCE = 1e-6  # seconds


class HostBusyError(Exception):
    """A host has asked for a longer pause than is worth waiting for."""


class Queues(Protocol):
    """The queues of a process or of a cluster. `HostQueues` describes the methods."""

    def wait(self, queue: str, ticket: str, capacity: int) -> None:
        """Join a queue, and return once fewer than `capacity` tickets are ahead."""

    def leave(self, queue: str, ticket: str) -> None:
        """Remove a ticket from a queue."""

    def claim_request(self, host: str, interval: float) -> float:
        """Return 0 if a request may be sent now, or else the seconds to wait."""

    def postpone(self, host: str, seconds: float) -> None:
        """Allow no request to a host for this long."""


class HostQueues:
    """Named queues that are served in order of arrival, and the time of each host's next request.

    A ticket stays in its queue while it is being served.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, dict[str, str]] = {}  # the owner of each ticket, oldest first
        self._next_request: dict[str, float] = {}  # on the monotonic clock

    def position(self, queue: str, ticket: str, owner: str = "") -> int:
        """Return how many tickets are ahead of one, which joins the queue if it is new."""
        with self._changed:
            tickets = self._queues.setdefault(queue, {})
            tickets.setdefault(ticket, owner)
            return list(tickets).index(ticket)

    def wait(self, queue: str, ticket: str, capacity: int) -> None:
        """Join a queue, and return once fewer than `capacity` tickets are ahead."""
        with self._changed:
            while self.position(queue, ticket) >= capacity:
                self._changed.wait(WAKE_EVERY)

    def leave(self, queue: str, ticket: str) -> None:
        """Remove a ticket from a queue, if it is there."""
        with self._changed:
            self._queues.get(queue, {}).pop(ticket, None)
            self._changed.notify_all()

    def keep_only(self, owners: Container[str]) -> None:
        """Remove the tickets of all but these owners, since the others have died."""
        with self._changed:
            for queue, tickets in self._queues.items():
                self._queues[queue] = {t: owner for t, owner in tickets.items() if owner in owners}

    def claim_request(self, host: str, interval: float) -> float:
        """Return the seconds until a host may be asked again.

        If that is 0, the caller must send its request, and the next is due after `interval`.
        """
        with self._changed:
            now = time.monotonic()
            if (wait := self._next_request.get(host, now) - now) > _CLOCK_TOLERANCE:
                return wait
            self._next_request[host] = now + interval
            return 0

    def postpone(self, host: str, seconds: float) -> None:
        """Allow no request to a host for this long."""
        with self._changed:
            until = time.monotonic() + seconds
            self._next_request[host] = max(self._next_request.get(host, until), until)


_by_process: dict[int, HostQueues] = {}


def process_queues() -> Queues:
    """Return this process's queues. A forked child does not inherit its parent's tickets."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), HostQueues())


@dataclass(frozen=True)
class HostLimits:
    """The limits on requests to one host, for everybody who shares the queues of `find_queues`.

    `connections` is the number of requests that may be in progress, or None for no limit.
    """

    host: str
    per_second: float
    connections: int | None = None
    find_queues: Callable[[], Queues] = process_queues

    def wait_to_send(self) -> None:
        """Sleep until a request may be sent. Raise `HostBusyError` if that is ten minutes away."""
        # Ask again after each pause, since the host may have sent a `Retry-After` meanwhile.
        while wait := self.find_queues().claim_request(self.host, 1 / self.per_second):
            if wait > _LONGEST_WAIT:
                raise HostBusyError(
                    f"{self.host} asks for no more requests for {wait:,.0f} s. Try later."
                )
            time.sleep(wait)

    def postpone(self, seconds: float) -> None:
        """Keep everybody from sending a request to the host for this long."""
        self.find_queues().postpone(self.host, seconds)

    @contextmanager
    def connection(self) -> Iterator[None]:
        """Wait for one of the allowed connections, and keep it for the block."""
        if self.connections is None:
            yield
        else:
            with self._served(f"connections to {self.host}", self.connections):
                yield

    @contextmanager
    def download_turn(self) -> Iterator[None]:
        """Wait until all earlier large downloads from the host have ended, and hold up later ones.

        Other requests go on meanwhile.
        """
        with self._served(f"downloads from {self.host}", 1):
            yield

    @contextmanager
    def _served(self, queue: str, capacity: int) -> Iterator[None]:
        """Run the block as one of the first `capacity` in a queue."""
        queues, ticket = self.find_queues(), uuid.uuid4().hex
        try:
            queues.wait(queue, ticket, capacity)
            yield
        finally:
            queues.leave(queue, ticket)
