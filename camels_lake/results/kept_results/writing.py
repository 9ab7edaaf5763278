"""Turning cached results into kept ones, before the data that they rest on is dropped."""

import posixpath
import secrets
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from camels_lake.box.reader import Dependencies
from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.results.caching.cache import Cache, CachedEntry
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
from camels_lake.store.arrays.columns import ShardedColumn
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.manifest import manifest_key
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.records import encode_record
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import Run, StoredProduct, data_folder_path, product_label


@dataclass
class _ResultToKeep:
    """A result that must be kept, and the cached copies to make it from if it is not yet."""

    recipe: str
    copies: list[CachedEntry] = field(default_factory=list)


class KeepPlan:
    """What would be kept if some units were dropped. Making it changes nothing.

    `recipes` has, for each unit, the current results that were computed from it. `unusable` are
    cached results that had been evicted or damaged already.
    """

    def __init__(self, log: CommitLog, cache: Cache, units: Collection[ProductKey]) -> None:
        self._log, self._units, self._inputs = log, set(units), InputFinder(log)
        self.descriptions: dict[ProductKey, set[str]] = defaultdict(set)
        self.unusable: list[CachedEntry] = []
        self._wanted: dict[BoxKey, dict[str, _ResultToKeep]] = defaultdict(dict)  # then by identity
        self._steps: list[CachedEntry] = []
        boxes = boxes_reading(log, units)
        self._live = {
            key for key in units if (unit := log.stored_product(*key)) and not unit.dropped
        }
        for found in cache.entries(boxes):
            self._add_cached(boxes[found.box], found)
        log.catch_up()  # another drop may have moved results out of the cache meanwhile
        lists = log.storage.map_requests(self._read_kept_list, boxes.values())
        for box, kept in zip(boxes.values(), lists, strict=True):
            for result in kept:
                used = self._products_used(box, result.reads)
                self._add_description(used, result.recipe, result.reads)
                if not used.isdisjoint(self._live):
                    self._mark_to_keep(box, result.digest, result.reads, result.recipe)

    def _read_kept_list(self, box: BoxKey) -> list[KeptResult]:
        try:
            return read_kept_list(self._log.storage, self._log.run_contents(box[0]), box[1])
        except DamagedLakeError as error:
            raise DamagedLakeError(
                f"{error} It lists the {product_label(*box, KEPT_RESULTS)}. Restore it from a backup, or give "
                "those up by dropping that box with --products results --force."
            ) from None

    def _products_used(self, box: BoxKey, dependencies: Dependencies) -> set[ProductKey]:
        return self._units & (self._inputs.products_read(box, dependencies) or set())

    def _add_description(
        self, units: set[ProductKey], recipe: str, dependencies: Dependencies
    ) -> None:
        """A result of a redefined field is kept, as it may be another user's, but not counted."""
        for key in () if self._inputs.uses_redefined_field(dependencies) else units:
            self.descriptions[key].add(recipe)

    def _mark_to_keep(
        self, box: BoxKey, digest: str, dependencies: Dependencies, recipe: str
    ) -> _ResultToKeep:
        return self._wanted[box].setdefault(
            result_identity(digest, dependencies), _ResultToKeep(recipe)
        )

    def _add_cached(self, box: BoxKey, found: CachedEntry) -> None:
        if (entry := found.entry) is None:
            self.unusable.append(found)
        elif entry.interim:
            self._steps.append(found)
        elif used := self._products_used(box, entry.reads):
            if entry.touch_arrays(found.storage):
                self._mark_to_keep(box, found.digest, entry.reads, entry.recipe).copies.append(
                    found
                )
                self._add_description(used, entry.recipe, entry.reads)
            else:
                self.unusable.append(found)

    def commit(self) -> list[str]:
        """Copy the results into the lake, check them and name them in the log.

        Returns those that turned out to be damaged, or were evicted meanwhile.
        """
        log, lost = self._log, []
        if self._wanted:
            log.check_writable()
            log.marker = upgrade_marker(log.storage, log.marker)
        for box, wanted in self._wanted.items():
            while (failed := self._commit_box(box, wanted)) is None:
                pass
            lost += [f"{wanted[name].recipe} of {product_label(*box)}" for name in failed]
            for name in wanted.keys() - failed:
                _remove_from_cache(wanted[name].copies)
        return lost

    def remove_obsolete_entries(self, dropped: Collection[ProductKey]) -> None:
        """Remove from the caches what is of no use once these units are gone."""
        bare = {
            box_name(self._log.lake_id, key[0], key[2]) for key in dropped if key[1] == SNAPSHOT
        }
        _remove_from_cache([step for step in self._steps if step.box in bare])
        # Damage to a result of data that went earlier is for `verify` to report.
        recent = boxes_reading(self._log, self._live)
        _remove_from_cache([found for found in self.unusable if found.box in recent])

    def _commit_box(self, box: BoxKey, wanted: dict[str, _ResultToKeep]) -> set[str] | None:
        """Return the results that could not be kept, or None if another writer interfered."""
        log, (key, number) = self._log, box
        previous, kept = log.stored_product(key, KEPT_RESULTS, number), self._read_kept_list(box)
        by_identity = {result_identity(result.digest, result.reads): result for result in kept}
        lacking = [name for name in wanted if not _is_intact(log.storage, by_identity.get(name))]
        run, attempt = Run(*key, log.runs[key].set, {}), secrets.token_hex(6)  # changing no labels
        prefix = data_folder_path(run, number, attempt, KEPT_RESULTS)

        def was_disturbed() -> bool:
            log.catch_up()
            return (
                prefix in log.condemned or log.stored_product(key, KEPT_RESULTS, number) != previous
            )

        try:
            with log.storage.durable() as writer:
                copies = {
                    name: copy
                    for place, name in enumerate(lacking)
                    if (
                        copy := _copy_first_intact(wanted[name].copies, writer, f"{prefix}/{place}")
                    )
                }
                results, path = (
                    list((by_identity | copies).values()),
                    manifest_key(prefix, KEPT_RESULTS),
                )
                if copies:
                    writer.write(path, [manifest := encode_record(path, KeptList(results))])
        except StorageError:
            if was_disturbed():
                return None
            log.storage.delete(prefix)
            raise
        failed = set(lacking) - copies.keys()
        for name in failed:
            log.storage.delete(f"{prefix}/{lacking.index(name)}")
        if not copies:
            return None if failed and was_disturbed() else failed
        counts = len(results), *[0] * (len(PARTICLE_TYPES) - 1)
        unit = StoredProduct(number, attempt, checksum_of(manifest), True, 0.0, 0.0, 0, 0, counts)
        if log.commit(run, unit, previous.version if previous else None, KEPT_RESULTS):
            return failed
        log.storage.delete(prefix)
        return None


