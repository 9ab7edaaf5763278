"""`drop_particles`: keeping only the statistics of a box."""

import functools
import math
from collections.abc import Iterable, Iterator
from posixpath import dirname

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError, MissingDataError, check_flags, listing
from camels_lake.ingestion.held import held_units, selecting
from camels_lake.ingestion.request import Request
from camels_lake.ingestion.stale import is_stale
from camels_lake.results.cache import Cache
from camels_lake.results.kept import remove_interim, secure_results
from camels_lake.results.keys import box_name
from camels_lake.results.result_dependencies import boxes_reading, twins_held
from camels_lake.schema.choices import Choice, Names, names_in
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.store.attempts import Attempt, Freed, Needs, attempts_in, clear
from camels_lake.store.log import Log, RunKey, UnitKey
from camels_lake.store.manifest import Manifest, read_any_manifest
from camels_lake.store.storage import Location, Storage, open_for_writing
from camels_lake.store.units import Run, Unit, attempt_of, prefix_of, unit_label, unit_prefix


def drop_particles(
    lake: Location,
    *,
    suite: Names = None,
    volume: Names = None,
    set: Names = None,
    run: Names = None,
    snapshot: Choice = None,
    z: Choice = None,
    products: str | Iterable[str] = SNAPSHOT,
    cache: Location | None = None,
    dry_run: bool = False,
) -> Freed:
    """Free the bulk data of the chosen boxes now, and keep the results computed from it for good.

    The same queries are then answered from those results; any other raises `MissingDataError`
    until `ingest` brings the data back. The words choose as in `ingest`, so N-body twins go too,
    except one that a run with particles still shares. `products` may name catalogs and trees.
    Results in your cache folder, or in `cache` as given to `open_lake`, are copied into the lake.
    Running it again finishes a drop that was killed.
    """
    check_flags({"dry_run": dry_run}, "dry_run")
    log, freed = Log.open(open_for_writing(lake)), Freed(dry_run)
    request = selecting(suite, volume, set, run, snapshot, z, products)
    if not (chosen := held_units(log, request)):
        raise MissingDataError(
            f"{log.storage.location} has no {listing(request.products)} in this selection."
        )
    units = _without_shared_twins(log, chosen, request, freed)
    if dry_run:
        freed.units = [_label(key) for key, unit in units.items() if not unit.dropped]
        _free(log, units, freed)
    else:
        _drop(log, units, True if cache is None else cache, freed)
    return freed


def drop_transient(log: Log, runs: Iterable[RunKey], number: int) -> Freed:
    """The same for one snapshot of these runs, where it was fetched only to be dropped again."""
    runs = [run for run in runs if (unit := log.unit(run, SNAPSHOT, number)) and unit.transient]
    keys = [(run, product, number) for run in runs for product in (SNAPSHOT, MEMBERS)]
    freed = Freed()
    _drop(log, {key: unit for key in keys if (unit := log.unit(*key))}, True, freed)
    return freed


def _drop(log: Log, units: dict[UnitKey, Unit], cache: Location | bool, freed: Freed) -> None:
    live = {key: unit for key, unit in units.items() if not unit.dropped}
    results, boxes = Cache.of(log.storage, log.lake_id, cache, None), boxes_reading(log, live)
    if lost := secure_results(results, boxes, lambda box, read: is_stale(log, boxes[box], read)):
        freed.notes.append(f"{lost:,} results had been evicted or damaged, and are not kept.")
    for key, unit in live.items():
        if _commit_drop(log, key, unit):
            freed.units.append(_label(key))
        else:
            freed.notes.append(f"{_label(key)} was changed by another writer, and left alone.")
            del units[key]
    _free(log, units, freed)
    bare = [box_name(log.lake_id, key[0], key[2]) for key in units if key[1] == SNAPSHOT]
    remove_interim(results, bare)
    log.checkpoint()


