"""The commit log, which alone says what a lake holds.

Data is written under a prefix that nobody else uses, and becomes visible when the next numbered
entry is created. Creation fails if the entry exists, so writers need no lock. The checkpoint is
the log folded up to some entry; a stale or lost one costs time and nothing else.

Nothing follows the last entry to show its loss, so each writer also leaves a copy of it.

Nothing is deleted before an entry has condemned its prefix, and no later entry may publish a
condemned attempt. So a writer must open the log before it starts an attempt.
"""

import contextlib
import itertools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from numcodecs import blosc

from camels_lake.errors import DamagedLakeError, MissingDataError, OutdatedError, StorageError
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT
from camels_lake.schema.suites import hydro_name
from camels_lake.store.marker import (
    MARKER,
    LakeMarker,
    check_conditional_writes,
    create_marker,
    read_marker,
)
from camels_lake.store.records import create_record, encode_record, read_record
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    PRODUCT_ROW,
    Run,
    RunContents,
    StoredProduct,
    folder_id_of,
    products_to_rows,
)

CHECKPOINT = "checkpoint.msgpack"
LAST_COMMIT = "last-commit.json"
_CHECKPOINT_EVERY = 32
_MOST_AHEAD = 256  # entries asked for at once

_ENTRY_KEY = re.compile(r"log/\d{6}/(\d{9})\.json")

RunKey = tuple[str, str, str]
ProductKey = tuple[RunKey, str, int]  # with the product and the snapshot number


class Commit(msgspec.Struct, omit_defaults=True):
    time: float
    writer: str
    run: Run | None
    product: str
    unit: StoredProduct | None
    condemned: list[str] = []  # prefixes whose files may be deleted


class _LastCommit(msgspec.Struct):
    lake_id: str
    number: int
    commit: Commit


class _Packed(msgspec.Struct):
    units_per_run: list[int]
    rows: bytes  # UNIT_ROW, compressed


class _Checkpoint(msgspec.Struct):
    entries: int
    runs: list[Run]
    products: dict[str, _Packed]
    row_bytes: int


def entry_key(number: int) -> str:
    return f"log/{number // 1000:06d}/{number:09d}.json"


def _read_checkpoint(storage: Storage) -> _Checkpoint | None:
    """None also for one that is damaged, or another version's."""
    with contextlib.suppress(DamagedLakeError):
        state = read_record(storage, CHECKPOINT, _Checkpoint)
        return state if state and state.row_bytes == PRODUCT_ROW.itemsize else None
    return None


def _read_last_commit(storage: Storage) -> _LastCommit | None:
    """None also for one that a crash has damaged."""
    with contextlib.suppress(DamagedLakeError):
        return read_record(storage, LAST_COMMIT, _LastCommit)
    return None


