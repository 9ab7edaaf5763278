"""From the rows of a table back to its runs: a count, mean or other summary for each box."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.ensemble.row_groups import REDUCERS, RowGroups, Stretches
from camels_lake.errors import UsageError, check_choice, listing, refusing_unknown_options
from camels_lake.query.coordinates import GRID_DIMS, label_variable
from camels_lake.query.joining.arrays import join_results
from camels_lake.query.lake import Lake
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.table_boxes import RECORD, TableRecord, read_record, record_of_lake
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.schema.products import ROW, WHOLE_RUN

Reduction = Literal["count", "sum", "mean", "median", "min", "max", "std"]

_TREE_TIMES = "redshift", "age"  # coordinates of a tree's nodes that are the same in a whole output
# A tree's own outputs have these names until those of its starts have been joined and renamed.
_OF_NODES = {"snapshot": "node_snapshot", "redshift": "node_redshift"}
_SELECTION_ATTRS = "suite", "suites", "volume", "volumes", "runs"
_TO_PANDAS = {"duckdb": "df()", "polars": "lazy().collect().to_pandas()"}
_LONG_NAMES = {
    "count": "number of rows",
    "sum": "total {}",
    "mean": "mean {}",
    "median": "median {}",
    "min": "least {}",
    "max": "greatest {}",
    "std": "scatter of {}",
}


@refusing_unknown_options
@records_provenance
def per_run(
    table: xr.Dataset | xr.DataArray | pd.DataFrame,
    how: Reduction | Callable[[Any], Any] = "count",
    *,
    by: str | None = None,
    lake: Lake | None = None,
) -> Any:
    """Reduce the rows of a table to one value for each run and snapshot.

    Unlike `groupby("run")`, this keeps the order of the selection, the runs that have no rows, and
    all parameters. It never mixes snapshots, suites or volumes. A table remembers its selection
    when you choose rows or columns, and when you save and load it.

    The named reductions are lazy if the table is, and then read it a block at a time. A function
    is applied now, also block by block.

    Parameters
    ----------
    table
        A result over `row`, or one column of it: a catalog, a table from `Lake.apply`, or a result
        of `Lake.trees`, whose rows belong to the box of their start. It may also be a DataFrame
        from `cl.to_pandas` or from a file of `cl.to_parquet`.
    how
        "count", "sum", "mean", "median", "min", "max" or "std", which is NumPy's and divides by the
        number of values. These skip NaN, and are taken of each column of numbers. Or a function
        that gets the rows of one box, as a Dataset or DataArray like `table`, and returns a number,
        a DataArray or a Dataset. It is not called for a box without rows.
    by
        The name of a further column of whole numbers, flags or text, whose values become a
        dimension. For example, "snapshot" counts a tree's mergers at each output.
    lake
        The selection that the table was made from, for one that does not remember it, such as the
        result of SQL or tables that you have concatenated.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The values over (suite, volume, run, snapshot), as far as the selection has those
        dimensions, and over any components. Its coordinates are those of `Lake.apply`. A box
        without rows has a count and a sum of 0, and otherwise NaN. A gap, whose rows are not known,
        is always NaN, and so is a column or component that only other suites have.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> halos = sobol.catalog("halos", "GroupMass", where="GroupMass > 1e13")
    >>> counts = cl.ensemble.per_run(halos.GroupMass, "count")
    >>> counts.dims, counts.Omega0.dims
    (('run',), ('run',))
    >>> cl.ensemble.per_run(halos.GroupMass, lambda masses: masses.quantile(0.9)).dims
    ('run',)
    """
    if not callable(how):
        check_choice("reduction", how, REDUCERS)
    rows = _as_table(table)
    record = _record_of(rows, lake)
    cells = _Cells.of(rows, record, by)
    columns = _columns(rows, cells, keep_all=callable(how))
    if callable(how):
        reduced = _apply_function(how, columns, cells)
    else:
        reduced = _apply_reducer(how, columns, cells)
    reduced = _without_absent_columns(reduced, cells)
    if record.of_starts:
        reduced = reduced.assign_coords(_tree_times(rows, cells))
        reduced = reduced.rename({n: new for n, new in _OF_NODES.items() if n in reduced.coords})
        cells = cells._replace(by={_OF_NODES.get(n, n): values for n, values in cells.by.items()})
    name = how if isinstance(how, str) else getattr(how, "__name__", "function")
    reduced.attrs["recipe"] = f"per_run({name}) of {rows.attrs.get('recipe', 'a table')}"
    parts = [cells.labelled_part(reduced, number) for number in range(len(cells.boxes))]
    result = join_results([part.expand_dims(list(record.dims)) for part in parts])
    if not record.of_starts:
        return result
    result = result.rename({name: f"start_{name}" for name in _OF_NODES if name in result.coords})
    return result.rename({new: old for old, new in _OF_NODES.items() if new in result.coords})


def _as_table(table: Any) -> Any:
    """Return a table as an xarray object over `row`, or raise a UsageError if it is none."""
    if isinstance(table, pd.DataFrame):
        table = _from_frame(table)
    if not isinstance(table, xr.DataArray | xr.Dataset) or ROW not in table.dims:
        dims = getattr(table, "dims", None)
        actual = type(table).__name__ if dims is None else f"a result over {tuple(dims)}"
        advice = ""
        if (package := type(table).__module__.partition(".")[0].strip("_")) in _TO_PANDAS:
            actual, advice = f"a {actual} of {package}", f" Pass its {_TO_PANDAS[package]}."
        raise UsageError(
            f"per_run takes a table over `row`, such as catalog gives, not {actual}.{advice}"
        )
    if isinstance(table, xr.Dataset):
        labels = *LIST_DIMS, *GRID_DIMS, "start_snapshot"
        table = table.set_coords([name for name in labels if name in table.data_vars])
    if "run" not in table.coords:
        raise UsageError("The table has no `run`, so its rows cannot be given to runs. Keep it.")
    return table


def _from_frame(frame: pd.DataFrame) -> xr.Dataset:
    """Return a DataFrame as a table, with the units and the record that its `attrs` may have."""
    attrs, variables = dict(frame.attrs), {}
    by_column = {key: attrs.pop(key, {}) for key in ("units", "long_name")}
    for name in frame:
        labels = {key: texts[name] for key, texts in by_column.items() if name in texts}
        if name == "run" and RECORD in attrs:
            labels[RECORD] = attrs.pop(RECORD)
        variables[name] = ROW, frame[name].to_numpy(), labels
    labels_of_rows = [name for name in ("id", "start", "start_id") if name in variables]
    return xr.Dataset(variables, attrs=attrs).set_coords(labels_of_rows)


def _record_of(table: Any, lake: Lake | None) -> TableRecord:
    """Return the boxes of `lake` if it is given, and else those that the table remembers."""
    if lake is not None:
        if not isinstance(lake, Lake):
            raise UsageError(f"lake= takes the table's selection, not a {type(lake).__name__}.")
        return record_of_lake(lake._listed, table)
    if RECORD not in table["run"].attrs:
        raise UsageError(
            "This table does not remember its selection, so runs without rows would be lost. Pass "
            "the selection that it was made from, as in per_run(table, lake=lake.sel(z=0))."
        )
    return read_record(table["run"].attrs[RECORD])


class _Cells(NamedTuple):
    """The cells of a result: for each suite and volume, all its (run, snapshot, value of `by`)."""

    record: TableRecord
    boxes: list[xr.Dataset]  # of each suite and volume, over (run, snapshot)
    by: dict[str, np.ndarray]  # the name and the values of the further dimension, if there is one
    groups: RowGroups

    @classmethod
    def of(cls, table: Any, record: TableRecord, by: str | None) -> "_Cells":
        """Find the cell of each row. Raises a UsageError for rows of a box that is not listed."""
        boxes = [part.as_dataset() for part in record.parts]
        index = _box_index(boxes)
        columns = {"snapshot": "start_snapshot"} if record.of_starts else {}
        known = {level: columns.get(level, level) for level in index.names}
        known = {level: name for level, name in known.items() if name in table.coords}
        index = index.droplevel([level for level in index.names if level not in known])
        if index.has_duplicates:
            lacking = [dim for dim in (*LIST_DIMS, *GRID_DIMS) if dim not in known]
            advice = f"Keep its {listing(lacking)}" if lacking else "Select each run once"
            raise UsageError(
                f"The rows do not say which of the boxes {index[index.duplicated()][0]} "
                f"they are from. {advice}, or pass the selection of just these rows as lake=."
            )
        names = [*known.values(), *_checked_by(table, by, list(known.values()))]
        stretches = Stretches.of([_along_rows(table, name) for name in names])
        labels = stretches.labels[: len(known)]
        keys = pd.MultiIndex.from_arrays(labels) if len(known) > 1 else pd.Index(labels[0])
        cells = index.get_indexer(keys)
        if (cells < 0).any():
            raise UsageError(
                f"The table has rows of {keys[cells < 0].tolist()[0]}, which is not in the "
                "selection that it remembers or was given. If you concatenated tables, pass the "
                "selection of them all as lake=. To leave out rows, use `isel` or `where`."
            )
        further = {}
        if by is not None:
            further[by], positions = np.unique(stretches.labels[-1], return_inverse=True)
            cells = cells * len(further[by]) + positions
        return cls(record, boxes, further, RowGroups(cells, stretches.lengths))

    @property
    def per_box(self) -> int:
        """The number of cells that each box has."""
        return int(np.prod([len(values) for values in self.by.values()]))

    def empty_values(self, value: float) -> np.ndarray:
        """Return what each cell holds if it has no rows: `value`, or NaN if its box is a gap."""
        gaps = np.concatenate([part["gap"].values.ravel() for part in self.boxes])
        return np.where(gaps, np.nan, value).repeat(self.per_box)

    def labelled_part(self, reduced: Any, number: int) -> Any:
        """Return one suite and volume of a result whose `row` are the cells, with its labels."""
        boxes, part = self.boxes[number], self.record.parts[number]
        first = sum(earlier["gap"].size for earlier in self.boxes[:number]) * self.per_box
        rows = slice(first, first + boxes["gap"].size * self.per_box)
        labels = boxes.drop_vars("gap").isel({d: 0 for d in GRID_DIMS if d not in part.dims})
        if boxes["snapshot"].values.tolist() == [WHOLE_RUN]:
            labels = labels.drop_vars(["snapshot", "redshift"])
        sizes = {dim: labels.sizes[dim] for dim in GRID_DIMS if dim in part.dims}
        sizes |= {name: len(values) for name, values in self.by.items()}

        def unstacked(variable: xr.Variable) -> xr.Variable:
            """Return the part's cells of a variable over their own dimensions."""
            if ROW not in variable.dims:
                return variable
            values = variable.data[rows].reshape((*sizes.values(), *variable.shape[1:]))
            return xr.Variable((*sizes, *variable.dims[1:]), values, variable.attrs)

        coords = {name: unstacked(coord.variable) for name, coord in reduced.coords.items()}
        coords |= dict(labels.coords.variables)
        coords |= {name: label_variable(name, values) for name, values in self.by.items()}
        attrs = {k: v for k, v in reduced.attrs.items() if k not in _SELECTION_ATTRS} | part.attrs
        if isinstance(reduced, xr.DataArray):
            return xr.DataArray(unstacked(reduced.variable), coords, name=reduced.name, attrs=attrs)
        variables = {name: unstacked(array.variable) for name, array in reduced.items()}
        # As in a sweep, a result's own variable wins over a parameter of the same name.
        return xr.Dataset(variables, {n: c for n, c in coords.items() if n not in variables}, attrs)


