"""Finding the pixels that a particle covers along one axis of a periodic box.

Unless a docstring says otherwise, a centre, a radius and the box's `period` are in pixels. Edge n
is the lower edge of pixel n.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.imaging.shapes import table_lookup
from camels_lake.runtime.compiling import inline

# Differences of corners leave rounding errors, which must not make an empty pixel look filled.
SMALLEST_SHARE = 1e-14
# In pixels. A smaller particle is treated as a point, since float32 could not resolve its rim.
SMALLEST_RADIUS = 1e-5


class PixelWindow(NamedTuple):
    """A square or cubic grid of pixels that covers all or part of a periodic box."""

    size: float  # the side of the box, in the unit of the positions
    origin: tuple[float, float, float]  # the grid's lowest corner
    width: float  # the side of the grid, in the unit of the positions
    pixels: int  # the number of pixels along the width

    @property
    def scale(self) -> float:
        """The number of pixels per unit of the positions."""
        return self.pixels / self.width

    @property
    def period(self) -> float:
        """The side of the box, in pixels."""
        return self.pixels * (self.size / self.width)


class SmoothedParticles(NamedTuple):
    """A block of particles with smoothing radii, and the values to deposit in maps or grids.

    A channel is one of the quantities that are deposited together, such as mass.
    """

    positions: np.ndarray  # (n, 3)
    radii: np.ndarray  # (n,) of float32, in the units of the positions
    values: np.ndarray  # (n, channel) of float64, to be shared among the pixels


class EdgeList(NamedTuple):
    """Scratch space for the pixel edges that one particle crosses."""

    rows: np.ndarray  # the row of each edge in a table of `shapes`
    weights: np.ndarray  # (edge, 2): the signed weights of that row and of the next
    pixels: np.ndarray  # the pixel below each edge


def fixed_radius(kernel: str) -> float:
    """Return the radius in pixels that a smoothing kernel gives all particles.

    It is 0.5 for "cic", and -1 for the other kernels, which use each particle's own radius.
    """
    return 0.5 if kernel == "cic" else -1.0


def padded_channel_count(channels: int) -> int:
    """Return the number of channels padded to 1, 2 or a multiple of 4.

    Kernels are compiled for each number of channels, so padding saves compiling.
    """
    return channels if channels <= 2 else -(-channels // 4) * 4


def interleave_channels(columns: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Stack one array for each channel into a float64 array (n, width), padded with zeros.

    With a `width` of 1, the result may be a view of the first column.
    """
    if width == 1:
        return columns[0].astype(np.float64, order="C", copy=False)[:, None]
    planes = np.zeros((width, len(columns[0])), like=columns[0])
    for channel, column in enumerate(columns):
        planes[channel] = column
    return planes.T.copy()


@inline
def wrapped_coordinate(position: float, origin: float, scale: float, period: float) -> float:
    """Return `(position - origin) * scale`, wrapped into [0, period) whatever it is."""
    coordinate = (position - origin) * scale
    if coordinate < 0 or coordinate >= period:
        coordinate -= period * np.floor(coordinate / period)
    return coordinate if coordinate >= 0 and coordinate < period else 0.0


@inline
def bounded_radius(radius: float, period: float) -> float:
    """Return a radius limited to the side of the box, or 0 for one that is negative or NaN.

    No neighbour is that far away. The loops over a particle's periodic images rely on the limit.
    """
    if radius > period:
        return period
    return radius if radius > 0 else 0.0


@inline
def radius_in_pixels(radius: float, scale: float, fixed: float, period: float) -> float:
    """Return a particle's radius in pixels: `fixed` unless that is negative, else `radius * scale`.

    A radius below `SMALLEST_RADIUS` becomes 0, which makes the particle a point, and one above the
    box's `period` becomes that.
    """
    if fixed >= 0:
        return fixed
    pixels = bounded_radius(radius * scale, period)
    return pixels if pixels >= SMALLEST_RADIUS else 0.0


@inline
def lowest_image(centre: float, radius: float, period: float) -> float:
    """Return the centre of a particle's lowest periodic image whose upper rim is at or above 0.

    `centre` must not be negative.
    """
    while centre + radius >= period:
        centre -= period
    return centre


@inline
def first_pixel(centre: float, radius: float, start: int) -> int:
    """Return the lowest pixel that a particle covers, but at least `start`."""
    return max(int(np.floor(centre - radius)), start)


@inline
def last_edge(centre: float, radius: float, stop: int) -> int:
    """Return the upper edge of the highest pixel that a particle covers, but at most `stop`."""
    return min(int(np.floor(centre + radius)) + 1, stop)


@inline
def edge_offset(edge: int, centre: float, radius: float) -> float:
    """Return the signed distance from a particle's centre to a pixel edge, in particle radii.

    A point particle gives -1 or 1. If it lies on an edge, it belongs to the pixel above.
    """
    if radius > 0:
        return (edge - centre) / radius
    return 1.0 if edge > centre else -1.0


@inline
def tracer_pixel(coordinate: float, period: float, count: int) -> Any:
    """Return the pixel of a point that is less than one period outside the box.

    A point outside the window, which has `count` pixels, gets the spare pixel `count`.
    """
    coordinate = coordinate + period if coordinate < 0 else coordinate
    coordinate = coordinate - period if coordinate >= period else coordinate
    return np.int32(min(coordinate, count))


@inline
def edge_lookup(edges: EdgeList, edge: Any) -> tuple[int, float, float]:
    """Return the table row and the two weights that are stored for entry `edge` of the list."""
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

    The output `out` is filled from entry `at` on. Each edge gets its `table_lookup` in a table of
    `cells` cells, and the pixel below it, counted from `start`. The first edge of an image gets a
    spare pixel past the last. Returns the number of edges.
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
