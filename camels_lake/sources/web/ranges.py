"""Range requests: fetching spans of one version of a file, with whatever the server supports."""

import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from camels_lake.errors import SourceError
from camels_lake.runtime.http import RetryableError, WebTree, parse_content_range, parse_http_date
from camels_lake.sources.web.spans import Span, merge, subtract

if TYPE_CHECKING:
    from requests import Response

# Apache allows 200 ranges. So many of a terabyte file also fit in nginx's 8 kB for a header.
MOST_RANGES = 200
# A gap is fetched if that is cheaper than the header of another part, or than another request.
PART_GAP, REQUEST_GAP = 256, 1 << 20
READ_BYTES = 256 << 10
_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 4096
_BEYOND_THE_END = 416

Sink = Callable[[int, bytes], None]  # takes a position in a file, and the bytes from there on
Counter = Callable[[int], None]  # takes a number of bytes that have been received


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
        elif length.isdecimal() and response.status_code == 200:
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


class RangeClient:
    """Sends range requests to one server, and learns from its answers how many ranges it takes.

    `on_change` is called when a file proves to be another version than was expected.
    """

    def __init__(self, site: WebTree, on_change: Callable[[], None]) -> None:
        self._site, self._on_change = site, on_change
        self.sends_ranges: bool | None = None  # until the server has shown or said so
        self.has_multiple_ranges = True

    @property
    def has_ranges(self) -> bool:
        """Whether ranges are worth asking for, which they are until the server ignores one."""
        return self.sends_ranges is not False

    @property
    def most_ranges(self) -> int:
        """How many ranges one request may have, as far as is known: 0, 1 or `MOST_RANGES`."""
        if not self.has_ranges:
            return 0
        return MOST_RANGES if self.has_multiple_ranges else 1

    def fetch_start(self, path: Path, size: int, count: Counter) -> tuple[FileVersion, bytes]:
        """Return a file's present version and up to `size` of its first bytes, from one request.

        There are fewer bytes if the connection breaks, and none if the file is empty.
        """
        version, start = FileVersion(-1, "", ""), bytearray()

        def attempt() -> None:
            """Send the request, and keep what arrives. Raise `RetryableError` if nothing does."""
            nonlocal version
            headers = {"Range": f"bytes=0-{size - 1}"}
            try:
                with self._site.request(path, headers=headers, also=(_BEYOND_THE_END,)) as response:
                    if response.status_code == _BEYOND_THE_END:
                        return
                    version = FileVersion.from_response(response)
                    if version.size > size:
                        self.sends_ranges = response.status_code == 206
                    body = _Body(response, count)
                    for position, data in self._blocks(path, version, body, size):
                        if position == len(start):
                            start.extend(data)
            except RetryableError:
                if not start:
                    raise

        self._site.with_retries(path, attempt)
        return version, bytes(start)

    def fetch(
        self, path: Path, version: FileVersion, spans: list[Span], sink: Sink, count: Counter
    ) -> None:
        """Give `sink` every byte in some spans of one version of a file, in few requests.

        It may get bytes between the spans too, and some twice. A broken transfer is resumed.
        Raises `SourceError` if the file is no longer that version.
        """
        remaining = merge(spans)

        def attempt() -> None:
            """Send one request. Raise `RetryableError` only if that is of no use at all."""
            nonlocal remaining
            before = remaining, self.has_multiple_ranges
            try:
                for position, data in self._request(path, version, remaining, count):
                    rest = subtract(remaining, [(position, position + len(data))])
                    if rest != remaining:
                        sink(position, data)
                        remaining = rest
            except RetryableError:
                if remaining == before[0]:
                    raise
            if (remaining, self.has_multiple_ranges) == before:
                sent = f"{remaining[0][0]:,} of its {version.size:,} bytes"
                raise RetryableError(f"the server sends only {sent}, or other parts of it")

        while remaining:  # Only attempts that bring no bytes count towards the retry limit.
            self._site.with_retries(path, attempt)

    def _request(
        self, path: Path, version: FileVersion, spans: list[Span], count: Counter
    ) -> Iterator[tuple[int, bytes]]:
        """Ask for as many of the spans as the server takes, and yield its blocks of the file."""
        most = self.most_ranges
        gap = {0: version.size, 1: REQUEST_GAP}.get(most, PART_GAP)
        asked = merge(spans, gap)[: max(most, 1)]
        is_whole = asked == [(0, version.size)]
        ranges = ",".join(f"{start}-{stop - 1}" for start, stop in asked)
        headers = {} if is_whole else {"Range": f"bytes={ranges}"}
        # Some servers refuse several ranges, with any of these statuses.
        refusals = (400, _BEYOND_THE_END, 501) if len(asked) > 1 else (_BEYOND_THE_END,)
        with self._site.request(path, headers=headers, also=refusals) as response:
            status = response.status_code
            if len(asked) > 1 and status != 206:
                self.has_multiple_ranges = False
                return
            if status in refusals or not version.matches(FileVersion.from_response(response)):
                raise self._changed_error(path)
            if not is_whole:
                self.sends_ranges = status == 206
            body = _Body(response, count)
            if body.span and subtract(asked, [body.span[:2]]) and len(asked) > 1:
                self.has_multiple_ranges = False
            yield from self._blocks(path, version, body, spans[-1][1])

    def _blocks(
        self, path: Path, version: FileVersion, body: "_Body", limit: int
    ) -> Iterator[tuple[int, bytes]]:
        """Yield each block of the file in a response with its position, up to the byte `limit`."""
        for start, stop, size in body.parts(version.size):
            if size != version.size:
                raise self._changed_error(path)
            position = start
            for data in body.read(min(stop, limit) - start):
                yield position, data
                position += len(data)
            if position < stop:
                return
        body.finish()

    def _changed_error(self, path: Path) -> SourceError:
        """Call `on_change`, and return the error for a file that has changed."""
        self._on_change()
        return SourceError(f"{path} changed while it was being downloaded.", outlook="passing")


