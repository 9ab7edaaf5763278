"""The base class of storage in buckets and on web servers, and the types that all storage uses."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from camels_lake.runtime.threads import io_map

Bytes = bytes | memoryview
Spans = list[tuple[int, int]]  # ranges of bytes in a file, each as (start, stop)


_MERGE_GAP_BYTES = 1 << 20  # spans that are closer than this share a request


class FileEntry(NamedTuple):
    """One file of a listing: its path in the lake, size in bytes and Unix modification time."""

    key: str
    size: int
    modified: float


class RemoteStorage(ABC):
    """Storage across a network, where the wait for a request costs far more than its bytes."""

    is_remote = True
    readable_folder = None  # there is no local folder in which compiled code could open the files
    map_requests = staticmethod(io_map)

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """Return the bytes of each span of a file, or None if the file is absent.

        A span is cut short at the end of the file. Nearby spans are merged into one request, and
        the requests are made concurrently.
        """
        merged: Spans = []
        for start, stop in sorted(spans):
            if merged and start - merged[-1][1] < _MERGE_GAP_BYTES:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            else:
                merged.append((start, max(stop, start + 1)))  # HTTP has no empty range
        fetched = list(self.map_requests(lambda span: self._read_span(key, *span), merged))
        parts = []
        for start, stop in spans:
            index = bisect.bisect(merged, start, key=lambda span: span[0]) - 1
            if (data := fetched[index]) is None:
                return None
            parts.append(memoryview(data)[start - merged[index][0] : stop - merged[index][0]])
        return parts

    @abstractmethod
    def _read_span(self, key: str, start: int, stop: int) -> Bytes | None:
        """Return bytes `start` to `stop` of a file in one request, or None if it is absent."""

    def touch(self, key: str) -> bool:
        """Return whether a file exists. Unlike `Folder.touch`, this records no time of use."""
        return self._read_span(key, 0, 1) is not None

    def free_bytes(self) -> float:
        """Return infinity, since a server does not report its free space."""
        return math.inf
