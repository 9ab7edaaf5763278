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
from typing import Any

import numpy as np
import xarray as xr
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task
from dask.typing import Key

from camels_lake.schema.products import ROW

BlockKey = tuple[Any, ...]  # the layer's name, then the block's index along each axis


class LazyLayer(Layer):
    """A layer of a Dask graph that makes each task only when a computation needs it.

    `blocks` is the number of tasks along each axis, and `make(key)` returns the task of one key.
    `constants` are values that the tasks refer to by key. On a cluster, `make` is pickled and runs
    on the scheduler.
    """

    has_legacy_tasks = False  # or Dask would make every task to find that out

    def __init__(
        self,
        name: str,
        blocks: tuple[int, ...],
        make: Callable[[BlockKey], Task],
        constants: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        self.name, self._blocks, self._make = name, blocks, make
        self._constants = {key: DataNode(key, value) for key, value in (constants or {}).items()}

    def __len__(self) -> int:
        """Return the number of constants and tasks, without making any task."""
        return len(self._constants) + math.prod(self._blocks)

    def __iter__(self) -> Iterator[Key]:
        """Iterate over the keys of the constants and then of the tasks, making no task."""
        blocks: Iterator[BlockKey] = itertools.product([self.name], *map(range, self._blocks))
        return itertools.chain(self._constants, blocks)

    def __contains__(self, key: object) -> bool:
        """Return whether a key is that of a constant, or of a block within the layer's shape."""
        if not isinstance(key, tuple):
            return key in self._constants
        if key[:1] != (self.name,) or len(key) != 1 + len(self._blocks):
            return False
        return all(0 <= index < size for index, size in zip(key[1:], self._blocks, strict=True))

    def __getitem__(self, key: Key) -> GraphNode:
        """Return a newly made task for a block's key, or a constant's node; else `KeyError`."""
        if key not in self:
            raise KeyError(key)
        if isinstance(key, tuple):
            # Dask's indexing can put NumPy integers in keys, which a scheduler cannot send.
            return self._make((self.name, *map(int, key[1:])))  # type: ignore[arg-type]
        return self._constants[str(key)]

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
        tasks = [self[key] for key in keys if key in self]
        # The constants come first, so that Dask still has keys to look for after this layer. Once
        # it has none, it keeps the remaining layers whole instead of culling them.
        nodes = {node.key: node for node in [*self._constants.values(), *tasks]} if tasks else {}
        dependencies = {key: set(node.dependencies) for key, node in nodes.items()}
        return MaterializedLayer(nodes, annotations=self.annotations), dependencies


def repeat_along_rows(values: np.ndarray, counts: list[int]) -> xr.Variable:
    """Return a variable over `row` in which each box's value is repeated for its `counts` rows."""
    return xr.Variable(ROW, values.repeat(counts), fastpath=True)
