"""Results that have outlived their data: reading them whatever their key, and checking them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from camels_lake.box.snapshot import Dependencies
from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError
from camels_lake.ingestion.held import held_units, selecting
from camels_lake.ingestion.report import Outcome, Report
from camels_lake.ingestion.stale import is_stale
from camels_lake.results.cache import Cache
from camels_lake.results.keys import box_name
from camels_lake.results.result_dependencies import boxes_reading, irreplaceable
from camels_lake.schema.choices import Choice, Names
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.log import Log, UnitKey
from camels_lake.store.storage import Location, open_storage
from camels_lake.store.units import unit_label
from camels_lake.store.website import Website

if TYPE_CHECKING:
    import xarray as xr


def kept_results(
    lake: Location,
    *,
    suite: Names = None,
    volume: Names = None,
    set: Names = None,
    run: Names = None,
    snapshot: Choice = None,
    z: Choice = None,
    cache: Location | None = None,
) -> Iterator["xr.Dataset"]:
    """Read, one by one, every stored result of the chosen boxes, without the query that made it.

    This reaches results whose particles were dropped, even after an upgrade has changed their
    statistic. Each is a Dataset of one box, in the units it was computed in. Its `attrs` give
    `suite`, `volume`, `run`, `snapshot` and `recipe`, and `outdated` is 1 if its inputs, or their
    definitions, have changed since. The words choose as in `ingest`, and `cache` as in `open_lake`.
    """
    log = Log.open(open_storage(lake))
    if isinstance(log.storage, Website):
        raise UsageError("A web server does not list results. Open the lake as a folder or bucket.")
    units = held_units(log, selecting(suite, volume, set, run, snapshot, z, None))
    if not units:
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    boxes = dict.fromkeys((key[0], number) for key in units for number in (key[2], WHOLE_RUN))
    results = Cache.of(log.storage, log.lake_id, True if cache is None else cache, None)
    only_copies = irreplaceable(log)

    def read() -> Iterator["xr.Dataset"]:
        for box in boxes:
            name, seen = box_name(log.lake_id, *box), dict[str, Dependencies]()
            for found in results.entries([name]):
                try:
                    if (entry := found.entry) is None:
                        raise DamagedLakeError(f"A result of {box} is damaged.")
                    if entry.interim or seen.get(found.digest) == entry.reads:
                        continue
                    dataset = entry.result(found.storage).as_dataset()
                except DamagedLakeError:
                    if found.storage is log.storage and name in only_copies:
                        raise
                    continue  # evicted, or lost from a cache that a query would fill again
                seen[found.digest] = entry.reads
                labels = dict(zip(("suite", "volume", "run"), box[0], strict=True))
                outdated = int(is_stale(log, box, entry.reads))
                yield dataset.assign_attrs(
                    labels, snapshot=box[1], recipe=entry.recipe, outdated=outdated
                )

    return read()


def verify_results(log: Log, dropped: Iterable[UnitKey], report: Report, progress: bool) -> None:
    """Add to the report the damage to the lake's results that rest on these units."""
    boxes = boxes_reading(log, dropped)
    for found in Cache(log.lake_id, (log.storage,)).entries(boxes):
        try:
            if found.entry is None:
                raise DamagedLakeError("Its record is damaged.")
            found.entry.check_arrays(log.storage)
        except DamagedLakeError as error:
            label = unit_label(*boxes[found.box], "results")
            report.outcomes.append(Outcome.failure(label, error))
