"""Predict where an HDF5 file's metadata and values lie, from another file of the same writer.

Codes write their datasets in a fixed order, so a position moves by the growth of the datasets
before it. A prediction only says what to fetch early. What is read is always decided by HDF5.
"""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from camels_lake.sources.web.spans import Span

_MOST_LAYOUTS = 32
# A layout fits if it predicts the file's size to within so many bytes or, for chunked datasets,
# whose compression varies, to within this fraction.
_TOLERATED_BYTES, _TOLERATED_FRACTION = 32 << 10, 0.15
_ALLOCATION_BYTES = 2048  # HDF5 packs small datasets and metadata into blocks of this size
_WIDEST_MARGIN = 1 / 400  # of the file, around each predicted span of contiguous data
# Chunked values are guessed at only if they are a small part of the file, with this much to spare.
_LARGEST_CHUNKED_SHARE, _CHUNKED_MARGINS = 0.05, 0.035


class Extent(NamedTuple):
    """The position of a dataset's first stored byte, and the number of its stored bytes."""

    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Where everything was found in one file.

    Attributes
    ----------
    size, rows
        The size of the file, and the number of rows in each group of datasets that has any.
    extents, is_chunked
        The extent of each dataset, and whether any is chunked.
    metadata
        The spans that HDF5 read to list and describe the datasets.
    landmarks
        The addresses that the start of the file gives for its groups' lists of names.
    """

    size: int
    rows: Mapping[str, int]
    extents: Mapping[str, Extent]
    is_chunked: bool
    metadata: list[Span]
    landmarks: list[int]

    def scaled_size(self, name: str, rows: Mapping[str, int]) -> int:
        """Return the stored bytes that a dataset would have with other numbers of rows."""
        group, size = name.partition("/")[0], self.extents[name].size
        return size * rows.get(group, 0) // self.rows[group] if group in self.rows else size

    def moved(self, positions: Iterable[int], rows: Mapping[str, int]) -> np.ndarray:
        """Return where some positions would be in a file with other numbers of rows."""
        names = sorted(self.extents, key=self.extents.__getitem__)
        growth = [self.scaled_size(name, rows) - self.extents[name].size for name in names]
        old = np.array(list(positions), np.int64)
        passed = np.searchsorted([self.extents[name].start for name in names], old)
        return old + np.cumsum([0, *growth])[passed]


@dataclass(frozen=True)
class Prediction:
    """A layout applied to a file of this size, with these rows and landmarks."""

    layout: Layout
    size: int
    rows: Mapping[str, int]
    landmarks: list[int]

    @property
    def size_error(self) -> int:
        """By how many bytes the predicted size of the file is wrong."""
        return abs(int(self.layout.moved([self.layout.size], self.rows)[0]) - self.size)

    @property
    def fits(self) -> bool:
        """Whether the prediction is likely to be worth its bytes."""
        tolerance = _TOLERATED_FRACTION * self.size if self.layout.is_chunked else _TOLERATED_BYTES
        return self.size_error <= tolerance

    def metadata(self) -> list[Span]:
        """Return the spans in which to expect metadata, or none if compression hides them."""
        if self.layout.is_chunked:
            return []
        spans, margin = self.layout.metadata, self._margin
        starts = self.layout.moved((start for start, _ in spans), self.rows).tolist()
        pairs = zip(starts, spans, strict=True)
        return [(new - margin, new + stop - start + margin) for new, (start, stop) in pairs]

    def values(self, names: list[str]) -> list[Span]:
        """Return the spans in which to expect some datasets, or none if that would be wasteful."""
        sizes = [self.layout.scaled_size(name, self.rows) for name in names]
        starts = self.layout.moved((self.layout.extents[name].start for name in names), self.rows)
        stops, margin = starts + sizes, self._margin
        if self.layout.is_chunked:
            if not names or sum(sizes) > _LARGEST_CHUNKED_SHARE * self.size:
                return []
            starts, stops = self._corrected(starts), self._corrected(stops)
            margin = int(_CHUNKED_MARGINS * self.size) // (2 * len(names))
        return list(zip((starts - margin).tolist(), (stops + margin).tolist(), strict=True))

    @property
    def _margin(self) -> int:
        """The bytes to add on each side of a span that was predicted from contiguous datasets."""
        error = self.size_error
        return min(error + _ALLOCATION_BYTES, int(_WIDEST_MARGIN * self.size)) if error else 0

    def _corrected(self, positions: np.ndarray) -> np.ndarray:
        """Shift predicted positions by the errors at the landmarks and file ends around them."""
        old, new = self.layout.landmarks, self.landmarks
        if len(old) != len(new):
            old = new = []
        predicted = self.layout.moved([0, *sorted(old), self.layout.size], self.rows)
        return np.interp(positions, predicted, [0, *sorted(new), self.size]).astype(np.int64)


class Layouts:
    """The layouts of the latest few kinds of file. Threads may share it."""

    def __init__(self) -> None:
        self._layouts: deque[Layout] = deque(maxlen=_MOST_LAYOUTS)
        self._lock = threading.Lock()

    def add(self, layout: Layout) -> None:
        """Remember a layout as the latest, and forget the oldest if there are too many."""
        with self._lock:
            if layout in self._layouts:
                self._layouts.remove(layout)
            self._layouts.appendleft(layout)

    def predict(
        self, size: int, rows: Mapping[str, int], landmarks: list[int]
    ) -> Prediction | None:
        """Return the prediction that fits a file best, or None if none fits."""
        with self._lock:
            similar = [layout for layout in self._layouts if layout.rows.keys() == rows.keys()]
        predictions = (Prediction(layout, size, rows, landmarks) for layout in similar)
        best = min((p for p in predictions if p.fits), key=lambda p: p.size_error, default=None)
        if best:
            self.add(best.layout)
        return best
