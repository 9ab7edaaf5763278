"""Laying the tables of many boxes out as lazy arrays over (row, snapshot)."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task, TaskRef

from camels_lake.box.catalogs.columns import ID, NO_ID
from camels_lake.box.field_names import BOX_ATTRS
from camels_lake.errors import UsageError
from camels_lake.query.branches.branch_sweep import BranchSweep, with_boxes
from camels_lake.query.chunks import row_slices, rows_per_chunk
from camels_lake.query.coordinates import label_variable
from camels_lake.query.failed_blocks import FailedBlock
from camels_lake.query.library_internals import BlockKey
from camels_lake.query.selections.boxes import GAP
from camels_lake.query.sweeps.result_schema import ResultSchema, cast_safely
from camels_lake.query.sweeps.worker import BoxOutcome, SweepSpec, extract_block
from camels_lake.store.records import digest

_NAME_OF_IDS = re.compile(r"(^|_)ids?$|ID")


class Placement(NamedTuple):
    """Where the rows of one box's table go in one run's part of one output."""

    length: int  # of the whole table
    ids: np.ndarray | None  # that its column `id` must have, if it has that
    rows: np.ndarray  # for each row of the part, a row of the table, or GAP


class Layout(NamedTuple):
    """The rows that a sweep fills, run by run."""

    lengths: list[int]  # of each run's part
    # Takes the index of a run, of an output and of their box, and a slice of the run's part.
    place: Callable[[int, int, int, slice], Placement]


def _gap_value(name: str, dtype: np.dtype) -> np.ndarray:
    """Return what a variable is at a gap, in its type: "", NO_ID for 64-bit IDs, or else NaN."""
    if dtype.kind in "UO":
        return np.array("", object)
    if dtype.kind in "iu" and dtype.itemsize == 8 and _NAME_OF_IDS.search(name):
        return np.array(NO_ID, np.int64)
    return np.array(np.nan, dtype if dtype.kind in "fc" else float)


def _block(
    spec: SweepSpec,
    outcome: BoxOutcome,
    name: str,
    placement: Placement,
    gap: np.ndarray,
    shape: tuple[int, ...],
) -> Any:
    """Return one chunk of the variable `name`, from a box's table. Its other rows are `gap`."""
    block, label = np.full(shape, gap), spec.result_label(outcome.box)
    if isinstance(outcome.result, Exception):
        is_gap = spec.is_gap(outcome.result)
        return block if is_gap else FailedBlock(outcome.result, shape, gap.dtype)
    variables, is_filled = outcome.result.variables, placement.rows != GAP
    fits = variables[name].data.shape[0] == placement.length
    if fits and placement.ids is not None and spec.schema and ID in spec.schema.stacked:
        fits = np.array_equal(extract_block(spec, outcome, ID, None, 0), placement.ids)
    if not fits:
        raise UsageError(
            f"{label} does not have one row for each of the {placement.length:,} halos of its "
            "catalog, in that order, so it cannot be followed."
        )
    if is_filled.any():
        rows = placement.rows[is_filled]
        first = int(rows.min())
        values = extract_block(spec, outcome, name, slice(first, int(rows.max()) + 1), 0)
        if gap.dtype.kind == "f":
            values = cast_safely(values, gap.dtype, f"{name} in {label}")
        block[is_filled, 0] = values[rows - first]
    return block


class _BlockTasks(NamedTuple):
    """Makes the task of each chunk of one variable. It is pickled with the graph."""

    name: str
    gap: np.ndarray
    row_shape: tuple[int, ...]
    pieces: list[tuple[int, slice]]  # of each chunk: its run, and its slice of that run's part
    layout: Layout
    box_indices: np.ndarray
    results: str  # the name of the layer that computes the boxes
    spec_key: str

    def task(self, key: BlockKey) -> Task:
        """Return the task of one chunk. That of a gap depends on no box."""
        (run, rows), column = self.pieces[key[1]], key[2]
        index, shape = self.box_indices.item(run, column), (rows.stop - rows.start, 1)
        if index == GAP:
            return Task(key, partial(np.full, shape + self.row_shape, self.gap))
        placement = self.layout.place(run, column, index, rows)
        # Inside a partial, the arguments are hidden from Dask's search for keys.
        options: dict[str, Any] = {"name": self.name, "placement": placement, "gap": self.gap}
        block = partial(_block, shape=shape + self.row_shape, **options)
        return Task(key, block, TaskRef(self.spec_key), TaskRef((self.results, index)))


def _lazy_grid(
    sweep: BranchSweep, layout: Layout, name: str, gap: np.ndarray, schema: ResultSchema
) -> da.Array:
    """Return one variable of a sweep over (row, snapshot, ...), with its rows run by run."""
    variable, outputs = schema.stacked[name], sweep.cells.shape[1]
    step, row_shape = rows_per_chunk(variable), variable.data.shape[1:]
    pieces = [
        (run, rows)
        for run, length in enumerate(layout.lengths)
        for rows in (row_slices(length, step) if length else ())
    ]
    heights = tuple(rows.stop - rows.start for _, rows in pieces) or (0,)
    chunks = heights, (1,) * outputs, *((size,) for size in row_shape)
    if sweep.is_empty or not pieces:
        return da.full(tuple(map(sum, chunks)), gap.item(), chunks=chunks, dtype=gap.dtype)
    graph = sweep.graph
    indices = graph.boxes.indices
    tasks = _BlockTasks(
        name, gap, row_shape, pieces, layout, indices, graph.name, graph.tasks.spec_key
    )
    layer = f"follow-{digest(f'{name} {gap.dtype} {graph.token}'.encode())}"
    return graph.array(layer, tasks.task, chunks, gap.dtype)


def lazy_grids(
    sweeps: Sequence[BranchSweep], layouts: Sequence[Layout], dim: str, order: np.ndarray
) -> xr.Dataset:
    """Return the variables of some sweeps over (`dim`, snapshot, ...), with their shared labels.

    The rows of all the layouts are put end to end, and then taken in the given `order`.
    """
    schema, variables = next(with_boxes(sweeps)).graph.schema, {}
    for name, variable in schema.stacked.items():
        if name != ID:  # which is known without computing
            gap = _gap_value(name, variable.data.dtype)
            pairs = zip(sweeps, layouts, strict=True)
            array = da.concatenate([_lazy_grid(*pair, name, gap, schema) for pair in pairs])
            dims = dim, "snapshot", *variable.dims[1:]
            variables[name] = xr.Variable(dims, in_order(array, order), variable.attrs)
    return as_dataset(schema, variables)


def in_order(array: da.Array, order: np.ndarray) -> da.Array:
    """Return the rows `order` of a lazy array, without further tasks if those are all in turn."""
    return array if np.array_equal(order, np.arange(len(array))) else array[order]


def as_dataset(schema: ResultSchema, variables: dict[str, xr.Variable]) -> xr.Dataset:
    """Return lazy variables as a Dataset, with the roles, labels and attributes of a schema."""
    example = schema.example.variables
    coords = {
        name: label_variable(v.dims, v.values, v.attrs)
        for name, v in example.items()
        if name in schema.shared
    }
    coords |= {name: v for name, v in variables.items() if example[name].role != "data"}
    data = {name: v for name, v in variables.items() if name not in coords}
    attrs = {name: v for name, v in schema.example.attrs.items() if name not in BOX_ATTRS}
    return xr.Dataset(data, coords, attrs)
