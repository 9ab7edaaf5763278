"""The commit log, which alone says what a lake holds.

Data is written under a prefix that nobody else uses, and becomes visible when the next numbered
entry is created. Creation fails if the entry exists, so writers need no lock. The checkpoint is
the log folded up to some entry; a stale or lost one costs time and nothing else.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from numcodecs import blosc

from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError
from camels_lake.store.records import read_record, seal
from camels_lake.store.storage import Storage
from camels_lake.store.units import UNIT_ROW, Run, Unit, from_rows, to_rows

FORMAT = 1
MARKER = "lake.json"
CHECKPOINT = "checkpoint.msgpack"
_CHECKPOINT_EVERY = 32

RunKey = tuple[str, str, str]


class _Marker(msgspec.Struct):
    format: int
    id: str


class Commit(msgspec.Struct):
    time: float
    writer: str
    run: Run
    unit: Unit | None


class _Checkpoint(msgspec.Struct):
    entries: int
    runs: list[Run]
    units_per_run: list[int]
    units: bytes  # UNIT_ROW, compressed


def entry_key(number: int) -> str:
    return f"log/{number // 1000:06d}/{number:09d}.json"


class Log:
    """A lake's runs and units as of the last entry read."""

    def __init__(self, storage: Storage, lake_id: str) -> None:
        self.storage = storage
        self.lake_id = lake_id
        self.entries = 0
        self.runs: dict[RunKey, Run] = {}
        self.unit_rows: dict[RunKey, np.ndarray] = {}  # sorted by snapshot
        self._checkpointed = 0

    @classmethod
    def find(cls, storage: Storage) -> "Log | None":
        """Read the log of the lake at `storage`, if there is one. Lists nothing."""
        marker = read_record(storage, MARKER, _Marker)
        if marker is None:
            return None
        if marker.format != FORMAT:
            raise UsageError(
                f"The lake at {storage.location} has format {marker.format}, and this version of "
                f"camels_lake reads format {FORMAT}. Upgrade camels_lake."
            )
        log = cls(storage, marker.id)
        with contextlib.suppress(DamagedLakeError):
            log._load_checkpoint()
        log.catch_up()
        log._check_ended()
        return log

    @classmethod
    def open(cls, storage: Storage) -> "Log":
        log = cls.find(storage)
        if log is None:
            raise MissingDataError(
                f"There is no lake at {storage.location}: it has no {MARKER}. "
                "`camels-lake ingest SOURCE LAKE` makes one."
            )
        return log

    @classmethod
    def create(cls, storage: Storage) -> "Log":
        """Start a lake, or join the one that another writer has just started."""
        storage.create(MARKER, seal(MARKER, _Marker(FORMAT, secrets.token_hex(8))))
        return cls.open(storage)

    def units(self, run: RunKey) -> dict[int, Unit]:
        """The units of a run, by snapshot number."""
        rows = self.unit_rows.get(run)
        return {} if rows is None else {unit.snapshot: unit for unit in from_rows(rows)}

    def catch_up(self) -> None:
        while commit := read_record(self.storage, entry_key(self.entries), Commit):
            self._apply(commit)

    def _check_ended(self) -> None:
        """A lost entry would pass for the end of the log, and bring back what was replaced."""
        end = self.entries
        if self.storage.read(entry_key(end + 1)) is not None:
            self.catch_up()  # writers may have added both since
            if self.entries == end:
                raise self._missing(entry_key(end))

    def _missing(self, key: str) -> DamagedLakeError:
        return DamagedLakeError(
            f"{self.storage.location}/{key} is missing. Restore it from a backup."
        )

    def problems(self) -> Iterator[str]:
        """Read every entry, even those that the checkpoint spares readers."""
        held = sum("/." not in entry.key for entry in self.storage.entries("log"))
        for key in map(entry_key, range(max(held, self.entries))):
            try:
                if read_record(self.storage, key, Commit) is None:
                    raise self._missing(key)
            except DamagedLakeError as error:
                yield str(error)

    def commit(self, run: Run, unit: Unit | None = None, replaces: str | None = None) -> bool:
        """Publish a run's labels and, if given, a unit in place of the attempt `replaces`.

        Returns False, publishing nothing, if another writer got to that unit first.
        """
        while True:
            self.catch_up()
            if unit is not None:
                current = self.units(run.key).get(unit.snapshot)
                if (current and current.attempt) != replaces:
                    return False
            if not run.table_row and run.key in self.runs:
                run = msgspec.structs.replace(run, table_row=self._kept_row(run))
            commit = Commit(time.time(), secrets.token_hex(8), run, unit)
            key = entry_key(self.entries)
            data = seal(key, commit)
            # A retried request, or NFS, can report our own entry as somebody else's.
            if self.storage.create(key, data) or self.storage.read(key) == data:
                break
        self._apply(commit)
        if self.entries % _CHECKPOINT_EVERY == 0:
            self.checkpoint()
        return True

    def _kept_row(self, run: Run) -> dict[str, float]:
        """A source without a table erases no labels, unless it is another simulation."""
        known = self.runs[run.key]
        return known.table_row if known.cosmology == run.cosmology else {}

    def _apply(self, commit: Commit) -> None:
        key = commit.run.key
        self.runs[key] = commit.run
        rows = self.unit_rows.get(key, to_rows([]))
        if commit.unit is not None:
            number, numbers = commit.unit.snapshot, rows["snapshot"]
            parts = rows[numbers < number], to_rows([commit.unit]), rows[numbers > number]
            rows = np.concatenate(parts)
        self.unit_rows[key] = rows
        self.entries += 1

    def checkpoint(self) -> None:
        """Save the state so far, unless it is saved already."""
        if self.entries == self._checkpointed:
            return
        rows = [self.unit_rows[key] for key in self.runs]
        raw = b"".join(part.tobytes() for part in rows)
        packed = blosc.compress(raw, b"lz4", 5, blosc.SHUFFLE, 0, UNIT_ROW.itemsize)
        state = _Checkpoint(self.entries, list(self.runs.values()), list(map(len, rows)), packed)
        self.storage.replace(CHECKPOINT, seal(CHECKPOINT, state))
        self._checkpointed = self.entries

    def _load_checkpoint(self) -> None:
        state = read_record(self.storage, CHECKPOINT, _Checkpoint)
        if state is None:
            return
        rows = np.empty(sum(state.units_per_run), UNIT_ROW)
        blosc.decompress(state.units, rows.view(np.uint8))
        self.runs = {run.key: run for run in state.runs}
        parts = np.split(rows, np.cumsum(state.units_per_run)[:-1])
        self.unit_rows = dict(zip(self.runs, parts, strict=True))
        self.entries = self._checkpointed = state.entries
