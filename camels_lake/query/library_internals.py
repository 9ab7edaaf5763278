"""The only uses in `query` of interfaces that Dask and xarray do not document as public.

- `LazyLayer` subclasses Dask's `Layer`, and relies on `has_legacy_tasks` and on how graphs are
  culled. Dask has no public way to make a task only when it is needed, and making every task of
  100,000 boxes would take far longer than computing a few of them.
- `repeat_along_rows` uses xarray's `fastpath`, without which the text of every row is copied.

`test_library_internals.py` fails if either library changes what these rely on.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from camels_lake.schema.products import ROW

BlockKey = tuple[Any, ...]  # the layer's name, then the block's index along each axis


class Preparation(NamedTuple):
    """A step that a constant goes through first, and that depends on which tasks are needed.

    The tasks get `prepare(constant, summarise(tasks))` in place of the constant at `key`.
    The step's function goes through `describe`, which tells progress bars of it.
    """

    key: str
    prepare: Callable[[Any, list[int]], object]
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
        self.name, self._blocks, self._make = name, blocks, make
        self._constants = {key: DataNode(key, value) for key, value in (constants or {}).items()}
        self._preparation = preparation
        self._prepared_key = [f"plan-{name}"] if preparation else []  # for all of the tasks

    def __len__(self) -> int:
        """Return the number of constants and tasks, without making any task."""
        return len(self._constants) + len(self._prepared_key) + math.prod(self._blocks)

    def __iter__(self) -> Iterator[Key]:
        """Iterate over the keys of the constants and then of the tasks, making no task."""
        return itertools.chain(self._constants, self._prepared_key, self._block_keys())

    def _block_keys(self) -> Iterator[BlockKey]:
        """Iterate over the keys of the blocks."""
        return itertools.product([self.name], *map(range, self._blocks))

    def __contains__(self, key: object) -> bool:
        """Return whether a key is that of a constant, or of a block within the layer's shape."""
        if not isinstance(key, tuple):
            return key in self._constants or key in self._prepared_key
        if key[:1] != (self.name,) or len(key) != 1 + len(self._blocks):
            return False
        return all(0 <= index < size for index, size in zip(key[1:], self._blocks, strict=True))

    def __getitem__(self, key: Key) -> GraphNode:
        """Return a newly made task for a block's key, or a constant's node; else `KeyError`."""
        if key not in self:
            raise KeyError(key)
        if key in self._prepared_key:
            return self._preparing_task(list(map(self._task, self._block_keys())), str(key))
        if not isinstance(key, tuple):
            return self._constants[str(key)]
        task = self._task(key)
        return self._after(self._prepared_key[0], task) if self._preparation else task

    def _task(self, key: BlockKey) -> Task:
        """Return a newly made task, which refers to the constants as they are."""
        # Dask's indexing can put NumPy integers in keys, which a scheduler cannot send.
        return self._make((self.name, *map(int, key[1:])))

    def _preparing_task(self, tasks: list[Task], key: str | None = None) -> Task:
        """Return the task of the preparation for some tasks, by default named after those."""
        assert self._preparation is not None
        constant, prepare, summarise, describe = self._preparation
        summary = summarise(tasks)
        key = key or f"plan-{tokenize(self.name, np.array(summary))}"
        # Inside a partial, a long list is safe from Dask's search for keys.
        return Task(key, describe(partial(_prepare, prepare, summary)), TaskRef(constant))

    def _after(self, prepared: Key, task: Task) -> Task:
        """Return a task that takes the result of the task `prepared` in place of its constant."""
        assert self._preparation is not None
        return task.substitute({self._preparation.key: prepared})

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
        tasks = [self._task(key) for key in keys if isinstance(key, tuple) and key in self]
        if tasks and self._preparation:
            first = self._preparing_task(tasks)
            tasks = [first, *(self._after(first.key, task) for task in tasks)]
        # The constants come first, so that Dask still has keys to look for after this layer. Once
        # it has none, it keeps the remaining layers whole instead of culling them.
        nodes = {node.key: node for node in [*self._constants.values(), *tasks]} if tasks else {}
        dependencies = {key: set(node.dependencies) for key, node in nodes.items()}
        return MaterializedLayer(nodes, annotations=self.annotations), dependencies


def _prepare(prepare: Callable[[Any, list[int]], object], summary: list[int], value: Any) -> object:
    """Return a constant as its preparation leaves it."""
    return prepare(value, summary)


def repeat_along_rows(values: np.ndarray, counts: list[int]) -> xr.Variable:
    """Return a variable over `row` in which each box's value is repeated for its `counts` rows."""
    return xr.Variable(ROW, values.repeat(counts), fastpath=True)
