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
from camels_lake.execution.progress import track
from camels_lake.query.boxes import GAP, Boxes
from camels_lake.query.chunks import spans
from camels_lake.query.form import Form
from camels_lake.query.layers import BlockKey, LazyLayer
from camels_lake.query.sweep_tasks import SweepTasks
from camels_lake.query.tasks import Job, first_result
from camels_lake.query.tokens import form_token
from camels_lake.resources import io_map
from camels_lake.results.evaluate import lacking_parts
from camels_lake.results.result import Result
from camels_lake.store.records import fingerprint

_MOST_BOXES_PER_TASK = 64
_FEWEST_TASKS = 8
_MOST_TRIALS = 8
_SMALL_RESULT = 256 << 10  # bytes
_LOOKUP_SAMPLE = 16  # boxes

Chunks = tuple[tuple[int, ...], ...]


class Graph:
    """One task for each box, or for a batch of them, whose result other tasks take apart.

    No task is made until it is computed, so a graph of 100,000 boxes costs little.
    """

    def __init__(self, job: Job, boxes: Boxes, token: str, template: object, *, gaps: bool) -> None:
        """Without a `template`, the first box is computed now, to find the results' shape."""
        self.job, self.boxes, name = job, boxes, job.call.name
        self._tried: list[Any] = []  # the result that gave the form, if there is no template
        known: dict[int, Key] = {}
        if template is None:
            # Inside a partial, the options are safe from Dask's search for collections.
            attempt = dask.delayed(partial(first_result, job, self._trials()))
            with _persisted(attempt(dask_key_name=f"first-result-{token}")) as trial:
                first = trial[1]
                self._tried, known = [first], {trial[0].compute(): first.key}
                form = dask.delayed(Form.of)(
                    first.result, name, declared=False, gaps=gaps
                ).compute()
        else:
            form = Form.of(Result.of(template, name), name, declared=True, gaps=gaps)
        self.form, self.job = form, replace(job, form=form)
        self.is_batched = not form.is_table and (
            job.call.bound.statistic.brief or self._is_a_lookup()
        )
        self.token = fingerprint([token, form_token(form), self.is_batched])
        self.name = f"{job.task_name}-{self.token}"
        self.tasks = SweepTasks(self.name, self.token, boxes.places, known)
        if self.is_batched:
            spans, columns = self.batch_spans, boxes.places.shape[1]
            self._compute_with(partial(self.tasks.batch, spans), (len(spans), columns))
        else:
            self._compute_with(self.tasks.box, (len(boxes.distinct),))
        track(self.name, name.replace("_", " ").capitalize())

    def _is_a_lookup(self) -> bool:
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
        latest = self.boxes.places.max(axis=0)
        numbers = sorted({*drawn.tolist(), *latest[latest != GAP].tolist()}, reverse=True)
        sample = [boxes[number] for number in numbers]
        lacking = partial(lacking_parts, job.call)
        with suppress(LakeError):  # it is for the box's own task to report
            return not (lacking(sample[0]) or any(io_map(lacking, sample[1:], remote=remote)))
        return False

    def _trials(self) -> list[Box]:
        return self.boxes.distinct[: _MOST_TRIALS if self.job.lenient else 1]

    @property
    def batch_spans(self) -> list[slice]:
        """The runs of each task, if boxes are batched."""
        runs = len(self.boxes.places)
        return spans(runs, min(_MOST_BOXES_PER_TASK, -(-runs // _FEWEST_TASKS)))

    def _compute_with(self, make: Callable[[BlockKey], Task], blocks: tuple[int, ...]) -> None:
        boxes = {self.tasks.boxes_key: self.boxes.distinct}
        self._set_results(LazyLayer(self.name, blocks, make, boxes), self._tried)

    def _set_results(self, results: Mapping[Any, Any], inputs: list[Any]) -> None:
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
            self._set_results(dict(results.dask), [])
            count = partial(self.tasks.row_count, next(iter(self.form.stacked)))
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

    def only_array(
        self, make: Callable[[BlockKey], Task], chunks: Chunks, dtype: np.dtype
    ) -> da.Array:
        """Return an array whose tasks compute their boxes themselves. It can have no siblings."""
        self._compute_with(make, tuple(map(len, chunks)))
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
