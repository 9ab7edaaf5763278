"""`drop_particles`: freeing the data of some boxes, and keeping the results computed from it.

A drop has three steps, in an order that is safe if it is killed: the results are copied into the
lake and committed, each product is committed as dropped, and only then are its files deleted.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from posixpath import dirname

import msgspec
import numpy as np

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    DamagedLakeError,
    MissingDataError,
    UsageError,
    check_flags,
    listing,
    refusing_unknown_options,
)
from camels_lake.results.dependencies import stored_twins
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.schema.choices import NameChoice, NumberChoice, select_names
from camels_lake.schema.products import KEPT_RESULTS, MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.selector import Selector, select_products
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
from camels_lake.upkeep.kept_results import open_caches
from camels_lake.upkeep.selecting import StoredProducts, select_boxes, select_stored_products

_TwinsByRun = dict[RunKey, list[RunKey]]  # each hydro run's possible twins, best first


@fill_docstring
@refusing_unknown_options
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
    """Delete the particles of the selected boxes now, and keep the results computed from them.

    The cached results are first copied into the lake for good; no particles are read. The same
    queries are then answered from those results, and any other raises `MissingDataError` until
    `cl.ingest` brings the data back. Running the call again finishes a drop that was killed.

    The N-body twins of the selected runs are dropped too. A twin stays if a run that keeps its
    particles shares it, or if it would keep no result. Files that a tag needs stay on disk, for
    that tag alone, and the report says so.

    Parameters
    ----------
    lake
        The lake's folder or `s3://` URL.
    {selector.OPTIONS}
    products
        The products to drop, named as in `cl.ingest`. The default is the particles, together with
        their halo membership. The name "results", alone, deletes the kept results themselves, and
        needs `force`.
    {selector.CACHE}
    force
        If True, drop even the data of which no result would be kept.
    dry_run
        If True, change nothing, and only report what would be freed and kept.

    Returns
    -------
    Freed
        What was dropped, the files and bytes freed, and the results kept of each product.

    Raises
    ------
    UsageError
        If a selected box would keep no result. Nothing is freed then.
    MissingDataError
        If the selection has none of the products.

    See Also
    --------
    kept_results : Read the results that were kept.
    gc : Remove files that are no longer in use.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "small", run="CV_0", z=0, products="snapshot", progress=False)
    >>> spectrum = cl.open_lake("small").power_spectrum(mesh=8).compute()
    >>> list(cl.drop_particles("small").kept)
    ['IllustrisTNG L50n512 CV_0 snapshot 90']
    >>> cl.open_lake("small").power_spectrum(mesh=8).equals(spectrum)
    True
    """
    check_flags({"dry_run": dry_run, "force": force}, "dry_run force")
    log, freed = CommitLog.open(open_for_writing(lake)), Freed(dry_run)
    selector = Selector(suite, volume, set, run, snapshot, z)
    if _means_kept_results(products):
        _delete_kept_results(log, selector, force, freed)
        freed.note_spared()
        return freed
    products = select_products(products)
    selected = select_stored_products(log, selector, products)
    if not selected:
        raise MissingDataError(
            f"{log.storage.location} has no {listing(products)} in this selection."
        )
    selected = dict(sorted(selected.items(), key=lambda item: natural_key(_key_label(item[0]))))
    twins_by_run = stored_twins(log)
    implied = _implied_twins(log, twins_by_run, selected, selector)
    selected = _skip_shared_twins(log, twins_by_run, selected, implied, freed)
    keep_plan = KeepPlan(log, open_caches(log, cache), selected)
    if not force:
        selected = _skip_twins_without_results(selected, implied, keep_plan, freed)
        if refused := list(map(_key_label, _without_results(selected, keep_plan))):
            message = (
                f"No result would be kept of {listing(refused, 4)}, so nothing is dropped. Compute "
                "the statistics to keep first, and name any cache of theirs with cache=. To go on "
                "anyway, pass force=True, or --force on the command line."
            )
            _refuse(refused, message, freed)
    _keep_results_and_drop(log, selected, keep_plan, freed, force=force)
    freed.note_spared()
    return freed


def _means_kept_results(products: object) -> bool:
    """Return whether `products=` is just "results", alone or as the one item of a list."""
    if isinstance(products, list | tuple):
        return list(products) == [KEPT_RESULTS]
    return isinstance(products, str) and products == KEPT_RESULTS


def _key_label(key: ProductKey) -> str:
    """Return the name in reports of the stored product with this key."""
    run, product, number = key
    return product_label(run, number, product)


def stored_among(log: CommitLog, keys: Iterable[ProductKey]) -> StoredProducts:
    """Return the log's record for each of the keys that has one."""
    return {key: stored for key in keys if (stored := log.stored_product(*key))}


