"""Building the Dask graph of a sweep."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task
from dask.typing import Key

from camels_lake.box.tracing import reader_of
from camels_lake.errors import LakeError
from camels_lake.execution.active import active_client
from camels_lake.query.chunks import row_slices
from camels_lake.query.failed_blocks import failure_check
from camels_lake.query.fetching.plan import Inputs, checked_boxes
from camels_lake.query.library_internals import BlockKey, LazyLayer, Preparation
from camels_lake.query.selections.boxes import GAP, BoxLookup
from camels_lake.query.sweeps.examples import example_indices
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.task_factory import Axes, SweepTaskFactory, boxes_of_tasks
from camels_lake.query.sweeps.tokens import schema_token
from camels_lake.query.sweeps.tracking import TaskTracker, trial_task
from camels_lake.query.sweeps.worker import BoxOutcome, SweepSpec, first_successful_box
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.result import Result
from camels_lake.runtime.threads import io_map
from camels_lake.store.records import fingerprint

_MOST_BOXES_PER_TASK = 64
_FEWEST_TASKS = 8
_SMALL_RESULT = 256 << 10  # bytes
_LOOKUP_SAMPLE = 16  # boxes

Chunks = tuple[tuple[int, ...], ...]


class SweepGraph:
    """A sweep's Dask graph: a task for each box or batch, whose result other tasks take apart.

    No task is made until it is computed, so a graph of 100,000 boxes costs little.
    """

    def __init__(
        self,
        spec: SweepSpec,
        boxes: BoxLookup,
        token: str,
        template: object,
        *,
        gaps: bool,
        inputs: Inputs | None = None,
    ) -> None:
        """Build the graph, and register its progress bar.

        Without a `template`, one box is computed now to find the schema. Boxes share tasks if the
        statistic is brief or seems to be cached already, unless it returns a table. `token`
        identifies the query, and `gaps` says whether any box may be a gap. If the lake has a
        source, what the needed boxes would fetch is checked before any of them is computed, from
        the statistic's `inputs` if those are known.
        """
        self.spec, self.boxes, name = spec, boxes, spec.call.name
        self._inputs = inputs
        failure_check.register()
        self._trial_outcomes: list[Any] = []  # the outcome that gave the schema, if any
        self._trial_keys: dict[int, Key] = {}  # its Dask key, by the box's index
        if template is None:
            schema = self._schema_by_trial(token, gaps)
        else:
            schema = ResultSchema.of(Result.of(template, name), name, from_template=True, gaps=gaps)
        self.schema, self.spec = schema, replace(spec, schema=schema)
        is_brief = spec.call.bound.is_brief
        self.is_batched = not schema.is_table and (is_brief or self._is_cache_lookup())
        self.token = fingerprint([token, schema_token(schema), self.is_batched])
        self.name = f"{spec.task_name}-{self.token}"
        self.tasks = SweepTaskFactory(self.name, self.token, boxes.indices, self._trial_keys)
        self._tracker = TaskTracker(spec.call, boxes)
        if self.is_batched:
            batches, snapshots = self.batch_slices, boxes.indices.shape[1]
            make = self._tracker.of_batches(
                partial(self.tasks.compute_batch_task, batches), batches
            )
            self._set_compute_layer(make, (len(batches), snapshots))
        else:
            make = self._tracker.of_boxes(self.tasks.compute_box_task)
            self._set_compute_layer(make, (len(boxes.distinct),))

    def _schema_by_trial(self, token: str, gaps: bool) -> ResultSchema:
        """Compute the first box now, and return the schema of its result.

        If failures are gaps, further boxes are tried until one succeeds. The outcome
        stays where it was computed and is recorded in this graph, so that the box is not computed
        again.
        """
        call = self.spec.call
        indices = example_indices(len(self.boxes.distinct), may_fail=self.spec.failures_are_gaps)
        boxes = {index: self.boxes.distinct[index] for index in indices}
        # Inside a partial, the options are hidden from Dask's search for lazy collections.
        trial = trial_task(partial(first_successful_box, self.spec, boxes), call, boxes[0], token)
        name = self.spec.task_name
        outcome = dask.delayed(itemgetter(1))(trial, dask_key_name=f"{name}-result-{token}")
        summarise = dask.delayed(partial(_index_and_schema, name=call.name, gaps=gaps))
        summary = summarise(trial, dask_key_name=f"{name}-schema-{token}-{gaps}")
        with _persisted(outcome, summary) as (outcome, summary):
            index, schema = summary.compute()
        self._trial_outcomes.append(outcome)
        self._trial_keys[index] = outcome.key
        return schema

    def _is_cache_lookup(self) -> bool:
        """Return whether the sweep seems only to fetch small cached results, so should be batched.

        It is judged by looking up a sample of the boxes in the cache. It is False unless there is
        either a cluster, where a fetch takes less time than scheduling its task, or a remote lake,
        where a batch can make its requests concurrently.
        """
        spec, boxes = self.spec, self.boxes.distinct
        is_small = spec.call.is_cached and self.schema.example.nbytes <= _SMALL_RESULT
        remote = reader_of(boxes[0]).storage.is_remote
        if not (is_small and len(boxes) >= _LOOKUP_SAMPLE and (remote or active_client())):
            return False
        # Sample some boxes at random, and one at each output. A wrong guess is harmless: a few
        # boxes that need computing then share a task.
        drawn = np.random.default_rng(0).choice(len(boxes), _LOOKUP_SAMPLE, replace=False)
        last_boxes = self.boxes.indices.max(axis=0)
        indices = sorted({*drawn.tolist(), *last_boxes[last_boxes != GAP].tolist()}, reverse=True)
        sample = [boxes[index] for index in indices]
        uncached_parts = partial(parts_to_compute, spec.call)
        with suppress(LakeError):  # the box's own task will report the error
            if uncached_parts(sample[0]):  # for a new query, this one lookup is enough
                return False
            return not any(io_map(uncached_parts, sample[1:], remote=remote))
        return False

    @property
    def batch_slices(self) -> list[slice]:
        """The slice of runs that each task computes, if boxes are batched."""
        runs = len(self.boxes.indices)
        return row_slices(runs, min(_MOST_BOXES_PER_TASK, math.ceil(runs / _FEWEST_TASKS)))

    def _set_compute_layer(self, make: Callable[[BlockKey], Task], blocks: tuple[int, ...]) -> None:
        """Set the tasks that compute the boxes: `make(key)`, over a grid of shape `blocks`."""
        boxes = {self.tasks.boxes_key: self.boxes.distinct}
        preparation = None
        if self.boxes.distinct.source:
            contexts = {self.tasks.boxes_key: (self.spec.call, self._inputs)}
            describe = self._tracker.of_planning
            preparation = Preparation(contexts, checked_boxes, boxes_of_tasks, describe)
        layer = LazyLayer(self.name, blocks, make, boxes, preparation)
        self._rebuild_graph(layer, self._trial_outcomes)

    def _rebuild_graph(self, results: Mapping[Any, Any], inputs: list[Any]) -> None:
        """Rebuild `graph` from the layer `results`, its Dask `inputs` and the spec."""
        # The spec has a layer of its own, so that the results are not a root of the graph. Dask
        # would make all the tasks of two roots in order to fuse them, as in `hydro / nbody`.
        spec_key = self.tasks.spec_key
        graph = HighLevelGraph.from_collections(self.name, results, inputs)
        spec_layer: dict[Key, Any] = {spec_key: DataNode(spec_key, self.spec)}
        layers = {spec_key: spec_layer, **graph.layers}
        dependencies = {**graph.dependencies, spec_key: set()}
        dependencies[self.name] = dependencies[self.name] | {spec_key}
        self.graph, self._results_layer = HighLevelGraph(layers, dependencies), self.name

    @staticmethod
    def share_fetch_check(graphs: Sequence["SweepGraph"]) -> None:
        """Give several sweeps one layer that computes their boxes, after one check of fetches."""
        name = f"{graphs[0].spec.task_name}-{fingerprint([each.token for each in graphs])}"
        layers: dict[str, Any] = {k: v for each in graphs for k, v in each.graph.layers.items()}
        below = {k: v for each in graphs for k, v in each.graph.dependencies.items()}
        layers[name] = LazyLayer.merged([layers.pop(each.name) for each in graphs], name)
        below[name] = set().union(*(below.pop(each.name) for each in graphs))
        for each in graphs:
            each.graph, each._results_layer = HighLevelGraph(layers, below), name

    @staticmethod
    def count_rows(graphs: Sequence["SweepGraph"]) -> list[list[int]]:
        """Compute every box of some sweeps now, and return the number of rows in each one's table.

        The results stay on the workers that made them, and the graphs refer to them from then on.
        """
        chunks = [((1,) * len(each.boxes.distinct),) for each in graphs]
        outcomes = [
            da.Array(each.graph, each.name, own, meta=np.empty(0, object))
            for each, own in zip(graphs, chunks, strict=True)
        ]
        with _persisted(*outcomes, optimize_graph=False) as persisted:
            counts = []
            for each, own, results in zip(graphs, chunks, persisted, strict=True):
                each._rebuild_graph(dict(results.dask), [])
                count = partial(each.tasks.count_rows_task, next(iter(each.schema.stacked)))
                counts.append(each.array(f"count-rows-{each.token}", count, own, np.dtype(int)))
            return [np.asarray(each).tolist() for each in dask.compute(*counts)]

    def array(
        self, name: str, make: Callable[[BlockKey], Task], chunks: Chunks, dtype: np.dtype
    ) -> da.Array:
        """Return a Dask array whose chunks the tasks `make(key)` take from the boxes' results."""
        layers = {**self.graph.layers, name: LazyLayer(name, tuple(map(len, chunks)), make)}
        dependencies = {**self.graph.dependencies, name: {self._results_layer, self.tasks.spec_key}}
        graph = HighLevelGraph(layers, dependencies)
        return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))

    def fused_array(
        self, make: Callable[[BlockKey], Task], axes: Axes, chunks: Chunks, dtype: np.dtype
    ) -> da.Array:
        """Return a Dask array whose tasks `make(key)` compute their boxes themselves.

        This replaces the graph's compute layer, so it must be the sweep's only array. `axes` are
        the grid axes that the array has.
        """
        self._set_compute_layer(self._tracker.of_cells(make, axes), tuple(map(len, chunks)))
        return da.Array(self.graph, self.name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _index_and_schema(
    trial: tuple[int, BoxOutcome], name: str, gaps: bool
) -> tuple[int, ResultSchema]:
    """Return the index of the box that a trial computed, and the schema of its result."""
    index, outcome = trial
    assert isinstance(outcome.result, Result)
    return index, ResultSchema.of(outcome.result, name, from_template=False, gaps=gaps)


@contextmanager
def _persisted(*collections: Any, **options: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the persisted collections, and make a cluster forget them if the `with` block fails.

    A notebook keeps the traceback alive, so repeating the query would otherwise return the old
    failure.
    """
    persisted = dask.persist(*collections, **options)
    try:
        yield persisted
    except BaseException:
        if active_client():
            from distributed import futures_of

            for future in futures_of(persisted):
                future.release()
        raise
