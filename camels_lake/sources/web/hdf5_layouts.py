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
_TOLERATED_BYTES, _TOLERATED_FRACTION = 32 << 10, 0.2
_ALLOCATION_BYTES = 2048  # HDF5 packs small datasets and metadata into blocks of this size
_WIDEST_MARGIN = 1 / 2000  # of the file, on each side of a predicted span
# Compressed values are guessed at only up to this size, and with this factor to spare.
_MOST_GUESSED_BYTES, _CHUNKED_SPARE = 512 << 10, 1.3
_CHUNKED_METADATA_BYTES = 5 << 10  # a dataset's header, and the first node of its chunks' index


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
    metadata, attributes
        The spans that HDF5 read to list and describe the datasets, and further ones of attributes.
    """

    size: int
    rows: Mapping[str, int]
    extents: Mapping[str, Extent]
    is_chunked: bool
    metadata: list[Span]
    attributes: list[Span]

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
    """A layout applied to a file of this size with these rows.

    One that `is_wide` has margins that cover any change in how small objects are packed.
    """

    layout: Layout
    size: int
    rows: Mapping[str, int]
    is_wide: bool = False

    @property
    def size_error(self) -> int:
        """By how many bytes the predicted size of the file is wrong."""
        return abs(int(self.layout.moved([self.layout.size], self.rows)[0]) - self.size)

    @property
    def differently_packed(self) -> int:
        """How many datasets are small enough to share a block in only one of the two files."""
        layout, limit = self.layout, _ALLOCATION_BYTES
        return sum(
            (extent.size < limit) != (layout.scaled_size(name, self.rows) < limit)
            for name, extent in layout.extents.items()
        )

    @property
    def fits(self) -> bool:
        """Whether the prediction is likely to be worth its bytes."""
        tolerance = _TOLERATED_FRACTION * self.size if self.layout.is_chunked else _TOLERATED_BYTES
        return self.size_error <= tolerance

    def moved(self, spans: list[Span]) -> list[Span]:
        """Return where some of the layout's spans are expected in this file."""
        starts = self.layout.moved((start for start, _ in spans), self.rows).tolist()
        return [(new, new + stop - start) for new, (start, stop) in zip(starts, spans, strict=True)]

    def metadata(self, attributes: bool) -> list[Span]:
        """Return the spans in which to expect metadata, or none if compression hides them."""
        if self.layout.is_chunked:
            return []
        spans = self.layout.metadata + (self.layout.attributes if attributes else [])
        return self._with_margins(self.moved(spans))

    def values(self, names: list[str], addresses: Mapping[str, int]) -> list[Span]:
        """Return the spans in which to expect some datasets' values.

        Compression makes positions unpredictable. But chunks usually follow their dataset's header,
        whose address may be known already. If the values are large, only their index is guessed at.
        """
        sizes = {name: self.layout.scaled_size(name, self.rows) for name in names}
        if not self.layout.is_chunked:
            starts = self.layout.moved((self.layout.extents[n].start for n in names), self.rows)
            stops = starts + list(sizes.values())
            return self._with_margins(list(zip(starts.tolist(), stops.tolist(), strict=True)))
        spare = _CHUNKED_SPARE if sum(sizes.values()) <= _MOST_GUESSED_BYTES else 0
        return [
            (addresses[name], addresses[name] + _CHUNKED_METADATA_BYTES + int(spare * size))
            for name, size in sizes.items()
            if name in addresses
        ]

    def _with_margins(self, spans: list[Span]) -> list[Span]:
        """Return predicted spans, widened unless the file's size was predicted exactly."""
        error = self.size_error
        margin = min(error + _ALLOCATION_BYTES, int(_WIDEST_MARGIN * self.size)) if error else 0
        margin = error + _ALLOCATION_BYTES if self.is_wide else margin
        return [(start - margin, stop + margin) for start, stop in spans]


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

    def predict(self, size: int, rows: Mapping[str, int]) -> Prediction | None:
        """Return the prediction that fits a file best, or None if none fits."""
        with self._lock:
            similar = [layout for layout in self._layouts if layout.rows.keys() == rows.keys()]
        predictions = (Prediction(layout, size, rows) for layout in similar)
        fitting = (prediction for prediction in predictions if prediction.fits)
        best = min(fitting, key=lambda p: (p.differently_packed, p.size_error), default=None)
        if best:
            self.add(best.layout)
        return best
