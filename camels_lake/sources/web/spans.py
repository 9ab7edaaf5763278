"""Arithmetic on spans of a file's bytes, each a pair of its start and its exclusive stop."""

import bisect
from collections.abc import Iterable

Span = tuple[int, int]


def merge(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    """Return spans in order, without empty ones, and joined where at most `gap` bytes part them."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if stop <= start:
            continue
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def subtract(spans: Iterable[Span], removed: list[Span]) -> list[Span]:
    """Return the parts of `spans` outside those `removed`, which must be in order and disjoint."""
    rest = []
    for start, stop in spans:
        index = bisect.bisect_right(removed, start, key=lambda span: span[1])
        while start < stop and index < len(removed) and removed[index][0] < stop:
            if start < removed[index][0]:
                rest.append((start, removed[index][0]))
            start, index = removed[index][1], index + 1
        if start < stop:
            rest.append((start, stop))
    return rest


def split(spans: list[Span], size: int) -> tuple[list[Span], list[Span]]:
    """Return the first `size` bytes of some spans, and the rest."""
    for index, (start, stop) in enumerate(spans):
        if stop - start > size:
            cut = start + size
            return merge([*spans[:index], (start, cut)]), [(cut, stop), *spans[index + 1 :]]
        size -= stop - start
    return spans, []


def total(spans: Iterable[Span]) -> int:
    """Return the number of bytes in disjoint spans."""
    return sum(stop - start for start, stop in spans)
