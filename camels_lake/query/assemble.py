"""Putting the results of many boxes together as one lazy Dataset."""

import itertools
import operator

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import Task, TaskRef

from camels_lake.query.boxes import GAP
from camels_lake.query.chunks import evenly_chunked, rows_per_chunk, spans
from camels_lake.query.form import Form
from camels_lake.query.graph import Graph
from camels_lake.query.index import GRID, drop_scalar_dims, label, labels, repeated, row_labels
from camels_lake.query.selection import Selection
from camels_lake.query.tasks import blank
from camels_lake.store.manifest import BLOCK_ROWS


def stack(graph: Graph, selection: Selection, known: dict[str, xr.DataArray]) -> xr.Dataset:
    places = graph.boxes.places
    variables, lazy = {}, _from_batches if graph.is_batched else _from_boxes
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        if name not in known:
            array = lazy(graph, name, f"stack-{number}-{graph.token}")
            variables[name] = xr.Variable((*GRID, *variable.dims), array, variable.attrs)
    coords = labels(selection)
    for name, by_box in known.items():
        values = by_box.values[places]
        if (places == GAP).any():
            text = values.dtype.kind in "UO"
            values = values.astype(object if text else np.result_type(values, np.nan))
            values[places == GAP] = "" if text else np.nan
        coords[name] = xr.Variable((*GRID, *by_box.dims[1:]), values, by_box.attrs)
    return drop_scalar_dims(_assemble(graph.form, variables, coords), selection)


def _from_boxes(graph: Graph, name: str, layer: str) -> da.Array:
    places, variable = graph.boxes.places, graph.form.stacked[name]
    shape, dtype = variable.data.shape, variable.data.dtype
    pieces = spans(shape[0], rows_per_chunk(variable)) if shape else []
    heights = [(span.stop - span.start,) for span in pieces] or [()]
    tasks = {}
    for (row, column), box in zip(np.ndindex(places.shape), places.ravel().tolist(), strict=True):
        for piece, height in enumerate(heights):
            key = (layer, row, column, *(piece, *[0] * len(shape))[: len(shape)])
            if box == GAP:
                tasks[key] = Task(key, blank, (1, 1, *height, *shape[1:]), dtype)
            else:
                tasks[key] = graph.part(key, box, name, pieces[piece] if pieces else None, 2)
    first = [tuple(itertools.chain(*heights))] if shape else []
    chunks = (*((1,) * size for size in places.shape), *first, *((n,) for n in shape[1:]))
    return graph.array(layer, tasks, chunks, dtype)


def _from_batches(graph: Graph, name: str, layer: str) -> da.Array:
    example, columns = graph.form.stacked[name].data, graph.boxes.places.shape[1]
    heights = tuple(span.stop - span.start for span in graph.batch_spans)
    tasks = {}
    for place in np.ndindex(len(heights), columns):
        key = (layer, *place, *[0] * len(example.shape))
        tasks[key] = Task(key, operator.getitem, TaskRef((graph.name, *place)), name)
    chunks = (heights, (1,) * columns, *((n,) for n in example.shape))
    return graph.array(layer, tasks, chunks, example.dtype)


def concatenate(graph: Graph, selection: Selection) -> xr.Dataset:
    counts, places = graph.count_rows(), graph.boxes.places
    order = places[places != GAP].tolist()
    step = min(BLOCK_ROWS, *map(rows_per_chunk, graph.form.stacked.values()))
    filled = [box for box in order if counts[box]] or order[:1]
    pieces = [(box, span) for box in filled for span in spans(counts[box], step)]
    variables = {}
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        layer, rest = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        keys = [(layer, piece, *[0] * len(rest)) for piece in range(len(pieces))]
        tasks = {
            key: graph.part(key, box, name, span, 0)
            for key, (box, span) in zip(keys, pieces, strict=True)
        }
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in rest))
        lazy = evenly_chunked(graph.array(layer, tasks, chunks, variable.data.dtype), step)
        variables[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    repeats, by_box = [counts[box] for box in order], row_labels(selection, places != GAP)
    coords = {name: repeated(values, repeats) for name, values in by_box.items()}
    return _assemble(graph.form, variables, coords)


def _assemble(
    form: Form, stacked: dict[str, xr.Variable], coords: dict[str, xr.Variable]
) -> xr.Dataset:
    example = form.example.variables
    for name in filter(form.shared.__contains__, example):
        coords[name] = label(example[name].dims, example[name].values, example[name].attrs)
    data = {name: v for name, v in stacked.items() if example[name].role == "data"}
    coords |= {name: variable for name, variable in stacked.items() if name not in data}
    # A result's own variable wins over a parameter of the same name.
    return xr.Dataset(data, {name: v for name, v in coords.items() if name not in data})