def _label(key: UnitKey) -> str:
    return unit_label(key[0], key[2], key[1])


def _without_shared_twins(
    log: Log, units: dict[UnitKey, Unit], request: Request, freed: Freed
) -> dict[UnitKey, Unit]:
    """A twin that only came along stays while a run that is not chosen has a use for it."""
    named = names_in("suite", request.suite, {key[0] for key in log.runs}) or []
    outputs = {key[1:] for key in units}
    shared = {
        (twins[0], product, number)
        for run, twins in twins_held(log).items()
        if twins and twins[0][0] not in named
        for product, number in outputs
        if (twins[0], product, number) in units and (run, product, number) not in units
        if (unit := log.unit(run, product, number)) and not unit.dropped
    }
    if staying := sorted(_label(key) for key in shared if key[1] != MEMBERS):
        freed.notes.append(f"Kept, as twins of runs that keep their own: {listing(staying)}.")
    return {key: unit for key, unit in units.items() if key not in shared}


def _commit_drop(log: Log, key: UnitKey, unit: Unit) -> bool:
    run = Run(*key[0], log.runs[key[0]].set, {})  # without labels, so that it changes none
    dropped = msgspec.structs.replace(unit, bytes=0, dropped=True)
    return log.commit(run, dropped, unit.version, key[1]) or log.unit(*key) == dropped


def _free(log: Log, units: dict[UnitKey, Unit], freed: Freed) -> None:
    """Remove every attempt at these units, and the columns that they borrowed from linked runs."""
    since, needs = log.entries, Needs(log)
    listed = functools.cache(lambda folder: attempts_in(log.storage, folder)[0])
    attempts: dict[str, Attempt] = {}
    times, staying = set(), []
    for run, product, number in units:
        stem = unit_prefix(log.runs[run], number, "", product)
        for own in (a for a in listed(dirname(stem)) if a.prefix.startswith(stem)):
            time, named = _described(log.storage, own.prefix, product)
            times.add(time)
            attempts |= {a.prefix: a for p in named for a in listed(dirname(p)) if a.prefix == p}
    for product in {key[1] for key in units}:
        numbers = [number for _, of, number in units if of == product]
        for run, unit in _relatives(log, product, numbers, list(times), list(attempts)):
            going = freed.dry_run and (run, product, unit.snapshot) in units
            staying.append(
                (run, product, msgspec.structs.replace(unit, dropped=True) if going else unit)
            )
    needs.add(staying)
    clear(log, since, ((prefix, needs.spare(found)) for prefix, found in attempts.items()), freed)


def _described(storage: Storage, prefix: str, product: str) -> tuple[float, set[str]]:
    """An attempt's scale factor, and the prefixes of its files, as far as its manifest tells."""
    try:
        manifest = read_any_manifest(storage, prefix, product)
    except DamagedLakeError:
        return math.nan, {prefix}
    a = manifest.header.frame.a if isinstance(manifest, Manifest) else manifest.header.a
    return a, {prefix, *map(prefix_of, manifest.shard_sizes)}


def _relatives(
    log: Log, product: str, numbers: list[int], times: list[float], prefixes: list[str]
) -> Iterator[tuple[RunKey, Unit]]:
    """The units that might use these prefixes. To ask every manifest would take minutes."""
    held = log.unit_rows[product]
    number, a, attempt, dropped = (
        np.concatenate([rows[name] for rows in held.values()])
        for name in ("snapshot", "a", "attempt", "dropped")
    )
    near = (np.isin(number, numbers) | np.isin(a, times)) & ~dropped
    near |= np.isin(attempt, np.array([attempt_of(prefix) for prefix in prefixes], "S"))
    runs, owners = list(held), np.arange(len(held)).repeat([len(rows) for rows in held.values()])
    for owner, snapshot in zip(owners[near].tolist(), number[near].tolist(), strict=True):
        if unit := log.unit(runs[owner], product, snapshot):
            yield runs[owner], unit
