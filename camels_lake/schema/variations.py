"""Which runs of the 1P set vary which parameter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from camels_lake.errors import MissingDataError, UsageError, listing, unknown_name
from camels_lake.schema.parameters import PARAMETERS, SUITE_PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    RELEASE,
    describe_suite,
    fiducial_names,
    hydro_name,
    known_parameters,
    parse_variation,
)


class ParameterSeries(NamedTuple):
    """The 1P runs that vary one parameter, together with the fiducial run."""

    number: str  # such as p4
    name: str
    rows: list[int]  # indices into the list of runs, sorted by the parameter's value
    values: np.ndarray  # NaN where no table gave them
    fiducial: int  # the position of the fiducial run in `rows`


def _numbered_parameters(suite: str) -> dict[str, str]:
    """Return the names of a suite's parameters by number, such as "p4"; or else IllustrisTNG's."""
    parameters = SUITE_PARAMETERS.get(hydro_name(suite), PARAMETERS.values())
    return {f"p{number}": parameter.name for number, parameter in enumerate(parameters, 1)}


def one_parameter_series(
    runs: Sequence[str], parameters: Mapping[str, np.ndarray], suite: str
) -> list[ParameterSeries]:
    """Return a `ParameterSeries` for each parameter that some named runs of a suite vary.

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
        name = _varied_parameter(f"p{number}", rows, parameters, suite)
        values = parameters[name][rows] if name in parameters else np.full(len(rows), np.nan)
        order = np.arange(len(rows)) if np.isnan(values).any() else values.argsort(kind="stable")
        rows = [rows[position] for position in order]
        series.append(
            ParameterSeries(f"p{number}", name, rows, values[order], rows.index(fiducial))
        )
    return series


def _varied_parameter(
    number: str, rows: list[int], parameters: Mapping[str, np.ndarray], suite: str
) -> str:
    """Return the name of the parameter that a series such as "p4" varies across the given rows.

    That is the suite's parameter of that number, unless the values show otherwise, as they may in
    the user's own suite. If the values do not tell, `number` itself is returned.
    """
    expected = _numbered_parameters(suite).get(number, number)
    changing = [n for n, values in parameters.items() if n != "seed" and np.ptp(values[rows]) > 0]
    if expected in changing or (expected in parameters and not changing):
        return expected
    return changing[0] if len(changing) == 1 else number


def find_series(parameter: str, series: list[ParameterSeries], suite: str) -> ParameterSeries:
    """Return the series of a parameter, given its name, an alias, its number or its amplitude.

    Raises `MissingDataError` for a parameter of the suite that no series varies, and `UsageError`
    for an unknown one.
    """
    if not isinstance(parameter, str):
        raise UsageError(f"Name the parameter, as in 'Omega0' or 'p1', not as {parameter!r}.")
    names = {canonical_name(parameter).lower()}
    for pair in describe_suite(suite).amplitudes.items():  # A table may give either of the two.
        if not names.isdisjoint(map(str.lower, pair)):
            names.update(map(str.lower, pair))
    for candidate in series:
        if names & {candidate.number, candidate.name.lower()}:
            return candidate
    varied, known = [candidate.name for candidate in series], known_parameters(suite)
    if names & {*_numbered_parameters(suite), *map(str.lower, known)}:
        raise MissingDataError(
            f"No selected 1P run varies {parameter}. They vary: {listing(varied, 16)}."
        )
    raise UsageError(unknown_name("parameter", parameter, list(dict.fromkeys([*varied, *known]))))
