"""Freeing what was fetched on demand of one box, in the steps of a drop, which survive a kill.

A transient snapshot is dropped, with its halo membership and radii. A snapshot that somebody
ingested loses only the columns that were added on demand, which lie in data folders of their own.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from posixpath import dirname

from msgspec.structs import replace

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.layout import LargeFolder, large_folders
from camels_lake.results.dependencies import BoxKey, boxes_reading
from camels_lake.results.entries import box_name
from camels_lake.results.kept_results.reading import read_kept_list
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.schema.products import KEPT_RESULTS, MEMBERS, SNAPSHOT
from camels_lake.store.data_folders import (
    DataFolder,
    Freed,
    NeededFiles,
    condemn_and_remove,
    list_data_folders,
)
from camels_lake.store.freed_columns import with_columns_freed
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.manifest import read_snapshot_manifest, write_manifest
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import (
    Run,
    StoredProduct,
    data_folder_of,
    data_folder_path,
    product_label,
)
from camels_lake.upkeep.drop import (
    commit_drops,
    delete_data,
    keep_results,
    mark_dropped,
    possible_sharers,
    stored_among,
)


def free_box(log: CommitLog, cache: Cache, box: BoxKey, freed: Freed) -> None:
    """Keep a box's results, free what was fetched of it on demand, and tell `freed`.

    The caller must have excluded leases. `cache` has the results and radii.
    """
    run, number = box
    log.catch_up()
    stored = log.stored_product(run, SNAPSHOT, number)
    if stored and stored.transient and not stored.dropped:
        selected = stored_among(log, [(run, SNAPSHOT, number), (run, MEMBERS, number)])
        keep_plan = KeepPlan(log, cache, selected)
        keep_results(keep_plan, freed, force=True)
        # The membership goes afterwards, and so stays if somebody has just ingested the snapshot.
        commit_drops(log, {(run, SNAPSHOT, number): stored}, keep_plan, freed)
    elif stored and stored.added_bytes:
        _free_added_columns(log, cache, box, stored, freed)
    remove_leftovers(log, cache, box, freed)


def remove_leftovers(log: CommitLog, cache: Cache, box: BoxKey, freed: Freed) -> None:
    """Delete the files of a box that were freed, or that a killed process left half-written.

    If its snapshot is transient and dropped, that includes its halo membership and radii. The
    caller must have excluded leases.
    """
    run, number = box
    log.catch_up()
    stored = log.stored_product(run, SNAPSHOT, number)
    is_freed = stored is not None and stored.transient and stored.dropped
    members = log.stored_product(run, MEMBERS, number)
    if is_freed and members and not members.dropped:
        mark_dropped(log, (run, MEMBERS, number), members, freed)
    for product in (SNAPSHOT, MEMBERS):
        _remove_unneeded_folders(log, (run, product, number), freed)
    if is_freed:
        _remove_radii(cache, box_name(log.lake_id, run, number))


def remove_unfinished_results(log: CommitLog, box: BoxKey, freed: Freed) -> None:
    """Delete the copies of results that a process was making when it was killed freeing a box."""
    for run, number in boxes_reading(log, [(box[0], SNAPSHOT, box[1])]).values():
        since, key = log.entries, (run, KEPT_RESULTS, number)
        kept = read_kept_list(log.storage, log.run_contents(run), number) if run in log.runs else []
        needed = {data_folder_of(result.path) for result in kept}
        unneeded = (
            (folder.prefix, folder.bulk_files + folder.manifest_files)
            for folder in _folders_of(log.storage, key)
            if folder.prefix not in needed
        )
        condemn_and_remove(log, since, unneeded, freed)


def _free_added_columns(
    log: CommitLog, cache: Cache, box: BoxKey, stored: StoredProduct, freed: Freed
) -> None:
    """Keep the results of the columns added to a snapshot, and commit a manifest without them."""
    run_key, number = box
    run = Run(*run_key, log.runs[run_key].set, {})  # without parameters, so that none are changed
    manifest = read_snapshot_manifest(log.storage, data_folder_path(run, number, stored.folder_id))
    columns = manifest.transient_arrays
    keep_results(KeepPlan(log, cache, [(run_key, SNAPSHOT, number)], columns), freed, force=True)
    manifest = with_columns_freed(manifest, only_transient=True)
    smaller = replace(
        stored,
        folder_id=secrets.token_hex(6),
        complete=False,
        bytes=stored.bytes - stored.added_bytes,
        added_bytes=0,
    )
    log.marker = upgrade_marker(log.storage, log.marker)
    with log.storage.durable() as writer:
        write_manifest(writer, data_folder_path(run, number, smaller.folder_id), manifest)
    if log.commit(run, smaller, stored.version):
        freed.units.append(f"the fields fetched into {product_label(run_key, number)}")


def _remove_unneeded_folders(log: CommitLog, key: ProductKey, freed: Freed) -> None:
    """Delete those of a product's files that are not needed, and that are the size limit's own.

    Those are all the files of a dropped product, and otherwise the arrays that are unfinished or
    were fetched on demand. The rest is left to `gc`, since somebody who opened the lake earlier
    reads the ingested columns through an earlier manifest.
    """
    run, product, number = key
    since, stored = log.entries, log.stored_product(*key)
    folders = list(_folders_of(log.storage, key))
    ingested = [_ingested_folders(log.storage, folder, product) for folder in folders]
    is_unfinished = None in ingested
    if stored and stored.dropped and (is_unfinished or any(ingested)):
        delete_data(log, {key: stored}, freed)  # which spares what linked runs share
        return
    needed = NeededFiles(log)
    needed.add([(run, product, stored)] if stored else [])
    if is_unfinished:  # or else its manifest was lost, and a linked run may use its arrays
        sharers = possible_sharers(log, product, [number], [], [f.prefix for f in folders])
        needed.add((other, product, shared) for other, shared in sharers)
    unneeded = []
    for folder, prefixes in zip(folders, ingested, strict=True):
        if folder.prefix not in (prefixes or ()):
            spared = folder.manifest_files if prefixes else []
            files = [file for file in needed.unneeded_files(folder) if file not in spared]
            unneeded.append((folder.prefix, files))
    condemn_and_remove(log, since, unneeded, freed)


def _folders_of(storage: Storage, key: ProductKey) -> Iterator[DataFolder]:
    """Yield all the data folders of one product, without listing the files of its run's others."""
    run, product, number = key
    stem = data_folder_path(Run(*run, "", {}), number, "", product)
    for name in storage.folders(dirname(stem)):
        if (prefix := f"{dirname(stem)}/{name}").startswith(stem):
            yield from list_data_folders(storage, prefix)[0]


