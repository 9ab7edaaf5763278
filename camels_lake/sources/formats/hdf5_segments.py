"""Reading HDF5 datasets on many threads.

h5py holds one lock for the whole process, and inflates slowly. So a dataset is described as
segments of rows, and those with the release's usual filters are decoded here from their bytes.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from isal import igzip_lib
from numcodecs import blosc

from camels_lake.errors import SourceError
from camels_lake.runtime.compiling import kernel
from camels_lake.runtime.threads import thread_map
from camels_lake.sources.formats.hdf5 import HDF5Dataset, open_hdf5

_DEFLATE, _SHUFFLE, _FLETCHER32, _BLOSC = 1, 2, 3, 32001
# zlib's own checksum covers what a Fletcher checksum after it would.
_INFLATED = [
    (*shuffle, _DEFLATE, *checksum)
    for shuffle in ((), (_SHUFFLE,))
    for checksum in ((), (_FLETCHER32,))
]

_DECODING_ERRORS: tuple[Any, ...] = OSError, EOFError, RuntimeError, ValueError, igzip_lib.error

PART_BYTES = 4 << 20  # rows are handed on in parts that stay in the processor's cache
LARGEST_IN_MEMORY = 256 << 20  # a larger chunk is inflated into a scratch file
_READ_BYTES = 1 << 20

RowBlock = tuple[int, np.ndarray]  # the first row's number, and the rows


class _Chunk(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one dataset, read by h5py."""

    path: Path
    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)

    @property
    def memory_bytes(self) -> int:
        """Bytes held while it is read."""
        return 3 * (self.stop - self.start) * self.row_bytes

    def read_parts(self, scratch: Path) -> Iterator[RowBlock]:
        """Yield its rows, numbered within the dataset."""
        try:
            yield from self._parts(scratch)
        except _DECODING_ERRORS as error:
            raise self._undecodable(error) from error

    def read_into(self, values: np.ndarray) -> None:
        """Put its rows in their place in a contiguous array with the dataset's shape."""
        for start, rows in self.read_parts(Path(tempfile.gettempdir())):
            values[start : start + len(rows)] = rows

    def _undecodable(self, cause: object) -> SourceError:
        return SourceError(
            f"Cannot decode rows {self.start:,} to {self.stop:,} of {self.name} in "
            f"{self.path}: {cause}. If the file is damaged, copy it again."
        )

    def _parts(self, scratch: Path) -> Iterator[RowBlock]:
        with open_hdf5(self.path) as file:
            dataset = HDF5Dataset(file, self.name)
            if not all(map(h5py.h5z.filter_avail, dataset.filters)):
                import hdf5plugin  # noqa: F401  (large, and rarely needed)
            rows = dataset.high_level[self.start : self.stop].astype(self.dtype, copy=False)
        for start, stop in self._spans():
            yield self.start + start, rows[start:stop]

    def _spans(self) -> Iterator[tuple[int, int]]:
        rows, step = self.stop - self.start, max(1, PART_BYTES // self.row_bytes)
        return ((start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True)
class _Contiguous(Segment):
    offset: int

    def read_into(self, values: np.ndarray) -> None:
        rows = values[self.start : self.stop]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                size = os.preadv(descriptor, [rows.data], self.offset + self.start * self.row_bytes)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._undecodable(error) from error
        if size != rows.nbytes:  # a network file system may give less than it has
            super().read_into(values)

    def _parts(self, scratch: Path) -> Iterator[RowBlock]:
        with self.path.open("rb") as file:
            file.seek(self.offset + self.start * self.row_bytes)
            for start, stop in self._spans():
                data = _read(file, (stop - start) * self.row_bytes)
                yield self.start + start, data.view(self.dtype).reshape(-1, *self.row_shape)


@dataclass(frozen=True)
class _Chunked(Segment):
    """Whole rows of chunks. A row of chunks has several where they split the components."""

    filters: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: list[_Chunk]

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def _on_disk(self) -> bool:
        return _DEFLATE in self.filters and self._chunk_bytes > LARGEST_IN_MEMORY

    @property
    def memory_bytes(self) -> int:
        held = 0 if self._on_disk else self._chunk_bytes * len(self.chunks)
        return held * (2 if _BLOSC in self.filters else 1) + 3 * PART_BYTES

    def _parts(self, scratch: Path) -> Iterator[RowBlock]:
        height, width = self.chunk_shape[0], math.prod(self.chunk_shape[1:])
        across = -(-math.prod(self.row_shape) // width)
        step = max(1, PART_BYTES // self.row_bytes)
        with self.path.open("rb") as file:
            for band, first in enumerate(range(self.start, self.stop, height)):
                chunks = self.chunks[band * across : (band + 1) * across]
                decoded = [self._decode(file, chunk, scratch) for chunk in chunks]
                rows = min(height, self.stop - first)
                for start in range(0, rows, step):
                    span = start * width, min(start + step, rows) * width
                    blocks = [self._values(data, *span).reshape(-1, width) for data in decoded]
                    joined = blocks[0] if across == 1 else np.hstack(blocks)
                    whole = np.ascontiguousarray(joined[:, : math.prod(self.row_shape)])
                    yield first + start, whole.reshape(-1, *self.row_shape)

    def _decode(self, file: BinaryIO, chunk: _Chunk, scratch: Path) -> "np.ndarray | _Staged":
        """A chunk's bytes, still shuffled if HDF5 shuffled them."""
        file.seek(chunk.offset)
        size = self._chunk_bytes
        if not self.filters:
            return _read(file, size)
        if self.filters == (_BLOSC,):
            stored = _read(file, chunk.size)
            if stored[4:16].view("<u4")[[0, 2]].tolist() != [size, chunk.size]:
                raise ValueError("a Blosc frame has the wrong length")
            return blosc.decompress(stored, np.empty(size, np.uint8))
        decoded = _Staged(scratch) if self._on_disk else np.empty(size, np.uint8)
        _inflate(file, chunk.size, decoded, size)
        return decoded

    def _values(self, decoded: "np.ndarray | _Staged", start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        if _SHUFFLE not in self.filters or size == 1:
            return decoded[start * size : stop * size].view(self.dtype)
        planes = range(0, self._chunk_bytes, self._chunk_bytes // size)
        values = np.empty(stop - start, f"u{size}")
        _unshuffle(tuple(decoded[plane + start : plane + stop] for plane in planes), values)
        return values.view(self.dtype)


def _inflate(file: BinaryIO, stored_size: int, out: "np.ndarray | _Staged", size: int) -> None:
    """Fill `out` from a zlib stream, which must inflate to exactly `size` bytes."""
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


@kernel
def _unshuffle(planes: tuple[np.ndarray, ...], values: np.ndarray) -> None:
    """Put each value together from one byte of each plane."""
    for index in range(len(values)):
        value = np.uint64(0)
        for byte in range(len(planes)):
            value |= np.uint64(planes[byte][index]) << np.uint64(8 * byte)
        values[index] = value


class _Staged:
    """A byte array in a scratch file. Mapped pages would count against a worker's memory."""

    def __init__(self, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115  (closed with this object)

    def __del__(self) -> None:
        self._file.close()

    def __setitem__(self, span: slice, data: np.ndarray) -> None:
        self._file.seek(span.start)
        self._file.write(data.data)

    def __getitem__(self, span: slice) -> np.ndarray:
        self._file.seek(span.start)
        return _read(self._file, span.stop - span.start)


def _read(file: BinaryIO, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    if file.readinto(data.data) != size:  # type: ignore[attr-defined]
        raise EOFError("the file ends early")
    return data


def _has_addressable_chunks(dataset: HDF5Dataset) -> bool:
    """Whether its chunks hold NumPy's bytes, and lie where HDF5 says that they do."""
    if not dataset.is_native or dataset.file.has_user_block:
        return False
    if len(dataset.shape) == 1:
        return True
    # HDF5 misplaces the chunks that it lists of a dataset which can grow only sideways.
    largest = dataset.id.get_space().get_simple_extent_dims(True)
    return len(dataset.shape) == 2 and largest[1] == dataset.shape[1]


def split_into_segments(path: Path, dataset: HDF5Dataset) -> list[Segment]:
    """Divide a dataset for reading. Refuses one with unwritten parts, which would read as zeros."""
    stored: list[h5py.h5d.StoreInfo] = []
    if dataset.chunks:
        dataset.id.chunk_iter(stored.append)
    _check_written(path, dataset, len(stored))
    rows, dtype, row_shape = len(dataset), dataset.dtype, dataset.shape[1:]
    if not rows:
        return []
    common = path, dataset.name, dtype.newbyteorder("="), row_shape
    height = dataset.chunks[0] if dataset.chunks else 1
    # Never a slice of a chunk, which would cost decoding all of it.
    step = height * max(1, PART_BYTES // (height * dtype.itemsize * math.prod(row_shape)))
    spans = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    if dataset.offset is not None:
        return [_Contiguous(*common, *span, dataset.offset) for span in spans]
    if dataset.chunks is None:
        return [Segment(*common, *span) for span in spans]
    addressable = _has_addressable_chunks(dataset)
    filters, chunk_bytes = dataset.filters, math.prod(dataset.chunks) * dtype.itemsize
    stored.sort(key=lambda chunk: chunk.chunk_offset)
    across = len(stored) // -(-rows // height)
    segments: list[Segment] = []
    for start, stop in spans:
        found = stored[start // height * across : -(-stop // height) * across]
        # A writer may leave an edge chunk unfiltered, which only its size shows.
        skipped = any(c.filter_mask or (filters and c.size == chunk_bytes) for c in found)
        usual = filters in ((), (_BLOSC,), *_INFLATED) and not skipped
        if addressable and usual:
            chunks = [_Chunk(chunk.byte_offset, chunk.size) for chunk in found]
            segments.append(_Chunked(*common, start, stop, filters, dataset.chunks, chunks))
        else:
            segments.append(Segment(*common, start, stop))
    return segments


def read_dataset(path: Path, dataset: HDF5Dataset) -> np.ndarray:
    """A dataset that fits in memory. Refuses one with unwritten parts."""
    segments = split_into_segments(path, dataset)
    values = np.empty(dataset.shape, dataset.dtype.newbyteorder("="))
    list(thread_map(lambda segment: segment.read_into(values), segments))
    return values


def _check_written(path: Path, dataset: HDF5Dataset, stored_chunks: int) -> None:
    if dataset.chunks is None:
        needed = math.prod(dataset.shape) * dataset.stored_item_size
        stored, what = dataset.id.get_storage_size(), "bytes"
    else:
        grid = (
            -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
        )
        stored, needed, what = stored_chunks, math.prod(grid), "chunks"
    if stored != needed:
        raise SourceError(
            f"{path}: {dataset.name} holds {stored:,} of its {needed:,} {what}; "
            "the rest was never written."
        )
