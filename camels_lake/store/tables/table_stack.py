"""Reading the packed tables of any number of boxes as one table, with their rows end to end.

Every read of a packed table comes through here, with one table as the simplest case. A read costs a
few Python calls however many boxes it covers, and the rest runs without the GIL.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from camels_lake.runtime.threads import cores, io_map, thread_map
from camels_lake.store.arrays.shards import Shard
from camels_lake.store.tables.packed_tables import LOCATION_DTYPE, PackedField, TableFiles
from camels_lake.store.tables.row_layout import (
    ChunkRows,
    RowLayout,
    RowSelection,
    count_rows,
)

if TYPE_CHECKING:
    from camels_lake.store.arrays.chunk_reader import ChunkReader

T = TypeVar("T")

# Chunks are decoded a block at a time. The block fits in the CPU's cache or, where reads are slow,
# spans enough files for their waits to overlap.
_BLOCK_BYTES = 256 << 10
_SLOW_BLOCK_BYTES = 32 << 20
_TASK_BYTES = 8 << 20  # a longer read is shared among the cores
_NO_ROWS = np.empty(0, np.int64)


class BoxesDifferError(Exception):
    """Boxes cannot be read together. `keys` has a value for each; equal values are compatible."""

    def __init__(self, keys: Sequence[object]) -> None:
        self.keys = keys


def common_value(values: list[T]) -> T:
    """Return the value that all boxes share, or raise `BoxesDifferError` if they differ.

    `map_over_like_boxes` catches that error, and tries again with smaller ranges of boxes.
    """
    if values.count(values[0]) < len(values):
        raise BoxesDifferError(values)
    return values[0]


def map_over_like_boxes(work: Callable[[slice], T], boxes: slice) -> list[T]:
    """Return `[work(boxes)]` or, if the boxes differ, one result for each range of like boxes.

    `work` shows that they differ by raising `BoxesDifferError`.
    """
    try:
        return [work(boxes)]
    except BoxesDifferError as difference:
        lengths = [len(list(group)) for _, group in itertools.groupby(difference.keys)]
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=boxes.start))
    return [result for edge in edges for result in map_over_like_boxes(work, slice(*edge))]


class TableStack:
    """Packed tables placed end to end. With `is_slow`, many files are read concurrently."""

    def __init__(self, readers: Sequence[TableFiles], *, is_slow: bool = False) -> None:
        """Number the rows of all tables, without reading. Remote storage always counts as slow."""
        self.readers, self.is_slow = readers, is_slow or readers[0].storage.is_remote
        self.tables = [reader.table for reader in readers]
        self.layout = RowLayout([t.rows for t in self.tables], [t.chunk_rows for t in self.tables])

    def has(self, name: str) -> bool:
        """Return whether the tables have a field. Raises `BoxesDifferError` if only some do."""
        return common_value([name in table.fields for table in self.tables])

    def field(self, name: str, component: int | None = None) -> "FieldReader":
        """Return a reader of a field, or of one component of it.

        Raises `BoxesDifferError` if its dtype or shape differs between the tables.
        """
        return FieldReader(self, self._fields(name), component)

    def bounds(self, name: str, component: int = 0) -> np.ndarray | None:
        """Return each chunk's minimum and maximum of a field's component, with shape (2, chunks).

        Returns None if the tables are too long to have their bounds stored.
        """
        fields = self._fields(name)
        if not common_value([bool(field.bounds) for field in fields]):
            return None
        parts = 2 * fields[0].width
        extremes = (
            b"".join([_equal_part(field.bounds, part, parts) for field in fields])
            for part in (2 * component, 2 * component + 1)
        )
        return np.frombuffer(b"".join(extremes), fields[0].dtype).reshape(2, -1)

    def _fields(self, name: str) -> list[PackedField]:
        """Return a field's description in each table.

        Raises `BoxesDifferError` if their dtypes or row shapes differ.
        """
        fields = [table.fields[name] for table in self.tables]
        common_value([(field.dtype, field.row_shape) for field in fields])
        return fields


def _equal_part(data: bytes, part: int, parts: int) -> bytes:
    """Return piece number `part` of `data` when that is cut into `parts` equal pieces."""
    size = len(data) // parts
    return data[part * size : (part + 1) * size]


class _RowsByChunk(NamedTuple):
    """Selected rows grouped by the chunk that contains them, as `copy_rows` takes them."""

    chunks: np.ndarray
    edges: np.ndarray
    skipped: int = 0
    offsets: np.ndarray = _NO_ROWS
    order: np.ndarray = _NO_ROWS


class _RowCopier:
    """One read in progress, which decodes a plan's chunks and copies the selected rows to `out`.

    The plan has one entry for each chunk of each component. `height` is the most rows in a chunk.
    """

    def __init__(
        self,
        chunks: "ChunkReader",
        plan: np.ndarray,
        rows_by_chunk: _RowsByChunk,
        out: np.ndarray,
        height: int,
    ) -> None:
        """Keep the plan, and a view of `out` as unsigned integers to copy into. Reads nothing."""
        self._chunks, self._plan, self._height = chunks, plan, height
        self._rows_by_chunk = rows_by_chunk[1:]  # the plan already has the chunks' numbers
        self._out = out.view(f"u{out.itemsize}")  # one compiled loop serves all types of a size

    def _blocks(self, entries: range, size: int) -> list[range]:
        """Divide some entries of the plan into blocks that decode to about `size` bytes."""
        step = max(1, size // (self._height * self._out.itemsize))
        return [entries[first : first + step] for first in range(0, len(entries), step)]

    def read_local(self) -> list[range]:
        """Copy the selected rows from local files to `out`, in parallel and without the GIL.

        Returns the ranges of the plan's entries that are left to read, because their files proved
        slow or unreadable.
        """
        from camels_lake.kernels.io.chunks import workspace
        from camels_lake.kernels.io.table_rows import read_rows

        step = max(1, _BLOCK_BYTES // (self._height * self._out.itemsize))

        def read(entries: range) -> range:
            """Copy the selected rows of some entries to `out`, and return the entries left."""
            part = slice(entries.start, entries.stop)
            buffer = np.empty(min(step, len(entries)) * self._height, self._out.dtype)
            source = workspace.blosc.pointer, workspace.stored, *self._chunks.paths
            chunks, plan = self._chunks.chunks[part], self._plan[part]
            done = read_rows(*source, chunks, step, buffer, plan, *self._rows_by_chunk, self._out)
            return entries[done:]

        tasks = self._blocks(range(len(self._plan)), _TASK_BYTES)
        return list(filter(None, thread_map(read, tasks) if cores() > 1 else map(read, tasks)))

    def read_concurrently(self, entries: range) -> None:
        """Copy the selected rows of some of the plan's entries to `out`, many files at once.

        This overlaps the waits for slow files. Raises `DamagedLakeError` if a file is damaged.
        """
        from camels_lake.kernels.io.table_rows import HEIGHT, SHARD, copy_rows

        def read_file(part: range) -> None:
            """Decode the entries that lie in one file, and copy their selected rows."""
            plan = self._plan[part.start : part.stop]
            decoded = np.empty(plan[:, HEIGHT].sum(), self._out.dtype)
            self._chunks.read(decoded, part.start, part.stop)
            copy_rows(decoded, plan, *self._rows_by_chunk, self._out)

        for block in self._blocks(entries, _SLOW_BLOCK_BYTES):
            files = _equal_value_slices(self._plan[block.start : block.stop, SHARD])
            list(io_map(read_file, [block[file] for file in files]))


def _equal_value_slices(values: np.ndarray) -> list[slice]:
    """Return a slice for each run of consecutive equal values."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(map(slice, edges, edges[1:]))


