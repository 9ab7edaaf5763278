"""What lakes in buckets and on web servers share: a request takes far longer than its bytes."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from camels_lake.runtime.threads import io_map

Bytes = bytes | memoryview
Spans = list[tuple[int, int]]


_GAP = 1 << 20  # spans that are closer than this share a request


class FileEntry(NamedTuple):
    key: str
    size: int
    modified: float


class RemoteStorage(ABC):
    is_remote = True
    readable_folder = None  # in which compiled code may open files by itself
    map_requests = staticmethod(io_map)

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """The bytes of each span, or as many as the file has of them; None if it is absent."""
        joined: Spans = []
        for start, stop in sorted(spans):
            if joined and start - joined[-1][1] < _GAP:
                joined[-1] = joined[-1][0], max(joined[-1][1], stop)
            else:
                joined.append((start, max(stop, start + 1)))  # HTTP has no empty range
        fetched = list(self.map_requests(lambda span: self._read_span(key, *span), joined))
        parts = []
        for start, stop in spans:
            place = bisect.bisect(joined, start, key=lambda span: span[0]) - 1
            if (data := fetched[place]) is None:
                return None
            parts.append(memoryview(data)[start - joined[place][0] : stop - joined[place][0]])
        return parts

    @abstractmethod
    def _read_span(self, key: str, start: int, stop: int) -> Bytes | None: ...

    def touch(self, key: str) -> bool:
        return self._read_span(key, 0, 1) is not None

    def free_bytes(self) -> float:
        return math.inf
