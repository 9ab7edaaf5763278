"""Fetching the next bytes of a remote file while the last are decoded and used."""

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
class _Page:
    data: Future[Sequence[Bytes] | None]
    unread: int


class ReadAhead:
    """Stands in for the storage of one reader, whose threads may share it."""

    is_remote = True
    readable_folder = None

    def __init__(self, storage: Storage) -> None:
        self._storage, self.location, self.map_requests = (
            storage,
            storage.location,
            storage.map_requests,
        )
        self._pages: dict[tuple[str, int], _Page] = {}
        self._fetched: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_PAGES_AHEAD, "camels-lake-ahead")

    def prefetch(self, key: str, start: int, size: int) -> None:
        """Begin to fetch what follows `start` in a file of `size` bytes, but nothing twice."""
        first = start // PAGE_BYTES
        with self._lock:
            for number in range(first, min(first + _PAGES_AHEAD, -(-size // PAGE_BYTES))):
                if (key, number) not in self._fetched:
                    self._fetched.add((key, number))
                    span = number * PAGE_BYTES, min((number + 1) * PAGE_BYTES, size)
                    data = self._pool.submit(self._storage.read_spans, key, [span])
                    self._pages[key, number] = _Page(data, span[1] - span[0])
            for oldest in list(self._pages)[:-_MOST_PAGES]:
                del self._pages[oldest]

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        held = self._from_pages(key, *spans[0]) if len(spans) == 1 else None
        return self._storage.read_spans(key, spans) if held is None else [held]

    def _from_pages(self, key: str, start: int, stop: int) -> bytes | None:
        first, wanted = start // PAGE_BYTES, []
        with self._lock:
            for number in range(first, -(-stop // PAGE_BYTES)):
                if not (page := self._pages.get((key, number))):
                    return None
                low, high = (at - number * PAGE_BYTES for at in (start, stop))
                wanted.append((page, slice(max(low, 0), min(high, PAGE_BYTES))))
            for page, part in wanted:
                page.unread -= part.stop - part.start
            # Not sooner, since the chunk in which one read ends is the first of the next.
            for place, page in list(self._pages.items()):
                if place < (key, first) and page.unread <= 0:
                    del self._pages[place]
        parts = [(page.data.result(), part) for page, part in wanted]
        found = [memoryview(data[0])[part] for data, part in parts if data]
        return b"".join(found) if len(found) == len(parts) else None
