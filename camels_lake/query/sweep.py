"""Lifting a function of one box over runs and snapshots, as lazy xarray objects."""

import itertools
import math
import uuid
from dataclasses import replace
from typing import Any, Literal

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from camels_lake.box.recipes import recipe_of
from camels_lake.errors import MissingDataError, check_choice
from camels_lake.execution.progress import track
from camels_lake.query.boxes import GAP, Boxes, boxes_of
from camels_lake.query.form import ROW, Form
from camels_lake.query.index import GRID, drop_scalar_dims, labels, provenance
from camels_lake.query.selection import Selection
from camels_lake.query.tasks import Job, compute, extract, row_count
from camels_lake.stats.statistic import Statistic
from camels_lake.store.cache import Cache
from camels_lake.store.results import Result, Variable

Missing = Literal["raise", "nan", "drop"]
_CHUNK_BYTES = 128 << 20


def sweep(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    *,
    template: object = None,
    missing: Missing = "raise",
) -> Any:
    check_choice("missing", missing, ["raise", "nan", "drop"])
    options = statistic.options(**options)
    present = selection.grid.present
    if not present.any() or (missing == "raise" and not present.all()):
        way_out = (
            ' Pass missing="nan" or missing="drop" to go on without them.' * present.any().item()
        )
        raise MissingDataError(selection.describe_gaps() + way_out)
    whole = selection
    if missing == "drop" and not present.all():
        selection = selection.without_gaps()
    boxes = boxes_of(selection, cache)
    cached = statistic.version is not None and cache.write_to
    recipe = recipe_of(statistic.function, statistic.version, options) if cached else None
    graph = _Graph(Job(statistic, options, recipe), boxes)
    if template is None and statistic.template:
        template = statistic.template(boxes.distinct[0], **options)
    form = graph.settle_form(template, gaps=not selection.grid.present.all())
    if form.is_table:
        dataset = _table(graph, selection)
    else:
        dataset = _stack(graph, selection, statistic.known(boxes.distinct, options))
    attrs = provenance(selection) | statistic.recipe(options)
    if len(selection.runs) < len(whole.runs):
        attrs["runs"] += f" ({len(whole.runs) - len(selection.runs):,} dropped for gaps)"
    result = dataset[form.example.only] if form.example.only else dataset
    result.attrs = attrs | form.example.attrs | result.attrs
    return result


