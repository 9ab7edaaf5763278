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

from camels_lake.errors import DamagedLakeError
from camels_lake.runtime.threads import thread_map
from camels_lake.store.arrays.readahead import ReadAhead
from camels_lake.store.arrays.shards import (
    Compressor,
    EncodedChunks,
    Shard,
    array_metadata,
    write_shards,
)
from camels_lake.store.storage import Storage

if TYPE_CHECKING:
    from camels_lake.store.arrays.chunk_reader import ChunkReader

CHUNK_ROWS = 1 << 14
_CHUNKS_PER_SHARD = 1 << 10
SHARD_ROWS = CHUNK_ROWS * _CHUNKS_PER_SHARD
_ENCODING_TASK_BYTES = 2 << 20
_CHECKED_CHUNKS = 64  # chunks that `ColumnReader.check` reads at a time
_WORTH_SAMPLING = 48  # chunks; in a column with as many, compressors are tried on three


class ShardedColumn(msgspec.Struct, frozen=True):
    """The description of one stored column, which is enough to read it without its `zarr.json`."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    chunks_per_shard: int
    compressor: Compressor
    shard_sizes: list[int]
    fingerprint: str

    def shard_key(self, shard: int) -> str:
        """Return the key of the file of the shard with this number."""
        return _shard_key(self.path, shard, len(self.shape))

    def zarr_metadata(self, dimensions: list[str], attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of the column's `zarr.json`."""
        heights = self.shape[0], self.chunk_rows * self.chunks_per_shard, self.chunk_rows
        shapes = [(height, *self.shape[1:]) for height in heights]
        return array_metadata(shapes, self.dtype, self.compressor, dimensions, attributes)


def copy_file(source: Storage, key: str, target: Storage, target_key: str) -> None:
    """Copy one file of an array or group, or raise `DamagedLakeError` if it is gone."""
    if (data := source.read(key)) is None:
        raise DamagedLakeError(f"{source.location}/{key} is missing.")
    target.write(target_key, [data])


def copy_column(
    source: Storage, column: ShardedColumn, target: Storage, path: str
) -> ShardedColumn:
    """Copy a column's files to `path`, byte for byte, and return the description of the copy."""
    copy = msgspec.structs.replace(column, path=path)
    copy_file(source, f"{column.path}/zarr.json", target, f"{path}/zarr.json")
    for shard in range(len(column.shard_sizes)):
        copy_file(source, column.shard_key(shard), target, copy.shard_key(shard))
    return copy


def _shard_key(path: str, shard: int, dimensions: int) -> str:
    """Return the key of a shard of the array at `path`, which has `dimensions` axes."""
    return f"{path}/c.{shard}" + ".0" * (dimensions - 1)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    """Return `rows` as a contiguous array, extended with zeros to `length` rows."""
    if len(rows) == length:
        return np.ascontiguousarray(rows)
    return np.concatenate([rows, np.zeros((length - len(rows), *rows.shape[1:]), rows.dtype)])


