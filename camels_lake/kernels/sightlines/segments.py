"""The stretches of rays that lie in gas cells or SPH kernels, and integrals over them."""

from typing import NamedTuple

import numpy as np

from camels_lake.kernels.sightlines.envelope import B2, CENTER, ROW, boundary
from camels_lake.runtime.compiling import inline, kernel


class Segments(NamedTuple):
    """The segments of some rays. Lengths are float64, in comoving Mpc/h.

    Voronoi segments tile a ray in order from 0 to the side of the box, so the cell across the face
    comes twice. The chords of SPH kernels overlap, have no order, and may stick out of the box.
    Those of an adaptive mesh's cubes tile a ray, in no order.
    """

    rays: np.ndarray  # the numbers of these rays among all
    starts: np.ndarray  # ray `rays[i]` has the segments `starts[i]:starts[i + 1]`
    rows: np.ndarray  # the stored row of each segment's particle
    center: np.ndarray  # of the particle along the ray, in the periodic image that is crossed
    entry: np.ndarray
    length: np.ndarray
    path: np.ndarray  # what multiplies a density to give its column: `length`, in a Voronoi cell
    impact: np.ndarray  # the distance from the ray in radii of the kernel; 0 for a Voronoi cell
    shares: np.ndarray  # the table of `share_before`


@inline
def _interpolated(table: np.ndarray, x: float) -> float:
    """Interpolate linearly in a table whose nodes run evenly from 0 to 1."""
    position = x * (len(table) - 1)
    node = min(int(position), len(table) - 2)
    return table[node] + (position - node) * (table[node + 1] - table[node])


@inline
def share_before(shares: np.ndarray, impact: float, x: float) -> float:
    """Return the share of a segment's `path` that lies in the first fraction `x` of its chord."""
    position = impact * (len(shares) - 1)
    node = min(int(position), len(shares) - 2)
    inner, outer = _interpolated(shares[node], x), _interpolated(shares[node + 1], x)
    return inner + (position - node) * (outer - inner)


@kernel
def fill_cell_segments(
    envelopes: np.ndarray, starts: np.ndarray, size: float, at: int, out: Segments
) -> None:
    """Write the segments of rays' envelopes to `out`, from the segment `at` on.

    Ray i has the cells `starts[i]:starts[i + 1]`, and gets one segment more than that.
    """
    for ray in range(len(starts) - 1):
        cells = envelopes[starts[ray] : starts[ray + 1]]
        count = len(cells)
        # The walk goes through the cells' periodic images, from well before the box.
        index, period, entry, written = 0, -2.0, 0.0, 0
        while written <= count:
            following = index + 1 if index + 1 < count else 0
            next_period = period + (following == 0)
            center, next_center = (
                cells[index, CENTER] + period,
                cells[following, CENTER] + next_period,
            )
            end = boundary(center, cells[index, B2], next_center, cells[following, B2])
            if written or end > 0:
                end = 1.0 if written == count else min(max(end, entry), 1.0)
                out.rows[at], out.center[at] = cells[index, ROW], center * size
                out.entry[at], out.length[at] = entry * size, (end - entry) * size
                entry, at, written = end, at + 1, written + 1
            index, period = following, next_period


@kernel
def fill_kernel_segments(
    found: np.ndarray,
    radii: np.ndarray,
    volumes: np.ndarray,
    columns: np.ndarray,
    size: float,
    at: int,
    out: Segments,
) -> None:
    """Write the segments of SPH particles near rays to `out`, from the segment `at` on.

    `radii`, in sides of the box, and `volumes` lie over all segments of `out`. `columns` is the
    integral of a kernel of unit radius along a ray, at even steps of the impact from 0 to 1.
    """
    for index in range(len(found)):
        segment = at + index
        radius, center = radii[segment] * size, found[index, CENTER] * size
        impact = min(np.sqrt(found[index, B2]) * size / radius, 1.0)
        half_chord = radius * np.sqrt(1 - impact**2)
        out.center[segment], out.impact[segment] = center, impact
        out.entry[segment], out.length[segment] = center - half_chord, 2 * half_chord
        out.path[segment] = volumes[segment] * _interpolated(columns, impact) / radius**2


@kernel
def add_integrals(
    segments: Segments,
    first: int,
    last: int,
    values: np.ndarray,
    spans: np.ndarray,
    size: float,
    out: np.ndarray,
) -> None:
    """Add the integral of the segments' `values` along the rays `first` to `last` of `segments`.

    `spans` has the start and the length of the part of each ray that counts, which wraps around the
    periodic box. The output `out` is over (ray, bin), and its bins divide that part evenly. Both
    lie over all rays.
    """
    bins = out.shape[1]
    for index in range(first, last):
        ray = segments.rays[index]
        origin, extent = spans[ray, 0], spans[ray, 1]
        for segment in range(segments.starts[index], segments.starts[index + 1]):
            column, length = values[segment] * segments.path[segment], segments.length[segment]
            if length <= 0 or extent <= 0:
                continue
            if bins == 1 and extent == size:
                out[ray, 0] += column
                continue
            entry, impact = segments.entry[segment] - origin, segments.impact[segment]
            entry += size * np.ceil((-entry - length) / size)  # the first image that ends past 0
            while entry < extent:
                low, high = max(entry, 0.0), min(entry + length, extent)
                before = share_before(segments.shares, impact, min((low - entry) / length, 1.0))
                for step in range(
                    int(low / extent * bins), min(int(high / extent * bins) + 1, bins)
                ):
                    end = min(max(min((step + 1) * extent / bins, high) - entry, 0.0) / length, 1.0)
                    share = share_before(segments.shares, impact, end)
                    out[ray, step] += column * (share - before)
                    before = share
                entry += size
