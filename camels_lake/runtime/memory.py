"""This process's memory budget, which all the tasks that run in it share."""

import os
import resource
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from camels_lake.errors import ResourceError, byte_size
from camels_lake.runtime.environment import positive_setting
from camels_lake.runtime.threads import (
    WAKE_EVERY,
    works_for_another_thread,
)

# The rest is left to the interpreter, to results, and to Dask's own pause threshold of 80%.
BUDGET_SHARE = 0.6


@cache
def machine_memory() -> int:
    """Return the bytes of memory that this process may use.

    That is CAMELS_LAKE_MEMORY if set, or else the least that the machine, cgroups and ulimit allow.
    """
    from dask.utils import parse_bytes

    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError):
        # A batch system sets its limit on some ancestor of this process's own cgroup.
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            for group in (own, *own.parents):
                for name in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return positive_setting("CAMELS_LAKE_MEMORY", parse_bytes) or min(n for n in limits if n > 0)


def retain_freed_blocks() -> None:
    """Make glibc keep freed arrays of up to 30 MB for reuse. Call it before a pass over particles.

    Until glibc has once freed that much at a time, it returns each block's arrays to the system,
    and faulting their pages in again takes as long as all the work.
    """
    np.empty(30 << 20, np.uint8)


class MemoryGate:
    """A queue that admits tasks in order of arrival while their declared bytes fit the budget."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a Dask worker's own limit; None means the machine's
        self._used = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()
        self._this_thread = threading.local()

    def __reduce__(self) -> str:
        """Pickle as the global `memory`, so that each process uses its own gate."""
        return "memory"

    @property
    def budget(self) -> int:
        """The bytes that all running tasks may hold together."""
        return int((self.limit or machine_memory()) * BUDGET_SHARE)

    @property
    def is_reserved(self) -> bool:
        """Whether this thread has reserved memory, or works for one that may have."""
        return works_for_another_thread() or any(vars(self._this_thread).values())

    def check(
        self, size: int, purpose: str, advice: str = "Use fewer, larger workers, or ask for less."
    ) -> None:
        """Raise a ResourceError if `size` bytes exceed the whole budget.

        `purpose` starts the message, and `advice` ends it.
        """
        if size > self.budget:
            raise ResourceError(
                f"{purpose} needs {byte_size(size)} of memory, but this process may use "
                f"{byte_size(self.budget)} ({BUDGET_SHARE:.0%} of its limit). {advice}"
            )

    @contextmanager
    def reserve(self, size: int, purpose: str) -> Iterator[None]:
        """Wait until `size` bytes are free, and reserve them while the block runs.

        A nested call raises the thread's reservation to `size`; it does not add to it. `purpose`
        names the work in the error that is raised if `size` exceeds the whole budget. On a thread
        that works for another, or within `unchecked`, only that check is made.
        """
        self.check(size, purpose)
        outer = getattr(self._this_thread, "size", 0)
        try:
            # Such work belongs to a task that has reserved its memory already, and waits for it.
            exempt = works_for_another_thread() or getattr(self._this_thread, "exempt", False)
            if size > outer and not exempt:
                # Releasing the outer reservation first keeps two growing tasks from deadlocking.
                self._set_reservation(0)
                self._wait_and_reserve(size)
            yield
        finally:
            self._set_reservation(outer)

    @contextmanager
    def reserve_extra(self, size: int, purpose: str) -> Iterator[None]:
        """Reserve like `reserve`, but add at once to a reservation that this thread already has.

        This is for work in the middle of a task, such as ingesting a column that it lacks. The task
        may hold a GPU or a lock that the others need to finish, so it must not wait for them.
        """
        outer = getattr(self._this_thread, "size", 0)
        if not outer:
            with self.reserve(size, purpose):
                yield
            return
        self.check(size, purpose)
        self._set_reservation(outer + size)
        try:
            yield
        finally:
            self._set_reservation(outer)

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """Make this thread's calls of `reserve` neither wait nor reserve while the block runs.

        A size above the whole budget still raises.
        """
        before, self._this_thread.exempt = getattr(self._this_thread, "exempt", False), True
        try:
            yield
        finally:
            self._this_thread.exempt = before

    def _wait_and_reserve(self, size: int) -> None:
        """Wait until this thread is first in the queue and `size` bytes are free, and take them."""
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or 0 < self._used > self.budget - size:
                    self._changed.wait(WAKE_EVERY)
                self._set_reservation(size)
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _set_reservation(self, size: int) -> None:
        """Set this thread's reservation to `size` bytes at once, and wake the waiting threads."""
        with self._changed:
            self._used += size - getattr(self._this_thread, "size", 0)
            self._this_thread.size = size
            self._changed.notify_all()


memory = MemoryGate()


def _release_parents_reservations() -> None:
    """Empty the gate in a forked child, which has none of the threads that reserved memory."""
    limit = memory.limit
    MemoryGate.__init__(memory)
    memory.limit = limit


os.register_at_fork(after_in_child=_release_parents_reservations)
