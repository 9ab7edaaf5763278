"""The record of the boxes that a table was made from, which its coordinate `run` carries.

Rows cannot show the boxes that have none, nor the order of the selection. The record is JSON text
in an attribute of `run`, since xarray keeps a coordinate's attributes when rows or columns are
chosen, in arithmetic, and in netCDF and Zarr files.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.coordinates import GRID_DIMS, box_coordinates, label_variable
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.schema.halos import CATALOG_KINDS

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


def run_attrs(selection: Selection, covered: np.ndarray) -> dict[str, str]:
    """Return the attributes of `run` in a table of the boxes that the mask `covered` marks."""
    return TableRecord([record_of(selection, covered)]).as_attrs()


def joined_run_attrs(tables: Sequence[Any], dims: Sequence[str]) -> dict[str, str]:
    """Return the attributes of `run` in the concatenation of some suites' and volumes' tables."""
    texts = [table["run"].attrs.get(RECORD) for table in tables]
    if not all(texts):
        return {}
    records = list(map(read_record, texts))
    parts = [part for record in records for part in record.parts]
    return TableRecord(parts, tuple(dims), records[0].of_starts).as_attrs()


def record_of_lake(listed: SelectionList, table: xr.Dataset | xr.DataArray) -> TableRecord:
    """Return the record that a table would have if it came from a selection.

    A box is a gap if it lacks the table's kind of catalog, or if that is not known, any product.
    """
    kind = CATALOG_KINDS.get(table.attrs.get("kind", ""))
    selections = [part.requiring((kind.product,)) if kind else part for part in listed.parts]
    parts = [record_of(selection, selection.grid.present) for selection in selections]
    return TableRecord(parts, tuple(listed.dims), "start_snapshot" in table.coords)


def parameters_of_boxes(selection: Selection, present: np.ndarray) -> dict[str, xr.Variable]:
    """Return the seed and each parameter of the runs, as flat variables over the `present` boxes.

    `present` is a mask over (run, snapshot).
    """
    labels, runs = box_coordinates(selection, parameters=False), present.nonzero()[0]
    return {
        name: xr.Variable("box", coord.values[runs], coord.attrs)
        for name, coord in box_coordinates(selection).items()
        if name not in labels
    }
