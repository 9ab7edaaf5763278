"""Projecting particles into slabs of maps along all the chosen axes at once.

A particle goes whole into the slab that holds its centre. The map along axis a has the axes
(a + 1, a + 2). All channels of a particle share its pixel weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from camels_lake.jit import inline, vector_kernel
from camels_lake.jit import kernel as strict_kernel
from camels_lake.kernels import shapes
from camels_lake.kernels.footprints import (
    SMALLEST_SHARE,
    Edges,
    Particles,
    Window,
    fixed_radius,
    footprint,
    place_in,
    place_of,
    tracer_pixel,
)
from camels_lake.kernels.machine import add_scaled
from camels_lake.kernels.shapes import RINGS, SPOKES, bilinear, table_place

KERNELS = ("sphere", "tracers", "cic")
# A sphere wider than a few pixels would show the cells of the table that fits the fastest cache.
COARSE_CELLS, FINE_CELLS, WIDEST_COARSE = 64, 1024, 4.0
_SMALL_ROOM = 32  # the most pixels a side that `_add_inside` takes
_SIZES, _NEARBY = 32, 1 << 14

# The plane of the sums for each axis or -1, the sums, the values, the particle's, and their width.
Target = tuple[np.ndarray, np.ndarray, np.ndarray, int, tuple[int, ...]]


class Depth(NamedTuple):
    """The slabs along each line of sight."""

    origin: tuple[float, float, float]
    thickness: float  # of all slabs together
    slabs: int


@dataclass(frozen=True)
class Projector:
    window: Window
    depth: Depth
    axes: tuple[int, ...]
    kernel: str

    def shape(self, width: int) -> tuple[int, ...]:
        """Of the sums: (axis, slab, u, v, channel), with a spare pixel at the end of u and v."""
        side = self.window.pixels + 1
        return len(self.axes), self.depth.slabs, side, side, width

    @property
    def geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """For `place_in`, the origin, scale and period of each axis: in pixels, then in slabs."""
        window, depth = self.window, self.depth
        per_slab = depth.slabs / depth.thickness, depth.slabs * (window.size / depth.thickness)
        across = [(origin, window.scale, window.period) for origin in window.origin]
        return np.array(across), np.array([(origin, *per_slab) for origin in depth.origin])

    @property
    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        if self.kernel == "cic":
            return shapes.cube(2), shapes.cube(2)
        return shapes.sphere_quadrant(COARSE_CELLS), shapes.sphere_quadrant(FINE_CELLS)

    @property
    def fixed_radius(self) -> float:
        return fixed_radius(self.kernel)

    def add(self, particles: Particles, sums: np.ndarray) -> None:
        common = *particles, *self.geometry, np.array(self.axes), sums, (0,) * sums.shape[-1]
        if self.kernel == "tracers":
            _add_tracers(*common, shapes.tracers())
        else:
            _add_shapes(*common, *self.tables, self.fixed_radius)


@inline
def _slab_of(positions: np.ndarray, row: int, axis: int, along: np.ndarray) -> int:
    return int(place_in(positions[row, axis], along[axis, 0], along[axis, 1], along[axis, 2]))


@vector_kernel
def _add_shapes(
    positions: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    across: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    sums: np.ndarray,
    width: tuple[int, ...],
    coarse: np.ndarray,
    fine: np.ndarray,
    fixed: float,
) -> None:
    slabs, count = sums.shape[1], sums.shape[2] - 1
    room = max(3 * (count + 2), _SMALL_ROOM)
    edges = Edges(
        np.empty(3 * room, np.int64), np.empty((3 * room, 2)), np.empty(3 * room, np.int64)
    )
    halves, above, planes = np.empty(3 * _SMALL_ROOM), np.empty(room), np.empty(3, np.int64)
    scale, period = across[0, 1], across[0, 2]
    view_x = view_y = view_z = -1
    for view, axis in enumerate(axes):
        view_x, view_y = view if axis == 0 else view_x, view if axis == 1 else view_y
        view_z = view if axis == 2 else view_z
    views = view_x, view_y, view_z
    for row in _like_with_like(radii, scale if fixed < 0 else 0.0):
        radius = fixed if fixed >= 0 else radii[row] * scale
        centre = (
            place_in(positions[row, 0], across[0, 0], scale, period),
            place_in(positions[row, 1], across[1, 0], scale, period),
            place_in(positions[row, 2], across[2, 0], scale, period),
        )
        for axis in range(3):
            slab = _slab_of(positions, row, axis, along)
            planes[axis] = views[axis] * slabs + slab if views[axis] >= 0 and slab < slabs else -1
        target = planes, sums, values, row * len(width), width
        span = max(2, int(np.ceil(2 * radius)) + 1)
        low, high = min(centre) - radius, max(centre) - radius + span
        if low < 0 or high > count or span > _SMALL_ROOM:
            if radius > WIDEST_COARSE:
                _add_anywhere(fine, centre, radius, period, edges, above, target)
            else:
                _add_anywhere(coarse, centre, radius, period, edges, above, target)
        elif radius > WIDEST_COARSE:
            _add_inside(fine, centre, radius, span, edges, halves, above, target)
        elif span == 2:  # spelt out, so that the commonest loops are unrolled
            _add_inside(coarse, centre, radius, 2, edges, halves, above, target)
        elif span == 3:
            _add_inside(coarse, centre, radius, 3, edges, halves, above, target)
        elif span == 4:
            _add_inside(coarse, centre, radius, 4, edges, halves, above, target)
        elif span == 5:
            _add_inside(coarse, centre, radius, 5, edges, halves, above, target)
        else:
            _add_inside(coarse, centre, radius, span, edges, halves, above, target)


@strict_kernel
def _like_with_like(radii: np.ndarray, scale: float) -> np.ndarray:
    """An order that keeps nearby particles of one size together, so loops are predictable."""
    order, starts = np.empty(len(radii), np.uint32), np.empty(_SIZES + 1, np.int64)
    sizes = np.minimum(np.ceil(2 * scale * radii), _SIZES - 1).astype(np.uint8)
    for first in range(0, len(radii), _NEARBY):
        starts[:] = 0
        for size in sizes[first : first + _NEARBY]:
            starts[size + 1] += 1
        starts[0] = first
        for size in range(_SIZES):
            starts[size + 1] += starts[size]
        for row in range(first, min(first + _NEARBY, len(radii))):
            order[starts[sizes[row]]] = row
            starts[sizes[row]] += 1
    return order


@inline
def _add_share(target: Target, pixel: int, share: float) -> None:
    _, sums, values, source, width = target
    share = share if share > SMALLEST_SHARE else 0.0
    add_scaled(sums, pixel * len(width), values, source, share, width)


@inline
def _add_anywhere(
    table: np.ndarray,
    centre: tuple[float, float, float],
    radius: float,
    period: float,
    edges: Edges,
    above: np.ndarray,
    target: Target,
) -> None:
    """Any particle, however it wraps around the box or sticks out of the window."""
    planes, side, room, cells = target[0], target[1].shape[2], len(edges.rows) // 3, len(table) - 1
    counts = (
        footprint(centre[0], radius, period, 0, side - 1, cells, edges, 0),
        footprint(centre[1], radius, period, 0, side - 1, cells, edges, room),
        footprint(centre[2], radius, period, 0, side - 1, cells, edges, 2 * room),
    )
    for axis in range(3):
        u, v = (axis + 1) % 3, (axis + 2) % 3
        for edge_u in range(u * room, u * room + counts[u] if planes[axis] >= 0 else 0):
            line, left = (planes[axis] * side + edges.pixels[edge_u]) * side, 0.0
            of_u = place_of(edges, edge_u)
            for step in range(np.uint64(counts[v])):
                edge_v = np.uint64(v * room) + step
                corner = bilinear(table, *(of_u + place_of(edges, edge_v)))
                strip, left = corner - left, corner
                share, above[step] = strip - above[step], strip
                if edge_u > u * room:
                    _add_share(target, line + edges.pixels[edge_v], share)


@inline
def _add_inside(
    table: np.ndarray,
    centre: tuple[float, float, float],
    radius: float,
    span: int,
    edges: Edges,
    halves: np.ndarray,
    above: np.ndarray,
    target: Target,
) -> None:
    """A particle within `span` pixels a side, all in the window, which is nearly every one.

    Its outer edges lie beyond it, so their corners are `halves`: the table's last column.
    """
    planes, side, cells = target[0], target[1].shape[2], len(table) - 1
    inverse, inner, last = 1.0 / max(radius, 1e-30), np.uint64(span - 1), np.uint64(cells)
    firsts = int(centre[0] - radius), int(centre[1] - radius), int(centre[2] - radius)
    for axis in range(3):
        for step in range(inner):
            offset = (firsts[axis] + 1 - centre[axis] + step) * inverse
            row, lower, upper = table_place(offset, cells)
            slot = np.uint64(axis * _SMALL_ROOM) + step
            edges.rows[slot], edges.weights[slot, 0], edges.weights[slot, 1] = row, lower, upper
            halves[slot] = (
                lower * table[last, np.uint64(row)] + upper * table[last, np.uint64(row + 1)]
            )
    for axis in range(3):
        if planes[axis] < 0:
            continue
        u, v = (axis + 1) % 3, (axis + 2) % 3
        at_u, at_v = np.uint64(u * _SMALL_ROOM), np.uint64(v * _SMALL_ROOM)
        line = (planes[axis] * side + firsts[u]) * side + firsts[v]
        # `above` holds the corners along the last edge in u.
        for step in range(inner):
            above[step] = -halves[at_v + step]
        outer = -0.25
        for edge_u in range(at_u, at_u + inner):
            strip, outer = halves[edge_u] - outer, halves[edge_u]
            left, of_u = -strip, place_of(edges, edge_u)
            for step in range(inner):
                corner = bilinear(table, *(of_u + place_of(edges, at_v + step)))
                right, above[step] = corner - above[step], corner
                _add_share(target, line + np.int64(step), right - left)
                left = right
            _add_share(target, line + span - 1, strip - left)
            line += side
        strip = 0.25 - outer
        left = -strip
        for step in range(inner):
            right = halves[at_v + step] - above[step]
            _add_share(target, line + np.int64(step), right - left)
            left = right
        _add_share(target, line + span - 1, strip - left)


@strict_kernel
def _add_tracers(
    positions: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    across: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    sums: np.ndarray,
    width: tuple[int, ...],
    tracers: np.ndarray,
) -> None:
    slabs, side, count = sums.shape[1], sums.shape[2], sums.shape[2] - 1
    shares, period = tracers[2], across[0, 2]
    within = np.cumsum(shares[::-1])[::-1]
    places = np.empty(len(shares), np.int32)
    offsets_u, offsets_v = tracers[0], tracers[1]
    for row in range(len(positions)):
        radius, source = radii[row] * across[0, 1], row * len(width)
        for view in range(len(axes)):
            axis = axes[view]
            slab = _slab_of(positions, row, axis, along)
            if slab >= slabs:
                continue
            plane, u, v = (view * slabs + slab) * side * side, (axis + 1) % 3, (axis + 2) % 3
            centre_u = place_in(positions[row, u], across[u, 0], across[u, 1], period)
            centre_v = place_in(positions[row, v], across[v, 0], across[v, 1], period)
            # The rings that stay inside the central pixel go in together.
            rest_u, rest_v = centre_u - np.floor(centre_u), centre_v - np.floor(centre_v)
            room = min(rest_u, 1 - rest_u, rest_v, 1 - rest_v)
            if period != count and max(centre_u, centre_v) > np.floor(period):
                room = 0.0
            inner = RINGS if room >= radius else int(room / radius * RINGS)
            outer = (RINGS - inner) * SPOKES
            for point in range(outer):
                at_u = tracer_pixel(centre_u + radius * offsets_u[point], period, count)
                at_v = tracer_pixel(centre_v + radius * offsets_v[point], period, count)
                places[point] = at_u * side + at_v
            for point in range(outer):
                target = (plane + places[point]) * len(width)
                add_scaled(sums, target, values, source, shares[point], width)
            if inner:
                target = plane + min(int(centre_u), count) * side + min(int(centre_v), count)
                add_scaled(sums, target * len(width), values, source, within[outer], width)
