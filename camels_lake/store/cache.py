"""Computed results, kept with the fingerprints of everything that was read to compute them.

A cache is never trusted: a stale, damaged or evicted entry is a miss, and a place that cannot be
written is passed over. The results of a box whose data was dropped are never evicted.
"""

import numbers
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import platformdirs
from numcodecs import blosc

from camels_lake.errors import DamagedLakeError, StorageError, UsageError
from camels_lake.store.columns import Column, write_column
from camels_lake.store.groups import group, write_nodes
from camels_lake.store.log import Log
from camels_lake.store.records import read_record, seal
from camels_lake.store.reliance import irreplaceable
from camels_lake.store.results import ROW, Result, Role, StoredArray, Variable
from camels_lake.store.storage import Location, Storage, open_storage

CAP = 200 * 10**9
HOME_CAP = 5 * 10**9
_LARGE = 256 << 10  # an array of more bytes is stored as Zarr, and counts against the cap
_LARGEST_ENTRY = 16 << 20  # entries do not count against it, so they must stay small
LARGE_FOLDER = "results/large"

Reads = dict[str, str]

# Bytes that this process may add to each place before it looks at what is there again.
_allowance: dict[tuple[str, float], float] = defaultdict(float)


class _Array(msgspec.Struct):
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    role: Role
    dtype: str
    shape: tuple[int, ...]
    data: bytes | Column


class CacheEntry(msgspec.Struct):
    reads: Reads
    arrays: dict[str, _Array]
    attrs: dict[str, Any]
    only: str | None
    interim: bool

    @property
    def columns(self) -> list[Column]:
        return [array.data for array in self.arrays.values() if isinstance(array.data, Column)]

    @property
    def folders(self) -> set[str]:
        return {large_folder(column.path) for column in self.columns}

    def result(self, storage: Storage) -> Result:
        def data(array: _Array) -> np.ndarray | StoredArray:
            if isinstance(array.data, Column):
                return StoredArray(storage, array.data)
            return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()

        variables = {
            name: Variable(a.dims, data(a), a.attrs, a.role) for name, a in self.arrays.items()
        }
        return Result(variables, self.attrs, self.only)


@dataclass(frozen=True)
class Place:
    storage: Storage
    cap: float


@dataclass(frozen=True)
class Cache:
    lake_id: str
    read_from: tuple[Storage, ...] = ()  # the lake first
    write_to: tuple[Place, ...] = ()  # the first that accepts a result gets it

    @classmethod
    def of(cls, lake: Storage, lake_id: str, place: Location | bool, cap: float | None) -> "Cache":
        """The cache that `open_lake(cache=place, cache_size=cap)` asks for."""
        if cap is not None and not (isinstance(cap, numbers.Real) and float(cap) >= 0):
            raise UsageError(f"cache_size is a number of bytes, not {cap!r}.")
        if place is False:
            return cls(lake_id)
        if place is True:
            home = open_storage(platformdirs.user_cache_path("camels_lake"))
            defaults = [(lake, CAP), (home, HOME_CAP)]
        else:
            defaults = [(open_storage(place), CAP)]
        places = tuple(Place(where, usual if cap is None else cap) for where, usual in defaults)
        return cls(lake_id, (lake, defaults[-1][0]), places)

    def find(self, key: str, is_current: Callable[[Reads], bool]) -> tuple[Result, Reads] | None:
        for storage in self.read_from:
            with suppress(DamagedLakeError, StorageError):
                entry = read_record(storage, entry_key(key), CacheEntry)
                if entry and is_current(entry.reads) and _touch(storage, entry):
                    return entry.result(storage), entry.reads
        return None

    def keep(self, key: str, result: Result, reads: Reads, *, interim: bool = False) -> Result:
        """Store a result, and return it with its large arrays left in the store.

        A key is the box's name, a hyphen and the recipe.
        An `interim` result is only a step towards others, and is the first to be evicted.
        """
        inline = (v.values.nbytes for v in result.variables.values() if not _is_large(v))
        if sum(inline) > _LARGEST_ENTRY:
            return result
        for place in self.write_to:
            folder = f"{LARGE_FOLDER}/{'interim' if interim else 'final'}/{key}-"
            folder += secrets.token_hex(4)
            try:
                columns = _write_large(place, folder, result, interim, self._spared)
                if columns is None:
                    return result
                entry = _entry(result, reads, columns, interim)
                place.storage.replace(entry_key(key), seal(entry_key(key), entry))
            except (StorageError, DamagedLakeError):
                with suppress(StorageError):
                    place.storage.delete(folder)
            else:
                stored = {name: StoredArray(place.storage, c) for name, c in columns.items()}
                return result.with_data(dict(stored))
        return result

    def room(self) -> tuple[str, float]:
        """Where results would be written, and how many bytes of large ones can stay there."""
        probe = f"results/.probe-{secrets.token_hex(4)}"
        for place in self.write_to:
            storage = place.storage
            with suppress(StorageError):
                storage.replace(probe, b"")
                storage.remove([probe])
                held = sum(entry.size for entry in storage.entries(LARGE_FOLDER))
                return storage.location, min(place.cap, held + storage.free_bytes())
        return "a cache that cannot be written", 0

    def _spared(self) -> set[str]:
        """As the lake is now: a box may have been dropped since it was opened."""
        log = Log.find(self.read_from[0])
        return irreplaceable(log) if log else set()


