"""Prefetching of a remote file, so that downloading overlaps with decoding and computing."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from camels_lake.store.backends.remote import Bytes, Spans
from camels_lake.store.storage import Storage

PAGE_BYTES = 2 << 20
_PAGES_AHEAD = 8
_MOST_PAGES = 32


@dataclass
class _PrefetchedPage:
    """One page of a file that is being fetched, and how much of it has yet to be read."""

    data: Future[Sequence[Bytes] | None]
    unread_bytes: int


class ReadAhead:
    """A wrapper of remote storage that serves one reader from prefetched pages where it can.

    The reader's threads may share it.
    """

    is_remote = True
    readable_folder = None

    def __init__(self, storage: Storage) -> None:
        """Wrap `storage`, and create the thread pool that will fetch pages. Fetches nothing yet."""
        self._storage = storage
        self.location, self.map_requests = storage.location, storage.map_requests
        self._pages: dict[tuple[str, int], _PrefetchedPage] = {}
        self._fetched: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_PAGES_AHEAD, "camels-lake-ahead")

    def prefetch(self, key: str, start: int, size: int) -> None:
        """Start fetching the next few 2 MiB pages from byte `start`, in a file of `size` bytes.

        No page is fetched twice, and only the most recent pages are kept.
        """
        first = start // PAGE_BYTES
        with self._lock:
            for number in range(first, min(first + _PAGES_AHEAD, -(-size // PAGE_BYTES))):
                if (key, number) not in self._fetched:
                    self._fetched.add((key, number))
                    span = number * PAGE_BYTES, min((number + 1) * PAGE_BYTES, size)
                    data = self._pool.submit(self._storage.read_spans, key, [span])
                    self._pages[key, number] = _PrefetchedPage(data, span[1] - span[0])
            for oldest in list(self._pages)[:-_MOST_PAGES]:
                del self._pages[oldest]

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """Return the bytes of each span of a file, or None if the file is absent.

        A single span is served from prefetched pages if they cover it. Anything else is read from
        storage.
        """
        prefetched = self._read_from_pages(key, *spans[0]) if len(spans) == 1 else None
        return self._storage.read_spans(key, spans) if prefetched is None else [prefetched]

    def _read_from_pages(self, key: str, start: int, stop: int) -> bytes | None:
        """Return bytes `start` to `stop` of a file, or None unless all of them were prefetched.

        Earlier pages that have been read in full are discarded.
        """
        first, page_slices = start // PAGE_BYTES, []
        with self._lock:
            for number in range(first, -(-stop // PAGE_BYTES)):
                if not (page := self._pages.get((key, number))):
                    return None
                low, high = (offset - number * PAGE_BYTES for offset in (start, stop))
                page_slices.append((page, slice(max(low, 0), min(high, PAGE_BYTES))))
            for page, part in page_slices:
                page.unread_bytes -= part.stop - part.start
            # A page stays until a later one is read, since the next read starts in this one's last
            # chunk.
            for page_key, page in list(self._pages.items()):
                if page_key < (key, first) and page.unread_bytes <= 0:
                    del self._pages[page_key]
        parts = [(page.data.result(), part) for page, part in page_slices]
        pieces = [memoryview(data[0])[part] for data, part in parts if data]
        return b"".join(pieces) if len(pieces) == len(parts) else None
