"""`FileSystem`, through which every file of a source is reached, and its form for a disk."""

import os
import stat
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from camels_lake.errors import SourceError, byte_size
from camels_lake.schema.suites import natural_key


class FileStatus(NamedTuple):
    """A file's size in bytes, its times, and what identifies it."""

    size: int
    modified_ns: int
    # The Unix time at which it came to this file system. Copying tools keep the old `modified_ns`.
    arrived: float
    identity: Hashable  # equal for links to one file


class FileSystem(Hashable, Protocol):
    """Where a source's files lie: on a disk, or on a web server.

    Every failure is raised as a `SourceError` that names the path.
    """

    @property
    def is_remote(self) -> bool:
        """Whether each call costs a request, so that callers should trust names where they can."""

    @property
    def connections(self) -> int | None:
        """How many tasks may use the file system at once, or None for no limit."""

    def list_folder(self, folder: Path) -> dict[str, bool]:
        """Return a folder's names in natural order (2 before 10), with whether each is a folder.

        A broken link counts as a folder, so that a search tries it and reports it.
        """

    def is_folder(self, path: Path) -> bool:
        """Return whether a path, which must exist, is a folder."""

    def is_file(self, path: Path) -> bool:
        """Return whether there is a file at a path."""

    def real_path(self, path: Path) -> Path:
        """Return a path with its links resolved, as far as the file system shows them."""

    def status(self, path: Path, *, with_start: bool = False) -> FileStatus:
        """Return a file's size, times and identity.

        `with_start` says that its first bytes will be read, so one request can ask for both.
        """

    def open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """Open a file for reading parts of it. The stream can seek and peek."""

    def read_small_file(self, path: Path, max_bytes: int) -> bytes:
        """Return a whole file, or raise `SourceError` if it has more than `max_bytes`."""

    def local_copies(
        self, paths: Sequence[Path], statuses: Sequence[FileStatus], scratch: Path
    ) -> AbstractContextManager[Sequence[Path]]:
        """Return a context in which whole files are on a disk, at the paths that it yields.

        Files that are not on a disk already are downloaded into `scratch`, and deleted afterwards.
        They must still have the given `statuses`.
        """


def too_large_error(path: Path, max_bytes: int, size: int | None = None) -> SourceError:
    """Return the error for a text file of more than `max_bytes`, whose `size` may be unknown."""
    found = "is too long" if size is None else f"has {byte_size(size)}"
    return SourceError(
        f"{path} {found}, but the limit for this kind of text file is {byte_size(max_bytes)}. "
        "Is it the file that you meant?"
    )


@contextmanager
def _report_errors(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` from the block into a `SourceError`, such as "Cannot read PATH: why"."""
    try:
        yield
    except OSError as error:
        raise SourceError(f"Cannot {action} {path}: {error.strerror or error}.") from error


class Disk:
    """The `FileSystem` of this machine's own and mounted disks."""

    is_remote = False
    connections = None

    def __reduce__(self) -> str:
        """Pickle the one instance by its name, `DISK`."""
        return "DISK"

    def list_folder(self, folder: Path) -> dict[str, bool]:
        """Return a folder's names in natural order, with False for each that is a readable file."""

        def is_file(entry: os.DirEntry[str]) -> bool:
            """Return whether an entry is a file. Only a link costs a system call."""
            return self.is_file(Path(entry)) if entry.is_symlink() else entry.is_file()

        with _report_errors("list", folder), os.scandir(folder) as entries:
            in_order = sorted(entries, key=lambda entry: natural_key(entry.name))
            return {entry.name: not is_file(entry) for entry in in_order}

    def is_folder(self, path: Path) -> bool:
        """Return whether a path is a folder, or raise `SourceError` if it does not exist."""
        with _report_errors("read the source", path):
            return stat.S_ISDIR(path.stat().st_mode)

    def is_file(self, path: Path) -> bool:
        """Return whether there is a file at a path. A folder that is closed to us has none."""
        return os.path.isfile(path)  # noqa: PTH113  (Path.is_file can raise)

    def real_path(self, path: Path) -> Path:
        """Return a path with its symbolic links resolved."""
        return Path(os.path.realpath(path))

    def status(self, path: Path, *, with_start: bool = False) -> FileStatus:
        """Return a file's size and times, with its device and inode as its identity."""
        with _report_errors("read", path):
            found = path.stat()
        identity = found.st_dev, found.st_ino
        return FileStatus(found.st_size, found.st_mtime_ns, found.st_ctime, identity)

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """Open a file for reading. An `OSError` in the block becomes a `SourceError`."""
        with _report_errors("read", path), path.open("rb") as file:
            yield file

    def read_small_file(self, path: Path, max_bytes: int) -> bytes:
        """Return a whole file, or raise `SourceError` if it has more than `max_bytes`."""
        # Check the size first, since a snapshot that was named by mistake would fill the memory.
        if (size := self.status(path).size) > max_bytes:
            raise too_large_error(path, max_bytes, size)
        with self.open(path) as file:
            return file.read()

    def local_copies(
        self, paths: Sequence[Path], statuses: Sequence[FileStatus], scratch: Path
    ) -> AbstractContextManager[Sequence[Path]]:
        """Return a context that yields the paths themselves, since nothing has to be copied."""
        return nullcontext(paths)


DISK = Disk()
