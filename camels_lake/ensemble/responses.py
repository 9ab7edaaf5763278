"""The derivative of a result with respect to each parameter, from the runs of the 1P set."""

from functools import partial
from typing import Any, Literal

import numpy as np
import xarray as xr

from camels_lake.ensemble.each_suite import map_suites
from camels_lake.ensemble.reduction import (
    ArrayOrDataset,
    apply_along,
    check_has_runs,
    label_summary,
    own_runs,
    reduce_runs,
)
from camels_lake.errors import (
    MissingDataError,
    check_choice,
    check_flags,
    listing,
    refusing_unknown_options,
)
from camels_lake.query.coordinates import label_variable, suite_of_result
from camels_lake.query.suite_parts import run_numbers, split_suites
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.schema.parameters import Parameter
from camels_lake.schema.suites import RELEASE, known_parameters
from camels_lake.schema.variations import ParameterSeries, one_parameter_series


@refusing_unknown_options
@records_provenance
def response(
    result: ArrayOrDataset, *, relative: bool = False, method: Literal["local", "fit"] = "local"
) -> ArrayOrDataset:
    """Differentiate a result with respect to each parameter that its 1P runs vary.

    The derivative is by ln p for a parameter p that the suite samples in the logarithm, and
    otherwise by p. The runs' own values are used, so steps may be uneven or all on one side. This
    reads no data if the result is lazy, and only the runs that are used are ever computed.

    Parameters
    ----------
    result
        A result over `run` that includes the fiducial 1P run and variations of it.
    relative
        Whether to differentiate the logarithm of the result, which is NaN unless it is positive.
    method
        "local" takes the slope, at the fiducial value, of the parabola through that run and its two
        neighbours. "fit" takes the slope of the least-squares line through all runs of the series,
        which is less noisy but is an average over their range.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The derivatives, with `parameter` in place of `run`. They are in the result's units, or
        unitless if `relative`, per unit of p or ln p. The coordinate `log` says which, and `span`
        is the width of the suite's range in the same measure: multiply by it to compare
        parameters. NaN in a run that is used gives NaN. Each suite and volume is differentiated by
        its own parameters, and is NaN for those of the others.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="1P", z=0).power_spectrum()
    >>> slopes = cl.ensemble.response(power, relative=True)
    >>> slopes.dims, slopes.number.values.tolist()
    (('parameter', 'k'), ['p1', 'p3', 'p4'])
    """
    check_has_runs(result)
    check_flags({"relative": relative}, "relative")
    check_choice("method", method, ("local", "fit"))
    differentiate = partial(_response_of_part, relative, method)

    def if_varied(part: Any) -> Any:
        """Return the derivatives of one suite and volume, or None if it has no 1P runs."""
        part = own_runs(part)
        return differentiate(part) if RELEASE.one_parameter.set in part["set"].values else None

    derivatives = map_suites(result, if_varied)
    if derivatives is None:
        return differentiate(split_suites(result)[0])  # which says what it lacks
    return derivatives


def _response_of_part(relative: bool, method: str, result: Any) -> Any:
    """Return the derivatives of the result of one suite and volume."""
    runs = result["run"].values.tolist()
    suite = suite_of_result(result)
    all_series = one_parameter_series(runs, run_numbers(result, every=True), suite)
    if not all_series:
        raise MissingDataError(f"None of these runs varies one parameter: {listing(runs)}.")
    described = [known_parameters(suite).get(series.name) for series in all_series]
    logs = [parameter is not None and parameter.log for parameter in described]
    stencils = [_slope_stencil(*pair, method) for pair in zip(all_series, logs, strict=True)]
    # Only these runs are computed. Of a series of five, the local slope leaves two unread.
    needed = np.unique(np.concatenate([rows for rows, _ in stencils]))
    terms = [(needed.searchsorted(rows), weights) for rows, weights in stencils]

    def differentiate(values: np.ndarray) -> np.ndarray:
        """Turn values over (..., needed run) into slopes over (..., parameter).

        With `relative` they are slopes of the logarithm, and NaN unless the values are positive.
        """
        doubles = values.astype(np.float64)
        if relative:
            doubles = np.log(np.where(doubles > 0, doubles, np.nan))
        with np.errstate(invalid="ignore"):
            return np.stack([(doubles[..., rows] * w).sum(axis=-1) for rows, w in terms], -1)

    def summarise(values: xr.DataArray) -> xr.DataArray:
        """Return the labelled derivatives of one variable."""
        slopes = apply_along(differentiate, values.isel(run=needed), "run", "parameter", len(terms))
        prefix = "response of ln" if relative else "response of"
        return label_summary(slopes.transpose("parameter", ...), values, prefix, relative)

    derivatives = reduce_runs(result, summarise).assign_attrs(method=method)
    spans = list(map(_prior_width, described))
    return derivatives.assign_coords(
        parameter=label_variable(
            "parameter", [series.name for series in all_series], {"suite": suite}
        ),
        number=label_variable("parameter", [series.number for series in all_series]),
        log=("parameter", logs, {"long_name": "is by the logarithm"}),
        span=("parameter", spans, {"long_name": "width of the parameter's range"}),
    )


def _prior_width(parameter: Parameter | None) -> float:
    """Return the width of a parameter's range, in ln p if it is logarithmic, or NaN if unknown."""
    if parameter is None:
        return np.nan
    return np.ptp(np.log(parameter.range) if parameter.log else parameter.range)


def _slope_stencil(series: ParameterSeries, log: bool, method: str) -> tuple[list[int], np.ndarray]:
    """Return the rows of the runs to use, and the weights that sum their results to the slope.

    "local" gives the slope, at the fiducial run, of the parabola through it and its neighbours, and
    "fit" that of the least-squares line through all runs. With `log`, it is by ln p.
    Values that do not rise strictly, or have no logarithm, raise a MissingDataError.
    """
    values, fiducial = series.values, series.fiducial
    if not (np.diff(values) > 0).all() or (log and values[0] <= 0):
        raise MissingDataError(
            f"The 1P runs of {series.name} have the values {listing(values)}, which give no slope. "
            "Ingest again with --parameters and the table of the 1P set."
        )
    x = np.log(values) if log else values
    first = max(0, min(fiducial - 1, len(values) - 3))
    used = slice(first, first + 3) if method == "local" else slice(None)
    steps = (x - x[fiducial])[used]
    coefficient_count = len(steps) if method == "local" else 2
    scale = np.abs(steps).max()
    design = np.vander(steps / scale, coefficient_count, increasing=True)
    return series.rows[used], np.linalg.pinv(design)[1] / scale
