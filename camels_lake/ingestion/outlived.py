"""Results that have outlived their data: reading them whatever their key, and checking them."""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.held import held_units, selecting
from camels_lake.ingestion.report import Outcome, Report
from camels_lake.ingestion.stale import is_stale
from camels_lake.schema.choices import Choice, Names
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.cache import Cache, CacheEntry, Reads, entry_key
from camels_lake.store.kept import check_arrays, keys_of
from camels_lake.store.log import Log, UnitKey
from camels_lake.store.records import read_record
from camels_lake.store.reliance import box_name, boxes_reading, irreplaceable
from camels_lake.store.storage import Location, Storage, open_storage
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
    places = Cache.of(log.storage, log.lake_id, True if cache is None else cache, None).read_from
    only_copies = irreplaceable(log)

    def read() -> Iterator["xr.Dataset"]:
        for box in boxes:
            name, seen = box_name(log.lake_id, *box), dict[str, Reads]()
            for storage, key in ((s, key) for s in places for key in keys_of(s, [name])):
                try:
                    entry = read_record(storage, entry_key(key), CacheEntry)
                    if entry is None or entry.interim or seen.get(key) == entry.reads:
                        continue
                    dataset = entry.result(storage).as_dataset()
                except DamagedLakeError:
                    if storage is log.storage and name in only_copies:
                        raise
                    continue  # evicted, or lost from a cache that a query would fill again
                seen[key] = entry.reads
                labels = dict(zip(("suite", "volume", "run"), box[0], strict=True))
                outdated = int(is_stale(log, box, entry.reads))
                yield dataset.assign_attrs(
                    labels, snapshot=box[1], recipe=entry.recipe, outdated=outdated
                )

    return read()


def verify_results(log: Log, dropped: Iterable[UnitKey], report: Report, progress: bool) -> None:
    """Add to the report the damage to the lake's results that rest on these units."""
    boxes, whole = boxes_reading(log, dropped), 0
    work = functools.partial(_findings, storage=log.storage)
    for name, findings in run_each(
        work, boxes, name="verify-results", describe="Verifying results", progress=progress
    ):
        label = unit_label(*boxes[name], "results")
        if isinstance(findings, Exception):
            report.outcomes.append(Outcome.failure(label, findings))
            continue
        for key, entry, damage in findings:
            whole += not damage
            if damage and not (entry and is_stale(log, boxes[name], entry.reads)):
                message = (
                    f"{damage} This result cannot be computed again from the lake. Restore it from "
                    f"a backup, or ingest its box again; deleting {entry_key(key)} gives it up."
                )
                report.outcomes.append(Outcome(label, "failed", message))
    if whole:
        report.notes.append(f"{whole:,} results of dropped data are whole.")


def _findings(box: str, storage: Storage) -> list[tuple[str, CacheEntry | None, str]]:
    findings = []
    for key in keys_of(storage, [box]):
        entry, damage = None, ""
        try:
            entry = read_record(storage, entry_key(key), CacheEntry)
            if entry is None or entry.interim:
                continue
            check_arrays(storage, entry)
        except DamagedLakeError as error:
            damage = str(error).partition(" `")[0]  # without the advice to repair
        findings.append((key, entry if damage else None, damage))
    return findings
