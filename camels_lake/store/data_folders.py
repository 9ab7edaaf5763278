"""Data folders: find those under `data/` and `results/`, and remove the files that are not needed.

Each attempt to store a product writes to a new data folder, whose name ends in a random ID. A
manifest can name columns in its own folder and in the earlier folders that it extends. Linked runs
share a folder ID, so needed columns are recognised by that ID, whichever run's folder they are in.
"""

import errno
import itertools
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from camels_lake.errors import DamagedLakeError, StorageError, byte_size, counted, listing
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.log import CommitLog, RunKey, Tag
from camels_lake.store.manifest import SnapshotManifest, read_any_manifest
from camels_lake.store.storage import FileEntry, Storage
from camels_lake.store.stored_products import StoredProduct, data_folder_path, folder_id_of
from camels_lake.store.tagged_files import tagged_files

_FOLDER_SUFFIX = r"(_\d{3,})?-[0-9a-f]{12}"
_PRODUCT_FOLDER = rf"data(/[^/]+){{3}}/({'|'.join(STORED_PRODUCTS)})"
_RESULTS_FOLDER = rf"results(/[^/]+){{3}}/{KEPT_RESULTS}"
# Any file that a lake writes in a data folder: a manifest, Zarr metadata, a shard or a kept result.
_LAKE_FILE = re.compile(
    rf"(?P<prefix>({_PRODUCT_FOLDER}|{_RESULTS_FOLDER}){_FOLDER_SUFFIX})/"
    r"((?P<manifest>manifest\.(json|msgpack))|([^/]+/){0,2}zarr\.json|([^/]+/){2}c(\.\d+)+"
    r"|\d+\.msgpack)"
)
# Folders condemned by one log entry. The first entry fits in one block of a nearly full disk.
_FIRST_BATCH, _BATCH = 16, 1000


@dataclass
class Freed:
    """A report of what `cl.gc` or `cl.drop_particles` removed or, in a dry run, would remove.

    Printing the report gives a summary in words. Reading its attributes reads no data.

    Attributes
    ----------
    dry_run
        Whether this was a dry run, which leaves every file in place.
    units
        The names of the stored products that were dropped, such as
        ``"IllustrisTNG L50n512 CV_0 snapshot 90"``.
    files
        The number of files that were removed.
    bytes
        The total size of those files, in bytes.
    notes
        One sentence for each thing that was left alone, saying why.
    kept
        For each name in `units`, descriptions of the kept results that depend on that product.
    refused
        In a dry run, the stored products that would be left without any kept result, so that the
        real drop would be refused.
    spared
        For each tag that needs files which would otherwise have been removed, their size in bytes.

    See Also
    --------
    camels_lake.gc : Remove the files that a lake no longer needs.
    camels_lake.drop_particles : Remove particles, and keep the results computed from them.

    Examples
    --------
    >>> freed = cl.gc("demo/lake", dry_run=True)
    >>> freed.dry_run, freed.units
    (True, [])
    """

    dry_run: bool = False
    units: list[str] = field(default_factory=list)
    files: int = 0
    bytes: int = 0
    notes: list[str] = field(default_factory=list)
    kept: dict[str, list[str]] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    spared: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        """Return a summary in words: products dropped, results kept, space freed and notes."""
        drop, free = ("Would drop", "Would free") if self.dry_run else ("Dropped", "Freed")
        lines = [f"{drop} {listing(self.units, 4)}."] if self.units else []
        labels_by_results: dict[tuple[str, ...], list[str]] = {}
        for label, results in self.kept.items():
            labels_by_results.setdefault(tuple(results), []).append(label)
        for kept, labels in labels_by_results.items():
            lines.append(f"Results kept of {listing(labels, 4)}:{'' if kept else ' none.'}")
            lines += [f"  {result}" for result in kept]
        lines.append(f"{free} {byte_size(self.bytes)} in {counted(self.files, 'file')}.")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def note_spared(self) -> None:
        """Add a note for each tag in `spared`.

        :meta private:
        """
        self.notes += [
            f"The tag {name!r} needs {byte_size(size)} of replaced or dropped data, which "
            f"{'would stay' if self.dry_run else 'stays'}. Once no tag needs it, `gc` frees it."
            for name, size in self.spared.items()
        ]

    def remove(self, storage: Storage, files: list[FileEntry], folder: str = "") -> None:
        """Remove files from a lake, unless this is a dry run, and add them to the report's totals.

        This is the step that `cl.gc` and `cl.drop_particles` build the report with. It does not
        check whether the lake still needs the files, so call those functions instead.

        Parameters
        ----------
        storage
            The folder or bucket that contains the lake.
        files
            The files to remove, each with its path in the lake and its size in bytes.
        folder
            A folder of the lake, at and below which empty folders are removed too. By default
            no folder is removed.

        Examples
        --------
        >>> from camels_lake.store.storage import open_storage
        >>> storage = open_storage("demo/lake")
        >>> freed = cl.gc("demo/lake", dry_run=True)
        >>> freed.remove(storage, list(storage.entries("log")))  # a dry run only counts the files
        >>> freed.files > 0
        True
        """
        if files and not self.dry_run:
            storage.remove([file.key for file in files], folder)
        self.files += len(files)
        self.bytes += sum(file.size for file in files)


