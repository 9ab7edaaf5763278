"""The only uses in `query` of interfaces that Dask and xarray do not document as public.

- `LazyLayer` subclasses Dask's `Layer`, and relies on `has_legacy_tasks` and on how graphs are
  culled. Dask has no public way to make a task only when it is needed, and making every task of
  100,000 boxes would take far longer than computing a few of them.
- `repeat_along_rows` uses xarray's `fastpath`, without which the text of every row is copied.

`test_library_internals.py` fails if either library changes what these rely on.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from camels_lake.schema.products import ROW

BlockKey = tuple[Any, ...]  # the layer's name, then the block's index along each axis


class Preparation(NamedTuple):
    """A step that constants go through first, and that depends on which tasks are needed.

    `prepare` is given a list of (context, constant, `summarise` of the tasks that use it), and
    returns what the tasks get in place of each constant. The step's function goes through
    `describe`, which tells progress bars of it.
    """

    contexts: Mapping[str, object]  # by the key of each constant
    prepare: Callable[[list[tuple[Any, Any, list[int]]]], Sequence[object]]
    summarise: Callable[[list[Task]], list[int]]
    describe: Callable[[Callable[..., object]], Callable[..., object]] = partial


class LazyLayer(Layer):
    """A layer of a Dask graph that makes each task only when a computation needs it.

    `blocks` is the number of tasks along each axis, and `make(key)` returns the task of one key.
    `constants` are values that the tasks refer to by key. On a cluster, `make` is pickled and runs
    on the scheduler. A `preparation` becomes a task that all the others wait for.
    """

    has_legacy_tasks = False  # or Dask would make every task to find that out

    def __init__(
        self,
        name: str,
        blocks: tuple[int, ...],
        make: Callable[[BlockKey], Task],
        constants: Mapping[str, object] | None = None,
        preparation: Preparation | None = None,
    ) -> None:
        super().__init__()
        self.name, self._grids = name, {name: (blocks, make)}
        self._constants = {key: DataNode(key, value) for key, value in (constants or {}).items()}
        self._preparation = preparation

    @classmethod
    def in_place_of(
        cls,
        layers: Iterable[Layer],
        name: str,
        blocks: tuple[int, ...],
        make: Callable[[BlockKey], Task],
    ) -> "LazyLayer":
        """Return a layer with new tasks, and some others' constants, prepared together."""
        new, lazy = cls(name, blocks, make), [each for each in layers if isinstance(each, cls)]
        new._constants = {key: node for each in lazy for key, node in each._constants.items()}
        if steps := [each._preparation for each in lazy if each._preparation]:
            contexts = {key: value for step in steps for key, value in step.contexts.items()}
            new._preparation = steps[0]._replace(contexts=contexts)
        return new

    @classmethod
    def merged(cls, layers: Sequence["LazyLayer"], name: str) -> "LazyLayer":
        """Return one layer with all the tasks of some others, which wait for one preparation."""
        new = cls.in_place_of(layers, name, *next(iter(layers[0]._grids.values())))
        new._grids = {key: grid for each in layers for key, grid in each._grids.items()}
        return new

    @property
    def _prepared_key(self) -> list[str]:
        """A list of the key of the preparation for all of the tasks, if there is one."""
        return [f"plan-{self.name}"] if self._preparation else []

    def __len__(self) -> int:
        """Return the number of constants and tasks, without making any task."""
        tasks = sum(math.prod(blocks) for blocks, _ in self._grids.values())
        return len(self._constants) + len(self._prepared_key) + tasks

    def __iter__(self) -> Iterator[Key]:
        """Iterate over the keys of the constants and then of the tasks, making no task."""
        return itertools.chain(self._constants, self._prepared_key, self._block_keys())

    def _block_keys(self) -> Iterator[BlockKey]:
        """Iterate over the keys of the blocks."""
        return itertools.chain.from_iterable(
            itertools.product([name], *map(range, blocks))
            for name, (blocks, _) in self._grids.items()
        )

    def __contains__(self, key: object) -> bool:
        """Return whether a key is that of a constant, or of a block within the layer's shape."""
        if not isinstance(key, tuple):
            return key in self._constants or key in self._prepared_key
        if not key or key[0] not in self._grids:
            return False
        blocks, _ = self._grids[key[0]]
        return len(key) == 1 + len(blocks) and all(
            0 <= index < size for index, size in zip(key[1:], blocks, strict=True)
        )

    def __getitem__(self, key: Key) -> GraphNode:
        """Return a newly made task for a block's key, or a constant's node; else `KeyError`."""
        if key not in self:
            raise KeyError(key)
        if key in self._prepared_key:
            return self._preparing_task(list(map(self.task, self._block_keys())), str(key))
        if not isinstance(key, tuple):
            return self._constants[str(key)]
        task = self.task(key)
        return self._after(self._prepared_key[0], task) if self._preparation else task

    def task(self, key: BlockKey) -> Task:
        """Return a newly made task, which refers to the constants as they are."""
        _, make = self._grids[key[0]]
        # Dask's indexing can put NumPy integers in keys, which a scheduler cannot send.
        return make((key[0], *map(int, key[1:])))

    def _preparing_task(self, tasks: list[Task], key: str | None = None) -> Task:
        """Return the task of the preparation for some tasks, by default named after those."""
        assert self._preparation is not None
        contexts, prepare, summarise, describe = self._preparation
        users = {name: [task for task in tasks if name in task.dependencies] for name in contexts}
        summaries = {name: summarise(using) for name, using in users.items() if using}
        key = key or f"plan-{tokenize(self.name, {k: np.array(s) for k, s in summaries.items()})}"
        # Inside a partial, a long list is safe from Dask's search for keys.
        function = partial(_prepare, prepare, contexts, summaries)
        return Task(key, describe(function), *map(TaskRef, summaries))

    def _after(self, prepared: Key, task: Task) -> Task:
        """Return a task that takes its constant from the result of the task `prepared`."""
        assert self._preparation is not None
        names = [name for name in self._preparation.contexts if name in task.dependencies]
        return task.substitute({n: Task(n, itemgetter(n), TaskRef(prepared)) for n in names})

    def is_materialized(self) -> bool:
        """Return False, which tells Dask that the tasks do not exist yet."""
        return False

    def get_output_keys(self) -> set[Key]:
        """Return the keys of all the tasks and constants, without making any task."""
        return set(self)

    def cull(
        self, keys: set[Key], all_hlg_keys: Collection[Key]
    ) -> tuple[Layer, Mapping[Key, set[Key]]]:
        """Make only the tasks of `keys`. Return them as a layer, with the dependencies of each.

        Keys of other layers are ignored. The layer also has all the constants, if it has any task.
        """
        tasks = [self.task(key) for key in keys if isinstance(key, tuple) and key in self]
        if tasks and self._preparation:
            first = self._preparing_task(tasks)
            tasks = [first, *(self._after(first.key, task) for task in tasks)]
        # The constants come first, so that Dask still has keys to look for after this layer. Once
        # it has none, it keeps the remaining layers whole instead of culling them.
        nodes = {node.key: node for node in [*self._constants.values(), *tasks]} if tasks else {}
        dependencies = {key: set(node.dependencies) for key, node in nodes.items()}
        return MaterializedLayer(nodes, annotations=self.annotations), dependencies


