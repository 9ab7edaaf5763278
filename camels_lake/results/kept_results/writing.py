"""Turning cached results into kept results, before the data that they depend on is dropped."""

import posixpath
import secrets
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from camels_lake.box.reader import TWIN, Dependencies
from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.results.caching.cache import Cache, CachedEntry
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import BoxKey, InputFinder, boxes_reading
from camels_lake.results.entries import ResultEntry, box_name
from camels_lake.results.kept_results.reading import (
    KeptList,
    KeptResult,
    checksum_of,
    read_kept_list,
    result_identity,
)
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import KEPT_RESULTS, SNAPSHOT
from camels_lake.store.arrays.columns import ShardedColumn, copy_column, copy_file
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.manifest import manifest_key
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.records import encode_record
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path, product_label


@dataclass
class _ResultToKeep:
    """A result that must be kept, and the cached copies to make it from if it is not kept yet."""

    description: str
    copies: list[CachedEntry] = field(default_factory=list)


class KeepPlan:
    """The results that must be kept if some stored products are dropped.

    Making a plan changes nothing; `commit` carries it out.

    Attributes
    ----------
    descriptions
        For each of the products, the descriptions of the current results computed from it.
    unusable
        The cached results that had already been evicted or damaged.
    """

    def __init__(
        self,
        log: CommitLog,
        cache: Cache,
        products: Collection[ProductKey],
        columns: Collection[str] | None = None,
    ) -> None:
        """Find the cached and kept results that depend on `products`, without copying any.

        With `columns`, such as "PartType0/Masses", only results that read one of those count.
        This reads their records, marks cached arrays as recently used, and brings `log` up to date.
        Raises `DamagedLakeError` if a box's list of kept results is damaged.
        """
        self._log, self._products, self._inputs = log, set(products), InputFinder(log)
        self._columns = columns
        self.descriptions: dict[ProductKey, set[str]] = defaultdict(set)
        self.unusable: list[CachedEntry] = []
        # For each box, by `result_identity`.
        self._to_keep: dict[BoxKey, dict[str, _ResultToKeep]] = defaultdict(dict)
        self._steps: list[CachedEntry] = []
        boxes = boxes_reading(log, products)
        self._not_yet_dropped = {
            key for key in products if (stored := log.stored_product(*key)) and not stored.dropped
        }
        self._boxes_without_data = boxes_reading(log, self._products - self._not_yet_dropped)
        for cached in cache.entries(boxes):
            self._add_cached(boxes[cached.box], cached)
        log.catch_up()  # another drop may have moved results out of the cache meanwhile
        lists = log.storage.map_requests(self._read_kept_list, boxes.values())
        for box, kept in zip(boxes.values(), lists, strict=True):
            for result in kept:
                used = self._products_used(box, result.reads)
                self._add_description(used, result.recipe, result.reads)
                if not used.isdisjoint(self._not_yet_dropped):
                    self._mark_to_keep(box, result.digest, result.reads, result.recipe)

    def _read_kept_list(self, box: BoxKey) -> list[KeptResult]:
        """Return the results that a box already keeps, or raise if its list is damaged."""
        try:
            return read_kept_list(self._log.storage, self._log.run_contents(box[0]), box[1])
        except DamagedLakeError as error:
            raise DamagedLakeError(
                f"{error} It lists the {product_label(*box, KEPT_RESULTS)}. Restore it from a "
                "backup, or give those up by dropping that box with --products results --force."
            ) from None

    def _products_used(self, box: BoxKey, dependencies: Dependencies) -> set[ProductKey]:
        """Return those of the plan's products that a result read; none if the result is stale."""
        names = (name.removeprefix(TWIN) for name in dependencies)
        if self._columns is not None and not any(name in self._columns for name in names):
            return set()
        return self._products & (self._inputs.products_read(box, dependencies) or set())

    def _add_description(
        self, products: set[ProductKey], description: str, dependencies: Dependencies
    ) -> None:
        """List a result in `descriptions`, under each of the products that it read.

        A result of a derived field that has since been redefined is not listed. It is still kept,
        because it may be another user's.
        """
        if self._inputs.uses_redefined_field(dependencies):
            return
        for key in products:
            self.descriptions[key].add(description)

    def _mark_to_keep(
        self, box: BoxKey, digest: str, dependencies: Dependencies, description: str
    ) -> _ResultToKeep:
        """Add a result to those that must be kept, if it is new, and return its item there."""
        return self._to_keep[box].setdefault(
            result_identity(digest, dependencies), _ResultToKeep(description)
        )

    def _add_cached(self, box: BoxKey, cached: CachedEntry) -> None:
        """Record a cached entry as a result to keep, as an intermediate step or as unusable.

        It is unusable if its record is damaged or its arrays are gone. A result that read none of
        the plan's products is ignored. So is a stale one, unless it may be the only copy.
        """
        if (entry := cached.entry) is None:
            self.unusable.append(cached)
        elif entry.interim:
            self._steps.append(cached)
        elif (used := self._products_used(box, entry.reads)) or self._is_outdated_copy(box, cached):
            if entry.touch_arrays(cached.storage):
                to_keep = self._mark_to_keep(box, cached.key_digest, entry.reads, entry.recipe)
                to_keep.copies.append(cached)
                self._add_description(used, entry.recipe, entry.reads)
            else:
                self.unusable.append(cached)

    def _is_outdated_copy(self, box: BoxKey, cached: CachedEntry) -> bool:
        """Return whether format 1 kept this result for dropped data, and it has since become stale.

        A later release may read the same data in a better way, but cannot compute the result again.
        """
        in_lake = cached.layout is FORMAT_1 and cached.storage is self._log.storage
        if not (in_lake and cached.entry and cached.box in self._boxes_without_data):
            return False
        return self._inputs.is_stale(box, cached.entry.reads)

    def commit(self) -> list[str]:
        """Copy the results into the lake, check the copies, and add them to the commit log.

        The cached originals are then removed. Returns a description of each result that could not
        be kept, because it was damaged or was evicted meanwhile.
        """
        log, lost = self._log, []
        if self._to_keep:
            log.check_writable()
            log.marker = upgrade_marker(log.storage, log.marker)
        for box, to_keep in self._to_keep.items():
            failed = None
            while failed is None:  # until no other writer interferes
                failed = self._commit_box(box, to_keep)
            lost += [f"{to_keep[name].description} of {product_label(*box)}" for name in failed]
            for name in to_keep.keys() - failed:
                _remove_from_cache(to_keep[name].copies)
        return lost

    def remove_obsolete_entries(self, dropped: Collection[ProductKey]) -> None:
        """Delete the cached entries that are of no use once the products are `dropped`.

        These are the intermediate steps of boxes whose particles are among `dropped`, and the
        unusable results of boxes that can read a product of the plan that had not been dropped
        before.
        """
        without_particles = {
            box_name(self._log.lake_id, run, snapshot)
            for run, product, snapshot in dropped
            if product == SNAPSHOT
        }
        _remove_from_cache([step for step in self._steps if step.box in without_particles])
        # A damaged result of data that was dropped earlier stays, for `verify` to report.
        newly_dropped = boxes_reading(self._log, self._not_yet_dropped)
        _remove_from_cache([cached for cached in self.unusable if cached.box in newly_dropped])

    def _commit_box(self, box: BoxKey, to_keep: dict[str, _ResultToKeep]) -> set[str] | None:
        """Try once to copy one box's results into a new data folder, and to commit its new list.

        Returns the identities of the results that could not be kept. Returns None if another
        writer interfered, in which case the caller should try again.
        """
        log, (run_key, snapshot) = self._log, box
        previous = log.stored_product(run_key, KEPT_RESULTS, snapshot)
        kept = {
            result_identity(each.digest, each.reads): each for each in self._read_kept_list(box)
        }
        to_copy = [name for name in to_keep if not _is_intact(log.storage, kept.get(name))]
        # A run without parameters is committed, so that the run's stored labels do not change.
        run = Run(*run_key, log.runs[run_key].set, {})
        folder_id = secrets.token_hex(6)
        folder = data_folder_path(run, snapshot, folder_id, KEPT_RESULTS)

        def was_disturbed() -> bool:
            """Return whether `gc` claimed the new folder, or another writer changed the list.

            The commit log is first brought up to date.
            """
            log.catch_up()
            current = log.stored_product(run_key, KEPT_RESULTS, snapshot)
            return folder in log.condemned or current != previous

        copies = {}
        try:
            with log.storage.durable() as writer:
                for index, name in enumerate(to_copy):
                    if copy := _copy_first_intact(
                        to_keep[name].copies, writer, f"{folder}/{index}"
                    ):
                        copies[name] = copy
                if copies:
                    results = list((kept | copies).values())
                    list_path = manifest_key(folder, KEPT_RESULTS)
                    manifest = encode_record(list_path, KeptList(results))
                    writer.write(list_path, [manifest])
        except StorageError:
            if was_disturbed():
                return None
            log.storage.delete(folder)
            raise
        failed = set(to_copy) - copies.keys()
        for name in failed:
            log.storage.delete(f"{folder}/{to_copy.index(name)}")
        if not copies:
            return None if failed and was_disturbed() else failed
        stored = _stored_list(snapshot, folder_id, checksum_of(manifest), len(results))
        if log.commit(run, stored, previous.version if previous else None, KEPT_RESULTS):
            return failed
        log.storage.delete(folder)
        return None


