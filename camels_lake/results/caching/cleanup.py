"""Garbage collection of a cache: removing stale results, and arrays that no record names."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from camels_lake.box.reader import Dependencies
from camels_lake.results.caching.cache import read_cached_entry
from camels_lake.results.caching.layout import CACHE, CacheLayout
from camels_lake.store.data_folders import Freed
from camels_lake.store.storage import FileEntry, Storage


def remove_dead_results(
    storage: Storage,
    layout: CacheLayout,
    before: float,
    is_dead: Callable[[str, Dependencies | None], bool],
    freed: Freed,
) -> None:
    """Remove a cache's useless records and arrays, and count them in `freed`.

    Only files that were last touched before the Unix time `before` are removed. `is_dead` decides
    what is useless. It is given a box's name and the dependencies of its result, or None instead of
    those if the result is damaged or incomplete, and so could not be served anyway.
    """
    # Both are by box name and key digest. The files of the arrays are further grouped by folder.
    records: dict[tuple[str, str], FileEntry] = {}
    arrays: dict[tuple[str, str], dict[str, list[FileEntry]]]
    arrays = defaultdict(lambda: defaultdict(list))
    for file in storage.entries(layout.folder):
        if match := layout.entry_file.fullmatch(file.key):
            records[match["box"], match["digest"]] = file
        elif match := layout.large_file.fullmatch(file.key):
            arrays[match["box"], match["digest"]][match["folder"]].append(file)

    names = list(records.keys() | arrays.keys())
    for cached in storage.map_requests(partial(read_cached_entry, storage, layout), names):
        name, entry = (cached.box, cached.digest), cached.entry
        used_folders = entry.folders if entry else set()
        # The listing misses arrays behind a symbolic link, such as one to another disk.
        is_complete = entry and (used_folders <= arrays[name].keys() or entry.touch_arrays(storage))
        dependencies = None
        # The steps of format 1 are never served.
        if entry and is_complete and (layout is CACHE or not entry.interim):
            dependencies = entry.reads
        record = records.get(name)
        if record is not None and record.modified < before and is_dead(cached.box, dependencies):
            freed.remove(storage, [record])
            used_folders = set()
        for folder, files in arrays[name].items():
            is_old = max(file.modified for file in files) < before
            if folder not in used_folders and is_old and is_dead(cached.box, None):
                freed.remove(storage, files, folder)