class CommitLog:
    """A lake's runs and units as of the last entry read."""

    def __init__(self, storage: Storage, lake_id: str) -> None:
        self.storage = storage
        self.lake_id = lake_id
        self.marker = LakeMarker.new(lake_id)
        self.entries = 0
        self.runs: dict[RunKey, Run] = {}
        self.product_rows: dict[
            str, dict[RunKey, np.ndarray]
        ] = {}  # by product; sorted by snapshot
        # Of the entries read one by one, which include all that were added since the opening:
        self.condemned: list[str] = []
        self._barred: set[str] = set()  # the attempts of those prefixes
        self._published: dict[str, int] = {}  # the last entry to publish each attempt
        self._checkpointed = 0
        self._is_checked = False
        self._recovered: _LastCommit | None = None  # the last entry, if only its copy is left

    @classmethod
    def find(cls, storage: Storage) -> "CommitLog | None":
        """Read the log of the lake at `storage`, if there is one. Lists nothing."""
        reads: Iterator[Any] = storage.map_requests(
            lambda read: read(storage), [read_marker, _read_checkpoint, _read_last_commit]
        )
        if (marker := next(reads)) is None:
            return None
        log, (state, last) = cls(storage, marker.id), reads
        log.marker = marker
        if state:
            log._restore(state)
        # A lost entry would pass for the end of the log, and bring back what was replaced.
        while log.catch_up(ahead=2):
            end = log.entries
            log.catch_up()  # writers may have added both since
            if log.entries == end:
                raise log._missing(end)
        if last and last.lake_id == marker.id and last.number >= log.entries:
            log._recover(last)
        return log

    def _recover(self, last: _LastCommit | None) -> None:
        """Take the next entry from its copy."""
        if last is None or last.number != self.entries:
            raise self._missing(self.entries)
        self._apply(last.commit)
        self._recovered = last

    @classmethod
    def open(cls, storage: Storage) -> "CommitLog":
        log = cls.find(storage)
        if log is None:
            raise MissingDataError(
                f"There is no lake at {storage.location}: it has no {MARKER}. "
                "`camels-lake ingest SOURCE LAKE` makes one."
            )
        return log

    @classmethod
    def open_at_entry(cls, storage: Storage, lake_id: str, entries: int) -> "CommitLog":
        """Read the log as it was when it had so many entries."""
        if (marker := read_marker(storage)) is None or marker.id != lake_id:
            raise OutdatedError(
                f"The lake that was opened at {storage.location} is not there now. Reopen it, and "
                "check that the workers see the same path."
            )
        log = cls(storage, lake_id)
        if (state := _read_checkpoint(storage)) and state.entries <= entries:
            log._restore(state)
        for commit in log._read(range(log.entries, entries)):
            if commit is None:
                log._recover(_read_last_commit(storage))
            else:
                log._apply(commit)
        return log

    @classmethod
    def create(cls, storage: Storage) -> "CommitLog":
        """Start a lake, or join the one that another writer has just started."""
        create_marker(storage)
        return cls.open(storage)

    def is_latest(self) -> bool:
        """Return whether no entry has been added since the last one that was read."""
        return self.storage.read(entry_key(self.entries)) is None

    def run_contents(self, run: RunKey) -> RunContents:
        rows = {product: held[run] for product, held in self.product_rows.items() if run in held}
        return RunContents(self._described(self.runs[run]), rows)

    def _described(self, run: Run) -> Run:
        """A twin that only its catalogs describe, which may be wrong, is as its hydro run is."""
        if run.cosmology or run.table_row:
            return run
        hydro = self.runs.get((hydro_name(run.suite), run.volume, run.name), run)
        known = (hydro.cosmology | hydro.table_row).keys() & {"Omega0", "HubbleParam"}
        stated = run.catalog_cosmology | {
            name: hydro.precise_parameter(name) for name in sorted(known)
        }
        return msgspec.structs.replace(run, catalog_cosmology=stated)

    def stored_products(self, run: RunKey, product: str = SNAPSHOT) -> dict[int, StoredProduct]:
        """The units of a run, by snapshot number."""
        return self.run_contents(run).stored_products(product) if run in self.runs else {}

    def stored_product(self, run: RunKey, product: str, snapshot: int) -> StoredProduct | None:
        return (
            self.run_contents(run).stored_product(product, snapshot) if run in self.runs else None
        )

    def replaced_since(self, moment: float) -> list[tuple[RunKey, str, StoredProduct]]:
        """The units that entries since then replaced. Replays the log, trusting no checkpoint.

        Lists of kept results count whenever they were replaced, since each extends the last.
        """
        past = CommitLog(self.storage, self.lake_id)
        replaced: dict[ProductKey, list[StoredProduct]] = defaultdict(list)
        for number, commit in enumerate(self._read(range(self.entries))):
            if commit is None:
                raise self._missing(number)
            if (
                commit.run
                and commit.unit
                and (commit.time > moment or commit.product == KEPT_RESULTS)
            ):
                run, product = commit.run.key, commit.product
                if unit := past.stored_product(run, product, commit.unit.snapshot):
                    replaced[run, product, unit.snapshot].append(unit)
                if commit.unit.dropped:  # which has no grace
                    replaced[run, product, commit.unit.snapshot].clear()
            past._apply(commit)
        return [(*key[:2], unit) for key, units in replaced.items() for unit in units]

    def catch_up(self, ahead: int = 1) -> bool:
        """Read to the first absent entry. True if one of the `ahead` from there on is present."""
        width = ahead
        while (commits := list(self._read(range(self.entries, self.entries + width))))[0]:
            for commit in itertools.takewhile(bool, commits):
                assert commit is not None
                self._apply(commit)
            grows = self.storage.is_remote and commits[-1]
            width = min(_CHECKPOINT_EVERY * width // ahead, _MOST_AHEAD) if grows else ahead
        return any(commits)

    def _read(self, numbers: Iterable[int]) -> Iterator[Commit | None]:
        return self.storage.map_requests(self._entry, numbers)

    def _entry(self, number: int) -> Commit | None:
        return read_record(self.storage, entry_key(number), Commit)

    def _missing(self, number: int) -> DamagedLakeError:
        remedy = "Restore it from a backup."
        if self._recovered and self._recovered.number == number:
            remedy = f"Its copy in {LAST_COMMIT} is read instead, and `ingest` restores it."
        return DamagedLakeError(f"{self.storage.location}/{entry_key(number)} is missing. {remedy}")

    def find_problems(self) -> Iterator[str]:
        """Read every entry, even those that the checkpoint spares readers."""

        def problem(number: int) -> str:
            try:
                return "" if self._entry(number) else str(self._missing(number))
            except DamagedLakeError as error:
                return str(error)

        names = (_ENTRY_KEY.fullmatch(entry.key) for entry in self.storage.entries("log"))
        held = max((int(name[1]) + 1 for name in names if name), default=0)
        return filter(None, self.storage.map_requests(problem, range(max(held, self.entries))))

    def check_writable(self) -> None:
        """Refuse a store that refuses us, or in which writers would overwrite one another."""
        if not self._is_checked:
            check_conditional_writes(self.storage)
        self.restore_last_entry()
        self._is_checked = True

    def restore_last_entry(self) -> None:
        """Write the last entry again, if only its copy was left."""
        if last := self._recovered:
            if not create_record(self.storage, entry_key(last.number), last.commit):
                raise DamagedLakeError(
                    f"{self.storage.location}/{entry_key(last.number)} was lost, and another "
                    "writer has used its number. Run `camels-lake verify`, and ingest again."
                )
            self._recovered = None

    def commit(
        self,
        run: Run,
        stored: StoredProduct | None = None,
        replaces: str | None = None,
        product: str = SNAPSHOT,
    ) -> bool:
        """Publish a run's labels and, if given, a unit in place of the version `replaces`.

        Returns False, publishing nothing, if another writer got to that unit first or its attempt
        has been condemned.
        """

        def draft() -> Commit | None:
            if stored is not None:
                current = self.stored_product(run.key, product, stored.snapshot)
                # What is published stays safe, even if a linked run's folder was condemned.
                barred = stored.attempt in self._barred and stored.attempt != replaces
                if barred or (current and current.version) != replaces:
                    return None
            return Commit(time.time(), secrets.token_hex(8), self._merged(run), product, stored)

        return self._append(draft) is not None

    def condemn(self, prefixes: list[str], since: int) -> list[str]:
        """Those prefixes that may now be deleted: all but those published from entry `since` on."""

        def draft() -> Commit | None:
            free = [p for p in prefixes if self._published.get(folder_id_of(p), -1) < since]
            return Commit(time.time(), secrets.token_hex(8), None, "", None, free) if free else None

        commit = self._append(draft)
        return commit.condemned if commit else []

    def _append(self, draft: Callable[[], Commit | None]) -> Commit | None:
        """Add what `draft` makes of the latest state, as the entry right after that state."""
        self.check_writable()
        self.catch_up()
        while commit := draft():
            if create_record(self.storage, entry_key(self.entries), commit):
                self._copy_last(self.entries, commit)
                self._apply(commit)
                if self.entries % _CHECKPOINT_EVERY == 0:
                    self.checkpoint()
                return commit
            self.catch_up()
        return None

    def _copy_last(self, number: int, commit: Commit | None) -> None:
        """A slow writer may overwrite a later entry's copy, so it then copies that one too."""
        with contextlib.suppress(StorageError):  # the entry stands, even on a disk that is now full
            while commit:
                last = _LastCommit(self.lake_id, number, commit)
                self.storage.replace(LAST_COMMIT, encode_record(LAST_COMMIT, last))
                commit = self._entry(number := number + 1)

    def _merged(self, run: Run) -> Run:
        """A source that lacks labels erases none, unless it is of another simulation."""
        known = self.runs.get(run.key, run)
        if known.cosmology and run.cosmology and known.cosmology != run.cosmology:
            return run
        labels = "cosmology", "table_row", "catalog_cosmology"
        kept = {name: getattr(run, name) or getattr(known, name) for name in labels}
        kept["table_named"] = (run if run.table_row else known).table_named
        return msgspec.structs.replace(run, **kept)

    def _apply(self, commit: Commit) -> None:
        self.condemned += commit.condemned
        self._barred.update(map(folder_id_of, commit.condemned))
        if commit.run is not None:
            self.runs[commit.run.key] = commit.run
        if commit.run is not None and commit.unit is not None:
            key = commit.run.key
            if not commit.unit.dropped:
                self._published[commit.unit.attempt] = self.entries
            held = self.product_rows.setdefault(commit.product, {})
            rows = held.get(key, products_to_rows([]))
            number, numbers = commit.unit.snapshot, rows["snapshot"]
            parts = rows[numbers < number], products_to_rows([commit.unit]), rows[numbers > number]
            held[key] = np.concatenate(parts)
        self.entries += 1

    def checkpoint(self) -> None:
        """Save the state so far, unless it is saved already or there is no room for it."""
        if self.entries == self._checkpointed:
            return
        products = {product: self._pack(held) for product, held in self.product_rows.items()}
        state = _Checkpoint(self.entries, list(self.runs.values()), products, PRODUCT_ROW.itemsize)
        with contextlib.suppress(StorageError):
            self.storage.replace(CHECKPOINT, encode_record(CHECKPOINT, state))
            self._checkpointed = self.entries

    def delete_checkpoint(self) -> None:
        self.storage.remove([CHECKPOINT])
        self._checkpointed = 0

    def _pack(self, held: dict[RunKey, np.ndarray]) -> _Packed:
        raw = b"".join(held[key].tobytes() for key in self.runs if key in held)
        packed = blosc.compress(raw, b"lz4", 5, blosc.SHUFFLE, 0, PRODUCT_ROW.itemsize)
        return _Packed([len(held.get(key, ())) for key in self.runs], packed)

    def _restore(self, state: _Checkpoint) -> None:
        self.runs = {run.key: run for run in state.runs}
        for product, packed in state.products.items():
            rows = np.empty(sum(packed.units_per_run), PRODUCT_ROW)
            blosc.decompress(packed.rows, rows.view(np.uint8))
            spans = itertools.pairwise(itertools.accumulate(packed.units_per_run, initial=0))
            self.product_rows[product] = {
                key: rows[start:stop]
                for key, (start, stop) in zip(self.runs, spans, strict=True)
                if stop > start
            }
        self.entries = self._checkpointed = state.entries
