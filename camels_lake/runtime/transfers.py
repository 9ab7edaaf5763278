"""Counting the bytes that come from sources, for this process and for the task that needs them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Listener = Callable[[int, int], None]  # takes the bytes that arrived, and the change in those due


class Transferred(NamedTuple):
    """The bytes received since the process began, and those still due in running downloads."""

    received: int
    pending: int


class ByteCounter:
    """The count of one download or one conversion's reads. Any thread may use it."""

    def __init__(self, *listeners: Listener | None) -> None:
        self._listeners, self._due = list(filter(None, listeners)), 0

    def expect(self, size: int) -> None:
        """Announce that `size` more bytes are due."""
        self._add(0, size)

    def count(self, received: int) -> None:
        """Count bytes that have arrived."""
        self._add(received, -received)

    def close(self) -> None:
        """Withdraw the bytes that were announced and have not arrived."""
        self._add(0, -self._due)

    def _add(self, received: int, due: int) -> None:
        """Tell the listeners of a change, in which the bytes due never fall below zero."""
        with _lock:
            due = max(due, -self._due)
            self._due += due
        for listener in self._listeners:
            listener(received, due)


_lock = threading.Lock()
_totals = Transferred(0, 0)
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_disk_reads: ContextVar[ByteCounter | None] = ContextVar("disk_reads", default=None)


def transferred() -> Transferred:
    """Return the totals of this process's downloads so far."""
    return _totals


def _add_to_totals(received: int, pending: int) -> None:
    """Add to this process's totals."""
    global _totals
    with _lock:
        _totals = Transferred(_totals.received + received, _totals.pending + pending)


@contextmanager
def transfer(size: int) -> Iterator[Callable[[int], None]]:
    """Announce a download of `size` bytes, and yield a function that counts those that arrive.

    They are credited to the task that enters the block. Any thread may call the function.
    """
    counter = ByteCounter(_add_to_totals, _listener.get())
    counter.expect(size)
    try:
        yield counter.count
    finally:
        counter.close()


@contextmanager
def counting_disk_reads(enabled: bool) -> Iterator[None]:
    """Credit this task with what `disk_reads()` counts in the block, if `enabled`.

    It is not enabled for the copy of a download, whose bytes have been counted already.
    """
    counter = ByteCounter(_listener.get() if enabled else None)
    token = _disk_reads.set(counter)
    try:
        yield
    finally:
        _disk_reads.reset(token)
        counter.close()


def disk_reads() -> ByteCounter:
    """Return the counter of the bytes that this thread's conversion reads from a source on disk."""
    return _disk_reads.get() or ByteCounter()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of the bytes that the block downloads, or reads from a source on disk."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def current_listener() -> Listener | None:
    """Return what listens to this thread's bytes, or None if nothing does."""
    return _listener.get()


def in_this_task(work: Callable[[T], R]) -> Callable[[T], R]:
    """Return `work` such that, on any thread, its bytes are credited to the caller's task."""
    listener = _listener.get()
    if listener is None:
        return work

    def credited(item: T) -> R:
        """Return `work(item)`, with the listener of the thread that asked for it."""
        token = _listener.set(listener)
        try:
            return work(item)
        finally:
            _listener.reset(token)

    return credited
