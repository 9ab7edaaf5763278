"""Checking a lake's files against the checksums in its manifests and its commit log.

These checks need only the lake. `cl.verify` can also compare with the source and convert again, so
it is in `ingestion/verify_source.py`.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from camels_lake.errors import DamagedLakeError, LakeError, listing
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import BoxKey, boxes_reading
from camels_lake.results.kept_results.reading import REMEDY, read_kept_list
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.log import CommitLog, ProductKey, Tag
from camels_lake.store.manifest import SnapshotManifest, TableManifest
from camels_lake.store.records import digest
from camels_lake.store.states import products_not_in, tagged_states
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import StoredProduct, data_folder_of, product_label
from camels_lake.store.tables.table_reader import PackedTableReader
from camels_lake.upkeep.kept_results import require_entry
from camels_lake.upkeep.report import Action, Outcome, Report
from camels_lake.upkeep.selecting import boxes_of_products


def find_damage(storage: Storage, manifest: SnapshotManifest | TableManifest) -> Iterator[str]:
    """Read every file that a manifest names, and yield a sentence for each fault in them."""
    metadata = storage.map_requests(storage.read, manifest.zarr_metadata)
    for (path, expected), data in zip(manifest.zarr_metadata.items(), metadata, strict=True):
        if digest(data or b"") != expected:
            yield f"{storage.location}/{path} is missing or changed."
    if isinstance(manifest, SnapshotManifest):
        checks = [ColumnReader(storage, column).check for column in manifest.arrays]
    else:
        checks = [PackedTableReader(storage, table).check for table in manifest.tables.values()]
    for check in checks:
        try:
            check()
        except LakeError as error:
            yield str(error)
    # Our reader would not mind extra bytes, but other Zarr libraries look for a shard's index at
    # the end of the file.
    sizes = manifest.shard_sizes
    for folder in set(map(data_folder_of, sizes)):
        for key, size, _ in storage.entries(folder):
            if size > sizes.get(key, size):
                yield f"Shard {storage.location}/{key} is longer than its {sizes[key]} bytes."


def verify_kept_results(log: CommitLog, keys: list[ProductKey], report: Report) -> None:
    """Check every byte of the results kept for some stored products.

    Those are the results of the products' own boxes, and of any box that can read a dropped one.
    `report` gets a failed outcome for each damaged result, and a note that counts the intact ones.
    """
    dropped = [key for key in keys if (stored := log.stored_product(*key)) and stored.dropped]
    dependents = boxes_reading(log, dropped)
    runs_with_results = log.product_rows.get(KEPT_RESULTS, {})
    intact = 0

    @contextmanager
    def reporting_damage(box: BoxKey) -> Iterator[None]:
        """Turn a `DamagedLakeError` in the block into a failed outcome for the box's results."""
        try:
            yield
        except DamagedLakeError as error:
            label, message = product_label(*box, KEPT_RESULTS), f"{error} {REMEDY}"
            report.outcomes.append(Outcome(label, "failed", message, product=KEPT_RESULTS))

    for box in dict.fromkeys([*boxes_of_products(keys), *dependents.values()]):
        run, number = box
        if run not in runs_with_results:
            continue
        with reporting_damage(box):
            for result in read_kept_list(log.storage, log.run_contents(run), number):
                with reporting_damage(box):
                    result.check(log.storage)
                    intact += 1
    if dependents and not log.marker.migrated:
        report.notes.append(
            "The log does not name the results that format 1 kept, so a deleted one would go "
            "unnoticed. `camels-lake migrate` adds them."
        )
        for cached in Cache(log.lake_id, (log.storage,), has_format1=True).entries(dependents):
            with reporting_damage(dependents[cached.box]):
                if cached.layout is FORMAT_1:
                    require_entry(cached).check_arrays(log.storage)
                    intact += 1
    if intact:
        report.notes.append(f"{intact:,} kept results are whole.")


def tagged_versions(
    log: CommitLog, keys: Collection[ProductKey]
) -> Iterator[tuple[Tag, ProductKey, StoredProduct]]:
    """Yield each tag's version of each of these products, where it is not the present one."""
    selected = set(keys)
    for tag, state in tagged_states(log).items():
        yield from ((tag, *pair) for pair in products_not_in(state, log) if pair[0] in selected)


def tagged_outcomes(
    log: CommitLog,
    label: str,
    product: str,
    tags: list[str],
    problems: list[str],
    success: Action = "verified",
) -> list[Outcome]:
    """Return the outcome of checking what only `tags` need, or none if those have been removed."""
    label = f"{label} of the tag {listing(map(repr, tags))}"
    if not problems:
        return [Outcome(label, success, product=product)]
    with suppress(LakeError):
        log.catch_up()
    if log.tags.keys().isdisjoint(tags):
        return []
    remedy = (
        "--repair restores arrays that the source still has unchanged. Restore any other file from "
        "a backup, or remove the tag."
    )
    return [Outcome(label, "failed", " ".join([*problems, remedy]), product=product)]


def verify_tagged_results(log: CommitLog, keys: list[ProductKey], report: Report) -> None:
    """Check every byte of the lists of kept results that only tags have, for some products' boxes.

    `report` gets a failed outcome for each damaged list.
    """
    lists = [(run, KEPT_RESULTS, number) for run, number in boxes_of_products(keys)]
    states = tagged_states(log)
    for tag, (run, _, number), _ in list(tagged_versions(log, lists)):
        try:
            for result in read_kept_list(log.storage, states[tag].run_contents(run), number):
                result.check(log.storage)
        except DamagedLakeError as error:
            label = product_label(run, number, KEPT_RESULTS)
            report.outcomes += tagged_outcomes(log, label, KEPT_RESULTS, [tag.name], [str(error)])
