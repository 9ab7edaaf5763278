"""The queues for web servers on a Dask scheduler, so that their limits hold for a whole cluster."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from camels_lake.execution.active import active_client
from camels_lake.execution.dask_internals import (
    add_scheduler_handler,
    call_scheduler,
    running_worker,
)
from camels_lake.runtime.host_queues import HostQueues, Queues, process_queues

if TYPE_CHECKING:
    from distributed import Client, Scheduler, Worker

_HANDLER = "camels_lake_host_queues"
# A waiting thread asks again after this many seconds for each ticket that it is short of its turn.
_POLL_SECONDS, _LONGEST_POLL = 0.02, 1.0

_prepared: "WeakSet[Client | Worker]" = WeakSet()


def shared_queues() -> Queues:
    """Return the queues of the cluster that this process belongs to, or else its own."""
    if "distributed" in sys.modules:
        if worker := running_worker():
            return _SchedulerQueues(worker, worker.address)
        if (client := active_client()) and client.status == "running" and not client.asynchronous:
            return _SchedulerQueues(client, client.id)
    return process_queues()


def _serve_queues(dask_scheduler: "Scheduler") -> None:
    """Give a scheduler its `HostQueues`, unless it has them. This runs on the scheduler."""
    queues = HostQueues()

    def handle(method: str, arguments: list[Any]) -> Any:
        """Call a method of the queues, after dropping the tickets of dead workers and clients."""
        queues.keep_only({*dask_scheduler.workers, *dask_scheduler.clients})
        return getattr(queues, method)(*arguments)

    add_scheduler_handler(dask_scheduler, _HANDLER, handle)


class _SchedulerQueues:
    """The scheduler's `HostQueues`, as reached by the worker or client that it knows as `owner`."""

    def __init__(self, member: "Client | Worker", owner: str) -> None:
        self._member, self._owner = member, owner

    def _call(self, method: str, *arguments: object) -> Any:
        """Return the result of a method of the scheduler's queues."""
        if self._member not in _prepared:
            call_scheduler(self._member, _serve_queues)
            _prepared.add(self._member)
        return call_scheduler(self._member, _HANDLER, method=method, arguments=arguments)

    def wait(self, queue: str, ticket: str, capacity: int) -> None:
        """Join a queue, and return once fewer than `capacity` tickets are ahead."""
        while (ahead := self._call("position", queue, ticket, self._owner)) >= capacity:
            time.sleep(min(_POLL_SECONDS * (ahead - capacity + 1), _LONGEST_POLL))

    def leave(self, queue: str, ticket: str) -> None:
        """Remove a ticket from a queue. A scheduler that has gone has forgotten it anyway."""
        with suppress(OSError, RuntimeError):
            self._call("leave", queue, ticket)

    def claim_request(self, host: str, interval: float) -> float:
        """Return 0 if a request may be sent now, or else the seconds to wait."""
        return self._call("claim_request", host, interval)

    def postpone(self, host: str, seconds: float) -> None:
        """Allow no request to a host for this long."""
        self._call("postpone", host, seconds)