class _Graph:
    """One task a box, whose result other tasks take apart."""

    def __init__(self, job: Job, boxes: Boxes) -> None:
        self.job, self.boxes = job, boxes
        self.token = uuid.uuid4().hex
        self.name = f"{job.statistic.name.replace('_', '-')}-{self.token}"
        self.job_key = f"recipe-{self.token}"

    @property
    def form(self) -> Form:
        assert self.job.form is not None
        return self.job.form

    def settle_form(self, template: object, *, gaps: bool) -> Form:
        """Fix the results' shape, by computing the first box if there is no example."""
        name, first = self.job.statistic.name, None
        if template is None:
            first = dask.delayed(compute, traverse=False)(
                self.job, self.boxes.distinct[0]
            ).persist()
            form = dask.delayed(Form.of)(first.result, name, declared=False, gaps=gaps).compute()
        else:
            form = Form.of(Result.of(template, name), name, declared=True, gaps=gaps)
        self.job = replace(self.job, form=form)
        tasks = {}
        for number, box in enumerate(self.boxes.distinct):
            known = TaskRef(first.key) if first is not None and number == 0 else None
            key = self.name, number
            tasks[key] = Task(key, compute, TaskRef(self.job_key), box, known)
        self._set_results(tasks, [] if first is None else [first])
        track(self.name, name.replace("_", " ").capitalize())
        return form

    def _set_results(self, tasks: dict[Any, Any], dependencies: list[Any]) -> None:
        tasks[self.job_key] = DataNode(self.job_key, self.job)
        self.graph = HighLevelGraph.from_collections(self.name, tasks, dependencies)

    def count_rows(self) -> list[int]:
        """Compute every box, leaving the results where they were made."""
        keys = [(self.name, number) for number in range(len(self.boxes.distinct))]
        held = da.Array(self.graph, self.name, ((1,) * len(keys),), meta=np.empty(0, object))
        self._set_results(dict(held.persist(optimize_graph=False).dask), [])
        column, name = next(iter(self.form.stacked)), f"count-rows-{self.token}"
        counts = {
            (name, key[1]): Task((name, key[1]), row_count, TaskRef(key), column) for key in keys
        }
        return self.array(name, counts, held.chunks, np.dtype(int)).compute().tolist()

    def part(self, key: Any, box: int, variable: str, rows: slice | None, lead: int) -> Task:
        references = TaskRef(self.job_key), TaskRef((self.name, box))
        return Task(key, extract, *references, variable, rows, lead)

    def array(self, name: str, tasks: dict[Any, Task], chunks: Any, dtype: np.dtype) -> da.Array:
        dependencies = {**self.graph.dependencies, name: {self.name}}
        graph = HighLevelGraph({**self.graph.layers, name: tasks}, dependencies)
        return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _spans(length: int, variable: Variable) -> list[slice]:
    """Pieces of a variable's first axis that make chunks of a sensible size."""
    row_bytes = math.prod(variable.data.shape[1:]) * variable.data.dtype.itemsize
    step = max(1, _CHUNK_BYTES // max(1, row_bytes))
    return [slice(start, min(start + step, length)) for start in range(0, max(1, length), step)]


def _stack(graph: _Graph, selection: Selection, known: dict[str, xr.DataArray]) -> xr.Dataset:
    places = graph.boxes.places
    variables = {}
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        if name in known:
            continue
        shape, dtype = variable.data.shape, variable.data.dtype
        spans = _spans(shape[0], variable) if shape else []
        heights = [(span.stop - span.start,) for span in spans] or [()]
        layer, tasks = f"stack-{number}-{graph.token}", {}
        for (row, column), box in zip(
            np.ndindex(places.shape), places.ravel().tolist(), strict=True
        ):
            for piece, height in enumerate(heights):
                key = (layer, row, column, *(piece, *[0] * len(shape))[: len(shape)])
                if box == GAP:
                    blank = "" if dtype.kind == "O" else np.nan
                    tasks[key] = Task(key, np.full, (1, 1, *height, *shape[1:]), blank, dtype)
                else:
                    tasks[key] = graph.part(key, box, name, spans[piece] if spans else None, 2)
        first = [tuple(itertools.chain(*heights))] if shape else []
        chunks = (*((1,) * size for size in places.shape), *first, *((n,) for n in shape[1:]))
        lazy = graph.array(layer, tasks, chunks, dtype)
        variables[name] = xr.Variable((*GRID, *variable.dims), lazy, variable.attrs)
    coords = labels(selection)
    for name, by_box in known.items():
        values = np.concatenate([by_box.values, np.full_like(by_box.values[:1], np.nan)])[places]
        coords[name] = xr.Variable((*GRID, *by_box.dims[1:]), values, by_box.attrs)
    return drop_scalar_dims(_assemble(graph.form, variables, coords), selection)


def _table(graph: _Graph, selection: Selection) -> xr.Dataset:
    counts, places = graph.count_rows(), graph.boxes.places
    order = places[places != GAP].tolist()
    variables = {}
    for number, (name, variable) in enumerate(graph.form.stacked.items()):
        layer, rest = f"concatenate-{number}-{graph.token}", variable.data.shape[1:]
        pieces = [(box, span) for box in order for span in _spans(counts[box], variable)]
        keys = [(layer, piece, *[0] * len(rest)) for piece in range(len(pieces))]
        tasks = {
            key: graph.part(key, box, name, span, 0)
            for key, (box, span) in zip(keys, pieces, strict=True)
        }
        chunks = (tuple(span.stop - span.start for _, span in pieces), *((n,) for n in rest))
        lazy = graph.array(layer, tasks, chunks, variable.data.dtype)
        variables[name] = xr.Variable(variable.dims, lazy, variable.attrs)
    of_grid, repeats = labels(selection), [counts[box] for box in order]
    sizes = dict(zip(GRID, places.shape, strict=True))
    coords = {
        name: xr.Variable(ROW, of_grid[name].set_dims(sizes).values[places != GAP].repeat(repeats))
        for name in ("run", "snapshot", "set", "redshift")
    }
    return _assemble(graph.form, variables, coords)


def _assemble(
    form: Form, stacked: dict[str, xr.Variable], coords: dict[str, xr.Variable]
) -> xr.Dataset:
    example = form.example.variables
    for name in filter(form.shared.__contains__, example):
        values = example[name].values
        text = values.dtype.kind == "U"
        coords[name] = xr.Variable(
            example[name].dims, values.astype(object) if text else values, example[name].attrs
        )
    data = {name: v for name, v in stacked.items() if example[name].role == "data"}
    coords |= {name: variable for name, variable in stacked.items() if name not in data}
    # A result's own variable wins over a parameter of the same name.
    return xr.Dataset(data, {name: v for name, v in coords.items() if name not in data})