def _is_intact(storage: Storage, result: KeptResult | None) -> bool:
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
    """Copy the first of them that is whole, to `folder` and the record beside it."""
    for found in copies:
        assert found.entry is not None
        try:
            entry = _with_copied_arrays(found.entry, found.storage, writer, folder)
            entry.check_arrays(writer)
        except DamagedLakeError:
            continue
        writer.write(path := f"{folder}.msgpack", [data := encode_record(path, entry)])
        return KeptResult(
            found.digest, entry.key, entry.recipe, entry.reads, path, checksum_of(data)
        )
    return None


def _with_copied_arrays(
    entry: ResultEntry, source: Storage, writer: Storage, folder: str
) -> ResultEntry:
    """Copy the Zarr group of a result's large arrays, byte for byte."""

    def copy(key: str, to: str) -> None:
        if (data := source.read(key)) is None:
            raise DamagedLakeError(f"{source.location}/{key} is missing.")
        writer.write(to, [data])

    def copied(column: ShardedColumn) -> ShardedColumn:
        new = msgspec.structs.replace(column, path=f"{folder}/{posixpath.basename(column.path)}")
        copy(f"{column.path}/zarr.json", f"{new.path}/zarr.json")
        for shard in range(len(column.shard_sizes)):
            copy(column.shard_key(shard), new.shard_key(shard))
        return new

    for group in entry.folders:
        copy(f"{group}/zarr.json", f"{folder}/zarr.json")
    large = {
        name: msgspec.structs.replace(array, data=copied(array.data))
        for name, array in entry.arrays.items()
        if isinstance(array.data, ShardedColumn)
    }
    return msgspec.structs.replace(entry, arrays=entry.arrays | large)


def _remove_from_cache(entries: list[CachedEntry]) -> None:
    for found in entries:
        with suppress(StorageError):  # a cache that can only be read keeps its copy
            found.remove()
