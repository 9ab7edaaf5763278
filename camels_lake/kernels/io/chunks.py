"""Encoding and decoding many Zarr chunks in one call that does not hold the GIL.

A stored chunk is a Blosc frame, followed by the frame's CRC-32C in four little-endian bytes.
"""

import threading

import numpy as np

from camels_lake.kernels.io.c_libraries import (
    BloscContext,
    address,
    blosc_compress,
    blosc_decompress,
    close_file,
    crc32_iscsi,
    open_file,
    pread,
)
from camels_lake.kernels.io.files import READ_ONLY
from camels_lake.runtime.compiling import inline, kernel

# The columns of a table of chunks, which has a row for each.
FILE, OFFSET, SIZE, TARGET, DECODED_SIZE = range(5)

CHECKSUM_BYTES = 4
_HEADER_BYTES = 16  # of a Blosc frame, and also the most that compression adds
_FRAME_VERSION = 2  # Blosc 2's own frames have a higher one, and can name plugins to load
_BOTH_SHUFFLES = 0b101  # the flags by which a frame claims Blosc 2's longer header
_READ_BYTES = 768 << 10  # at a time, so that they are still in the CPU's cache when decoded


class _Workspace(threading.local):
    """The buffers that a thread reuses for all the chunks that it decodes."""

    def __init__(self) -> None:
        self.blosc = BloscContext()
        self.stored = np.empty(_READ_BYTES, np.uint8)


workspace = _Workspace()


def decode_files(paths: np.ndarray, starts: np.ndarray, chunks: np.ndarray, out: np.ndarray) -> int:
    """Read, check and decode chunks of local files.

    Parameters
    ----------
    paths, starts
        The bytes of the files' paths, each ended by a zero, and the index at which each starts.
    chunks
        The table of chunks. A chunk's `TARGET`, less that of the first, is its place in `out`.
    out
        The bytes to fill.

    Returns
    -------
    int
        How many chunks were decoded. It stops at one that is unreadable, damaged or very large.
    """
    return decode_files_in_workspace(
        workspace.blosc.pointer, workspace.stored, paths, starts, chunks, out
    )


def decode_bytes(stored: bytes | memoryview, chunks: np.ndarray, out: np.ndarray) -> int:
    """Do the same as `decode_files` for bytes in memory, which start with the first chunk."""
    return _decode_bytes(workspace.blosc.pointer, _read_only(stored), chunks, out)


def checksum(data: bytes | memoryview) -> bytes:
    """The CRC-32C of `data`, in the form in which it is stored."""
    return int(_checksum_of_all(_read_only(data))).to_bytes(CHECKSUM_BYTES, "little")


