"""Lifting a function of one box over runs and snapshots, as lazy xarray objects."""

from functools import partial
from typing import Any, get_args

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.box.field_names import BOX_ATTRS
from camels_lake.errors import check_choice
from camels_lake.execution.tasks import warn_user
from camels_lake.query.chunks import evenly_chunked, row_slices, rows_per_chunk
from camels_lake.query.coordinates import (
    GRID_DIMS,
    box_coordinates,
    drop_scalar_dims,
    label_variable,
    repeat_along_rows,
    row_labels,
)
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.sweeps.graph import SweepGraph
from camels_lake.query.sweeps.planning import plan_sweep
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.tokens import sweep_token
from camels_lake.query.sweeps.worker import SweepSpec
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.decorator import Statistic
from camels_lake.schema.choices import Errors, Missing
from camels_lake.store.manifest import BLOCK_ROWS


def sweep(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    *,
    template: object = None,
    missing: Missing = "raise",
    needs: tuple[str, ...] = (),
    errors: Errors = "raise",
    record_device: bool = False,
) -> Any:
    check_choice("errors", errors, get_args(Errors))
    whole, may_try = selection.with_user_fields(), template is None
    bound, selection = plan_sweep(whole, cache, statistic, options, missing, needs, may_try=may_try)
    boxes = boxes_of(selection, cache)
    if template is None:
        template = bound.template(boxes.distinct[0])
    if record_device and isinstance(template, xr.DataArray | xr.Dataset):
        # Not by default: xarray computes a lazy coordinate whenever it combines two results.
        template = template.assign_coords(device="")
    known = bound.labels(boxes.distinct)
    if isinstance(template, xr.DataArray | xr.Dataset):
        template = template.drop_vars(known, errors="ignore")
    job = SweepSpec(StatisticCall.of(bound, cache), failures_are_gaps=errors == "nan")
    if job.call.caching_warning:
        warn_user(job.call.caching_warning)
    gaps = job.failures_are_gaps or not selection.grid.present.all()
    graph = SweepGraph(job, boxes, sweep_token(job, selection), template, gaps=gaps)
    form = graph.form
    dataset = (
        _concatenate_tables(graph, selection)
        if form.is_table
        else _stack_results(graph, selection, known)
    )
    attrs = provenance(selection, whole) | bound.attrs
    result = dataset[form.example.only] if form.example.only else dataset
    of_all_boxes = {k: v for k, v in form.example.attrs.items() if k not in BOX_ATTRS}
    result.attrs = attrs | of_all_boxes | result.attrs
    return result


def _stack_results(
    graph: SweepGraph, selection: Selection, known: dict[str, xr.DataArray]
) -> xr.Dataset:
    places = graph.boxes.indices
    # A dimension that a scalar has dropped is left out at once: indexing takes a task a block.
    dims = tuple(dim for dim in GRID_DIMS if dim in selection.dims)
    axes = tuple(map(GRID_DIMS.index, dims))
    lazy = {name: v for name, v in graph.form.stacked.items() if name not in known}
    variables = {}
    for number, (name, variable) in enumerate(lazy.items()):
        layer = f"stack-{number}-{graph.token}"
        if graph.is_batched:
            array = _array_from_batches(graph, name, layer, axes)
        else:
            array = _array_from_boxes(graph, name, layer, axes, is_alone=len(lazy) == 1)
        variables[name] = xr.Variable((*dims, *variable.dims), array, variable.attrs)
    coords = box_coordinates(selection)
    for name, by_box in known.items():
        values = by_box.values[places]
        if (places == GAP).any():
            text = values.dtype.kind in "UO"
            values = values.astype(object if text else np.result_type(values, np.nan))
            values[places == GAP] = "" if text else np.nan
        coords[name] = xr.Variable((*GRID_DIMS, *by_box.dims[1:]), values, by_box.attrs)
    return drop_scalar_dims(_build_dataset(graph.form, variables, coords), selection)


def _array_from_boxes(
    graph: SweepGraph, name: str, layer: str, axes: tuple[int, ...], *, is_alone: bool
) -> da.Array:
    places, variable = graph.boxes.indices, graph.form.stacked[name]
    shape, dtype = variable.data.shape, variable.data.dtype
    chunks = [(1,) * places.shape[axis] for axis in axes] + [(size,) for size in shape]
    pieces = row_slices(shape[0], rows_per_chunk(variable)) if shape else []
    if len(pieces) > 1:
        chunks[len(axes)] = tuple(span.stop - span.start for span in pieces)
    elif is_alone and len(graph.boxes.distinct) == places.size:
        # Each box is one block and nothing else, so one task does for it instead of two.
        return graph.fused_array(
            partial(graph.tasks.compute_variable_task, name, axes), tuple(chunks), dtype
        )
    return graph.array(
        layer, partial(graph.tasks.extract_variable_task, name, axes, pieces), tuple(chunks), dtype
    )


def _array_from_batches(
    graph: SweepGraph, name: str, layer: str, axes: tuple[int, ...]
) -> da.Array:
    example, columns = graph.form.stacked[name].data, graph.boxes.indices.shape[1]
    of_grid = tuple(span.stop - span.start for span in graph.batch_spans), (1,) * columns
    chunks = (*(of_grid[axis] for axis in axes), *((size,) for size in example.shape))
    return graph.array(
        layer, partial(graph.tasks.extract_from_batch_task, name, axes), chunks, example.dtype
    )


def _concatenate_tables(graph: SweepGraph, selection: Selection) -> xr.Dataset:
    counts, places = graph.count_rows(), graph.boxes.indices
    order = places[places != GAP].tolist()
    step = min(BLOCK_ROWS, *map(rows_per_chunk, graph.form.stacked.values()))
    filled = [box for box in order if counts[box]] or order[:1]
    pieces = [(box, span) for box in filled for span in row_slices(counts[box], step)]
    variables = {}
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        layer, rest = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in rest))
        make = partial(graph.tasks.extract_rows_task, name, pieces)
        lazy = evenly_chunked(graph.array(layer, make, chunks, variable.data.dtype), step)
        variables[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    repeats, by_box = [counts[box] for box in order], row_labels(selection, places != GAP)
    coords = {name: repeat_along_rows(values, repeats) for name, values in by_box.items()}
    return _build_dataset(graph.form, variables, coords)


def _build_dataset(
    form: ResultSchema, stacked: dict[str, xr.Variable], coords: dict[str, xr.Variable]
) -> xr.Dataset:
    example = form.example.variables
    for name in filter(form.shared.__contains__, example):
        coords[name] = label_variable(example[name].dims, example[name].values, example[name].attrs)
    data = {name: v for name, v in stacked.items() if example[name].role == "data"}
    coords |= {name: variable for name, variable in stacked.items() if name not in data}
    # A result's own variable wins over a parameter of the same name.
    return xr.Dataset(data, {name: v for name, v in coords.items() if name not in data})
