"""What lakes in buckets and on web servers share: a request takes far longer than its bytes."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Bytes = bytes | memoryview
Spans = list[tuple[int, int]]

REQUESTS_AT_ONCE = 32
_GAP = 1 << 20  # spans that are closer than this share a request


class Entry(NamedTuple):
    key: str
    size: int
    modified: float


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`work` of each item, in order, where that is a few requests, which then wait together."""
    items = iter(items)
    while len(batch := list(islice(items, 16 * REQUESTS_AT_ONCE))) > 1:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE, "camels-lake-request") as pool:
            yield from pool.map(work, batch)
    yield from map(work, batch)


class Network(ABC):
    is_remote = True
    readable_folder = None  # in which compiled code may open files by itself
    each = staticmethod(side_by_side)

    def read_spans(self, key: str, spans: Spans) -> Sequence[Bytes] | None:
        """The bytes of each span, or as many as the file has of them; None if it is absent."""
        joined: Spans = []
        for start, stop in sorted(spans):
            if joined and start - joined[-1][1] < _GAP:
                joined[-1] = joined[-1][0], max(joined[-1][1], stop)
            else:
                joined.append((start, max(stop, start + 1)))  # HTTP has no empty range
        fetched = list(self.each(lambda span: self._read_span(key, *span), joined))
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
