"""How a result is identified and stored: its key, its small record and its large arrays.

The record is a MessagePack file. Large arrays go in a Zarr group that the record names.
"""

import posixpath
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numcodecs import blosc

from camels_lake.box.reader import Dependencies
from camels_lake.errors import ResourceError, byte_size
from camels_lake.results.result import (
    Result,
    ResultVariable,
    StoredArray,
    VariableRole,
    as_numbers,
)
from camels_lake.schema.products import ROW
from camels_lake.store.arrays.columns import ColumnReader, ShardedColumn, write_column
from camels_lake.store.arrays.zarr_groups import group_metadata, write_zarr_metadata
from camels_lake.store.log import RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage

# A larger array is stored as Zarr, in chunks of about this size.
_LARGE_ARRAY_BYTES = 256 << 10
# Records do not count against a cache's size limit, so they must stay small.
_MAX_RECORD_BYTES = 16 << 20


class ResultKey(msgspec.Struct, frozen=True, dict=True):
    """The cache key of a result. Equal keys give equal results from equal data.

    Kept results are found by their keys for ever, so the way that a key is made must never change.
    """

    statistic: str  # the declared ID, or else the function's name
    version: str
    options: str  # a fingerprint of the options
    # A fingerprint of a user's code and the data that it refers to. Empty for a built-in.
    code: str

    @cached_property
    def digest(self) -> str:
        """The key as 32 hexadecimal digits."""
        return fingerprint([self.statistic, self.version, self.options, self.code])

    def with_stored_abundances(self) -> "ResultKey":
        """Return the key of the same query's result where it used SIMBA's uncorrected values."""
        options = fingerprint([self.options, "stored abundances"])
        return ResultKey(self.statistic, self.version, options, self.code)


def box_name(lake_id: str, run: RunKey, snapshot: int) -> str:
    """Return the 20 hexadecimal digits that identify a box in the file names of its results."""
    return fingerprint([lake_id, run, snapshot])[:20]


class EntryArray(msgspec.Struct):
    """One variable in a result's record. `data` is its raw bytes or, if large, its Zarr array."""

    dims: tuple[str, ...]
    attrs: dict[str, Any]
    role: VariableRole
    dtype: str
    shape: tuple[int, ...]
    data: bytes | ShardedColumn


class ResultEntry(msgspec.Struct):
    """The stored record of one result: its variables, its cache key and the inputs it depends on.

    The names of the fields are part of the lake's format.
    """

    reads: Dependencies  # the name and fingerprint of each input
    arrays: dict[str, EntryArray]
    attrs: dict[str, Any]
    only: str | None  # `Result.sole_variable`
    interim: bool  # whether it is a step: an intermediate array, such as smoothing radii
    recipe: str  # `Result.description`
    key: ResultKey | None = None  # None for a step, and for a result of format 1

    @classmethod
    def of(
        cls,
        result: Result,
        dependencies: Dependencies,
        columns: dict[str, ShardedColumn],
        key: ResultKey | None,
    ) -> "ResultEntry":
        """Return the record of a result whose large arrays have been written as `columns`.

        `key` is None for a step.
        """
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
        return cls(
            dependencies, arrays, attrs, result.sole_variable, key is None, result.description, key
        )

    @property
    def columns(self) -> list[ShardedColumn]:
        """The Zarr arrays that store the result's large variables."""
        return [
            array.data for array in self.arrays.values() if isinstance(array.data, ShardedColumn)
        ]

    @property
    def folders(self) -> set[str]:
        """The path of the large arrays' Zarr group, in a set that is empty if there are none."""
        return {posixpath.dirname(column.path) for column in self.columns}

    def touch_arrays(self, storage: Storage) -> bool:
        """Mark the large arrays as recently used, and return whether they all still exist."""
        return all(storage.touch(column.shard_key(0)) for column in self.columns)

    def check_arrays(self, storage: Storage) -> None:
        """Read every byte of the large arrays, and raise `DamagedLakeError` if any is damaged."""
        for column in self.columns:
            ColumnReader(storage, column).check()

    def result(self, storage: Storage) -> Result:
        """Return the recorded result. Its large arrays, except labels, are read only when used."""

        def data(array: EntryArray) -> np.ndarray | StoredArray:
            """Return one variable's array or, if large and not a label, a lazy `StoredArray`."""
            if not isinstance(array.data, ShardedColumn):
                return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
            stored = StoredArray(storage, array.data, np.dtype(array.dtype))
            # Labels are read now: when they are compared, a lost array cannot be recomputed.
            return stored[:] if _is_label(array) else stored

        variables = {
            name: ResultVariable(array.dims, data(array), array.attrs, array.role)
            for name, array in self.arrays.items()
        }
        return Result(variables, self.attrs, self.only, self.recipe)


