"""Which runs of the 1P set vary which parameter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from camels_lake.errors import MissingDataError, UsageError, listing, unknown_name
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import RELEASE, fiducial_names, parse_variation

_NUMBERED = {f"p{number}": name for number, name in enumerate(PARAMETERS, 1)}


class ParameterSeries(NamedTuple):
    number: str  # such as p4
    name: str
    rows: list[int]  # of its runs and the fiducial one, in order of value
    values: np.ndarray  # NaN where no table gave them
    fiducial: int  # its place among those


def one_parameter_series(
    runs: Sequence[str], parameters: Mapping[str, np.ndarray]
) -> list[ParameterSeries]:
    """One for each parameter that some of the `runs` vary. `parameters` lie along the runs."""
    fiducials = fiducial_names(runs)
    if not fiducials:
        raise MissingDataError(
            f"The fiducial run of the 1P set, {RELEASE.one_parameter.fiducial}, is not among these "
            f"runs: {listing(runs)}. Ingest it, or select it too."
        )
    fiducial = runs.index(fiducials[0])
    steps: dict[int, dict[int, int]] = {}
    for row, varied in enumerate(map(parse_variation, runs)):
        if varied and varied[1]:
            steps.setdefault(varied[0], {fiducial: 0})[row] = varied[1]
    found = []
    for number, by_row in sorted(steps.items()):
        rows = sorted(by_row, key=by_row.__getitem__)
        name = _varied_parameter(f"p{number}", rows, parameters)
        values = parameters[name][rows] if name in parameters else np.full(len(rows), np.nan)
        order = np.arange(len(rows)) if np.isnan(values).any() else values.argsort(kind="stable")
        rows = [rows[place] for place in order]
        found.append(ParameterSeries(f"p{number}", name, rows, values[order], rows.index(fiducial)))
    return found


def _varied_parameter(number: str, rows: list[int], parameters: Mapping[str, np.ndarray]) -> str:
    """IllustrisTNG's parameter of that number. Other suites number their own."""
    usual = _NUMBERED.get(number, number)
    changing = [n for n, values in parameters.items() if n != "seed" and np.ptp(values[rows]) > 0]
    if usual in changing or (usual in parameters and not changing):
        return usual
    return changing[0] if len(changing) == 1 else number


def find_series(
    parameter: str, series: list[ParameterSeries], amplitudes: Mapping[str, str]
) -> ParameterSeries:
    """By a parameter's name, alias or number, or by the amplitude that scales it."""
    if not isinstance(parameter, str):
        raise UsageError(f"Name the parameter, as in 'Omega0' or 'p1', not as {parameter!r}.")
    scaled = {amplitude.lower(): name for amplitude, name in amplitudes.items()}
    name = scaled.get(parameter.lower(), canonical_name(parameter)).lower()
    for one in series:
        if name in (one.number, one.name.lower()):
            return one
    held = [one.name for one in series]
    if name in _NUMBERED or name in map(str.lower, PARAMETERS):
        raise MissingDataError(
            f"No selected 1P run varies {parameter}. They vary: {listing(held, 16)}."
        )
    raise UsageError(unknown_name("parameter", parameter, [*held, *PARAMETERS]))
