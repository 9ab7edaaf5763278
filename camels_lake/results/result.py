"""The result of a statistic for one box, in a form that can be stored and read in parts.

xarray is imported only where it is used, because `verify`, `gc` and `drop` read stored results
without it.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from camels_lake.errors import UsageError
from camels_lake.runtime.text_encoding import encode_text
from camels_lake.schema.products import ROW
from camels_lake.store.arrays.columns import ColumnReader, ShardedColumn
from camels_lake.store.storage import Storage

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class StoredArray:
    """A large array of a result, which is read from storage only when its first axis is sliced."""

    storage: Storage
    column: ShardedColumn  # holds the values as `as_numbers` returns them
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array, without the extra axis along which text is stored."""
        return self.column.shape[:-1] if self.dtype.kind == "U" else self.column.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Read and return a range of rows from storage. The slice's step is ignored."""
        numbers = ColumnReader(self.storage, self.column).read(*rows.indices(self.shape[0])[:2])
        return numbers.view(self.dtype)[..., 0] if self.dtype.kind == "U" else numbers


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Return a text array as its code points, along a new last axis. Other arrays are unchanged."""
    return values[..., None].copy().view(np.uint32) if values.dtype.kind == "U" else values


VariableRole = Literal["data", "coordinate", "index"]


@dataclass(frozen=True)
class ResultVariable:
    """One array of a result, with its dimension names, attributes and role.

    The role is "data", "index" for the labels of a dimension, or "coordinate" for other labels.
    """

    dims: tuple[str, ...]
    data: np.ndarray | StoredArray
    attrs: dict[str, Any]
    role: VariableRole

    @property
    def values(self) -> np.ndarray:
        """The whole array in memory, read from storage if necessary."""
        return self.data[:] if isinstance(self.data, StoredArray) else self.data


@dataclass(frozen=True)
class Result:
    """What a statistic returned for one box: a light counterpart of `xr.Dataset`."""

    variables: dict[str, ResultVariable]
    attrs: dict[str, Any]
    # The name of the one data variable, if the statistic returned a single array or number.
    sole_variable: str | None
    # The call that made it, as text, for a reader who finds it stored without the query.
    description: str = ""

    @classmethod
    def of(cls, value: object, name: str) -> "Result":
        """Convert what the statistic called `name` returned to a `Result`.

        That may be a number, text, an array, a dict of those, or an xarray or pandas object; a
        DataFrame becomes a table over `row`. Anything else raises `UsageError`. A single unnamed
        value is named `name`.
        """
        if isinstance(value, Result):
            return value
        if (plain := _from_plain_arrays(value, name)) is not None:
            return plain
        import xarray as xr

        sole_variable = None
        value = _as_xarray(value, name)
        # What comes of another query has that one's suite and volume, and the sweep has its own.
        labels = [value.coords[key] for key in ("suite", "volume") if key in value.coords]
        if inherited := [c.name for c in labels if not c.ndim and c.dtype.kind in "UO"]:
            value = value.drop_vars(inherited)
        if isinstance(value, xr.DataArray):
            has_usable_name = value.name is not None and value.name not in value.coords
            sole_variable = str(value.name if has_usable_name else name)
            value = value.to_dataset(name=sole_variable)
        variables = {
            str(key): ResultVariable(
                tuple(map(str, variable.dims)),
                _storable_values(variable.values, f"{key} of {name}"),
                dict(variable.attrs),
                _role_in(value, key),
            )
            for key, variable in value.variables.items()
        }
        return cls(variables, dict(value.attrs), sole_variable)

    @classmethod
    def labelled(
        cls,
        values: np.ndarray,
        coords: dict[str, Any],
        dims: Sequence[str],
        name: str,
        attrs: dict[str, Any],
    ) -> "Result":
        """Return the `Result` of `xr.DataArray(values, coords, dims, name, attrs)`, but far faster.

        Building a DataArray takes as long as a statistic of a small box. A coordinate is given as
        (dims, values) or (dims, values, attrs), or as the values along the dimension of its name.
        """
        variables = {}
        for key, coordinate in coords.items():
            as_tuple = coordinate if isinstance(coordinate, tuple) else (key, coordinate)
            label_dims, labels, *label_attrs = as_tuple
            variables[key] = ResultVariable(
                (label_dims,) if isinstance(label_dims, str) else label_dims,
                np.array(labels),
                dict(*label_attrs),
                "index" if key in dims else "coordinate",
            )
        return cls(
            variables | {name: ResultVariable(tuple(dims), values, dict(attrs), "data")}, {}, name
        )

    @classmethod
    def merged(cls, parts: list["Result"]) -> "Result":
        """Return one result with the variables of all `parts`, which differ only in their data.

        The attributes and description are those of the first part.
        """
        variables = {name: item for part in parts for name, item in part.variables.items()}
        return replace(parts[0], variables=variables)

    @property
    def nbytes(self) -> int:
        """The size of all the variables in memory, in bytes, including those not yet read."""
        arrays = (variable.data for variable in self.variables.values())
        return sum(math.prod(data.shape) * data.dtype.itemsize for data in arrays)

    def as_dataset(self) -> "xr.Dataset":
        """Return the result as a Dataset in memory."""
        import xarray as xr

        items = {name: (v.dims, v.values, v.attrs) for name, v in self.variables.items()}
        labels = [name for name, v in self.variables.items() if v.role != "data"]
        return encode_text(xr.Dataset(items, attrs=self.attrs).set_coords(labels))

    def as_xarray(self) -> "xr.DataArray | xr.Dataset":
        """Return the result in memory: a DataArray if it has a sole variable, else a Dataset."""
        return self.as_dataset()[self.sole_variable] if self.sole_variable else self.as_dataset()

    def assign_coords(self, **scalars: object) -> "Result":
        """Return a copy with these scalar coordinates added, as xarray's `assign_coords` does."""
        added = {
            k: ResultVariable((), np.array(value), {}, "coordinate") for k, value in scalars.items()
        }
        return replace(self, variables=self.variables | added)

    def with_only(self, name: str) -> "Result":
        """Return a copy with only the data variable `name`, and all the coordinates."""
        kept = {key: v for key, v in self.variables.items() if key == name or v.role != "data"}
        return replace(self, variables=kept)

    def with_data(self, data: dict[str, np.ndarray | StoredArray]) -> "Result":
        """Return a copy in which the named variables have these arrays instead of their own."""
        changed = {name: replace(self.variables[name], data=new) for name, new in data.items()}
        return replace(self, variables=self.variables | changed)


