"""How a result changes with each parameter, from the runs of the 1P set."""

from typing import Literal

import numpy as np
import xarray as xr

from camels_lake.ensemble.reduction import Stacked, along, check_stacked, described, over_runs
from camels_lake.errors import MissingDataError, check_choice, check_flags, listing
from camels_lake.query.coordinates import label_variable
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.variations import ParameterSeries, one_parameter_series

_OF_BOXES = ("redshift", "shot_noise")  # coordinates along `run` that are no parameters


def response(
    result: Stacked, *, relative: bool = False, method: Literal["local", "fit"] = "local"
) -> Stacked:
    """The derivative by each parameter that the 1P runs vary, along `parameter` in place of `run`.

    It is by ln p where the coordinate `log` is true, and otherwise by p; `span` is the width of the
    suite's range in the same measure. `relative` gives the derivative of the result's logarithm.
    "local" is the slope, at the fiducial value, of the parabola through that run and its two
    neighbours. "fit" is that of the least-squares line through all. NaN in a run used gives NaN.
    Its `units` are the result's, per unit of p or of ln p. Only the runs used are computed.
    """
    check_stacked(result)
    check_flags({"relative": relative}, "relative")
    check_choice("method", method, ("local", "fit"))
    runs = result["run"].values.tolist()
    of_runs = {str(n): c for n, c in result.coords.items() if c.dims == ("run",)}
    parameters = {
        n: c.values for n, c in of_runs.items() if c.dtype.kind == "f" and n not in _OF_BOXES
    }
    series = one_parameter_series(runs, parameters)
    if not series:
        raise MissingDataError(f"None of these runs varies one parameter: {listing(runs)}.")
    stencils = [_stencil(one, method) for one in series]
    # Only these are computed: in each series, the local slope leaves two snapshots unread.
    needed = np.unique(np.concatenate([rows for rows, _ in stencils]))
    terms = [(needed.searchsorted(rows), weights) for rows, weights in stencils]

    def slopes_of(values: np.ndarray) -> np.ndarray:
        doubles = values.astype(np.float64)
        if relative:
            doubles = np.log(np.where(doubles > 0, doubles, np.nan))
        with np.errstate(invalid="ignore"):
            return np.stack([(doubles[..., rows] * w).sum(axis=-1) for rows, w in terms], -1)

    def summarise(values: xr.DataArray) -> xr.DataArray:
        slopes = along(slopes_of, values.isel(run=needed), "run", "parameter", len(series))
        what = "response of ln" if relative else "response of"
        return described(slopes.transpose("parameter", ...), values, what, relative)

    known = [PARAMETERS.get(one.name) for one in series]
    spans = [np.ptp(np.log(p.range) if p.log else p.range) if p else np.nan for p in known]
    used = over_runs(result, summarise).assign_attrs(method=method)
    return used.assign_coords(
        parameter=label_variable("parameter", [one.name for one in series]),
        number=label_variable("parameter", [one.number for one in series]),
        log=("parameter", list(map(_is_log, series)), {"long_name": "is by the logarithm"}),
        span=("parameter", spans, {"long_name": "width of the parameter's range"}),
    )


def _is_log(series: ParameterSeries) -> bool:
    return series.name in PARAMETERS and PARAMETERS[series.name].log


def _stencil(series: ParameterSeries, method: str) -> tuple[list[int], np.ndarray]:
    """Runs, and the weights that sum their results to a slope. Steps are uneven, or on one side."""
    values, middle = series.values, series.fiducial
    if not (np.diff(values) > 0).all() or (_is_log(series) and values[0] <= 0):
        raise MissingDataError(
            f"The 1P runs of {series.name} have the values {listing(values)}, which give no slope. "
            "Ingest again with --parameters and the table of the 1P set."
        )
    measured = np.log(values) if _is_log(series) else values
    first = max(0, min(middle - 1, len(values) - 3))
    used = slice(first, first + 3) if method == "local" else slice(None)
    steps = (measured - measured[middle])[used]
    terms, scale = len(steps) if method == "local" else 2, np.abs(steps).max()
    weights = np.linalg.pinv(np.vander(steps / scale, terms, increasing=True))[1] / scale
    return series.rows[used], weights
