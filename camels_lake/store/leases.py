"""Leases, which keep a size limit from freeing a box that is being read, and turns to fetch.

A reader takes a lease and then reads the latest commit log. Whoever frees a box does so within
`excluding_leases`. So a reader either stops the box from being freed, or sees that it was.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from camels_lake.errors import StorageError
from camels_lake.runtime.threads import may_block_pool
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.claims import Claim, Kind, list_claims, polling, subject_of
from camels_lake.store.log import RunKey
from camels_lake.store.storage import Storage

# An empty file for each box that was fetched on demand, whose time is that of the box's last use.
LAST_USES = "leases/used"
LEASE_KINDS = "task", "user"


class ReadOnlyError(StorageError):
    """A box cannot be freed, since its lake cannot be written."""


class Lease:
    """A shared claim on one box's particles, among all the threads and machines that use a lake.

    It lasts until `release`, the end of a `with` block, or its garbage collection. In a lake that
    cannot be written it does nothing.
    """

    def __init__(self, storage: Storage, run: RunKey, snapshot: int, *, task: bool) -> None:
        """Take the lease, and wait if the box is just being freed.

        `task` says that the lease will end by itself, so that a fetch may wait for that. Such a
        lease must be taken by the thread that runs the task.
        """
        self._claim = claim = Claim(storage, "task" if task else "user", run, snapshot)
        self._finalizer = weakref.finalize(self, _end_forgotten_lease, claim)
        self._finalizer.atexit = False  # all claims are released then anyway
        try:
            with may_block_pool():
                for _ in polling():
                    if not (claim.is_written and _has_rival(claim, "freeing")):
                        break
        except BaseException:
            claim.release()
            raise

    def release(self) -> None:
        """End the lease, and record the box's time of last use. Further calls do nothing."""
        if self._finalizer.detach():
            _end_lease(self._claim)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


def _end_lease(claim: Claim) -> None:
    """Record that a box was used now, if it was fetched on demand, and release its claim."""
    with claim, suppress(StorageError):
        if claim.is_held and claim.storage.touch(f"{LAST_USES}/{claim.subject}"):
            record_use(claim.storage, claim.subject)


def _end_forgotten_lease(claim: Claim) -> None:
    """End a lease that was garbage collected."""
    if claim.storage.is_remote and claim.is_held:
        # The collection may have interrupted a request of this thread, whose locks are still held.
        with suppress(RuntimeError):  # the interpreter is shutting down
            threading.Thread(target=_end_lease, args=[claim]).start()
    else:
        _end_lease(claim)


def _has_rival(claim: Claim, kind: Kind) -> bool:
    """Return whether another claim of the given kind, and not an abandoned one, has its subject."""
    return any(
        other.subject == claim.subject and other.key != claim.key and not other.is_abandoned
        for other in list_claims(claim.storage, kind)
    )


def record_use(storage: Storage, subject: str) -> None:
    """Set the time of last use of the box with this `subject_of` to now, if the lake allows it."""
    with suppress(StorageError):
        storage.replace(f"{LAST_USES}/{subject}", b"")  # another user's file cannot be touched


def last_uses(storage: Storage) -> dict[str, float]:
    """Return the Unix time at which each box that was fetched was last used, by `subject_of`."""
    return {key.rpartition("/")[2]: time for key, _, time in storage.entries(LAST_USES)}


def forget_uses(storage: Storage, subjects: Iterable[str]) -> None:
    """Remove the times of last use of some boxes."""
    if keys := [f"{LAST_USES}/{subject}" for subject in subjects]:
        storage.remove(keys)


@contextmanager
def excluding_leases(storage: Storage, run: RunKey, snapshot: int, size: int) -> Iterator[bool]:
    """Yield whether a box is free of leases. If it is, new leases wait until the block ends.

    `size` is the bytes that the block will free. If the block fails, it leaves an abandoned claim,
    which tells the next size limit to finish the work. Raises `ReadOnlyError` if the lake cannot
    be written.
    """
    with Claim(storage, "freeing", run, snapshot, size=size) as claim:
        if not claim.is_written:
            raise ReadOnlyError(f"{storage.location} cannot be written, so nothing is freed.")
        is_leased = any(
            other.kind in LEASE_KINDS and other.subject == claim.subject and not other.is_abandoned
            for other in list_claims(storage)
        )
        try:
            yield not is_leased
        except BaseException:
            claim.abandon()
            raise


@contextmanager
def fetch_turn(storage: Storage, run: RunKey, product: str, snapshot: int) -> Iterator[None]:
    """Wait until no other thread or process is fetching a product, and keep them out of the block.

    This only saves a second download. Read the latest log within the block, since the product may
    have arrived meanwhile.
    """
    subject = subject_of(run, snapshot, product)
    for _ in polling():
        if any(c.subject == subject and not c.is_abandoned for c in list_claims(storage, "turn")):
            continue
        with Claim(storage, "turn", run, snapshot, product=product) as claim:
            if claim.is_written and _has_rival(claim, "turn"):
                continue
            if claim.is_written and product == SNAPSHOT:
                record_use(storage, subject_of(run, snapshot))
            yield
            return