@dataclass
class DataFolder:
    """The files found in one data folder, whose path in the lake is `prefix`."""

    prefix: str
    # The manifest is written last, so an incomplete folder has none.
    manifest_files: list[FileEntry] = field(default_factory=list)
    bulk_files: list[FileEntry] = field(default_factory=list)


def list_data_folders(
    storage: Storage, folder: str, needed: Container[str] = ()
) -> tuple[list[DataFolder], list[str]]:
    """Return the data folders below `folder`, and the paths of files there that no lake writes.

    For a data folder whose ID is in `needed`, only one bulk file is listed. That is enough to show
    that it has some, and a lake has millions.
    """
    data_folders: dict[str, DataFolder] = {}
    foreign = []
    for file in storage.entries(folder):
        if match := _LAKE_FILE.fullmatch(file.key):
            data_folder = data_folders.setdefault(match["prefix"], DataFolder(match["prefix"]))
            if match["manifest"]:
                data_folder.manifest_files.append(file)
            elif not (data_folder.bulk_files and folder_id_of(data_folder.prefix) in needed):
                data_folder.bulk_files.append(file)
        else:
            foreign.append(file.key)
    return list(data_folders.values()), foreign


@dataclass
class NeededFiles:
    """The files that garbage collection must leave, for the stored products added so far."""

    log: CommitLog
    columns: set[str] = field(default_factory=set)  # IDs of data folders whose arrays are needed
    manifests: set[str] = field(default_factory=set)  # paths of those with a needed manifest

    def add(self, products: Iterable[tuple[RunKey, str, StoredProduct]]) -> None:
        """Mark as needed the files of stored products, each given as (run, product, stored).

        A dropped product needs only its manifest. Reads the manifests of snapshots and of tables
        that lack some fields, which may name columns in earlier data folders. If one is unreadable,
        the log is brought up to date and any newer version is added instead; without one, this
        raises `DamagedLakeError`.
        """
        extensible = []
        for run, product, stored in products:
            prefix = data_folder_path(
                self.log.runs[run], stored.snapshot, stored.folder_id, product
            )
            self.manifests.add(prefix)
            if not stored.dropped:
                self.columns.add(stored.folder_id)
                if product == SNAPSHOT or not stored.complete:
                    extensible.append((run, stored.snapshot, stored.version, product, prefix))
        folders = [(prefix, product) for *_, product, prefix in extensible]
        outcomes = self.log.storage.map_requests(self._folder_ids_in_manifest, folders)
        for (run, number, version, product, _), outcome in zip(extensible, outcomes, strict=True):
            if isinstance(outcome, set):
                self.columns |= outcome
                continue
            self.log.catch_up()
            current = self.log.stored_product(run, product, number)
            assert current is not None
            if current.version == version:
                raise DamagedLakeError(
                    f"{outcome} It says which files are in use, so no data was removed. "
                    "`camels-lake verify LAKE --source SOURCE --repair` converts it again."
                ) from outcome
            # The product was replaced meanwhile, and the new version may extend the old one.
            self.add([(run, product, current)])

    def _folder_ids_in_manifest(self, folder: tuple[str, str]) -> set[str] | DamagedLakeError:
        """Return the IDs of the data folders with the columns of the (path, product) `folder`.

        If its manifest is missing or damaged, the error is returned, not raised.
        """
        try:
            manifest = read_any_manifest(self.log.storage, *folder)
        except DamagedLakeError as error:
            return error
        if isinstance(manifest, SnapshotManifest):
            return {folder_id_of(column.path) for column in manifest.arrays}
        return set(map(folder_id_of, manifest.shard_sizes))

    def unneeded_files(self, data_folder: DataFolder) -> list[FileEntry]:
        """Return the files of a data folder that no added product needs."""
        needs_manifest = data_folder.prefix in self.manifests
        if folder_id_of(data_folder.prefix) in self.columns:
            return [] if needs_manifest or data_folder.bulk_files else data_folder.manifest_files
        if needs_manifest:
            return data_folder.bulk_files
        return data_folder.bulk_files + data_folder.manifest_files


