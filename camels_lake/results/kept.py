"""Looking after cached results: securing those that outlive their data, and clearing dead ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from camels_lake.box.snapshot import Dependencies
from camels_lake.errors import DamagedLakeError
from camels_lake.results.cache import Cache
from camels_lake.results.cache_layout import (
    ENTRY_FILE,
    FOLDER,
    LARGE,
    LARGE_FILE,
    LargeFolder,
    entry_path,
)
from camels_lake.results.entries import ResultEntry
from camels_lake.results.eviction import Place
from camels_lake.store.attempts import Freed
from camels_lake.store.records import read_record
from camels_lake.store.storage import Entry, Storage


def secure_results(
    cache: Cache, boxes: Iterable[str], is_stale: Callable[[str, Dependencies], bool]
) -> int:
    """Put the boxes' results in the lake and on its disk. Returns how many are past saving."""
    lake, lost = cache.read_from[0], 0
    uncapped = Cache(cache.lake_id, (lake,), (Place(lake, math.inf),))
    for found in cache.entries(boxes):
        if (entry := found.entry) and (entry.interim or is_stale(found.box, entry.reads)):
            continue
        try:
            if entry is None:
                raise DamagedLakeError
            entry.check_arrays(found.storage)
        except DamagedLakeError:
            lost += 1
            found.remove()
            continue
        if found.storage is not lake:
            result = entry.result(found.storage)
            uncapped._store(found.box, found.digest, entry.key, result, entry.reads)
    return lost


def remove_interim(cache: Cache, boxes: Iterable[str]) -> None:
    """Radii and the like, which are of no use without the particles."""
    for found in cache.entries(boxes):
        if found.entry and found.entry.interim:
            found.remove()


def remove_dead_results(
    storage: Storage,
    before: float,
    is_dead: Callable[[str, Dependencies | None], bool],
    freed: Freed,
) -> None:
    """Of the files last touched `before` some time: stale results, and the parts of no result.

    `is_dead` is given a box and what its result read, or None for what cannot be served anyway.
    """
    records: dict[tuple[str, str], Entry] = {}
    arrays: dict[tuple[str, str], dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for file in storage.entries(FOLDER):
        if match := ENTRY_FILE.fullmatch(file.key):
            records[match["box"], match["digest"]] = file
        elif (match := LARGE_FILE.fullmatch(file.key)) and (
            large := LargeFolder.named(match["folder"])
        ):
            arrays[large.box, large.digest][f"{LARGE}/{match['folder']}"].append(file)

    def read(name: tuple[str, str]) -> ResultEntry | None:
        with suppress(DamagedLakeError):
            return read_record(storage, entry_path(*name), ResultEntry)
        return None

    names = list(records.keys() | arrays.keys())
    for name, entry in zip(names, storage.each(read, names), strict=True):
        used = entry.folders if entry else set()
        # A listing does not follow links, such as one that puts the arrays on another disk.
        held = entry and (used <= arrays[name].keys() or entry.is_held_by(storage))
        reads = entry.reads if entry and held else None
        if name in records and records[name].modified < before and is_dead(name[0], reads):
            freed.remove(storage, [records[name]])
            used = set()
        for folder, files in arrays[name].items():
            old = max(file.modified for file in files) < before
            if folder not in used and old and is_dead(name[0], None):
                freed.remove(storage, files, folder)
