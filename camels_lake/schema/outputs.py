"""The release's 91 output times."""

import math
from collections.abc import Mapping

from camels_lake.schema import load_toml

SCALE_FACTORS = tuple(load_toml("outputs", dict[str, list[float]])["scale_factors"])

# Half the widest gap between two outputs, with a margin: anything farther lies outside the list.
_REACH = 0.06


def log_distance(a: float, other: float) -> float:
    """How far apart two scale factors are, as a fraction."""
    return abs(math.log(a / other))


def nearest_output(a: float) -> int | None:
    """The snapshot number nearest to scale factor `a`, or None if `a` is beyond all of them."""
    gap, number = min((log_distance(a, nominal), n) for n, nominal in enumerate(SCALE_FACTORS))
    return number if gap <= _REACH else None


def matching_output(a: float, times: Mapping[int, float], tolerance: float) -> int | None:
    """The number of the output among `times` that is at scale factor `a`, if there is one."""
    nearest = min(times, key=lambda number: log_distance(a, times[number]), default=None)
    return nearest if nearest is not None and log_distance(a, times[nearest]) <= tolerance else None


def number_outputs(known: Mapping[float, int | None]) -> dict[float, int]:
    """Number the scale factors that have no number, outside the release's volumes.

    Halo finders skip early outputs, so each counts back from the next one that has a number.
    """
    order = sorted(known)
    anchors = [(rank, n) for rank, a in enumerate(order) if (n := known[a]) is not None] or [(0, 0)]
    numbers = {}
    for rank, a in enumerate(order):
        place, number = next((pair for pair in anchors if pair[0] >= rank), anchors[-1])
        numbers[a] = number + rank - place
    return numbers
