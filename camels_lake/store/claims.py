"""Claims: small files by which the threads that share a lake tell one another what they are doing.

A thread writes its own claim and then lists the others. Of two threads that do so at once, at least
one sees the other. That needs no lock, so it works alike on S3 and on every file system.

A claim is abandoned if its process ran on this machine and has ended, or if it has not been renewed
for two minutes. Claims only prevent wasted work: the commit log alone keeps a lake consistent.
"""

import atexit
import functools
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec
import psutil

from camels_lake.errors import StorageError
from camels_lake.store.log import RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage

CLAIMS = "leases/claims"
Kind = Literal[
    "task",  # a task reads the box
    "user",  # a user holds the box, perhaps for ever
    "turn",  # a thread has the turn to fetch one of its products
    "waiting",  # a task waits for room to fetch it
    "paused",  # the same, for a task that already holds fetched particles
    "fetching",
    "freeing",
]

_RENEW_SECONDS, _EXPIRY_SECONDS = 20.0, 120.0  # NFS may show a time that is a minute old
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0  # seconds between two looks at the claims
_NOBODY = "0-0-0"  # in place of the machine, process and thread of a claim that was given up
_CLAIM_KEY = re.compile(
    rf"{CLAIMS}/(?P<kind>[a-z]+)/(?P<subject>[0-9a-f]+)-(?P<size>\d+)-(?P<made>\d+)-"
    r"(?P<thread>(?P<machine>[0-9a-f]+)-(?P<process>\d{1,9})-\d+)-[0-9a-f]{8}"
)


class ListedClaim(NamedTuple):
    """A claim of any thread, as a listing shows it."""

    key: str
    kind: str
    subject: str  # see `subject_of`
    size: int  # the bytes that are being fetched or freed
    made: int  # nanoseconds since 1970
    thread: str  # unique among all machines
    is_abandoned: bool

    def read_box(self, storage: Storage) -> tuple[RunKey, int] | None:
        """Return the run and snapshot that were claimed, or None if the file is gone or empty."""
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(storage.read(self.key) or b"", type=tuple[RunKey, int])
        return None


@functools.lru_cache(1 << 16)
def subject_of(run: RunKey, snapshot: int, product: str = "") -> str:
    """Return the hash that stands for a box, or for one of its products, in the names of files."""
    return fingerprint([run, int(snapshot), product])[:20]


@functools.cache
def _machine() -> str:
    """Return a hash that two processes share only if they can see each other's process IDs."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # on Linux, containers and clones may share a host name
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return fingerprint(parts)[:12]


def this_thread() -> str:
    """Return a name for the calling thread that is unique among all machines."""
    return f"{_machine()}-{os.getpid()}-{threading.get_ident()}"


class _ProcessClaims:
    """The claims of this process, and the thread that renews them."""

    def __init__(self) -> None:
        """Start without claims or a thread."""
        self.held: dict[str, Claim] = {}  # by key
        self.releases = 0  # waiting threads watch this count
        self._started = threading.Lock()

    def add(self, claim: "Claim") -> None:
        """Renew a claim from now on, until it is removed from `held`."""
        self.held[claim.key] = claim
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._renew, name="camels-lake-claims", daemon=True).start()

    def _renew(self) -> None:
        """Write all the claims again at regular times, for as long as the process lives."""
        while True:
            time.sleep(_RENEW_SECONDS)
            for claim in self.held.copy().values():
                claim.write()

    def release_all(self) -> None:
        """Release the claims that are left when the process ends."""
        for claim in self.held.copy().values():
            claim.release()


_process = _ProcessClaims()
# A child has neither the thread nor the right to release its parent's claims.
os.register_at_fork(after_in_child=functools.partial(_ProcessClaims.__init__, _process))
atexit.register(_process.release_all)


class Claim:
    """A claim of the calling thread on a box, until `release` or the end of a `with` block.

    If the lake cannot be written, nothing is raised, and `is_written` is False.
    """

    def __init__(
        self,
        storage: Storage,
        kind: Kind,
        run: RunKey,
        snapshot: int,
        *,
        product: str = "",
        size: int = 0,
    ) -> None:
        """Write the claim. `product` narrows it to one product, and `size` is in bytes."""
        self.storage, self.subject = storage, subject_of(run, snapshot, product)
        self.kind, self.thread = kind, this_thread()
        self.made = time.time_ns()
        name = f"{self.subject}-{int(size)}-{self.made}-{self.thread}-{secrets.token_hex(4)}"
        self.key = f"{CLAIMS}/{kind}/{name}"
        self._contents = msgspec.json.encode([run, int(snapshot)])
        self.is_written = False
        try:
            _process.add(self)
            self.is_written = self.write()
        finally:  # also after Ctrl-C, or the claim would be renewed for ever
            if not self.is_written:
                self.release()

    @property
    def is_held(self) -> bool:
        """Whether the claim is this process's, and has not been released."""
        return self.key in _process.held

    def write(self) -> bool:
        """Write or renew the claim's file, and return whether that was possible."""
        try:
            self.storage.write(self.key, [self._contents])
            if not self.is_held:  # another thread released it meanwhile
                self.storage.remove([self.key])
        except StorageError:
            return False
        return True

    def release(self) -> None:
        """Remove the claim, unless that has been done. A file that cannot be removed expires."""
        if _process.held.pop(self.key, None):
            with suppress(StorageError):
                self.storage.remove([self.key])
            _process.releases += 1

    def abandon(self) -> None:
        """Leave an abandoned claim in place of this one, as a killed process would."""
        if self.is_held:
            with suppress(StorageError):
                self.storage.write(self.key.replace(self.thread, _NOBODY), [self._contents])
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


def list_claims(storage: Storage, kind: Kind | None = None) -> list[ListedClaim]:
    """Return a lake's claims of one kind or of all kinds, including the abandoned ones."""
    files = list(storage.entries(f"{CLAIMS}/{kind}" if kind else CLAIMS))
    # The time of a claim of our own is by the storage's clock, which may differ from ours.
    now = max((file.modified for file in files if file.key in _process.held), default=time.time())
    claims, has_ended = [], functools.cache(_has_ended)
    for key, _, modified in files:
        if match := _CLAIM_KEY.fullmatch(key):
            is_abandoned = key not in _process.held and (
                match["thread"] == _NOBODY
                or now - modified > _EXPIRY_SECONDS
                or (match["machine"] == _machine() and has_ended(int(match["process"])))
            )
            numbers = int(match["size"]), int(match["made"])
            claims.append(
                ListedClaim(
                    key, match["kind"], match["subject"], *numbers, match["thread"], is_abandoned
                )
            )
    return claims


def _has_ended(process: int) -> bool:
    """Return whether this machine has no running process with the given ID."""
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:  # another user's process may be hidden, but its ID is not
        return not psutil.pid_exists(process)


def polling() -> Iterator[None]:
    """Yield at once, and then after pauses that grow, for a thread that waits for others' claims.

    A pause ends early when another thread of this process releases a claim.
    """
    pause = _FIRST_PAUSE
    while True:
        releases = _process.releases
        yield
        # The pauses are random, so that two threads which gave way to each other do not meet again.
        end = time.monotonic() + pause * (0.5 + secrets.randbelow(100) / 100)
        time.sleep(_FIRST_PAUSE * secrets.randbelow(100) / 100)
        while time.monotonic() < end and releases == _process.releases:
            time.sleep(_FIRST_PAUSE)
        pause = min(2 * pause, _LONGEST_PAUSE)
