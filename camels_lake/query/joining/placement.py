"""Placing several arrays within a larger one, whose other elements are gaps.

Dask's own `stack` and `take` would make every task at once, and add one for each chunk. Here a
chunk of the larger array is made by the very task that would have made its parts.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from camels_lake.execution.task_descriptions import DescribedCall
from camels_lake.query.failed_blocks import FailedBlock
from camels_lake.query.library_internals import BlockKey, LazyLayer, removable_layer

Index = tuple[slice | None, ...]


class Stretch(NamedTuple):
    """Consecutive positions along one axis of a part, and where they go in the whole."""

    source: int
    target: int
    length: int


class Part(NamedTuple):
    """An array, and its stretches along each axis of the whole.

    The array lacks the axes in `new_axes`, along which it takes up one position.
    """

    values: Any
    stretches: tuple[list[Stretch], ...]
    new_axes: tuple[int, ...] = ()


class _Piece(NamedTuple):
    """The elements of one of a task's blocks that go into a chunk, and where they go."""

    block: int
    source: Index
    target: Index


def stretches_of(labels: Sequence[Hashable], joined: Sequence[Hashable]) -> list[Stretch]:
    """Return the stretches that take each of a part's labels to its places among the `joined`."""
    if labels == joined:
        return [Stretch(0, 0, len(labels))]
    position = {label: index for index, label in enumerate(labels)}
    stretches: list[Stretch] = []
    for target, label in enumerate(joined):
        if (source := position.get(label)) is None:
            continue
        last = stretches[-1] if stretches else None
        if last and (source - last.source, target - last.target) == (last.length, last.length):
            stretches[-1] = last._replace(length=last.length + 1)
        else:
            stretches.append(Stretch(source, target, 1))
    return stretches


def has_gaps(parts: Sequence[Part], shape: tuple[int, ...]) -> bool:
    """Return whether some parts leave any element of the whole unfilled."""
    filled = (math.prod(sum(s.length for s in axis) for axis in part.stretches) for part in parts)
    return sum(filled) < math.prod(shape)


def placed(parts: Sequence[Part], shape: tuple[int, ...], gap: np.ndarray, steps: list[int]) -> Any:
    """Return the whole array, which is lazy if any part is.

    `gap` is the value of an element that no part fills, and has the whole's type. `steps` is the
    length of a chunk along each axis.
    """
    if not any(isinstance(part.values, da.Array) for part in parts):
        whole = np.full(shape, gap) if has_gaps(parts, shape) else np.empty(shape, gap.dtype)
        for values, along_axes, new_axes in parts:
            for stretches in product(*along_axes):
                source = tuple(
                    None if axis in new_axes else slice(s.source, s.source + s.length)
                    for axis, s in enumerate(stretches)
                )
                target = tuple(slice(s.target, s.target + s.length) for s in stretches)
                whole[target] = values[source]
        return whole
    return _lazily_placed(parts, shape, gap, steps)


def _lazily_placed(
    parts: Sequence[Part], shape: tuple[int, ...], gap: np.ndarray, steps: list[int]
) -> da.Array:
    """Return the whole as a Dask array, whose layer takes the place of its parts' last layers."""
    lazy = [part.values for part in parts if isinstance(part.values, da.Array)]
    contents = [(getattr(part.values, "name", part.values), *part[1:]) for part in parts]
    prefix = lazy[0].name.rpartition("-")[0] or "join"  # which the dashboard shows
    name = f"{prefix}-{tokenize(contents, shape, gap.dtype.str, repr(gap), steps)}"
    layers: dict[str, Any] = {}
    dependencies: dict[str, set[str]] = {name: set()}
    removed = {array.name: layer for array in lazy if (layer := removable_layer(array)) is not None}
    for array in lazy:
        layers |= array.dask.layers
        dependencies |= array.dask.dependencies
        below = dependencies[array.name] if array.name in removed else {array.name}
        dependencies[name] = dependencies[name] | below
    for old in removed:
        del layers[old], dependencies[old]
    sources = [_Source.of(part, steps, removed) for part in parts]
    chunks = da.core.normalize_chunks(tuple(steps), shape)
    make = partial(_chunk_task, sources, chunks, gap)
    layers[name] = LazyLayer.in_place_of(removed.values(), name, tuple(map(len, chunks)), make)
    graph = HighLevelGraph(layers, dependencies)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(shape), gap.dtype))