def _refuse(labels: list[str], message: str, freed: Freed) -> None:
    """Raise `UsageError` with `message`, about the products `labels` that need `force`.

    In a dry run, set `freed.refused` to the labels and add the message to `freed.notes` instead.
    """
    if not freed.dry_run:
        raise UsageError(message)
    freed.refused = labels
    freed.notes.append(message)


def _implied_twins(
    log: CommitLog, twins_by_run: _TwinsByRun, keys: Iterable[ProductKey], selector: Selector
) -> set[RunKey]:
    """Return the N-body twins of the runs in `keys`, except those whose suite the user named."""
    named_suites = select_names("suite", selector.suite, {key[0] for key in log.runs}) or []
    runs = {run for run, _, _ in keys}
    twins = {twin for run in runs for twin in twins_by_run.get(run, ())}
    return {twin for twin in twins if twin[0] not in named_suites}


def _skip_shared_twins(
    log: CommitLog,
    twins_by_run: _TwinsByRun,
    selected: StoredProducts,
    implied: set[RunKey],
    freed: Freed,
) -> StoredProducts:
    """Return `selected` without the `implied` twins' products that an unselected run still uses.

    A hydro run uses its twin's product as long as it has that product itself at the same output. A
    note in `freed` lists what was left out.
    """
    outputs = {(product, number) for _, product, number in selected}
    shared = set()
    for run, twins in twins_by_run.items():
        if not twins or twins[0] not in implied:
            continue
        for product, number in outputs:
            if (twins[0], product, number) in selected and (run, product, number) not in selected:
                stored = log.stored_product(run, product, number)
                if stored and not stored.dropped:
                    shared.add((twins[0], product, number))
    if labels := sorted(_key_label(key) for key in shared if key[1] != MEMBERS):
        freed.notes.append(
            f"These twins were left, since runs that keep their data share them: {listing(labels)}."
        )
    return {key: stored for key, stored in selected.items() if key not in shared}


def _without_results(selected: StoredProducts, keep_plan: KeepPlan) -> list[ProductKey]:
    """Return the products, other than membership, that would be dropped and leave no result."""
    return [
        key
        for key, stored in selected.items()
        if key[1] != MEMBERS and not stored.dropped and not keep_plan.descriptions[key]
    ]


def _skip_twins_without_results(
    selected: StoredProducts, implied: set[RunKey], keep_plan: KeepPlan, freed: Freed
) -> StoredProducts:
    """Return `selected` without the `implied` twins' products of which no result would be kept.

    The halo membership of such a snapshot is left out too, and a note in `freed` lists the
    products.
    """
    skipped = {key for key in _without_results(selected, keep_plan) if key[0] in implied}
    if skipped:
        labels = listing(sorted(map(_key_label, skipped)))
        freed.notes.append(
            f"Not dropped, as twins that would keep no result: {labels}. "
            "To drop them too, pass force=True or --force."
        )
    skipped |= {(run, MEMBERS, number) for run, product, number in skipped if product == SNAPSHOT}
    return {key: stored for key, stored in selected.items() if key not in skipped}


