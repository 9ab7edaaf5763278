"""Fetch only some datasets of a product's HDF5 files, or only the metadata that describes them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from camels_lake.runtime.transfers import transfer
from camels_lake.sources.files import FileSet
from camels_lake.sources.filesystem import FileStatus, FileSystem
from camels_lake.sources.formats.hdf5 import DatasetChoice
from camels_lake.sources.web.download_queue import Download, download_all
from camels_lake.sources.web.downloads import check_free_space
from camels_lake.sources.web.estimates import FetchEstimate, estimate_fetch
from camels_lake.sources.web.file_parts import FileParts, PartsStream, Spool
from camels_lake.sources.web.hdf5_survey import START_BYTES, Survey
from camels_lake.sources.web.ranges import REQUEST_GAP, Counter
from camels_lake.sources.web.server import WebServer
from camels_lake.sources.web.spans import Span

_LARGEST_METADATA = 4 << 10  # HDF5 seldom reads more of it at once.
_LARGEST_CACHED = 1 << 20  # A file of up to this size stays in memory if it comes whole.


def fetch_metadata(files: FileSet, choice: DatasetChoice) -> bool:
    """Cache the metadata of a remote product's first piece, so that reading it takes no requests.

    Returns False, having fetched only its start, if that would mean downloading a large file.
    """
    return _survey_first_piece(files, choice, only_estimate=False) is not None


def estimate_datasets(files: FileSet, choice: DatasetChoice) -> tuple[int | None, FetchEstimate]:
    """Estimate the stored bytes of a remote product's chosen datasets, and the cost of fetching.

    The bytes are None if unknown. Once a similar file has been seen, no request is needed.
    """
    stored = None
    if not estimate_product(files, 0).is_whole:
        survey = _survey_first_piece(files, choice, only_estimate=True)
        stored = survey.product_bytes() if survey else None
    return stored, estimate_product(files, stored)


def estimate_product(files: FileSet, stored: int | None) -> FetchEstimate:
    """Estimate the cost of fetching so many stored bytes of a remote product, or all for None."""
    size, server = files.size(), cast(WebServer, files.filesystem)
    return estimate_fetch(len(files.paths), size, stored, server.ranges.most_ranges)


def _survey_first_piece(
    files: FileSet, choice: DatasetChoice, *, only_estimate: bool
) -> Survey | None:
    """Survey a product's first piece into the server's cache, or return None if it cannot be.

    An estimate is for the version that was planned. Otherwise the other pieces are not asked about.
    """
    server = cast(WebServer, files.filesystem)
    parts = server.cached_parts(files.paths[0], files.statuses()[0] if only_estimate else None)
    server.fetch_parts(parts, [(0, START_BYTES)])
    if parts.size <= _LARGEST_CACHED and _comes_whole(server, parts):
        server.fetch_parts(parts, [(0, parts.size)])
    elif not server.ranges.has_ranges:
        return None
    fetch = partial(server.fetch_parts, parts)
    survey = Survey(parts, choice, server.layouts, fetch, attributes=False)
    survey.run(only_estimate=only_estimate)
    server.parts_cache.keep(parts)
    return survey


def _comes_whole(server: WebServer, parts: FileParts) -> bool:
    """Return whether a file is best fetched whole, however little of it is wanted."""
    return estimate_fetch(1, parts.size, 0, server.ranges.most_ranges).is_whole


@contextmanager
def fetch_datasets(files: FileSet, choice: DatasetChoice, scratch: Path) -> Iterator[FileSet]:
    """Fetch the metadata and chosen datasets of remote files, and yield a set that reads them.

    Whole files are fetched if that is quicker. The bytes are kept in `scratch` for the block, and
    any others that it reads are fetched then. Raises `ResourceError` if `scratch` has too little
    free space, and `SourceError` if a file has changed.
    """
    server = cast(WebServer, files.filesystem)
    fetched = FetchedFiles(server, files)
    with ExitStack() as cleanup:
        if not fetched.reuse_download():
            _, estimate = estimate_datasets(files, choice)
            with transfer(estimate.bytes) as count, server.download_turn(estimate.bytes):
                spool = Spool(scratch)
                cleanup.callback(spool.close)
                check_free_space(scratch, files.paths[0], estimate.bytes)
                fetched.download(None if estimate.is_whole else choice, spool, count)
            if not server.ranges.has_ranges:
                fetched.keep_download()
                cleanup.pop_all()
        yield replace(files, alternatives=(), filesystem=cast(FileSystem, fetched))


def bytes_fetched(remote: FileSet, fetched: FileSet) -> int:
    """Return the bytes received for remote files, given the set that reads what was fetched."""
    source = fetched.filesystem
    return source.received if isinstance(source, FetchedFiles) else remote.size()


class FetchedFiles:
    """As much of a `FileSystem` as a reader needs, for one version of some remote files."""

    is_remote = True

    def __init__(self, server: WebServer, files: FileSet) -> None:
        self._server, self._first_path = server, files.paths[0]
        self._statuses = dict(zip(files.paths, files.statuses(), strict=True))
        self._key = tuple(status.identity for status in self._statuses.values())
        self._parts: dict[Path, FileParts] = {}
        self._received_before = 0

    @property
    def received(self) -> int:
        """The bytes that were received for the files, including those that planning fetched."""
        return sum(parts.received for parts in self._parts.values()) - self._received_before

    def download(self, choice: DatasetChoice | None, spool: Spool, count: Counter) -> None:
        """Fetch the metadata and the chosen datasets of all files or, for None, the whole files."""
        plans = [partial(self._plan, path, choice, spool, count) for path in self._statuses]
        download_all(self._server.ranges, plans, self._server.connections)
        for parts in self._parts.values():
            if parts.size <= _LARGEST_CACHED and parts.fetched_bytes == parts.size:
                self._server.parts_cache.keep(parts.in_memory())

    def keep_download(self) -> None:
        """Let later conversions of the same files use this download."""
        self._server.kept_downloads.keep(self._key, self._parts)

    def reuse_download(self) -> bool:
        """Use a kept download of the same files, and return whether there is one."""
        self._parts = self._server.kept_downloads.get(self._key) or {}
        self._received_before = self.received
        return bool(self._parts)

    def status(self, path: Path, *, with_start: bool = False) -> FileStatus:
        """Return the status that a file had when it was fetched."""
        return self._statuses[path]

    def open(self, path: Path) -> Any:
        """Open a file. Reading a part that has not been fetched fetches it."""
        parts = self._parts[path]

        def supply(span: Span) -> None:
            """Fetch a span. A large one is a chunk, so the next chunks come with it."""
            start, stop = span
            ahead = REQUEST_GAP if stop - start > _LARGEST_METADATA else 0
            self._server.fetch_block(parts, (start, stop + ahead))

        return PartsStream(parts, supply)

    def _plan(
        self, path: Path, choice: DatasetChoice | None, spool: Spool, count: Counter
    ) -> Download:
        """Fetch a file's metadata, and return what is missing of the choice (None: everything)."""
        server, cached = self._server, self._server.cached_parts(path, self._statuses[path])
        parts = self._parts[path] = cached.in_memory()
        parts.spool, parts.received, cached.received = spool, cached.received, 0

        def fetch(spans: list[Span]) -> None:
            """Fetch what is missing of some spans."""
            server.ranges.fetch(*parts.download_of(spans, count))

        spans = [(0, parts.size)]
        if choice and not _comes_whole(server, parts):
            fetch([(0, START_BYTES)])
            if server.ranges.has_ranges:
                is_first = path == self._first_path
                survey = Survey(parts, choice, server.layouts, fetch, attributes=is_first)
                survey.run(values=True)
                spans = survey.values
                for position, data in parts.blocks([(0, START_BYTES), *survey.metadata]):
                    cached.add(position, data)
                server.parts_cache.keep(cached)
        return parts.download_of(spans, count)
