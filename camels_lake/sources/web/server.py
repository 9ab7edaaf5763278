"""A web server as a `FileSystem`: its index pages, and its files' sizes, times and bytes."""

import contextlib
import functools
import io
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from html.parser import HTMLParser
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast
from urllib.parse import urljoin

from camels_lake import limits
from camels_lake.errors import SourceError, UsageError
from camels_lake.runtime.http import (
    RetryableError,
    WebTree,
    parse_content_range,
    parse_http_date,
    url_of,
    web_path_of,
)
from camels_lake.schema.suites import natural_key
from camels_lake.sources.filesystem import FileStatus, too_large_error
from camels_lake.sources.web.downloads import (
    download_folder,
    local_copy_path,
    report_scratch_errors,
)

if TYPE_CHECKING:
    from requests import Response

# Each setting is an environment variable and its default.
_CONNECTIONS_SETTING = "CAMELS_LAKE_CONNECTIONS", 2
_RATE_SETTING = "CAMELS_LAKE_REQUESTS_PER_SECOND", 10
_CACHE_ENTRIES = 4096
_READ_BYTES = 256 << 10
_BLOCK_BYTES = 32 << 10
# A URL does not say whether it is a file, so a source that ends in one of these is taken for one.
_FILE_SUFFIXES = ".hdf5", ".hdf", ".h5", ".list", ".dat", ".bin", ".txt", ".npy", ".gz"


class FileVersion(NamedTuple):
    """The size, `Last-Modified` date and ETag that identify one version of a remote file."""

    size: int
    modified: str
    etag: str

    @classmethod
    def from_response(cls, response: "Response") -> "FileVersion":
        """Return the version in a response's headers. The size is -1 if they do not give it."""
        headers, span = response.headers, parse_content_range(response)
        length = headers.get("Content-Length", "")
        if span:
            size = span[1]
        elif length.isdecimal():
            size = int(length)
        else:
            size = -1
        return cls(size, headers.get("Last-Modified", ""), headers.get("ETag", ""))

    @property
    def timestamp(self) -> int:
        """The modification time in Unix seconds or, without a date, a time made from the ETag."""
        return parse_http_date(self.modified) or zlib.crc32(self.etag.encode()) >> 8

    def matches(self, other: "FileVersion") -> bool:
        """Return whether `other` is the same version. Its size is ignored if it is unknown."""
        same_size = other.size in (self.size, -1)
        return same_size and (self.modified, self.etag) == (other.modified, other.etag)


def _read_positive_setting(name: str, default: int) -> float:
    """Return the positive float in the environment variable `name`, or `default` if it is unset.

    Any other value raises `UsageError`.
    """
    with contextlib.suppress(ValueError):
        if 0 < (value := float(os.environ.get(name) or default)) < math.inf:
            return value
    raise UsageError(f"{name} must be a number above zero, not {os.environ[name]!r}.")


class _LinkParser(HTMLParser):
    """Collects the targets of an HTML page's links in `targets`."""

    def __init__(self, page: str) -> None:
        """Parse the HTML text `page` at once, which fills `targets`."""
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        """Record the `href` of an `<a>` tag."""
        if tag == "a":
            self.targets += [value for name, value in attrs if name == "href" and value]


