"""The cache: results that can be computed again, each with the fingerprints of its inputs.

A stale, damaged or evicted entry is a miss. The cache also stores steps: intermediate arrays, such
as smoothing radii, that several statistics share. Results whose data was dropped are not part of
the cache; see `kept_results`.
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
from camels_lake.results.caching.layout import (
    CACHE,
    FOLDER,
    FORMAT_1,
    CacheLayout,
    LargeFolder,
    layouts_of,
)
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
from camels_lake.store.records import encode_record, fingerprint, read_record
from camels_lake.store.storage import Location, Storage, open_storage

if TYPE_CHECKING:
    from camels_lake.box.box import Box

# The default limits on a cache's large arrays, in bytes. HOME_CAP is for the user's cache folder.
CAP = 200 * 10**9
HOME_CAP = 5 * 10**9

_STEP = "step"  # the name of a step's only variable
_REFUSAL_SECONDS = 60  # how long a location that refused a write is skipped
_refusals: dict[str, tuple[float, str]] = {}  # by location: the end of that time, the message


class NotCachedError(ResourceError):
    """A result could not be written to any of the cache's locations."""


@dataclass(frozen=True)
class CachedEntry:
    """A cached result or step, and where it was found. `entry` is None if its record is damaged."""

    storage: Storage
    layout: CacheLayout
    box: str
    digest: str
    entry: ResultEntry | None

    @property
    def key_digest(self) -> str:
        """The digest by which queries ask for the result. A fixed state stores it under another."""
        return self.entry.key.digest if self.entry and self.entry.key else self.digest

    def remove(self) -> None:
        """Delete this result from the cache: first its record, then its large arrays."""
        self.storage.remove([self.layout.entry_path(self.box, self.digest)])
        for folder in self.entry.folders if self.entry else ():
            # Anyone may have written the record, so only a path of the cache's own is deleted.
            if self.layout.large_file.fullmatch(f"{folder}/zarr.json"):
                self.storage.delete(folder)


def read_cached_entry(storage: Storage, layout: CacheLayout, name: tuple[str, str]) -> CachedEntry:
    """Read the cached record whose `name` is a (box name, digest) pair, as a `CachedEntry`.

    Its `entry` is None if the record is missing or damaged.
    """
    with suppress(DamagedLakeError):
        entry = read_record(storage, layout.entry_path(*name), ResultEntry)
        return CachedEntry(storage, layout, *name, entry)
    return CachedEntry(storage, layout, *name, None)


