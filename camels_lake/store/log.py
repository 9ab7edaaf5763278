"""The commit log, which alone says what a lake contains.

Data is written to a new data folder that nobody else uses, and becomes visible when the next
numbered log entry is created. Creating an entry fails if it exists, so writers need no lock. The
checkpoint is the state of the log up to some entry; a stale or lost one costs only time.

No later entry would reveal the loss of the last one, so each writer leaves a copy of its entry too.

A data folder is deleted only after an entry has condemned it, and no later entry may publish a
condemned folder. So a writer must open the log before it starts to write a data folder.

A tag is an entry too, and no later entry may condemn what it needs. So the order of the entries
settles every race between tagging and deleting.
"""

import contextlib
import copy
import itertools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numcodecs import blosc

from camels_lake.errors import DamagedLakeError, MissingDataError, OutdatedError, StorageError
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT
from camels_lake.schema.suites import hydro_name
from camels_lake.store.listing import list_product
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
    FORMAT_1_ROW,
    PRODUCT_ROW,
    ProductKey,
    Run,
    RunContents,
    RunKey,
    StoredProduct,
    folder_id_of,
    products_to_rows,
)

CHECKPOINT = "checkpoint.msgpack"
TAGGED_CHECKPOINTS = "checkpoints"  # the folder with a checkpoint of each tagged state
LAST_COMMIT = "last-commit.json"
_CHECKPOINT_EVERY = 32
_MOST_AHEAD = 256  # the most entries that are requested at once

_ROW_SIZES = PRODUCT_ROW.itemsize, FORMAT_1_ROW.itemsize

_ENTRY_KEY = re.compile(r"log/\d{6}/(\d{9})\.json")

_Versions = dict[ProductKey, StoredProduct | None]


class Tag(msgspec.Struct, frozen=True):
    """A name for one state of a lake, whose data is kept for as long as the tag exists.

    Reading its attributes reads no data.

    Attributes
    ----------
    name
        The name, which `cl.open_lake` takes as `at`.
    commit
        The number of the last commit that the state includes.
    time
        When the tag was made, in seconds since 1970.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "tagged", run="CV_0", z=0, products="subfind", progress=False)
    >>> cl.tag("tagged", "paper-v1").name
    'paper-v1'
    """

    name: str
    """The name, which `cl.open_lake` takes as `at`."""
    commit: int
    """The number of the last commit that the state includes."""
    time: float
    """When the tag was made, in seconds since 1970."""


class Commit(msgspec.Struct, omit_defaults=True):
    """One log entry.

    It publishes a run and perhaps a stored product, condemns data folders, or changes the tags.
    """

    time: float
    writer: str  # a random token, by which a writer recognises its own entry
    run: Run | None
    product: str
    stored: StoredProduct | None = msgspec.field(name="unit")
    condemned: list[str] = []  # data folders whose files may be deleted
    tag: Tag | None = None
    untag: str = ""  # the name of a tag that is removed

    @classmethod
    def without_data(cls, **contents: Any) -> "Commit":
        """Return a new entry that publishes nothing, and has these other fields."""
        return cls(time.time(), secrets.token_hex(8), None, "", None, **contents)


class _LastCommit(msgspec.Struct):
    """The copy of the latest log entry, with its number."""

    lake_id: str
    number: int
    commit: Commit
    listed: int = 0  # the listing has the changes of at least so many entries


class _PackedRows(msgspec.Struct):
    """The checkpoint's rows for one product: those of every run, end to end and compressed."""

    rows_per_run: list[int] = msgspec.field(name="units_per_run")
    rows: bytes  # PRODUCT_ROW, compressed


class _Checkpoint(msgspec.Struct):
    """The state of a lake after its first `entries` log entries."""

    entries: int
    runs: list[Run]
    products: dict[str, _PackedRows]
    row_bytes: int
    tags: list[Tag] = []
    listed: int = 0  # as in `_LastCommit`


def entry_key(number: int) -> str:
    """Return the key of the log entry with this number."""
    return f"log/{number // 1000:06d}/{number:09d}.json"


def _read_checkpoint(storage: Storage, key: str = CHECKPOINT) -> _Checkpoint | None:
    """Read a checkpoint, or return None if it is absent, damaged or in another row layout."""
    with contextlib.suppress(DamagedLakeError):
        state = read_record(storage, key, _Checkpoint)
        return state if state and state.row_bytes in _ROW_SIZES else None
    return None


