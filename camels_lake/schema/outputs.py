"""The scale factors of the release's 91 outputs, and matching other times to outputs."""

import math
from collections.abc import Mapping

from camels_lake.schema import load_toml

SCALE_FACTORS = tuple(load_toml("outputs", dict[str, list[float]])["scale_factors"])

# Half the widest gap between two outputs, with a margin: anything farther lies outside the list.
_MAX_DISTANCE = 0.06


def log_distance(a: float, other: float) -> float:
    """Return |ln(a / other)|, which for nearby scale factors is their fractional difference."""
    return abs(math.log(a / other))


def nearest_output(a: float) -> int | None:
    """Return the number of the release's output nearest to `a`, or None if none is near."""
    distance, number = min((log_distance(a, nominal), n) for n, nominal in enumerate(SCALE_FACTORS))
    return number if distance <= _MAX_DISTANCE else None


def matching_output(a: float, scale_factors: Mapping[int, float], tolerance: float) -> int | None:
    """Return the number of the output in `scale_factors` that is nearest to `a`.

    Returns None if its fractional difference from `a` exceeds `tolerance`.
    """
    nearest = min(
        scale_factors, key=lambda number: log_distance(a, scale_factors[number]), default=None
    )
    return (
        nearest
        if nearest is not None and log_distance(a, scale_factors[nearest]) <= tolerance
        else None
    )


def number_outputs(known: Mapping[float, int | None]) -> dict[float, int]:
    """Return a snapshot number for every scale factor, filling in those that `known` maps to None.

    This is for volumes outside the release. Halo finders skip early outputs, so an unnumbered
    output counts back from the next numbered one, or else on from the last. If none is numbered,
    they count from 0.
    """
    order = sorted(known)
    anchors = [(rank, n) for rank, a in enumerate(order) if (n := known[a]) is not None] or [(0, 0)]
    numbers = {}
    for rank, a in enumerate(order):
        anchor_rank, number = next((pair for pair in anchors if pair[0] >= rank), anchors[-1])
        numbers[a] = number + rank - anchor_rank
    return numbers
