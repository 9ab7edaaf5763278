"""The sheets of any number of boxes, read as one table whose rows are theirs, end to end.

All reading of sheets comes through here, with one sheet as the simplest case. A read costs a few
calls of Python however many boxes it covers, and the rest runs without the GIL.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from camels_lake.resources import cores, io_map, thread_map
from camels_lake.store.shards import Shard
from camels_lake.store.sheets import PLACE, SheetField, SheetReader

if TYPE_CHECKING:
    from camels_lake.store.chunks import ChunkReader

T = TypeVar("T")

# Chunks are decoded a block at a time: one that stays in the CPU's cache or, where reads are slow,
# one with enough files for their waiting to overlap.
_BLOCK_BYTES = 256 << 10
_SLOW_BLOCK_BYTES = 32 << 20
_TASK_BYTES = 8 << 20  # a longer read is shared among the cores
_NO_ROWS = np.empty(0, np.int64)


class BoxesDiffer(Exception):
    """Some boxes cannot be read together. Those with equal `keys` may be."""

    def __init__(self, keys: Sequence[object]) -> None:
        self.keys = keys


def shared(values: list[T]) -> T:
    """Return the value that all boxes have, or raise `BoxesDiffer` for `in_like_groups`."""
    if values.count(values[0]) < len(values):
        raise BoxesDiffer(values)
    return values[0]


def in_like_groups(work: Callable[[slice], T], boxes: slice) -> list[T]:
    """Call `work` on a range of boxes or, if they differ, on each stretch of like ones."""
    try:
        return [work(boxes)]
    except BoxesDiffer as difference:
        lengths = [len(list(group)) for _, group in itertools.groupby(difference.keys)]
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=boxes.start))
    return [result for edge in edges for result in in_like_groups(work, slice(*edge))]


class Chunks(NamedTuple):
    """All the rows of some chunks."""

    numbers: np.ndarray  # ascending
    edges: np.ndarray  # where each chunk's rows start among those of all, and then their number


# A range, row numbers in any order, or whole chunks.
Rows = slice | np.ndarray | Chunks


def count_of(rows: Rows, total: int) -> int:
    """Return how many of a `total` number of rows are chosen."""
    if isinstance(rows, Chunks):
        return int(rows.edges[-1])
    return len(range(total)[rows]) if isinstance(rows, slice) else len(rows)


def counts_between(rows: slice | np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return how many rows, which come sheet by sheet, lie between each of the sheets' `starts`."""
    if isinstance(rows, slice):
        return np.diff(starts.clip(*rows.indices(starts[-1])[:2]))
    # The search needs no order within a sheet, since it compares only with the sheets' starts.
    return np.diff(rows.searchsorted(starts))


