"""Projecting small particles on the CPU, with one particle in each lane of a vector.

A particle's *span* is the most pixels that it can cover along an axis. All particles of a batch
have the same span, so the loops over their pixels are short and predictable.
"""

from typing import NamedTuple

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
    load_cap_terms,
    reciprocal_radii,
    store_caps,
    terms_as_tuple,
)
from camels_lake.kernels.imaging.discs import mass_between, mass_beyond
from camels_lake.kernels.imaging.footprints import SMALLEST_SHARE
from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.memory import add_scaled
from camels_lake.kernels.intrinsics.simd import LANES, Vector, load, store
from camels_lake.runtime.compiling import inline, kernel

SMALL_SPAN = 8


class SmallBatch(NamedTuple):
    """One thread's space for 16 particles. The last axis of each array is the lane."""

    rows: np.ndarray
    radii: np.ndarray
    first_pixels: np.ndarray  # the lowest pixel covered along each axis
    offsets: np.ndarray  # along each axis, from the centre to the first pixel's upper edge
    central: np.ndarray  # for each column of pixels, the mass on either side of the centre
    below: np.ndarray  # for each column, the signed mass beyond the last edge
    shares: np.ndarray  # for each pixel; already multiplied by the value, if there is only one

    @classmethod
    def empty(cls) -> "SmallBatch":
        """Allocate the arrays, uninitialised."""
        kinds = [(1, np.int64), (1, np.float32), (3, np.int64), (3, np.float32)]
        kinds += [(SMALL_SPAN, np.float32), (SMALL_SPAN, np.float32), (SMALL_SPAN**2, np.float64)]
        return cls(*(simd.aligned_empty((rows, LANES), dtype) for rows, dtype in kinds))


@kernel
def add_small(
    located: LocatedParticles,
    order: np.ndarray,
    span: int,
    axes: np.ndarray,
    pixels: int,
    caps: CapWorkspace,
    batch: SmallBatch,
    sums: np.ndarray,
) -> None:
    """Add the particles with the indices `order`, all of one span, to level 0 of the output `sums`.

    A span is the most pixels that a particle can cover along an axis. `sums` is over (map, cell,
    channel). Each particle must lie wholly within the map, unless the map is periodic and at least
    a span wide. `caps` and `batch` are scratch space.
    """
    centres, radii, maps, values = located
    weights = np.ones(LANES)
    for start in range(0, len(order), LANES):
        count = min(LANES, len(order) - start)
        for lane in range(LANES):
            row = order[np.uint64(start + min(lane, count - 1))]  # spare lanes repeat the last
            batch.rows[0, lane], batch.radii[0, lane] = row, radii[row]
            if values.shape[1] == 1:
                weights[lane] = values[row, 0]
            for axis in range(3):
                first = np.floor(centres[axis, row] - radii[row])
                batch.first_pixels[axis, lane] = first
                batch.offsets[axis, lane] = first + 1 - centres[axis, row]
        for view in range(len(axes)):
            u, v = np.uint64((axes[view] + 1) % 3), np.uint64((axes[view] + 2) % 3)
            _find_shares(caps, batch, u, v, span, load(weights, 0))
            target = maps[view], values, sums, pixels
            if values.shape[1] > 1 or span > 5:
                _add_shares(batch, count, u, v, span, *target)
            elif span == 2:  # a constant span lets the compiler unroll the commonest loops
                _add_shares(batch, count, u, v, 2, *target)
            elif span == 3:
                _add_shares(batch, count, u, v, 3, *target)
            elif span == 4:
                _add_shares(batch, count, u, v, 4, *target)
            else:
                _add_shares(batch, count, u, v, 5, *target)


@inline
def _find_shares(
    caps: CapWorkspace, batch: SmallBatch, u: Index, v: Index, span: int, weights: Vector
) -> None:
    """Compute what each of the 16 particles in `batch` adds to each pixel that it can cover.

    The map's row number rises along the box's axis `u`, and its column number along `v`. A particle
    covers up to `span` pixels along each. The output `batch.shares[i * span + j]` gets the fraction
    of its mass in the pixel at row i and column j of that square, times its entry in `weights`.

    A fraction is a difference of the masses beyond the pixel's corners; see `discs.py`. Only the
    edges inside the square are evaluated, since no mass lies beyond the outer ones.
    """
    inverse_radii, inner = reciprocal_radii(load(batch.radii, 0)), span - 1
    offsets, zero = load(batch.offsets, v), simd.full(np.float32(0))
    store_caps(caps, load(batch.offsets, u), inverse_radii, inner)

    central_terms, low, low_sign = terms_as_tuple(caps.table[0]), zero, zero - 1
    for column in range(inner):
        y = (offsets + column) * inverse_radii
        sign = simd.signs(y)
        high = sign * mass_beyond(caps.profile, 1.0, y, *central_terms)
        mass = mass_between(low, high, sign - low_sign, central_terms[0])
        store(batch.central, column, mass)
        store(batch.below, column, zero)
        low, low_sign = high, sign
    store(batch.central, inner, mass_between(low, zero, 1 - low_sign, central_terms[0]))
    store(batch.below, inner, zero)

    last_x_sign = zero - 1
    for edge in range(inner):
        terms, at = load_cap_terms(caps.vectors, edge), edge * CAP_VECTORS
        chord, half = load(caps.vectors, at + INVERSE_CHORD), terms[0]
        x_sign, low, low_sign = load(caps.vectors, at + SIGN), zero, zero - 1
        for column in range(inner):
            y = (offsets + column) * inverse_radii
            sign = simd.signs(y)
            high = sign * mass_beyond(caps.profile, chord, y, *terms)
            above = x_sign * mass_between(low, high, sign - low_sign, half)
            _store_share(batch, edge * span, column, above, x_sign - last_x_sign, weights)
            low, low_sign = high, sign
        above = x_sign * mass_between(low, zero, 1 - low_sign, half)
        _store_share(batch, edge * span, inner, above, x_sign - last_x_sign, weights)
        last_x_sign = x_sign
    for column in range(span):
        _store_share(batch, inner * span, column, zero, 1 - last_x_sign, weights)


