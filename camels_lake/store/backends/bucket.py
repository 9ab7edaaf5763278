"""Storage for a lake under a prefix of an S3 bucket."""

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

_SINGLE_UPLOAD_BYTES = 4 << 20  # a longer file goes up in parts of 10 MiB, of which S3 takes 10,000
_UPLOADS_AT_ONCE = 16
# obstore raises one class for all of these and gives no status code, so its text is searched.
_TEMPORARY_FAILURE = re.compile(r"HTTP error|timed out|RequestTimeout|status code: (408|429|5\d\d)")
_ACCESS_REFUSED = re.compile(r"status code: 40[13]|ExpiredToken")

_socket_slots = threading.Semaphore(2 * REQUESTS_AT_ONCE)  # a process may open only so many files


class AccessRefusedError(StorageError):
    """The bucket refused a request because the credentials are missing, expired or too weak."""


class Bucket(RemoteStorage):
    """A lake's files under an `s3://` URL, with the same methods as `Folder`."""

    def __init__(self, url: str, region: str | None = None) -> None:
        """Keep the URL and any region that overrides the configured one. Makes no connection."""
        self.location = url.rstrip("/")
        self._region = region  # set once the bucket turns out not to be in the configured region

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `Bucket` with the same URL and region."""
        return Bucket, (self.location, self._region)

    @contextmanager
    def _connected(self, verb: str, key: str) -> Iterator[Any]:
        """Yield obstore's store, and turn its errors into "Cannot `verb` `key`" storage errors.

        If the error shows that the bucket is in another region, later requests use that region.
        """
        from obstore.exceptions import BaseError

        try:
            yield s3_connections.s3_connection(self.location, self._region, writing=verb == "write")
        except LakeError:
            raise
        except (BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("\n\nDebug source")[0].split())
            self._region = s3_connections.region_from_error(cause) or self._region
            # The original error is not chained, since its text can contain the refused access key.
            raise _storage_error(f"Cannot {verb} {self.location}/{key}", cause) from None

    def _request(self, verb: str, key: str, send: Callable[[Any], R]) -> R:
        """Return `send(store)`, trying once more if the bucket proves to be in another region."""
        region = self._region
        try:
            with self._connected(verb, key) as store, _socket_slots:
                return send(store)
        except StorageError:
            if self._region == region:
                raise
        with self._connected(verb, key) as store, _socket_slots:
            return send(store)

    def _get(self, key: str, options: dict[str, Any]) -> Bytes | None:
        """Return an object's bytes, or the range in `options`, or None if the object is absent."""

        def send(store: Any) -> Bytes | None:
            """Request the object. Return None if it is absent, and b"" for a range past its end."""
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
        """Return a whole file, or None if it is absent."""
        return self._get(key, {})

    def _read_span(self, key: str, start: int, stop: int) -> Bytes | None:
        """Return bytes `start` to `stop` of a file in one request, or None if it is absent."""
        return self._get(key, {"range": (start, stop)})

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        """Upload a file made of `parts`: in one request if it is small, otherwise as multipart."""
        import obstore

        head, parts = bytearray(), iter(parts)
        for part in parts:
            head += part
            if len(head) > _SINGLE_UPLOAD_BYTES:
                break
        else:
            self._write_small(key, bytes(head))
            return
        with self._connected("write", key) as store, obstore.open_writer(store, key) as file:
            for part in itertools.chain([bytes(head)], parts):
                file.write(part)

    def _write_small(self, key: str, data: bytes) -> None:
        """Upload a file that is small enough for one request."""
        self.replace(key, data)

    @contextmanager
    def durable(self) -> Iterator["Bucket"]:
        """Yield a storage that uploads in the background, and wait for its uploads at the end.

        Only small files go up in the background. The error of a failed upload is raised.
        """
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE, "camels-lake-upload") as pool:
            writer = _ConcurrentUploadBucket(self, pool)
            yield writer
        for upload in writer.uploads.values():
            upload.result()

    def create(self, key: str, data: Bytes) -> bool:
        """Create a file atomically unless it exists, and return whether it was created."""
        from obstore.exceptions import AlreadyExistsError

        def send(store: Any) -> bool:
            """Make the conditional request, and return whether it created the object."""
            try:
                store.put(key, data, mode="create")
            except AlreadyExistsError:  # 412, or 409 while another request is under way
                return False
            return True

        return self._request("write", key, send)

    def replace(self, key: str, data: Bytes, *, durable: bool = True) -> None:
        """Overwrite a file atomically. An upload is always durable, so `durable` is ignored."""
        self._request("write", key, lambda store: store.put(key, data))

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        """Yield every file below `prefix`."""
        with self._connected("list", prefix) as store:
            for page in store.list(prefix or None, chunk_size=1000):
                for item in page:
                    yield FileEntry(item["path"], item["size"], item["last_modified"].timestamp())

    def folders(self, prefix: str) -> list[str]:
        """Return the names of the folders directly below `prefix`."""
        listed = self._request("list", prefix, lambda store: store.list_with_delimiter(prefix))
        return [path.rpartition("/")[2] for path in listed["common_prefixes"]]

    def delete(self, prefix: str) -> None:
        """Remove every file below `prefix`."""
        self.remove([entry.key for entry in self.entries(prefix)], prefix)

    def remove(self, keys: Iterable[str], folder: str = "") -> None:
        """Remove the files `keys`. There are no empty folders, so `folder` only labels errors."""
        with self._connected("delete", folder) as store:
            store.delete(list(keys))