class _Source(NamedTuple):
    """A part as the tasks see it: how to get its blocks, and which of them each chunk takes.

    For each axis, `spans` gives by the chunk's number its (block's number, slice of that block,
    slice of the chunk). The first two are None along an axis that the part lacks.
    """

    block: Callable[[tuple[int, ...]], Any]
    spans: list[dict[int, list[tuple[int | None, slice | None, slice]]]]

    @classmethod
    def of(cls, part: Part, steps: list[int], removed: Mapping[str, Any]) -> "_Source":
        """Return the source of a part. If its last layer is among `removed`, use those tasks."""
        values = part.values
        if isinstance(values, da.Array):
            block = partial(_lazy_block, values.name, removed.get(values.name))
            chunks = iter(values.chunks)
        else:
            block, chunks = partial(_only_block, values), iter((size,) for size in values.shape)
        spans = [
            _spans(stretches, None if axis in part.new_axes else next(chunks), step)
            for axis, (stretches, step) in enumerate(zip(part.stretches, steps, strict=True))
        ]
        return cls(block, spans)


def _lazy_block(name: str, layer: Any, numbers: tuple[int, ...]) -> Any:
    """Return the task of a part's block from its `layer`, or without one a reference to it."""
    key: BlockKey = (name, *numbers)
    if layer is None:
        return TaskRef(key)
    return layer.task(key) if isinstance(layer, LazyLayer) else layer[key]


def _only_block(values: np.ndarray, _numbers: tuple[int, ...]) -> DataNode:
    """Return the one block of a part that is in memory."""
    return DataNode(None, values)


def _spans(stretches: list[Stretch], chunks: tuple[int, ...] | None, step: int) -> dict[int, Any]:
    """Split stretches wherever one of a part's `chunks` ends, or one of `step` in the whole."""
    starts = np.cumsum([0, *(chunks or (1,))])
    spans = defaultdict(list)
    for source, target, length in stretches:
        stop = source + length
        while source < stop:
            block = int(starts.searchsorted(source, "right")) - 1
            (chunk, offset), first = divmod(target, step), source - starts.item(block)
            count = min(stop - source, starts.item(block + 1) - source, step - offset)
            own = (None, None) if chunks is None else (block, slice(first, first + count))
            spans[chunk].append((*own, slice(offset, offset + count)))
            source, target = source + count, target + count
    return dict(spans)


def _chunk_task(
    sources: list[_Source], chunks: tuple[tuple[int, ...], ...], gap: np.ndarray, key: BlockKey
) -> Task:
    """Return the task of one chunk of the whole, which includes the tasks of its parts' blocks."""
    numbers, pieces = key[1:], []
    blocks: list[Any] = []
    for source in sources:
        seen: dict[tuple[int, ...], int] = {}
        along_axes = [axis.get(n, ()) for axis, n in zip(source.spans, numbers, strict=True)]
        for spans in product(*along_axes):
            own, source_index, target_index = zip(*spans, strict=True)
            own = tuple(number for number in own if number is not None)
            if own not in seen:
                seen[own] = len(blocks)
                blocks.append(source.block(own))
            pieces.append(_Piece(seen[own], source_index, target_index))
    shape = tuple(sizes[n] for sizes, n in zip(chunks, numbers, strict=True))
    assemble = partial(_assemble, shape, gap, pieces)
    if len(blocks) != 1 or not isinstance(task := blocks[0], Task):
        return Task(key, assemble, *blocks)
    # The task keeps its arguments and its description, by which progress is counted.
    function: Any = task.func
    if isinstance(function, DescribedCall):
        function = function.with_function(partial(_compose, assemble, function.function))
    else:
        function = partial(_compose, assemble, function)
    return Task(key, function, *task.args)


def _compose(outer: Callable[[Any], Any], inner: Callable[..., Any], *arguments: Any) -> Any:
    """Return `outer(inner(*arguments))`."""
    return outer(inner(*arguments))


def _assemble(shape: tuple[int, ...], gap: np.ndarray, pieces: list[_Piece], *blocks: Any) -> Any:
    """Return a chunk made of pieces of blocks. If one of those failed, so has the chunk."""
    for block in blocks:
        if isinstance(block, FailedBlock):
            return FailedBlock(block.error, shape, gap.dtype)
    values = [np.asarray(blocks[piece.block])[piece.source] for piece in pieces]
    if len(values) == 1 and values[0].shape == shape:
        return values[0].astype(gap.dtype, copy=False)
    is_filled = sum(each.size for each in values) == math.prod(shape)
    chunk = np.empty(shape, gap.dtype) if is_filled else np.full(shape, gap)
    for piece, each in zip(pieces, values, strict=True):
        chunk[piece.target] = each
    return chunk
