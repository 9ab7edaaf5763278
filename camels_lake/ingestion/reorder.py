"""Putting the columns of a source into the lake's order, in bounded memory.

A column that fits is scattered straight to its places. A larger one is dealt into buckets of
destination rows in a scratch file, and each bucket is then put in order by itself.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, StorageError
from camels_lake.kernels.spatial.cells import find_cells, key_ranges, rank_in_place, scatter_rows
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each, thread_map
from camels_lake.sources.formats.hdf5_segments import PART_BYTES, Segment
from camels_lake.sources.products.snapshot import SourceColumn, SourceTable

# These two are for each 16 GB of the memory budget, or for all of a smaller one.
IN_MEMORY_BYTES = 1700 << 20  # the most of a column that is held; less on a small worker
DECODING_BYTES = 640 << 20  # for all threads together
_CORES_PER_COLUMN = 4
BUCKET_ROWS = 1 << 20
_BUCKETS_AHEAD = 3
_OVERHEAD_BYTES = 64 << 20

RowConsumer = Callable[[int, np.ndarray], None]


@dataclass(frozen=True)
class RowStream:
    """A column in the source's order, which hands its rows to a function on several threads."""

    count: int
    dtype: np.dtype
    row_shape: tuple[int, ...]
    stream: Callable[[RowConsumer], None]

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize * int(np.prod(self.row_shape))

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.row_shape), self.dtype)