def _stored_list(snapshot: int, folder_id: str, checksum: str, count: int) -> StoredProduct:
    """Return the commit log's description of a box's list of `count` kept results."""
    rows = count, *[0] * (len(PARTICLE_TYPES) - 1)
    return StoredProduct(snapshot, folder_id, checksum, True, 0.0, 0.0, 0, 0, rows)


def _is_intact(storage: Storage, result: KeptResult | None) -> bool:
    """Return whether a kept result exists and every byte of it passes its checksums."""
    if result is None:
        return False
    try:
        result.check(storage)
    except DamagedLakeError:
        return False
    return True


def _copy_first_intact(
    copies: list[CachedEntry], writer: Storage, folder: str
) -> KeptResult | None:
    """Copy the first undamaged of a result's cached `copies`, and return its item for the list.

    The large arrays go to `folder`, and the record beside it. Returns None if all are damaged.
    """
    for cached in copies:
        assert cached.entry is not None
        try:
            entry = _with_copied_arrays(cached.entry, cached.storage, writer, folder)
            entry.check_arrays(writer)
        except DamagedLakeError:
            continue
        path = f"{folder}.msgpack"
        data = encode_record(path, entry)
        writer.write(path, [data])
        return KeptResult(
            cached.key_digest, entry.key, entry.recipe, entry.reads, path, checksum_of(data)
        )
    return None


def _with_copied_arrays(
    entry: ResultEntry, source: Storage, writer: Storage, folder: str
) -> ResultEntry:
    """Copy a result's large arrays to `folder`, byte for byte, and return a record of the copy."""
    for group in entry.folders:
        copy_file(source, f"{group}/zarr.json", writer, f"{folder}/zarr.json")
    large = {}
    for name, array in entry.arrays.items():
        if isinstance(column := array.data, ShardedColumn):
            copy = copy_column(
                source, column, writer, f"{folder}/{posixpath.basename(column.path)}"
            )
            large[name] = msgspec.structs.replace(array, data=copy)
    return msgspec.structs.replace(entry, arrays=entry.arrays | large)


def _remove_from_cache(entries: list[CachedEntry]) -> None:
    """Delete these results from their caches, except from a cache that is read-only."""
    for cached in entries:
        with suppress(StorageError):
            cached.remove()
