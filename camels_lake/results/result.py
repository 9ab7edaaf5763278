"""What a statistic returns for one box, in a form that can be stored and read in parts.

xarray is imported where it is used, since the upkeep of a lake reads stored results without it.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from camels_lake.errors import UsageError
from camels_lake.schema.products import ROW
from camels_lake.store.arrays.columns import ColumnReader, ShardedColumn
from camels_lake.store.storage import Storage

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class StoredArray:
    """A large array that stays where it is stored until it is sliced along its first axis."""

    storage: Storage
    column: ShardedColumn  # of `as_numbers`
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.column.shape[:-1] if self.dtype.kind == "U" else self.column.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        numbers = ColumnReader(self.storage, self.column).read(*rows.indices(self.shape[0])[:2])
        return numbers.view(self.dtype)[..., 0] if self.dtype.kind == "U" else numbers


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Return text as code points along one more axis, and numbers as they are."""
    return values[..., None].copy().view(np.uint32) if values.dtype.kind == "U" else values


VariableRole = Literal["data", "coordinate", "index"]


@dataclass(frozen=True)
class ResultVariable:
    dims: tuple[str, ...]
    data: np.ndarray | StoredArray
    attrs: dict[str, Any]
    role: VariableRole

    @property
    def values(self) -> np.ndarray:
        return self.data[:] if isinstance(self.data, StoredArray) else self.data


@dataclass(frozen=True)
class Result:
    variables: dict[str, ResultVariable]
    attrs: dict[str, Any]
    only: str | None  # the variable that is the whole result, unless that is a Dataset
    recipe: str = ""  # in words, for whoever finds it in a cache without the query

    @classmethod
    def of(cls, value: object, name: str) -> "Result":
        """Take in whatever the statistic called `name` returned."""
        if isinstance(value, Result):
            return value
        if (plain := _from_plain_arrays(value, name)) is not None:
            return plain
        import xarray as xr

        only = None
        value = _as_xarray(value, name)
        if isinstance(value, xr.DataArray):
            only = str(name if value.name is None or value.name in value.coords else value.name)
            value = value.to_dataset(name=only)
        variables = {
            str(key): ResultVariable(
                tuple(map(str, variable.dims)),
                _storable_values(variable.values, f"{key} of {name}"),
                dict(variable.attrs),
                "index" if key in value.dims else "coordinate" if key in value.coords else "data",
            )
            for key, variable in value.variables.items()
        }
        return cls(variables, dict(value.attrs), only)

    @classmethod
    def labelled(
        cls,
        values: np.ndarray,
        coords: dict[str, Any],
        dims: Sequence[str],
        name: str,
        attrs: dict[str, Any],
    ) -> "Result":
        """Return what `Result.of` makes of `xr.DataArray` with these arguments, in far less time.

        Building a DataArray takes as long as a statistic of a small box. A coordinate is given as
        (dims, values) or (dims, values, attrs), or as the values along the dimension of its name.
        """
        variables = {}
        for key, given in coords.items():
            over, labels, *about = given if isinstance(given, tuple) else (key, given)
            variables[key] = ResultVariable(
                (over,) if isinstance(over, str) else over,
                np.array(labels),
                dict(*about),
                "index" if key in dims else "coordinate",
            )
        return cls(
            variables | {name: ResultVariable(tuple(dims), values, dict(attrs), "data")}, {}, name
        )

    @classmethod
    def merged(cls, parts: list["Result"]) -> "Result":
        """Results that differ only in their data variables, as one."""
        variables = {name: item for part in parts for name, item in part.variables.items()}
        return replace(parts[0], variables=variables)

    @property
    def nbytes(self) -> int:
        arrays = (variable.data for variable in self.variables.values())
        return sum(math.prod(data.shape) * data.dtype.itemsize for data in arrays)

    def as_dataset(self) -> "xr.Dataset":
        """In memory."""
        import xarray as xr

        items = {name: (v.dims, v.values, v.attrs) for name, v in self.variables.items()}
        labels = [name for name, v in self.variables.items() if v.role != "data"]
        return xr.Dataset(items, attrs=self.attrs).set_coords(labels)

    def as_xarray(self) -> "xr.DataArray | xr.Dataset":
        """Return the result in memory, as a DataArray if it was one."""
        return self.as_dataset()[self.only] if self.only else self.as_dataset()

    def assign_coords(self, **scalars: object) -> "Result":
        """Add scalar coordinates, as xarray's method of this name does."""
        added = {
            k: ResultVariable((), np.array(value), {}, "coordinate") for k, value in scalars.items()
        }
        return replace(self, variables=self.variables | added)

    def with_only(self, name: str) -> "Result":
        """One data variable, with all the coordinates."""
        kept = {key: v for key, v in self.variables.items() if key == name or v.role != "data"}
        return replace(self, variables=kept)

    def with_data(self, data: dict[str, np.ndarray | StoredArray]) -> "Result":
        changed = {name: replace(self.variables[name], data=new) for name, new in data.items()}
        return replace(self, variables=self.variables | changed)


