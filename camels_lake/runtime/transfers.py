"""The bytes that this process has fetched from sources, and those that it is about to fetch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Transferred(NamedTuple):
    """The bytes received since the process began, and those still due in running downloads."""

    received: int
    pending: int


_lock = threading.Lock()
_totals = Transferred(0, 0)


def transferred() -> Transferred:
    """Return this process's totals so far."""
    return _totals


def _add(received: int, pending: int) -> None:
    """Add to the totals."""
    global _totals
    with _lock:
        _totals = Transferred(_totals.received + received, _totals.pending + pending)


@contextmanager
def transfer(size: int) -> Iterator[Callable[[int], None]]:
    """Announce a download of `size` bytes, and yield a function that counts those that arrive."""
    due = size

    def count(received: int) -> None:
        """Count bytes that have arrived. Any thread may call this."""
        nonlocal due
        with _lock:
            settled = min(received, due)
            due -= settled
        _add(received, -settled)

    _add(0, size)
    try:
        yield count
    finally:
        _add(0, -due)
