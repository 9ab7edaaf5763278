"""The tables that the trees of several runs gave, as one Dataset."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import missing_values
from camels_lake.box.trees.histories import LabelledArray, NodeTable
from camels_lake.errors import UsageError
from camels_lake.schema.products import ROW

Parts = list[tuple[np.ndarray, NodeTable]]  # each with the places of its starts among all


def as_grid(parts: Parts, starts: dict[str, LabelledArray], attrs: dict[str, Any]) -> xr.Dataset:
    """Over (row, snapshot), for tables with at most one node of a start at each output."""
    numbers = np.unique(np.concatenate([table.numbers for _, table in parts]))
    shape, dims = (len(starts["start"].values), len(numbers)), (ROW, "snapshot")
    columns = [numbers.searchsorted(table.numbers) for _, table in parts]
    placed = list(zip(parts, columns, strict=True))
    cells = np.concatenate([rows[t.starts] * shape[1] + at[t.outputs] for (rows, t), at in placed])

    def spread(column: LabelledArray, is_coordinate: bool) -> LabelledArray:
        values = column.values
        grid = _empty(values, (shape[0] * shape[1],), is_coordinate)
        grid[cells] = values
        return column._replace(values=grid.reshape(shape + values.shape[1:]))

    times = {
        n: v._replace(values=_empty(v.values, shape, True)) for n, v in parts[0][1].times.items()
    }
    for (rows, table), at in placed:
        for name, column in table.times.items():
            of_run = _empty(column.values, shape[1:], True)
            of_run[at] = column.values
            times[name].values[rows] = of_run
    coords = {n: spread(v, True) for n, v in _joined([t.coords for _, t in parts]).items()}
    variables = {n: spread(v, False) for n, v in _joined([t.variables for _, t in parts]).items()}
    labels = {"snapshot": numbers} | _variables(starts, (ROW,)) | _variables(times | coords, dims)
    return _dataset(variables, dims, labels, attrs)


def as_table(parts: Parts, starts: dict[str, LabelledArray], attrs: dict[str, Any]) -> xr.Dataset:
    """Over `row`, in the order of the starts."""
    owners = np.concatenate([rows[table.starts] for rows, table in parts])
    order = owners.argsort(kind="stable")

    def picked(columns: dict[str, LabelledArray], rows: np.ndarray) -> dict[str, LabelledArray]:
        return {name: c._replace(values=c.values[rows]) for name, c in columns.items()}

    numbers = np.concatenate([table.numbers[table.outputs] for _, table in parts])[order]
    coords = _joined([picked(t.times, t.outputs) | t.coords for _, t in parts])
    labels = _variables(picked(starts, owners[order]) | picked(coords, order), (ROW,))
    variables = picked(_joined([table.variables for _, table in parts]), order)
    return _dataset(variables, (ROW,), {"snapshot": (ROW, numbers)} | labels, attrs)


def _empty(like: np.ndarray, shape: tuple[int, ...], is_coordinate: bool) -> np.ndarray:
    is_flag = is_coordinate and like.dtype == bool
    return np.zeros(shape, bool) if is_flag else missing_values(like, shape)


def _joined(tables: list[dict[str, LabelledArray]]) -> dict[str, LabelledArray]:
    for name, first in tables[0].items():
        forms = {(t[name].values.shape[1:], t[name].label.attrs.get("units")) for t in tables}
        if len(forms) > 1:
            raise UsageError(f"These runs differ in the width or the units of {name}: {forms}.")
        # Signed and unsigned IDs would meet as floats.
        if first.values.dtype.kind in "iu" and len({t[name].values.dtype for t in tables}) > 1:
            for table in (table for table in tables if table[name].values.dtype == np.uint64):
                table[name] = table[name]._replace(values=table[name].values.astype(np.int64))
    return {
        name: first._replace(values=np.concatenate([table[name].values for table in tables]))
        for name, first in tables[0].items()
    }


def _variables(columns: dict[str, LabelledArray], dims: tuple[str, ...]) -> dict[str, Any]:
    return {
        # Told that they are plain arrays, xarray does not search text for dates.
        name: xr.Variable((*dims, *label.dims), values, label.attrs, fastpath=True)
        for name, (values, label) in columns.items()
    }


def _dataset(
    variables: dict[str, LabelledArray], dims: tuple[str, ...], coords: dict[str, Any], attrs: dict
) -> xr.Dataset:
    for column in variables.values():
        for dim, names in column.label.coords.items():
            # Zarr has no type for text of fixed width.
            coords[dim] = xr.Variable(dim, names, encoding={"dtype": object})
    return xr.Dataset(_variables(variables, dims), coords, attrs)
