"""`drop_particles`: keeping only the statistics of a box."""

import functools
import math
from collections.abc import Iterable, Iterator
from posixpath import dirname

import msgspec
import numpy as np

from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError, check_flags, listing
from camels_lake.ingestion.request import IngestRequest
from camels_lake.results.caching.cache import Cache
from camels_lake.results.dependencies import stored_twins
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.schema.choices import NameChoice, NumberChoice, select_names
from camels_lake.schema.products import KEPT_RESULTS, MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import natural_key
from camels_lake.store.data_folders import (
    DataFolder,
    Freed,
    NeededFiles,
    condemn_and_remove,
    list_data_folders,
)
from camels_lake.store.log import CommitLog, ProductKey, RunKey
from camels_lake.store.manifest import SnapshotManifest, read_any_manifest
from camels_lake.store.storage import Location, Storage, open_for_writing
from camels_lake.store.stored_products import (
    Run,
    StoredProduct,
    data_folder_of,
    data_folder_path,
    folder_id_of,
    product_label,
)
from camels_lake.upkeep.kept_results import open_caches, select_boxes
from camels_lake.upkeep.stored_products import select_stored_products, selecting


def drop_particles(
    lake: Location,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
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
    log, freed = CommitLog.open(open_for_writing(lake)), Freed(dry_run)
    if isinstance(products, str | list | tuple) and products in (
        KEPT_RESULTS,
        [KEPT_RESULTS],
        (KEPT_RESULTS,),
    ):
        _give_up_results(log, selecting(suite, volume, set, run, snapshot, z, None), force, freed)
        return freed
    request = selecting(suite, volume, set, run, snapshot, z, products)
    if not (chosen := select_stored_products(log, request)):
        raise MissingDataError(
            f"{log.storage.location} has no {listing(request.products)} in this selection."
        )
    chosen = dict(sorted(chosen.items(), key=lambda item: natural_key(_key_label(item[0]))))
    twins = _implied_twins(log, chosen, request)
    units = _skip_shared_twins(log, chosen, twins, freed)
    keeping = KeepPlan(log, open_caches(log, cache), units)
    if not force:
        units = _skip_twins_without_results(units, twins, keeping, freed)
        _refuse(_without_results(units, keeping), "No result would be kept of", freed)
    _keep_results_and_drop(log, units, keeping, force, freed)
    return freed


def drop_transient(log: CommitLog, runs: Iterable[RunKey], number: int) -> Freed:
    """The same for one snapshot of these runs, where it was fetched only to be dropped again."""
    runs = [
        run
        for run in runs
        if (unit := log.stored_product(run, SNAPSHOT, number)) and unit.transient
    ]
    keys = [(run, product, number) for run in runs for product in (SNAPSHOT, MEMBERS)]
    units, freed = {key: unit for key in keys if (unit := log.stored_product(*key))}, Freed()
    _keep_results_and_drop(log, units, KeepPlan(log, Cache.of(log, True, None), units), True, freed)
    return freed


def _without_results(units: dict[ProductKey, StoredProduct], keeping: KeepPlan) -> list[ProductKey]:
    """Return the units whose data would go without leaving any result."""
    live = (key for key, unit in units.items() if key[1] != MEMBERS and not unit.dropped)
    return [key for key in live if not keeping.descriptions[key]]


def _refuse(keys: list[ProductKey], reason: str, freed: Freed) -> None:
    if not keys:
        return
    freed.refused = list(map(_key_label, keys))
    message = (
        f"{reason} {listing(freed.refused, 4)}, so nothing is dropped. Compute the statistics to "
        "keep first, and name any cache of theirs with cache=. To go on anyway, pass force=True, "
        "or --force on the command line."
    )
    if not freed.dry_run:
        raise UsageError(message)
    freed.notes.append(message)


def _keep_results_and_drop(
    log: CommitLog,
    units: dict[ProductKey, StoredProduct],
    keeping: KeepPlan,
    force: bool,
    freed: Freed,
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
            freed.units.append(_key_label(key))
            freed.kept |= (
                {} if key[1] == MEMBERS else {_key_label(key): sorted(keeping.descriptions[key])}
            )
        else:
            freed.notes.append(f"{_key_label(key)} was changed by another writer, and left alone.")
            del units[key]
    _delete_data(log, units, freed)
    if not freed.dry_run:
        keeping.remove_obsolete_entries(units)
        log.checkpoint()


def _give_up_results(log: CommitLog, request: IngestRequest, force: bool, freed: Freed) -> None:
    """Unlike data, results do not bring along those of twins, or an output those of its run."""
    has_outputs = request.snapshot is not None or request.z is not None
    keys = [(run, KEPT_RESULTS, number) for run, number in select_boxes(log, request)]
    twins = _implied_twins(log, keys, request)
    keys = [
        key for key in keys if key[0] not in twins and not (has_outputs and key[2] == WHOLE_RUN)
    ]
    if not (units := {key: unit for key in keys if (unit := log.stored_product(*key))}):
        raise MissingDataError(f"{log.storage.location} keeps no results in this selection.")
    if not force:
        freed.refused = list(map(_key_label, units))
        message = "Kept results are the only copies. To give them up, pass force=True or --force."
        if not freed.dry_run:
            raise UsageError(message)
        freed.notes.append(message)
    for key, unit in units.items():
        if not (unit.dropped or freed.dry_run or _commit_drop(log, key, unit)):
            freed.notes.append(f"{_key_label(key)} was changed by another writer, and left alone.")
            continue
        freed.units += [] if unit.dropped else [_key_label(key)]
        since, stem = log.entries, data_folder_path(log.runs[key[0]], key[2], "", KEPT_RESULTS)
        attempts = (
            a for a in list_data_folders(log.storage, dirname(stem))[0] if a.prefix.startswith(stem)
        )
        if freed.dry_run or ((now := log.stored_product(*key)) and now.dropped):
            condemn_and_remove(
                log, since, ((a.prefix, a.bulk_files + a.manifest_files) for a in attempts), freed
            )


def _key_label(key: ProductKey) -> str:
    return product_label(key[0], key[2], key[1])


def _implied_twins(
    log: CommitLog, units: Iterable[ProductKey], request: IngestRequest
) -> set[RunKey]:
    """Return the chosen N-body runs that are twins of other chosen runs, and were not named."""
    named = select_names("suite", request.suite, {key[0] for key in log.runs}) or []
    runs, twins = {key[0] for key in units}, stored_twins(log)
    return {twin for run in runs for twin in twins.get(run, ()) if twin[0] not in named}


def _skip_twins_without_results(
    units: dict[ProductKey, StoredProduct], twins: set[RunKey], keeping: KeepPlan, freed: Freed
) -> dict[ProductKey, StoredProduct]:
    bare = {key for key in _without_results(units, keeping) if key[0] in twins}
    if bare:
        names = listing(sorted(map(_key_label, bare)))
        freed.notes.append(f"Left, as twins that would keep no result: {names}. Force drops them.")
    bare |= {(run, MEMBERS, number) for run, product, number in bare if product == SNAPSHOT}
    return {key: unit for key, unit in units.items() if key not in bare}


def _skip_shared_twins(
    log: CommitLog, units: dict[ProductKey, StoredProduct], along: set[RunKey], freed: Freed
) -> dict[ProductKey, StoredProduct]:
    """A twin that only came along stays while a run that is not chosen has a use for it."""
    outputs = {key[1:] for key in units}
    shared = {
        (twins[0], product, number)
        for run, twins in stored_twins(log).items()
        if twins and twins[0] in along
        for product, number in outputs
        if (twins[0], product, number) in units and (run, product, number) not in units
        if (unit := log.stored_product(run, product, number)) and not unit.dropped
    }
    if staying := sorted(_key_label(key) for key in shared if key[1] != MEMBERS):
        freed.notes.append(f"Left, as twins of runs that keep their own: {listing(staying)}.")
    return {key: unit for key, unit in units.items() if key not in shared}


def _commit_drop(log: CommitLog, key: ProductKey, unit: StoredProduct) -> bool:
    run = Run(*key[0], log.runs[key[0]].set, {})  # without labels, so that it changes none
    dropped = msgspec.structs.replace(unit, bytes=0, dropped=True)
    return log.commit(run, dropped, unit.version, key[1]) or log.stored_product(*key) == dropped


def _delete_data(log: CommitLog, units: dict[ProductKey, StoredProduct], freed: Freed) -> None:
    """Remove every attempt at these units, and the columns that they borrowed from linked runs."""
    since, needs = log.entries, NeededFiles(log)
    listed = functools.cache(lambda folder: list_data_folders(log.storage, folder)[0])
    attempts: dict[str, DataFolder] = {}
    times, staying = set(), []
    for run, product, number in units:
        stem = data_folder_path(log.runs[run], number, "", product)
        for own in (a for a in listed(dirname(stem)) if a.prefix.startswith(stem)):
            time, named = _read_time_and_prefixes(log.storage, own.prefix, product)
            times.add(time)
            attempts |= {a.prefix: a for p in named for a in listed(dirname(p)) if a.prefix == p}
    for product in {key[1] for key in units}:
        numbers = [number for _, of, number in units if of == product]
        for run, unit in _possible_sharers(log, product, numbers, list(times), list(attempts)):
            going = freed.dry_run and (run, product, unit.snapshot) in units
            staying.append(
                (run, product, msgspec.structs.replace(unit, dropped=True) if going else unit)
            )
    needs.add(staying)
    condemn_and_remove(
        log,
        since,
        ((prefix, needs.unneeded_files(found)) for prefix, found in attempts.items()),
        freed,
    )


def _read_time_and_prefixes(storage: Storage, prefix: str, product: str) -> tuple[float, set[str]]:
    """An attempt's scale factor, and the prefixes of its files, as far as its manifest tells."""
    try:
        manifest = read_any_manifest(storage, prefix, product)
    except DamagedLakeError:
        return math.nan, {prefix}
    a = manifest.header.frame.a if isinstance(manifest, SnapshotManifest) else manifest.header.a
    return a, {prefix, *map(data_folder_of, manifest.shard_sizes)}


def _possible_sharers(
    log: CommitLog, product: str, numbers: list[int], times: list[float], prefixes: list[str]
) -> Iterator[tuple[RunKey, StoredProduct]]:
    """The units that might use these prefixes. To ask every manifest would take minutes."""
    held = log.product_rows[product]
    number, a, attempt, dropped = (
        np.concatenate([rows[name] for rows in held.values()])
        for name in ("snapshot", "a", "attempt", "dropped")
    )
    near = (np.isin(number, numbers) | np.isin(a, times)) & ~dropped
    near |= np.isin(attempt, np.array([folder_id_of(prefix) for prefix in prefixes], "S"))
    runs, owners = list(held), np.arange(len(held)).repeat([len(rows) for rows in held.values()])
    for owner, snapshot in zip(owners[near].tolist(), number[near].tolist(), strict=True):
        if unit := log.stored_product(runs[owner], product, snapshot):
            yield runs[owner], unit
