"""The cache: results that can be computed again, each with the fingerprints of its inputs.

A stale, damaged or evicted entry is a miss. Results whose data was dropped are not cache, and
belong to `kept.py`.
"""

import itertools
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import add_dependencies, inputs_are_current, reader_of
from camels_lake.errors import (
    DamagedLakeError,
    LakeError,
    ResourceError,
    StorageError,
    UsageError,
    is_number,
    short_repr,
)
from camels_lake.results.caching.eviction import CacheLocation, cached_bytes, make_room
from camels_lake.results.caching.layout import CACHE, FOLDER, FORMAT_1, CacheLayout, LargeFolder
from camels_lake.results.entries import (
    ResultEntry,
    ResultKey,
    box_name,
    large_arrays,
    with_stored_arrays,
    write_arrays,
)
from camels_lake.results.result import Result
from camels_lake.runtime.environment import cache_folder
from camels_lake.store.backends.bucket import AccessRefusedError
from camels_lake.store.log import CommitLog
from camels_lake.store.records import encode_record, read_record
from camels_lake.store.storage import Location, Storage, open_storage

if TYPE_CHECKING:
    from camels_lake.box.box import Box

CAP = 200 * 10**9
HOME_CAP = 5 * 10**9

_STEP = "step"  # the name of a step's only variable
_REFUSAL_SECONDS = 60  # seconds, for which a lake that refused a result yields to the next place
_refusals: dict[str, tuple[float, str]] = {}  # by location: until when, and the message


class NotCachedError(ResourceError):
    """No place would take a result."""


@dataclass(frozen=True)
class CachedEntry:
    """A result in a cache, as a listing finds it. `entry` is None if its record is damaged."""

    storage: Storage
    layout: CacheLayout
    box: str
    digest: str
    entry: ResultEntry | None

    def remove(self) -> None:
        """Delete the record, and then the large arrays."""
        self.storage.remove([self.layout.entry_path(self.box, self.digest)])
        for folder in self.entry.folders if self.entry else ():
            if self.layout.large_file.fullmatch(f"{folder}/zarr.json"):  # others write records too
                self.storage.delete(folder)


def read_cached_entry(storage: Storage, layout: CacheLayout, name: tuple[str, str]) -> CachedEntry:
    """Read the record of a box and digest."""
    with suppress(DamagedLakeError):
        entry = read_record(storage, layout.entry_path(*name), ResultEntry)
        return CachedEntry(storage, layout, *name, entry)
    return CachedEntry(storage, layout, *name, None)