def _role_in(dataset: "xr.Dataset", name: object) -> VariableRole:
    """Return whether a Dataset's variable is an index, another coordinate, or data."""
    if name in dataset.dims:
        return "index"
    return "coordinate" if name in dataset.coords else "data"


def _from_plain_arrays(value: object, name: str) -> Result | None:
    """Return the `Result` of a NumPy array or a dict of arrays, or None for any other value.

    This avoids xarray, which would take longer than a cheap statistic does.
    """
    if type(value) is np.ndarray:
        arrays, sole_variable, dim_prefixes = {name: value}, name, {name: "dim"}
    elif type(value) is dict and all(type(item) is np.ndarray for item in value.values()):
        arrays, sole_variable, dim_prefixes = value, None, {key: f"{key}_dim" for key in value}
    else:
        return None
    variables = {}
    for key, array in arrays.items():
        dims = tuple(f"{dim_prefixes[key]}_{axis}" for axis in range(array.ndim))
        variables[str(key)] = ResultVariable(
            dims, _storable_values(array, f"{key} of {name}"), {}, "data"
        )
    return Result(variables, {}, sole_variable)


def _as_xarray(value: object, name: str) -> "xr.DataArray | xr.Dataset":
    """Convert what the statistic `name` returned to xarray, or raise `UsageError`."""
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
    """Return a dict's items as a Dataset, giving each unlabelled array dimensions of its own.

    Nothing says that such an array shares a dimension with another, even if their lengths agree.
    """
    import xarray as xr

    def with_dims(key: object, item: Any) -> Any:
        """Return an item unchanged if it names its dimensions, and else as (dims, array).

        The new dimensions are named `KEY_dim_0`, `KEY_dim_1` and so on.
        """
        has_dims = isinstance(item, tuple) and item and isinstance(item[0], str | tuple)
        if has_dims or isinstance(item, xr.DataArray | xr.Variable):
            return item
        values = np.asarray(item)
        return [f"{key}_dim_{axis}" for axis in range(values.ndim)], values

    return xr.Dataset({key: with_dims(key, item) for key, item in items.items()})


def _storable_values(values: np.ndarray, label: str) -> np.ndarray:
    """Return an array as native numbers or fixed-width text, or raise `UsageError`.

    Other Python objects are refused, since nothing is ever pickled into a lake.
    """
    if values.dtype.kind in "OT" and all(isinstance(item, str) for item in values.flat):
        return np.array(values.tolist(), str).reshape(values.shape)
    if values.dtype.kind not in "biufcU":
        raise UsageError(f"{label} holds values of type {values.dtype}, not numbers or text.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)
