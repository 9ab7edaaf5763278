"""Projecting particles of any size on the CPU, 15 pixels of a row in each SIMD vector.

It is used for the particles that are large, or that the edge of a region cuts.
"""

from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.imaging.disc_vectors import (
    CAP_VECTORS,
    INVERSE_CHORD,
    SIGN,
    SPARE_PIXELS,
    CapWorkspace,
    Index,
    LocatedParticles,
    add_channels,
    reciprocal_radii,
    store_caps,
    terms_as_tuple,
)
from camels_lake.kernels.imaging.discs import SPHERE, SPLINE, mass_between, mass_beyond
from camels_lake.kernels.imaging.footprints import SMALLEST_SHARE, lowest_image
from camels_lake.kernels.imaging.levels import (
    BORDER,
    CELLS,
    CELLS_PER_PIXEL,
    FIRST_CELL,
    SHRINKAGE,
    level_for,
    radius_on_level,
)
from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.memory import prefetch
from camels_lake.kernels.intrinsics.simd import LANES, Vector, load, shift_up, store
from camels_lake.runtime.compiling import inline, kernel


class WideBatch(NamedTuple):
    """One thread's space for 16 periodic images of particles, each cut to its level's edges."""

    rows: np.ndarray  # the particle that each image belongs to
    first_cells: np.ndarray  # the index of each image's first cell in the sums
    strides: np.ndarray  # the cells from one row of the image's level to the next
    heights: np.ndarray  # the cells covered along u
    widths: np.ndarray  # the cells covered along v
    offsets_u: np.ndarray  # from the centre to the first cell's lower edge
    offsets_v: np.ndarray
    radii: np.ndarray
    shares: np.ndarray  # the shares of one row of cells
    lane_numbers: np.ndarray

    @classmethod
    def empty(cls, dtype: type) -> "WideBatch":
        """Allocate the arrays, with lengths and shares in the float type `dtype`."""
        arrays: list[np.ndarray] = [
            np.zeros(LANES, kind) for kind in (*[np.int64] * 5, *[dtype] * 4)
        ]
        return cls._make([*arrays, np.arange(LANES, dtype=dtype)])


@kernel
def add_wide(
    located: LocatedParticles,
    order: np.ndarray,
    axes: np.ndarray,
    levels: np.ndarray,
    period: float,
    caps: CapWorkspace,
    batch: WideBatch,
    sums: np.ndarray,
) -> None:
    """Add every periodic image of the particles with the indices `order` to the output `sums`.

    `sums` is over (map, cell, channel), and each particle goes to its own level in the table
    `levels`. `period` is the box's side in pixels. `caps` and `batch` are scratch space.
    """
    centres, radii, maps, values = located
    count = np.uint64(0)
    for view in range(np.uint64(len(axes))):
        along_u, along_v = centres[(axes[view] + 1) % 3], centres[(axes[view] + 2) % 3]
        for row in order:
            if maps[view, row] < 0:
                continue
            level = levels[level_for(radii[row], levels)]
            ratio, cells = level[CELLS_PER_PIXEL], int(level[CELLS])
            radius, step = radius_on_level(radii[row], ratio, level[SHRINKAGE]), period * ratio
            start = maps[view, row] * sums.shape[1] + int(level[FIRST_CELL])
            u = lowest_image(along_u[row] * ratio + level[BORDER], radius, step)
            while u - radius < cells:
                v = lowest_image(along_v[row] * ratio + level[BORDER], radius, step)
                while v - radius < cells:
                    batch.rows[count] = row
                    _store_image(batch, count, u, v, radius, start, cells)
                    _prefetch_image(batch, count, sums)
                    count += np.uint64(1)
                    if count == LANES:
                        _add_batch(caps, batch, count, values, sums)
                        count = np.uint64(0)
                    v += step
                u += step
    _add_batch(caps, batch, count, values, sums)


@inline
def _store_image(
    batch: WideBatch, lane: Index, u: float, v: float, radius: float, start: int, cells: int
) -> None:
    """Store the extent of a periodic image at (u, v), in cells, in one lane of `batch`.

    The image's level has `cells` cells a side, and its first cell in the sums is `start`.
    """
    first_u, first_v = max(int(u - radius), 0), max(int(v - radius), 0)
    batch.strides[lane] = cells + SPARE_PIXELS
    batch.first_cells[lane] = start + first_u * (cells + SPARE_PIXELS) + first_v
    # The most rows that this radius can cover: a loop of a regular length is faster.
    batch.heights[lane] = min(int(np.floor(u - radius) + np.ceil(2 * radius)) + 1, cells) - first_u
    batch.widths[lane] = min(int(v + radius) + 1, cells) - first_v
    batch.offsets_u[lane], batch.offsets_v[lane] = first_u - u, first_v - v
    if radius == 0:  # A point on an edge belongs to the cell above it.
        batch.offsets_u[lane] = batch.offsets_v[lane] = -0.5
    batch.radii[lane] = radius


