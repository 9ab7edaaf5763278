"""The mass of a projected particle beyond a pixel's corner, which gives each pixel's share.

Lengths are in units of the particle's radius, from its centre. The *cap* at x is the part of the
particle that lies beyond x. For each x, a table has a short polynomial for the mass of that cap
beyond any y. A pixel's share is a difference of such masses at its four corners, so the shares add
up to one, and a pixel outside the particle gets nothing. Unlike a table over both x and y, the
polynomial gives a whole row of pixels in a few vector instructions.
"""

from functools import cache
from typing import Any

import numpy as np

from camels_lake.kernels.imaging import shapes
from camels_lake.kernels.intrinsics import simd
from camels_lake.runtime.compiling import inline

SPHERE, SPLINE, SQUARE = range(3)
PROFILES = {"sphere": SPHERE, "spline": SPLINE, "cic": SQUARE}

TERMS = 8  # the coefficients of a cap's polynomial
TABLE_STEPS = 512  # the table's steps from x = 0 to x = 1

_NODES = 24


@cache
def cap_table(profile: int) -> np.ndarray:
    """Return the table of cap polynomials for a profile (`SPHERE`, `SPLINE` or `SQUARE`).

    It has a float32 row for each step in x: the 8 coefficients, then their changes up to the next
    row.
    """
    x = np.linspace(0, 1, TABLE_STEPS + 1)
    terms = np.zeros((len(x), TERMS), np.float32)
    if profile == SQUARE:
        terms[:, 0] = (1 - x) / 4
    else:
        terms[:-1] = _fitted_terms(profile, x[:-1])
    table = simd.aligned_empty((len(x), 2 * TERMS), np.float32)
    table[:] = np.hstack([terms, np.diff(terms, axis=0, append=terms[-1:])])
    return table


def _fitted_terms(profile: int, x: np.ndarray) -> np.ndarray:
    """Return the coefficients of the polynomial of `mass_beyond` for each x, over (x, term).

    They are fitted by least squares at Chebyshev nodes.
    """
    chord = np.sqrt(1 - x * x)
    depth = (1 - np.cos(np.pi * np.arange(1, _NODES + 1) / _NODES))[:, None] / 2
    if profile == SPHERE:
        masses, lowest_power = shapes.sphere_beyond(x, chord * (1 - depth**2)), 4
    else:
        masses, lowest_power = shapes.spline_beyond(x, chord * (1 - depth)), 5
    powers = depth**lowest_power * (depth - 1) ** np.arange(TERMS)
    # The last node is y = 0, where the two halves of the cap must meet.
    weights = np.where(depth < 1, 1, 1e3)
    terms = np.linalg.lstsq(powers * weights, masses * weights, rcond=None)[0].T
    return terms / (4 * terms[0, 0])


# The helpers below take scalars on the GPU, and vectors on the CPU. They take a polynomial's
# coefficients one by one, since CuPy cannot pass a tuple to a function.


@inline
def inverse_chord(profile: int, x: Any) -> Any:
    """Return one over the largest y in the cap at x."""
    narrowing = 0.0 if profile == SQUARE else 1.0
    return 1.0 / np.sqrt(max(1.0 - x * x * narrowing, 1e-12))


@inline
def mass_beyond(
    profile: int, inverse_chord: Any, y: Any,
    a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any,
) -> Any:  # fmt: skip
    """Return the mass of a cap that lies further from the centre than y, on y's side.

    `a` to `h` are the cap's coefficients. The first is the value at y = 0: half of the cap's mass.
    """
    depth = max(1.0 - abs(y) * inverse_chord, 0.0)
    if profile == SPHERE:
        depth = np.sqrt(depth)  # near a sharp rim, the mass goes as a half-integer power
    factor = (depth * depth) * (depth * depth)
    if profile == SPLINE:
        factor = factor * depth
    elif profile == SQUARE:
        factor = depth
    # Powers of the depth itself would have large coefficients that cancel, and magnify rounding.
    t = depth - 1.0
    square = t * t
    low = (a + b * t) + (c + d * t) * square
    high = (e + f * t) + (g + h * t) * square
    return factor * (low + high * (square * square))


@inline
def mass_between(low: Any, high: Any, sign_change: Any, half: Any) -> Any:
    """Return the mass between two edges, from the masses beyond them, each with its edge's sign.

    `sign_change` is 2 if the centre lies between the edges, and otherwise 0. `half` is the mass on
    either side of the centre. Far from the centre, this subtracts only small numbers.
    """
    return low - high + sign_change * half