def _box_index(boxes: list[xr.Dataset]) -> pd.MultiIndex:
    """Return the (suite, volume, run, snapshot) of all the boxes of some suites and volumes."""
    names = [*LIST_DIMS, *GRID_DIMS]
    indexes = [
        pd.MultiIndex.from_product([np.atleast_1d(part[n].values) for n in names], names=names)
        for part in boxes
    ]
    return indexes[0].append(indexes[1:])


def _checked_by(table: Any, by: str | None, labels: list[str]) -> list[str]:
    """Return `by` as a list of no or one name. Raises a UsageError unless it can be a dimension."""
    if by is None:
        return []
    variables = table.variables if isinstance(table, xr.Dataset) else table.coords
    usable = [str(n) for n, v in variables.items() if v.dims == (ROW,) and v.dtype.kind in "biuUO"]
    usable = [name for name in usable if name not in (*labels, "set")]
    check_choice("column of whole numbers, flags or text", by, usable)
    return [by]


def _along_rows(table: Any, name: str) -> xr.Variable:
    """Return a column of labels, or a scalar that labels all rows. `run` is always a column."""
    column = table[name].variable
    if column.dims not in ((), (ROW,)):
        raise UsageError(f"The table's {name} lies over {column.dims}, but `row` is expected.")
    return column.set_dims({ROW: table.sizes[ROW]}) if name == "run" else column


