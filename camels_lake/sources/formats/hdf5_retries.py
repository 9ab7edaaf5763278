"""Reading a remote HDF5 file without waiting for the network while h5py's lock is held.

h5py has one lock for the whole process, which a thread needs even to discard an h5py object. A
request may wait for other threads: for their connections, or for a Dask worker's event loop. If
one of those discarded such an object meanwhile, both would wait for ever. So a read of bytes that
have not arrived fails instead. They are then fetched, and the reading function is called again.
"""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from camels_lake.sources.filesystem import FileSystem

P = ParamSpec("P")
R = TypeVar("R")


class _NotFetchedError(Exception):
    """HDF5 has asked for bytes that have not been fetched."""


class _DeferringStream(io.RawIOBase):
    """A remote file whose missing bytes are fetched only by `fetch_missing`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._missing: tuple[int, int] | None = None  # the position and size of a read that failed
        self._fetched: dict[tuple[int, int], bytes] = {}  # The stream may not keep these.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the read position, as for any file, and return the new position."""
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with bytes that have arrived, or else raise `_NotFetchedError`."""
        view = memoryview(buffer).cast("B")
        read = self.tell(), len(view)
        if (data := self._fetched.get(read)) is not None:
            view[: len(data)] = data
            self.seek(len(data), os.SEEK_CUR)
            return len(data)
        if self._stream.has_fetched(len(view)):
            return self._stream.readinto(view)
        self._missing = self._missing or read
        raise _NotFetchedError

    def fetch_missing(self) -> bool:
        """Fetch the bytes of the first read that failed, and return whether there was one."""
        read, self._missing = self._missing, None
        if read:
            self.seek(read[0])
            self._fetched[read] = self._stream.read(read[1])
        return read is not None


class _OpenFiles:
    """The remote files of one call. They stay open, so that every attempt reads one version."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._streams: dict[Path, _DeferringStream] = {}

    def stream(self, path: Path, filesystem: FileSystem) -> _DeferringStream:
        """Return the stream of a file, which is opened on first use."""
        if path not in self._streams:
            opened = self._cleanup.enter_context(filesystem.open(path))
            self._streams[path] = _DeferringStream(opened)
        return self._streams[path]

    def fetch_missing(self) -> bool:
        """Fetch what a failed read lacked, and return whether there was one."""
        return any(stream.fetch_missing() for stream in self._streams.values())


_open_files: ContextVar[_OpenFiles | None] = ContextVar("open_files", default=None)


def fetching_between_attempts(read: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that opens HDF5 files which may be remote, and that can be repeated."""

    @functools.wraps(read)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> R:
        """Call `read` until it has lacked no bytes. HDF5 may hide or rename the error of a read."""
        with ExitStack() as cleanup:
            files = _OpenFiles(cleanup)
            cleanup.callback(_open_files.reset, _open_files.set(files))
            while True:
                try:
                    result = read(*args, **kwargs)
                except Exception:
                    if not files.fetch_missing():
                        raise
                else:
                    if not files.fetch_missing():
                        return result

    return repeated


@contextmanager
def remote_stream(path: Path, filesystem: FileSystem) -> Iterator[Any]:
    """Yield the stream through which HDF5 reads a remote file."""
    if files := _open_files.get():
        yield files.stream(path, filesystem)
    else:
        with filesystem.open(path) as stream:
            yield stream
