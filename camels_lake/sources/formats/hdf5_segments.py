"""Read HDF5 datasets on many threads.

h5py takes one lock for the whole process, and decompresses gzip slowly. So a dataset is split into
segments of rows that can be read independently. Segments that are stored as in the release
(contiguous, or with gzip, shuffle, Fletcher32 or Blosc) are decoded here, straight from the file.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from isal import igzip_lib

from camels_lake.errors import SourceError
from camels_lake.runtime.compiling import kernel
from camels_lake.runtime.threads import thread_map
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.formats.hdf5 import HDF5Dataset, open_hdf5
from camels_lake.sources.formats.hdf5_filters import (
    BLOSC,
    CHECKSUM_BYTES,
    DEFLATE,
    FLETCHER32,
    SHUFFLE,
    decompress_blosc,
    pipelines_with,
    read_rows,
)
from camels_lake.sources.formats.hdf5_retries import fetching_between_attempts

# The filter sequences that are decoded straight from the file. A Fletcher checksum before or after
# gzip can be ignored, since zlib's own checksum covers the same data.
_DIRECT_PIPELINES = [
    (),
    (BLOSC,),
    (FLETCHER32,),
    (FLETCHER32, DEFLATE),
    (FLETCHER32, SHUFFLE, DEFLATE),
    *pipelines_with(DEFLATE),
]

_DECODING_ERRORS: tuple[Any, ...] = OSError, EOFError, RuntimeError, ValueError, igzip_lib.error

PART_BYTES = 4 << 20  # Rows are yielded in parts of this size, which stay in the CPU cache.
LARGEST_IN_MEMORY = 256 << 20  # A larger gzip chunk is decompressed into a scratch file.
_READ_BYTES = 1 << 20
_FLETCHER_MODULUS = 65535

RowBlock = tuple[int, np.ndarray]  # The index of the first row, and the rows.


class _ChunkLocation(NamedTuple):
    """The byte offset and the stored size of one chunk in its file."""

    offset: int
    size: int


@dataclass(frozen=True)
class Segment:
    """Rows `start` to `stop` of the dataset `name` in the file `path`, to be read later.

    This base class reads through h5py, and so handles any storage. Its subclasses are faster.
    """

    path: Path
    filesystem: FileSystem
    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def row_bytes(self) -> int:
        """The size of one decoded row in bytes."""
        return self.dtype.itemsize * math.prod(self.row_shape)

    @property
    def memory_bytes(self) -> int:
        """An estimate of the peak memory, in bytes, that reading this segment takes."""
        return 3 * (self.stop - self.start) * self.row_bytes

    def read_parts(self, scratch: Path) -> Iterator[RowBlock]:
        """Yield the rows a few MiB at a time, each part with its first row's index in the dataset.

        Very large chunks are decompressed into the folder `scratch`. Damage raises `SourceError`.
        """
        try:
            yield from self._decode_parts(scratch)
        except _DECODING_ERRORS as error:
            raise self._decoding_error(error) from error

    def read_into(self, values: np.ndarray) -> None:
        """Write this segment's rows into `values`, a contiguous array of the dataset's shape."""
        for start, rows in self.read_parts(Path(tempfile.gettempdir())):
            values[start : start + len(rows)] = rows

    def _open(self) -> AbstractContextManager[BinaryIO]:
        """Open the file for reading."""
        return (
            self.filesystem.open(self.path) if self.filesystem.is_remote else self.path.open("rb")
        )

    def _decoding_error(self, cause: object) -> SourceError:
        """Return the error that says which rows of which file could not be decoded."""
        return SourceError(
            f"Cannot decode rows {self.start:,} to {self.stop:,} of {self.name} in "
            f"{self.path}: {cause}. If the file is damaged, copy it again."
        )

    @fetching_between_attempts
    def _read_with_hdf5(self) -> np.ndarray:
        """Return all the segment's rows, as HDF5 itself decodes them."""
        with open_hdf5(self.path, self.filesystem) as file:
            return read_rows(self.path, HDF5Dataset(file, self.name), self.start, self.stop)

    def _decode_parts(self, scratch: Path) -> Iterator[RowBlock]:
        """Yield the parts of `read_parts`, leaving errors as they are. Subclasses override this."""
        rows = self._read_with_hdf5().astype(self.dtype, copy=False)
        for start, stop in self._part_ranges():
            yield self.start + start, rows[start:stop]

    def _part_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) rows of each part, counted from the start of the segment."""
        rows, step = self.stop - self.start, max(1, PART_BYTES // self.row_bytes)
        return ((start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True)
class _ContiguousSegment(Segment):
    """Rows of a dataset that is stored uncompressed and in one piece, from the byte `offset`."""

    offset: int

    def read_into(self, values: np.ndarray) -> None:
        """Read this segment's rows straight from the file into `values`, without a copy."""
        if self.filesystem.is_remote:
            super().read_into(values)
            return
        rows = values[self.start : self.stop]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                size = os.preadv(descriptor, [rows.data], self.offset + self.start * self.row_bytes)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._decoding_error(error) from error
        if size != rows.nbytes:  # A network file system may return fewer bytes than it has.
            super().read_into(values)

    def _decode_parts(self, scratch: Path) -> Iterator[RowBlock]:
        """Yield the rows in parts, read straight from the file."""
        with self._open() as file:
            file.seek(self.offset + self.start * self.row_bytes)
            for start, stop in self._part_ranges():
                data = _read_exactly(file, (stop - start) * self.row_bytes)
                yield self.start + start, data.view(self.dtype).reshape(-1, *self.row_shape)


