"""What the CPU's two ways of projecting share: their arguments, and the caps of 16 particles."""

from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.imaging.discs import TABLE_STEPS, TERMS, cap_table, inverse_chord
from camels_lake.kernels.intrinsics import simd
from camels_lake.kernels.intrinsics.memory import add_scaled
from camels_lake.kernels.intrinsics.simd import LANES, Vector, load, store
from camels_lake.runtime.compiling import inline

Index = Any  # often an unsigned integer, which spares Numba's check for a negative index

SPARE_PIXELS = LANES  # after each row of a map, since whole vectors are added to a row

# A stored cap is a vector for each term of its polynomial, followed by these two.
INVERSE_CHORD, SIGN, CAP_VECTORS = range(TERMS, TERMS + 3)


class LocatedParticles(NamedTuple):
    """Some particles, placed on the maps. Lengths are in pixels."""

    centres: np.ndarray  # (axis, particle)
    radii: np.ndarray
    maps: np.ndarray  # (view, particle): the number of the particle's map among all, or -1
    values: np.ndarray  # (particle, channel)


class CapWorkspace(NamedTuple):
    """A profile and its table, with one thread's space for the caps of 16 particles."""

    profile: int
    table: np.ndarray
    vectors: np.ndarray  # flat, over (edge, vector, lane)
    table_starts: np.ndarray  # (edge, lane)

    @classmethod
    def empty(cls, profile: int, edges: int, dtype: type) -> "CapWorkspace":
        table: np.ndarray = cap_table(profile).astype(dtype, copy=False)
        vectors = simd.aligned_empty((edges * CAP_VECTORS * LANES,), dtype)
        return cls(profile, table, vectors, simd.aligned_empty((edges, LANES), np.int32))


@inline
def reciprocal_radii(radii: Vector) -> Vector:
    """Return one over each radius. For a point, that is huge but leaves room for products."""
    return 1.0 / max(radii, 1e-25)


@inline
def store_caps(caps: CapWorkspace, offsets: Vector, inverse_radii: Vector, edges: int) -> None:
    """Interpolate each lane's cap at consecutive pixel edges, the first being at `offsets`."""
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
    """Return the stored polynomials of all lanes at one edge."""
    at = edge * CAP_VECTORS
    low = load(vectors, at), load(vectors, at + 1), load(vectors, at + 2), load(vectors, at + 3)
    at += 4
    high = load(vectors, at), load(vectors, at + 1), load(vectors, at + 2), load(vectors, at + 3)
    return low + high


@inline
def terms_as_tuple(terms: np.ndarray) -> tuple[Any, ...]:
    """Return a polynomial as a tuple, which the compiler keeps in registers."""
    return terms[0], terms[1], terms[2], terms[3], terms[4], terms[5], terms[6], terms[7]


@inline
def add_channels(sums: np.ndarray, cell: int, values: np.ndarray, row: int, share: float) -> None:
    """Add a share of a particle's values to a cell. The channels are 2, or a multiple of 4."""
    width = values.shape[1]
    if width == 2:
        add_scaled(sums, 2 * cell, values, 2 * row, share, (0, 0))
    else:
        for first in range(0, width, 4):
            add_scaled(sums, cell * width + first, values, row * width + first, share, (0, 0, 0, 0))
