"""Substitutes for a lake's commit log that are cheap to send to the workers of a cluster.

The index of the whole release takes hundreds of megabytes, and Dask sends a lazy result's graph to
the scheduler before it knows which boxes are needed. So a small selection carries its own rows of
the index (`LogExcerpt`), and a large one only names a state of the lake (`LogVersion`).
"""

import os
import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import RunContents

LARGEST_EXCERPT = 4_000_000  # bytes; Dask warns of graphs over 10 MB, and a ratio has two sweeps
_RUN_BYTES = 1000  # a run's name and parameters
_LOGS_KEPT = 2

_opened: dict[tuple[str, str, int], CommitLog] = {}
# By process ID, since a fork may copy a lock while another thread has it.
_opening_locks: dict[int, threading.Lock] = {}


class LogExcerpt:
    """The commit log's contents for some runs, pickled until used, so a scheduler skips them."""

    def __init__(self, pickled: bytes) -> None:
        """Keep a pickled dictionary of `RunContents` by run, without unpickling it."""
        self._pickled = pickled

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the original bytes, even if they have been unpickled since."""
        return LogExcerpt, (self._pickled,)

    @cached_property
    def _runs(self) -> dict[RunKey, RunContents]:
        """The contents of each run, unpickled on first use."""
        return pickle.loads(self._pickled)

    def run_contents(self, run: RunKey) -> RunContents:
        """Return the stored products of one of the excerpt's runs."""
        return self._runs[run]


@dataclass(frozen=True)
class LogVersion:
    """A reference to a lake's commit log as it was when it had `entries` entries."""

    storage: Storage
    lake_id: str
    entries: int
    is_fixed: bool = False

    def run_contents(self, run: RunKey) -> RunContents:
        """Return the stored products of a run. Each process reads the log once, and caches it."""
        key = self.storage.location, self.lake_id, self.entries
        with _opening_locks.setdefault(os.getpid(), threading.Lock()):
            log = _opened.pop(key, None)  # and put back last, so that the least recent is first
            if log is None:
                log = CommitLog.open_at_entry(self.storage, self.lake_id, self.entries)
            _opened[key] = log
            if len(_opened) > _LOGS_KEPT:
                del _opened[next(iter(_opened))]
        return replace(log.run_contents(run), fixed_at=log.last_commit if self.is_fixed else None)


def portable_log(
    log: CommitLog, runs: Iterable[RunKey], snapshots: list[int]
) -> LogExcerpt | LogVersion:
    """Return a substitute for `log` with all that these runs' boxes at `snapshots` can read.

    It is a `LogExcerpt` with their rows of the index or, if that would exceed `LARGEST_EXCERPT`
    bytes and the log is tagged or has no newer entry, a `LogVersion`.
    """
    excerpt: dict[RunKey, RunContents] = {}
    size = 0
    for run in runs:
        excerpt[run] = contents = log.run_contents(run).restricted_to(*snapshots)
        was_small = size <= LARGEST_EXCERPT
        size += _RUN_BYTES + sum(rows.nbytes for rows in contents.rows.values())
        # If the lake has grown since it was opened, each worker might have to replay the whole log.
        if was_small and size > LARGEST_EXCERPT and (log.opened_tag or log.is_latest()):
            return LogVersion(log.storage, log.lake_id, log.entries, log.is_fixed)
    return LogExcerpt(pickle.dumps(excerpt, pickle.HIGHEST_PROTOCOL))
