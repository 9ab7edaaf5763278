"""Which pixels a particle covers along one axis of a periodic box."""

from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline
from camels_lake.kernels.shapes import table_place

# Differences of corners leave rounding errors, which must not make an empty pixel look filled.
SMALLEST_SHARE = 1e-14


class Window(NamedTuple):
    """A periodic box seen through a grid of pixels, which may cover only part of it."""

    size: float  # of the box, in the units of the positions
    origin: tuple[float, float, float]  # the grid's lowest corner
    width: float
    pixels: int  # along the width

    @property
    def scale(self) -> float:
        return self.pixels / self.width

    @property
    def period(self) -> float:
        """The box in pixels."""
        return self.pixels * (self.size / self.width)


class Particles(NamedTuple):
    positions: np.ndarray  # (n, 3)
    radii: np.ndarray  # (n,) of float32, in the units of the positions
    values: np.ndarray  # (n, channel) of float64, to be shared among the pixels


class Edges(NamedTuple):
    """Scratch space for the pixel edges that one particle crosses."""

    rows: np.ndarray
    weights: np.ndarray  # (edge, 2)
    pixels: np.ndarray


def channel_width(channels: int) -> int:
    """Channels are padded to a few widths, since each width is compiled separately."""
    return channels if channels <= 2 else -(-channels // 4) * 4


def interleave(columns: list[np.ndarray], width: int) -> np.ndarray:
    """The `values` of `Particles`, from one array for each channel."""
    if width == 1:
        return np.ascontiguousarray(columns[0], np.float64)[:, None]
    planes = np.zeros((width, len(columns[0])))
    for plane, column in zip(planes, columns, strict=False):
        plane[:] = column
    return np.ascontiguousarray(planes.T)


@inline
def place_in(position: float, origin: float, scale: float, period: float) -> float:
    """A coordinate in units of 1 / scale from `origin`, wrapped into [0, period)."""
    place = (position - origin) * scale
    if place < 0 or place >= period:
        place -= period * np.floor(place / period)
    return place if 0 <= place < period else 0.0


@inline
def footprint(
    centre: float,
    radius: float,
    period: float,
    start: int,
    stop: int,
    cells: int,
    out: Edges,
    at: int,
) -> int:
    """List the edges of the pixels from `start` to `stop` that any image of a particle covers.

    Fills, from `at` on, the `table_place` of each edge and the pixel below it, counted from
    `start`; between two images, that is a spare pixel past the last. Returns the number of edges.
    """
    rows, weights, pixels = out
    edges, inverse = 0, 1.0 / max(radius, 1e-30)
    image = centre - period
    if image + radius < start:
        image = centre
    while image - radius < stop:
        first = max(int(np.floor(image - radius)), start)
        last = min(int(np.floor(image + radius)) + 1, stop)
        for edge in range(first, last + 1 if first < last else first):
            slot = np.uint64(at + edges)
            # A point particle on an edge belongs to the pixel above it.
            offset = (edge - image) * inverse if radius > 0 else (1.0 if edge > first else -1.0)
            rows[slot], weights[slot, 0], weights[slot, 1] = table_place(offset, cells)
            pixels[slot] = edge - 1 - start if edge > first else stop - start
            edges += 1
        image += period
    return edges