class _ConcurrentUploadBucket(Bucket):
    """A bucket that uploads small files concurrently, since one product has up to hundreds."""

    def __init__(self, bucket: Bucket, pool: ThreadPoolExecutor) -> None:
        """Copy the URL and region of `bucket`, and run a limited number of uploads on `pool`."""
        super().__init__(bucket.location, bucket._region)
        self._pool, self._upload_slots = pool, threading.Semaphore(_UPLOADS_AT_ONCE)
        self.uploads: dict[str, Future[None]] = {}

    def _write_small(self, key: str, data: bytes) -> None:
        """Start a background upload, after raising the error of any earlier one that failed.

        Waits first if the most uploads allowed are already under way.
        """
        for upload in list(self.uploads.values()):
            if upload.done():
                upload.result()
        self._upload_slots.acquire()
        self.uploads[key] = self._pool.submit(self.replace, key, data)
        self.uploads[key].add_done_callback(lambda _: self._upload_slots.release())

    def _get(self, key: str, options: dict[str, Any]) -> Bytes | None:
        """Read an object as `Bucket` does, after waiting for its upload if one is under way."""
        if upload := self.uploads.get(key):
            upload.result()
        return super()._get(key, options)


def _storage_error(action: str, cause: str) -> StorageError:
    """Return the error to raise when `action` failed with obstore's message `cause`.

    Secrets are left out, and a timeout or server error is marked as temporary. If access was
    refused, the result is an `AccessRefusedError`, and the cached connections are discarded.
    """
    # Only the code and message of S3's XML are shown: the rest repeats the access key and token.
    summary, _, body = cause.partition("<")
    summary = summary.rpartition("Error performing ")[2]
    server_message = ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", body))
    message = f"{action}: {without_secrets(summary + server_message).rstrip('. :')}."
    if not _ACCESS_REFUSED.search(cause):
        is_temporary = _TEMPORARY_FAILURE.search(cause)
        return StorageError(message, outlook="passing" if is_temporary else "final")
    s3_connections.forget_connections()
    return AccessRefusedError(
        f"{message} Check your AWS credentials. Readers need s3:GetObject and s3:ListBucket, "
        "without which S3 refuses to say that a file is absent; writers also need s3:PutObject "
        "and s3:DeleteObject."
    )