def _from_plain_arrays(value: object, name: str) -> Result | None:
    """Arrays without labels, for which xarray would take longer than a cheap statistic does."""
    if type(value) is np.ndarray:
        arrays, only, words = {name: value}, name, {name: "dim"}
    elif type(value) is dict and all(type(item) is np.ndarray for item in value.values()):
        arrays, only, words = value, None, {key: f"{key}_dim" for key in value}
    else:
        return None
    variables = {}
    for key, array in arrays.items():
        dims = tuple(f"{words[key]}_{axis}" for axis in range(array.ndim))
        variables[str(key)] = ResultVariable(
            dims, _storable_values(array, f"{key} of {name}"), {}, "data"
        )
    return Result(variables, {}, only)


def _as_xarray(value: object, name: str) -> "xr.DataArray | xr.Dataset":
    import pandas as pd
    import xarray as xr

    try:
        match value:
            case xr.DataArray() | xr.Dataset():
                return value
            case pd.DataFrame():
                table = value.reset_index(drop=value.index.names == [None])
                return xr.Dataset({column: (ROW, table[column].to_numpy()) for column in table})
            case dict():
                return _dataset_from_dict(value)
            case pd.Series() | xr.Variable() | np.ndarray():
                return xr.DataArray(value)
            case numbers.Number() | str() | np.generic() | list() | tuple():
                return xr.DataArray(np.asarray(value))
    except ValueError as error:
        raise UsageError(
            f"The parts of what {name} returned do not fit together ({error}). "
            "Return arrays of different lengths in a dict."
        ) from error
    raise UsageError(
        f"{name} returned {type(value).__name__}. A statistic returns a number, an array, "
        "a dict of those, a DataArray, a Dataset or a DataFrame."
    )


def _dataset_from_dict(items: dict[Any, Any]) -> "xr.Dataset":
    """A bare array gets dimensions of its own, since nothing says that it shares any."""
    import xarray as xr

    def labelled(key: object, item: Any) -> Any:
        has_dims = isinstance(item, tuple) and item and isinstance(item[0], str | tuple)
        if has_dims or isinstance(item, xr.DataArray | xr.Variable):
            return item
        values = np.asarray(item)
        return [f"{key}_dim_{axis}" for axis in range(values.ndim)], values

    return xr.Dataset({key: labelled(key, item) for key, item in items.items()})


def _storable_values(values: np.ndarray, what: str) -> np.ndarray:
    """Numbers or text. Python objects are refused, since nothing is ever pickled into a lake."""
    if values.dtype.kind in "OT" and all(isinstance(item, str) for item in values.flat):
        return np.array(values.tolist(), str).reshape(values.shape)
    if values.dtype.kind not in "biufcU":
        raise UsageError(f"{what} holds values of type {values.dtype}, not numbers or text.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)
