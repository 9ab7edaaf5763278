"""Running conversions, and committing each to the log as it finishes.

An *alias* is a run whose source files are links to another run's, as many 1P runs link to the
fiducial. Its product is converted only once, and the alias gets a manifest that names those
columns.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec

from camels_lake.errors import SourceError, StorageError
from camels_lake.ingestion.conversion.dispatch import convert_all
from camels_lake.ingestion.planning.plan import Conversion, ConversionResult
from camels_lake.runtime.environment import cache_folder
from camels_lake.store.data_folders import is_disk_full
from camels_lake.store.log import CommitLog
from camels_lake.store.manifest import manifest_key
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.storage import Folder, Location, Storage, local_path
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path
from camels_lake.upkeep.report import Outcome, Report, Traffic


def scratch_folder(storage: Storage, named: Location | None, *, writing: bool = True) -> Path:
    """Return the folder for downloads and on-disk sorting, which is `named` if the user gave one.

    The default is the lake's `scratch/` when `writing` to a lake on disk, and otherwise lies in the
    user's cache folder. The system's temporary folder is avoided, since it is often in memory.
    """
    if named is not None:
        return local_path(named)
    if writing and isinstance(storage, Folder):
        return storage.root / "scratch"
    return cache_folder() / "scratch"


def group_aliases(conversions: list[Conversion]) -> list[list[Conversion]]:
    """Group the conversions whose source files are the very same files on disk.

    A group also shares its product and the stored version that it replaces, so only its first
    conversion has to run. A conversion whose files cannot be read forms a group by itself.
    """
    groups = defaultdict(list)
    for conversion in conversions:
        try:
            files: object = tuple(status.identity for status in conversion.files.statuses())
        except SourceError:
            files = conversion.label
        if conversion.is_on_demand:  # so that a size limit can free it without asking other runs
            files = conversion.label
        key = conversion.product, files, conversion.signature, _version_of(conversion.previous)
        groups[key].append(conversion)
    return list(groups.values())


def convert_and_commit(
    conversions: list[Conversion],
    log: CommitLog,
    scratch: Path,
    report: Report,
    progress: bool,
    sizes: Mapping[str, int] | None = None,
) -> None:
    """Run the conversions, commit each as it finishes, and add the outcomes to `report`.

    A conversion that gc or another writer interferes with is started again. `sizes` has the bytes
    that each is expected to read, by its label; by default, those of its files.
    """
    while conversions:
        log.check_writable()
        condemned_before = len(log.condemned)
        groups = {group[0].label: group for group in group_aliases(conversions)}
        originals, to_retry = [group[0] for group in groups.values()], []
        for conversion, result in convert_all(originals, log.storage, scratch, progress, sizes):
            waiting = list(groups[conversion.label])
            error = result if isinstance(result, Exception) else None
            if isinstance(result, ConversionResult):
                try:
                    _commit_with_aliases(waiting, result, log, report)
                except StorageError as failure:
                    error = failure
            if error and not any(_was_disturbed(alias, log, condemned_before) for alias in waiting):
                report.outcomes += [
                    Outcome.failure(failed.label, error, failed.product) for failed in waiting
                ]
            else:
                to_retry += waiting
        conversions = list(_remaining_conversions(to_retry, log, report))


def _version_of(stored: StoredProduct | None) -> str | None:
    """Return a stored product's version, or None if nothing is stored."""
    return stored.version if stored else None


def was_condemned(log: CommitLog, condemned_before: int, stem: str) -> bool:
    """Return whether gc has lately marked for deletion a folder whose path starts with `stem`.

    `condemned_before` is the length that `log.condemned` had when the writer started.
    """
    with suppress(StorageError):
        log.catch_up()
    return any(prefix.startswith(stem) for prefix in log.condemned[condemned_before:])


def _was_disturbed(conversion: Conversion, log: CommitLog, condemned_before: int) -> bool:
    """Return whether gc, or a writer who replaced the stored product, may have caused a failure."""
    if was_condemned(log, condemned_before, conversion.data_folder("")):
        return True
    return _version_of(log.stored_product(*conversion.key)) != _version_of(conversion.previous)


