"""Columns: sharded Zarr v3 arrays, chunked along their first axis only.

With that one layout a range of rows is one range of bytes, which Blosc decodes straight into the
result. General Zarr libraries, which read these arrays too, take twice as long or more.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np
import xxhash

from camels_lake.runtime.threads import thread_map
from camels_lake.store.arrays.shards import (
    Compressor,
    EncodedChunks,
    Shard,
    array_metadata,
    write_shards,
)
from camels_lake.store.backends.readahead import ReadAhead
from camels_lake.store.storage import Storage

if TYPE_CHECKING:
    from camels_lake.store.arrays.chunk_reader import ChunkReader

CHUNK_ROWS = 1 << 14
_CHUNKS_PER_SHARD = 1 << 10
SHARD_ROWS = CHUNK_ROWS * _CHUNKS_PER_SHARD
_ENCODING_TASK_BYTES = 2 << 20
_CHECKED_CHUNKS = 64  # at a time
_WORTH_SAMPLING = 48  # chunks


class ShardedColumn(msgspec.Struct, frozen=True):
    """Everything needed to read one array without looking at its folder."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    chunks_per_shard: int
    compressor: Compressor
    shard_sizes: list[int]
    fingerprint: str

    def shard_key(self, shard: int) -> str:
        return _shard_key(self.path, shard, len(self.shape))

    def zarr_metadata(self, dimensions: list[str], attributes: dict[str, Any]) -> dict[str, Any]:
        """The array's `zarr.json`."""
        heights = self.shape[0], self.chunk_rows * self.chunks_per_shard, self.chunk_rows
        shapes = [(height, *self.shape[1:]) for height in heights]
        return array_metadata(shapes, self.dtype, self.compressor, dimensions, attributes)


def _shard_key(path: str, shard: int, dimensions: int) -> str:
    return f"{path}/c.{shard}" + ".0" * (dimensions - 1)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    if len(rows) == length:
        return np.ascontiguousarray(rows)
    return np.concatenate([rows, np.zeros((length - len(rows), *rows.shape[1:]), rows.dtype)])


