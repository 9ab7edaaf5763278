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

# The columns of a chunk table, which has a row for each chunk: the number of its file, its offset
# and size there, and the offset and size of its decoded bytes.
FILE, OFFSET, SIZE, TARGET, DECODED_SIZE = range(5)

CHECKSUM_BYTES = 4
_HEADER_BYTES = 16  # a Blosc frame's header, which is also the most that compression adds
_FRAME_VERSION = 2  # Blosc 2's own frames have a higher one, and can name plugins to load
_BOTH_SHUFFLES = 0b101  # the flags by which a frame claims Blosc 2's longer header
# One read takes this many bytes at most, so that they are still in the CPU's cache for decoding.
_READ_BYTES = 768 << 10


class _Workspace(threading.local):
    """The buffers that a thread reuses for all the chunks that it decodes."""

    def __init__(self) -> None:
        """Allocate a Blosc context and a buffer for the stored bytes."""
        self.blosc = BloscContext()
        self.stored = np.empty(_READ_BYTES, np.uint8)


workspace = _Workspace()


def decode_files(paths: np.ndarray, starts: np.ndarray, chunks: np.ndarray, out: np.ndarray) -> int:
    """Read chunks from local files, verify their checksums, and decode them into `out`.

    Parameters
    ----------
    paths, starts
        The files' paths, as `files.pack_paths` returns them.
    chunks
        The chunk table: a row of integers for each chunk, with the columns `FILE` to
        `DECODED_SIZE`. A chunk's offset in `out` is its `TARGET` minus that of the first chunk.
    out
        The output, a flat array of uint8.

    Returns
    -------
    int
        The number of chunks decoded. Decoding stops without an error at the first chunk that is
        unreadable, damaged or larger than the read buffer (768 KiB).
    """
    return decode_files_in_workspace(
        workspace.blosc.pointer, workspace.stored, paths, starts, chunks, out
    )


def decode_bytes(stored: bytes | memoryview, chunks: np.ndarray, out: np.ndarray) -> int:
    """Verify and decode chunks from bytes in memory into `out`. Return how many were decoded.

    `stored` starts with the first chunk. `chunks` and `out` are as for `decode_files`. Decoding
    stops without an error at the first chunk that is damaged or incomplete.
    """
    return _decode_bytes(workspace.blosc.pointer, _read_only(stored), chunks, out)


def checksum(data: bytes | memoryview) -> bytes:
    """Return the CRC-32C of `data` as the four little-endian bytes that are stored."""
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
    """Compress each `chunks[i]` with these Blosc settings, and append its checksum.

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
    """Return a read-only uint8 view of some bytes.

    Numba would otherwise compile each kernel twice, for writable and for read-only arrays.
    """
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


@inline
def _uint32_at(data: np.ndarray, start: int) -> int:
    """Return the little-endian uint32 that starts at byte `start`."""
    value = 0
    for byte in range(4):
        value |= int(data[start + byte]) << (8 * byte)
    return value


@inline
def _checksum(data: np.ndarray, start: int, size: int) -> int:
    """Return the CRC-32C of the `size` bytes from `start` on, as an integer."""
    return int(crc32_iscsi(address(data, start), size, 0xFFFFFFFF)) ^ 0xFFFFFFFF


@kernel
def _checksum_of_all(data: np.ndarray) -> int:
    """Return the CRC-32C of a whole uint8 array, as an integer."""
    return _checksum(data, 0, len(data))


@inline
def _decode_span(
    context: int, stored: np.ndarray, chunks: np.ndarray, first: int, stop: int, out: np.ndarray
) -> int:
    """Verify rows `first` to `stop` of a chunk table, and decode them from `stored` into `out`.

    `stored` starts with the chunk of row `first`. Returns the first row that failed, or else
    `stop`.
    """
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
    """Do the work of `decode_bytes`, with the pointer to a Blosc context."""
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
    """Do the work of `decode_files`, in a form that other kernels can call.

    `context` is the pointer to a Blosc context, and `stored` is a uint8 buffer that the files are
    read into. Both come from the calling thread's `workspace`.
    """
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
    """Compress equal chunks of `plain`. Return the number of bytes written, or -1 if Blosc fails.

    The outputs are `stored`, for the frames and checksums end to end, and `sizes`, for each chunk's
    stored size. `codec` is the codec's name, ended by a zero byte.
    """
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
                1,  # threads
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