def _columns(table: Any, cells: _Cells, keep_all: bool) -> Any:
    """Return the table with `row` first, and unless `keep_all` with only the columns to reduce."""
    table = table.transpose(ROW, ...)
    if keep_all:
        return table
    if isinstance(table, xr.DataArray):
        if table.dtype.kind not in "biuf":
            raise UsageError(f"{table.name} holds {table.dtype}, but numbers are expected.")
        return table
    # A catalog may repeat a parameter along its rows, but the result has it as a coordinate.
    is_catalog = not {"kind", "trees"}.isdisjoint(table.attrs)
    labels = {name for part in cells.boxes for name in part.coords} if is_catalog else set()
    unwanted = [
        name
        for name, column in table.items()
        if column.dtype.kind not in "biuf" or name in labels or name in cells.by
    ]
    if len(unwanted) == len(table):
        raise UsageError("The table has no column of numbers. To count its rows, pass table.id.")
    return table.drop_vars(unwanted)


def _apply_reducer(how: str, table: Any, cells: _Cells) -> Any:
    """Return a named reduction of each column, with the cells along `row`."""
    empty = cells.empty_values(0 if how in ("count", "sum") else np.nan)

    def reduce(column: xr.DataArray) -> xr.Variable:
        """Return the labelled reduction of one column."""
        if ROW not in column.dims:
            return column.variable
        attrs = dict(column.attrs)
        original = attrs.get("long_name", column.name or "values")
        attrs["long_name"] = _LONG_NAMES[how].format(original)
        if how == "count" or column.dtype == bool:
            attrs["units"] = "1"
        values = cells.groups.reduce(column.data, REDUCERS[how], empty)
        return xr.Variable(column.dims, values, attrs)

    coords = {name: coord.variable for name, coord in table.coords.items() if ROW not in coord.dims}
    if isinstance(table, xr.DataArray):
        return xr.DataArray(reduce(table), coords, name=table.name)
    return xr.Dataset({name: reduce(column) for name, column in table.items()}, coords, table.attrs)


