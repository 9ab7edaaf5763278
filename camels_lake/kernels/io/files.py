"""Reading many small files in one call, which releases the GIL and stops if the disk is slow."""

import itertools
import os
import time
from collections.abc import Iterable

import numpy as np

from camels_lake.kernels.io.c_libraries import address, clock_gettime, close_file, open_file, pread
from camels_lake.runtime.compiling import inline, kernel

READ_ONLY = os.O_RDONLY | os.O_CLOEXEC
# A busy machine interrupts a thread now and then, but a slow disk makes it wait at every read.
WAITS_IN_A_ROW = 3

_BUFFER_BYTES = 4 << 20
_WALL_CLOCK, _CPU_CLOCK = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID


def pack_paths(paths: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return paths as one uint8 array of zero-terminated strings, and the start of each in it.

    The starts have one more entry than there are paths: the last is the length of the array.
    """
    encoded = [os.fsencode(path) + b"\0" for path in paths]
    starts = np.array([0, *itertools.accumulate(map(len, encoded))])
    return np.frombuffer(b"".join(encoded), np.uint8), starts


def read_files_until_slow(paths: list[str]) -> list[memoryview]:
    """Read files in order for as long as the disk is fast, and return the contents of those read.

    The list may be shorter than `paths`. Reading stops without an error at a file that is
    unreadable or has 4 MiB or more, and once most of the time is spent waiting, as on a cold disk
    or a network file system. The caller should read the remaining files concurrently, with a reader
    that can say what is wrong with a file.
    """
    packed, starts = pack_paths(paths)
    contents: list[memoryview] = []
    while len(contents) < len(paths):
        buffer = np.empty(_BUFFER_BYTES, np.uint8)
        ends = np.zeros(len(paths) - len(contents) + 1, np.int64)
        count, is_full = _read_files(packed, starts[len(contents) :], buffer, ends)
        view = buffer.data.toreadonly()
        contents += [view[a:b] for a, b in itertools.pairwise(ends[: count + 1].tolist())]
        if not (count and is_full):
            break
    return contents


@inline
def _nanoseconds(clock: int, scratch: np.ndarray) -> int:
    """Return the time on a system clock in nanoseconds. `scratch[:2]` (int64) is overwritten."""
    clock_gettime(clock, address(scratch, 0))
    return scratch[0] * 1_000_000_000 + scratch[1]


@inline
def has_waited(watch: np.ndarray) -> bool:
    """Return whether this thread has mostly waited, not computed, since the last call.

    `watch` is an array of four int64 in which this function keeps the times of the last call. The
    first call only starts the timing, so its result means nothing.
    """
    wall, busy = _nanoseconds(_WALL_CLOCK, watch), _nanoseconds(_CPU_CLOCK, watch)
    waited = wall - watch[2] > 3 * (busy - watch[3])
    watch[2], watch[3] = wall, busy
    return bool(waited)


@kernel
def _read_files(
    paths: np.ndarray, starts: np.ndarray, buffer: np.ndarray, ends: np.ndarray
) -> tuple[int, bool]:
    """Read files end to end into `buffer`, and set `ends[n + 1]` to where file n ends in it.

    Returns the number of files read, and whether a full buffer was the reason for stopping.
    """
    watch, waits = np.zeros(4, np.int64), 0
    has_waited(watch)
    for number in range(len(ends) - 1):
        descriptor = open_file(address(paths, starts[number]), READ_ONLY)
        if descriptor < 0:
            return number, False
        end, size = ends[number], 1
        while size > 0 and end < len(buffer):
            size = pread(descriptor, address(buffer, end), len(buffer) - end, end - ends[number])
            end += size
        close_file(descriptor)
        if size != 0:
            return number, size > 0
        ends[number + 1] = end
        waits = waits + 1 if has_waited(watch) else 0
        if waits == WAITS_IN_A_ROW:
            return number + 1, False
    return len(ends) - 1, False
