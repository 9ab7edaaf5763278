"""Results that have outlived their data: reading them whatever their key, and checking them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError
from camels_lake.ingestion.request import IngestRequest
from camels_lake.results.caching.cache import Cache, CachedEntry
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import BoxKey, InputFinder, boxes_reading, irreplaceable_boxes
from camels_lake.results.entries import ResultEntry, box_name
from camels_lake.results.kept_results.reading import REMEDY, read_kept_list, result_identity
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.products import KEPT_RESULTS, WHOLE_RUN
from camels_lake.store.backends.website import Website
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.storage import Location, Storage, open_storage
from camels_lake.store.stored_products import product_label
from camels_lake.upkeep.report import Outcome, Report
from camels_lake.upkeep.stored_products import select_stored_products, selecting

if TYPE_CHECKING:
    import xarray as xr


def kept_results(
    lake: Location,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
    cache: Location | None = None,
) -> Iterator["xr.Dataset"]:
    """Read, one by one, every stored result of the chosen boxes, without the query that made it.

    This reaches results whose particles were dropped, even after an upgrade has changed their
    statistic. Each is a Dataset of one box, in the units it was computed in. Its `attrs` give
    `suite`, `volume`, `run`, `snapshot` and `recipe`, and `outdated` is 1 if its inputs have
    changed since. The options choose as in `ingest`, and `cache` as in `open_lake`.
    """
    log = CommitLog.open(open_storage(lake))
    if isinstance(log.storage, Website) and not log.marker.migrated:
        raise UsageError(
            "A web server does not list the results of format 1. Open the lake as a folder or "
            "bucket, or have its host run `camels-lake migrate`."
        )
    boxes = select_boxes(log, selecting(suite, volume, set, run, snapshot, z, None))
    return _read_results(log, open_caches(log, cache), boxes)


def select_boxes(log: CommitLog, request: IngestRequest) -> list[BoxKey]:
    """Return the boxes that have any chosen unit, and their whole runs."""
    if not (units := select_stored_products(log, request)):
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    return list(dict.fromkeys((key[0], number) for key in units for number in (key[2], WHOLE_RUN)))


def open_caches(log: CommitLog, named: Location | None) -> Cache:
    """Return the lake's cache and the user's, with the one that `cache=` names if it is one."""
    usual = Cache.of(log, True, None)
    if named is None:
        return usual
    storage = open_storage(named)
    folders = (layout.folder for layout in usual.layouts)
    if not any(next(iter(storage.entries(folder)), None) for folder in folders):
        raise UsageError(f"cache= names {storage.location}, which holds no results.")
    return Cache(log.lake_id, (*usual.read_from, storage), has_format1=usual.has_format1)


def _read_results(log: CommitLog, cache: Cache, boxes: list[BoxKey]) -> Iterator["xr.Dataset"]:
    inputs, only_copies = InputFinder(log), irreplaceable_boxes(log)

    def labelled(box: BoxKey, entry: ResultEntry, storage: Storage) -> "xr.Dataset":
        labels = dict(zip(("suite", "volume", "run"), box[0], strict=True))
        outdated = int(
            inputs.is_stale(box, entry.reads) or inputs.uses_redefined_field(entry.reads)
        )
        dataset = entry.result(storage).as_dataset()
        return dataset.assign_attrs(labels, snapshot=box[1], recipe=entry.recipe, outdated=outdated)

    for box in boxes:
        name = box_name(log.lake_id, *box)
        cached, seen = list(cache.entries([name])), set()
        log.catch_up()  # a drop may have moved results out of the cache meanwhile
        for result in read_kept_list(log.storage, log.run_contents(box[0]), box[1]):
            seen.add(result_identity(result.digest, result.reads))
            yield labelled(box, result.entry(log.storage), log.storage)
        for found in cached:
            try:
                entry = _require_entry(found)
                if not entry.interim and result_identity(found.digest, entry.reads) not in seen:
                    dataset = labelled(box, entry, found.storage)
                    seen.add(result_identity(found.digest, entry.reads))
                    yield dataset
            except DamagedLakeError:  # in a cache that is no loss, since a query fills it again
                if (
                    found.layout is FORMAT_1
                    and found.storage is log.storage
                    and name in only_copies
                ):
                    raise


def _require_entry(found: CachedEntry) -> ResultEntry:
    if found.entry is None:
        path = found.layout.entry_path(found.box, found.digest)
        raise DamagedLakeError(f"{found.storage.location}/{path} is damaged.")
    return found.entry


def verify_kept_results(log: CommitLog, units: list[ProductKey], report: Report) -> None:
    """Check every byte of the results that the boxes of these units keep."""
    resting = boxes_reading(
        log, [key for key in units if (u := log.stored_product(*key)) and u.dropped]
    )
    own = ((run, number) for run, _, snapshot in units for number in (snapshot, WHOLE_RUN))
    keepers, whole = log.product_rows.get(KEPT_RESULTS, {}), 0

    @contextmanager
    def reporting(box: BoxKey) -> Iterator[None]:
        try:
            yield
        except DamagedLakeError as error:
            label = product_label(*box, KEPT_RESULTS)
            report.outcomes.append(
                Outcome(label, "failed", f"{error} {REMEDY}", product=KEPT_RESULTS)
            )

    for box in dict.fromkeys(box for box in (*own, *resting.values()) if box[0] in keepers):
        with reporting(box):
            for result in read_kept_list(log.storage, log.run_contents(box[0]), box[1]):
                with reporting(box):
                    result.check(log.storage)
                    whole += 1
    if resting and not log.marker.migrated:
        report.notes.append(
            "The log does not name the results that format 1 kept, so a deleted one would go "
            "unnoticed. `camels-lake migrate` adds them."
        )
        for found in Cache(log.lake_id, (log.storage,), has_format1=True).entries(resting):
            with reporting(resting[found.box]):
                if found.layout is FORMAT_1:
                    _require_entry(found).check_arrays(log.storage)
                    whole += 1
    if whole:
        report.notes.append(f"{whole:,} kept results are whole.")
