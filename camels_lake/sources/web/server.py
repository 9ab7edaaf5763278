"""A source on a web server: its index pages, and the sizes, times and bytes of its files."""

import contextlib
import functools
import io
import math
import os
import zlib
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple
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

if TYPE_CHECKING:
    from requests import Response

_CONNECTIONS = "CAMELS_LAKE_CONNECTIONS", 2
_RATE = "CAMELS_LAKE_REQUESTS_PER_SECOND", 10
_REMEMBERED = 4096
_CHUNK = 256 << 10
_HEADER_BLOCK = 32 << 10


class FileVersion(NamedTuple):
    """What tells one version of a file from another."""

    size: int
    modified: str
    etag: str

    @classmethod
    def from_response(cls, response: "Response") -> "FileVersion":
        headers, span = response.headers, parse_content_range(response)
        length = headers.get("Content-Length", "")
        size = span[1] if span else int(length) if length.isdecimal() else -1
        return cls(size, headers.get("Last-Modified", ""), headers.get("ETag", ""))

    @property
    def timestamp(self) -> int:
        """Without a date, the tag stands in for one, as some time in 1970."""
        return parse_http_date(self.modified) or zlib.crc32(self.etag.encode()) >> 8

    def matches(self, other: "FileVersion") -> bool:
        same_size = other.size in (self.size, -1)
        return same_size and (self.modified, self.etag) == (other.modified, other.etag)


def _setting(name: str, default: int) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(os.environ.get(name) or default)) < math.inf:
            return value
    raise UsageError(f"{name} is a number above zero, not {os.environ[name]!r}.")


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class RemoteSource:
    """Remembers the pages and stamps that it has seen, so it serves for one ingestion."""

    def __init__(self, url: str) -> None:
        self.site = WebTree.from_url(url, SourceError, _setting(*_RATE))
        self.root = self.site.root
        self.connections = math.ceil(_setting(*_CONNECTIONS))
        limits.THREADS.check(_CONNECTIONS[0], self.connections)
        self._remember()

    def _remember(self) -> None:
        self.list_folder = functools.lru_cache(_REMEMBERED)(self._listing)
        self.file_version = functools.lru_cache(_REMEMBERED)(self._stamp)
        self.read_small_file = functools.lru_cache(16)(self._page)
        self.read_range = functools.lru_cache(64)(self._part)

    def __getstate__(self) -> tuple[WebTree, int]:
        return self.site, self.connections

    def __setstate__(self, state: tuple[WebTree, int]) -> None:
        self.site, self.connections = state
        self.root = self.site.root
        self._remember()

    def _page(self, path: Path, *, folder: bool = False) -> bytes:
        def attempt() -> bytes:
            page = bytearray()
            with self.site.request(path, folder=folder) as response:
                for chunk in response.iter_content(_CHUNK):
                    page += chunk
                    if len(page) > limits.LISTING.most:
                        raise SourceError(f"{path} is too long for an index page or a table.")
            return bytes(page)

        return self.site.with_retries(path, attempt)

    def _listing(self, folder: Path) -> dict[str, bool]:
        """The names in a folder, and which are folders. Above the root, only the way to it."""
        if folder in self.root.parents:
            name = self.root.parts[len(folder.parts)]
            return {name: folder / name != self.root or "." not in name}
        names: dict[str, bool] = {}
        for target in _Links(self._page(folder, folder=True).decode(errors="replace")).targets:
            with contextlib.suppress(ValueError):
                url = urljoin(f"{url_of(folder)}/", target.partition("#")[0].partition("?")[0])
                if (path := web_path_of(url)) and path.parent == folder:
                    names[path.name] = url.endswith("/") or "." not in path.name
        return {name: names[name] for name in sorted(names, key=natural_key)}

    def exists(self, path: Path) -> bool:
        """Found out from index pages, so that the server logs no guesses."""
        if path == self.root or not path.is_relative_to(self.root):
            return path == self.root
        return self.exists(path.parent) and path.name in self.list_folder(path.parent)

    def _stamp(self, path: Path) -> FileVersion:
        def attempt() -> FileVersion:
            with self.site.request(path, method="HEAD") as response:
                return FileVersion.from_response(response)

        if (stamp := self.site.with_retries(path, attempt)).size < 0:
            raise SourceError(f"The server gives no length for {path}, so it cannot be checked.")
        return stamp

    def _part(self, path: Path, start: int, stop: int | None) -> bytes:
        """As a slice of the file's bytes would be."""
        stamp, part = self.file_version(path), io.BytesIO()
        self.download_range(path, stamp, *slice(start, stop).indices(stamp.size)[:2], part)
        return part.getvalue()

    def download_range(
        self, path: Path, stamp: FileVersion, start: int, stop: int, file: BinaryIO
    ) -> None:
        """Write these bytes of the file that has this stamp, resuming after each break."""
        at = start

        def attempt() -> None:
            nonlocal at
            before = at
            try:
                for chunk in self._chunks(path, stamp, at, stop):
                    file.write(chunk)
                    at += len(chunk)
            except RetryableError:
                if at == before:
                    raise
            if at == before:
                raise RetryableError(f"the server sends {at:,} of its {stamp.size:,} bytes")

        while at < stop:  # only tries that bring nothing count against the server
            self.site.with_retries(path, attempt)

    def _chunks(self, path: Path, stamp: FileVersion, start: int, stop: int) -> Iterator[bytes]:
        headers = {} if stop - start == stamp.size else {"Range": f"bytes={start}-{stop - 1}"}
        with self.site.request(path, headers=headers, also=(416,)) as response:
            if response.status_code == 416 or not stamp.matches(
                FileVersion.from_response(response)
            ):
                raise SourceError(
                    f"{path} changed while it was being downloaded.", outlook="passing"
                )
            at = (parse_content_range(response) or (0,))[0]  # a server without ranges starts over
            if at > start:
                raise SourceError(f"The server sends another part of {path} than was asked for.")
            # Not decoded, since servers call a .gz file's own compression an encoding.
            while chunk := response.raw.read1(_CHUNK, decode_content=False):
                if wanted := chunk[max(start - at, 0) : max(stop - at, 0)]:
                    yield wanted
                at += len(chunk)
                if at >= stop:
                    break


class RemoteFileReader(io.RawIOBase):
    """A file of which only the blocks that are read are fetched."""

    def __init__(self, remote: RemoteSource, path: Path, stamp: FileVersion) -> None:
        self._copy = functools.partial(remote.download_range, path, stamp)
        self._size, self._at = stamp.size, 0
        self._blocks: dict[int, bytes] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and self._at < self._size:
            start = self._at - self._at % _HEADER_BLOCK
            if start not in self._blocks:
                self._copy(start, min(start + _HEADER_BLOCK, self._size), block := io.BytesIO())
                self._blocks[start] = block.getvalue()
            part = self._blocks[start][self._at - start :][: len(view) - done]
            view[done : done + len(part)] = part
            done, self._at = done + len(part), self._at + len(part)
        return done
