"""The Dask graph of a sweep."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task
from dask.typing import Key

from camels_lake.box.box import Box
from camels_lake.box.tracing import reader_of
from camels_lake.errors import LakeError
from camels_lake.execution.active import active_client
from camels_lake.execution.progress import track_layer
from camels_lake.query.chunks import row_slices
from camels_lake.query.library_internals import BlockKey, LazyLayer
from camels_lake.query.selections.boxes import GAP, BoxLookup
from camels_lake.query.sweeps.result_schema import ResultSchema
from camels_lake.query.sweeps.task_factory import SweepTaskFactory
from camels_lake.query.sweeps.tokens import schema_token
from camels_lake.query.sweeps.worker import SweepSpec, first_successful_box
from camels_lake.results.evaluate import parts_to_compute
from camels_lake.results.result import Result
from camels_lake.runtime.threads import io_map
from camels_lake.store.records import fingerprint

_MOST_BOXES_PER_TASK = 64
_FEWEST_TASKS = 8
_MOST_TRIALS = 8
_SMALL_RESULT = 256 << 10  # bytes
_LOOKUP_SAMPLE = 16  # boxes

Chunks = tuple[tuple[int, ...], ...]


class SweepGraph:
    """One task for each box, or for a batch of them, whose result other tasks take apart.

    No task is made until it is computed, so a graph of 100,000 boxes costs little.
    """

    def __init__(
        self, job: SweepSpec, boxes: BoxLookup, token: str, template: object, *, gaps: bool
    ) -> None:
        """Without a `template`, the first box is computed now, to find the results' shape."""
        self.job, self.boxes, name = job, boxes, job.call.name
        self._tried: list[Any] = []  # the result that gave the form, if there is no template
        known: dict[int, Key] = {}
        if template is None:
            # Inside a partial, the options are safe from Dask's search for collections.
            attempt = dask.delayed(partial(first_successful_box, job, self._trial_boxes()))
            with _persisted(attempt(dask_key_name=f"first-result-{token}")) as trial:
                first = trial[1]
                self._tried, known = [first], {trial[0].compute(): first.key}
                form = dask.delayed(ResultSchema.of)(
                    first.result, name, declared=False, gaps=gaps
                ).compute()
        else:
            form = ResultSchema.of(Result.of(template, name), name, declared=True, gaps=gaps)
        self.form, self.job = form, replace(job, form=form)
        self.is_batched = not form.is_table and (
            job.call.bound.statistic.brief or self._is_cache_lookup()
        )
        self.token = fingerprint([token, schema_token(form), self.is_batched])
        self.name = f"{job.task_name}-{self.token}"
        self.tasks = SweepTaskFactory(self.name, self.token, boxes.indices, known)
        if self.is_batched:
            spans, columns = self.batch_spans, boxes.indices.shape[1]
            self._set_compute_layer(
                partial(self.tasks.compute_batch_task, spans), (len(spans), columns)
            )
        else:
            self._set_compute_layer(self.tasks.compute_box_task, (len(boxes.distinct),))
        track_layer(self.name, name.replace("_", " ").capitalize())

    def _is_cache_lookup(self) -> bool:
        """Whether there are only small results to fetch, from a cluster or over a network.

        That takes less than scheduling, or than waiting for one request after another.
        """
        job, boxes = self.job, self.boxes.distinct
        small = job.call.is_cached and self.form.example.nbytes <= _SMALL_RESULT
        remote = reader_of(boxes[0]).storage.is_remote
        if not (small and len(boxes) >= _LOOKUP_SAMPLE and (remote or active_client())):
            return False
        # Some at random, and one at each output. A wrong guess leaves a few to share a task.
        drawn = np.random.default_rng(0).choice(len(boxes), _LOOKUP_SAMPLE, replace=False)
        latest = self.boxes.indices.max(axis=0)
        numbers = sorted({*drawn.tolist(), *latest[latest != GAP].tolist()}, reverse=True)
        sample = [boxes[number] for number in numbers]
        lacking = partial(parts_to_compute, job.call)
        with suppress(LakeError):  # it is for the box's own task to report
            return not (lacking(sample[0]) or any(io_map(lacking, sample[1:], remote=remote)))
        return False

    def _trial_boxes(self) -> list[Box]:
        return self.boxes.distinct[: _MOST_TRIALS if self.job.failures_are_gaps else 1]

    @property
    def batch_spans(self) -> list[slice]:
        """The runs of each task, if boxes are batched."""
        runs = len(self.boxes.indices)
        return row_slices(runs, min(_MOST_BOXES_PER_TASK, -(-runs // _FEWEST_TASKS)))

    def _set_compute_layer(self, make: Callable[[BlockKey], Task], blocks: tuple[int, ...]) -> None:
        boxes = {self.tasks.boxes_key: self.boxes.distinct}
        self._rebuild_graph(LazyLayer(self.name, blocks, make, boxes), self._tried)

    def _rebuild_graph(self, results: Mapping[Any, Any], inputs: list[Any]) -> None:
        # The job has a layer of its own, so that the results are not a root of the graph. Dask
        # would make all the tasks of two roots in order to fuse them, as in `hydro / nbody`.
        job = self.tasks.job_key
        graph = HighLevelGraph.from_collections(self.name, results, inputs)
        self.graph = HighLevelGraph(
            {job: {job: DataNode(job, self.job)}, **graph.layers},
            {**graph.dependencies, job: set(), self.name: graph.dependencies[self.name] | {job}},
        )

    def count_rows(self) -> list[int]:
        """Compute every box, leaving the results where they were made."""
        chunks = ((1,) * len(self.boxes.distinct),)
        held = da.Array(self.graph, self.name, chunks, meta=np.empty(0, object))
        with _persisted(held, optimize_graph=False) as results:
            self._rebuild_graph(dict(results.dask), [])
            count = partial(self.tasks.count_rows_task, next(iter(self.form.stacked)))
            counts = self.array(f"count-rows-{self.token}", count, chunks, np.dtype(int))
            return np.asarray(counts.compute()).tolist()

    def array(
        self, name: str, make: Callable[[BlockKey], Task], chunks: Chunks, dtype: np.dtype
    ) -> da.Array:
        """Return an array whose blocks the tasks `make(key)` take from the boxes' results."""
        layers = {**self.graph.layers, name: LazyLayer(name, tuple(map(len, chunks)), make)}
        dependencies = {**self.graph.dependencies, name: {self.name, self.tasks.job_key}}
        graph = HighLevelGraph(layers, dependencies)
        return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))

    def fused_array(
        self, make: Callable[[BlockKey], Task], chunks: Chunks, dtype: np.dtype
    ) -> da.Array:
        """Return an array whose tasks compute their boxes themselves. It can have no siblings."""
        self._set_compute_layer(make, tuple(map(len, chunks)))
        return da.Array(self.graph, self.name, chunks, meta=np.empty((0,) * len(chunks), dtype))


@contextmanager
def _persisted(collection: Any, **options: Any) -> Iterator[Any]:
    """Yield `collection.persist()`, and have a cluster forget it if the block fails.

    A notebook keeps the traceback, so the same query would otherwise get the old failure back.
    """
    persisted = collection.persist(**options)
    try:
        yield persisted
    except BaseException:
        if active_client():
            from distributed import futures_of

            for future in futures_of(persisted):
                future.release()
        raise
