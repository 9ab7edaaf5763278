"""The sheets of any number of boxes, read as one table whose rows are theirs, end to end.

All reading of sheets comes through here, with one sheet as the simplest case. A read costs a few
calls of Python however many boxes it covers, and the rest runs without the GIL.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from camels_lake.runtime.threads import cores, io_map, thread_map
from camels_lake.store.arrays.shards import Shard
from camels_lake.store.tables.packed_tables import LOCATION_DTYPE, PackedField
from camels_lake.store.tables.row_layout import (
    ChunkRows,
    RowLayout,
    RowSelection,
    count_rows,
)
from camels_lake.store.tables.table_reader import PackedTableReader

if TYPE_CHECKING:
    from camels_lake.store.arrays.chunk_reader import ChunkReader

T = TypeVar("T")

# Chunks are decoded a block at a time: one that stays in the CPU's cache or, where reads are slow,
# one with enough files for their waiting to overlap.
_BLOCK_BYTES = 256 << 10
_SLOW_BLOCK_BYTES = 32 << 20
_TASK_BYTES = 8 << 20  # a longer read is shared among the cores
_NO_ROWS = np.empty(0, np.int64)


class BoxesDifferError(Exception):
    """Some boxes cannot be read together. Those with equal `keys` may be."""

    def __init__(self, keys: Sequence[object]) -> None:
        self.keys = keys


def common_value(values: list[T]) -> T:
    """Return the value that all boxes have, or raise `BoxesDifferError` for `map_over_like_boxes`."""
    if values.count(values[0]) < len(values):
        raise BoxesDifferError(values)
    return values[0]


def map_over_like_boxes(work: Callable[[slice], T], boxes: slice) -> list[T]:
    """Call `work` on a range of boxes or, if they differ, on each stretch of like ones."""
    try:
        return [work(boxes)]
    except BoxesDifferError as difference:
        lengths = [len(list(group)) for _, group in itertools.groupby(difference.keys)]
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=boxes.start))
    return [result for edge in edges for result in map_over_like_boxes(work, slice(*edge))]


class TableStack:
    """Some sheets, end to end. Where `is_slow`, files are read many at once."""

    def __init__(self, readers: Sequence[PackedTableReader], *, is_slow: bool = False) -> None:
        self.readers, self.is_slow = readers, is_slow or readers[0].storage.is_remote
        self.tables = [reader.table for reader in readers]
        self.layout = RowLayout([s.rows for s in self.tables], [s.chunk_rows for s in self.tables])

    def has(self, name: str) -> bool:
        """Return whether all the sheets have a field, or none has."""
        return common_value([name in sheet.fields for sheet in self.tables])

    def field(self, name: str, component: int | None = None) -> "FieldReader":
        """Return a reader of a field, or of one component of it."""
        return FieldReader(self, self._fields(name), component)

    def bounds(self, name: str, component: int = 0) -> np.ndarray | None:
        """Return the least and the greatest value in each chunk of a column, if they were kept."""
        fields = self._fields(name)
        if not common_value([bool(field.bounds) for field in fields]):
            return None
        parts = 2 * fields[0].width
        ends = (
            b"".join([_part(field.bounds, part, parts) for field in fields])
            for part in (2 * component, 2 * component + 1)
        )
        return np.frombuffer(b"".join(ends), fields[0].dtype).reshape(2, -1)

    def _fields(self, name: str) -> list[PackedField]:
        fields = [sheet.fields[name] for sheet in self.tables]
        common_value([(field.dtype, field.row_shape) for field in fields])
        return fields


def _part(data: bytes, part: int, parts: int) -> bytes:
    """Return one of so many equal parts of `data`."""
    size = len(data) // parts
    return data[part * size : (part + 1) * size]


class _RowsByChunk(NamedTuple):
    """Rows by the chunk that holds them. `copy_rows` says what the members mean."""

    chunks: np.ndarray
    edges: np.ndarray
    skipped: int = 0
    offsets: np.ndarray = _NO_ROWS
    order: np.ndarray = _NO_ROWS


class _RowCopier:
    """Decodes the chunks of a plan a block at a time, and copies the wanted rows into `out`."""

    def __init__(
        self,
        chunks: "ChunkReader",
        plan: np.ndarray,
        wanted: _RowsByChunk,
        out: np.ndarray,
        height: int,
    ) -> None:
        self._chunks, self._plan, self._wanted, self._height = chunks, plan, wanted[1:], height
        self._out = out.view(f"u{out.itemsize}")  # one compiled loop serves all types of a size

    def _blocks(self, entries: range, size: int) -> list[range]:
        """Divide some entries of the plan into blocks that decode to about `size` bytes."""
        step = max(1, size // (self._height * self._out.itemsize))
        return [entries[first : first + step] for first in range(0, len(entries), step)]

    def while_quick(self) -> list[range]:
        """Read local files without the GIL. Returns the entries that proved slow or unreadable."""
        from camels_lake.kernels.io.chunks import workspace
        from camels_lake.kernels.io.table_rows import read_rows

        step = max(1, _BLOCK_BYTES // (self._height * self._out.itemsize))

        def read(entries: range) -> range:
            part = slice(entries.start, entries.stop)
            room = np.empty(min(step, len(entries)) * self._height, self._out.dtype)
            source = workspace.blosc.pointer, workspace.stored, *self._chunks.paths
            chunks, plan = self._chunks.chunks[part], self._plan[part]
            return entries[read_rows(*source, chunks, step, room, plan, *self._wanted, self._out) :]

        tasks = self._blocks(range(len(self._plan)), _TASK_BYTES)
        return list(filter(None, thread_map(read, tasks) if cores() > 1 else map(read, tasks)))

    def many_at_once(self, entries: range) -> None:
        """Read many files at once, so that their waiting overlaps. Damage raises an error."""
        from camels_lake.kernels.io.table_rows import HEIGHT, SHARD, copy_rows

        def read_file(part: range) -> None:
            plan = self._plan[part.start : part.stop]
            decoded = np.empty(plan[:, HEIGHT].sum(), self._out.dtype)
            self._chunks.read(decoded, part.start, part.stop)
            copy_rows(decoded, plan, *self._wanted, self._out)

        for block in self._blocks(entries, _SLOW_BLOCK_BYTES):
            files = _stretches(self._plan[block.start : block.stop, SHARD])
            list(io_map(read_file, [block[file] for file in files]))


def _stretches(values: np.ndarray) -> list[slice]:
    """Return each stretch of equal values."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(map(slice, edges, edges[1:]))


