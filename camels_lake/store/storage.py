"""Opening a lake's storage from a path or URL, and the storage for a local folder.

A storage is a `Folder`, a `Bucket` or a `Website`. They share the few file operations that a lake
needs, and name each file by its key: its path relative to the lake's root.
"""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from camels_lake.errors import StorageError, UsageError
from camels_lake.runtime.http import is_web_url
from camels_lake.store.backends.bucket import Bucket
from camels_lake.store.backends.remote import Bytes, FileEntry, Spans
from camels_lake.store.backends.website import Website

Location = str | os.PathLike[str]
T = TypeVar("T")
R = TypeVar("R")

# A long file is flushed after every so many bytes, so that the disk works while the CPUs encode.
_FLUSH_EVERY = 32 << 20


@cache
def _flushers() -> ThreadPoolExecutor:
    """Return the thread pool that flushes files to disk in the background."""
    # Flushes that wait at the same time share one commit of the file system's journal.
    return ThreadPoolExecutor(32, "camels-lake-flush")


os.register_at_fork(after_in_child=_flushers.cache_clear)  # a child has none of the threads


def _flush(path: Path) -> None:
    """Flush a file or folder to disk with `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # SMB cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _pread(descriptor: int, start: int, stop: int) -> bytes:
    """Return bytes `start` to `stop` of an open file, or fewer if the file ends first."""
    data = os.pread(descriptor, stop - start, start)
    # One call reads at most 2 GiB, and a network file system may give less.
    while start + len(data) < stop:
        offset = start + len(data)
        more = os.pread(descriptor, stop - offset, offset)
        if not more:
            break
        data += more
    return data


def local_path(location: Location) -> Path:
    """Return a local location as an absolute path, with `~` expanded."""
    # Path.expanduser raises for a folder such as `~camels`, which wget makes.
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(filter(Path.exists, [path, *path.parents]))


class Folder:
    """A lake's files in a POSIX folder.

    obstore's local store is not used because it never calls `fsync`, so a crash could lose commits.
    """

    is_remote = False

    def __init__(self, root: Path) -> None:
        """Keep the path of the lake's root, without creating or checking the folder."""
        self.root = root
        self.location = self.readable_folder = str(root)
        self._flushing: list[tuple[Path, Future[None]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the root's path, without any flushes that are under way."""
        return Folder, (self.root,)

    @contextmanager
    def _reporting_errors(self, verb: str, key: str) -> Iterator[Path]:
        """Yield the path of `key`, and turn an `OSError` into a "Cannot `verb`" storage error."""
        path = self.root / key
        try:
            yield path
        except OSError as error:
            raise StorageError(f"Cannot {verb} {path}: {error.strerror}.") from error

    def map_requests(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `work(item)` for each item in order, where each call makes a few small reads.

        A folder makes the calls one at a time. Remote storage makes them concurrently.
        """
        return map(work, items)

    def read(self, key: str) -> Bytes | None:
        """Return a whole file, or None if it is absent."""
        parts = self.read_spans(key, None)
        return None if parts is None else parts[0]

    def read_spans(self, key: str, spans: Spans | None) -> Sequence[Bytes] | None:
        """Return the bytes of each span of a file, or None if the file is absent.

        A span is cut short at the end of the file. `spans=None` gives the whole file as one span.
        """
        path = f"{self.location}/{key}"  # a Path and a file object would triple the cost
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                spans = [(0, os.fstat(descriptor).st_size)] if spans is None else spans
                return [_pread(descriptor, *span) for span in spans]
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        """Write a file from `parts`, creating its folders and overwriting any existing file.

        This is not atomic, so nobody may read the file yet. It is flushed to disk only if this
        storage came from `durable`.
        """
        with self._reporting_errors("write", key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            flushed = 0
            with path.open("wb") as file:
                for part in parts:
                    file.write(part)
                    if file.tell() - flushed > _FLUSH_EVERY:
                        flushed = file.tell()
                        self._start_flush(path)
            self._start_flush(path)

    def _start_flush(self, path: Path) -> None:
        """Start flushing `path` in the background, if this storage came from `durable`."""
        if self._flushing is not None:
            self._flushing.append((path, _flushers().submit(_flush, path)))

    @contextmanager
    def durable(self) -> Iterator["Folder"]:
        """Yield a storage whose writes are all flushed to disk by the end of the block."""
        writer = Folder(self.root)
        flushing: list[tuple[Path, Future[None]]] = []
        writer._flushing = flushing
        yield writer
        folders = {self.root} if flushing else set()
        for path, _ in flushing:  # a new file lasts only if every folder above it is flushed too
            folder = path.parent
            while folder not in folders:
                folders.add(folder)
                folder = folder.parent
        for folder in folders:
            writer._start_flush(folder)
        with self._reporting_errors("write to", ""):
            for _, future in flushing:
                future.result()

    @contextmanager
    def _temporary_file(self, key: str, data: Bytes) -> Iterator[tuple[Path, Path]]:
        """Write `data` to a temporary file beside `key`, and yield its path and that of `key`.

        The temporary file is removed at the end of the block, if it is still there.
        """
        with self._reporting_errors("write", key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
            try:
                temporary.write_bytes(data)
                yield temporary, path
            finally:
                temporary.unlink(missing_ok=True)

    def create(self, key: str, data: Bytes) -> bool:
        """Create a file atomically and durably unless it exists. Return whether it was created.

        Raises `StorageError` on a file system without hard links.
        """
        with self._temporary_file(key, data) as (temporary, path):
            _flush(temporary)
            try:
                os.link(temporary, path)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                raise StorageError(
                    f"{self.root} is on a file system without hard links, such as exFAT or a "
                    "mounted bucket. Write the lake elsewhere: a copy can be read from here."
                ) from error
            for folder in Path(key).parents:
                _flush(self.root / folder)
            return True

    def replace(self, key: str, data: Bytes, *, durable: bool = False) -> None:
        """Overwrite a file atomically. Unless `durable` is true, a crash may leave it damaged."""
        with self._temporary_file(key, data) as (temporary, path):
            if durable:
                _flush(temporary)
            temporary.replace(path)
            if durable:
                _flush(path.parent)

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        """Yield every file below `prefix`, skipping paths that have vanished or are forbidden."""

        def raise_unless_skippable(error: OSError) -> None:
            """Ignore a path that is gone or forbidden, and raise for any other error."""
            # A listing that a bad disk cut short must not be taken for a complete one.
            if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                raise StorageError(f"Cannot list {error.filename}: {error.strerror}.") from error

        for folder, _, names in os.walk(self.root / prefix, onerror=raise_unless_skippable):
            for name in names:
                path = Path(folder, name)
                try:
                    status = path.stat()
                except OSError as error:
                    raise_unless_skippable(error)
                    continue
                yield FileEntry(
                    path.relative_to(self.root).as_posix(), status.st_size, status.st_mtime
                )

    def folders(self, prefix: str) -> list[str]:
        """Return the names directly below `prefix`, without checking that each is a folder.

        The list is empty if there is no folder `prefix`.
        """
        with (
            self._reporting_errors("list", prefix) as path,
            suppress(FileNotFoundError, NotADirectoryError),
        ):
            return os.listdir(path)  # noqa: PTH208
        return []

    def delete(self, prefix: str) -> None:
        """Remove the folder `prefix` and everything below it, ignoring any errors."""
        shutil.rmtree(self.root / prefix, ignore_errors=True)

    def remove(self, keys: Iterable[str], folder: str = "") -> None:
        """Remove the files `keys`, then any empty folders at and below `folder`, if it is given."""
        for key in keys:
            with self._reporting_errors("delete", key) as path:
                path.unlink(missing_ok=True)
        if not folder:
            return
        for subfolder, _, _ in os.walk(self.root / folder, topdown=False):
            with suppress(OSError):
                Path(subfolder).rmdir()

    def touch(self, key: str) -> bool:
        """Return whether a file exists, and set its modification time to now if that is allowed."""
        with suppress(OSError):
            os.utime(self.root / key)
        return (self.root / key).exists()

    def free_bytes(self) -> float:
        """Return the free space, in bytes, of the disk that the lake is or will be on."""
        return shutil.disk_usage(nearest_existing(self.root)).free


Storage = Folder | Bucket | Website


def open_storage(location: Location) -> Storage:
    """Return the storage for a path or URL, without reading or creating anything.

    A path or `file://` URL gives a `Folder`, `http(s)://` a `Website` and `s3://` a `Bucket`.
    Raises `UsageError` for anything else, and for a bucket's URL with a login or a query.
    """
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Expected a path or URL, got {location!r}.")
    text = os.fspath(location)
    if "://" not in text:
        return Folder(local_path(text))
    if is_web_url(text):
        return Website(text)
    if text.startswith("file://"):
        return Folder(Path(url2pathname(urlsplit(text).path)))
    if re.search("[@?#]", text):
        raise UsageError(
            "A lake's URL must contain no user, password or query, since it appears in messages. "
            "Give credentials in the environment, such as AWS_ACCESS_KEY_ID."
        )
    if not text.startswith("s3://"):
        raise UsageError(f"A lake is a folder, or at an s3:// or https:// URL; not at {text}.")
    return Bucket(text)


def open_for_writing(location: Location) -> Storage:
    """Return the storage for a path or URL, or raise `UsageError` if it is a web server."""
    if isinstance(storage := open_storage(location), Website):
        raise UsageError(storage.refusal)
    return storage