def large_arrays(result: Result) -> dict[str, np.ndarray]:
    """Return, by name, the arrays of a result that are too large to go in its record.

    These are the arrays of more than 256 KiB. The threshold is lower if the others would add up to
    more than 16 MiB. Scalars are never included.
    """
    arrays = {name: variable.values for name, variable in result.variables.items()}
    small_bytes = sum(
        values.nbytes for values in arrays.values() if values.nbytes <= _LARGE_ARRAY_BYTES
    )
    limit = (
        _LARGE_ARRAY_BYTES if small_bytes <= _MAX_RECORD_BYTES else _MAX_RECORD_BYTES // len(arrays)
    )
    return {
        name: values for name, values in arrays.items() if values.ndim and values.nbytes > limit
    }


def write_arrays(
    storage: Storage, folder: str, result: Result, arrays: dict[str, np.ndarray]
) -> dict[str, ShardedColumn]:
    """Write a result's large `arrays` as the Zarr group `folder`, and return their columns.

    The columns are returned by variable name. Raises `ResourceError` if one row of an array is too
    large for Blosc to compress.
    """
    columns, nodes = {}, {}
    # The arrays are numbered, because a name that a user chose may not be safe in a path.
    for number, (name, values) in enumerate(arrays.items()):
        if (row_bytes := values[:1].nbytes) > blosc.MAX_BUFFERSIZE:
            raise ResourceError(
                f"Each row of {name} takes {byte_size(row_bytes)}, and Blosc stores at most "
                f"{byte_size(blosc.MAX_BUFFERSIZE)}. Put a longer dimension first."
            )
        numbers, path = as_numbers(values), f"{folder}/{number}"
        columns[name] = write_column(
            storage, path, len(values), [numbers], max(1, _LARGE_ARRAY_BYTES // row_bytes)
        )
        dims = [*result.variables[name].dims, "character"][: numbers.ndim]
        nodes[str(number)] = columns[name].zarr_metadata(dims, {"long_name": name})
    paths = {f"{folder}/{number}": node for number, node in nodes.items()}
    write_zarr_metadata(storage, paths | {folder: group_metadata(nodes, {})})
    return columns


def with_stored_arrays(
    result: Result, storage: Storage, columns: dict[str, ShardedColumn]
) -> Result:
    """Return the result with references to `columns` instead of large arrays, to free memory.

    Labels stay in memory, even if they are large.
    """
    stored = ((name, result.variables[name]) for name in columns)
    return result.with_data(
        {
            name: StoredArray(storage, columns[name], variable.data.dtype)
            for name, variable in stored
            if not _is_label(variable)
        }
    )


def _is_label(array: EntryArray | ResultVariable) -> bool:
    """Return whether a variable is a coordinate that is not a column of a table."""
    return array.role != "data" and ROW not in array.dims


def _serialisable_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Return attributes as plain Python values: arrays become lists, and unknown objects text."""
    return msgspec.to_builtins(
        attrs,
        str_keys=True,
        enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
    )
