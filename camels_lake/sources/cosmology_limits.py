"""Refusing a header whose cosmology no simulation can have had, in a file of any format."""

from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.header import omega_lambda_of

# Generous limits, which refuse values in the wrong unit such as km/s/Mpc or per cent.
_LEAST_H, _GREATEST_H = 0.2, 2.0
_GREATEST_DENSITY = 3.0
_EARLIEST_A, _LATEST_A = 1e-6, 1e3


def check_cosmology(path: Path, cosmology: dict[str, float], a: float) -> None:
    """Raise `SourceError` unless a universe with these parameters expands up to scale factor `a`.

    `cosmology` has whichever parameters the header of `path` states. An `a` of 0 is not stated.
    """
    if problem := _find_problem(cosmology, a):
        raise SourceError(f"{path}: the header's {problem}. Correct the header.")


def _find_problem(cosmology: dict[str, float], a: float) -> str | None:
    """Return a phrase that says which value is impossible, or None if none is."""
    if a and not _EARLIEST_A <= a <= _LATEST_A:
        return f"scale factor is {a:g}, but must be between {_EARLIEST_A:g} and {_LATEST_A:g}"
    if not _LEAST_H <= (h := cosmology.get("HubbleParam", 1)) <= _GREATEST_H:
        return (
            f"HubbleParam is {h:g}, but h is H0 in units of 100 km/s/Mpc, between {_LEAST_H:g} and "
            f"{_GREATEST_H:g}"
        )
    if "Omega0" not in cosmology:
        return None
    matter, vacuum = cosmology["Omega0"], omega_lambda_of(cosmology)
    if not 0 <= (baryons := cosmology.get("OmegaBaryon", 0)) <= matter:
        return f"OmegaBaryon is {baryons:g}, but must be between 0 and its Omega0 of {matter:g}"
    if max(matter, abs(vacuum)) > _GREATEST_DENSITY or _stops_expanding(matter, vacuum, max(a, 1)):
        return (
            f"Omega0 of {matter:g} and OmegaLambda of {vacuum:g} are not those of a universe like "
            "ours, in units of the critical density"
        )
    return None


def _stops_expanding(matter: float, vacuum: float, latest_a: float) -> bool:
    """Return whether the expansion rate is zero at some scale factor up to `latest_a`."""
    curvature = 1 - matter - vacuum
    if min(curvature, vacuum) >= 0:
        return False
    a = np.linspace(0, latest_a, 101)
    return bool((matter + curvature * a + vacuum * a**3).min() <= 0)