class FieldReader:
    """Reads one field from only the chunks that hold the rows asked for.

    It keeps nothing else of the manifests, so it is small enough to hold or to send to a worker.
    Threads may share one.
    """

    def __init__(self, stack: TableStack, fields: list[PackedField], component: int | None) -> None:
        self.layout, self._is_slow = stack.layout, stack.is_slow
        self.dtype, whole_width = np.dtype(fields[0].dtype), fields[0].width
        self.row_shape = fields[0].row_shape if component is None else ()
        self._width, shift = math.prod(self.row_shape), component or 0
        if not 0 <= shift < max(1, whole_width):
            raise IndexError(f"A field of {whole_width} components has no component {component}.")
        self._shards: list[Shard] = []
        sheets: list[int] = []
        for reader, field in zip(stack.readers, fields, strict=True):
            sheet, first, per_shard = reader.table, field.first_column + shift, 1
            if sheet.rows:
                pack = sheet.packs[field.dtype]
                per_shard = pack.columns_per_shard
                for number in range(first // per_shard, (first + self._width - 1) // per_shard + 1):
                    self._shards.append(reader.shard(pack, number))
            sheets += sheet.rows, sheet.chunk_rows, first, per_shard
        self._sheets = np.array(sheets).reshape(len(fields), -1)
        places = [field.places for field in fields]
        self._places: np.ndarray | None = None
        if all(places):
            if component is not None:
                places = [_part(own, component, whole_width) for own in places]
            self._places = np.frombuffer(b"".join(places), LOCATION_DTYPE).reshape(-1, 2)

    def read(self, rows: RowSelection = slice(None)) -> np.ndarray:
        """Return the field's values at some rows."""
        count = count_rows(rows, self.layout.rows)
        if not count * self._width:
            return np.empty((count, *self.row_shape), self.dtype)
        # These import Numba, which a command that reads only manifests is spared.
        from camels_lake.kernels.io import table_rows as kernels
        from camels_lake.store.arrays.chunk_reader import ChunkReader

        wanted = self._locate(rows)
        plan = kernels.plan_chunk_reads(wanted.chunks, self._sheets, self._width)
        owners, heights = plan[:, kernels.SHARD], plan[:, kernels.HEIGHT]
        if self._places is None:
            places = self._read_places(owners, plan[:, kernels.SLOT_IN_SHARD])
        else:
            places = self._places.take(plan[:, kernels.SLOT_IN_FIELD], axis=0)
        shards = self._shards[owners[0] : owners[-1] + 1]
        chunks = ChunkReader(shards, owners - owners[0], places, heights * self.dtype.itemsize)
        if len(shards) == self._width == 1 and not isinstance(rows, np.ndarray):
            # These rows are consecutive in the decoded chunks, so they need no copying.
            decoded = np.empty(len(plan) * heights[0], self.dtype)
            chunks.read(decoded)
            return decoded[wanted.skipped :][:count].reshape(count, *self.row_shape)
        out = np.empty((count, self._width), self.dtype)
        reading = _RowCopier(chunks, plan, wanted, out, int(heights.max()))
        left = [range(len(plan))] if self._is_slow else reading.while_quick()
        for entries in left:
            reading.many_at_once(entries)
        return out.reshape(count, *self.row_shape)

    def _locate(self, rows: RowSelection) -> _RowsByChunk:
        from camels_lake.kernels.io.table_rows import group_by_chunk

        total, chunk_starts = self.layout.rows, self.layout.chunk_starts
        if isinstance(rows, ChunkRows):
            return _RowsByChunk(*rows)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(total)
            first, end = chunk_starts.searchsorted((start + 1, stop)).tolist()
            edges = chunk_starts[first - 1 : end + 1] - start
            skipped, edges[0], edges[-1] = -int(edges[0]), 0, stop - start
            return _RowsByChunk(np.arange(first - 1, end), edges, skipped)
        rows = np.require(rows, np.int64, ["C", "W"])
        # Unsigned, so that one pass also finds a negative row.
        if rows.view(np.uint64).max() >= total:
            raise IndexError(f"A row is outside the {total} of this sheet.")
        chunks, edges, offsets, order = group_by_chunk(rows, chunk_starts)
        return _RowsByChunk(chunks, edges, 0, offsets, order)

    def _read_places(self, owners: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Find chunks in their shards' indexes, of which a long sheet's manifest has no copy."""

        def of_shard(entries: slice) -> np.ndarray:
            own, shard = slots[entries], self._shards[owners[entries.start]]
            index = shard.read_index_range(int(own[0]), int(own[-1]) + 1)
            return index.take(own - own[0], axis=0)

        each = io_map if self._is_slow else map
        return np.concatenate(list(each(of_shard, _stretches(owners))))
