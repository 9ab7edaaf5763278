"""`drop_particles`: keeping only the statistics of a box."""

import functools
import math
from collections.abc import Iterable, Iterator
from posixpath import dirname

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError, check_flags, listing
from camels_lake.ingestion.held import held_units, selecting
from camels_lake.ingestion.kept_results import caches_of, chosen_boxes
from camels_lake.ingestion.request import Request
from camels_lake.results.cache import Cache
from camels_lake.results.keeping import Keeping
from camels_lake.results.result_dependencies import twins_held
from camels_lake.schema.choices import Choice, Names, names_in
from camels_lake.schema.products import KEPT, MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import natural_key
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
    force: bool = False,
    dry_run: bool = False,
) -> Freed:
    """Free the bulk data of the chosen boxes now, and keep the results computed from it for good.

    The same queries are then answered from those results; any other raises `MissingDataError`
    until `ingest` brings the data back. Running it again finishes a drop that was killed.

    Parameters
    ----------
    lake
        The lake's folder or URL.
    suite, volume, set, run, snapshot, z
        These choose as in `ingest`, so N-body twins go too. A twin stays if a run with particles
        shares it, or if it would keep no result.
    products
        What to drop: also catalogs and trees. "results" gives up the kept results themselves.
    cache
        A cache as given to `open_lake`. Its results are kept too, as are your cache folder's.
    force
        Go on even where no result would be kept.
    dry_run
        Only say what would be freed and kept.

    Returns
    -------
    Freed
        What was freed, and which results each unit keeps.

    Raises
    ------
    UsageError
        If a chosen box would keep no result. Nothing is freed then.
    """
    check_flags({"dry_run": dry_run, "force": force}, "dry_run force")
    log, freed = Log.open(open_for_writing(lake)), Freed(dry_run)
    if isinstance(products, str | list | tuple) and products in (KEPT, [KEPT], (KEPT,)):
        _give_up_results(log, selecting(suite, volume, set, run, snapshot, z, None), force, freed)
        return freed
    request = selecting(suite, volume, set, run, snapshot, z, products)
    if not (chosen := held_units(log, request)):
        raise MissingDataError(
            f"{log.storage.location} has no {listing(request.products)} in this selection."
        )
    chosen = dict(sorted(chosen.items(), key=lambda item: natural_key(_label(item[0]))))
    twins = _twins_that_came_along(log, chosen, request)
    units = _without_shared_twins(log, chosen, twins, freed)
    keeping = Keeping(log, caches_of(log, cache), units)
    if not force:
        units = _without_bare_twins(units, twins, keeping, freed)
        _refuse(_bare(units, keeping), "No result would be kept of", freed)
    _drop(log, units, keeping, force, freed)
    return freed


def drop_transient(log: Log, runs: Iterable[RunKey], number: int) -> Freed:
    """The same for one snapshot of these runs, where it was fetched only to be dropped again."""
    runs = [run for run in runs if (unit := log.unit(run, SNAPSHOT, number)) and unit.transient]
    keys = [(run, product, number) for run in runs for product in (SNAPSHOT, MEMBERS)]
    units, freed = {key: unit for key in keys if (unit := log.unit(*key))}, Freed()
    _drop(log, units, Keeping(log, Cache.of(log, True, None), units), True, freed)
    return freed


def _bare(units: dict[UnitKey, Unit], keeping: Keeping) -> list[UnitKey]:
    """Return the units whose data would go without leaving any result."""
    live = (key for key, unit in units.items() if key[1] != MEMBERS and not unit.dropped)
    return [key for key in live if not keeping.recipes[key]]


def _refuse(keys: list[UnitKey], reason: str, freed: Freed) -> None:
    if not keys:
        return
    freed.refused = list(map(_label, keys))
    message = (
        f"{reason} {listing(freed.refused, 4)}, so nothing is dropped. Compute the statistics to "
        "keep first, and name any cache of theirs with cache=. To go on anyway, pass force=True, "
        "or --force on the command line."
    )
    if not freed.dry_run:
        raise UsageError(message)
    freed.notes.append(message)


