"""Putting the results of many boxes together as one lazy Dataset."""

from functools import partial

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.query.boxes import GAP
from camels_lake.query.chunks import evenly_chunked, rows_per_chunk, spans
from camels_lake.query.form import Form
from camels_lake.query.graph import Graph
from camels_lake.query.index import GRID, drop_scalar_dims, label, labels, repeated, row_labels
from camels_lake.query.selection import Selection
from camels_lake.store.manifest import BLOCK_ROWS


def stack(graph: Graph, selection: Selection, known: dict[str, xr.DataArray]) -> xr.Dataset:
    places = graph.boxes.places
    # A dimension that a scalar has dropped is left out at once: indexing takes a task a block.
    dims = tuple(dim for dim in GRID if dim in selection.dims)
    axes = tuple(map(GRID.index, dims))
    lazy = {name: v for name, v in graph.form.stacked.items() if name not in known}
    variables = {}
    for number, (name, variable) in enumerate(lazy.items()):
        layer = f"stack-{number}-{graph.token}"
        if graph.is_batched:
            array = _from_batches(graph, name, layer, axes)
        else:
            array = _from_boxes(graph, name, layer, axes, is_alone=len(lazy) == 1)
        variables[name] = xr.Variable((*dims, *variable.dims), array, variable.attrs)
    coords = labels(selection)
    for name, by_box in known.items():
        values = by_box.values[places]
        if (places == GAP).any():
            text = values.dtype.kind in "UO"
            values = values.astype(object if text else np.result_type(values, np.nan))
            values[places == GAP] = "" if text else np.nan
        coords[name] = xr.Variable((*GRID, *by_box.dims[1:]), values, by_box.attrs)
    return drop_scalar_dims(_assemble(graph.form, variables, coords), selection)


def _from_boxes(
    graph: Graph, name: str, layer: str, axes: tuple[int, ...], *, is_alone: bool
) -> da.Array:
    places, variable = graph.boxes.places, graph.form.stacked[name]
    shape, dtype = variable.data.shape, variable.data.dtype
    chunks = [(1,) * places.shape[axis] for axis in axes] + [(size,) for size in shape]
    pieces = spans(shape[0], rows_per_chunk(variable)) if shape else []
    if len(pieces) > 1:
        chunks[len(axes)] = tuple(span.stop - span.start for span in pieces)
    elif is_alone and len(graph.boxes.distinct) == places.size:
        # Each box is one block and nothing else, so one task does for it instead of two.
        return graph.only_array(partial(graph.tasks.whole, name, axes), tuple(chunks), dtype)
    return graph.array(layer, partial(graph.tasks.piece, name, axes, pieces), tuple(chunks), dtype)


def _from_batches(graph: Graph, name: str, layer: str, axes: tuple[int, ...]) -> da.Array:
    example, columns = graph.form.stacked[name].data, graph.boxes.places.shape[1]
    of_grid = tuple(span.stop - span.start for span in graph.batch_spans), (1,) * columns
    chunks = (*(of_grid[axis] for axis in axes), *((size,) for size in example.shape))
    return graph.array(layer, partial(graph.tasks.of_batch, name, axes), chunks, example.dtype)


def concatenate(graph: Graph, selection: Selection) -> xr.Dataset:
    counts, places = graph.count_rows(), graph.boxes.places
    order = places[places != GAP].tolist()
    step = min(BLOCK_ROWS, *map(rows_per_chunk, graph.form.stacked.values()))
    filled = [box for box in order if counts[box]] or order[:1]
    pieces = [(box, span) for box in filled for span in spans(counts[box], step)]
    variables = {}
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        layer, rest = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in rest))
        make = partial(graph.tasks.rows, name, pieces)
        lazy = evenly_chunked(graph.array(layer, make, chunks, variable.data.dtype), step)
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