@inline
def _store_share(
    batch: SmallBatch, line: int, column: int, above: Vector, sign_change: Vector, weights: Vector
) -> None:
    """Finish one pixel for `_find_shares`, and store its share in `batch.shares[line + column]`.

    `line` is the pixel's row times the span. Within its column, the pixel has the mass between its
    lower and upper edge along u. `batch.below[column]` and `above` are the masses beyond those two
    edges, on the side away from the particle's centre, and negative for an edge below the centre.
    `sign_change` is 2 if the centre lies between the edges, and otherwise 0.

    `above` then replaces `batch.below[column]`, since the next row starts at that edge.
    """
    share = mass_between(load(batch.below, column), above, sign_change, load(batch.central, column))
    store(batch.below, column, above)
    weighted = simd.to_float64(share) * weights
    store(batch.shares, line + column, simd.where(share > SMALLEST_SHARE, weighted, 0.0))


@inline
def _add_shares(
    batch: SmallBatch,
    count: int,
    u: Index,
    v: Index,
    span: int,
    maps: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    pixels: int,
) -> None:
    """Add the `batch.shares` of the batch's first `count` particles to their pixels in `sums`.

    The output `sums` is over (map, cell, channel), for maps of `pixels` a side in the plane of the
    box's axes `u` and `v`. `maps` has each particle's map, or -1 to skip it, and `values` its value
    in each channel. Both are indexed by `batch.rows`.
    """
    stride = pixels + SPARE_PIXELS
    for lane in range(np.uint64(count)):
        row = batch.rows[0, lane]
        if maps[np.uint64(row)] < 0:
            continue
        start = maps[np.uint64(row)] * sums.shape[1] + 1
        first_u, first_v = batch.first_pixels[u, lane], batch.first_pixels[v, lane]
        # As an unsigned number, a negative first pixel is too large as well.
        if max(np.uint64(first_u), np.uint64(first_v)) > np.uint64(pixels - span):
            _add_wrapped(batch, lane, first_u, first_v, span, start, values, sums, pixels)
            continue
        for i in range(span):
            line = start + (first_u + i) * stride + first_v
            for j in range(span):
                _add_share(batch, i * span + j, lane, values, row, sums, line + j)


@inline
def _add_wrapped(
    batch: SmallBatch,
    lane: Index,
    first_u: int,
    first_v: int,
    span: int,
    start: int,
    values: np.ndarray,
    sums: np.ndarray,
    pixels: int,
) -> None:
    """Add the shares of one lane whose pixels cross the edge of a periodic map to `sums`."""
    i = j = 0
    for pixel in range(span * span):
        line = start + _wrapped(first_u + i, pixels) * (pixels + SPARE_PIXELS)
        cell = line + _wrapped(first_v + j, pixels)
        _add_share(batch, pixel, lane, values, batch.rows[0, lane], sums, cell)
        i, j = (i, j + 1) if j + 1 < span else (i + 1, 0)


@inline
def _wrapped(pixel: int, pixels: int) -> int:
    """Return a pixel number that is less than one period outside the map, wrapped into it."""
    if pixel < 0:
        return pixel + pixels
    return pixel if pixel < pixels else pixel - pixels


@inline
def _add_share(
    batch: SmallBatch,
    pixel: int,
    lane: Index,
    values: np.ndarray,
    row: int,
    sums: np.ndarray,
    cell: int,
) -> None:
    """Add one lane's share of one of its pixels to a cell of `sums`, in every channel."""
    if values.shape[1] == 1:
        add_scaled(sums, cell, batch.shares, pixel * LANES + np.int64(lane), 1.0, (0,))
    else:
        add_channels(sums, cell, values, row, batch.shares[np.uint64(pixel), lane])