def _parse_range(header: str) -> tuple[int, int, int] | None:
    """Return the start, the stop and the file's size that a `Content-Range` states, if any."""
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", header.strip())
    return (int(match[1]), int(match[2]) + 1, int(match[3])) if match else None


class _Body:
    """The body of a response: a whole file, one range of it (`span`), or several."""

    def __init__(self, response: "Response", count: Counter) -> None:
        self._response, self._count, self._buffer = response, count, b""
        self._is_partial = response.status_code == 206
        stated = response.headers.get("Content-Range", "")
        self.span = _parse_range(stated) if self._is_partial else None

    def parts(self, size: int) -> Iterator[tuple[int, int, int]]:
        """Yield each part's start, stop and stated file size. The caller must read the part."""
        if self.span or not self._is_partial:
            yield self.span or (0, size, size)
            return
        content_type = self._response.headers.get("Content-Type", "")
        if not (boundary := re.search(r'boundary="?([^";]+)', content_type, re.IGNORECASE)):
            raise RetryableError("the server does not say which part of it is sent")
        while (line := self._line() or self._line()) != f"--{boundary[1]}--":
            is_delimiter, span = line == f"--{boundary[1]}", None
            while is_delimiter and (header := self._line()):
                name, _, value = header.partition(":")
                if name.lower() == "content-range":
                    span = _parse_range(value)
            if span is None:
                raise RetryableError("the server's answer to several ranges is malformed")
            yield span

    def read(self, size: int) -> Iterator[bytes]:
        """Yield the next `size` bytes in large blocks, or as many as arrive before a failure."""
        block = bytearray()
        try:
            while size > 0 and (self._buffer or self._receive()):
                taken, self._buffer = self._buffer[:size], self._buffer[size:]
                block += taken
                size -= len(taken)
                if len(block) >= _BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
        except Exception:
            if block:
                yield bytes(block)
            raise
        if block:
            yield bytes(block)

    def finish(self) -> None:
        """Read the end of the body, without which the connection could not be used again."""
        self._receive()

    def _receive(self) -> bool:
        """Append the next bytes from the connection to the buffer. Return False at the end."""
        # Do not decode, since servers label a .gz file's own compression as an encoding.
        data = self._response.raw.read1(READ_BYTES, decode_content=False)
        self._count(len(data))
        self._buffer += data
        return bool(data)

    def _line(self) -> str:
        """Return the next line of text, without its ending. It is empty at the body's end."""
        while b"\n" not in self._buffer and len(self._buffer) < _LONGEST_LINE and self._receive():
            pass
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode("latin-1").strip()