def _ingested_folders(storage: Storage, folder: DataFolder, product: str) -> set[str] | None:
    """Return the data folders of a manifest's arrays, apart from those fetched on demand.

    Linked runs can share only those. The result is None if `folder` has no readable manifest.
    """
    if product != SNAPSHOT:
        return {folder.prefix} if folder.manifest_files else None
    try:
        manifest = read_snapshot_manifest(storage, folder.prefix)
    except DamagedLakeError:
        return None
    transient = {array.path for array in manifest.transient_arrays.values()}
    return {data_folder_of(array.path) for array in manifest.arrays if array.path not in transient}


def cached_radii(cache: Cache) -> Iterator[tuple[Storage, LargeFolder]]:
    """Yield the location and folder of each large intermediate array in a cache, such as radii."""
    for storage in {storage.location: storage for storage in cache.read_from}.values():
        with suppress(StorageError):
            yield from ((storage, folder) for folder in large_folders(storage) if not folder.final)


def _remove_radii(cache: Cache, name: str) -> None:
    """Delete the cached steps of the box with this `box_name`, even those that are half-written."""
    for cached in cache.entries([name]):
        if cached.entry and cached.entry.interim:
            with suppress(StorageError):  # the cache is read-only
                cached.remove()
    for storage, folder in cached_radii(cache):
        if folder.box == name:
            with suppress(StorageError):
                storage.delete(folder.path)
