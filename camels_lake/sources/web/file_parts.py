"""The parts of a remote file that have been fetched, and a stream that reads them.

Only fetched bytes are stored. No copy with holes exists, so a missing byte cannot read as zero.
"""

import bisect
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from camels_lake.sources.web.download_queue import Download
from camels_lake.sources.web.downloads import report_scratch_errors
from camels_lake.sources.web.ranges import Counter, FileVersion
from camels_lake.sources.web.spans import Span, merge, subtract, total


def _discard(file: BinaryIO) -> None:
    """Close a scratch file, even if its last bytes did not fit on the disk."""
    with suppress(OSError):
        file.close()


class Spool:
    """A scratch file to which threads append blocks of bytes, in the order of their arrival.

    The file has no name, so it goes with `close`, with this object, or with a killed process.
    """

    def __init__(self, scratch: Path) -> None:
        """Create the file in the folder `scratch`."""
        self._scratch, self._lock = scratch, threading.Lock()
        with report_scratch_errors(scratch):
            scratch.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self.close = weakref.finalize(self, _discard, self._file)

    def append(self, data: bytes) -> int:
        """Write a block, and return its position."""
        with self._lock, report_scratch_errors(self._scratch):
            position = self._file.tell()
            self._file.write(data)
            self._file.flush()
        return position

    def read_into(self, view: memoryview, position: int) -> None:
        """Fill `view` with the bytes from a position on."""
        while view:
            if not (size := os.preadv(self._file.fileno(), [view], position)):
                raise EOFError("the scratch file ends early")
            view, position = view[size:], position + size


class FileParts:
    """The fetched bytes of one version of a remote file. Threads may share it.

    Attributes
    ----------
    spool
        Where new bytes go. Without one they stay in memory.
    received
        The bytes that were received for this file and are not yet in any report.
    """

    def __init__(self, path: Path, version: FileVersion) -> None:
        self.path, self.version = path, version
        self.spool: Spool | None = None
        self.received = 0
        self._spans: list[Span] = []
        self._blocks: list[bytes | int] = []  # each span's bytes, or their position in the spool
        self._lock = threading.RLock()

    @property
    def size(self) -> int:
        """The size of the whole file."""
        return self.version.size

    @property
    def fetched_bytes(self) -> int:
        """How many of the file's bytes are here."""
        return total(self._spans)

    def count(self, received: int) -> None:
        """Add to `received`."""
        with self._lock:
            self.received += received

    def missing(self, spans: Iterable[Span]) -> list[Span]:
        """Return what has not been fetched of some spans, as far as they lie within the file."""
        inside = merge((max(start, 0), min(stop, self.size)) for start, stop in spans)
        with self._lock:
            return subtract(inside, self._spans)

    def download_of(self, spans: Iterable[Span], count: Counter) -> Download:
        """Return the download that adds what is missing of some spans, and tells `count` of it."""

        def count_both(received: int) -> None:
            """Count bytes for the progress bar and for the report."""
            count(received)
            self.count(received)

        return Download(self.path, self.version, self.missing(spans), self.add, count_both)

    def add(self, position: int, data: bytes) -> None:
        """Store the bytes that start at a position, apart from those that are already here."""
        with self._lock:
            for start, stop in self.missing([(position, position + len(data))]):
                block = data[start - position : stop - position]
                index = bisect.bisect(self._spans, (start, stop))
                self._blocks.insert(index, self.spool.append(block) if self.spool else block)
                self._spans.insert(index, (start, stop))

    def read_into(self, view: memoryview, position: int) -> bool:
        """Fill `view` from a position on, and return True, or False if a byte is missing."""
        while view:
            with self._lock:
                index = bisect.bisect_right(self._spans, position, key=lambda span: span[1])
                if index == len(self._spans) or self._spans[index][0] > position:
                    return False
                (start, stop), block = self._spans[index], self._blocks[index]
            size, skipped = min(len(view), stop - position), position - start
            if isinstance(block, int):
                assert self.spool is not None
                self.spool.read_into(view[:size], block + skipped)
            else:
                view[:size] = memoryview(block)[skipped : skipped + size]
            view, position = view[size:], position + size
        return True

    def blocks(self, spans: Iterable[Span] | None = None) -> Iterator[tuple[int, bytes]]:
        """Yield the position and bytes of what has been fetched of some spans, or of the file."""
        wanted = merge([(0, self.size)] if spans is None else spans)
        for start, stop in subtract(wanted, merge([*self.missing(wanted), (self.size, 1 << 63)])):
            data = bytearray(stop - start)
            self.read_into(memoryview(data), start)
            yield start, bytes(data)

    def in_memory(self, spans: Iterable[Span] | None = None) -> "FileParts":
        """Return a copy in memory of what has been fetched of some spans, or of the file."""
        copy = FileParts(self.path, self.version)
        for position, data in self.blocks(spans):
            copy.add(position, data)
        return copy


class PartsStream(io.RawIOBase):
    """A seekable stream over `FileParts`.

    A read of missing bytes calls `supply` with its span, which must fetch them or raise an error.
    """

    def __init__(self, parts: FileParts, supply: Callable[[Span], None]) -> None:
        self._parts, self._supply, self._position = parts, supply, 0

    def readable(self) -> bool:
        """Return True, since the file is open for reading."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the read position, as for any file, and return the new position."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._parts.size}
        self._position = origins[whence] + offset
        return self._position

    def has_fetched(self, size: int) -> bool:
        """Return whether the next `size` bytes can be read without a request."""
        return not self._parts.missing([(self._position, self._position + size)])

    def peek(self, size: int = 0) -> bytes:
        """Return a few kilobytes from the read position on, without advancing."""
        position, data = self._position, self.read(io.DEFAULT_BUFFER_SIZE)
        self._position = position
        return data

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the read position, and return the number of bytes read."""
        start = self._position
        view = memoryview(buffer).cast("B")[: max(self._parts.size - start, 0)]
        self._position += self.read_at(view, start)
        return len(view)

    def read_at(self, view: memoryview, start: int) -> int:
        """Fill `view`, which must end within the file, and return its length."""
        while not self._parts.read_into(view, start):
            self._supply((start, start + len(view)))
        return len(view)
