"""A prefix in an S3 bucket."""

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from camels_lake.errors import LakeError, StorageError
from camels_lake.runtime.http import without_secrets
from camels_lake.runtime.threads import REQUESTS_AT_ONCE
from camels_lake.store.backends import s3_connections
from camels_lake.store.backends.remote import Bytes, FileEntry, RemoteStorage

R = TypeVar("R")

_SMALL = 4 << 20  # a longer file goes up in parts of 10 MiB, of which S3 takes 10,000
_UPLOADS_AT_ONCE = 16
# obstore has one class for all of these, and no status code.
_PASSING = re.compile(r"HTTP error|timed out|RequestTimeout|status code: (408|429|5\d\d)")
_REFUSED = re.compile(r"status code: 40[13]|ExpiredToken")

_sockets = threading.Semaphore(2 * REQUESTS_AT_ONCE)  # a process may open only so many files


class AccessRefusedError(StorageError):
    """The bucket does not let these credentials do that."""


class Bucket(RemoteStorage):
    def __init__(self, url: str, region: str | None = None) -> None:
        self.location = url.rstrip("/")
        self._region = region  # where it is not the configured one

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.location, self._region)

    @contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[Any]:
        from obstore.exceptions import BaseError

        try:
            yield s3_connections.s3_connection(self.location, self._region, writing=verb == "write")
        except LakeError:
            raise
        except (BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
            self._region = s3_connections.region_from_error(cause) or self._region
            # Not from the error, whose text can hold the key that the server refused.
            raise _failure(f"Cannot {verb} {self.location}/{key}", cause) from None

    def _request(self, verb: str, key: str, send: Callable[[Any], R]) -> R:
        """Once more, if the first try shows that the bucket is in another region."""
        region = self._region
        try:
            with self._doing(verb, key) as store, _sockets:
                return send(store)
        except StorageError:
            if self._region == region:
                raise
        with self._doing(verb, key) as store, _sockets:
            return send(store)

    def _get(self, key: str, options: dict[str, Any]) -> Bytes | None:
        def send(store: Any) -> Bytes | None:
            try:
                return memoryview(store.get(key, options=options).bytes())
            except FileNotFoundError:
                return None
            except Exception as error:
                if "416 Range Not Satisfiable" in str(error):  # obstore has no class for it
                    return b""
                raise

        return self._request("read", key, send)

    def read(self, key: str) -> Bytes | None:
        return self._get(key, {})

    def _read_span(self, key: str, start: int, stop: int) -> Bytes | None:
        return self._get(key, {"range": (start, stop)})

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        import obstore

        start, parts = bytearray(), iter(parts)
        for part in parts:
            start += part
            if len(start) > _SMALL:
                break
        else:
            self._write_small(key, bytes(start))
            return
        with self._doing("write", key) as store, obstore.open_writer(store, key) as file:
            for part in itertools.chain([bytes(start)], parts):
                file.write(part)

    def _write_small(self, key: str, data: bytes) -> None:
        self.replace(key, data)

    @contextmanager
    def durable(self) -> Iterator["Bucket"]:
        """This storage, such that what was written through it is all there after the block."""
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE, "camels-lake-upload") as pool:
            writer = _ConcurrentUploadBucket(self, pool)
            yield writer
        for upload in writer.uploads.values():
            upload.result()

    def create(self, key: str, data: Bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError

        def send(store: Any) -> bool:
            try:
                store.put(key, data, mode="create")
            except AlreadyExistsError:  # 412, or 409 while another request is under way
                return False
            return True

        return self._request("write", key, send)

    def replace(self, key: str, data: Bytes, *, durable: bool = True) -> None:
        self._request("write", key, lambda store: store.put(key, data))

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        with self._doing("list", prefix) as store:
            for page in store.list(prefix or None, chunk_size=1000):
                for item in page:
                    yield FileEntry(item["path"], item["size"], item["last_modified"].timestamp())

    def folders(self, prefix: str) -> list[str]:
        listed = self._request("list", prefix, lambda store: store.list_with_delimiter(prefix))
        return [path.rpartition("/")[2] for path in listed["common_prefixes"]]

    def delete(self, prefix: str) -> None:
        self.remove([entry.key for entry in self.entries(prefix)], prefix)

    def remove(self, keys: Iterable[str], folder: str = "") -> None:
        with self._doing("delete", folder) as store:
            store.delete(list(keys))


class _ConcurrentUploadBucket(Bucket):
    """Sends small files side by side: a unit has up to hundreds."""

    def __init__(self, bucket: Bucket, pool: ThreadPoolExecutor) -> None:
        super().__init__(bucket.location, bucket._region)
        self._pool, self._room = pool, threading.Semaphore(_UPLOADS_AT_ONCE)
        self.uploads: dict[str, Future[None]] = {}

    def _write_small(self, key: str, data: bytes) -> None:
        for failed in (u for u in list(self.uploads.values()) if u.done() and u.exception()):
            failed.result()
        self._room.acquire()
        self.uploads[key] = self._pool.submit(self.replace, key, data)
        self.uploads[key].add_done_callback(lambda _: self._room.release())

    def _get(self, key: str, options: dict[str, Any]) -> Bytes | None:
        if upload := self.uploads.get(key):
            upload.result()
        return super()._get(key, options)


def _failure(doing: str, cause: str) -> StorageError:
    # The rest of S3's answer repeats the request, with its key and token.
    before, _, body = cause.partition("<")
    before = before.rpartition("Error performing ")[2]
    said = ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", body))
    message = f"{doing}: {without_secrets(before + said).rstrip('. :')}."
    if not _REFUSED.search(cause):
        return StorageError(message, outlook="passing" if _PASSING.search(cause) else "final")
    s3_connections.forget_connections()
    return AccessRefusedError(
        f"{message} Check your AWS credentials. Readers need s3:GetObject and s3:ListBucket, "
        "without which S3 refuses to say that a file is absent; writers also need s3:PutObject "
        "and s3:DeleteObject."
    )
