"""Files under one root, in a folder or an object store, with the few operations a lake needs."""

import math
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from camels_lake.errors import StorageError, UsageError
from camels_lake.store.website import Website
from camels_lake.web import is_web, without_secrets

Location = str | os.PathLike[str]
Bytes = bytes | memoryview
Spans = list[tuple[int, int]]

# A long file is flushed as it grows, so that the disk works while the cores do.
_FLUSH_EVERY = 32 << 20
# obstore has one class for all of these, and no status code.
_PASSING = re.compile(r"error sending request|timed out|status code: (408|429|5\d\d)")


class Entry(NamedTuple):
    key: str
    size: int
    modified: float


@cache
def _flushers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8, "camels-lake-flush")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """A POSIX folder. obstore's local store never calls fsync, so a crash could lose commits."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)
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
                spans = spans or [(0, os.fstat(descriptor).st_size)]
                return [os.pread(descriptor, stop - start, start) for start, stop in spans]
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
        folders = {
            up for path, _ in flushing for up in path.parents if up.is_relative_to(self.root)
        }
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
            for folder in Path(key).parents:
                _flush(self.root / folder)
            return True

    def replace(self, key: str, data: Bytes) -> None:
        """Atomically overwrite a file that can be made again if a crash loses it."""
        with self._draft(key, data) as (draft, path):
            draft.replace(path)

    def entries(self, prefix: str) -> Iterator[Entry]:
        """Every file below `prefix`."""
        for folder, _, names in os.walk(self.root / prefix):
            for name in names:
                path = Path(folder, name)
                try:
                    status = path.stat()
                except FileNotFoundError:
                    continue
                yield Entry(path.relative_to(self.root).as_posix(), status.st_size, status.st_mtime)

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

    def flush(self, keys: Iterable[str]) -> None:
        """Make files that are there already survive a crash."""
        with self.durable() as writer:
            for key in keys:
                writer._start_flush(self.root / key)

    def touch(self, key: str) -> bool:
        """Whether a file exists. Notes the time of use where we may."""
        with suppress(OSError):
            os.utime(self.root / key)
        return (self.root / key).exists()

    def free_bytes(self) -> float:
        return shutil.disk_usage(next(filter(Path.exists, [self.root, *self.root.parents]))).free


class Bucket:
    """A prefix in an object store, configured by the usual environment variables."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.location,)

    @cached_property
    def _store(self) -> Any:
        import obstore.store

        return obstore.store.from_url(self.location)

    @contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
            # Not from the error, whose text can hold the key that the server refused.
            raise StorageError(
                f"Cannot {verb} {self.location}/{key}: {without_secrets(cause)}",
                outlook="passing" if _PASSING.search(cause) else "final",
            ) from None

    def read(self, key: str) -> Bytes | None:
        with self._doing("read", key):
            try:
                return memoryview(self._store.get(key).bytes())
            except FileNotFoundError:
                return None

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        with self._doing("read", key):
            try:
                starts, ends = map(list, zip(*spans, strict=True))
                return [
                    memoryview(b) for b in self._store.get_ranges(key, starts=starts, ends=ends)
                ]
            except FileNotFoundError:
                return None
            except Exception as error:
                if "416 Range Not Satisfiable" in str(error):  # obstore has no class for it
                    return []
                raise

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        import obstore

        with self._doing("write", key), obstore.open_writer(self._store, key) as file:
            for part in parts:
                file.write(part)

    @contextmanager
    def durable(self) -> Iterator["Bucket"]:
        yield self

    def create(self, key: str, data: Bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._doing("write", key):
            try:
                self._store.put(key, data, mode="create")
            except AlreadyExistsError:
                return False
            return True

    def replace(self, key: str, data: Bytes) -> None:
        with self._doing("write", key):
            self._store.put(key, data)

    def entries(self, prefix: str) -> Iterator[Entry]:
        with self._doing("list", prefix):
            for page in self._store.list(prefix or None):
                for item in page:
                    yield Entry(item["path"], item["size"], item["last_modified"].timestamp())

    def delete(self, prefix: str) -> None:
        self.remove([entry.key for entry in self.entries(prefix)], prefix)

    def remove(self, keys: Iterable[str], folder: str = "") -> None:
        with self._doing("delete", folder):
            self._store.delete(list(keys))

    def flush(self, keys: Iterable[str]) -> None:
        """An object is durable once it is there."""

    def touch(self, key: str) -> bool:
        return self.read_spans(key, [(0, 1)]) is not None

    def free_bytes(self) -> float:
        return math.inf


Storage = Folder | Bucket | Website


def open_storage(location: Location) -> Storage:
    """The storage at a path or URL. Touches nothing."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Expected a path or URL, got {location!r}.")
    text = os.fspath(location)
    if "://" not in text:
        return Folder(Path(text).expanduser().absolute())
    if is_web(text):
        return Website(text)
    if text.startswith("file://"):
        return Folder(Path(url2pathname(urlsplit(text).path)))
    if re.search("[@?#]", text):
        raise UsageError(
            "A lake's URL must hold no user, password or query, since it appears in messages. "
            "Give credentials in the environment, such as AWS_ACCESS_KEY_ID."
        )
    return Bucket(text)


def open_for_writing(location: Location) -> Storage:
    if isinstance(storage := open_storage(location), Website):
        raise UsageError(storage.refusal)
    return storage
