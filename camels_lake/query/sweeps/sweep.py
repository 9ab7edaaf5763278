"""Sweeps: applying a function of one box to many runs and snapshots, as a lazy xarray object."""

from functools import partial
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.box.field_names import BOX_ATTRS
from camels_lake.errors import ResourceError, UsageError
from camels_lake.execution.tasks import warn_user
from camels_lake.query.chunks import (
    evenly_chunked,
    row_slices,
    rows_per_chunk,
    with_appendable_chunks,
)
from camels_lake.query.coordinates import (
    GRID_DIMS,
    box_coordinates,
    drop_scalar_dims,
    label_variable,
    row_labels,
    suite_coordinates,
)
from camels_lake.query.fetching.eager import fetch_together
from camels_lake.query.fetching.plan import on_preview
from camels_lake.query.fetching.redshifts import lazy_redshifts
from camels_lake.query.joining.arrays import join_arrays
from camels_lake.query.joining.tables import join_tables
from camels_lake.query.library_internals import repeat_along_rows
from camels_lake.query.provenance.recording import sweep_provenance, with_unread_parts
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.selections.selection import provenance
from camels_lake.query.selections.selection_list import LIST_DIMS, SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.graph import SweepGraph
from camels_lake.query.sweeps.list_schemas import check_schemas
from camels_lake.query.sweeps.planning import SweepPlan
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.terms import plan_terms
from camels_lake.query.sweeps.tokens import sweep_token
from camels_lake.query.sweeps.worker import SweepSpec
from camels_lake.query.table_boxes import TableBoxes, with_boxes
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance_attributes import derived_from, joined_record, with_provenance
from camels_lake.results.result import ResultVariable
from camels_lake.results.statistics.statistic import BoundStatistic, Statistic
from camels_lake.store.manifest import BLOCK_ROWS


class _PartSweep(NamedTuple):
    """The sweep of one suite and volume."""

    plan: SweepPlan
    graph: SweepGraph
    # The coordinates over the distinct boxes that are known without computing them.
    box_labels: dict[str, xr.DataArray]

    @property
    def lazy(self) -> dict[str, ResultVariable]:
        """The variables that the boxes have to be computed for."""
        stacked = self.graph.schema.stacked
        return {name: v for name, v in stacked.items() if name not in self.box_labels}

    @property
    def can_fuse(self) -> bool:
        """Whether each box gives just one chunk, so one task can both compute and extract it."""
        boxes, variables = self.graph.boxes, list(self.lazy.values())
        if (
            self.graph.is_batched
            or len(variables) != 1
            or len(boxes.distinct) != boxes.indices.size
        ):
            return False
        return len(_pieces(variables[0])) <= 1