@dataclass(frozen=True)
class Cache:
    """The locations in which the results of one lake are looked for and stored."""

    lake_id: str
    read_from: tuple[Storage, ...] = ()  # the lake first
    write_to: tuple[CacheLocation, ...] = ()  # a result goes to the first that accepts it
    stores_steps: bool = False
    has_format1: bool = False  # whether the lake may have results that format 1 stored
    fixed_at: int | None = None  # the commit number, if the lake was opened at a fixed state

    @classmethod
    def of(cls, log: CommitLog, location: Location | bool, cap: float | None) -> "Cache":
        """Return the cache that `open_lake(cache=location, cache_size=cap)` asks for.

        True writes to the lake or, failing that, to the user's cache folder. A path or URL writes
        only there, but the lake is read as well. False reads and writes nothing. `cap` is in bytes,
        or None for the default; an invalid one raises `UsageError`.
        """
        if cap is not None and not (cap == math.inf or (is_number(cap) and cap >= 0)):
            raise UsageError(f"cache_size is a number of bytes, not {short_repr(cap)}.")
        lake, has_format1 = log.storage, FORMAT_1 in layouts_of(log)
        if location is False:
            return cls(log.lake_id, has_format1=has_format1)
        if location is True:
            external = open_storage(cache_folder())
            write_to = [CacheLocation(lake, CAP), CacheLocation(external, HOME_CAP)]
        else:
            external = open_storage(location)
            write_to = [CacheLocation(external, CAP)]
        if cap is not None:
            write_to = [CacheLocation(target.storage, cap) for target in write_to]
        return cls(
            log.lake_id,
            (lake, external),
            tuple(write_to),
            stores_steps=True,
            has_format1=has_format1,
            fixed_at=log.last_commit if log.is_fixed else None,
        )

    @classmethod
    def in_lake(cls, log: CommitLog) -> "Cache":
        """Return a cache in the lake alone, without a size limit, as a job uses.

        It stores no steps, since radii are larger than the maps that are made with them.
        """
        unlimited = CacheLocation(log.storage, math.inf)
        return cls(
            log.lake_id, (log.storage,), (unlimited,), has_format1=FORMAT_1 in layouts_of(log)
        )

    @property
    def layouts(self) -> list[CacheLayout]:
        """The file layouts in which this lake's results may be stored."""
        return [CACHE, FORMAT_1] if self.has_format1 else [CACHE]

    def name_of(self, box: "Box") -> str:
        """Return the `box_name` of a box, which identifies it in the file names of its results."""
        reader = reader_of(box)
        return box_name(self.lake_id, reader.run.key, reader.snapshot)

    def _own_digest(self, digest: str) -> str:
        """Return the digest under which a result is stored, given that of its key.

        A fixed state has digests of its own, or its results and the present ones of corrected data
        would keep overwriting each other.
        """
        return digest if self.fixed_at is None else fingerprint([digest, self.fixed_at])

    def find(self, box: "Box", digest: str, layout: CacheLayout = CACHE) -> Result | None:
        """Return the cached result with this key digest, or None if absent, damaged or stale.

        Local caches are searched first. A result that is found is marked as recently used, and its
        inputs are recorded as dependencies of `box`. A fixed state also gets the results of the
        present one, if their inputs are the same.
        """
        name, digests = self.name_of(box), dict.fromkeys([self._own_digest(digest), digest])
        paths = [layout.entry_path(name, each) for each in digests]
        storages = sorted(self.read_from, key=lambda source: source.is_remote)
        for storage, path in itertools.product(storages, paths):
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
        """Cache a result, and return it with its large arrays replaced by references to the cache.

        Raises `NotCachedError` if no location accepts it.
        """
        return self._store(self.name_of(box), key.digest, key, result, dependencies)

    def find_step(self, box: "Box", digest: str) -> np.ndarray | None:
        """Return a cached intermediate array, such as smoothing radii, or None if there is none.

        The inputs of an array that is found are recorded as dependencies of `box`.
        """
        with suppress(DamagedLakeError):  # it may have been evicted since it was found
            if result := self.find(box, digest):
                return result.variables[_STEP].values
        return None

    def store_step(
        self, box: "Box", digest: str, values: np.ndarray, dependencies: Dependencies
    ) -> None:
        """Cache an intermediate array, such as smoothing radii, if `stores_steps` is set.

        Nothing is stored or raised if it cannot be written, or would mean evicting a final result.
        """
        if self.stores_steps:
            with suppress(NotCachedError):
                self._store(self.name_of(box), digest, None, Result.of(values, _STEP), dependencies)

    def entries(self, boxes: Iterable[str]) -> Iterator[CachedEntry]:
        """Yield the cached results and steps of the boxes with these names, even if out of date."""
        boxes, storages = list(boxes), {source.location: source for source in self.read_from}
        for storage, layout in itertools.product(storages.values(), self.layouts):
            names = list(layout.list_entries(storage, boxes))
            yield from storage.map_requests(partial(read_cached_entry, storage, layout), names)

    def writable_space(self) -> tuple[str, float]:
        """Return the location that results would be written to, and its capacity in bytes.

        The capacity is for large arrays, and includes those that are cached already. Each location
        is tested by writing and removing an empty file. If none can be written, the result is a
        phrase that says so, and 0.
        """
        probe = f"{FOLDER}/.probe-{secrets.token_hex(4)}"
        for target in self.write_to:
            storage = target.storage
            with suppress(StorageError):
                storage.replace(probe, b"")
                storage.remove([probe])
                return storage.location, min(
                    target.cap, cached_bytes(storage) + storage.free_bytes()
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
        """Write a result, or a step if `key` is None, to the first location that accepts it.

        Returns the result with its large arrays as references to the cache. Raises `NotCachedError`
        if no location accepts it, or as soon as one is full. A location other than the last that
        denies access is skipped for the next minute.
        """
        causes, digest = [], self._own_digest(digest)
        for target in self.write_to:
            location = target.storage.location
            until, message = _refusals.get(location, (0, ""))
            if time.monotonic() < until:
                causes.append(message)
                continue
            try:
                return self._store_in(target, box, digest, key, result, dependencies)
            # A full cache is final. The next location is only for a lake that is read-only.
            except ResourceError as error:
                raise NotCachedError(str(error)) from error
            except (StorageError, DamagedLakeError) as error:
                causes.append(_refusal_message(location, error))
                if isinstance(error, AccessRefusedError) and target is not self.write_to[-1]:
                    _refusals[location] = time.monotonic() + _REFUSAL_SECONDS, causes[-1]
        raise NotCachedError(" ".join(causes))

    def _store_in(
        self,
        target: CacheLocation,
        box: str,
        digest: str,
        key: ResultKey | None,
        result: Result,
        dependencies: Dependencies,
    ) -> Result:
        """Write a result to one location, evicting others if its large arrays need the space.

        Returns the result with those arrays as references to the cache. After a failure, the arrays
        that were written are deleted if possible.
        """
        storage, arrays, columns = target.storage, large_arrays(result), {}
        folder = LargeFolder.new(box, digest, arrays.values(), interim=key is None)
        try:
            if arrays:
                make_room(target, folder, self.read_from[0], self.lake_id)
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
    """Return a sentence that says why a cache location could not be written.

    It leaves out the file's name, so that one warning covers all the boxes of a sweep.
    """
    reason = getattr(error.__cause__, "strerror", None) or str(error).partition(": ")[2] or error
    return f"The cache at {location} cannot be written: {str(reason).rstrip('.')}."