def _keep_results_and_drop(
    log: CommitLog, selected: StoredProducts, keep_plan: KeepPlan, freed: Freed, *, force: bool
) -> None:
    """Commit the results to keep, then commit each product as dropped, then delete its files.

    What was done is recorded in `freed`. Unless `force` is set, a result that is lost on the way
    raises `DamagedLakeError` before anything is dropped. A dry run only fills `freed`.
    """
    keep_results(keep_plan, freed, force=force)
    dropped = commit_drops(log, selected, keep_plan, freed)
    delete_data(log, dropped, freed)
    if not freed.dry_run:
        keep_plan.remove_obsolete_entries(dropped)
        log.checkpoint()


def keep_results(keep_plan: KeepPlan, freed: Freed, *, force: bool) -> None:
    """Commit the results to keep, unless this is a dry run, and note in `freed` any that are lost.

    Without `force`, a result that is lost on the way raises `DamagedLakeError`.
    """
    if keep_plan.unusable:
        count = len(keep_plan.unusable)
        freed.notes.append(f"{count:,} results had been evicted or damaged, and are not kept.")
    if not freed.dry_run and (lost := keep_plan.commit()):
        message = f"These results are damaged, or were evicted just now: {listing(lost, 4)}."
        if not force:
            raise DamagedLakeError(f"{message} Nothing was dropped. Compute them, and drop again.")
        freed.notes.append(f"{message} They are not kept.")


def commit_drops(
    log: CommitLog, selected: StoredProducts, keep_plan: KeepPlan, freed: Freed
) -> StoredProducts:
    """Commit products as dropped, and return those whose files may now be deleted.

    Their names and kept results are added to `freed`. A dry run commits nothing.
    """
    dropped = {}
    for key, stored in selected.items():
        if not mark_dropped(log, key, stored, freed):
            continue
        dropped[key] = stored
        if not stored.dropped and key[1] != MEMBERS:
            freed.kept[_key_label(key)] = sorted(keep_plan.descriptions[key])
    return dropped


def _delete_kept_results(log: CommitLog, selector: Selector, force: bool, freed: Freed) -> None:
    """Mark the selected boxes' kept results as dropped, delete their files, and tell `freed`.

    These are the only copies, so nothing is implied: those of twins go only if their suite is
    named, and those of a whole run only if no output is. Raises `MissingDataError` if there are
    none, and `UsageError` without `force`. A dry run only fills `freed`.
    """
    keys = [(run, KEPT_RESULTS, number) for run, number in select_boxes(log, selector)]
    implied = _implied_twins(log, stored_twins(log), keys, selector)
    keys = [key for key in keys if key[0] not in implied]
    if selector.chooses_outputs:
        keys = [key for key in keys if key[2] != WHOLE_RUN]
    selected = stored_among(log, keys)
    if not selected:
        raise MissingDataError(f"{log.storage.location} keeps no results in this selection.")
    if not force:
        message = "Kept results are the only copies. To give them up, pass force=True or --force."
        _refuse(list(map(_key_label, selected)), message, freed)
    for key, stored in selected.items():
        if not mark_dropped(log, key, stored, freed):
            continue
        run, _, number = key
        log_length = log.entries
        current = log.stored_product(*key)
        if freed.dry_run or (current and current.dropped):
            stem = data_folder_path(log.runs[run], number, "", KEPT_RESULTS)
            folders, _ = list_data_folders(log.storage, dirname(stem))
            files = [
                (folder.prefix, folder.bulk_files + folder.manifest_files)
                for folder in folders
                if folder.prefix.startswith(stem)
            ]
            condemn_and_remove(log, log_length, files, freed)


def mark_dropped(log: CommitLog, key: ProductKey, stored: StoredProduct, freed: Freed) -> bool:
    """Commit a product as dropped, and add its name to `freed.units`. Return whether it is dropped.

    A dry run commits nothing, and a product that was already dropped is not added; both return
    True. If another writer has changed the product, `freed` gets a note and the result is False:
    its files must stay.
    """
    if stored.dropped:
        return True
    if freed.dry_run or _commit_drop(log, key, stored):
        freed.units.append(_key_label(key))
        return True
    freed.notes.append(f"{_key_label(key)} was changed by another writer, and left alone.")
    return False


