"""A web server as a `FileSystem`: its index pages, and its files' sizes, times and bytes."""

import contextlib
import functools
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, cast
from urllib.parse import urljoin

from camels_lake import limits
from camels_lake.errors import SourceError, UsageError
from camels_lake.runtime.host_queues import Queues, process_queues
from camels_lake.runtime.http import WebTree, url_of, web_path_of
from camels_lake.runtime.transfers import transfer
from camels_lake.schema.suites import natural_key
from camels_lake.sources.filesystem import FileStatus, too_large_error
from camels_lake.sources.web.caches import KeptDownloads, PartsCache, RecentAnswers
from camels_lake.sources.web.download_queue import Download, download_all
from camels_lake.sources.web.downloads import (
    download_folder,
    local_copy_path,
    report_scratch_errors,
)
from camels_lake.sources.web.file_parts import FileParts, PartsStream
from camels_lake.sources.web.hdf5_layouts import Layouts
from camels_lake.sources.web.hdf5_survey import START_BYTES
from camels_lake.sources.web.ranges import READ_BYTES, Counter, FileVersion, RangeClient
from camels_lake.sources.web.spans import Span, total

# Each setting is an environment variable and its default.
_CONNECTIONS_SETTING = "CAMELS_LAKE_CONNECTIONS", 2
_RATE_SETTING = "CAMELS_LAKE_REQUESTS_PER_SECOND", 10
_CACHE_ENTRIES = 4096
_BLOCK_BYTES = 32 << 10
_MOST_BYTES_PER_FILE = 8 << 20  # that an open file keeps in memory
LARGE_DOWNLOAD = 8 << 20  # Smaller downloads do not wait for their turn.
# A URL does not say whether it is a file, so a source that ends in one of these is taken for one.
_FILE_SUFFIXES = ".hdf5", ".hdf", ".h5", ".list", ".dat", ".bin", ".txt", ".npy", ".gz"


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


class _Caches:
    """What a process has learnt about one `WebServer`, which all its unpickled copies share."""

    def __init__(self, site: WebTree) -> None:
        self.listings, self.versions = RecentAnswers(_CACHE_ENTRIES), RecentAnswers(_CACHE_ENTRIES)
        self.pages = RecentAnswers(16)
        self.parts, self.layouts, self.downloads = PartsCache(), Layouts(), KeptDownloads()
        self.ranges = RangeClient(site, self.forget_answers)

    def forget_answers(self) -> None:
        """Forget listings and versions. Where one file has changed, its neighbours may have too."""
        for answers in (self.listings, self.versions, self.pages):
            answers.clear()


@functools.lru_cache(2)
def _caches_of(site: WebTree, server_id: str, pid: int) -> _Caches:
    """Return a server's caches, which outlast the tasks that bring it to a worker."""
    return _Caches(site)


