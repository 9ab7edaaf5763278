"""A layer of a Dask graph that makes a task only when a computation needs it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task
from dask.typing import Key

BlockKey = tuple[Any, ...]  # the layer's name, then the block's index along each axis


class LazyLayer(Layer):
    """The tasks `make(key)` of an array of `blocks`, and the `constants` that they refer to.

    On a cluster, `make` is pickled and runs on the scheduler.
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
        return len(self._constants) + math.prod(self._blocks)

    def __iter__(self) -> Iterator[Key]:
        blocks: Iterator[BlockKey] = itertools.product([self.name], *map(range, self._blocks))
        return itertools.chain(self._constants, blocks)

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, tuple):
            return key in self._constants
        if key[:1] != (self.name,) or len(key) != 1 + len(self._blocks):
            return False
        return all(0 <= index < size for index, size in zip(key[1:], self._blocks, strict=True))

    def __getitem__(self, key: Key) -> GraphNode:
        if key not in self:
            raise KeyError(key)
        if isinstance(key, tuple):
            # Dask's indexing can put NumPy integers in keys, which a scheduler cannot send.
            return self._make((self.name, *map(int, key[1:])))  # type: ignore[arg-type]
        return self._constants[str(key)]

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set[Key]:
        return set(self)

    def cull(
        self, keys: set[Key], all_hlg_keys: Collection[Key]
    ) -> tuple[Layer, Mapping[Key, set[Key]]]:
        wanted = [self[key] for key in keys if key in self]
        # The constants come first, so Dask still counts them as sought after this layer. Once it
        # seeks nothing, it keeps the remaining layers whole instead of culling them.
        nodes = {node.key: node for node in [*self._constants.values(), *wanted]} if wanted else {}
        dependencies = {key: set(node.dependencies) for key, node in nodes.items()}
        return MaterializedLayer(nodes, annotations=self.annotations), dependencies
