"""Which runs of the 1P set vary which parameter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from camels_lake.errors import MissingDataError, UsageError, listing, unknown_name
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import RELEASE, fiducial_names, parse_variation

_NUMBERED = {f"p{number}": name for number, name in enumerate(PARAMETERS, 1)}


class ParameterSeries(NamedTuple):
    """The 1P runs that vary one parameter, together with the fiducial run."""

    number: str  # such as p4
    name: str
    rows: list[int]  # indices into the list of runs, sorted by the parameter's value
    values: np.ndarray  # NaN where no table gave them
    fiducial: int  # the position of the fiducial run in `rows`


def one_parameter_series(
    runs: Sequence[str], parameters: Mapping[str, np.ndarray]
) -> list[ParameterSeries]:
    """Return a `ParameterSeries` for each parameter that some of the named runs vary.

    `parameters` maps each parameter's name to its value in each of the `runs`. Raises
    `MissingDataError` if the fiducial run is not among them.
    """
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
    series = []
    for number, step_of_row in sorted(steps.items()):
        rows = sorted(step_of_row, key=step_of_row.__getitem__)
        name = _varied_parameter(f"p{number}", rows, parameters)
        values = parameters[name][rows] if name in parameters else np.full(len(rows), np.nan)
        order = np.arange(len(rows)) if np.isnan(values).any() else values.argsort(kind="stable")
        rows = [rows[position] for position in order]
        series.append(
            ParameterSeries(f"p{number}", name, rows, values[order], rows.index(fiducial))
        )
    return series


def _varied_parameter(number: str, rows: list[int], parameters: Mapping[str, np.ndarray]) -> str:
    """Return the name of the parameter that a series such as "p4" varies across the given rows.

    That is IllustrisTNG's parameter of that number, unless the values show otherwise, since other
    suites number their own. If the values do not tell, `number` itself is returned.
    """
    tng_name = _NUMBERED.get(number, number)
    changing = [n for n, values in parameters.items() if n != "seed" and np.ptp(values[rows]) > 0]
    if tng_name in changing or (tng_name in parameters and not changing):
        return tng_name
    return changing[0] if len(changing) == 1 else number


def find_series(
    parameter: str, series: list[ParameterSeries], amplitudes: Mapping[str, str]
) -> ParameterSeries:
    """Return the series of a parameter, given its name, an alias, its number or its amplitude.

    `amplitudes` maps names such as "A_SN1" to the parameters that they scale. Raises
    `MissingDataError` for a known parameter that no series varies, and `UsageError` for an unknown
    one.
    """
    if not isinstance(parameter, str):
        raise UsageError(f"Name the parameter, as in 'Omega0' or 'p1', not as {parameter!r}.")
    by_amplitude = {amplitude.lower(): name for amplitude, name in amplitudes.items()}
    name = by_amplitude.get(parameter.lower(), canonical_name(parameter)).lower()
    for candidate in series:
        if name in (candidate.number, candidate.name.lower()):
            return candidate
    varied = [candidate.name for candidate in series]
    if name in _NUMBERED or name in map(str.lower, PARAMETERS):
        raise MissingDataError(
            f"No selected 1P run varies {parameter}. They vary: {listing(varied, 16)}."
        )
    raise UsageError(unknown_name("parameter", parameter, [*varied, *PARAMETERS]))
