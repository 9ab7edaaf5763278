"""Which pixels a particle covers along one axis of a periodic box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.imaging.shapes import table_lookup
from camels_lake.runtime.compiling import inline

# Differences of corners leave rounding errors, which must not make an empty pixel look filled.
SMALLEST_SHARE = 1e-14
# In pixels. A smaller particle is a point, since float32 could not place its rim.
SMALLEST_RADIUS = 1e-5


class PixelWindow(NamedTuple):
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


class SmoothedParticles(NamedTuple):
    positions: np.ndarray  # (n, 3)
    radii: np.ndarray  # (n,) of float32, in the units of the positions
    values: np.ndarray  # (n, channel) of float64, to be shared among the pixels


class EdgeList(NamedTuple):
    """Scratch space for the pixel edges that one particle crosses."""

    rows: np.ndarray
    weights: np.ndarray  # (edge, 2)
    pixels: np.ndarray


def fixed_radius(kernel: str) -> float:
    """In pixels; negative for a kernel in which each particle has its own."""
    return 0.5 if kernel == "cic" else -1.0


def padded_channel_count(channels: int) -> int:
    """Channels are padded to a few widths, since each width is compiled separately."""
    return channels if channels <= 2 else -(-channels // 4) * 4


def interleave_channels(columns: Sequence[np.ndarray], width: int) -> np.ndarray:
    """The `values` of `SmoothedParticles`, from one array for each channel."""
    if width == 1:
        return columns[0].astype(np.float64, order="C", copy=False)[:, None]
    planes = np.zeros((width, len(columns[0])), like=columns[0])
    for channel, column in enumerate(columns):
        planes[channel] = column
    return planes.T.copy()


@inline
def wrapped_coordinate(position: float, origin: float, scale: float, period: float) -> float:
    """A coordinate in units of 1 / scale from `origin`, wrapped into [0, period)."""
    place = (position - origin) * scale
    if place < 0 or place >= period:
        place -= period * np.floor(place / period)
    return place if place >= 0 and place < period else 0.0


@inline
def radius_in_pixels(radius: float, scale: float, fixed: float) -> float:
    """Return a particle's own radius, unless the kernel has a `fixed_radius`."""
    if fixed >= 0:
        return fixed
    return radius * scale if radius * scale >= SMALLEST_RADIUS else 0.0


@inline
def lowest_image(centre: float, radius: float, period: float) -> float:
    """Return the lowest periodic image that reaches 0, for a centre that is not negative."""
    while centre + radius >= period:
        centre -= period
    return centre


@inline
def first_pixel(centre: float, radius: float, start: int) -> int:
    return max(int(np.floor(centre - radius)), start)


@inline
def last_edge(centre: float, radius: float, stop: int) -> int:
    return min(int(np.floor(centre + radius)) + 1, stop)


@inline
def edge_offset(edge: int, centre: float, radius: float) -> float:
    """In radii. A point particle on an edge belongs to the pixel above it."""
    if radius > 0:
        return (edge - centre) / radius
    return 1.0 if edge > centre else -1.0


@inline
def tracer_pixel(place: float, period: float, count: int) -> Any:
    """The pixel of a point less than one period outside the box; `count` if outside the window."""
    place = place + period if place < 0 else place
    place = place - period if place >= period else place
    return np.int32(min(place, count))


@inline
def edge_lookup(edges: EdgeList, edge: Any) -> tuple[int, float, float]:
    at = np.uint64(edge)
    return edges.rows[at], edges.weights[at, 0], edges.weights[at, 1]


@inline
def list_footprint_edges(
    centre: float,
    radius: float,
    period: float,
    start: int,
    stop: int,
    cells: int,
    out: EdgeList,
    at: int,
) -> int:
    """List the edges of the pixels from `start` to `stop` that any image of a particle covers.

    Fills, from `at` on, the `table_lookup` of each edge and the pixel below it, counted from
    `start`; between two images, that is a spare pixel past the last. Returns the number of edges.
    """
    rows, weights, pixels = out
    edges = 0
    image = centre - period
    if image + radius < start:
        image = centre
    while image - radius < stop:
        first, last = first_pixel(image, radius, start), last_edge(image, radius, stop)
        for edge in range(first, last + 1 if first < last else first):
            slot = np.uint64(at + edges)
            offset = edge_offset(edge, image, radius)
            rows[slot], weights[slot, 0], weights[slot, 1] = table_lookup(offset, cells)
            pixels[slot] = edge - 1 - start if edge > first else stop - start
            edges += 1
        image += period
    return edges