class FieldReader:
    """A reader of one field of stacked tables, which decodes only the chunks that are needed.

    It keeps nothing else of the manifests, so it is small enough to keep or to send to a worker.
    Threads may share one.
    """

    def __init__(self, stack: TableStack, fields: list[PackedField], component: int | None) -> None:
        """Find the shards, and any known chunk locations, of the field in each table.

        `fields` has its description in each table. Reads nothing. Raises `IndexError` if the field
        has no such component.
        """
        self.layout, self._is_slow = stack.layout, stack.is_slow
        self.dtype, field_width = np.dtype(fields[0].dtype), fields[0].width
        self.row_shape = fields[0].row_shape if component is None else ()
        self._width, shift = math.prod(self.row_shape), component or 0
        if not 0 <= shift < max(1, field_width):
            raise IndexError(f"A field of {field_width} components has no component {component}.")
        self._shards: list[Shard] = []
        table_layouts: list[int] = []
        for reader, field in zip(stack.readers, fields, strict=True):
            table, first, per_shard = reader.table, field.first_column + shift, 1
            if table.rows:
                group = table.dtype_groups[field.group]
                per_shard = group.columns_per_shard
                for number in range(first // per_shard, (first + self._width - 1) // per_shard + 1):
                    self._shards.append(reader.shard(group, number))
            table_layouts += table.rows, table.chunk_rows, first, per_shard
        self._table_layouts = np.array(table_layouts).reshape(len(fields), -1)
        locations = [field.chunk_locations for field in fields]
        self._locations: np.ndarray | None = None
        if all(locations):
            if component is not None:
                locations = [_equal_part(data, component, field_width) for data in locations]
            self._locations = np.frombuffer(b"".join(locations), LOCATION_DTYPE).reshape(-1, 2)

    def read(self, rows: RowSelection = slice(None)) -> np.ndarray:
        """Return the field's values at the selected rows, with shape (rows, *row_shape).

        Row numbers may come in any order, and one outside the tables raises `IndexError`.
        """
        if isinstance(rows, slice) and rows.step not in (None, 1):
            rows = np.arange(*rows.indices(self.layout.rows))
        count = count_rows(rows, self.layout.rows)
        if not count * self._width:
            return np.empty((count, *self.row_shape), self.dtype)
        # Imported late, so that reading only manifests does not load Numba.
        from camels_lake.kernels.io import table_rows as kernels
        from camels_lake.store.arrays.chunk_reader import ChunkReader

        rows_by_chunk = self._group_by_chunk(rows)
        plan = kernels.plan_chunk_reads(rows_by_chunk.chunks, self._table_layouts, self._width)
        shard_indices, heights = plan[:, kernels.SHARD], plan[:, kernels.HEIGHT]
        if self._locations is None:
            locations = self._read_locations(shard_indices, plan[:, kernels.SLOT_IN_SHARD])
        else:
            locations = self._locations.take(plan[:, kernels.SLOT_IN_FIELD], axis=0)
        shards = self._shards[shard_indices[0] : shard_indices[-1] + 1]
        chunks = ChunkReader(
            shards, shard_indices - shard_indices[0], locations, heights * self.dtype.itemsize
        )
        if len(shards) == self._width == 1 and not isinstance(rows, np.ndarray):
            # These rows are consecutive in the decoded chunks, so they need no copying.
            decoded = np.empty(len(plan) * heights[0], self.dtype)
            chunks.read(decoded)
            return decoded[rows_by_chunk.skipped :][:count].reshape(count, *self.row_shape)
        out = np.empty((count, self._width), self.dtype)
        copier = _RowCopier(chunks, plan, rows_by_chunk, out, int(heights.max()))
        unread = [range(len(plan))] if self._is_slow else copier.read_local()
        for entries in unread:
            copier.read_concurrently(entries)
        return out.reshape(count, *self.row_shape)

    def _group_by_chunk(self, rows: RowSelection) -> _RowsByChunk:
        """Group the selected rows by the chunk that contains them.

        Raises `IndexError` if a row number is negative or beyond the last row.
        """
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
            raise IndexError(f"A row is outside the {total} rows of this table.")
        chunks, edges, offsets, order = group_by_chunk(rows, chunk_starts)
        return _RowsByChunk(chunks, edges, 0, offsets, order)

    def _read_locations(self, shard_indices: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Read the offsets and sizes of chunks from their shards' indexes, with shape (chunks, 2).

        This is needed for a long table, whose manifest has no copy of the indexes.
        """

        def read_from_shard(entries: slice) -> np.ndarray:
            """Return the offsets and sizes of the entries that lie in one shard."""
            shard_slots, shard = slots[entries], self._shards[shard_indices[entries.start]]
            index = shard.read_index_range(int(shard_slots[0]), int(shard_slots[-1]) + 1)
            return index.take(shard_slots - shard_slots[0], axis=0)

        map_shards = io_map if self._is_slow else map
        return np.concatenate(list(map_shards(read_from_shard, _equal_value_slices(shard_indices))))
