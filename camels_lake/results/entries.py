"""What names a result: its box, and the statistic, version, options and code that made it."""

import posixpath
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numcodecs import blosc

from camels_lake.box.reader import Dependencies
from camels_lake.errors import ResourceError, byte_size
from camels_lake.results.result import (
    ROW,
    Result,
    ResultVariable,
    StoredArray,
    VariableRole,
    as_numbers,
)
from camels_lake.store.arrays.columns import ColumnReader, ShardedColumn, write_column
from camels_lake.store.arrays.zarr_groups import group_metadata, write_zarr_metadata
from camels_lake.store.log import RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage


class ResultKey(msgspec.Struct, frozen=True, dict=True):
    """Equal keys give equal results from equal data.

    Kept results are found by their keys for good, so how one is made must never change.
    """

    statistic: str  # the declared ID, or else the function's name
    version: str
    options: str  # a fingerprint
    code: str  # a fingerprint of a user's code and the data that it reaches; empty for a built-in

    @cached_property
    def digest(self) -> str:
        """The key as 32 hexadecimal digits."""
        return fingerprint([self.statistic, self.version, self.options, self.code])


def box_name(lake_id: str, run: RunKey, snapshot: int) -> str:
    """Return the 20 hexadecimal digits that stand for a box in the names of its results."""
    return fingerprint([lake_id, run, snapshot])[:20]


_LARGE_ARRAY_BYTES = (
    256 << 10
)  # bytes; a larger array is stored as Zarr, in chunks of about this size
_MAX_RECORD_BYTES = 16 << 20  # records do not count against a cache's cap, so they must stay small


class EntryArray(msgspec.Struct):
    """One variable of a result. Its `data` are raw bytes or, if it is large, a column."""

    dims: tuple[str, ...]
    attrs: dict[str, Any]
    role: VariableRole
    dtype: str
    shape: tuple[int, ...]
    data: bytes | ShardedColumn


class ResultEntry(msgspec.Struct):
    """The record of one result."""

    reads: Dependencies
    arrays: dict[str, EntryArray]
    attrs: dict[str, Any]
    only: str | None
    interim: bool  # a step towards other results, such as radii
    recipe: str
    key: ResultKey | None = None  # None for a step, and for a result of format 1

    @classmethod
    def of(
        cls,
        result: Result,
        dependencies: Dependencies,
        columns: dict[str, ShardedColumn],
        key: ResultKey | None,
    ) -> "ResultEntry":
        """Make the record of a result whose large arrays are `columns`. A step has no `key`."""
        arrays = {
            name: EntryArray(
                variable.dims,
                _serialisable_attrs(variable.attrs),
                variable.role,
                variable.data.dtype.str,
                variable.data.shape,
                columns.get(name) or variable.values.tobytes(),
            )
            for name, variable in result.variables.items()
        }
        attrs = _serialisable_attrs(result.attrs)
        return cls(dependencies, arrays, attrs, result.only, key is None, result.recipe, key)

    @property
    def columns(self) -> list[ShardedColumn]:
        """The large arrays."""
        return [
            array.data for array in self.arrays.values() if isinstance(array.data, ShardedColumn)
        ]

    @property
    def folders(self) -> set[str]:
        """The Zarr group of the large arrays, if there are any."""
        return {posixpath.dirname(column.path) for column in self.columns}

    def touch_arrays(self, storage: Storage) -> bool:
        """Return whether the large arrays are still there, and mark them as recently used."""
        return all(storage.touch(column.shard_key(0)) for column in self.columns)

    def check_arrays(self, storage: Storage) -> None:
        """Read every byte of the large arrays. Raises `DamagedLakeError`."""
        for column in self.columns:
            ColumnReader(storage, column).check()

    def result(self, storage: Storage) -> Result:
        """Return the result. Its large arrays are read when they are used, except for labels."""

        def data(array: EntryArray) -> np.ndarray | StoredArray:
            if not isinstance(array.data, ShardedColumn):
                return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
            stored = StoredArray(storage, array.data, np.dtype(array.dtype))
            # Labels are compared at a point where a lost array could not be computed again.
            return stored[:] if _is_label(array) else stored

        variables = {
            name: ResultVariable(array.dims, data(array), array.attrs, array.role)
            for name, array in self.arrays.items()
        }
        return Result(variables, self.attrs, self.only, self.recipe)


def large_arrays(result: Result) -> dict[str, np.ndarray]:
    """Return the arrays of a result that its record cannot hold."""
    arrays = {name: variable.values for name, variable in result.variables.items()}
    small = sum(values.nbytes for values in arrays.values() if values.nbytes <= _LARGE_ARRAY_BYTES)
    limit = _LARGE_ARRAY_BYTES if small <= _MAX_RECORD_BYTES else _MAX_RECORD_BYTES // len(arrays)
    return {
        name: values for name, values in arrays.items() if values.ndim and values.nbytes > limit
    }


def write_arrays(
    storage: Storage, folder: str, result: Result, arrays: dict[str, np.ndarray]
) -> dict[str, ShardedColumn]:
    """Write some arrays of a result as the Zarr group `folder`."""
    columns, nodes = {}, {}
    for number, (name, values) in enumerate(arrays.items()):  # a user's name is no safe path
        if (row := values[:1].nbytes) > blosc.MAX_BUFFERSIZE:
            raise ResourceError(
                f"Each row of {name} takes {byte_size(row)}, and Blosc stores at most "
                f"{byte_size(blosc.MAX_BUFFERSIZE)}. Put a longer dimension first."
            )
        numbers, path = as_numbers(values), f"{folder}/{number}"
        columns[name] = write_column(
            storage, path, len(values), [numbers], max(1, _LARGE_ARRAY_BYTES // row)
        )
        dims = [*result.variables[name].dims, "character"][: numbers.ndim]
        nodes[str(number)] = columns[name].zarr_metadata(dims, {"long_name": name})
    paths = {f"{folder}/{number}": node for number, node in nodes.items()}
    write_zarr_metadata(storage, paths | {folder: group_metadata(nodes, {})})
    return columns


def with_stored_arrays(
    result: Result, storage: Storage, columns: dict[str, ShardedColumn]
) -> Result:
    """Return a result that refers to its stored arrays, so that their memory can be freed."""
    stored = ((name, result.variables[name]) for name in columns)
    return result.with_data(
        {
            name: StoredArray(storage, columns[name], variable.data.dtype)
            for name, variable in stored
            if not _is_label(variable)
        }
    )


def _is_label(array: EntryArray | ResultVariable) -> bool:
    return array.role != "data" and ROW not in array.dims


def _serialisable_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    return msgspec.to_builtins(
        attrs,
        str_keys=True,
        enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
    )
