"""The arguments and SIMD helpers that `project_small` and `project_wide` share.

Caps and their polynomials are explained in `discs.py`.
"""

from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.imaging.discs import TABLE_STEPS, TERMS, cap_table, inverse_chord
from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.memory import add_scaled
from camels_lake.kernels.intrinsics.simd import LANES, Vector, load, store
from camels_lake.runtime.compiling import inline

Index = Any  # often an unsigned integer, which spares Numba's check for a negative index

SPARE_PIXELS = LANES  # padding after each row of a map, since whole vectors are added to a row

# A stored cap is a vector for each term of its polynomial, followed by these two.
INVERSE_CHORD, SIGN, CAP_VECTORS = range(TERMS, TERMS + 3)


class LocatedParticles(NamedTuple):
    """A batch of particles with their positions on the maps. Lengths are in pixels."""

    centres: np.ndarray  # (axis, particle)
    radii: np.ndarray
    maps: np.ndarray  # (view, particle): the number of the particle's map among all, or -1
    values: np.ndarray  # (particle, channel)


class CapWorkspace(NamedTuple):
    """A profile and its `cap_table`, with one thread's space for the caps of 16 particles."""

    profile: int
    table: np.ndarray
    vectors: np.ndarray  # flat, over (edge, vector, lane)
    table_starts: np.ndarray  # (edge, lane)

    @classmethod
    def empty(cls, profile: int, edges: int, dtype: type) -> "CapWorkspace":
        """Allocate the space for caps at up to `edges` pixel edges, in the float type `dtype`."""
        table: np.ndarray = cap_table(profile).astype(dtype, copy=False)
        vectors = simd.aligned_empty((edges * CAP_VECTORS * LANES,), dtype)
        return cls(profile, table, vectors, simd.aligned_empty((edges, LANES), np.int32))


@inline
def reciprocal_radii(radii: Vector) -> Vector:
    """Return one over each radius. For a point, that is huge but does not overflow in products."""
    return 1.0 / max(radii, 1e-25)


@inline
def store_caps(caps: CapWorkspace, offsets: Vector, inverse_radii: Vector, edges: int) -> None:
    """Interpolate each lane's cap at `edges` consecutive pixel edges, into `caps.vectors`.

    `offsets` has the distance in pixels from each lane's particle to its first edge.
    """
    profile, table, vectors, table_starts = caps
    # Two short loops let the CPU work on several edges at once, which one long loop would not.
    for edge in range(edges):
        x, at = (offsets + edge) * inverse_radii, edge * CAP_VECTORS
        distance = simd.minimum(abs(x), 1.0)
        steps = np.floor(distance * TABLE_STEPS)
        store(table_starts, edge, simd.to_int32(steps * (2 * TERMS)))
        store(vectors, at, distance * TABLE_STEPS - steps)
        store(vectors, at + INVERSE_CHORD, inverse_chord(profile, distance))
        store(vectors, at + SIGN, simd.signs(x))
    for edge in range(edges):
        at = edge * CAP_VECTORS
        rest = load(vectors, at)
        below = simd.load_columns(table, table_starts[edge], 0)
        change = simd.load_columns(table, table_starts[edge], TERMS)
        for term in range(TERMS):
            store(vectors, at + term, below[term] + change[term] * rest)


@inline
def load_cap_terms(vectors: np.ndarray, edge: int) -> tuple[Vector, ...]:
    """Return the 8 coefficients that `store_caps` stored for one edge, as vectors."""
    at = edge * CAP_VECTORS
    low = load(vectors, at), load(vectors, at + 1), load(vectors, at + 2), load(vectors, at + 3)
    at += 4
    high = load(vectors, at), load(vectors, at + 1), load(vectors, at + 2), load(vectors, at + 3)
    return low + high


@inline
def terms_as_tuple(terms: np.ndarray) -> tuple[Any, ...]:
    """Return the first 8 coefficients of a table row as a tuple, which stays in registers."""
    return terms[0], terms[1], terms[2], terms[3], terms[4], terms[5], terms[6], terms[7]


@inline
def add_channels(sums: np.ndarray, cell: int, values: np.ndarray, row: int, share: float) -> None:
    """Add `share * values[row]` to one cell of the output `sums`, whose last axis is the channel.

    The number of channels must be 2 or a multiple of 4.
    """
    width = values.shape[1]
    if width == 2:
        add_scaled(sums, 2 * cell, values, 2 * row, share, (0, 0))
    else:
        for first in range(0, width, 4):
            add_scaled(sums, cell * width + first, values, row * width + first, share, (0, 0, 0, 0))
