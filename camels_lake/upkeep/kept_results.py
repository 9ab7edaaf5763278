"""Reading a box's stored results without the query that made them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from camels_lake.box.reader import FORMAT_1_PARAMETERS
from camels_lake.errors import DamagedLakeError, UsageError
from camels_lake.results.caching.cache import Cache, CachedEntry
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import BoxKey, InputFinder, irreplaceable_boxes
from camels_lake.results.entries import ResultEntry, box_name
from camels_lake.results.kept_results.reading import read_kept_list, result_identity
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Location, Storage, open_storage

if TYPE_CHECKING:
    import xarray as xr


def open_caches(log: CommitLog, location: Location | None) -> Cache:
    """Return a `Cache` that reads the lake's cache, the user's, and the one at `location` if given.

    Raises `UsageError` if that location contains no results, since it was probably mistyped.
    """
    default = Cache.of(log, True, None)
    if location is None:
        return default
    storage = open_storage(location)
    folders = (layout.folder for layout in default.layouts)
    if not any(next(iter(storage.entries(folder)), None) for folder in folders):
        raise UsageError(f"cache= names {storage.location}, which holds no results.")
    return Cache(log.lake_id, (*default.read_from, storage), has_format1=default.has_format1)


def read_results(
    log: CommitLog, cache: Cache, boxes: list[BoxKey]
) -> Iterator[tuple[BoxKey, ResultEntry, "xr.Dataset"]]:
    """Yield each box's kept results and then its other cached ones, with their box and record.

    None is repeated. Interim and damaged cached results are skipped, as are those of other states'
    data. A damaged kept result raises `DamagedLakeError`, as does a damaged one of dropped data in
    a lake of format 1.
    """
    from camels_lake.results.statistics.format1_keys import describes_built_in  # imports xarray

    inputs, irreplaceable = InputFinder(log), irreplaceable_boxes(log)

    def read_labelled(box: BoxKey, entry: ResultEntry, storage: Storage) -> "xr.Dataset":
        """Read one result as a Dataset, with attributes for its box, `recipe` and `outdated`."""
        run, number = box
        labels = dict(zip(("suite", "volume", "run"), run, strict=True))
        outdated = inputs.is_stale(box, entry.reads) or inputs.uses_redefined_field(entry.reads)
        if FORMAT_1_PARAMETERS in entry.reads and not describes_built_in(entry.recipe):
            outdated |= bool(log.runs[run].added_parameters)  # The user's function saw NaN.
        dataset = entry.result(storage).as_dataset()
        # Release 0.1.0 projected profiles like this by default, so that their last bins were low.
        outdated |= any(v.attrs.get("depth") == "the outermost sphere" for v in dataset.values())
        return dataset.assign_attrs(
            labels, snapshot=number, recipe=entry.recipe, outdated=int(outdated)
        )

    for box in boxes:
        run, number = box
        name = box_name(log.lake_id, run, number)
        cached_entries, yielded = list(cache.entries([name])), set()
        if not log.is_fixed:
            log.catch_up()  # a drop may have moved results out of the cache meanwhile
        for result in read_kept_list(log.storage, log.run_contents(run), number):
            yielded.add(result_identity(result.digest, result.reads))
            entry = result.entry(log.storage)
            yield box, entry, read_labelled(box, entry, log.storage)
        for cached in cached_entries:
            try:
                entry = require_entry(cached)
                identity = result_identity(cached.key_digest, entry.reads)
                involves_fixed_state = log.is_fixed or cached.digest != cached.key_digest
                is_of_other_state = involves_fixed_state and inputs.is_stale(box, entry.reads)
                if not (entry.interim or identity in yielded or is_of_other_state):
                    dataset = read_labelled(box, entry, cached.storage)
                    yielded.add(identity)
                    yield box, entry, dataset
            except DamagedLakeError:
                # Damage to a cache is no loss, since a query fills it again. But format 1 stored
                # the results of dropped data among the cached ones.
                in_format_1_lake = cached.layout is FORMAT_1 and cached.storage is log.storage
                if in_format_1_lake and name in irreplaceable:
                    raise


def require_entry(cached: CachedEntry) -> ResultEntry:
    """Return the record of a cached result, or raise `DamagedLakeError` if it could not be read."""
    if cached.entry is None:
        path = cached.layout.entry_path(cached.box, cached.digest)
        raise DamagedLakeError(f"{cached.storage.location}/{path} is damaged.")
    return cached.entry