def box_of(key: str) -> str:
    return key.partition("-")[0]


def entry_key(key: str) -> str:
    return f"results/{box_of(key)}/{key}.msgpack"


def large_folder(file: str) -> str:
    """The Zarr group that holds this file of a large array."""
    return "/".join(file.split("/")[:4])


def _touch(storage: Storage, entry: CacheEntry) -> bool:
    return all(storage.touch(column.shard_key(0)) for column in entry.columns)


def _entry(result: Result, reads: Reads, columns: dict[str, Column], interim: bool) -> CacheEntry:
    def plain(attrs: dict[str, Any]) -> dict[str, Any]:
        return msgspec.to_builtins(
            attrs,
            str_keys=True,
            enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
        )

    arrays = {
        name: _Array(
            v.dims,
            plain(v.attrs),
            v.role,
            v.data.dtype.str,
            v.data.shape,
            columns.get(name) or v.values.tobytes(),
        )
        for name, v in result.variables.items()
    }
    return CacheEntry(reads, arrays, plain(result.attrs), result.only, interim)


def _is_large(variable: Variable) -> bool:
    # Labels stay in the entry: they are compared before anything could be computed again.
    label = variable.role != "data" and ROW not in variable.dims
    return not label and variable.data.dtype.kind in "biuf" and variable.values.nbytes > _LARGE


def _write_large(
    place: Place, folder: str, result: Result, interim: bool, spared: Callable[[], set[str]]
) -> dict[str, Column] | None:
    """Write the large arrays as a Zarr group. None if there is no room for them."""
    large = {name: v.values for name, v in result.variables.items() if _is_large(v)}
    if not large:
        return {}
    if any(values[:1].nbytes > blosc.MAX_BUFFERSIZE for values in large.values()):
        return None
    if not _make_room(place, sum(values.nbytes for values in large.values()), interim, spared):
        return None
    columns, nodes = {}, {}
    for number, (name, values) in enumerate(large.items()):  # a user's name is no path
        path, rows = f"{folder}/{number}", max(1, _LARGE // values[:1].nbytes)
        columns[name] = write_column(place.storage, path, len(values), [values], rows)
        dims = list(result.variables[name].dims)
        nodes[str(number)] = columns[name].zarr_metadata(dims, {"long_name": name})
    paths = {f"{folder}/{number}": node for number, node in nodes.items()}
    write_nodes(place.storage, paths | {folder: group(nodes, {})})
    return columns


def _make_room(place: Place, size: int, interim: bool, spared: Callable[[], set[str]]) -> bool:
    """Evict interim results, then the least recently used, until `size` more bytes fit.

    The final results of `spared` boxes neither go nor count against the cap.
    """
    storage, account = place.storage, (place.storage.location, place.cap)
    if size > _allowance[account]:
        sizes: dict[str, int] = defaultdict(int)
        used: dict[str, float] = defaultdict(float)
        for entry in storage.entries(LARGE_FOLDER):
            folder = large_folder(entry.key)
            sizes[folder] += entry.size
            used[folder] = max(used[folder], entry.modified)
        free = storage.free_bytes() / 2
        if min(place.cap - sum(sizes.values()), free) < size:
            boxes = spared()
            for folder in list(sizes):
                if box_of(folder.removeprefix(f"{LARGE_FOLDER}/final/")) in boxes:
                    del sizes[folder]
        order = sorted(sizes, key=lambda folder: ("/final/" in folder, used[folder]))
        order = [folder for folder in order if not interim or "/interim/" in folder]
        room = min(place.cap - sum(sizes.values()), free)
        if room + sum(sizes[folder] for folder in order) < size:
            return False
        while room < size:
            storage.delete(order[0])
            room += sizes[order.pop(0)]
        _allowance[account] = size + min(room - size, place.cap / 100)
    _allowance[account] -= size
    return True
