"""The folders under `data/` and `results/`: which are needed, and how the others are removed.

A manifest names columns of its own attempt and of those that it extends. Linked runs share an
attempt's name, so what is needed is told by that name, whichever run's folder holds the columns.
"""

import errno
import itertools
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from camels_lake.errors import DamagedLakeError, StorageError, byte_size, listing
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.manifest import read_snapshot_manifest
from camels_lake.store.storage import FileEntry, Storage
from camels_lake.store.stored_products import StoredProduct, data_folder_path, folder_id_of

_ATTEMPT = r"(_\d{3,})?-[0-9a-f]{12}"
_OWN_FILE = re.compile(
    rf"(?P<prefix>(data(/[^/]+){{3}}/({'|'.join(STORED_PRODUCTS)})|results(/[^/]+){{3}}/{KEPT_RESULTS}){_ATTEMPT})/"
    r"((?P<manifest>manifest\.(json|msgpack))|([^/]+/){0,2}zarr\.json|([^/]+/){2}c(\.\d+)+"
    r"|\d+\.msgpack)"
)
# The first entry is small enough for one block of a full disk.
_FIRST_BATCH, _BATCH = 16, 1000


@dataclass
class Freed:
    """What `gc` or `drop_particles` removed or, in a dry run, would remove.

    Attributes
    ----------
    dry_run
        Whether everything was left in place.
    units
        The names of the units that were dropped.
    kept
        For each of those, the results that rest on it and are kept, in words.
    refused
        In a dry run, the units that would keep no result, so that the drop would be refused.
    files, bytes
        How many files went, and their total size.
    notes
        What was left alone, and why.
    """

    dry_run: bool = False
    units: list[str] = field(default_factory=list)
    files: int = 0
    bytes: int = 0
    notes: list[str] = field(default_factory=list)
    kept: dict[str, list[str]] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        drop, free = ("Would drop", "Would free") if self.dry_run else ("Dropped", "Freed")
        lines = [f"{drop} {listing(self.units, 4)}."] if self.units else []
        alike: dict[tuple[str, ...], list[str]] = {}
        for unit, results in self.kept.items():
            alike.setdefault(tuple(results), []).append(unit)
        for kept, units in alike.items():
            lines.append(f"Results kept of {listing(units, 4)}:{'' if kept else ' none.'}")
            lines += [f"  {result}" for result in kept]
        lines.append(f"{free} {byte_size(self.bytes)} in {self.files:,} files.")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def remove(self, storage: Storage, files: list[FileEntry], folder: str = "") -> None:
        """Remove these files, and the folders that this leaves empty from `folder` down."""
        if files and not self.dry_run:
            storage.remove([file.key for file in files], folder)
        self.files += len(files)
        self.bytes += sum(file.size for file in files)


@dataclass
class DataFolder:
    prefix: str
    manifest_files: list[FileEntry] = field(default_factory=list)  # none before it is complete
    bulk_files: list[FileEntry] = field(default_factory=list)


def list_data_folders(
    storage: Storage, folder: str, needed: Container[str] = ()
) -> tuple[list[DataFolder], list[str]]:
    """The attempts below a folder, and the files there that are not the lake's own.

    Of those whose names are `needed`, one bulk file is enough: a lake has millions.
    """
    attempts: dict[str, DataFolder] = {}
    foreign = []
    for file in storage.entries(folder):
        if match := _OWN_FILE.fullmatch(file.key):
            attempt = attempts.setdefault(match["prefix"], DataFolder(match["prefix"]))
            if match["manifest"]:
                attempt.manifest_files.append(file)
            elif not (attempt.bulk_files and folder_id_of(attempt.prefix) in needed):
                attempt.bulk_files.append(file)
        else:
            foreign.append(file.key)
    return list(attempts.values()), foreign


@dataclass
class NeededFiles:
    """What must stay, for the units that were added."""

    log: CommitLog
    columns: set[str] = field(default_factory=set)  # names of attempts
    manifests: set[str] = field(default_factory=set)  # prefixes

    def add(self, units: Iterable[tuple[RunKey, str, StoredProduct]]) -> None:
        snapshots = []
        for run, product, unit in units:
            prefix = data_folder_path(self.log.runs[run], unit.snapshot, unit.attempt, product)
            self.manifests.add(prefix)
            if not unit.dropped:
                self.columns.add(unit.attempt)
                snapshots += [(run, unit.snapshot, unit.version, prefix)] * (product == SNAPSHOT)
        found = self.log.storage.map_requests(
            self._attempts_named, [item[-1] for item in snapshots]
        )
        for (run, number, version, _), named in zip(snapshots, found, strict=True):
            if isinstance(named, set):
                self.columns |= named
                continue
            self.log.catch_up()
            current = self.log.stored_product(run, SNAPSHOT, number)
            assert current is not None
            if current.version == version:
                raise DamagedLakeError(
                    f"{named} It says which files are in use, so no data was removed. "
                    "`camels-lake verify LAKE --source SOURCE --repair` converts it again."
                ) from named
            self.add([(run, SNAPSHOT, current)])  # it may extend the one that is gone

    def _attempts_named(self, prefix: str) -> set[str] | DamagedLakeError:
        try:
            return {
                folder_id_of(c.path)
                for c in read_snapshot_manifest(self.log.storage, prefix).arrays
            }
        except DamagedLakeError as error:
            return error

    def unneeded_files(self, attempt: DataFolder) -> list[FileEntry]:
        """The files of an attempt that nothing needs."""
        own = attempt.prefix in self.manifests
        if folder_id_of(attempt.prefix) in self.columns:
            return [] if own or attempt.bulk_files else attempt.manifest_files
        return attempt.bulk_files if own else attempt.bulk_files + attempt.manifest_files


def condemn_and_remove(
    log: CommitLog, since: int, spare: Iterable[tuple[str, list[FileEntry]]], freed: Freed
) -> None:
    """Condemn prefixes and remove their files, unless an entry from `since` on has claimed them."""
    files = {prefix: found for prefix, found in spare if found}
    prefixes = list(files)
    cuts = [0, *range(_FIRST_BATCH, len(prefixes), _BATCH), len(prefixes)]
    for start, stop in itertools.pairwise(cuts):
        batch = prefixes[start:stop]
        going = batch if freed.dry_run else _condemn(log, batch, since)
        if log.storage.is_remote:  # one request takes a thousand keys, and there are no folders
            freed.remove(log.storage, [file for prefix in going for file in files[prefix]])
            continue
        for prefix in going:
            freed.remove(log.storage, files[prefix], prefix)


def is_disk_full(error: StorageError) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _condemn(log: CommitLog, prefixes: list[str], since: int) -> list[str]:
    try:
        return log.condemn(prefixes, since)
    except StorageError as error:
        if not is_disk_full(error):
            raise
        log.delete_checkpoint()  # which costs only time, and makes room for the entry
        return log.condemn(prefixes, since)