def _prepare(
    prepare: Callable[[list[tuple[Any, Any, list[int]]]], Sequence[object]],
    contexts: Mapping[str, object],
    summaries: dict[str, list[int]],
    *values: object,
) -> dict[str, object]:
    """Return the constants that have `summaries` as their preparation leaves them, by key."""
    items = [(contexts[k], v, s) for (k, s), v in zip(summaries.items(), values, strict=True)]
    return dict(zip(summaries, prepare(items), strict=True)) if items else {}


def removable_layer(array: da.Array) -> Layer | None:
    """Return an array's last layer if another array's tasks may include its tasks, or else None.

    That is so for a `LazyLayer`, and for a graph of one layer that has just a task for each chunk.
    """
    layer = array.dask.layers.get(array.name)
    if isinstance(layer, LazyLayer):
        return layer
    is_alone = isinstance(layer, MaterializedLayer) and len(array.dask.layers) == 1
    if is_alone and all(isinstance(t, Task) and not t.dependencies for t in layer.values()):
        return layer
    return None


def repeat_along_rows(values: np.ndarray, counts: list[int]) -> xr.Variable:
    """Return a variable over `row` in which each box's value is repeated for its `counts` rows."""
    return xr.Variable(ROW, values.repeat(counts), fastpath=True)
