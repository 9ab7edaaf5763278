"""Sweeps: applying a function of one box to many runs and snapshots, as a lazy xarray object."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.box.field_names import BOX_ATTRS
from camels_lake.execution.tasks import warn_user
from camels_lake.query.chunks import evenly_chunked, row_slices, rows_per_chunk
from camels_lake.query.coordinates import (
    GRID_DIMS,
    box_coordinates,
    drop_scalar_dims,
    label_variable,
    row_labels,
)
from camels_lake.query.fetching.eager import fetch_all
from camels_lake.query.fetching.plan import checked_boxes, on_preview
from camels_lake.query.fetching.redshifts import lazy_redshifts
from camels_lake.query.library_internals import repeat_along_rows
from camels_lake.query.provenance.recording import sweep_provenance
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.graph import SweepGraph
from camels_lake.query.sweeps.planning import SweepPlan
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.tokens import sweep_token
from camels_lake.query.sweeps.worker import SweepSpec
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.attributes import with_provenance
from camels_lake.results.statistics.statistic import Statistic
from camels_lake.store.manifest import BLOCK_ROWS


def sweep(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> Any:
    """Return a statistic of every selected box as one lazy xarray object, as `Lake.apply` does.

    Without a template, one box is computed now. If the results are tables, all the boxes are. Warns
    if results that have a version cannot be cached.
    """
    plan = SweepPlan(selection, cache, statistic, options, settings)
    selection, bound = plan.selection, plan.bound
    if bound.has_labels and not statistic.is_built_in:  # which may expect every box in the index
        selection = fetch_all(selection, f"The labels of {statistic.id}")
    boxes = boxes_of(selection, cache)
    template = settings.template
    if template is None:
        template = plan.on_example(boxes.distinct, lambda box: on_preview(box, bound.template))
    box_labels = bound.labels(boxes.distinct)
    if isinstance(template, xr.DataArray | xr.Dataset):
        if settings.record_device:
            # Not by default: xarray computes a lazy coordinate whenever it combines two results.
            template = template.assign_coords(device="")
        template = template.drop_vars(box_labels, errors="ignore")

    is_presumed = not selection.is_confirmed and settings.missing == "nan"
    spec = SweepSpec(
        plan.call, failures_are_gaps=settings.errors == "nan", absences_are_gaps=is_presumed
    )
    if spec.call.caching_warning:
        warn_user(spec.call.caching_warning)
    may_have_gaps = spec.failures_are_gaps or is_presumed or not selection.grid.present.all()
    check = partial(checked_boxes, plan.call, plan.inputs) if selection.source else None
    token = sweep_token(spec, selection)
    graph = SweepGraph(spec, boxes, token, template, gaps=may_have_gaps, check=check)
    if graph.schema.is_table:
        dataset = _concatenate_tables(graph, selection)
    else:
        dataset = _stack_results(graph, selection, box_labels)

    example = graph.schema.example
    result = dataset[example.sole_variable] if example.sole_variable else dataset
    shared_attrs = {name: value for name, value in example.attrs.items() if name not in BOX_ATTRS}
    result.attrs = provenance(selection, plan.requested) | bound.attrs | shared_attrs | result.attrs
    return with_provenance(result, sweep_provenance(selection, plan.call))


def _stack_results(
    graph: SweepGraph, selection: Selection, box_labels: dict[str, xr.DataArray]
) -> xr.Dataset:
    """Return the boxes' results as a lazy Dataset, stacked along `run` and `snapshot`.

    `box_labels` are the coordinates over the distinct boxes that are known without computing them.
    """
    box_indices = graph.boxes.indices
    # A dimension that a scalar has dropped is left out now: indexing later costs a task per chunk.
    dims = tuple(dim for dim in GRID_DIMS if dim in selection.dims)
    axes = tuple(map(GRID_DIMS.index, dims))
    lazy = {name: v for name, v in graph.schema.stacked.items() if name not in box_labels}
    variables = {}
    for number, (name, variable) in enumerate(lazy.items()):
        layer = f"stack-{number}-{graph.token}"
        if graph.is_batched:
            array = _array_from_batches(graph, name, layer, axes)
        else:
            array = _array_from_boxes(graph, name, layer, axes, is_alone=len(lazy) == 1)
        variables[name] = xr.Variable((*dims, *variable.dims), array, variable.attrs)
    coords = box_coordinates(selection) | lazy_redshifts(selection)
    for name, by_box in box_labels.items():
        values = by_box.values[box_indices]
        if (box_indices == GAP).any():
            is_text = values.dtype.kind in "UO"
            values = values.astype(object if is_text else np.result_type(values, np.nan))
            values[box_indices == GAP] = "" if is_text else np.nan
        coords[name] = xr.Variable((*GRID_DIMS, *by_box.dims[1:]), values, by_box.attrs)
    return drop_scalar_dims(_build_dataset(graph.schema, variables, coords), selection)


def _array_from_boxes(
    graph: SweepGraph, name: str, layer: str, axes: tuple[int, ...], *, is_alone: bool
) -> da.Array:
    """Return the stacked Dask array of one variable, for a graph with a task for each box.

    `axes` are the grid axes that the array has. `is_alone` says that it is the only lazy variable.
    In that case the graph's compute layer may be replaced by tasks that return the chunks directly.
    """
    box_indices, variable = graph.boxes.indices, graph.schema.stacked[name]
    shape, dtype = variable.data.shape, variable.data.dtype
    chunks = [(1,) * box_indices.shape[axis] for axis in axes] + [(size,) for size in shape]
    pieces = row_slices(shape[0], rows_per_chunk(variable)) if shape else []
    if len(pieces) > 1:
        chunks[len(axes)] = tuple(span.stop - span.start for span in pieces)
    elif is_alone and len(graph.boxes.distinct) == box_indices.size:
        # Each box gives just one chunk, so one task can both compute and extract it.
        make = partial(graph.tasks.compute_variable_task, name, axes)
        return graph.fused_array(make, axes, tuple(chunks), dtype)
    make = partial(graph.tasks.extract_variable_task, name, axes, pieces)
    return graph.array(layer, make, tuple(chunks), dtype)


def _array_from_batches(
    graph: SweepGraph, name: str, layer: str, axes: tuple[int, ...]
) -> da.Array:
    """Return the stacked Dask array of one variable, for a graph whose tasks compute batches."""
    example, columns = graph.schema.stacked[name].data, graph.boxes.indices.shape[1]
    grid_chunks = tuple(span.stop - span.start for span in graph.batch_slices), (1,) * columns
    chunks = (*(grid_chunks[axis] for axis in axes), *((size,) for size in example.shape))
    make = partial(graph.tasks.extract_from_batch_task, name, axes)
    return graph.array(layer, make, chunks, example.dtype)


def _concatenate_tables(graph: SweepGraph, selection: Selection) -> xr.Dataset:
    """Compute every box's table now, and return them as one Dataset over `row`, read lazily."""
    counts, box_indices = graph.count_rows(), graph.boxes.indices
    selection = selection.at_snapshots(selection.snapshots).up_to_date()  # for exact redshifts
    order = box_indices[box_indices != GAP].tolist()
    step = min(BLOCK_ROWS, *map(rows_per_chunk, graph.schema.stacked.values()))
    non_empty = [box for box in order if counts[box]] or order[:1]
    pieces = [(box, span) for box in non_empty for span in row_slices(counts[box], step)]
    variables = {}
    for number, (name, variable) in enumerate(graph.schema.stacked.items()):
        layer, row_shape = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in row_shape))
        make = partial(graph.tasks.extract_rows_task, name, pieces)
        lazy = evenly_chunked(graph.array(layer, make, chunks, variable.data.dtype), step)
        variables[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    repeats, by_box = [counts[box] for box in order], row_labels(selection, box_indices != GAP)
    coords = {name: repeat_along_rows(values, repeats) for name, values in by_box.items()}
    return _build_dataset(graph.schema, variables, coords)


def _build_dataset(
    schema: ResultSchema, stacked: dict[str, xr.Variable], coords: dict[str, xr.Variable]
) -> xr.Dataset:
    """Return a Dataset of the `stacked` variables, the boxes' `coords` and the shared labels.

    The shared labels are also added to the argument `coords`.
    """
    example = schema.example.variables
    for name, variable in example.items():
        if name in schema.shared:
            coords[name] = label_variable(variable.dims, variable.values, variable.attrs)
    data = {name: v for name, v in stacked.items() if example[name].role == "data"}
    coords |= {name: variable for name, variable in stacked.items() if name not in data}
    # A result's own variable wins over a parameter of the same name.
    return xr.Dataset(data, {name: v for name, v in coords.items() if name not in data})
