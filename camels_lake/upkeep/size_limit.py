"""A limit on the size of the particles that were fetched on demand.

The commit log says what is stored, and claims say what is being read, fetched and freed, so all
the threads and machines that share a lake keep to one limit without a coordinator.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from camels_lake.errors import DamagedLakeError
from camels_lake.results.caching.cache import Cache
from camels_lake.results.dependencies import BoxKey
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import WAKE_EVERY, may_block_pool
from camels_lake.store.claims import Claim, Kind, list_claims, polling, subject_of, this_thread
from camels_lake.store.data_folders import Freed
from camels_lake.store.leases import (
    ReadOnlyError,
    excluding_leases,
    forget_uses,
    last_uses,
    record_use,
)
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.stored_products import product_label
from camels_lake.upkeep.disk_usage import DiskUsage, queue_order
from camels_lake.upkeep.freeing import free_box, remove_leftovers, remove_unfinished_results

# If no task has started or ended for so many seconds, the running ones may be waiting for
# something that a waiting task holds, such as a lock in a user's function. One more then starts.
_STALL_SECONDS = 600.0


@dataclass(frozen=True)
class SizeLimit:
    """The most bytes that particles fetched on demand, their membership and their radii may take.

    `cache` is where results and radii are looked for, besides the lake and the user's cache folder.
    The `log` that each method takes must be the calling thread's own. It is brought up to date.
    """

    max_bytes: float
    cache: Cache

    @contextmanager
    def room_for(
        self, log: CommitLog, run: RunKey, snapshot: int, expected_bytes: int, *, wait: bool
    ) -> Iterator[None]:
        """Free enough for a fetch, and count its bytes as used while the block fetches and commits.

        The caller must hold a lease on the box. With `wait`, the fetch waits while running tasks
        fill the limit. It exceeds the limit if no task is running, or only one that has finished
        fetching. A thread that has reserved memory never waits, since those tasks may need it.
        """
        box = run, snapshot
        record_use(log.storage, subject_of(*box))
        waits = wait and not memory.is_reserved
        with ExitStack() as fetch:
            with self._first_in_queue(log, box, expected_bytes) if waits else nullcontext():
                claim = fetch.enter_context(
                    Claim(log.storage, "fetching", *box, size=expected_bytes)
                )
            if not waits:
                self.enforce(log)
            try:
                yield
            except BaseException:
                claim.abandon()  # so that whatever the fetch left behind is deleted
                raise

    def enforce(self, log: CommitLog, only: Collection[BoxKey] | None = None) -> Freed:
        """Free the least recently used boxes that nobody has leased, until the rest fit the limit.

        What killed processes left behind is deleted too. With `only`, no other box is counted or
        freed. The result has a note for each box that cannot be freed, and for each tag that keeps
        the lake above the limit.
        """
        freed = Freed()
        with may_block_pool(), _threads_of(log).freeing:
            usage = DiskUsage.of(log, self._caches(log), only)
            self._free(log, usage, 0, freed, only)
        names = set(freed.spared)
        tagged_bytes = sum(log.freeable.get(box, 0) for box in usage.tagged)
        if usage.total + tagged_bytes > self.max_bytes:
            names.update(*usage.tagged.values())
        # The note has no figure that changes between boxes, so that one warning covers a sweep.
        freed.notes += [
            f"The tag {name!r} needs fetched particles, which the size limit neither counts nor "
            "frees. `camels-lake tag LAKE` shows what each tag holds."
            for name in sorted(names)
        ]
        return freed

    def _caches(self, log: CommitLog) -> Cache:
        """Return a cache that reads `self.cache`, the lake's own and the user's."""
        default = Cache.of(log, True, None)
        return replace(default, read_from=(*default.read_from, *self.cache.read_from))

    @contextmanager
    def _first_in_queue(self, log: CommitLog, box: BoxKey, size: int) -> Iterator[None]:
        """Wait until a fetch of `size` bytes may start, and keep its place until the block ends.

        Tasks that hold fetched particles go first, since they can free those only by ending.
        """
        storage, threads = log.storage, _threads_of(log)
        leases = {c.subject for c in list_claims(storage, "task") if c.thread == this_thread()}
        has_particles = any(subject_of(*stored) in leases for stored in log.freeable)
        kind: Kind = "paused" if has_particles else "waiting"
        running, since = None, time.monotonic()
        with Claim(storage, kind, *box, size=size) as waiting, threads.queued(waiting):
            for _ in polling():
                threads.wait_until_first(waiting)
                with threads.freeing:
                    usage = DiskUsage.of(log, self._caches(log))
                    wanted = size + sum(claim.size for claim in usage.ahead_of(waiting))
                    if self._free(log, usage, wanted, Freed()):
                        usage = DiskUsage.of(log, self._caches(log))
                if running != usage.running_tasks:
                    running, since = usage.running_tasks, time.monotonic()
                is_due = usage.is_nearly_idle or time.monotonic() - since > _STALL_SECONDS
                fits = usage.total + wanted <= self.max_bytes
                if fits or not waiting.is_written or (is_due and not usage.ahead_of(waiting)):
                    break
            yield

    def _free(
        self,
        log: CommitLog,
        usage: DiskUsage,
        wanted: int,
        freed: Freed,
        only: Collection[BoxKey] | None = None,
    ) -> bool:
        """Delete leftovers, and free boxes until `wanted` more bytes fit or none is left to free.

        Returns whether any box was freed, and adds what was done to `freed`.
        """
        excess = before = usage.total - usage.being_freed + wanted - self.max_bytes
        try:
            self._remove_leftovers(log, usage, freed, only)
            for box in _least_recently_used(log, usage, only) if excess > 0 else ():
                if self._free_unless_leased(log, box, usage.sizes[box], freed):
                    excess -= usage.sizes[box]
                if excess <= 0:
                    break
        except ReadOnlyError as error:
            freed.notes.append(str(error))
        return excess < before

    def _free_unless_leased(self, log: CommitLog, box: BoxKey, size: int, freed: Freed) -> bool:
        """Free one box of `size` bytes, and return whether that was possible."""
        with excluding_leases(log.storage, *box, size) as is_unused, _noting_damage(box, freed):
            if is_unused:
                free_box(log, self._caches(log), box, freed)
                if box not in log.freeable:
                    forget_uses(log.storage, [subject_of(*box)])
                    return True
        return False

    def _remove_leftovers(
        self, log: CommitLog, usage: DiskUsage, freed: Freed, only: Collection[BoxKey] | None
    ) -> None:
        """Delete what the makers of abandoned claims may have left, and then those claims."""
        storage = log.storage
        for claim in usage.abandoned:
            if (box := claim.read_box(storage)) is None:
                storage.remove([claim.key])
            elif (only is None or box in only) and not usage.is_claimed(box):
                with excluding_leases(storage, *box, 0) as is_unused, _noting_damage(box, freed):
                    if is_unused:
                        remove_leftovers(log, self._caches(log), box, freed)
                        if claim.kind == "freeing":
                            remove_unfinished_results(log, box, freed)
                        storage.remove([claim.key])


def _least_recently_used(
    log: CommitLog, usage: DiskUsage, only: Collection[BoxKey] | None
) -> list[BoxKey]:
    """Return the boxes that may be freed, in that order. Times of other boxes are forgotten."""
    boxes = [box for box in usage.sizes if not usage.is_claimed(box)]
    if only is not None or not boxes:
        return boxes
    times = last_uses(log.storage)
    in_use = {subject_of(*box) for box in usage.sizes} | {claim.subject for claim in usage.claims}
    forget_uses(
        log.storage, [s for s, used in times.items() if s not in in_use and used < usage.time]
    )
    return sorted(boxes, key=lambda box: times.get(subject_of(*box), 0))


@contextmanager
def _noting_damage(box: BoxKey, freed: Freed) -> Iterator[None]:
    """Turn a `DamagedLakeError` in the block into a note, so that other boxes are still freed."""
    try:
        yield
    except DamagedLakeError as error:
        freed.notes.append(f"{product_label(*box)} was not freed. {error}")


class _Threads:
    """What the threads of one process share, so that only one at a time lists a lake or frees."""

    def __init__(self) -> None:
        """Start with no thread waiting."""
        self.freeing = threading.Lock()
        self._waiting: dict[Claim, threading.Event] = {}  # set while the claim is the first
        self._lock = threading.Lock()

    @contextmanager
    def queued(self, claim: Claim) -> Iterator[None]:
        """Keep a waiting claim in the process's queue for the block."""
        try:
            with self._lock:
                self._waiting[claim] = threading.Event()
                self._mark_first()
            yield
        finally:
            with self._lock:
                self._waiting.pop(claim, None)
                self._mark_first()

    def _mark_first(self) -> None:
        """Set the event of the first claim in the queue, and clear the others'."""
        first = min(self._waiting, key=queue_order, default=None)
        for claim, is_first in self._waiting.items():
            (is_first.set if claim is first else is_first.clear)()

    def wait_until_first(self, claim: Claim) -> None:
        """Wait until no claim of this process is ahead of one that is queued."""
        while not self._waiting[claim].wait(WAKE_EVERY):
            pass


_threads: dict[str, _Threads] = {}  # by the lake's location
os.register_at_fork(after_in_child=_threads.clear)  # a child could inherit a lock that is held


def _threads_of(log: CommitLog) -> _Threads:
    """Return what this process's threads share for one lake."""
    return _threads.setdefault(log.storage.location, _Threads())