@dataclass(frozen=True)
class Cache:
    """The places where the results of one lake are looked for and stored."""

    lake_id: str
    read_from: tuple[Storage, ...] = ()  # the lake first
    write_to: tuple[CacheLocation, ...] = ()  # the first that accepts a result gets it
    stores_steps: bool = False
    has_format1: bool = False  # whether the lake may have results that format 1 stored

    @classmethod
    def of(cls, log: CommitLog, place: Location | bool, cap: float | None) -> "Cache":
        """Return the cache that `open_lake(cache=place, cache_size=cap)` asks for."""
        if cap is not None and not (cap == math.inf or (is_number(cap) and cap >= 0)):
            raise UsageError(f"cache_size is a number of bytes, not {short_repr(cap)}.")
        lake, has_format1 = log.storage, log.marker.first_format == 1
        if place is False:
            return cls(log.lake_id, has_format1=has_format1)
        if place is True:
            defaults = [(lake, CAP), (open_storage(cache_folder()), HOME_CAP)]
        else:
            defaults = [(open_storage(place), CAP)]
        places = tuple(
            CacheLocation(where, usual if cap is None else cap) for where, usual in defaults
        )
        return cls(log.lake_id, (lake, defaults[-1][0]), places, True, has_format1)

    @property
    def layouts(self) -> list[CacheLayout]:
        return [CACHE, FORMAT_1] if self.has_format1 else [CACHE]

    def name_of(self, box: "Box") -> str:
        """Return what stands for a box in the names of its results."""
        reader = reader_of(box)
        return box_name(self.lake_id, reader.run.key, reader.snapshot)

    def find(self, box: "Box", digest: str, layout: CacheLayout = CACHE) -> Result | None:
        """Return a cached result if its inputs are unchanged, and record those in `box`."""
        path = layout.entry_path(self.name_of(box), digest)
        for storage in sorted(self.read_from, key=lambda place: place.is_remote):
            with suppress(DamagedLakeError, StorageError):
                entry = read_record(storage, path, ResultEntry)
                if entry and inputs_are_current(box, entry.reads) and entry.touch_arrays(storage):
                    result = entry.result(storage)
                    add_dependencies(box, entry.reads)
                    return result
        return None

    def store(
        self, box: "Box", key: ResultKey, result: Result, dependencies: Dependencies
    ) -> Result:
        """Cache a result, and return it with its large arrays left in the cache.

        Raises `NotCachedError` if no place takes it.
        """
        return self._store(self.name_of(box), key.digest, key, result, dependencies)

    def find_step(self, box: "Box", digest: str) -> np.ndarray | None:
        """Return a cached step, such as radii, and record its inputs in `box`."""
        with suppress(DamagedLakeError):  # evicted since it was found
            if result := self.find(box, digest):
                return result.variables[_STEP].values
        return None

    def store_step(
        self, box: "Box", digest: str, values: np.ndarray, dependencies: Dependencies
    ) -> None:
        """Cache a step if there is room for it without evicting a final result."""
        if self.stores_steps:
            with suppress(NotCachedError):
                self._store(self.name_of(box), digest, None, Result.of(values, _STEP), dependencies)

    def entries(self, boxes: Iterable[str]) -> Iterator[CachedEntry]:
        """Yield the cached results and steps of the named boxes, current or not."""
        boxes, places = list(boxes), {place.location: place for place in self.read_from}
        for storage, layout in itertools.product(places.values(), self.layouts):
            names = list(layout.list_entries(storage, boxes))
            yield from storage.map_requests(partial(read_cached_entry, storage, layout), names)

    def writable_space(self) -> tuple[str, float]:
        """Return where results would be written, and how many bytes of large ones fit there."""
        probe = f"{FOLDER}/.probe-{secrets.token_hex(4)}"
        for place in self.write_to:
            storage = place.storage
            with suppress(StorageError):
                storage.replace(probe, b"")
                storage.remove([probe])
                return storage.location, min(
                    place.cap, cached_bytes(storage) + storage.free_bytes()
                )
        return "a cache that cannot be written", 0

    def _store(
        self,
        box: str,
        digest: str,
        key: ResultKey | None,
        result: Result,
        dependencies: Dependencies,
    ) -> Result:
        causes = []
        for place in self.write_to:
            location = place.storage.location
            until, message = _refusals.get(location, (0, ""))
            if time.monotonic() < until:
                causes.append(message)
                continue
            try:
                return self._store_in(place, box, digest, key, result, dependencies)
            except ResourceError as error:  # the next place is only for a lake that is read-only
                raise NotCachedError(str(error)) from error
            except (StorageError, DamagedLakeError) as error:
                causes.append(_refusal_message(location, error))
                if isinstance(error, AccessRefusedError) and place is not self.write_to[-1]:
                    _refusals[location] = time.monotonic() + _REFUSAL_SECONDS, causes[-1]
        raise NotCachedError(" ".join(causes))

    def _store_in(
        self,
        place: CacheLocation,
        box: str,
        digest: str,
        key: ResultKey | None,
        result: Result,
        dependencies: Dependencies,
    ) -> Result:
        storage, arrays, columns = place.storage, large_arrays(result), {}
        folder = LargeFolder.new(box, digest, arrays.values(), interim=key is None)
        try:
            if arrays:
                make_room(place, folder, self.read_from[0], self.lake_id)
                columns = write_arrays(storage, folder.path, result, arrays)
            path = CACHE.entry_path(box, digest)
            storage.replace(
                path, encode_record(path, ResultEntry.of(result, dependencies, columns, key))
            )
        except LakeError as error:
            if arrays and not isinstance(error, AccessRefusedError):
                with suppress(StorageError):
                    storage.delete(folder.path)
            raise
        return with_stored_arrays(result, storage, columns)


def _refusal_message(location: str, error: LakeError) -> str:
    """Say why a place refused, without the file's name, so that one warning covers a sweep."""
    reason = getattr(error.__cause__, "strerror", None) or str(error).partition(": ")[2] or error
    return f"The cache at {location} cannot be written: {str(reason).rstrip('.')}."