def condemn_and_remove(
    log: CommitLog, since: int, unneeded: Iterable[tuple[str, list[FileEntry]]], freed: Freed
) -> None:
    """Condemn data folders in the commit log, then remove their files and count them in `freed`.

    `unneeded` pairs each folder's path with its files to remove. A folder is left alone if a log
    entry numbered `since` or later has published it. Every deletion of committed data goes through
    here, which is what makes tags safe: their files are left, and counted in `freed.spared`. A dry
    run only counts.
    """
    remaining, batch_size = dict(unneeded), _FIRST_BATCH
    spared: dict[str, dict[str, int]] = defaultdict(dict)  # by tag, the size of each file
    checked: set[Tag] = set()
    while any(remaining.values()):
        if not checked.issuperset(log.tags.values()):
            checked = set(log.tags.values())
            remaining = _without_tagged(log, remaining, spared)
            continue
        batch = list(itertools.islice(filter(remaining.get, remaining), batch_size))
        condemned = batch if freed.dry_run else _condemn_making_space(log, batch, since)
        if condemned is None:  # a tag was added just now
            continue
        files = {prefix: remaining.pop(prefix) for prefix in batch}
        batch_size = _BATCH
        # One request deletes a thousand keys, and a bucket has no empty folders to remove.
        if log.storage.is_remote:
            freed.remove(log.storage, [file for prefix in condemned for file in files[prefix]])
            continue
        for prefix in condemned:
            freed.remove(log.storage, files[prefix], prefix)
    for name, sizes in spared.items():
        freed.spared[name] = freed.spared.get(name, 0) + sum(sizes.values())


def _without_tagged(
    log: CommitLog, folders: dict[str, list[FileEntry]], spared: dict[str, dict[str, int]]
) -> dict[str, list[FileEntry]]:
    """Return the files of each folder that no tag needs, and add the others to `spared`."""
    for tag, tagged in tagged_files(log, folders).items():
        for prefix in folders.keys() & (tagged.whole | tagged.manifests):
            if sizes := {file.key: file.size for file in folders[prefix] if tagged.needs(file.key)}:
                spared[tag.name] |= sizes
    needed = set().union(*spared.values())
    return {prefix: [f for f in files if f.key not in needed] for prefix, files in folders.items()}


def is_disk_full(error: StorageError) -> bool:
    """Return whether a storage error was caused by a full disk or an exceeded quota."""
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _condemn_making_space(log: CommitLog, prefixes: list[str], since: int) -> list[str] | None:
    """Call `log.condemn`, and if the disk is full, delete the checkpoint and call it again."""
    try:
        return log.condemn(prefixes, since)
    except StorageError as error:
        if not is_disk_full(error):
            raise
        log.delete_checkpoint()  # losing the checkpoint only slows the next opening
        return log.condemn(prefixes, since)
