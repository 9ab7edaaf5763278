"""Looking after cached results: securing those that outlive their data, and clearing dead ones."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from camels_lake.errors import DamagedLakeError, StorageError
from camels_lake.store.attempts import Freed
from camels_lake.store.cache import (
    LARGE_FOLDER,
    Cache,
    CacheEntry,
    Place,
    Reads,
    box_of,
    entry_key,
    large_folder,
)
from camels_lake.store.columns import ColumnReader
from camels_lake.store.records import read_record
from camels_lake.store.storage import Entry, Storage

_KEY = r"(?P<key>[0-9a-f]{20}-[0-9a-f]{32})"
_ENTRY = re.compile(rf"results/[0-9a-f]{{20}}/{_KEY}\.msgpack")
_ARRAY = re.compile(
    rf"{LARGE_FOLDER}/(interim|final)/{_KEY}-[0-9a-f]{{8}}/((\d+/)?zarr\.json|\d+/c(\.\d+)+)"
)


def _entries_of(storage: Storage, boxes: Iterable[str]) -> Iterator[tuple[str, Entry]]:
    for box in boxes:
        for file in storage.entries(f"results/{box}"):
            if match := _ENTRY.fullmatch(file.key):
                yield match["key"], file


def _read(storage: Storage, key: str) -> CacheEntry | None:
    with suppress(DamagedLakeError):
        return read_record(storage, entry_key(key), CacheEntry)
    return None


def _is_whole(storage: Storage, entry: CacheEntry) -> bool:
    try:
        for column in entry.columns:
            ColumnReader(storage, column).check()
    except DamagedLakeError:
        return False
    return True


def secure_results(
    cache: Cache, boxes: Iterable[str], is_stale: Callable[[str, Reads], bool]
) -> int:
    """Put the boxes' results in the lake and on its disk. Returns how many are past saving."""
    lake, secured, seen = cache.read_from[0], set(), set()
    for storage in cache.read_from:
        for key, file in _entries_of(storage, boxes):
            entry = None if key in secured else _read(storage, key)
            if entry and (entry.interim or is_stale(box_of(key), entry.reads)):
                continue
            seen.add(key)
            if entry is None or not _is_whole(storage, entry):
                continue
            if storage is not lake:
                entry = _copy(cache, storage, key, entry)
            arrays = [found.key for name in entry.folders for found in lake.entries(name)]
            lake.flush([*arrays, file.key])
            secured.add(key)
    return len(seen - secured)


def _copy(cache: Cache, source: Storage, key: str, entry: CacheEntry) -> CacheEntry:
    lake = cache.read_from[0]
    uncapped = Cache(cache.lake_id, (lake,), (Place(lake, math.inf),))
    uncapped.keep(key, entry.result(source), entry.reads)
    copy = _read(lake, key)
    if copy is None or copy.reads != entry.reads or not _is_whole(lake, copy):
        raise StorageError(
            f"Cannot copy a result from {source.location} into {lake.location}, so nothing was "
            "dropped. The lake must be writable, with twice the result's size free."
        )
    return copy


def remove_interim(cache: Cache, boxes: Iterable[str], freed: Freed) -> None:
    """Radii and the like, which are of no use without the particles."""
    for storage in cache.read_from:
        for key, file in list(_entries_of(storage, boxes)):
            entry = _read(storage, key)
            if entry and entry.interim:
                for folder in entry.folders:
                    freed.remove(storage, list(storage.entries(folder)), folder)
                freed.remove(storage, [file])


def remove_dead_results(
    storage: Storage, before: float, is_dead: Callable[[str, Reads | None], bool], freed: Freed
) -> None:
    """Of the files last touched `before` some time: stale results, and the parts of no result.

    `is_dead` is given a box and what its result read, or None for what cannot be served anyway.
    """
    entries: dict[str, Entry] = {}
    arrays: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for file in storage.entries("results"):
        if match := _ENTRY.fullmatch(file.key):
            entries[match["key"]] = file
        elif match := _ARRAY.fullmatch(file.key):
            arrays[match["key"]][large_folder(file.key)].append(file)
    for key in entries.keys() | arrays.keys():
        box, entry = box_of(key), _read(storage, key)
        used = entry.folders if entry else set()
        reads = entry.reads if entry and used <= arrays[key].keys() else None
        if key in entries and entries[key].modified < before and is_dead(box, reads):
            freed.remove(storage, [entries[key]])
            used = set()
        for folder, files in arrays[key].items():
            old = max(file.modified for file in files) < before
            if folder not in used and old and is_dead(box, None):
                freed.remove(storage, files, folder)