@dataclass(frozen=True)
class _ChunkedSegment(Segment):
    """Rows of a chunked dataset, starting at a chunk boundary, that are decoded without HDF5.

    `chunks` are in row-major order. Several lie side by side if they split a row's components.
    """

    filters: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: list[_ChunkLocation]

    @property
    def _chunk_bytes(self) -> int:
        """The size of one decompressed chunk in bytes, with any checksum that was taken first."""
        checksum_bytes = CHECKSUM_BYTES if self.filters[:1] == (FLETCHER32,) else 0
        return math.prod(self.chunk_shape) * self.dtype.itemsize + checksum_bytes

    @property
    def _uses_scratch(self) -> bool:
        """Whether the chunks are so large that they are decompressed into scratch files."""
        return DEFLATE in self.filters and self._chunk_bytes > LARGEST_IN_MEMORY

    @property
    def memory_bytes(self) -> int:
        """An estimate of the peak memory, in bytes, that reading this segment takes."""
        decoded_bytes = 0 if self._uses_scratch else self._chunk_bytes * len(self.chunks)
        return decoded_bytes * (2 if BLOSC in self.filters else 1) + 3 * PART_BYTES

    def _decode_parts(self, scratch: Path) -> Iterator[RowBlock]:
        """Yield the rows in parts, decompressing one band of side-by-side chunks at a time."""
        height, width = self.chunk_shape[0], math.prod(self.chunk_shape[1:])
        chunks_per_band = -(-math.prod(self.row_shape) // width)
        step = max(1, PART_BYTES // self.row_bytes)
        with self._open() as file:
            for band, first_row in enumerate(range(self.start, self.stop, height)):
                chunks = self.chunks[band * chunks_per_band : (band + 1) * chunks_per_band]
                decoded = [self._decompress_chunk(file, chunk, scratch) for chunk in chunks]
                row_count = min(height, self.stop - first_row)
                for start in range(0, row_count, step):
                    span = start * width, min(start + step, row_count) * width
                    blocks = [
                        self._extract_values(data, *span).reshape(-1, width) for data in decoded
                    ]
                    joined = blocks[0] if chunks_per_band == 1 else np.hstack(blocks)
                    trimmed = np.ascontiguousarray(joined[:, : math.prod(self.row_shape)])
                    yield first_row + start, trimmed.reshape(-1, *self.row_shape)

    def _decompress_chunk(
        self, file: BinaryIO, chunk: _ChunkLocation, scratch: Path
    ) -> "np.ndarray | _ScratchBuffer":
        """Return a chunk's decompressed bytes, still shuffled if HDF5 shuffled them."""
        file.seek(chunk.offset)
        size = self._chunk_bytes
        if not self.filters:
            return _read_exactly(file, size)
        if self.filters == (FLETCHER32,):
            return _without_checksum(_read_exactly(file, size))
        if self.filters == (BLOSC,):
            return decompress_blosc(_read_exactly(file, chunk.size), size)
        decoded = _ScratchBuffer(scratch) if self._uses_scratch else np.empty(size, np.uint8)
        _inflate(file, chunk.size, decoded, size)
        return decoded

    def _extract_values(
        self, decoded: "np.ndarray | _ScratchBuffer", start: int, stop: int
    ) -> np.ndarray:
        """Return values `start` to `stop` of a decompressed chunk, undoing any byte shuffle."""
        item_size = self.dtype.itemsize
        if SHUFFLE not in self.filters or item_size == 1:
            return decoded[start * item_size : stop * item_size].view(self.dtype)
        plane_bytes = self._chunk_bytes // item_size  # any bytes left over were not shuffled
        planes = range(0, item_size * plane_bytes, plane_bytes)
        values = np.empty(stop - start, f"u{item_size}")
        _unshuffle(tuple(decoded[plane + start : plane + stop] for plane in planes), values)
        return values.view(self.dtype)


def _inflate(
    file: BinaryIO, stored_size: int, out: "np.ndarray | _ScratchBuffer", size: int
) -> None:
    """Decompress the next `stored_size` bytes of `file`, a zlib stream, into `out`.

    Raises `ValueError` unless the stream decompresses to exactly `size` bytes.
    """
    # Unlike zlib's own interface, this one does not grow and copy its buffers under the GIL.
    inflater, filled = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB), 0
    while not inflater.eof and filled <= size:
        stored = file.read(min(_READ_BYTES, stored_size)) if inflater.needs_input else b""
        stored_size -= len(stored)
        piece = inflater.decompress(stored, min(size + 1, PART_BYTES))
        if not (stored or piece):
            break
        if filled + len(piece) <= size:
            out[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    if not inflater.eof or filled != size:
        raise ValueError(f"a chunk does not inflate to its {size:,} bytes")


def _without_checksum(stored: np.ndarray) -> np.ndarray:
    """Return a chunk's bytes without their Fletcher32 checksum. Raise `ValueError` if it fails."""
    data, stated = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:].view("<u2")
    if _fletcher_sums(data) != tuple((stated % _FLETCHER_MODULUS).tolist()):
        raise ValueError("a chunk does not match its Fletcher32 checksum")
    return data


@kernel
def _fletcher_sums(data: np.ndarray) -> tuple[int, int]:
    """Return the two sums of Fletcher's checksum over bytes, taken as big-endian 16-bit words.

    numcodecs computes them too, but holds the GIL meanwhile.
    """
    first = second = np.int64(0)
    for start in range(0, len(data), 1 << 20):  # few enough words for the sums not to overflow
        block = data[start : start + (1 << 20)]
        for word in range(len(block) // 2):
            first += 256 * np.int64(block[2 * word]) + np.int64(block[2 * word + 1])
            second += first
        if len(block) % 2:
            first += 256 * np.int64(block[-1])
            second += first
        first, second = first % _FLETCHER_MODULUS, second % _FLETCHER_MODULUS
    return int(first), int(second)


@kernel
def _unshuffle(planes: tuple[np.ndarray, ...], values: np.ndarray) -> None:
    """Undo HDF5's byte shuffle, writing into `values`, an array of n unsigned integers.

    `planes[b]` has n bytes: byte `b` of each value, counted from the least significant.
    """
    for index in range(len(values)):
        value = np.uint64(0)
        for byte in range(len(planes)):
            value |= np.uint64(planes[byte][index]) << np.uint64(8 * byte)
        values[index] = value


class _ScratchBuffer:
    """A byte array in a temporary file, read and written by slices.

    It is not memory-mapped, since mapped pages would count against a worker's memory.
    """

    def __init__(self, scratch: Path) -> None:
        """Create the folder `scratch` if need be, and an empty temporary file in it."""
        scratch.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115  (closed with this object)

    def __del__(self) -> None:
        """Close the temporary file, which deletes it."""
        self._file.close()

    def __setitem__(self, span: slice, data: np.ndarray) -> None:
        """Write the bytes of `data` at the offset `span.start`."""
        self._file.seek(span.start)
        self._file.write(data.data)

    def __getitem__(self, span: slice) -> np.ndarray:
        """Read a range of bytes into a new uint8 array."""
        self._file.seek(span.start)
        return _read_exactly(self._file, span.stop - span.start)


def _read_exactly(file: BinaryIO, size: int) -> np.ndarray:
    """Return the next `size` bytes of a file as a uint8 array, or raise `EOFError`."""
    data = np.empty(size, np.uint8)
    if file.readinto(data.data) != size:  # type: ignore[attr-defined]
        raise EOFError("the file ends early")
    return data


def _has_addressable_chunks(dataset: HDF5Dataset) -> bool:
    """Return whether a dataset's chunks have native values and can be read at HDF5's offsets."""
    if not dataset.is_native or dataset.file.has_user_block:
        return False
    if len(dataset.shape) == 1:
        return True
    # HDF5 lists wrong chunk positions for a dataset that can grow only along its second axis.
    max_shape = dataset.id.get_space().get_simple_extent_dims(True)
    return len(dataset.shape) == 2 and max_shape[1] == dataset.shape[1]


def split_into_segments(path: Path, dataset: HDF5Dataset) -> list[Segment]:
    """Split a dataset into segments of whole chunks, without reading its values.

    Raises `SourceError` if part of the dataset was never written, since that would read as zeros.
    """
    stored_chunks: list[h5py.h5d.StoreInfo] = []
    if dataset.chunks:
        dataset.id.chunk_iter(stored_chunks.append)
    _check_fully_written(path, dataset, len(stored_chunks))
    row_count, dtype, row_shape = len(dataset), dataset.dtype, dataset.shape[1:]
    if not row_count:
        return []
    common = path, dataset.file.filesystem, dataset.name, dtype.newbyteorder("="), row_shape
    height = dataset.chunks[0] if dataset.chunks else 1
    # A segment never ends inside a chunk, since that chunk would then be decoded twice.
    step = height * max(1, PART_BYTES // (height * dtype.itemsize * math.prod(row_shape)))
    spans = [(start, min(start + step, row_count)) for start in range(0, row_count, step)]
    if dataset.offset is not None:
        return [_ContiguousSegment(*common, *span, dataset.offset) for span in spans]
    if dataset.chunks is None:
        return [Segment(*common, *span) for span in spans]
    is_addressable = _has_addressable_chunks(dataset)
    filters, chunk_bytes = dataset.filters, math.prod(dataset.chunks) * dtype.itemsize
    stored_chunks.sort(key=lambda chunk: chunk.chunk_offset)
    chunks_per_band = len(stored_chunks) // -(-row_count // height)
    segments: list[Segment] = []
    for start, stop in spans:
        first_band, end_band = start // height, -(-stop // height)
        segment_chunks = stored_chunks[first_band * chunks_per_band : end_band * chunks_per_band]
        # A writer may leave an edge chunk unfiltered, which only its size shows.
        has_unfiltered_chunk = any(
            chunk.filter_mask or (filters and chunk.size == chunk_bytes) for chunk in segment_chunks
        )
        if is_addressable and filters in _DIRECT_PIPELINES and not has_unfiltered_chunk:
            chunks = [_ChunkLocation(chunk.byte_offset, chunk.size) for chunk in segment_chunks]
            segments.append(_ChunkedSegment(*common, start, stop, filters, dataset.chunks, chunks))
        else:
            segments.append(Segment(*common, start, stop))
    return segments


def read_dataset(path: Path, dataset: HDF5Dataset) -> np.ndarray:
    """Read a whole dataset into memory, on all cores. Raise `SourceError` for unwritten parts."""
    segments = split_into_segments(path, dataset)
    values = np.empty(dataset.shape, dataset.dtype.newbyteorder("="))
    list(thread_map(lambda segment: segment.read_into(values), segments))
    return values


def _check_fully_written(path: Path, dataset: HDF5Dataset, stored_chunks: int) -> None:
    """Raise `SourceError` if the file lacks some of a dataset's chunks or bytes."""
    if dataset.chunks is None:
        needed = math.prod(dataset.shape) * dataset.stored_item_size
        stored, counted = dataset.id.get_storage_size(), "bytes"
    else:
        grid = (
            -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
        )
        stored, needed, counted = stored_chunks, math.prod(grid), "chunks"
    if stored != needed:
        raise SourceError(
            f"{path}: {dataset.name} holds {stored:,} of its {needed:,} {counted}; "
            "the rest was never written."
        )