class WebServer:
    """The `FileSystem` of a copy of the release on a web server.

    It caches listings, files' versions and small reads, so one instance should serve only one
    ingestion. The caches are not pickled.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        """Check the URL, and read the limits on connections and requests from the environment.

        No request is sent. A bad URL or limit raises `UsageError`.
        """
        self.site = WebTree.from_url(url, SourceError, _read_positive_setting(*_RATE_SETTING))
        self.root = self.site.root
        self.connections = math.ceil(_read_positive_setting(*_CONNECTIONS_SETTING))
        limits.THREADS.check(_CONNECTIONS_SETTING[0], self.connections)
        self._create_caches()

    def _create_caches(self) -> None:
        """Define cached versions of the `_fetch_*` methods."""
        self._listing = functools.lru_cache(_CACHE_ENTRIES)(self._fetch_listing)
        self._version = functools.lru_cache(_CACHE_ENTRIES)(self._fetch_version)
        self._page = functools.lru_cache(16)(self._fetch_page)
        self._small_range = functools.lru_cache(256)(self._fetch_range)

    def __getstate__(self) -> tuple[WebTree, int]:
        """Return what is pickled: the site and the number of connections, but no caches."""
        return self.site, self.connections

    def __setstate__(self, state: tuple[WebTree, int]) -> None:
        """Restore a pickled source, with empty caches."""
        self.site, self.connections = state
        self.root = self.site.root
        self._create_caches()

    def list_folder(self, folder: Path) -> dict[str, bool]:
        """Return the names on a folder's index page, with whether each is a folder."""
        return self._listing(folder)

    def is_folder(self, path: Path) -> bool:
        """Return whether a path is a folder, judging by its name alone."""
        return path.suffix not in _FILE_SUFFIXES

    def is_file(self, path: Path) -> bool:
        """Return whether a path exists, using index pages so that the server logs no 404s.

        A path outside the source's root counts as absent.
        """
        if path == self.root or not path.is_relative_to(self.root):
            return path == self.root
        return self.is_file(path.parent) and path.name in self.list_folder(path.parent)

    def real_path(self, path: Path) -> Path:
        """Return the path itself, since a web server hides its links."""
        return path

    def status(self, path: Path) -> FileStatus:
        """Return a file's size and date from a HEAD request. Its identity is (path, version).

        They match those of a copy made with `wget -N`, so an ingestion that began from the server
        can continue from such a copy, and the other way round.
        """
        version = self._version(path)
        time = version.timestamp
        return FileStatus(version.size, time * 10**9, time, (path, version))

    def open(self, path: Path) -> Any:
        """Open a file for reading, in such a way that only the parts that are read are fetched."""
        return _RemoteFile(self, path, self._version(path))

    def read_small_file(self, path: Path, max_bytes: int) -> bytes:
        """Download a whole file into memory. One of more than `max_bytes` raises `SourceError`."""
        return self._page(path, max_bytes)

    @contextlib.contextmanager
    def local_copies(
        self, paths: Sequence[Path], statuses: Sequence[FileStatus], scratch: Path
    ) -> Iterator[list[Path]]:
        """Download files into `scratch`, yield the copies' paths, and then delete them.

        Errors from the block name the remote files, not the copies. Raises `ResourceError` if
        `scratch` has too little free space, and `SourceError` if a file has changed.
        """
        size = sum(status.size for status in statuses)
        with download_folder(scratch, paths[0], size) as folder:
            with report_scratch_errors(scratch):
                copies = [local_copy_path(path, folder) for path in paths]
                for copy, status in zip(copies, statuses, strict=True):
                    path, version = cast(tuple[Path, FileVersion], status.identity)
                    with copy.open("wb") as file:
                        self.download_range(path, version, 0, version.size, file)
                    os.utime(copy, ns=(status.modified_ns, status.modified_ns))
            yield copies

    def _fetch_page(self, path: Path, max_bytes: int, *, folder: bool = False) -> bytes:
        """Download a small file into memory or, with `folder`, a folder's index page.

        A response of more than `max_bytes` raises `SourceError`.
        """

        def attempt() -> bytes:
            """Make one request and return its body, or raise `SourceError` if that is too long."""
            page = bytearray()
            with self.site.request(path, folder=folder) as response:
                for chunk in response.iter_content(_READ_BYTES):
                    page += chunk
                    if len(page) > max_bytes:
                        raise too_large_error(path, max_bytes)
            return bytes(page)

        return self.site.with_retries(path, attempt)

    def _fetch_listing(self, folder: Path) -> dict[str, bool]:
        """Request a folder's index page, and return {name: is a folder} in natural order.

        A folder above the source's root is not requested: its only entry is the one towards the
        root.
        """
        if folder in self.root.parents:
            name = self.root.parts[len(folder.parts)]
            return {name: folder / name != self.root or self.is_folder(self.root)}
        names: dict[str, bool] = {}
        page = self._fetch_page(folder, limits.LISTING.most, folder=True).decode(errors="replace")
        for target in _LinkParser(page).targets:
            with contextlib.suppress(ValueError):
                url = urljoin(f"{url_of(folder)}/", target.partition("#")[0].partition("?")[0])
                if (path := web_path_of(url)) and path.parent == folder:
                    names[path.name] = url.endswith("/") or "." not in path.name
        return {name: names[name] for name in sorted(names, key=natural_key)}

    def _fetch_version(self, path: Path) -> FileVersion:
        """Return a file's size, date and ETag from a HEAD request.

        Raises `SourceError` if the server gives no size.
        """

        def attempt() -> FileVersion:
            """Send one HEAD request, and return the version in its response."""
            with self.site.request(path, method="HEAD") as response:
                return FileVersion.from_response(response)

        version = self.site.with_retries(path, attempt)
        if version.size < 0:
            raise SourceError(f"The server gives no length for {path}, so it cannot be checked.")
        return version

    def read_range(self, path: Path, version: FileVersion, start: int, stop: int) -> bytes:
        """Return bytes `start` to `stop` of one version of a file. A small range is cached."""
        fetch = self._small_range if stop - start <= _BLOCK_BYTES else self._fetch_range
        return fetch(path, version, start, stop)

    def _fetch_range(self, path: Path, version: FileVersion, start: int, stop: int) -> bytes:
        """Download bytes `start` to `stop` of one version of a file into memory."""
        part = io.BytesIO()
        self.download_range(path, version, start, stop, part)
        return part.getvalue()

    def download_range(
        self, path: Path, version: FileVersion, start: int, stop: int, file: BinaryIO
    ) -> None:
        """Write bytes `start` to `stop` of one version of a remote file to `file`.

        A broken transfer is resumed. Raises `SourceError` if the remote file changes meanwhile.
        """
        position = start

        def attempt() -> None:
            """Request the remaining bytes, write what arrives to `file`, and advance `position`.

            `RetryableError` is raised only if no bytes arrive.
            """
            nonlocal position
            before = position
            try:
                for chunk in self._stream_range(path, version, position, stop):
                    file.write(chunk)
                    position += len(chunk)
            except RetryableError:
                if position == before:
                    raise
            if position == before:
                raise RetryableError(f"the server sends {position:,} of its {version.size:,} bytes")

        while position < stop:  # Only attempts that bring no bytes count towards the retry limit.
            self.site.with_retries(path, attempt)

    def _stream_range(
        self, path: Path, version: FileVersion, start: int, stop: int
    ) -> Iterator[bytes]:
        """Yield bytes `start` to `stop` of a file, chunk by chunk, from a single request.

        Raises `SourceError` if the file is no longer that `version`, or if the response starts
        after `start`.
        """
        headers = {} if stop - start == version.size else {"Range": f"bytes={start}-{stop - 1}"}
        with self.site.request(path, headers=headers, also=(416,)) as response:
            has_shrunk = response.status_code == 416  # The range is beyond the file's end.
            if has_shrunk or not version.matches(FileVersion.from_response(response)):
                raise SourceError(
                    f"{path} changed while it was being downloaded.", outlook="passing"
                )
            span = parse_content_range(response)
            position = span[0] if span else 0  # A server that ignores ranges sends the whole file.
            if position > start:
                raise SourceError(f"The server sends another part of {path} than was asked for.")
            # Do not decode, since servers label a .gz file's own compression as an encoding.
            while chunk := response.raw.read1(_READ_BYTES, decode_content=False):
                if in_range := chunk[max(start - position, 0) : max(stop - position, 0)]:
                    yield in_range
                position += len(chunk)
                if position >= stop:
                    break


class _RemoteFile(io.RawIOBase):
    """A seekable remote file. Small reads fetch whole blocks, and a large one is one request."""

    def __init__(self, server: WebServer, path: Path, version: FileVersion) -> None:
        self._read_range = functools.partial(server.read_range, path, version)
        self._size, self._position = version.size, 0

    def readable(self) -> bool:
        """Return True, since the file is open for reading."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the read position, as for any file, and return the new position."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def peek(self, size: int = 0) -> bytes:
        """Return the bytes from the read position to the end of its block, without advancing."""
        if self._position >= self._size:
            return b""
        start = self._position - self._position % _BLOCK_BYTES
        block = self._read_range(start, min(start + _BLOCK_BYTES, self._size))
        return block[self._position - start :]

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the read position, and return the number of bytes read."""
        view, filled = memoryview(buffer).cast("B"), 0
        while (wanted := min(len(view) - filled, self._size - self._position)) > 0:
            if wanted >= _BLOCK_BYTES // 2:
                part = self._read_range(self._position, self._position + wanted)
            else:
                part = self.peek()[:wanted]
            view[filled : filled + len(part)] = part
            filled, self._position = filled + len(part), self._position + len(part)
        return filled