def _choose_compressor(block: np.ndarray, chunk_rows: int) -> Compressor:
    """The quickest to decode of those within 3% of the smallest."""
    starts = range(0, len(block), chunk_rows)
    # Trying must cost a short column less than storing it does.
    is_long = len(starts) >= _WORTH_SAMPLING
    sampled = {starts[len(starts) * share // 6] for share in ((1, 3, 5) if is_long else (0,))}
    chunks = [_padded(block[start : start + chunk_rows], chunk_rows) for start in sampled]
    row = block[:1].nbytes
    # Shuffling whole rows keeps x, y and z apart.
    wide = row if row < 256 else block.itemsize
    size = min(chunks[0].nbytes, 1 << 20)
    if chunks[0].nbytes > 1 << 20 or not is_long:  # the start of a chunk says enough
        items = (256 << 10 if is_long else 16 << 10) // (8 * wide) * (8 * wide // block.itemsize)
        chunks = [chunk.reshape(-1)[:items] for chunk in chunks]
    choices = [
        Compressor("lz4", 5, "shuffle", block.itemsize, size),
        Compressor("lz4", 5, "bitshuffle", wide, size),
        Compressor("zstd", 1, "bitshuffle", wide, size),
        Compressor("zstd", 1, "shuffle", wide, size),
    ]
    sample = np.stack(chunks)
    sizes = [len(choice.encode(sample).data) for choice in choices]
    enough = 1.03 * min(sizes) + 0.002 * sample.nbytes
    return next(choice for choice, size in zip(choices, sizes, strict=True) if size <= enough)


def _as_chunks(rows: np.ndarray, chunk_rows: int) -> np.ndarray:
    """Rows over (chunk, row, ...), with zeros to fill the last chunk."""
    count = -(-len(rows) // chunk_rows)
    return _padded(rows, count * chunk_rows).reshape(count, chunk_rows, *rows.shape[1:])


def _digests(chunks: np.ndarray) -> bytes:
    """What these chunks add to their column's fingerprint."""
    return b"".join([xxhash.xxh3_128_digest(chunk.data) for chunk in chunks])


def _encode(
    blocks: Iterable[np.ndarray], chunk_rows: int, compressor: Compressor
) -> Iterator[tuple[EncodedChunks, bytes]]:
    """Batches of encoded chunks with their digests, in order, made on all cores."""

    def encode(rows: np.ndarray) -> tuple[EncodedChunks, bytes]:
        chunks = _as_chunks(rows, chunk_rows)
        return compressor.encode(chunks), _digests(chunks)

    for block in blocks:
        step = chunk_rows * max(1, _ENCODING_TASK_BYTES // (chunk_rows * block[:1].nbytes))
        yield from thread_map(encode, [block[at : at + step] for at in range(0, len(block), step)])


def write_column(
    storage: Storage,
    path: str,
    rows: int,
    blocks: Iterable[np.ndarray],
    chunk_rows: int = CHUNK_ROWS,
) -> ShardedColumn:
    """Store `rows` rows, given in order as blocks of whole chunks, one shard after another."""
    blocks = iter(blocks)
    first = next(blocks)
    dtype, shape = first.dtype.name, (rows, *first.shape[1:])
    # Blosc shuffles bits only in groups of eight rows.
    chunk_rows = min(chunk_rows, -(-rows // 8) * 8)
    chunk_count = -(-rows // chunk_rows)
    per_shard = min(_CHUNKS_PER_SHARD, chunk_count)
    compressor = _choose_compressor(first, chunk_rows)
    batches = _encode(itertools.chain(iter([first]), blocks), chunk_rows, compressor)
    del first
    content = xxhash.xxh3_128(f"{dtype} {shape}".encode())

    def encoded() -> Iterator[EncodedChunks]:
        for batch, digests in batches:
            content.update(digests)
            yield batch

    key = functools.partial(_shard_key, path, dimensions=len(shape))
    sizes = write_shards(storage, key, encoded(), chunk_count, per_shard)
    return ShardedColumn(
        path, dtype, shape, chunk_rows, per_shard, compressor, sizes, content.hexdigest()
    )


class ColumnReader:
    """Reads ranges of rows, checking every byte. Threads may share one."""

    def __init__(self, storage: Storage, column: ShardedColumn) -> None:
        self.storage = storage
        self.column = column
        self._readers: dict[int, ChunkReader] = {}  # by shard
        self._lock = threading.Lock()
        self._last: tuple[int, np.ndarray] | None = None
        self._ahead = ReadAhead(storage) if storage.is_remote else None
        self._stops: set[int] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnReader, (self.storage, self.column)

    def read(
        self, start: int = 0, stop: int | None = None, empty: Callable[..., np.ndarray] = np.empty
    ) -> np.ndarray:
        """Rows `start` to `stop`, in an array from `empty`. Many are decoded on all cores."""
        column = self.column
        rows, per_shard = column.chunk_rows, column.chunks_per_shard
        stop = column.shape[0] if stop is None else stop
        if stop <= start:
            return np.empty((0, *column.shape[1:]), column.dtype)
        first, last = start // rows, -(-stop // rows)
        if self._ahead:
            if start in self._stops:  # a pass over the column, and no cutout
                number, slot = divmod(first, per_shard)
                shard, offset = self._shard(number), self._reader(number).offset(slot)
                self._ahead.prefetch(shard.key, offset, shard.size)
            self._stops.add(stop)
        wanted = slice(start - first * rows, stop - first * rows)
        if last - first == 1:
            part = empty((stop - start, *column.shape[1:]), column.dtype)
            part[:] = self._chunk(first)[wanted]
            return part
        decoded = empty(((last - first) * rows, *column.shape[1:]), column.dtype)
        self._decode(first, last, decoded)
        return decoded[wanted]

    def check(self) -> None:
        """Read every byte, and compare the values with their fingerprint."""
        column = self.column
        content = xxhash.xxh3_128(f"{column.dtype} {column.shape}".encode())
        step = _CHECKED_CHUNKS * column.chunk_rows
        for at in range(0, column.shape[0], step):
            block = self.read(at, min(at + step, column.shape[0]))
            content.update(_digests(_as_chunks(block, column.chunk_rows)))
        if content.hexdigest() != column.fingerprint:
            raise self._shard(0).damage_error(
                "or one beside it holds other values than were written"
            )

    def _chunk(self, number: int) -> np.ndarray:
        """The last one is kept, since it can hold many slabs of a sparse species."""
        column, last = self.column, self._last
        if last is None or last[0] != number:
            chunk = np.empty((column.chunk_rows, *column.shape[1:]), column.dtype)
            self._decode(number, number + 1, chunk)
            last = self._last = number, chunk
        return last[1]

    def _shard(self, number: int) -> Shard:
        column = self.column
        key, size = column.shard_key(number), column.shard_sizes[number]
        return Shard(cast(Storage, self._ahead or self.storage), key, size, column.chunks_per_shard)

    def _reader(self, number: int) -> "ChunkReader":
        """The reader of one shard's chunks, whose index is read on first use."""
        if number not in self._readers:
            from camels_lake.store.arrays.chunk_reader import (
                ChunkReader,  # Numba, which a manifest is spared
            )

            column, shard = self.column, self._shard(number)
            row_bytes = np.dtype(column.dtype).itemsize * math.prod(column.shape[1:])
            with self._lock:
                if number not in self._readers:
                    size = column.chunk_rows * row_bytes
                    self._readers[number] = ChunkReader([shard], 0, shard.read_index(), size)
        return self._readers[number]

    def _decode(self, first: int, stop: int, out: np.ndarray) -> None:
        """Fill the rows of `out` with the column's chunks from `first` to `stop`."""
        while first < stop:
            number, slot = divmod(first, self.column.chunks_per_shard)
            count = min(stop - first, self.column.chunks_per_shard - slot)
            rows = count * self.column.chunk_rows
            self._reader(number).read(out[:rows], slot, slot + count)
            first, out = first + count, out[rows:]
