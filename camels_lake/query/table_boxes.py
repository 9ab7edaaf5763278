"""The record of the boxes that a table was made from, which its coordinate `run` carries.

Rows cannot show the boxes that have none, nor the order of the selection. The record is JSON text
in an attribute of `run`, since xarray keeps a coordinate's attributes when rows or columns are
chosen, in arithmetic, and in netCDF and Zarr files.
"""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import msgspec
import numpy as np
import xarray as xr

from camels_lake.errors import UsageError, listing
from camels_lake.query.coordinates import GRID_DIMS, box_coordinates, label_variable
from camels_lake.query.joining.attributes import joined_attrs
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.runtime.text_encoding import TEXT
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import is_nbody

RECORD = "selection"  # the name of the attribute


class _Coordinate(msgspec.Struct):
    """A coordinate of the boxes, as JSON can hold it. NaN is written as null."""

    dims: tuple[str, ...]
    dtype: str
    values: Any
    attrs: dict[str, Any]


class BoxRecord(msgspec.Struct):
    """The runs and snapshots of one suite and volume that a table covers, with their labels."""

    attrs: dict[str, str]  # `suite`, `volume` and `runs`, as on any result
    dims: tuple[str, ...]  # those of run and snapshot that a result of the selection has
    coords: dict[str, _Coordinate]
    gaps: list[int]  # the boxes whose rows are unknown, as flat indices over (run, snapshot)
    # The columns that only other suites have, each with its absent components if it has the rest.
    absent: dict[str, list[str]] = {}

    def absent_from(self, column: str) -> list[str] | None:
        """Return a column's absent components: an empty list if all of it is, None if nothing is.

        The column may be one component, as in a DataFrame's `GroupGasMetalFractions[Ca]`.
        """
        field, _, component = column.removesuffix("]").partition("[")
        if column in self.absent or field not in self.absent:
            return self.absent.get(column)
        return [] if not self.absent[field] or component in self.absent[field] else None

    def keep_runs(self, names: Container[str]) -> None:
        """Make gaps of the boxes of all runs but those that have these names."""
        outputs = len(self.coords["snapshot"].values)
        rows = [row for row, name in enumerate(self.coords["run"].values) if name not in names]
        self.gaps = sorted(
            {*self.gaps, *(row * outputs + n for row in rows for n in range(outputs))}
        )

    def as_dataset(self) -> xr.Dataset:
        """Return the boxes over (run, snapshot), with their labels and the variable `gap`."""
        coords = {
            name: label_variable(c.dims, np.array(c.values, c.dtype), c.attrs)
            for name, c in self.coords.items()
        }
        gap = np.zeros([coords[dim].size for dim in GRID_DIMS], bool)
        gap.flat[self.gaps] = True
        return xr.Dataset({"gap": (GRID_DIMS, gap)}, coords, self.attrs)


class TableRecord(msgspec.Struct):
    """The boxes of each suite and volume of a table."""

    parts: list[BoxRecord]
    dims: tuple[str, ...] = ()  # those of suite and volume that are lists
    of_starts: bool = False  # whether the boxes are those at which branches of trees start

    def as_attrs(self) -> dict[str, str]:
        """Return the attributes with which the coordinate `run` carries this record."""
        return {RECORD: msgspec.json.encode(self).decode()}


def record_of(selection: Selection, covered: np.ndarray) -> BoxRecord:
    """Return the record of a selection. `covered` marks, over (run, snapshot), what is no gap."""
    coords = {
        name: _Coordinate(tuple(map(str, v.dims)), v.dtype.str, v.values.tolist(), v.attrs)
        for name, v in box_coordinates(selection).items()
    }
    gaps = np.flatnonzero(~covered).tolist()
    return BoxRecord(provenance(selection), selection.dims, coords, gaps)


def read_record(text: str) -> TableRecord:
    """Return the record that an attribute holds, or raise a UsageError if it is damaged."""
    try:
        return msgspec.json.decode(text, type=TableRecord)
    except (msgspec.MsgspecError, TypeError) as error:
        raise UsageError(
            f"The attribute `{RECORD}` of the table's `run` is no record of its boxes ({error}). "
            "Make the table again."
        ) from None


class TableBoxes(NamedTuple):
    """The boxes of one suite and volume in a table, whose rows come box by box."""

    selection: Selection
    present: np.ndarray  # a mask over (run, snapshot) of the boxes that are no gaps
    rows_per_box: np.ndarray  # for each of those