@inline
def _prefetch_image(batch: WideBatch, lane: Index, sums: np.ndarray) -> None:
    """Start loading an image's first strip of cells, since a fine map is larger than the cache."""
    channels = sums.shape[2]
    for row in range(min(batch.heights[lane], LANES)):
        cell = batch.first_cells[lane] + row * batch.strides[lane]
        prefetch(sums, cell * channels)
        prefetch(sums, (cell + LANES - 4) * channels)


@kernel
def _add_batch(
    caps: CapWorkspace, batch: WideBatch, count: Index, values: np.ndarray, sums: np.ndarray
) -> None:
    """Add the first `count` images of `batch` to `sums`, in strips of cells one vector wide.

    Each lane is an edge along v, and gets the cell below that edge. So the first lane gets nothing.
    """
    edges = 0
    for lane in range(count):
        edges = max(edges, batch.heights[lane] + 1)
    inverse_radii = reciprocal_radii(load(batch.radii, 0))
    store_caps(caps, load(batch.offsets_u, 0), inverse_radii, edges)
    for lane in range(np.uint64(count)):
        inverse_radius = simd.lane(inverse_radii, lane)
        for column in range(0, batch.widths[lane], LANES - 1):
            y = (load(batch.lane_numbers, 0) + column + batch.offsets_v[lane]) * inverse_radius
            if values.shape[1] > 1:
                _add_strip(caps.profile, False, caps, batch, lane, column, y, values, sums)
            elif caps.profile == SPLINE:  # a constant profile removes the loop's branches
                _add_strip(SPLINE, True, caps, batch, lane, column, y, values, sums)
            elif caps.profile == SPHERE:
                _add_strip(SPHERE, True, caps, batch, lane, column, y, values, sums)
            else:
                _add_strip(caps.profile, True, caps, batch, lane, column, y, values, sums)


@inline
def _add_strip(
    profile: int,
    has_one_channel: bool,
    caps: CapWorkspace,
    batch: WideBatch,
    lane: Index,
    column: int,
    y: Vector,
    values: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add 15 columns of one image to `sums`, from number `column` on.

    `y` has the columns' edges, in radii from the particle's centre.
    """
    row, stride, cell = batch.rows[lane], batch.strides[lane], batch.first_cells[lane] + column - 1
    value = values[np.uint64(row), 0]
    central = _cap_by_cell(profile, terms_as_tuple(caps.table[0]), 1.0, y)
    first, height = 0, batch.heights[lane]
    gap = simd.lane(y, 0)
    if profile == SPHERE and gap > 0:  # a strip beyond the centre crosses fewer rows
        reach = batch.radii[lane] * np.sqrt(max(1 - gap * gap, 0))
        first = min(max(int(-batch.offsets_u[lane] - reach), 0), height)
        height = min(int(reach - batch.offsets_u[lane]) + 1, height)
        cell += first * stride
    below, last_sign = _signed_cap(profile, caps, first, lane, y, True)
    for edge in range(first + 1, height + 1):
        above, sign = _signed_cap(profile, caps, edge, lane, y, edge == height)
        shares = mass_between(below, above, sign - last_sign, central)
        if has_one_channel:
            before = simd.load_at(sums, cell)
            after = before + simd.to_float64(shares) * value
            simd.store_at(sums, cell, simd.where(shares > SMALLEST_SHARE, after, before))
        else:
            store(batch.shares, 0, simd.where(shares > SMALLEST_SHARE, shares, 0.0))
            for step in range(1, min(LANES, batch.widths[lane] - column + 1)):
                add_channels(sums, cell + step, values, row, batch.shares[np.uint64(step)])
        cell, below, last_sign = cell + stride, above, sign


@inline
def _cap_by_cell(profile: int, terms: Any, inverse_chord: float, y: Vector) -> Vector:
    """Return the mass of a cap between each edge of `y` and the one before it."""
    signs = simd.signs(y)
    beyond = signs * mass_beyond(profile, inverse_chord, y, *terms)
    return mass_between(shift_up(beyond), beyond, signs - shift_up(signs), terms[0])


@inline
def _signed_cap(
    profile: int, caps: CapWorkspace, edge: int, lane: Index, y: Vector, is_outer: bool
) -> tuple[Vector, float]:
    """Return `_cap_by_cell` for one lane's stored cap, times the sign of its x, and that sign."""
    at = np.uint64(edge * CAP_VECTORS * LANES + np.int64(lane))
    low = (
        _cap_term(caps, at, 0),
        _cap_term(caps, at, 1),
        _cap_term(caps, at, 2),
        _cap_term(caps, at, 3),
    )
    high = (
        _cap_term(caps, at, 4),
        _cap_term(caps, at, 5),
        _cap_term(caps, at, 6),
        _cap_term(caps, at, 7),
    )
    chord, sign = _cap_term(caps, at, INVERSE_CHORD), _cap_term(caps, at, SIGN)
    if is_outer and low[0] == 0:  # no mass lies beyond, unless the map's edge cuts the particle
        return y * 0.0, sign
    return sign * _cap_by_cell(profile, low + high, chord, y), sign


@inline
def _cap_term(caps: CapWorkspace, at: Index, vector: int) -> float:
    """Return one lane's element of vector number `vector` of the stored cap that starts at `at`."""
    return caps.vectors[at + np.uint64(vector * LANES)]