def sweep(
    listed: SelectionList,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> Any:
    """Return a statistic of every selected box as one lazy xarray object, as `Lake.apply` does.

    Without a template, one box of each suite and volume is computed now. If the results are tables,
    all the boxes are. Warns if results that have a version cannot be cached.
    """
    planned = plan_terms(listed, cache, statistic, options, settings)
    terms = [(boxes, _part_sweeps(plans, cache, settings)) for boxes, plans in planned]
    every_part = [part for _, parts in terms for part in parts]
    warnings = (part.plan.call.caching_warning for part in every_part)
    for warning in dict.fromkeys(filter(None, warnings)):
        warn_user(warning)
    # What a query fetches is checked as a whole, so one layer must compute all its boxes.
    may_fuse = not every_part[0].plan.selection.source or (
        len(terms) == 1 and all(p.can_fuse and not p.graph.schema.is_table for p in every_part)
    )
    if len(every_part) > 1 and not may_fuse:
        SweepGraph.share_fetch_check([part.graph for part in every_part])
    results = [_term_result(*term, settings, may_fuse=may_fuse) for term in terms]
    result = _combined(statistic, options, results) if statistic.has_terms else results[0]
    return with_appendable_chunks(result)


def _term_result(
    listed: SelectionList, parts: list[_PartSweep], settings: SweepSettings, *, may_fuse: bool
) -> Any:
    """Return the lazy result of one statistic over all suites and volumes, with its provenance."""
    result = _joined_parts(listed, parts, settings, may_fuse=may_fuse)
    calls = [part.plan.call for part in parts]
    selections = with_unread_parts(listed, [part.plan.selection for part in parts])
    pairs = zip_longest(selections, calls, fillvalue=calls[0])
    return with_provenance(result, joined_record(list(starmap(sweep_provenance, pairs))))


def _combined(statistic: Statistic, options: dict[str, Any], results: list[Any]) -> Any:
    """Return the result of a statistic that has terms, over the boxes of the first of `results`."""
    bound = BoundStatistic(statistic, statistic.complete_options(**options))
    boxes = {dim: results[0][dim] for dim in (*LIST_DIMS, *GRID_DIMS) if dim in results[0].dims}
    combined = bound.combine([results[0], *(term.reindex(boxes) for term in results[1:])])
    combined.attrs.pop("version", None)  # the first term's
    combined.attrs["recipe"] = bound.attrs["recipe"]
    return derived_from(combined, statistic.id, results, bound.options)


def _joined_parts(
    listed: SelectionList, parts: list[_PartSweep], settings: SweepSettings, *, may_fuse: bool
) -> Any:
    """Return the lazy results of the sweeps of all suites and volumes as one."""
    graphs = [part.graph for part in parts]
    check_schemas(listed.dims, [(part.plan.selection, part.graph.schema) for part in parts])
    if graphs[0].schema.is_table:
        step = min(
            BLOCK_ROWS, *(rows_per_chunk(v) for g in graphs for v in g.schema.stacked.values())
        )
        tables, boxes = [], []
        for part, counts in zip(parts, SweepGraph.count_rows(graphs), strict=True):
            boxes.append(_table_boxes(part, counts))
            lengths = np.maximum(counts, 0).tolist()
            table = _concatenate_tables(part, boxes[-1], lengths, step, is_joined=bool(listed.dims))
            tables.append(_labelled(part, table))
        joined = join_tables(tables, listed.dims, step)
        return with_boxes(joined, boxes, tables, listed.dims, parameters=settings.parameters)
    arrays = [
        _labelled(part, _stack_results(part, fuse=may_fuse and part.can_fuse)) for part in parts
    ]
    if not listed.dims:
        return arrays[0]
    swept = {(part.plan.selection.suite, part.plan.selection.volume) for part in parts}
    for selection in listed.parts:
        if (selection.suite, selection.volume) not in swept:  # Its runs still have parameters.
            arrays.append(drop_scalar_dims(xr.Dataset({}, box_coordinates(selection)), selection))
    batched = all(graph.is_batched for graph in graphs)
    runs = max(graph.batch_slices[0].stop for graph in graphs) if batched else 1
    shared = frozenset().union(*(graph.schema.shared for graph in graphs))
    return join_arrays(listed, arrays, shared, runs_per_chunk=runs)


def _part_sweeps(plans: list[SweepPlan], cache: Cache, settings: SweepSettings) -> list[_PartSweep]:
    """Return the sweep of each plan. If failures are gaps, so is a part whose examples all fail."""
    statistic = plans[0].bound.statistic
    if plans[0].bound.has_labels and not statistic.is_built_in:
        # Its labels may expect every box in the index.
        fetched = fetch_together([p.selection for p in plans], f"The labels of {statistic.id}")
        for plan, selection in zip(plans, fetched, strict=True):
            plan.selection = selection
    parts, errors = [], []
    for plan in plans:
        try:
            parts.append(_part_sweep(plan, cache, settings))
        except Exception as error:
            if settings.errors != "nan" or isinstance(error, UsageError | ResourceError):
                raise
            errors.append((plan, error))
    if not parts:
        raise errors[0][1]
    for plan, failure in errors:
        names = " ".join(plan.selection.stored_names)
        warn_user(f"{plan.call.name} failed in {names}, which is left out: {failure}")
    return parts


def _part_sweep(plan: SweepPlan, cache: Cache, settings: SweepSettings) -> _PartSweep:
    """Return the sweep of one suite and volume, computing one box if there is no template."""
    selection, bound = plan.selection, plan.bound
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
    may_have_gaps = spec.failures_are_gaps or is_presumed or not selection.grid.present.all()
    token = sweep_token(spec, selection)
    graph = SweepGraph(spec, boxes, token, template, gaps=may_have_gaps, inputs=plan.inputs)
    return _PartSweep(plan, graph, box_labels)


def _labelled(part: _PartSweep, dataset: xr.Dataset) -> Any:
    """Return a part's Dataset, or its only variable, with attributes that say how it was made."""
    plan, example = part.plan, part.graph.schema.example
    result = dataset[example.sole_variable] if example.sole_variable else dataset
    shared_attrs = {name: value for name, value in example.attrs.items() if name not in BOX_ATTRS}
    attrs = provenance(plan.selection, plan.requested) | plan.bound.attrs
    result.attrs = attrs | shared_attrs | result.attrs
    return result


def _stack_results(part: _PartSweep, *, fuse: bool) -> xr.Dataset:
    """Return the boxes' results as a lazy Dataset, stacked along `run` and `snapshot`.

    With `fuse`, the tasks that compute the boxes return the chunks themselves.
    """
    graph, selection, box_labels = part.graph, part.plan.selection, part.box_labels
    box_indices = graph.boxes.indices
    # A dimension that a scalar has dropped is left out now: indexing later costs a task per chunk.
    dims = tuple(dim for dim in GRID_DIMS if dim in selection.dims)
    axes = tuple(map(GRID_DIMS.index, dims))
    variables = {}
    for number, (name, variable) in enumerate(part.lazy.items()):
        layer = f"stack-{number}-{graph.token}"
        if graph.is_batched:
            array = _array_from_batches(graph, name, layer, axes)
        else:
            array = _array_from_boxes(graph, name, layer, axes, fuse=fuse)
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


def _pieces(variable: ResultVariable) -> list[slice]:
    """Return the slices into which a variable's first axis is chunked; none for a scalar."""
    shape = variable.data.shape
    return row_slices(shape[0], rows_per_chunk(variable)) if shape else []


def _array_from_boxes(
    graph: SweepGraph, name: str, layer: str, axes: tuple[int, ...], *, fuse: bool
) -> da.Array:
    """Return the stacked Dask array of one variable, for a graph with a task for each box.

    `axes` are the grid axes that the array has. With `fuse`, the graph's compute layer is replaced
    by tasks that return the chunks directly.
    """
    box_indices, variable = graph.boxes.indices, graph.schema.stacked[name]
    shape, dtype, pieces = variable.data.shape, variable.data.dtype, _pieces(variable)
    chunks = [(1,) * box_indices.shape[axis] for axis in axes] + [(size,) for size in shape]
    if len(pieces) > 1:
        chunks[len(axes)] = tuple(span.stop - span.start for span in pieces)
    if fuse:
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


def _table_boxes(part: _PartSweep, counts: list[int]) -> TableBoxes:
    """Return the boxes of a table. `counts` has each distinct one's rows, or -1 if it failed."""
    selection, box_indices = part.plan.selection, part.graph.boxes.indices
    selection = selection.at_snapshots(selection.snapshots).up_to_date()  # for exact redshifts
    rows = np.where(box_indices == GAP, -1, np.array(counts)[box_indices])
    return TableBoxes(selection, rows >= 0, rows[rows >= 0])


def _concatenate_tables(
    part: _PartSweep, boxes: TableBoxes, counts: list[int], step: int, *, is_joined: bool
) -> xr.Dataset:
    """Return the computed tables, of `counts` rows, as one Dataset over `row` that is read lazily.

    Its chunks have at most `step` rows, and are equal unless it `is_joined` to others later.
    """
    graph, selection, box_indices = part.graph, boxes.selection, part.graph.boxes.indices
    order = box_indices[box_indices != GAP].tolist()
    non_empty = [box for box in order if counts[box]] or order[:1]
    pieces = [(box, span) for box in non_empty for span in row_slices(counts[box], step)]
    variables = {}
    for number, (name, variable) in enumerate(graph.schema.stacked.items()):
        layer, row_shape = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in row_shape))
        make = partial(graph.tasks.extract_rows_task, name, pieces)
        lazy = graph.array(layer, make, chunks, variable.data.dtype)
        lazy = lazy if is_joined else evenly_chunked(lazy, step)
        variables[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    repeats, by_box = boxes.rows_per_box.tolist(), row_labels(selection, boxes.present)
    coords = {name: repeat_along_rows(values, repeats) for name, values in by_box.items()}
    return _build_dataset(graph.schema, variables, suite_coordinates(selection) | coords)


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
    # A result's own variable or dimension wins over a parameter, suite or volume of the same name.
    taken = {*data, *(dim for v in example.values() for dim in v.dims if dim not in example)}
    # An index would compute those labels of a dimension that differ between boxes.
    unindexed = {name: v for name, v in stacked.items() if name in v.dims}
    taken |= unindexed.keys()
    dataset = xr.Dataset(data, {name: v for name, v in coords.items() if name not in taken})
    return dataset.assign_coords(xr.Coordinates(unindexed, indexes={})) if unindexed else dataset