def _unpack_rows(packed: _PackedRows, row_bytes: int) -> np.ndarray:
    """Decompress a checkpoint's rows of one product. The fields that format 1 lacks become zero."""
    raw = np.empty((sum(packed.rows_per_run), row_bytes), np.uint8)
    blosc.decompress(packed.rows, raw)
    if lacking := PRODUCT_ROW.itemsize - row_bytes:
        raw = np.pad(raw, [(0, 0), (0, lacking)])
    return raw.reshape(-1).view(PRODUCT_ROW)


def _read_last_commit(storage: Storage) -> _LastCommit | None:
    """Read the copy of the last entry, or return None if it is absent or a crash has damaged it."""
    with contextlib.suppress(DamagedLakeError):
        return read_record(storage, LAST_COMMIT, _LastCommit)
    return None


def _check_same_lake(storage: Storage, marker: LakeMarker | None, lake_id: str) -> None:
    """Raise `OutdatedError` unless the marker that was found is that of the lake `lake_id`."""
    if marker is None or marker.id != lake_id:
        raise OutdatedError(
            f"The lake that was opened at {storage.location} is not there now. Reopen it, and "
            "check that the workers see the same path."
        )


class CommitLog:
    """A lake's runs and stored products as of the last entry read, and the means to add entries."""

    def __init__(self, storage: Storage, lake_id: str) -> None:
        """Start as the state of an empty lake, without reading. `open` reads an existing log."""
        self.storage = storage
        self.lake_id = lake_id
        self.marker = LakeMarker.new(lake_id)
        self.entries = 0
        self.runs: dict[RunKey, Run] = {}
        # By product and then by run: arrays of PRODUCT_ROW, sorted by snapshot.
        self.product_rows: dict[str, dict[RunKey, np.ndarray]] = {}
        # The `freeable_bytes` of each snapshot that has any, by run and snapshot number.
        self.freeable: dict[tuple[RunKey, int], int] = {}
        self.tags: dict[str, Tag] = {}  # by name, oldest first
        self.is_fixed = False  # whether a user chose this state, so that it must never catch up
        self.opened_tag: str | None = None  # the name by which they chose it
        self._unlisted = 0  # how many of the last entries may be missing from the listing
        # The next three cover only the entries that were not loaded from the checkpoint, which
        # include all that were added after the log was opened.
        self.condemned: list[str] = []
        self._condemned_ids: set[str] = set()  # the IDs of the condemned folders
        self._publishing_entries: dict[str, int] = {}  # by folder ID, the last entry to publish it
        self._checkpointed_entries = 0
        self._is_checked = False
        self._recovered: _LastCommit | None = None  # the last entry, if only its copy is left

    @classmethod
    def find(cls, storage: Storage) -> "CommitLog | None":
        """Read the log of the lake in `storage`, or return None if there is no lake.

        No folder is listed. Raises `DamagedLakeError` if an entry is missing. A lost last entry is
        instead taken from its copy in `last-commit.json`.
        """
        readers: list[Callable[[Storage], Any]] = [read_marker, _read_checkpoint, _read_last_commit]
        reads = storage.map_requests(lambda read: read(storage), readers)
        if (marker := next(reads)) is None:
            return None
        log, (state, last) = cls(storage, marker.id), reads
        log.marker = marker
        # A writer of format 1 that was still running when the lake was tagged leaves the tags out.
        if state and not (marker.migrated and state.row_bytes == FORMAT_1_ROW.itemsize):
            log._load_checkpoint(state)
        # Look one entry past the end: a lost entry would otherwise be taken for the end of the log,
        # and bring back data that was replaced.
        while log.catch_up(ahead=2):
            end = log.entries
            log.catch_up()  # the gap may only be that two entries were added between the reads
            if log.entries == end:
                raise log._missing_entry_error(end)
        if last and last.lake_id == marker.id and last.number >= log.entries:
            log._recover_from_copy(last)
        log._note_listed(last)
        return log

    def _recover_from_copy(self, last: _LastCommit | None) -> None:
        """Apply the next entry from its copy `last`, and keep that for `restore_last_entry`.

        Writes nothing. Raises `DamagedLakeError` if `last` is None or is the copy of another entry.
        """
        if last is None or last.number != self.entries:
            raise self._missing_entry_error(self.entries)
        self._apply(last.commit)
        self._recovered = last

    @classmethod
    def open(cls, storage: Storage) -> "CommitLog":
        """Read the log of the lake in `storage`, and raise `MissingDataError` if there is none."""
        log = cls.find(storage)
        if log is None:
            raise MissingDataError(
                f"There is no lake at {storage.location}: it has no {MARKER}. "
                "`camels-lake ingest SOURCE LAKE` makes one."
            )
        return log

    @classmethod
    def open_latest(cls, storage: Storage, lake_id: str) -> "CommitLog":
        """Read the log of the lake `lake_id`, or raise `OutdatedError` if it is gone."""
        log = cls.find(storage)
        _check_same_lake(storage, log.marker if log else None, lake_id)
        assert log is not None
        return log

    @classmethod
    def open_at_entry(cls, storage: Storage, lake_id: str, entries: int) -> "CommitLog":
        """Read the log of the lake with the ID `lake_id`, stopping after `entries` entries.

        Raises `OutdatedError` if `storage` has no lake or another one, and `DamagedLakeError` if an
        entry is missing.
        """
        _check_same_lake(storage, marker := read_marker(storage), lake_id)
        log = cls(storage, lake_id)
        log.marker = marker or log.marker
        for key in filter(None, [log.tagged_checkpoint_key(entries - 1), CHECKPOINT]):
            if (state := _read_checkpoint(storage, key)) and state.entries <= entries:
                log._load_checkpoint(state)
                break
        log.advance_to(entries)
        return log

    def advance_to(self, entries: int) -> None:
        """Apply entries until there are so many, or raise `DamagedLakeError` if one is missing."""
        for commit in self._read_entries(range(self.entries, entries)):
            if commit is None:
                self._recover_from_copy(_read_last_commit(self.storage))
            else:
                self._apply(commit)

    @classmethod
    def create(cls, storage: Storage) -> "CommitLog":
        """Create an empty lake, unless another writer just has, and return its log."""
        create_marker(storage)
        return cls.open(storage)

    def copy(self) -> "CommitLog":
        """Return a log in the same state, which another thread may update or add entries to."""
        twin = copy.copy(self)
        twin.runs, twin.condemned = dict(self.runs), list(self.condemned)
        twin.product_rows = {product: dict(rows) for product, rows in self.product_rows.items()}
        twin.freeable, twin.tags = dict(self.freeable), dict(self.tags)
        twin._condemned_ids = set(self._condemned_ids)
        twin._publishing_entries = dict(self._publishing_entries)
        return twin

    @property
    def last_commit(self) -> int:
        """The number of the last entry that was read, or -1 if there is none."""
        return self.entries - 1

    @property
    def listed(self) -> int:
        """The number of entries, from the first, whose changes the listing is known to have."""
        return self.entries - self._unlisted

    def is_latest(self) -> bool:
        """Return whether no entry has been added since the last one that was read."""
        return self.storage.read(entry_key(self.entries)) is None

    def run_contents(self, run: RunKey) -> RunContents:
        """Return a run's parameters and stored products.

        A twin whose cosmology only catalog headers state gets that of its hydro run.
        """
        rows = {
            product: rows_by_run[run]
            for product, rows_by_run in self.product_rows.items()
            if run in rows_by_run
        }
        fixed_at = self.last_commit if self.is_fixed else None
        return RunContents(self._with_hydro_cosmology(self.runs[run]), rows, fixed_at)

    def _with_hydro_cosmology(self, run: Run) -> Run:
        """Give a twin its hydro run's cosmology if only catalog headers state one.

        Those headers can be wrong. Any other run is returned unchanged.
        """
        if run.cosmology or run.table_row:
            return run
        hydro = self.runs.get((hydro_name(run.suite), run.volume, run.name), run)
        known = (hydro.cosmology | hydro.table_row).keys() & {"Omega0", "HubbleParam"}
        cosmology = run.catalog_cosmology | {
            name: hydro.precise_parameter(name) for name in sorted(known)
        }
        return msgspec.structs.replace(run, catalog_cosmology=cosmology)

    def stored_products(self, run: RunKey, product: str = SNAPSHOT) -> dict[int, StoredProduct]:
        """Return every stored output of one product of a run, by snapshot number."""
        return self.run_contents(run).stored_products(product) if run in self.runs else {}

    def stored_product(self, run: RunKey, product: str, snapshot: int) -> StoredProduct | None:
        """Return a run's product at one output, or None if the lake has none."""
        if run not in self.runs:
            return None
        return self.run_contents(run).stored_product(product, snapshot)

    def replaced_since(self, moment: float) -> list[tuple[RunKey, str, StoredProduct]]:
        """Return the product versions that were replaced after the Unix time `moment`.

        Each is given as (run, product, stored). Replaced lists of kept results are included however
        old, since each list extends the last. The whole log is read, without the checkpoint.
        """
        past = CommitLog(self.storage, self.lake_id)
        replaced: dict[ProductKey, list[StoredProduct]] = defaultdict(list)
        for commit in self.commits(range(self.entries)):
            is_included = commit.time > moment or commit.product == KEPT_RESULTS
            if commit.run and commit.stored and is_included:
                run, product = commit.run.key, commit.product
                if stored := past.stored_product(run, product, commit.stored.snapshot):
                    replaced[run, product, stored.snapshot].append(stored)
                if commit.stored.dropped:  # dropped data gets no grace period
                    replaced[run, product, commit.stored.snapshot].clear()
            past._apply(commit)
        return [(*key[:2], stored) for key, versions in replaced.items() for stored in versions]

    def catch_up(self, ahead: int = 1) -> bool:
        """Read and apply new entries up to the first absent one, and return whether there is a gap.

        A gap means that one of the `ahead - 1` entries after the absent one exists, so by default
        the result is False.
        """
        batch_size = ahead
        while True:
            commits = list(self._read_entries(range(self.entries, self.entries + batch_size)))
            if commits[0] is None:
                return any(commits)
            for commit in commits:
                if commit is None:
                    break
                self._apply(commit)
            if self.storage.is_remote and commits[-1]:  # a long tail is worth larger batches
                batch_size = min(_CHECKPOINT_EVERY * batch_size // ahead, _MOST_AHEAD)
            else:
                batch_size = ahead

    def commits(self, numbers: Sequence[int]) -> Iterator[Commit]:
        """Yield the entry with each number, or raise `DamagedLakeError` if one is missing."""
        for number, commit in zip(numbers, self._read_entries(numbers), strict=True):
            if commit is None and self._recovered and self._recovered.number == number:
                commit = self._recovered.commit
            if commit is None:
                raise self._missing_entry_error(number)
            yield commit

    def _read_entries(self, numbers: Iterable[int]) -> Iterator[Commit | None]:
        """Yield the entry with each number, or None where it is absent."""
        return self.storage.map_requests(self._read_entry, numbers)

    def _read_entry(self, number: int) -> Commit | None:
        """Read one entry, or return None if it is absent."""
        return read_record(self.storage, entry_key(number), Commit)

    def _missing_entry_error(self, number: int) -> DamagedLakeError:
        """Return the error that says that an entry is missing, and what to do about it."""
        remedy = "Restore it from a backup."
        if self._recovered and self._recovered.number == number:
            remedy = f"Its copy in {LAST_COMMIT} is read instead, and `ingest` restores it."
        return DamagedLakeError(f"{self.storage.location}/{entry_key(number)} is missing. {remedy}")

    def find_problems(self) -> Iterator[str]:
        """Yield a message for each missing or damaged entry, even those before the checkpoint."""

        def describe_problem(number: int) -> str:
            """Return what is wrong with an entry, or an empty string."""
            try:
                return "" if self._read_entry(number) else str(self._missing_entry_error(number))
            except DamagedLakeError as error:
                return str(error)

        matches = (_ENTRY_KEY.fullmatch(entry.key) for entry in self.storage.entries("log"))
        listed_entries = max((int(match[1]) + 1 for match in matches if match), default=0)
        numbers = range(max(listed_entries, self.entries))
        return filter(None, self.storage.map_requests(describe_problem, numbers))

    def check_writable(self) -> None:
        """Raise if a bucket refuses writes or would let writers overwrite one another's entries.

        Also restores the last entry if only its copy is left.
        """
        if not self._is_checked:
            check_conditional_writes(self.storage)
        self.restore_last_entry()
        self._is_checked = True

    def restore_last_entry(self) -> None:
        """Write the last entry again, if only its copy was left.

        Raises `DamagedLakeError` if another writer has used its number meanwhile.
        """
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
        """Add a log entry that publishes a run's parameters and, if given, a stored product.

        `replaces` is the version of the product that the caller expects to replace, or None if it
        expects none. Returns True if the entry was added. Returns False, and publishes nothing, if
        another writer has changed that product first or the new data folder has been condemned.
        """

        def make_commit() -> Commit | None:
            """Return the entry to add, with any parameters that `run` lacks taken from the lake.

            Returns None if the product's version is not `replaces`, or its folder is condemned.
            """
            if stored is not None:
                current = self.stored_product(run.key, product, stored.snapshot)
                # The current version may be published again, even if a linked run's folder with the
                # same ID was condemned.
                is_condemned = (
                    stored.folder_id in self._condemned_ids and stored.folder_id != replaces
                )
                current_version = current.version if current else None
                if is_condemned or current_version != replaces:
                    return None
            merged_run = self._with_known_parameters(run)
            return Commit(time.time(), secrets.token_hex(8), merged_run, product, stored)

        return self._append(make_commit) is not None

    def condemn(self, prefixes: list[str], since: int) -> list[str] | None:
        """Add an entry that condemns data folders, and return those that may now be deleted.

        No later entry may publish a condemned folder. A folder is left out if an entry numbered
        `since` or later has published it. If all are left out, no entry is added.

        The caller must have spared what `self.tags` need. If another writer has added a tag
        meanwhile, nothing is condemned, and the result is None.
        """
        spared = set(self.tags.values())

        def make_commit() -> Commit | None:
            """Return an entry that condemns the folders, or None if none is left or a tag is new.

            Folders that entry `since` or a later one has published are left out.
            """
            published = self._publishing_entries
            unused = [path for path in prefixes if published.get(folder_id_of(path), -1) < since]
            if not unused or not spared.issuperset(self.tags.values()):
                return None
            return Commit.without_data(condemned=unused)

        if commit := self._append(make_commit):
            return commit.condemned
        return [] if spared.issuperset(self.tags.values()) else None

    def add_tag(self, name: str, choose_state: Callable[[], "CommitLog"]) -> tuple[Tag, bool]:
        """Add an entry that names a state, unless the name is taken, and checkpoint that state.

        Returns the tag of that name, and whether it is new. `choose_state` gives the state, or
        raises if it cannot be tagged. It is called when the log is up to date, and again whenever
        another writer came first.
        """
        state = self

        def make_commit() -> Commit | None:
            """Return the entry with the tag, or None if the name is taken."""
            nonlocal state
            if name in self.tags:
                return None
            state = choose_state()
            return Commit.without_data(tag=Tag(name, state.last_commit, time.time()))

        commit = self._append(make_commit)
        if commit is None or commit.tag is None:
            return self.tags[name], False
        state.checkpoint_for_tag()
        return commit.tag, True

    def remove_tag(self, tag: Tag) -> None:
        """Add an entry that removes a tag, unless another writer has removed it."""
        self._append(
            lambda: Commit.without_data(untag=tag.name) if tag in self.tags.values() else None
        )

    def _append(self, make_commit: Callable[[], Commit | None]) -> Commit | None:
        """Catch up, then write and apply the commit from `make_commit` as the next entry.

        If another writer takes the number first, `make_commit` is called again on the newer state.
        Returns the commit, or None if `make_commit` does, in which case nothing is added. Also
        rewrites the listing, the copy of the last entry and, every 32 entries, the checkpoint.
        """
        self.check_writable()
        self.catch_up()
        while commit := make_commit():
            number = self.entries
            if create_record(self.storage, entry_key(number), commit):
                self._apply(commit)
                self._list_and_copy(commit)
                if (number + 1) % _CHECKPOINT_EVERY == 0:
                    self.checkpoint()
                return commit
            self.catch_up()
        return None

    def update_listing(self) -> None:
        """Give the listing what it lacks, after a kill or writes by a release that keeps none."""
        with contextlib.suppress(DamagedLakeError):
            if self._unlisted and (last := self._read_entry(self.last_commit)):
                self._list_and_copy(last)

    def _list_and_copy(self, last: Commit) -> None:
        """Bring the listing and `last-commit.json` up to `last`, the last entry that was applied.

        After a failure the entry still stands, and the next writer tries again.
        """
        versions: _Versions = {}
        with contextlib.suppress(StorageError, DamagedLakeError):
            versions = self._write_listing(self._unlisted_products(last))
            self._unlisted = 0
        if not self._copy_last(self.last_commit, last):
            with contextlib.suppress(StorageError, DamagedLakeError):
                self._relist_changed(versions)

    def _unlisted_products(self, last: Commit) -> list[ProductKey]:
        """Return the products of the `last` entry, and of earlier ones that nobody has listed."""
        if self._unlisted > 1:
            self._note_listed(_read_last_commit(self.storage))
        if not self.listed:  # One manifest for each product is less to read than the whole log.
            return self.product_keys()
        commits = *self.commits(range(self.listed, self.last_commit)), last
        return [(c.run.key, c.product, c.stored.snapshot) for c in commits if c.run and c.stored]

    def _note_listed(self, last: _LastCommit | None) -> None:
        """Learn from the copy of the last entry how far other writers have brought the listing."""
        if last and last.lake_id == self.lake_id:
            self._unlisted = min(self._unlisted, max(0, self.entries - last.listed))

    def product_keys(self) -> list[ProductKey]:
        """Return the key of every stored product, dropped or not."""
        return [
            (run, product, number)
            for product, rows_by_run in self.product_rows.items()
            for run, rows in rows_by_run.items()
            for number in rows["snapshot"].tolist()
        ]

    def list_products(self, keys: Iterable[ProductKey]) -> None:
        """Rewrite the listing's files of some products, and bring the log up to date."""
        self._relist_changed(self._write_listing(keys))

    def _write_listing(self, keys: Iterable[ProductKey]) -> _Versions:
        """Write the listing's files of some products, and return the versions that they name."""
        versions = {key: self.stored_product(*key) for key in keys if key[1] != KEPT_RESULTS}
        list(self.storage.map_requests(lambda v: list_product(self.storage, *v), versions.items()))
        return versions

    def _relist_changed(self, versions: _Versions) -> None:
        """Catch up, and list again those of the versions just listed that have been replaced.

        A slow writer may have overwritten the file of a later version.
        """
        while versions:
            self.catch_up()
            changed = [key for key, old in versions.items() if self.stored_product(*key) != old]
            versions = self._write_listing(changed)

    def _copy_last(self, number: int, commit: Commit | None) -> bool:
        """Write entry `number` to `last-commit.json`, and return whether it still was the last.

        A slow writer may overwrite the copy of a later entry, so any later entries are copied next.
        A storage error gives False.
        """
        first = number
        with contextlib.suppress(StorageError):  # the entry stands, even on a disk that is now full
            while commit:
                last = _LastCommit(self.lake_id, number, commit, self.listed)
                self.storage.replace(LAST_COMMIT, encode_record(LAST_COMMIT, last))
                number += 1
                commit = self._read_entry(number)
            return number == first + 1
        return False

    def _with_known_parameters(self, run: Run) -> Run:
        """Return `run` with the parameters that it lacks filled in from the lake's record of it.

        If the two cosmologies differ, it is another simulation, and nothing is filled in.
        """
        known = self.runs.get(run.key, run)
        if known.cosmology and run.cosmology and known.cosmology != run.cosmology:
            return run
        sources = "cosmology", "table_row", "catalog_cosmology", "fixed"
        merged = {name: getattr(run, name) or getattr(known, name) for name in sources}
        merged["table_named"] = (run if run.table_row else known).table_named
        return msgspec.structs.replace(run, **merged)

    def _apply(self, commit: Commit) -> None:
        """Update the state in memory with the next entry, and count it. Writes nothing.

        The entry's run and stored product replace any earlier versions, and its condemned folders
        and tags are noted.
        """
        self.condemned += commit.condemned
        self._condemned_ids.update(map(folder_id_of, commit.condemned))
        if commit.tag:
            self.tags[commit.tag.name] = commit.tag
        self.tags.pop(commit.untag, None)
        if commit.run is not None:
            self.runs[commit.run.key] = commit.run
        if commit.run is not None and commit.stored is not None:
            key = commit.run.key
            if not commit.stored.dropped:
                self._publishing_entries[commit.stored.folder_id] = self.entries
            rows_by_run = self.product_rows.setdefault(commit.product, {})
            rows = rows_by_run.get(key, products_to_rows([]))
            number, numbers = commit.stored.snapshot, rows["snapshot"]
            parts = (
                rows[numbers < number],
                products_to_rows([commit.stored]),
                rows[numbers > number],
            )
            rows_by_run[key] = np.concatenate(parts)
            if commit.product == SNAPSHOT:
                self.freeable.pop((key, number), None)
                if size := commit.stored.freeable_bytes:
                    self.freeable[key, number] = size
        self.entries += 1
        self._unlisted += 1

    def checkpoint(self) -> None:
        """Write the current state as the checkpoint, unless that is up to date or writing fails."""
        if self.entries != self._checkpointed_entries and self._write_checkpoint(CHECKPOINT):
            self._checkpointed_entries = self.entries

    def checkpoint_for_tag(self) -> None:
        """Give the current state a checkpoint of its own, unless it has one or writing fails."""
        key = self.tagged_checkpoint_key(self.last_commit)
        if key and not _read_checkpoint(self.storage, key):
            self._write_checkpoint(key)

    def tagged_checkpoint_key(self, number: int) -> str | None:
        """Return the path of the checkpoint of a tag at entry `number`; None without that entry.

        It has the entry's random token, so that a log restored from a backup finds no wrong state.
        """
        with contextlib.suppress(DamagedLakeError):
            if commit := self._read_entry(number):
                return f"{TAGGED_CHECKPOINTS}/{number:09d}-{commit.writer}.msgpack"
        return None

    def _write_checkpoint(self, key: str) -> bool:
        """Write the current state to the file `key`, and return whether that succeeded."""
        products = {
            product: self._pack_rows(rows_by_run)
            for product, rows_by_run in self.product_rows.items()
        }
        runs, tags = list(self.runs.values()), list(self.tags.values())
        state = _Checkpoint(self.entries, runs, products, PRODUCT_ROW.itemsize, tags, self.listed)
        with contextlib.suppress(StorageError):
            self.storage.replace(key, encode_record(key, state))
            return True
        return False

    def delete_checkpoint(self) -> None:
        """Delete the checkpoint file, which loses no data."""
        self.storage.remove([CHECKPOINT])
        self._checkpointed_entries = 0

    def _pack_rows(self, rows_by_run: dict[RunKey, np.ndarray]) -> _PackedRows:
        """Compress one product's rows for the checkpoint, in the order of `self.runs`."""
        raw = b"".join(rows_by_run[key].tobytes() for key in self.runs if key in rows_by_run)
        packed = blosc.compress(raw, b"lz4", 5, blosc.SHUFFLE, 0, PRODUCT_ROW.itemsize)
        return _PackedRows([len(rows_by_run.get(key, ())) for key in self.runs], packed)

    def _load_checkpoint(self, state: _Checkpoint) -> None:
        """Set the state in memory to that of a checkpoint."""
        self.runs = {run.key: run for run in state.runs}
        self.tags = {tag.name: tag for tag in state.tags}
        for product, packed in state.products.items():
            rows = _unpack_rows(packed, state.row_bytes)
            spans = itertools.pairwise(itertools.accumulate(packed.rows_per_run, initial=0))
            self.product_rows[product] = {
                key: rows[start:stop]
                for key, (start, stop) in zip(self.runs, spans, strict=True)
                if stop > start
            }
            if product == SNAPSHOT:
                sizes = np.where(rows["transient"], rows["bytes"], rows["added_bytes"])
                indices = np.flatnonzero(sizes)
                owners = np.cumsum(packed.rows_per_run).searchsorted(indices, "right")
                self.freeable = {
                    (state.runs[owner].key, int(rows["snapshot"][index])): int(sizes[index])
                    for owner, index in zip(owners, indices, strict=True)
                }
        self.entries, self._unlisted = state.entries, state.entries - state.listed
        if state.row_bytes == PRODUCT_ROW.itemsize:  # or else the next writer replaces it
            self._checkpointed_entries = state.entries