def _scaled_to_budget(size: int) -> int:
    return size * max(1, memory.budget // (16 << 30))


def _decoder_plan(column: SourceColumn) -> tuple[int, int]:
    """How many threads may decode the column at once, and the bytes that each then holds."""
    each = max(segment.memory_bytes for _, segment in column.segments) + 2 * PART_BYTES
    fitting = _scaled_to_budget(DECODING_BYTES) // each
    return max(1, min(cores(), len(column.segments), fitting)), each


def _column_budget(rows: int) -> int:
    """The bytes of a column that can be held beside the places of its rows and the decoders."""
    spare = memory.budget - 4 * rows - _scaled_to_budget(DECODING_BYTES) - _OVERHEAD_BYTES
    return min(_scaled_to_budget(IN_MEMORY_BYTES), max(spare, memory.budget // 8))


def reorder_memory_needed(table: SourceTable) -> int:
    """The most bytes held while a table is reordered."""
    room = _column_budget(table.rows)
    sizes = {name: column.rows * column.row_bytes for name, column in table.columns.items()}
    if 2 * sizes.get("Coordinates", 0) <= room:
        sizes["Coordinates"] = 2 * sizes.get("Coordinates", 0)
    held = max([size for size in [*sizes.values(), 4 * table.rows] if size <= room], default=0)

    def of_column(column: SourceColumn) -> int:
        lanes, each = _decoder_plan(column)
        if column.rows * column.row_bytes <= room:
            return held + lanes * each
        return max(lanes * each, 2 * (_BUCKETS_AHEAD + 1) * BUCKET_ROWS * (column.row_bytes + 4))

    return 4 * table.rows + max([held, *map(of_column, table.columns.values())]) + _OVERHEAD_BYTES


def columns_at_once(table: SourceTable) -> int:
    """How many columns to convert at the same time.

    One column cannot keep a large node busy: a source has only some pieces to inflate, and one
    thread writes each shard. Columns that go through scratch space take turns.
    """
    if reorder_scratch_needed(table, table.rows):
        return 1
    fitting = memory.budget // 2 // reorder_memory_needed(table)
    return max(1, min(len(table.columns), cores() // _CORES_PER_COLUMN, fitting))


def reorder_scratch_needed(table: SourceTable, rows: int) -> int:
    """The most bytes on disk while a table like this one, but of `rows`, is reordered."""
    widest = max((column.row_bytes for column in table.columns.values()), default=0)
    return rows * (widest + 4) if rows * widest > _column_budget(rows) else 0


def stream_column(column: SourceColumn, scratch: Path) -> RowStream:
    def stream(consume: RowConsumer) -> None:
        def decode(task: tuple[int, Segment]) -> None:
            piece_start, segment = task
            for start, rows in segment.read_parts(scratch):
                consume(piece_start + start, rows)

        thread_for_each(decode, column.segments, threads=_decoder_plan(column)[0])

    return RowStream(column.rows, column.dtype, column.row_shape, stream)


def _generated_stream(
    count: int, like: np.ndarray, make: Callable[[int, int], np.ndarray]
) -> RowStream:
    step = max(1, PART_BYTES // like[:1].nbytes)

    def stream(consume: RowConsumer) -> None:
        def generate(start: int) -> None:
            consume(start, make(start, min(start + step, count)))

        thread_for_each(generate, range(0, count, step))

    return RowStream(count, like.dtype, like.shape[1:], stream)


def row_numbers(count: int) -> RowStream:
    return _generated_stream(count, np.zeros(1, "u4"), lambda a, b: np.arange(a, b, dtype="u4"))


@dataclass(frozen=True)
class SpatialOrder:
    destinations: np.ndarray  # the stored row of each source row
    cell_offsets: np.ndarray


def spatial_order(
    column: SourceColumn, size: float, shape: tuple[int, int, int], scratch: Path
) -> tuple[SpatialOrder, RowStream]:
    """Sort by cell. Also returns the positions, which need no second decoding if they fit."""
    positions = stream_column(column, scratch)
    keys = np.empty(positions.count, np.uint32)
    fits_twice = 2 * positions.bytes <= _column_budget(positions.count)
    held = positions.empty(positions.count) if fits_twice else None

    def consume(start: int, rows: np.ndarray) -> None:
        bad = find_cells(rows, size, shape, keys[start : start + len(rows)])
        if bad >= 0:
            path = [segment.path for first, segment in column.segments if first <= start][-1]
            raise SourceError(f"{path}: {column.name} holds {rows[bad]}, which is no position.")
        if held is not None:
            held[start : start + len(rows)] = rows

    positions.stream(consume)
    order = SpatialOrder(keys, rank_in_place(keys, int(np.prod(shape))))
    if held is None:
        return order, positions
    return order, _generated_stream(len(held), held, lambda start, stop: held[start:stop])


class Reorderer:
    """Moves each source row `i` to row `places[i]`, for one column after another."""

    def __init__(self, places: np.ndarray, scratch: Path) -> None:
        self._places, self._scratch = places, scratch
        # Reused, since fresh pages can cost as much as filling them.
        self._buffer = np.empty(0, np.uint8)

    def with_own_buffer(self) -> "Reorderer":
        """The same order with a buffer of its own, for another thread."""
        return Reorderer(self._places, self._scratch)

    def __call__(self, rows: RowStream) -> Iterator[np.ndarray]:
        """The column in blocks, which are valid until the next call."""
        places, fits = self._places, rows.bytes <= _column_budget(rows.count)
        if not fits or rows.bytes > len(self._buffer):
            self._buffer = np.empty(0, np.uint8)
            self._buffer = np.empty(rows.bytes * fits, np.uint8)
        if not fits:
            return _reorder_through_scratch(rows, places, self._scratch)
        out = self._buffer[: rows.bytes].view(rows.dtype).reshape(-1, *rows.row_shape)
        rows.stream(lambda start, part: scatter_rows(part, places[start : start + len(part)], out))
        return iter([out])


def _reorder_through_scratch(
    rows: RowStream, places: np.ndarray, scratch: Path
) -> Iterator[np.ndarray]:
    # Every bucket but the last ends up full, so each has a known range of the file.
    starts = range(0, rows.count, BUCKET_ROWS)
    filled, lock = list(starts), threading.Lock()
    row_bytes = rows.bytes // rows.count

    def offsets(row: int) -> tuple[int, int]:
        return row * row_bytes, rows.bytes + row * places.itemsize

    def deal(start: int, part: np.ndarray) -> None:
        targets = places[start : start + len(part)]
        ranks = targets // np.uint32(BUCKET_ROWS)
        buckets = key_ranges(rank_in_place(ranks, len(starts)))
        dealt = np.empty_like(part), np.empty_like(targets)
        scatter_rows(part, ranks, dealt[0])
        scatter_rows(targets, ranks, dealt[1])
        for bucket, first, last in buckets:
            with lock:
                row = filled[bucket]
                filled[bucket] += last - first
            for array, offset in zip(dealt, offsets(row), strict=True):
                _transfer(os.pwritev, file.fileno(), array[first:last], offset, scratch)

    def gather(start: int) -> np.ndarray:
        count = min(BUCKET_ROWS, rows.count - start)
        dealt, out = (rows.empty(count), np.empty(count, places.dtype)), rows.empty(count)
        for array, offset in zip(dealt, offsets(start), strict=True):
            _transfer(os.preadv, file.fileno(), array, offset, scratch)
        scatter_rows(*dealt, out, start)
        return out

    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        rows.stream(deal)
        yield from thread_map(gather, starts, ahead=_BUCKETS_AHEAD)


def _transfer(
    move: Callable[..., int], descriptor: int, array: np.ndarray, offset: int, scratch: Path
) -> None:
    left = array.reshape(-1).view(np.uint8)
    try:
        while len(left):
            moved = move(descriptor, [left], offset)
            if not moved:
                raise OSError(0, "the file ends early")
            left, offset = left[moved:], offset + moved
    except OSError as error:
        raise StorageError(f"Cannot use scratch space in {scratch}: {error.strerror}.") from error