def encode_chunks(
    chunks: np.ndarray,
    codec: str,
    level: int,
    shuffle: int,
    item_size: int,
    block_size: int,
    least_saving: float = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Encode each `chunks[i]` with these Blosc settings.

    A chunk that shrinks by less than the fraction `least_saving` is stored uncompressed, still in a
    Blosc frame.

    Returns
    -------
    tuple of numpy.ndarray
        The stored bytes of all chunks, end to end, and the size of each.
    """
    plain = _read_only(np.ascontiguousarray(chunks).reshape(-1).view(np.uint8).data)
    stored = np.empty(len(plain) + len(chunks) * (_HEADER_BYTES + CHECKSUM_BYTES), np.uint8)
    sizes = np.empty(len(chunks), np.int64)
    name = _read_only(codec.encode() + b"\0")
    settings = level, shuffle, item_size, block_size, float(least_saving)
    total = _encode(plain, name, *settings, stored, sizes)
    if total < 0:
        raise RuntimeError(f"Blosc could not compress chunks of {chunks[0].nbytes:,} bytes.")
    return stored[:total], sizes


def _read_only(data: bytes | memoryview) -> np.ndarray:
    """Numba would otherwise compile each kernel twice, for writable and for read-only bytes."""
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


@inline
def _uint32_at(data: np.ndarray, start: int) -> int:
    value = 0
    for byte in range(4):
        value |= int(data[start + byte]) << (8 * byte)
    return value


@inline
def _checksum(data: np.ndarray, start: int, size: int) -> int:
    return int(crc32_iscsi(address(data, start), size, 0xFFFFFFFF)) ^ 0xFFFFFFFF


@kernel
def _checksum_of_all(data: np.ndarray) -> int:
    return _checksum(data, 0, len(data))


@inline
def _decode_span(
    context: int, stored: np.ndarray, chunks: np.ndarray, first: int, stop: int, out: np.ndarray
) -> int:
    """Decode the rows `first` to `stop`, whose bytes are `stored`. Returns the row reached."""
    for row in range(first, stop):
        start = chunks[row, OFFSET] - chunks[first, OFFSET]
        size = chunks[row, SIZE] - CHECKSUM_BYTES
        target, decoded_size = chunks[row, TARGET] - chunks[0, TARGET], chunks[row, DECODED_SIZE]
        in_bounds = (
            start >= 0
            and _HEADER_BYTES <= size <= len(stored) - start - CHECKSUM_BYTES
            and 0 <= target <= len(out) - decoded_size
        )
        if not in_bounds or _checksum(stored, start, size) != _uint32_at(stored, start + size):
            return row
        if stored[start] != _FRAME_VERSION or stored[start + 2] & _BOTH_SHUFFLES == _BOTH_SHUFFLES:
            return row
        source, destination = address(stored, start), address(out, target)
        if blosc_decompress(context, source, size, destination, decoded_size) != decoded_size:
            return row
    return stop


@kernel
def _decode_bytes(context: int, stored: np.ndarray, chunks: np.ndarray, out: np.ndarray) -> int:
    return _decode_span(context, stored, chunks, 0, len(chunks), out)


@kernel
def decode_files_in_workspace(
    context: int,
    stored: np.ndarray,
    paths: np.ndarray,
    starts: np.ndarray,
    chunks: np.ndarray,
    out: np.ndarray,
) -> int:
    done, open_number, descriptor = 0, -1, -1
    while done < len(chunks):
        if chunks[done, FILE] != open_number:
            if descriptor >= 0:
                close_file(descriptor)
            open_number = chunks[done, FILE]
            descriptor = open_file(address(paths, starts[open_number]), READ_ONLY)
        # One read takes all the adjacent chunks that fit in the buffer.
        stop, size = done, 0
        while (
            stop < len(chunks)
            and chunks[stop, FILE] == open_number
            and chunks[stop, OFFSET] == chunks[done, OFFSET] + size
            and 0 < chunks[stop, SIZE] <= len(stored) - size
        ):
            size += chunks[stop, SIZE]
            stop += 1
        if size == 0 or pread(descriptor, address(stored, 0), size, chunks[done, OFFSET]) != size:
            break
        done = _decode_span(context, stored, chunks, done, stop, out)
        if done < stop:
            break
    if descriptor >= 0:
        close_file(descriptor)
    return done


@kernel
def _encode(
    plain: np.ndarray,
    codec: np.ndarray,
    level: int,
    shuffle: int,
    item_size: int,
    block_size: int,
    least_saving: float,
    stored: np.ndarray,
    sizes: np.ndarray,
) -> int:
    """Returns the number of bytes stored, or -1 if Blosc fails."""
    end = 0
    for chunk in range(len(sizes)):
        plain_size = len(plain) // len(sizes)
        for tried_level in (level, 0):
            size = blosc_compress(
                tried_level,
                shuffle,
                item_size,
                plain_size,
                address(plain, chunk * plain_size),
                address(stored, end),
                plain_size + _HEADER_BYTES,
                address(codec, 0),
                block_size,
                1,  # thread
            )
            if not least_saving or size <= plain_size * (1 - least_saving):
                break
        if size <= 0:
            return -1
        crc = _checksum(stored, end, size)
        for byte in range(CHECKSUM_BYTES):
            stored[end + size + byte] = (crc >> (8 * byte)) & 0xFF
        sizes[chunk] = size + CHECKSUM_BYTES
        end += sizes[chunk]
    return end