def _drop(
    log: Log, units: dict[UnitKey, Unit], keeping: Keeping, force: bool, freed: Freed
) -> None:
    if keeping.unusable:
        count = len(keeping.unusable)
        freed.notes.append(f"{count:,} results had been evicted or damaged, and are not kept.")
    if not freed.dry_run and (lost := keeping.commit()):
        message = f"These results are damaged, or were evicted just now: {listing(lost, 4)}."
        if not force:
            raise DamagedLakeError(f"{message} Nothing was dropped. Compute them, and drop again.")
        freed.notes.append(f"{message} They are not kept.")
    for key, unit in list(units.items()):
        if unit.dropped:
            continue
        if freed.dry_run or _commit_drop(log, key, unit):
            freed.units.append(_label(key))
            freed.kept |= {} if key[1] == MEMBERS else {_label(key): sorted(keeping.recipes[key])}
        else:
            freed.notes.append(f"{_label(key)} was changed by another writer, and left alone.")
            del units[key]
    _free(log, units, freed)
    if not freed.dry_run:
        keeping.tidy(units)
        log.checkpoint()


def _give_up_results(log: Log, request: Request, force: bool, freed: Freed) -> None:
    """Unlike data, results do not bring along those of twins, or an output those of its run."""
    has_outputs = request.snapshot is not None or request.z is not None
    keys = [(run, KEPT, number) for run, number in chosen_boxes(log, request)]
    twins = _twins_that_came_along(log, keys, request)
    keys = [
        key for key in keys if key[0] not in twins and not (has_outputs and key[2] == WHOLE_RUN)
    ]
    if not (units := {key: unit for key in keys if (unit := log.unit(*key))}):
        raise MissingDataError(f"{log.storage.location} keeps no results in this selection.")
    if not force:
        freed.refused = list(map(_label, units))
        message = "Kept results are the only copies. To give them up, pass force=True or --force."
        if not freed.dry_run:
            raise UsageError(message)
        freed.notes.append(message)
    for key, unit in units.items():
        if not (unit.dropped or freed.dry_run or _commit_drop(log, key, unit)):
            freed.notes.append(f"{_label(key)} was changed by another writer, and left alone.")
            continue
        freed.units += [] if unit.dropped else [_label(key)]
        since, stem = log.entries, unit_prefix(log.runs[key[0]], key[2], "", KEPT)
        attempts = (
            a for a in attempts_in(log.storage, dirname(stem))[0] if a.prefix.startswith(stem)
        )
        if freed.dry_run or ((now := log.unit(*key)) and now.dropped):
            clear(log, since, ((a.prefix, a.bulk + a.manifest) for a in attempts), freed)


def _label(key: UnitKey) -> str:
    return unit_label(key[0], key[2], key[1])


def _twins_that_came_along(log: Log, units: Iterable[UnitKey], request: Request) -> set[RunKey]:
    """Return the chosen N-body runs that are twins of other chosen runs, and were not named."""
    named = names_in("suite", request.suite, {key[0] for key in log.runs}) or []
    runs, twins = {key[0] for key in units}, twins_held(log)
    return {twin for run in runs for twin in twins.get(run, ()) if twin[0] not in named}


def _without_bare_twins(
    units: dict[UnitKey, Unit], twins: set[RunKey], keeping: Keeping, freed: Freed
) -> dict[UnitKey, Unit]:
    bare = {key for key in _bare(units, keeping) if key[0] in twins}
    if bare:
        names = listing(sorted(map(_label, bare)))
        freed.notes.append(f"Left, as twins that would keep no result: {names}. Force drops them.")
    bare |= {(run, MEMBERS, number) for run, product, number in bare if product == SNAPSHOT}
    return {key: unit for key, unit in units.items() if key not in bare}


def _without_shared_twins(
    log: Log, units: dict[UnitKey, Unit], along: set[RunKey], freed: Freed
) -> dict[UnitKey, Unit]:
    """A twin that only came along stays while a run that is not chosen has a use for it."""
    outputs = {key[1:] for key in units}
    shared = {
        (twins[0], product, number)
        for run, twins in twins_held(log).items()
        if twins and twins[0] in along
        for product, number in outputs
        if (twins[0], product, number) in units and (run, product, number) not in units
        if (unit := log.unit(run, product, number)) and not unit.dropped
    }
    if staying := sorted(_label(key) for key in shared if key[1] != MEMBERS):
        freed.notes.append(f"Left, as twins of runs that keep their own: {listing(staying)}.")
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
