"""Stand-ins for a lake's log that are cheap to send to the workers of a cluster.

The index of the whole release takes hundreds of megabytes, and Dask sends a lazy result's graph to
the scheduler before it knows which boxes are wanted. So a small selection carries its own rows of
the index, and a large one only says which state of the lake it means.
"""

import os
import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import RunContents

LARGEST_EXCERPT = 4_000_000  # bytes; Dask warns of graphs over 10 MB, and a ratio has two sweeps
_RUN_BYTES = 1000  # a run's name and parameters
_LOGS_KEPT = 2

_opened: dict[tuple[str, str, int], CommitLog] = {}
_opening: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held


class LogExcerpt:
    """What the log says of some runs. It stays packed until it is used, so a scheduler skips it."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[object, ...]:
        return LogExcerpt, (self._packed,)

    @cached_property
    def _runs(self) -> dict[RunKey, RunContents]:
        return pickle.loads(self._packed)

    def run_contents(self, run: RunKey) -> RunContents:
        return self._runs[run]


@dataclass(frozen=True)
class LogVersion:
    """A lake's log as it was after so many entries. Each process reads that once."""

    storage: Storage
    lake_id: str
    entries: int

    def run_contents(self, run: RunKey) -> RunContents:
        key = self.storage.location, self.lake_id, self.entries
        with _opening.setdefault(os.getpid(), threading.Lock()):
            log = _opened.pop(key, None) or CommitLog.open_at_entry(
                self.storage, self.lake_id, self.entries
            )
            _opened[key] = log
            if len(_opened) > _LOGS_KEPT:
                del _opened[next(iter(_opened))]
        return log.run_contents(run)


def portable_log(
    log: CommitLog, runs: Iterable[RunKey], snapshots: list[int]
) -> LogExcerpt | LogVersion:
    """Return a stand-in for `log` that knows all that the boxes of these runs can reach."""
    excerpt: dict[RunKey, RunContents] = {}
    size = 0
    for run in runs:
        excerpt[run] = held = log.run_contents(run).restricted_to(*snapshots)
        was_small = size <= LARGEST_EXCERPT
        size += _RUN_BYTES + sum(rows.nbytes for rows in held.rows.values())
        # If the lake has grown since it was opened, each worker might have to replay the whole log.
        if was_small and size > LARGEST_EXCERPT and log.is_latest():
            return LogVersion(log.storage, log.lake_id, log.entries)
    return LogExcerpt(pickle.dumps(excerpt, pickle.HIGHEST_PROTOCOL))