def with_boxes(
    table: Any,
    parts: Sequence[TableBoxes],
    own_tables: Sequence[Any],
    dims: Sequence[str],
    *,
    parameters: bool,
) -> Any:
    """Return a table with the record of its boxes and, optionally, its rows' `parameters`.

    `own_tables` are the tables of the `parts`, from which it was joined. `dims` are those of suite
    and volume that the selection has lists of.
    """
    record = TableRecord([record_of(part.selection, part.present) for part in parts], tuple(dims))
    for part_record, own_table in zip(record.parts, own_tables, strict=True):
        part_record.absent = _absent_columns(table, own_table) if len(parts) > 1 else {}
    table["run"].attrs.update(record.as_attrs())
    if not parameters:
        return table
    taken = {*table.coords, *table.dims, *getattr(table, "data_vars", ())}
    by_part = [box_coordinates(part.selection) for part in parts]
    counts, chunks = np.concatenate([part.rows_per_box for part in parts]), table["run"].chunks
    coords = {}
    for name in dict.fromkeys(name for own in by_part for name in own if name not in taken):
        holders = [(p, own[name]) for p, own in zip(parts, by_part, strict=True) if name in own]
        if holders[0][1].dims != ("run",):
            continue
        is_text = holders[0][1].dtype.kind == "U"
        by_box = [
            own[name].values[part.present.nonzero()[0]]
            if name in own
            else np.full(len(part.rows_per_box), "" if is_text else np.nan)
            for part, own in zip(parts, by_part, strict=True)
        ]
        values = np.concatenate(by_box).astype(TEXT if is_text else float)
        attrs = joined_attrs(
            [(" ".join(p.selection.stored_names), v.attrs) for p, v in holders], dims
        )
        coords[name] = xr.Variable(ROW, _repeated(values, counts, chunks), attrs, fastpath=True)
    return table.assign_coords(coords)


def _absent_columns(joined: Any, own: Any) -> dict[str, list[str]]:
    """Return `BoxRecord.absent` for one of the tables that were joined."""
    absent: dict[str, list[str]] = {}
    is_dataset = isinstance(joined, xr.Dataset)
    for name, column in joined.items() if is_dataset else [(joined.name, joined)]:
        if is_dataset and name not in own:
            absent[str(name)] = []
        elif components := [
            label
            for dim in column.dims
            if dim != ROW and joined.sizes[dim] != own.sizes[dim]
            for label in np.setdiff1d(joined[dim], own[dim]).tolist()
        ]:
            absent[str(name)] = components
    return absent


def _repeated(values: np.ndarray, counts: np.ndarray, chunks: Any) -> Any:
    """Return each box's value for all of its `counts` rows: lazily if there are `chunks`."""
    if chunks is None:
        return values.repeat(counts)
    rows = da.arange(counts.sum(), chunks=chunks)
    return rows.map_blocks(partial(_values_at, values, counts.cumsum()), meta=values[:0])


def _values_at(values: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the value of the box that each row is in, given the row after each box's last."""
    return values[ends.searchsorted(rows, "right")]


def record_of_lake(listed: SelectionList, table: xr.Dataset | xr.DataArray) -> TableRecord:
    """Return the record that a table would have if it came from a selection.

    A box is a gap if it lacks the table's catalog, or if the table is from none, any product.
    Raises a UsageError for a table of N-body twins and a selection of hydro runs, or the reverse.
    """
    stated = str(table.attrs.get("suite") or table.attrs.get("suites", ""))
    selected = [part.stored_names[0] for part in listed.parts]
    if stated and set(map(is_nbody, stated.split(", "))).isdisjoint(map(is_nbody, selected)):
        raise UsageError(
            f"The table is of {stated}, but lake= selects {listing(dict.fromkeys(selected))}. "
            "Pass `lake.nbody` for a table of N-body twins, and only then."
        )
    needs = _catalog_products(listed, table)
    selections = [part.requiring(needs) if needs else part for part in listed.parts]
    parts = [record_of(selection, selection.grid.present) for selection in selections]
    return TableRecord(parts, tuple(listed.dims), "start_snapshot" in table.coords)


def _catalog_products(listed: SelectionList, table: xr.Dataset | xr.DataArray) -> tuple[str, ...]:
    """Return the products of halo finders that a box needs for a table to have all of its rows.

    The result of SQL does not say. Unless its columns have Subfind's names, these are then all the
    products that it can be from, since a box without one may be a gap and not empty.
    """
    if kind := CATALOG_KINDS.get(table.attrs.get("kind", "")):
        return (kind.product,)
    if "recipe" in table.attrs:  # a statistic, which may have read anything
        return ()
    names = list(table.variables) if isinstance(table, xr.Dataset) else [table.name]
    if any(str(name).startswith(("Group", "Subhalo")) for name in names):
        return (CATALOG_KINDS["halos"].product,)
    labels = [name for name in ("suite", "volume", "run") if name in table.coords]
    columns = np.broadcast_arrays(*(np.ravel(table[name]) for name in labels))
    with_rows = set(zip(*(column.tolist() for column in columns), strict=True))

    def can_be_from(product: str) -> bool:
        """Return whether some box has the product, and every run with rows has it somewhere."""
        having = {
            tuple({"suite": part.suite, "volume": part.volume, "run": run.name}[n] for n in labels)
            for part in listed.parts
            for run, row in zip(part.runs, part.requiring((product,)).grid.present, strict=True)
            if row.any()
        }
        return bool(having) and with_rows <= having

    return tuple(filter(can_be_from, sorted({kind.product for kind in CATALOG_KINDS.values()})))