class Layout:
    """How the rows and the chunks of some sheets are numbered together.

    Attributes
    ----------
    starts, first_chunks
        Each sheet's first row and first chunk, followed by the number of all.
    chunk_starts
        Each chunk's first row, followed by the number of all.
    """

    def __init__(self, lengths: list[int], heights: list[int]) -> None:
        starts = [0, *itertools.accumulate(lengths)]
        self.rows, self.starts = starts[-1], np.array(starts)
        firsts = list(map(np.arange, starts[:-1], starts[1:], heights))
        self.chunk_starts = np.concatenate([*firsts, starts[-1:]])
        self.first_chunks = self.chunk_starts.searchsorted(self.starts)

    def chunks(self, numbers: np.ndarray) -> Chunks:
        """Return the rows of the chunks with these ascending numbers."""
        edges = np.zeros(len(numbers) + 1, np.int64)
        np.cumsum(self.chunk_starts[numbers + 1] - self.chunk_starts[numbers], out=edges[1:])
        return Chunks(numbers, edges)

    def numbers(self, rows: Rows, at: np.ndarray | None = None) -> np.ndarray:
        """Return the number of each row, or of those `at` some ascending positions among them."""
        if isinstance(rows, Chunks):
            shifts = self.chunk_starts[rows.numbers] - rows.edges[:-1]
            if at is None:
                return np.arange(rows.edges[-1]) + shifts.repeat(np.diff(rows.edges))
            return at + shifts.repeat(np.diff(at.searchsorted(rows.edges)))
        numbers = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        return numbers.astype(np.int64) if at is None else numbers[at]

    def counts(self, rows: Rows) -> np.ndarray:
        """Return how many of the rows each sheet has. They must be in the order of the sheets."""
        if isinstance(rows, Chunks):
            return np.diff(rows.edges[rows.numbers.searchsorted(self.first_chunks)])
        return counts_between(rows, self.starts)

    def spread(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the value of each row's sheet, given a value for each sheet."""
        if isinstance(rows, np.ndarray):
            return values[self.starts[1:-1].searchsorted(rows, "right")]
        return values.repeat(self.counts(rows))

    def spread_over_chunks(self, values: np.ndarray) -> np.ndarray:
        """Return the value of each chunk's sheet, given a value for each sheet."""
        return values.repeat(np.diff(self.first_chunks))


class SheetStack:
    """Some sheets, end to end. Where `is_slow`, files are read many at once."""

    def __init__(self, readers: Sequence[SheetReader], *, is_slow: bool = False) -> None:
        self.readers, self.is_slow = readers, is_slow or readers[0].storage.is_remote
        self.sheets = [reader.sheet for reader in readers]
        self.layout = Layout([s.rows for s in self.sheets], [s.chunk_rows for s in self.sheets])

    def has(self, name: str) -> bool:
        """Return whether all the sheets have a field, or none has."""
        return shared([name in sheet.fields for sheet in self.sheets])

    def field(self, name: str, component: int | None = None) -> "FieldReader":
        """Return a reader of a field, or of one component of it."""
        return FieldReader(self, self._fields(name), component)

    def bounds(self, name: str, component: int = 0) -> np.ndarray | None:
        """Return the least and the greatest value in each chunk of a column, if they were kept."""
        fields = self._fields(name)
        if not shared([bool(field.bounds) for field in fields]):
            return None
        parts = 2 * fields[0].width
        ends = (
            b"".join([_part(field.bounds, part, parts) for field in fields])
            for part in (2 * component, 2 * component + 1)
        )
        return np.frombuffer(b"".join(ends), fields[0].dtype).reshape(2, -1)

    def _fields(self, name: str) -> list[SheetField]:
        fields = [sheet.fields[name] for sheet in self.sheets]
        shared([(field.dtype, field.row_shape) for field in fields])
        return fields


def _part(data: bytes, part: int, parts: int) -> bytes:
    """Return one of so many equal parts of `data`."""
    size = len(data) // parts
    return data[part * size : (part + 1) * size]


class _Wanted(NamedTuple):
    """Rows by the chunk that holds them. `copy_rows` says what the members mean."""

    chunks: np.ndarray
    edges: np.ndarray
    skipped: int = 0
    offsets: np.ndarray = _NO_ROWS
    order: np.ndarray = _NO_ROWS


class _Reading:
    """Decodes the chunks of a plan a block at a time, and copies the wanted rows into `out`."""

    def __init__(
        self, chunks: "ChunkReader", plan: np.ndarray, wanted: _Wanted, out: np.ndarray, height: int
    ) -> None:
        self._chunks, self._plan, self._wanted, self._height = chunks, plan, wanted[1:], height
        self._out = out.view(f"u{out.itemsize}")  # one compiled loop serves all types of a size

    def _blocks(self, entries: range, size: int) -> list[range]:
        """Divide some entries of the plan into blocks that decode to about `size` bytes."""
        step = max(1, size // (self._height * self._out.itemsize))
        return [entries[first : first + step] for first in range(0, len(entries), step)]

    def while_quick(self) -> list[range]:
        """Read local files without the GIL. Returns the entries that proved slow or unreadable."""
        from camels_lake.kernels.chunks import workspace
        from camels_lake.kernels.rows import read_rows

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
        from camels_lake.kernels.rows import HEIGHT, SHARD, copy_rows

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

    def __init__(self, stack: SheetStack, fields: list[SheetField], component: int | None) -> None:
        self.layout, self._is_slow = stack.layout, stack.is_slow
        self.dtype, whole_width = np.dtype(fields[0].dtype), fields[0].width
        self.row_shape = fields[0].row_shape if component is None else ()
        self._width, shift = math.prod(self.row_shape), component or 0
        if not 0 <= shift < max(1, whole_width):
            raise IndexError(f"A field of {whole_width} components has no component {component}.")
        self._shards: list[Shard] = []
        sheets: list[int] = []
        for reader, field in zip(stack.readers, fields, strict=True):
            sheet, first, per_shard = reader.sheet, field.first_column + shift, 1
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
            self._places = np.frombuffer(b"".join(places), PLACE).reshape(-1, 2)

    def read(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return the field's values at some rows."""
        count = count_of(rows, self.layout.rows)
        if not count * self._width:
            return np.empty((count, *self.row_shape), self.dtype)
        # These import Numba, which a command that reads only manifests is spared.
        from camels_lake.kernels import rows as kernels
        from camels_lake.store.chunks import ChunkReader

        wanted = self._locate(rows)
        plan = kernels.plan_reading(wanted.chunks, self._sheets, self._width)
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
        reading = _Reading(chunks, plan, wanted, out, int(heights.max()))
        left = [range(len(plan))] if self._is_slow else reading.while_quick()
        for entries in left:
            reading.many_at_once(entries)
        return out.reshape(count, *self.row_shape)

    def _locate(self, rows: Rows) -> _Wanted:
        from camels_lake.kernels.rows import group_by_chunk

        total, chunk_starts = self.layout.rows, self.layout.chunk_starts
        if isinstance(rows, Chunks):
            return _Wanted(*rows)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(total)
            first, end = chunk_starts.searchsorted((start + 1, stop)).tolist()
            edges = chunk_starts[first - 1 : end + 1] - start
            skipped, edges[0], edges[-1] = -int(edges[0]), 0, stop - start
            return _Wanted(np.arange(first - 1, end), edges, skipped)
        rows = np.require(rows, np.int64, ["C", "W"])
        # Unsigned, so that one pass also finds a negative row.
        if rows.view(np.uint64).max() >= total:
            raise IndexError(f"A row is outside the {total} of this sheet.")
        chunks, edges, offsets, order = group_by_chunk(rows, chunk_starts)
        return _Wanted(chunks, edges, 0, offsets, order)

    def _read_places(self, owners: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Find chunks in their shards' indexes, of which a long sheet's manifest has no copy."""

        def of_shard(entries: slice) -> np.ndarray:
            own, shard = slots[entries], self._shards[owners[entries.start]]
            index = shard.part_of_index(int(own[0]), int(own[-1]) + 1)
            return index.take(own - own[0], axis=0)

        each = io_map if self._is_slow else map
        return np.concatenate(list(each(of_shard, _stretches(owners))))