def _without_absent_columns(reduced: Any, cells: _Cells) -> Any:
    """Return a reduction with NaN for the columns and components that a cell's suite lacks.

    Their rows hold NaN or -1, whose count or sum would pass for a measured one.
    """
    if isinstance(reduced, xr.Dataset):
        return reduced.assign({n: _without_absent_columns(c, cells) for n, c in reduced.items()})
    first = 0
    for part, boxes in zip(cells.record.parts, cells.boxes, strict=True):
        last = first + boxes["gap"].size * cells.per_box
        if (components := part.absent_from(str(reduced.name))) is not None and ROW in reduced.dims:
            numbers = xr.Variable(ROW, np.arange(reduced.sizes[ROW]))
            is_absent = (first <= numbers) & (numbers < last)
            if components:
                texts = [c.variable for c in reduced.coords.values() if c.dtype.kind in "UO"]
                matches = (xr.Variable(t.dims, np.isin(t.values, components)) for t in texts)
                is_absent = is_absent & (sum(matches, xr.Variable((), 0)) > 0)
            reduced = reduced.copy(data=reduced.variable.where(~is_absent).data)
        first = last
    return reduced


def _apply_function(function: Callable[[Any], Any], table: Any, cells: _Cells) -> Any:
    """Return what a function gives for the rows of each cell, with the cells along `row`."""
    results = [_as_result(function(rows), table) for rows in cells.groups.tables(table)]
    positions = cells.groups.cells
    if not results:  # Nothing shows what the function returns, so it is taken to be a number.
        results, positions = [_as_result(np.nan, table)], np.array([-1])
    try:
        joined = xr.concat(results, ROW, coords="minimal", compat="override", join="exact")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The function's results for different boxes cannot be stacked ({error}). Return the "
            "same variables, shapes and labels for each."
        ) from None
    every_cell = np.arange(len(cells.empty_values(np.nan)))
    return joined.assign_coords({ROW: positions}).reindex({ROW: every_cell}).drop_vars(ROW)


def _as_result(value: Any, table: Any) -> Any:
    """Return what a user's function gave for one box as an xarray object without its labels."""
    if not isinstance(value, xr.DataArray | xr.Dataset):
        if np.asarray(value).dtype.kind not in "biuf":
            raise UsageError(
                f"The function returned {value!r:.80}, but numbers, a DataArray or a Dataset are "
                "expected."
            )
        return xr.DataArray(np.asarray(value), name=getattr(table, "name", None))
    if ROW in value.dims:
        raise UsageError("The function returned rows, but it must reduce them, as `mean` does.")
    # Labels of one row, as after `isel(row=0)`, would pass for those of every box.
    return value.drop_vars([n for n, c in table.coords.items() if ROW in c.dims], errors="ignore")


def _tree_times(table: Any, cells: _Cells) -> dict[str, xr.Variable]:
    """Return the redshift and age of each cell's outputs, if a tree's outputs are a dimension."""
    times = {}
    for name in _TREE_TIMES:
        if name in table.coords and ("snapshot" in table[name].dims or "snapshot" in cells.by):
            column = table[name].variable.transpose(ROW, ...)
            values = cells.groups.reduce(column.data, REDUCERS["max"], cells.empty_values(np.nan))
            times[name] = xr.Variable(column.dims, values, column.attrs)
    return times
