"""Reading the columns of a source snapshot in another order of rows, in bounded memory.

A column that fits in memory is scattered straight to its destination rows. A larger one is first
distributed into buckets of destination rows in a scratch file, and each bucket is then put in order
by itself.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from camels_lake.errors import StorageError
from camels_lake.kernels.spatial.cells import find_cells, key_ranges, rank_in_place, scatter_rows
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores, thread_for_each, thread_map
from camels_lake.runtime.transfers import disk_reads
from camels_lake.sources.formats.hdf5_segments import PART_BYTES, Segment
from camels_lake.sources.products.snapshot import SourceColumn, SourceTable

# These two limits apply to each 16 GB of the memory budget, or to the whole of a smaller budget.
IN_MEMORY_BYTES = 1700 << 20  # the largest column kept in memory; less on a small worker
DECODING_BYTES = 640 << 20  # for all threads together
_CORES_PER_COLUMN = 4
BUCKET_ROWS = 1 << 20
_BUCKETS_AHEAD = 3
_OVERHEAD_BYTES = 64 << 20

RowConsumer = Callable[[int, np.ndarray], None]  # takes the first row's index, and the rows


@dataclass(frozen=True)
class RowStream:
    """A column in the source's order, whose `stream` passes blocks of rows to a function.

    The function is called from several threads, and the blocks come in any order. It is given the
    index of a block's first row, and the block.
    """

    count: int
    dtype: np.dtype
    row_shape: tuple[int, ...]
    stream: Callable[[RowConsumer], None]

    @property
    def bytes(self) -> int:
        """The size in bytes of the whole column in memory."""
        return self.count * self.dtype.itemsize * int(np.prod(self.row_shape))

    def empty(self, count: int) -> np.ndarray:
        """Return an uninitialised array for `count` rows of this column."""
        return np.empty((count, *self.row_shape), self.dtype)


def _scaled_to_budget(size: int) -> int:
    """Return `size` times the number of whole 16 GB in the memory budget, and at least `size`."""
    return size * max(1, memory.budget // (16 << 30))


def _decoder_plan(column: SourceColumn) -> tuple[int, int]:
    """Return how many threads may decode a column at once, and the bytes that each then needs."""
    bytes_per_thread = max(segment.memory_bytes for _, segment in column.segments) + 2 * PART_BYTES
    fitting = _scaled_to_budget(DECODING_BYTES) // bytes_per_thread
    return max(1, min(cores(), len(column.segments), fitting)), bytes_per_thread


def _column_budget(rows: int) -> int:
    """Return the size in bytes of the largest column of `rows` rows that is reordered in memory.

    It leaves space for the rows' destinations and for the decoding threads.
    """
    spare = memory.budget - 4 * rows - _scaled_to_budget(DECODING_BYTES) - _OVERHEAD_BYTES
    return min(_scaled_to_budget(IN_MEMORY_BYTES), max(spare, memory.budget // 8))


def reorder_memory_needed(table: SourceTable) -> int:
    """Return the peak memory, in bytes, of reordering a table one column at a time."""
    budget = _column_budget(table.rows)
    sizes = {name: column.rows * column.row_bytes for name, column in table.columns.items()}
    if 2 * sizes.get("Coordinates", 0) <= budget:
        sizes["Coordinates"] = 2 * sizes.get("Coordinates", 0)
    candidates = [*sizes.values(), 4 * table.rows]  # the last is the column of row numbers
    buffer_bytes = max((size for size in candidates if size <= budget), default=0)

    def column_peak(column: SourceColumn) -> int:
        """Return the peak bytes of buffers and decoders while one column is reordered."""
        threads, bytes_per_thread = _decoder_plan(column)
        if column.rows * column.row_bytes <= budget:
            return buffer_bytes + threads * bytes_per_thread
        bucket_bytes = 2 * (_BUCKETS_AHEAD + 1) * BUCKET_ROWS * (column.row_bytes + 4)
        return max(threads * bytes_per_thread, bucket_bytes)

    peak = max([buffer_bytes, *map(column_peak, table.columns.values())])
    return 4 * table.rows + peak + _OVERHEAD_BYTES  # each row's destination takes 4 bytes


def columns_at_once(table: SourceTable) -> int:
    """Return how many of a table's columns to convert at the same time.

    One column cannot keep a large node busy: a source has only a few files to decompress, and one
    thread writes each shard. Columns that go through scratch space are converted one at a time.
    """
    if reorder_scratch_needed(table, table.rows):
        return 1
    fitting = memory.budget // 2 // reorder_memory_needed(table)
    return max(1, min(len(table.columns), cores() // _CORES_PER_COLUMN, fitting))


def reorder_scratch_needed(table: SourceTable, rows: int) -> int:
    """Return the peak scratch bytes for reordering a table with these columns and `rows` rows.

    It is zero if every column fits in memory.
    """
    widest = max((column.row_bytes for column in table.columns.values()), default=0)
    return rows * (widest + 4) if rows * widest > _column_budget(rows) else 0


def stream_column(column: SourceColumn, scratch: Path) -> RowStream:
    """Return a `RowStream` that decodes a source column on several threads.

    A value that the field cannot have raises `SourceError` when it is reached.
    """
    reads = disk_reads()

    def stream(consume: RowConsumer) -> None:
        """Decode the whole column, and pass each block of rows to `consume`."""

        def decode(task: tuple[int, Segment]) -> None:
            """Decode one segment, given with the index of the first row of its file."""
            piece_start, segment = task
            for start, rows in segment.read_parts(scratch):
                if column.valid_range:
                    column.valid_range.check(segment.path, column.name, rows)
                consume(piece_start + start, rows)
                reads.count(column.stored_bytes * len(rows) // column.rows)

        thread_for_each(decode, column.segments, threads=_decoder_plan(column)[0])

    return RowStream(column.rows, column.dtype, column.row_shape, stream)


def _generated_stream(
    count: int, like: np.ndarray, make: Callable[[int, int], np.ndarray]
) -> RowStream:
    """Return a `RowStream` of `count` rows, whose blocks come from `make(start, stop)`.

    The rows have the dtype and shape of those of the array `like`.
    """
    step = max(1, PART_BYTES // like[:1].nbytes)

    def stream(consume: RowConsumer) -> None:
        """Make all the blocks on several threads, and pass each to `consume`."""

        def generate(start: int) -> None:
            """Make the block that begins at row `start`, and pass it to `consume`."""
            consume(start, make(start, min(start + step, count)))

        thread_for_each(generate, range(0, count, step))

    return RowStream(count, like.dtype, like.shape[1:], stream)


def row_numbers(count: int) -> RowStream:
    """Return a `RowStream` of the numbers 0 to `count` - 1, as uint32."""
    return _generated_stream(count, np.zeros(1, "u4"), lambda a, b: np.arange(a, b, dtype="u4"))


@dataclass(frozen=True)
class SpatialOrder:
    """The order that sorts particles by the cell in which they lie."""

    destinations: np.ndarray  # the stored row of each source row
    cell_offsets: np.ndarray  # the first stored row of each cell, and then the number of rows


def spatial_order(
    column: SourceColumn, box_size: float, shape: tuple[int, int, int], scratch: Path
) -> tuple[SpatialOrder, RowStream]:
    """Read a column of positions, and return the order that sorts them into cells of a grid.

    The grid has the given `shape`, and `box_size` is in the positions' own unit. A stream of the
    positions is returned too, which needs no second decoding if they fit in memory. A position that
    is not valid raises `SourceError`.
    """
    positions = stream_column(column, scratch)
    keys = np.empty(positions.count, np.uint32)
    fits_twice = 2 * positions.bytes <= _column_budget(positions.count)
    decoded = positions.empty(positions.count) if fits_twice else None

    def consume(start: int, rows: np.ndarray) -> None:
        """Write the cells of one block of positions into `keys`, and keep the block if it fits."""
        find_cells(rows, box_size, shape, keys[start : start + len(rows)])
        if decoded is not None:
            decoded[start : start + len(rows)] = rows

    positions.stream(consume)
    order = SpatialOrder(keys, rank_in_place(keys, int(np.prod(shape))))
    if decoded is None:
        return order, positions
    return order, _generated_stream(len(decoded), decoded, lambda start, stop: decoded[start:stop])


class Reorderer:
    """A callable that moves each source row `i` to row `destinations[i]`, one column at a time."""

    def __init__(self, destinations: np.ndarray, scratch: Path) -> None:
        self._destinations, self._scratch = destinations, scratch
        # The buffer is reused, since allocating new pages can cost as much as filling them.
        self._buffer = np.empty(0, np.uint8)

    def with_own_buffer(self) -> "Reorderer":
        """Return a reorderer with the same order and a buffer of its own, for another thread."""
        return Reorderer(self._destinations, self._scratch)

    def __call__(self, rows: RowStream) -> Iterator[np.ndarray]:
        """Return an iterator over the reordered column, in consecutive blocks of rows.

        A column that fits in memory comes as one block, in a buffer that the next call overwrites.
        A larger one goes through a scratch file.
        """
        destinations, fits = self._destinations, rows.bytes <= _column_budget(rows.count)
        if not fits:
            self._buffer = np.empty(0, np.uint8)
            return _reorder_through_scratch(rows, destinations, self._scratch)
        if rows.bytes > len(self._buffer):
            self._buffer = np.empty(0, np.uint8)  # free the old buffer before allocating
            self._buffer = np.empty(rows.bytes, np.uint8)
        out = self._buffer[: rows.bytes].view(rows.dtype).reshape(-1, *rows.row_shape)
        rows.stream(
            lambda start, part: scatter_rows(part, destinations[start : start + len(part)], out)
        )
        return iter([out])


def _reorder_through_scratch(
    rows: RowStream, destinations: np.ndarray, scratch: Path
) -> Iterator[np.ndarray]:
    """Yield a reordered column in blocks of `BUCKET_ROWS`, using a temporary file in `scratch`."""
    # Every bucket but the last ends up full, so each has a known range of the file.
    starts = range(0, rows.count, BUCKET_ROWS)
    next_free_row, lock = list(starts), threading.Lock()
    row_bytes = rows.bytes // rows.count

    def file_offsets(row: int) -> tuple[int, int]:
        """Return the byte offsets in the file of a row's values and of its destination."""
        return row * row_bytes, rows.bytes + row * destinations.itemsize

    def distribute(start: int, part: np.ndarray) -> None:
        """Append a block's rows, and their destinations, to their buckets in the file."""
        targets = destinations[start : start + len(part)]
        ranks = targets // np.uint32(BUCKET_ROWS)
        buckets = key_ranges(rank_in_place(ranks, len(starts)))
        bucketed = np.empty_like(part), np.empty_like(targets)
        scatter_rows(part, ranks, bucketed[0])
        scatter_rows(targets, ranks, bucketed[1])
        for bucket, first, last in buckets:
            with lock:
                row = next_free_row[bucket]
                next_free_row[bucket] += last - first
            for array, offset in zip(bucketed, file_offsets(row), strict=True):
                _transfer(os.pwritev, file.fileno(), array[first:last], offset, scratch)

    def read_bucket(start: int) -> np.ndarray:
        """Read the bucket whose first destination row is `start`, and return it in order."""
        count = min(BUCKET_ROWS, rows.count - start)
        bucketed, out = (rows.empty(count), np.empty(count, destinations.dtype)), rows.empty(count)
        for array, offset in zip(bucketed, file_offsets(start), strict=True):
            _transfer(os.preadv, file.fileno(), array, offset, scratch)
        scatter_rows(*bucketed, out, start)
        return out

    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        rows.stream(distribute)
        yield from thread_map(read_bucket, starts, ahead=_BUCKETS_AHEAD)


def _transfer(
    move: Callable[..., int], descriptor: int, array: np.ndarray, offset: int, scratch: Path
) -> None:
    """Write or read a whole array at a file offset, with `os.pwritev` or `os.preadv` as `move`.

    A failure raises a `StorageError` that names the `scratch` folder.
    """
    remaining = array.reshape(-1).view(np.uint8)
    try:
        while len(remaining):
            moved = move(descriptor, [remaining], offset)
            if not moved:
                raise OSError(0, "the file ends early")
            remaining, offset = remaining[moved:], offset + moved
    except OSError as error:
        raise StorageError(f"Cannot use scratch space in {scratch}: {error.strerror}.") from error
