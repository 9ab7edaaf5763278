"""Read rows of an HDF5 dataset whatever its storage, without needing hdf5plugin for Blosc.

The release's N-body files use the Blosc filter, which h5py lacks. hdf5plugin would provide it, but
is large, so Blosc is decoded here with numcodecs. The plugin is needed only for other filters.
"""

import itertools
import math
import re
from pathlib import Path

import h5py
import numpy as np
from numcodecs import Fletcher32, Shuffle, blosc

from camels_lake.errors import require_extra
from camels_lake.sources.formats.hdf5 import HDF5Dataset

# The IDs that HDF5 has registered for these filters.
DEFLATE, SHUFFLE, FLETCHER32, BLOSC = 1, 2, 3, 32001

_BLOSC_HEADER_BYTES = 16
CHECKSUM_BYTES = 4


def pipelines_with(compressor: int) -> list[tuple[int, ...]]:
    """Return the filter sequences of a compressor, with and without shuffle and a checksum."""
    return [
        (*shuffle, compressor, *checksum)
        for shuffle in ((), (SHUFFLE,))
        for checksum in ((), (FLETCHER32,))
    ]


_BLOSC_PIPELINES = pipelines_with(BLOSC)


def read_rows(
    path: Path, dataset: HDF5Dataset, start: int, stop: int, member: str | None = None
) -> np.ndarray:
    """Return rows `start` to `stop` of a dataset, or only one `member` of a compound type.

    Blosc is decoded here. Any other filter that h5py lacks needs hdf5plugin, and raises
    `MissingExtraError` without it.
    """
    if dataset.filters in _BLOSC_PIPELINES:
        return _read_blosc_rows(dataset, start, stop, member)
    for filter_id in dataset.filters:
        if not h5py.h5z.filter_avail(filter_id):
            _load_filter_plugins(path, dataset, filter_id)
    readable = dataset.high_level.fields(member) if member else dataset.high_level
    return readable[start:stop]


def decompress_blosc(frame: np.ndarray, size: int) -> np.ndarray:
    """Decompress a Blosc frame into a new uint8 array of `size` bytes.

    Raises `ValueError` unless the frame's header gives that size and the frame's own length.
    """
    if not _is_blosc_frame(frame, size):
        raise ValueError("a Blosc frame has the wrong length")
    return blosc.decompress(frame, np.empty(size, np.uint8))


def _is_blosc_frame(stored: np.ndarray, size: int) -> bool:
    """Return whether bytes start with a Blosc header that gives their own length and `size`.

    Blosc trusts both lengths, and would read out of bounds if they were wrong.
    """
    if len(stored) < _BLOSC_HEADER_BYTES:
        return False
    plain_size, _, stored_size = stored[4:_BLOSC_HEADER_BYTES].view("<u4").tolist()
    return (plain_size, stored_size) == (size, len(stored))


def _read_blosc_rows(dataset: HDF5Dataset, start: int, stop: int, member: str | None) -> np.ndarray:
    """Return rows of a Blosc dataset of any shape and type, by decoding each chunk they touch."""
    assert dataset.chunks is not None
    height, *widths = dataset.chunks
    row_shape = dataset.shape[1:]
    rows = np.empty((stop - start, *row_shape), dataset.dtype[member] if member else dataset.dtype)
    corners = itertools.product(
        range(start - start % height, stop, height),
        *(range(0, length, width) for length, width in zip(row_shape, widths, strict=True)),
    )
    for corner in corners:
        values = _read_blosc_chunk(dataset, corner)
        if member:
            values = values[member]
        first_row, *first_columns = corner
        skipped_rows = max(start - first_row, 0)
        target = rows[
            first_row + skipped_rows - start : first_row + height - start,
            *(slice(first, first + n) for first, n in zip(first_columns, widths, strict=True)),
        ]
        # A chunk at an edge reaches beyond the dataset, so cut it to the target's shape.
        target[...] = values[skipped_rows:][tuple(map(slice, target.shape))]
    return rows


def _read_blosc_chunk(dataset: HDF5Dataset, corner: tuple[int, ...]) -> np.ndarray:
    """Read and decode the chunk that starts at the index `corner`, and return it in its full shape.

    Only the filters that were really applied to this chunk are undone. A damaged chunk raises an
    error.
    """
    assert dataset.chunks is not None
    skipped_mask, stored = dataset.id.read_direct_chunk(corner)
    data = np.frombuffer(stored, np.uint8)
    count = math.prod(dataset.chunks)
    size = count * dataset.stored_item_size
    # HDF5 skips Blosc for a chunk that does not shrink, and records that in the mask.
    filters = [each for bit, each in enumerate(dataset.filters) if not skipped_mask >> bit & 1]
    # A writer may also leave the chunks at the edges unfiltered, which only their size shows.
    ends = zip(corner, dataset.chunks, dataset.shape, strict=True)
    is_at_edge = any(first + width > length for first, width, length in ends)
    if is_at_edge and not skipped_mask and len(data) == size:
        frame = data[:-CHECKSUM_BYTES] if FLETCHER32 in filters else data
        if not _is_blosc_frame(frame, size):
            filters = []

    if FLETCHER32 in filters:
        if len(data) <= CHECKSUM_BYTES:
            raise ValueError(f"a chunk of {dataset.name} is too short to have a checksum")
        data = np.frombuffer(Fletcher32().decode(data), np.uint8)
    if BLOSC in filters:
        data = decompress_blosc(data, size)
    if len(data) != size:
        raise ValueError(f"a chunk of {dataset.name} has {len(data):,} bytes, not {size:,}")
    if SHUFFLE in filters:
        data = Shuffle(dataset.stored_item_size).decode(data)
    return _to_numpy_values(dataset, data, count).reshape(dataset.chunks)


def _to_numpy_values(dataset: HDF5Dataset, data: np.ndarray, count: int) -> np.ndarray:
    """Convert the bytes of `count` values from the dataset's HDF5 type to its NumPy dtype."""
    if dataset.is_native:
        return data.view(dataset.dtype)
    converted_size = count * dataset.dtype.itemsize
    buffer = np.zeros(max(len(data), converted_size), np.uint8)  # HDF5 converts in place.
    buffer[: len(data)] = data
    numpy_type = h5py.h5t.py_create(dataset.dtype, logical=True)
    h5py.h5t.convert(dataset.id.get_type(), numpy_type, count, buffer, np.zeros_like(buffer))
    return buffer[:converted_size].view(dataset.dtype)


def _load_filter_plugins(path: Path, dataset: HDF5Dataset, filter_id: int) -> None:
    """Register hdf5plugin's filters with HDF5, or raise an error that says how to install it."""
    settings = dataset.id.get_create_plist()
    *_, stored_name = settings.get_filter(dataset.filters.index(filter_id))
    # Writers often append an address to the name, as in "bzip2; see http://...".
    name = re.split("[;:]", stored_name.decode(errors="replace"))[0].strip()
    label = f"{filter_id} ({name})" if name else str(filter_id)
    purpose = f"Reading {dataset.name} in {path}, which uses the HDF5 filter {label},"
    require_extra("hdf5-filters", purpose, "hdf5plugin")
    import hdf5plugin  # noqa: F401  (importing it registers its filters)
