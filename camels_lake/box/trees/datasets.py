"""Combine the tables from the trees of several runs into one Dataset."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import missing_values
from camels_lake.box.trees.histories import LabelledArray, NodeTable
from camels_lake.errors import UsageError
from camels_lake.schema.products import ROW

# Each run's table, preceded by the indices of that run's starts among all starts.
Parts = list[tuple[np.ndarray, NodeTable]]


def as_grid(parts: Parts, starts: dict[str, LabelledArray], attrs: dict[str, Any]) -> xr.Dataset:
    """Return the tables as a Dataset over (row, snapshot), with a row for each start.

    Each start must have at most one node at each output. `starts` has the starts' coordinates.
    """
    tables = [table for _, table in parts]
    numbers = np.unique(np.concatenate([table.numbers for table in tables]))
    shape, dims = (len(starts["start"].values), len(numbers)), (ROW, "snapshot")
    times = {
        name: column._replace(values=_placeholders(column.values, shape, True))
        for name, column in tables[0].times.items()
    }
    cells_by_run = []
    for rows, table in parts:
        grid_columns = numbers.searchsorted(table.numbers)
        cells_by_run.append(rows[table.starts] * shape[1] + grid_columns[table.outputs])
        for name, column in table.times.items():
            run_times = _placeholders(column.values, shape[1:], True)
            run_times[grid_columns] = column.values
            times[name].values[rows] = run_times
    cells = np.concatenate(cells_by_run)  # the index of each node in the flattened grid

    def on_grid(
        columns_by_run: list[dict[str, LabelledArray]], is_coordinate: bool
    ) -> dict[str, LabelledArray]:
        """Return the runs' columns over (row, snapshot), with placeholders for absent nodes."""
        grids = {}
        for name, (values, label) in _concatenate_columns(columns_by_run).items():
            grid = _placeholders(values, (shape[0] * shape[1],), is_coordinate)
            grid[cells] = values
            grids[name] = LabelledArray(grid.reshape(shape + values.shape[1:]), label)
        return grids

    coords = on_grid([table.coords for table in tables], is_coordinate=True)
    variables = on_grid([table.variables for table in tables], is_coordinate=False)
    labels = {"snapshot": numbers} | _as_variables(starts, (ROW,))
    return _as_dataset(variables, dims, labels | _as_variables(times | coords, dims), attrs)


def as_table(parts: Parts, starts: dict[str, LabelledArray], attrs: dict[str, Any]) -> xr.Dataset:
    """Return the tables as a Dataset over `row`, with a row for each node, in the starts' order."""
    start_of_row = np.concatenate([rows[table.starts] for rows, table in parts])
    order = start_of_row.argsort(kind="stable")

    def take_rows(columns: dict[str, LabelledArray], rows: np.ndarray) -> dict[str, LabelledArray]:
        """Return the same columns with only the given rows, in that order."""
        return {
            name: column._replace(values=column.values[rows]) for name, column in columns.items()
        }

    numbers = np.concatenate([table.numbers[table.outputs] for _, table in parts])[order]
    coords = _concatenate_columns(
        [take_rows(table.times, table.outputs) | table.coords for _, table in parts]
    )
    labels = _as_variables(
        take_rows(starts, start_of_row[order]) | take_rows(coords, order), (ROW,)
    )
    variables = take_rows(_concatenate_columns([table.variables for _, table in parts]), order)
    return _as_dataset(variables, (ROW,), {"snapshot": (ROW, numbers)} | labels, attrs)


def _placeholders(like: np.ndarray, shape: tuple[int, ...], is_coordinate: bool) -> np.ndarray:
    """Return an array of NaN, -1 or (for a boolean coordinate) False, for values like `like`."""
    is_flag = is_coordinate and like.dtype == bool
    return np.zeros(shape, bool) if is_flag else missing_values(like, shape)


def _concatenate_columns(tables: list[dict[str, LabelledArray]]) -> dict[str, LabelledArray]:
    """Return each column joined over the runs. Raise a UsageError if its width or unit varies.

    If the runs differ in an integer column's dtype, uint64 values are first replaced by int64 ones,
    in `tables` itself.
    """
    for name, first in tables[0].items():
        columns = [table[name] for table in tables]
        forms = {(values.shape[1:], label.attrs.get("units")) for values, label in columns}
        if len(forms) > 1:
            raise UsageError(f"These runs differ in the width or the units of {name}: {forms}.")
        # NumPy would concatenate signed and unsigned 64-bit IDs as floats, and round them.
        if first.values.dtype.kind in "iu" and len({values.dtype for values, _ in columns}) > 1:
            for table, (values, label) in zip(tables, columns, strict=True):
                if values.dtype == np.uint64:
                    table[name] = LabelledArray(values.astype(np.int64), label)
    return {
        name: first._replace(values=np.concatenate([table[name].values for table in tables]))
        for name, first in tables[0].items()
    }


def _as_variables(columns: dict[str, LabelledArray], dims: tuple[str, ...]) -> dict[str, Any]:
    """Return columns as xarray variables over `dims` and their own components."""
    return {
        # `fastpath` says that these are plain arrays, so xarray does not search text for dates.
        name: xr.Variable((*dims, *label.dims), values, label.attrs, fastpath=True)
        for name, (values, label) in columns.items()
    }


def _as_dataset(
    variables: dict[str, LabelledArray], dims: tuple[str, ...], coords: dict[str, Any], attrs: dict
) -> xr.Dataset:
    """Return columns as a Dataset, adding the names of their components to `coords`."""
    for column in variables.values():
        for dim, names in column.label.coords.items():
            coords[dim] = xr.Variable(dim, names)
    return xr.Dataset(_as_variables(variables, dims), coords, attrs)