def _choose_compressor(block: np.ndarray, chunk_rows: int) -> Compressor:
    """Try compressors on a sample of `block`, and return the best.

    That is the quickest to decode among those whose output is within 3% of the smallest.
    """
    starts = range(0, len(block), chunk_rows)
    # For a short column, the trials must cost less than storing it does.
    is_long = len(starts) >= _WORTH_SAMPLING
    sampled = {starts[len(starts) * sixths // 6] for sixths in ((1, 3, 5) if is_long else (0,))}
    chunks = [_padded(block[start : start + chunk_rows], chunk_rows) for start in sampled]
    row_bytes = block[:1].nbytes
    # Shuffling whole rows keeps x, y and z apart.
    shuffle_bytes = row_bytes if row_bytes < 256 else block.itemsize
    size = min(chunks[0].nbytes, 1 << 20)
    if chunks[0].nbytes > 1 << 20 or not is_long:  # the start of a chunk is sample enough
        sample_bytes = 256 << 10 if is_long else 16 << 10
        group_bytes = 8 * shuffle_bytes  # Blosc shuffles bits only in groups of eight rows
        items = sample_bytes // group_bytes * (group_bytes // block.itemsize)
        chunks = [chunk.reshape(-1)[:items] for chunk in chunks]
    choices = [
        Compressor("lz4", 5, "shuffle", block.itemsize, size),
        Compressor("lz4", 5, "bitshuffle", shuffle_bytes, size),
        Compressor("zstd", 1, "bitshuffle", shuffle_bytes, size),
        Compressor("zstd", 1, "shuffle", shuffle_bytes, size),
    ]
    sample = np.stack(chunks)
    sizes = [len(choice.encode(sample).data) for choice in choices]
    acceptable_size = 1.03 * min(sizes) + 0.002 * sample.nbytes
    return next(
        choice for choice, size in zip(choices, sizes, strict=True) if size <= acceptable_size
    )


def _as_chunks(rows: np.ndarray, chunk_rows: int) -> np.ndarray:
    """Return rows reshaped to (chunk, row, ...), with zeros to fill the last chunk."""
    count = -(-len(rows) // chunk_rows)
    return _padded(rows, count * chunk_rows).reshape(count, chunk_rows, *rows.shape[1:])


def _chunk_digests(chunks: np.ndarray) -> bytes:
    """Return the hashes of the chunks end to end, from which a column's fingerprint is made."""
    return b"".join([xxhash.xxh3_128_digest(chunk.data) for chunk in chunks])


def _encode_blocks(
    blocks: Iterable[np.ndarray], chunk_rows: int, compressor: Compressor
) -> Iterator[tuple[EncodedChunks, bytes]]:
    """Encode blocks of rows on all cores, and yield (batch of chunks, their hashes) in order."""

    def encode(rows: np.ndarray) -> tuple[EncodedChunks, bytes]:
        """Split rows into zero-padded chunks, and return (the encoded chunks, their hashes)."""
        chunks = _as_chunks(rows, chunk_rows)
        return compressor.encode(chunks), _chunk_digests(chunks)

    for block in blocks:
        step = chunk_rows * max(1, _ENCODING_TASK_BYTES // (chunk_rows * block[:1].nbytes))
        batches = [block[start : start + step] for start in range(0, len(block), step)]
        yield from thread_map(encode, batches)


def write_column(
    storage: Storage,
    path: str,
    rows: int,
    blocks: Iterable[np.ndarray],
    chunk_rows: int = CHUNK_ROWS,
) -> ShardedColumn:
    """Write the shards of a column of `rows` rows to the folder `path`, and return its description.

    `blocks` gives the rows in order. Each block but the last must be a whole number of chunks. The
    compressor is chosen by trials on the first block. No `zarr.json` is written.
    """
    blocks = iter(blocks)
    first = next(blocks)
    dtype, shape = first.dtype.name, (rows, *first.shape[1:])
    # Blosc shuffles bits only in groups of eight rows.
    chunk_rows = min(chunk_rows, -(-rows // 8) * 8)
    chunk_count = -(-rows // chunk_rows)
    per_shard = min(_CHUNKS_PER_SHARD, chunk_count)
    compressor = _choose_compressor(first, chunk_rows)
    batches = _encode_blocks(itertools.chain(iter([first]), blocks), chunk_rows, compressor)
    del first
    hasher = xxhash.xxh3_128(f"{dtype} {shape}".encode())

    def encoded() -> Iterator[EncodedChunks]:
        """Yield the batches of chunks, adding each to the column's fingerprint."""
        for batch, digests in batches:
            hasher.update(digests)
            yield batch

    key = functools.partial(_shard_key, path, dimensions=len(shape))
    sizes = write_shards(storage, key, encoded(), chunk_count, per_shard)
    return ShardedColumn(
        path, dtype, shape, chunk_rows, per_shard, compressor, sizes, hasher.hexdigest()
    )


class ColumnReader:
    """A reader of ranges of a column's rows, which verifies every byte. Threads may share one."""

    def __init__(self, storage: Storage, column: ShardedColumn) -> None:
        """Set up empty caches, and prefetching if the storage is remote. Reads nothing."""
        self.storage = storage
        self.column = column
        self._readers: dict[int, ChunkReader] = {}  # by shard
        self._lock = threading.Lock()
        self._cached_chunk: tuple[int, np.ndarray] | None = None
        self._read_ahead = ReadAhead(storage) if storage.is_remote else None
        self._earlier_stops: set[int] = set()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the storage and the column's description, without the caches."""
        return ColumnReader, (self.storage, self.column)

    def read(
        self, start: int = 0, stop: int | None = None, empty: Callable[..., np.ndarray] = np.empty
    ) -> np.ndarray:
        """Return rows `start` to `stop` (by default the end), in an array that `empty` allocates.

        A large read is decoded on all cores. Consecutive remote reads start prefetching. Raises
        `DamagedLakeError` if a shard is missing or damaged.
        """
        column = self.column
        chunk_rows, per_shard = column.chunk_rows, column.chunks_per_shard
        stop = column.shape[0] if stop is None else stop
        if stop <= start:
            return np.empty((0, *column.shape[1:]), column.dtype)
        first, last = start // chunk_rows, -(-stop // chunk_rows)
        if self._read_ahead:
            # A read that continues an earlier one is part of a pass over the column.
            if start in self._earlier_stops:
                number, slot = divmod(first, per_shard)
                shard, offset = self._shard(number), self._chunk_reader(number).offset(slot)
                self._read_ahead.prefetch(shard.key, offset, shard.size)
            self._earlier_stops.add(stop)
        selected = slice(start - first * chunk_rows, stop - first * chunk_rows)
        if last - first == 1:
            part = empty((stop - start, *column.shape[1:]), column.dtype)
            part[:] = self._read_chunk(first)[selected]
            return part
        decoded = empty(((last - first) * chunk_rows, *column.shape[1:]), column.dtype)
        self._decode_chunks(first, last, decoded)
        return decoded[selected]

    def check(self) -> None:
        """Read the whole column, and raise `DamagedLakeError` unless it matches its fingerprint."""
        column = self.column
        hasher = xxhash.xxh3_128(f"{column.dtype} {column.shape}".encode())
        step = _CHECKED_CHUNKS * column.chunk_rows
        for start in range(0, column.shape[0], step):
            block = self.read(start, min(start + step, column.shape[0]))
            hasher.update(_chunk_digests(_as_chunks(block, column.chunk_rows)))
        if hasher.hexdigest() != column.fingerprint:
            raise self._shard(0).damage_error(
                "or another of its column has other values than were written"
            )

    def _read_chunk(self, number: int) -> np.ndarray:
        """Return the decoded chunk with this number.

        The latest chunk is cached, since it can contain many slabs of a sparse species.
        """
        column, cached = self.column, self._cached_chunk
        if cached is None or cached[0] != number:
            chunk = np.empty((column.chunk_rows, *column.shape[1:]), column.dtype)
            self._decode_chunks(number, number + 1, chunk)
            cached = self._cached_chunk = number, chunk
        return cached[1]

    def _shard(self, number: int) -> Shard:
        """Return the column's shard with this number."""
        column = self.column
        key, size = column.shard_key(number), column.shard_sizes[number]
        return Shard(
            cast(Storage, self._read_ahead or self.storage), key, size, column.chunks_per_shard
        )

    def _chunk_reader(self, number: int) -> "ChunkReader":
        """Return the reader of one shard's chunks, reading the shard's index on first use."""
        if number not in self._readers:
            # Imported late, so that reading only manifests does not load Numba.
            from camels_lake.store.arrays.chunk_reader import ChunkReader

            column, shard = self.column, self._shard(number)
            row_bytes = np.dtype(column.dtype).itemsize * math.prod(column.shape[1:])
            with self._lock:
                if number not in self._readers:
                    size = column.chunk_rows * row_bytes
                    self._readers[number] = ChunkReader([shard], 0, shard.read_index(), size)
        return self._readers[number]

    def _decode_chunks(self, first: int, stop: int, out: np.ndarray) -> None:
        """Fill the rows of `out` with the column's chunks from `first` to `stop`."""
        while first < stop:
            number, slot = divmod(first, self.column.chunks_per_shard)
            count = min(stop - first, self.column.chunks_per_shard - slot)
            rows = count * self.column.chunk_rows
            self._chunk_reader(number).read(out[:rows], slot, slot + count)
            first, out = first + count, out[rows:]
