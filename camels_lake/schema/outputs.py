"""The release's 91 output times."""

import math

from camels_lake.schema import load

SCALE_FACTORS = tuple(load("outputs", dict[str, list[float]])["scale_factors"])

# Half the widest gap between two outputs, with a margin: anything farther lies outside the list.
_REACH = 0.06


def distance(a: float, other: float) -> float:
    """How far apart two scale factors are, as a fraction."""
    return abs(math.log(a / other))


def nearest_output(a: float) -> int | None:
    """The snapshot number nearest to scale factor `a`, or None if `a` is beyond all of them."""
    gap, number = min((distance(a, nominal), n) for n, nominal in enumerate(SCALE_FACTORS))
    return number if gap <= _REACH else None