def commit_data_folder(
    log: CommitLog, run: Run, product: str, stored: StoredProduct, previous: StoredProduct | None
) -> bool:
    """Commit a data folder in place of the product `previous`, and return whether that succeeded.

    If gc or another writer came first, the folder is deleted, and the caller must start again. A
    `StorageError` is raised again, after deleting the folder if the disk is full.
    """

    def discard() -> None:
        """Delete the new data folder, unless it is the one that is already committed."""
        if not (previous and previous.folder_id == stored.folder_id):
            log.storage.delete(data_folder_path(run, stored.snapshot, stored.folder_id, product))

    try:
        if stored.transient or stored.added_bytes:  # format 1 knows of no freed columns
            log.marker = upgrade_marker(log.storage, log.marker)
        committed = log.commit(run, stored, _version_of(previous), product)
    except StorageError as error:
        if is_disk_full(error):  # after any other failure, the commit may still take effect
            discard()
        raise
    if not committed:
        discard()
    return committed


def _commit_with_aliases(
    waiting: list[Conversion], original_result: ConversionResult, log: CommitLog, report: Report
) -> None:
    """Commit the first conversion, then write and commit a manifest for each of its aliases.

    Each success is removed from `waiting`, and its outcome and notes are added to `report`. Those
    that gc or another writer interfered with stay in `waiting`; if that is the first, all of them
    do.
    """
    original = waiting[0]
    for conversion in list(waiting):
        result: ConversionResult | None = original_result
        if conversion is not original:
            result = write_alias(original, original_result, conversion, log.storage)
        if result and commit_data_folder(
            log, conversion.run, conversion.product, result.stored, conversion.previous
        ):
            waiting[:] = [other for other in waiting if other is not conversion]
            action = result.action
            if conversion.redo:
                action = "repaired"
            elif conversion.restores:
                action = "restored"
            report.outcomes.append(conversion.outcome(action, result.traffic))
            report.notes += result.notes
        elif conversion is original:
            return


def _remaining_conversions(
    conversions: list[Conversion], log: CommitLog, report: Report
) -> Iterator[Conversion]:
    """Yield the interrupted conversions again, each now building on what the lake stores.

    Another writer may have committed the product first, perhaps with other fields. If that left
    nothing to do, the conversion is reported as unchanged instead.
    """
    for conversion in conversions:
        stored = log.stored_product(*conversion.key)
        is_complete = (
            stored
            and stored.signature == conversion.signature
            and stored.complete
            and not stored.dropped
        )
        if is_complete and not conversion.redo and not conversion.adopts(stored):
            report.outcomes.append(conversion.outcome("unchanged"))
        else:
            yield replace(conversion, previous=stored)


class _WritesProduct(Protocol):
    """A task that writes one product of one box: a `Conversion`, or one for halo membership."""

    @property
    def snapshot(self) -> int:
        """The box's snapshot number."""

    @property
    def product(self) -> str:
        """The product's name."""

    def data_folder(self, folder_id: str) -> str:
        """Return the path in the lake of the product's data folder with the given ID."""


def write_alias(
    original: _WritesProduct, result: ConversionResult, alias: _WritesProduct, storage: Storage
) -> ConversionResult | None:
    """Give an alias a copy of the original's manifest, and return what there is to commit for it.

    The copy names the original's columns. Returns None if the original has been deleted meanwhile.
    """
    folder_id = result.stored.folder_id
    manifest = storage.read(manifest_key(original.data_folder(folder_id), original.product))
    if manifest is None:
        return None
    with storage.durable() as writer:
        writer.write(manifest_key(alias.data_folder(folder_id), alias.product), [manifest])
    stored = msgspec.structs.replace(result.stored, snapshot=alias.snapshot)
    return ConversionResult(stored, result.action, Traffic(files_written=1), [])
