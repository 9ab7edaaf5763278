"""Clearing a cache of stale results, and of the parts of no result."""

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
    """Remove what is dead among the files that were last touched `before` some time.

    `is_dead` is given a box and what its result read, or None for what cannot be served anyway.
    """
    records: dict[tuple[str, str], FileEntry] = {}
    arrays: dict[tuple[str, str], dict[str, list[FileEntry]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for file in storage.entries(layout.folder):
        if match := layout.entry_file.fullmatch(file.key):
            records[match["box"], match["digest"]] = file
        elif match := layout.large_file.fullmatch(file.key):
            arrays[match["box"], match["digest"]][match["folder"]].append(file)

    names = list(records.keys() | arrays.keys())
    for found in storage.map_requests(partial(read_cached_entry, storage, layout), names):
        name, entry = (found.box, found.digest), found.entry
        used = entry.folders if entry else set()
        # A listing does not follow links, such as one that puts the arrays on another disk.
        held = entry and (used <= arrays[name].keys() or entry.touch_arrays(storage))
        reads = entry.reads if entry and held and (layout is CACHE or not entry.interim) else None
        if name in records and records[name].modified < before and is_dead(found.box, reads):
            freed.remove(storage, [records[name]])
            used = set()
        for folder, files in arrays[name].items():
            old = max(file.modified for file in files) < before
            if folder not in used and old and is_dead(found.box, None):
                freed.remove(storage, files, folder)