def _commit_drop(log: CommitLog, key: ProductKey, stored: StoredProduct) -> bool:
    """Record in the log that a product is dropped. Return False if it has changed meanwhile."""
    run_key, product, _ = key
    run = Run(*run_key, log.runs[run_key].set, {})  # without parameters, so that none are changed
    dropped = msgspec.structs.replace(stored, bytes=0, added_bytes=0, dropped=True)
    return log.commit(run, dropped, stored.version, product) or log.stored_product(*key) == dropped


def delete_data(log: CommitLog, dropped: StoredProducts, freed: Freed) -> None:
    """Delete the files of dropped products, except those that another product still needs.

    That covers all their data folders, old and new, and the folders of linked runs whose columns
    they use. The current manifests stay. The files are counted in `freed`, and a dry run only
    counts them.
    """
    log_length, needed = log.entries, NeededFiles(log)

    @functools.cache
    def folders_in(path: str) -> list[DataFolder]:
        """Return the data folders in one run's folder, which is listed only once."""
        return list_data_folders(log.storage, path)[0]

    folders: dict[str, DataFolder] = {}
    scale_factors = set()
    for run, product, number in dropped:
        stem = data_folder_path(log.runs[run], number, "", product)
        for own_folder in folders_in(dirname(stem)):
            if not own_folder.prefix.startswith(stem):
                continue
            a, prefixes = _read_time_and_prefixes(log.storage, own_folder.prefix, product)
            scale_factors.add(a)
            for prefix in prefixes:
                for folder in folders_in(dirname(prefix)):
                    if folder.prefix == prefix:
                        folders[prefix] = folder
    remaining = []
    for product in {key[1] for key in dropped}:
        numbers = [key[2] for key in dropped if key[1] == product]
        sharers = possible_sharers(log, product, numbers, list(scale_factors), list(folders))
        for run, stored in sharers:
            if freed.dry_run and (run, product, stored.snapshot) in dropped:
                stored = msgspec.structs.replace(stored, dropped=True)  # as it would be by now
            remaining.append((run, product, stored))
    needed.add(remaining)
    unneeded = ((prefix, needed.unneeded_files(folder)) for prefix, folder in folders.items())
    condemn_and_remove(log, log_length, unneeded, freed)


def _read_time_and_prefixes(storage: Storage, prefix: str, product: str) -> tuple[float, set[str]]:
    """Return a data folder's scale factor, and the paths of the data folders its manifest uses.

    If the manifest cannot be read, these are NaN and the folder itself.
    """
    try:
        manifest = read_any_manifest(storage, prefix, product)
    except DamagedLakeError:
        return math.nan, {prefix}
    a = manifest.header.frame.a if isinstance(manifest, SnapshotManifest) else manifest.header.a
    return a, {prefix, *map(data_folder_of, manifest.shard_sizes)}


def possible_sharers(
    log: CommitLog,
    product: str,
    numbers: list[int],
    scale_factors: list[float],
    prefixes: list[str],
) -> Iterator[tuple[RunKey, StoredProduct]]:
    """Yield each run and stored product that might use the data folders at `prefixes`.

    Those are the products with the ID of such a folder, and the undropped ones at the same snapshot
    numbers or scale factors. This uses the log alone: reading every manifest would take minutes.
    """
    if not (rows_by_run := log.product_rows.get(product)):
        return
    number, a, folder_id, is_dropped = (
        np.concatenate([rows[name] for rows in rows_by_run.values()])
        for name in ("snapshot", "a", "folder_id", "dropped")
    )
    may_share = (np.isin(number, numbers) | np.isin(a, scale_factors)) & ~is_dropped
    may_share |= np.isin(folder_id, np.array([folder_id_of(prefix) for prefix in prefixes], "S"))
    runs = list(rows_by_run)
    run_indices = np.arange(len(runs)).repeat([len(rows) for rows in rows_by_run.values()])
    pairs = zip(run_indices[may_share].tolist(), number[may_share].tolist(), strict=True)
    for index, snapshot in pairs:
        if stored := log.stored_product(runs[index], product, snapshot):
            yield runs[index], stored