class WebServer:
    """The `FileSystem` of a copy of the release on a web server.

    It caches listings and files' versions for two minutes, or until a file proves to have changed.
    Small reads are cached for each version. The caches are not pickled.
    """

    is_remote = True

    def __init__(self, url: str, find_queues: Callable[[], Queues] = process_queues) -> None:
        """Check the URL, and read the limits on connections and requests from the environment.

        They hold for all who share the queues that `find_queues` returns. No request is sent. A bad
        URL or limit raises `UsageError`.
        """
        per_second = _read_positive_setting(*_RATE_SETTING)
        connections = math.ceil(_read_positive_setting(*_CONNECTIONS_SETTING))
        limits.THREADS.check(_CONNECTIONS_SETTING[0], connections)
        site = WebTree.from_url(
            url, SourceError, per_second, connections=connections, find_queues=find_queues
        )
        self.__setstate__((site, connections, uuid.uuid4().hex))

    def __getstate__(self) -> tuple[WebTree, int, str]:
        """Return what is pickled: the site, the number of connections and the caches' ID."""
        return self.site, self.connections, self._id

    def __setstate__(self, state: tuple[WebTree, int, str]) -> None:
        """Restore a pickled source, with the caches that this process has for it."""
        self.site, self.connections, self._id = state
        self.root = self.site.root
        self._caches = caches = _caches_of(self.site, self._id, os.getpid())
        self.ranges, self.layouts, self.parts_cache = caches.ranges, caches.layouts, caches.parts
        self.kept_downloads = caches.downloads

    def list_folder(self, folder: Path) -> dict[str, bool]:
        """Return the names on a folder's index page, with whether each is a folder."""
        return self._caches.listings.get(folder, functools.partial(self._fetch_listing, folder))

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

    def status(self, path: Path, *, with_start: bool = False) -> FileStatus:
        """Return a file's size and date. Its identity is (path, version).

        They match those of a copy made with `wget -N`, so an ingestion that began from the server
        can continue from such a copy, and the other way round. They come from a HEAD request or,
        `with_start`, from one that also caches the file's first bytes.
        """
        version = self._version(path, with_start)
        time = version.timestamp
        return FileStatus(version.size, time * 10**9, time, (path, version))

    def open(self, path: Path) -> Any:
        """Open a file for reading, in such a way that only the parts that are read are fetched."""
        return _RemoteFile(self, self.cached_parts(path))

    def read_small_file(self, path: Path, max_bytes: int) -> bytes:
        """Download a whole file into memory. One of more than `max_bytes` raises `SourceError`."""
        fetch = functools.partial(self._fetch_page, path, max_bytes)
        return self._caches.pages.get((path, max_bytes), fetch)

    @contextlib.contextmanager
    def local_copies(
        self, paths: Sequence[Path], statuses: Sequence[FileStatus], scratch: Path
    ) -> Iterator[list[Path]]:
        """Download files into `scratch`, yield the copies' paths, and then delete them.

        Errors from the block name the remote files, not the copies. Raises `ResourceError` if
        `scratch` has too little free space, and `SourceError` if a file has changed.
        """
        size = sum(status.size for status in statuses)
        with contextlib.ExitStack() as cleanup:
            with transfer(size) as count, self.download_turn(size):
                folder = cleanup.enter_context(download_folder(scratch, paths[0], size))
                with report_scratch_errors(scratch):
                    copies = [local_copy_path(path, folder) for path in paths]
                    pairs = list(zip(copies, statuses, strict=True))
                    plans = [functools.partial(self._plan_copy, *pair, count) for pair in pairs]
                    download_all(self.ranges, plans, self.connections)
                    for copy, status in pairs:
                        os.utime(copy, ns=(status.modified_ns, status.modified_ns))
            yield copies

    def download_turn(self, size: int) -> contextlib.AbstractContextManager[None]:
        """Return a context in which to download `size` bytes. Large downloads take turns."""
        is_large = size >= LARGE_DOWNLOAD
        return self.site.limits.download_turn() if is_large else contextlib.nullcontext()

    def cached_parts(self, path: Path) -> FileParts:
        """Return the cached parts of a file's present version, to which others may be added."""
        return self.parts_cache.get(path, self._version(path, with_start=True))

    def fetch_parts(self, parts: FileParts, spans: list[Span]) -> None:
        """Add to a file's parts whatever they lack of some spans."""
        missing = parts.missing(spans)
        with transfer(total(missing)) as count:

            def count_both(received: int) -> None:
                """Count bytes for the progress bar and for the report."""
                count(received)
                parts.count(received)

            self.ranges.fetch(parts.path, parts.version, missing, parts.add, count_both)

    def fetch_block(self, parts: FileParts, span: Span) -> None:
        """Add a span to a file's parts, rounded to whole blocks, since more reads will follow."""
        # Without ranges, every request brings all the bytes before the span too.
        block = _BLOCK_BYTES if self.ranges.has_ranges else _MOST_BYTES_PER_FILE
        self.fetch_parts(parts, [(span[0] - span[0] % block, span[1] + -span[1] % block)])

    def _plan_copy(self, copy: Path, status: FileStatus, count: Counter) -> Download:
        """Create the local copy of a file, and return the download that fills it."""
        path, version = cast(tuple[Path, FileVersion], status.identity)
        cached, spans = self.parts_cache.get(path, version), [(0, version.size)]

        def write(position: int, data: bytes) -> None:
            """Write bytes at their position in the copy."""
            with copy.open("r+b") as file:
                file.seek(position)
                file.write(data)

        copy.touch()
        if not cached.missing(spans):
            for position, data in cached.blocks():
                write(position, data)
            spans = []
        return Download(path, version, spans, write, count)

    def _fetch_page(self, path: Path, max_bytes: int, *, folder: bool = False) -> bytes:
        """Download a small file into memory or, with `folder`, a folder's index page.

        A response of more than `max_bytes` raises `SourceError`.
        """

        def attempt() -> bytes:
            """Make one request and return its body, or raise `SourceError` if that is too long."""
            page = bytearray()
            with transfer(0) as count, self.site.request(path, folder=folder) as response:
                for chunk in response.iter_content(READ_BYTES):
                    count(len(chunk))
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

    def _version(self, path: Path, with_start: bool) -> FileVersion:
        """Return a file's size, date and ETag, and ask the server if they are not known."""
        fetch = self._fetch_start if with_start and self.ranges.has_ranges else self._fetch_version
        return self._caches.versions.get(path, functools.partial(fetch, path))

    def _fetch_start(self, path: Path) -> FileVersion:
        """Cache a file's first bytes, and return the version that came with them."""
        with transfer(0) as count:
            version, start = self.ranges.fetch_start(path, START_BYTES, count)
        if version.size < 0:
            return self._fetch_version(path)
        parts = self.parts_cache.get(path, version)
        parts.add(0, start)
        parts.count(len(start))
        self.parts_cache.keep(parts)
        return version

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


class _RemoteFile(PartsStream):
    """A seekable remote file. Small reads fetch and cache blocks; a large one is one request."""

    def __init__(self, server: WebServer, parts: FileParts) -> None:
        super().__init__(parts, self._fetch_block)
        self._server = server

    def _fetch_block(self, span: Span) -> None:
        """Fetch and cache the blocks that contain a span."""
        if self._parts.fetched_bytes > _MOST_BYTES_PER_FILE:
            self._parts = FileParts(self._parts.path, self._parts.version)
        self._server.fetch_block(self._parts, span)
        self._server.parts_cache.keep(self._parts)

    def read_at(self, view: memoryview, start: int) -> int:
        """Fill `view` from the byte `start` on, and return its length."""
        parts, spans = self._parts, [(start, start + len(view))]
        if len(view) < _BLOCK_BYTES // 2 or not parts.missing(spans):
            return super().read_at(view, start)

        def fill(position: int, data: bytes) -> None:
            """Copy into `view` whatever belongs there of the bytes from a position on."""
            block = memoryview(data)[max(start - position, 0) : start + len(view) - position]
            view[max(position - start, 0) :][: len(block)] = block

        with transfer(len(view)) as count:
            self._server.ranges.fetch(parts.path, parts.version, spans, fill, count)
        return len(view)
