"""Files under one root, in a folder or an object store, with the few operations a lake needs."""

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

# A long file is flushed as it grows, so that the disk works while the cores do.
_FLUSH_EVERY = 32 << 20


@cache
def _flushers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(32, "camels-lake-flush")  # flushes that wait together share a commit


os.register_at_fork(after_in_child=_flushers.cache_clear)  # a child has none of the threads


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # SMB cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _pread(descriptor: int, start: int, stop: int) -> bytes:
    """One call reads 2 GiB at most, and a network file system may give less."""
    data = os.pread(descriptor, stop - start, start)
    while (at := start + len(data)) < stop and (more := os.pread(descriptor, stop - at, at)):
        data += more
    return data


def local_path(location: Location) -> Path:
    # Path.expanduser raises for a folder such as `~camels`, which wget makes.
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111


def nearest_existing(path: Path) -> Path:
    return next(filter(Path.exists, [path, *path.parents]))


class Folder:
    """A POSIX folder. obstore's local store never calls fsync, so a crash could lose commits."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = self.readable_folder = str(root)
        self._flushing: list[tuple[Path, Future[None]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.root,)

    @contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[Path]:
        path = self.root / key
        try:
            yield path
        except OSError as error:
            raise StorageError(f"Cannot {verb} {path}: {error.strerror}.") from error

    def map_requests(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`work` of each item, in order, where that is a few reads."""
        return map(work, items)

    def read(self, key: str) -> Bytes | None:
        """A whole file, or None if it is absent."""
        parts = self.read_spans(key, None)
        return None if parts is None else parts[0]

    def read_spans(self, key: str, spans: Spans | None) -> Sequence[Bytes] | None:
        """The bytes of each span, or as many as the file has of them; None if it is absent."""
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
        """Write a file that nobody reads yet."""
        with self._doing("write", key) as path:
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
        if self._flushing is not None:
            self._flushing.append((path, _flushers().submit(_flush, path)))

    @contextmanager
    def durable(self) -> Iterator["Folder"]:
        """This storage, such that what was written through it survives a crash after the block."""
        writer = Folder(self.root)
        flushing: list[tuple[Path, Future[None]]] = []
        writer._flushing = flushing
        yield writer
        folders = {self.root} if flushing else set()
        for path, _ in flushing:
            while (path := path.parent) not in folders:
                folders.add(path)
        for folder in folders:
            writer._start_flush(folder)
        with self._doing("write to", ""):
            for _, future in flushing:
                future.result()

    @contextmanager
    def _draft(self, key: str, data: Bytes) -> Iterator[tuple[Path, Path]]:
        with self._doing("write", key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
            try:
                draft.write_bytes(data)
                yield draft, path
            finally:
                draft.unlink(missing_ok=True)

    def create(self, key: str, data: Bytes) -> bool:
        """Atomically and durably make a file. False if it exists already."""
        with self._draft(key, data) as (draft, path):
            _flush(draft)
            try:
                os.link(draft, path)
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
        """Atomically overwrite a file. Unless it is `durable`, a crash may leave it damaged."""
        with self._draft(key, data) as (draft, path):
            if durable:
                _flush(draft)
            draft.replace(path)
            if durable:
                _flush(path.parent)

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        """Every file below `prefix`."""

        def failed(error: OSError) -> None:
            # A listing that a bad disk cut short must not pass for the whole.
            if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                raise StorageError(f"Cannot list {error.filename}: {error.strerror}.") from error

        for folder, _, names in os.walk(self.root / prefix, onerror=failed):
            for name in names:
                path = Path(folder, name)
                try:
                    status = path.stat()
                except OSError as error:
                    failed(error)
                    continue
                yield FileEntry(
                    path.relative_to(self.root).as_posix(), status.st_size, status.st_mtime
                )

    def folders(self, prefix: str) -> list[str]:
        """Return the names right below `prefix`, without the cost of looking at each."""
        with self._doing("list", prefix) as path, suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(path)  # noqa: PTH208
        return []

    def delete(self, prefix: str) -> None:
        """Remove everything below `prefix`."""
        shutil.rmtree(self.root / prefix, ignore_errors=True)

    def remove(self, keys: Iterable[str], folder: str = "") -> None:
        """Remove just these files, then the empty folders from `folder` down."""
        for key in keys:
            with self._doing("delete", key) as path:
                path.unlink(missing_ok=True)
        for below, _, _ in os.walk(self.root / folder, topdown=False) if folder else ():
            with suppress(OSError):
                Path(below).rmdir()

    def touch(self, key: str) -> bool:
        """Whether a file exists. Notes the time of use where we may."""
        with suppress(OSError):
            os.utime(self.root / key)
        return (self.root / key).exists()

    def free_bytes(self) -> float:
        return shutil.disk_usage(nearest_existing(self.root)).free


Storage = Folder | Bucket | Website


def open_storage(location: Location) -> Storage:
    """The storage at a path or URL. Touches nothing."""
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
            "A lake's URL must hold no user, password or query, since it appears in messages. "
            "Give credentials in the environment, such as AWS_ACCESS_KEY_ID."
        )
    if not text.startswith("s3://"):
        raise UsageError(f"A lake is a folder, or at an s3:// or https:// URL; not at {text}.")
    return Bucket(text)


def open_for_writing(location: Location) -> Storage:
    if isinstance(storage := open_storage(location), Website):
        raise UsageError(storage.refusal)
    return storage
