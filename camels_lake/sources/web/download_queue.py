"""Download spans of a product's files over all the allowed connections."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from camels_lake.runtime.threads import WAKE_EVERY
from camels_lake.sources.web.ranges import Counter, FileVersion, RangeClient, Sink
from camels_lake.sources.web.spans import Span, split, total

# A request brings at least so many bytes, or what takes about so long. In between, small requests
# get their turn on the connection.
REQUEST_BYTES, _REQUEST_SECONDS = 16 << 20, 2


class Download(NamedTuple):
    """Spans of one version of a file, with the functions that store and count their bytes."""

    path: Path
    version: FileVersion
    spans: list[Span]
    sink: Sink
    counter: Counter


def download_all(
    client: RangeClient, plans: Iterable[Callable[[], Download]], connections: int
) -> None:
    """Call each plan, and fetch the `Download` that it returns, on a thread for each connection.

    A plan may send requests of its own, while another thread downloads. The threads share the
    bytes of a large file. After a failure they all stop.
    """
    queue = _DownloadQueue(client, plans)
    pool = ThreadPoolExecutor(connections, "camels-lake-download")
    try:
        running = {pool.submit(queue.work) for _ in range(connections)}
        while running:
            done, running = wait(running, WAKE_EVERY, FIRST_EXCEPTION)
            for future in done:
                future.result()
    finally:
        queue.stop()
        pool.shutdown(wait=False)


class _DownloadQueue:
    """The plans that have not been called yet, and the spans that nobody has asked for yet."""

    def __init__(self, client: RangeClient, plans: Iterable[Callable[[], Download]]) -> None:
        self._client, self._plans = client, deque(plans)
        self._downloads: deque[Download] = deque()
        self._planning, self._is_stopped = 0, False
        self._changed, self._storing = threading.Condition(), threading.Lock()

    def stop(self) -> None:
        """Make the threads end. No bytes are stored once this has returned."""
        with self._changed, self._storing:
            self._is_stopped = True
            self._changed.notify_all()

    def work(self) -> None:
        """Make plans and send requests until nothing is left."""
        size = REQUEST_BYTES
        while job := self._take(size):
            if isinstance(job, Download):
                start = time.monotonic()
                self._fetch(job)
                speed = total(job.spans) / max(time.monotonic() - start, 1e-3)
                size = max(REQUEST_BYTES, min(int(_REQUEST_SECONDS * speed), 4 * size))
            else:
                download = job()
                with self._changed:
                    self._planning -= 1
                    if download.spans:
                        self._downloads.append(download)
                    self._changed.notify_all()

    def _take(self, size: int) -> Download | Callable[[], Download] | None:
        """Return up to `size` bytes to fetch, or else a plan to call, or None when all is taken."""
        with self._changed:
            while not self._is_stopped:
                if self._downloads:
                    download = self._downloads.popleft()
                    if not self._client.sends_ranges:  # each request might start the file again
                        return download
                    first, rest = split(download.spans, size)
                    if rest:
                        self._downloads.appendleft(download._replace(spans=rest))
                    return download._replace(spans=first)
                if self._plans:
                    self._planning += 1
                    return self._plans.popleft()
                if not self._planning:
                    break
                self._changed.wait()
        return None

    def _fetch(self, download: Download) -> None:
        """Fetch a download, unless the queue is stopped meanwhile."""

        def store(position: int, data: bytes) -> None:
            """Pass bytes to the download's sink, or raise `CancelledError` after `stop`."""
            with self._storing:
                if self._is_stopped:
                    raise CancelledError
                download.sink(position, data)

        self._client.fetch(download.path, download.version, download.spans, store, download.counter)
