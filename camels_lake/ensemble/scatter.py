"""The scatter of a result among the runs of a set: percentile bands and cosmic variance."""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
    UsageError,
    check_count,
    check_flags,
    refusing_unknown_options,
)
from camels_lake.query.coordinates import label_variable
from camels_lake.query.suite_parts import suite_and_volume
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles
from camels_lake.stats.bins import checked_increasing


@refusing_unknown_options
@records_provenance
def bands(result: ArrayOrDataset, *, percentiles: Sequence[float] = (16, 84)) -> ArrayOrDataset:
    """Take the median and two percentiles of a result over the runs of each set.

    Each suite and volume is summarised by itself, also in a table or in results that you have
    concatenated. NaN, such as an empty bin or a gap, is ignored. This reads no data if the result
    is lazy.

    Parameters
    ----------
    result
        A result over `run`. A table over `row`, such as the profiles of halos, is summarised over
        all the rows of each set instead.
    percentiles
        The lower and upper percentiles, from 0 to 100 and on either side of 50.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The summary in the result's units, with `set` and `band` in place of `run`. `band` is
        "lower", "median" or "upper". The coordinate `n_runs` counts each set's runs, `n_rows`
        counts a table's rows, and `redshift` is the runs' median. Several suites or volumes give
        the dimensions `suite` and `volume`, and a set that one of them lacks is NaN.

    See Also
    --------
    camels_lake.plot.bands : Draw the result.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set=["CV", "SB35"], z=0).power_spectrum()
    >>> summary = cl.ensemble.bands(power)
    >>> summary.dims, summary.n_runs.values.tolist()
    (('set', 'band', 'k'), [3, 4])
    """
    is_table = ROW in getattr(result, "dims", ()) and "run" in result.coords
    if is_table and not result.sizes[ROW]:
        raise MissingDataError("The table has no rows: nothing met its condition.")
    labelled = result.swap_dims({ROW: "run"}) if is_table else result
    check_has_runs(labelled)
    lower, upper = checked_increasing("percentiles", percentiles, 2, 2)
    if not 0 <= lower <= 50 <= upper <= 100:
        raise UsageError(
            f"A band's percentiles lie on either side of 50, from 0 to 100, not {percentiles!r}."
        )
    summary = map_suites(labelled, partial(_bands_of_part, lower, upper, is_table))
    if summary is None:
        raise MissingDataError("The result has no runs to summarise.")
    return summary


def _bands_of_part(lower: float, upper: float, is_table: bool, result: Any) -> Any:
    """Return the bands of one suite and volume, or None if it has no runs.

    The rows of a table must lie along `run`.
    """
    result = result if is_table else own_runs(result)
    sets = result["set"].values
    if not sets.size:
        return None
    rows_of_set = {name: np.flatnonzero(sets == name) for name in dict.fromkeys(sets.tolist())}

    def take_percentiles(values: np.ndarray) -> np.ndarray:
        """Replace the last axis by the lower percentile, median and upper one, skipping NaN."""
        return nan_percentiles(values, (lower, 50, upper))

    def summarise(values: xr.DataArray) -> xr.DataArray:
        """Return the three percentiles of one variable, over (set, band, ...)."""
        of_sets = [
            apply_along(take_percentiles, values.isel(run=rows), "run", "band", 3)
            for rows in rows_of_set.values()
        ]
        return xr.concat(of_sets, "set").transpose("set", "band", ...)

    summary = reduce_runs(result, summarise).assign_attrs(band_percentiles=[lower, upper])
    if is_table:
        summary = summary.assign_coords(n_rows=("set", list(map(len, rows_of_set.values()))))
    runs = result["run"].values
    return summary.assign_coords(
        set=label_variable("set", list(rows_of_set)),
        band=label_variable("band", ["lower", "median", "upper"]),
        n_runs=("set", [len(set(runs[rows])) for rows in rows_of_set.values()]),
    )


@refusing_unknown_options
@records_provenance
def cosmic_variance(
    result: ArrayOrDataset, *, relative: bool = False, ddof: int = 1
) -> ArrayOrDataset:
    """Take the standard deviation of a result over the CV runs, which differ only in their seeds.

    Each suite and volume is taken by itself. Runs of other sets, and NaN, are ignored. This reads
    no data if the result is lazy.

    Parameters
    ----------
    result
        A result over `run` that includes at least two CV runs.
    relative
        Whether to divide by the absolute value of the runs' mean.
    ddof
        0 or 1. The sum of squares is divided by the number of runs less this.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The standard deviation, without the dimension `run`. It is in the result's units, or
        unitless if `relative`. A bin that fewer than two runs fill is NaN, and so is a suite or
        volume without CV runs.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="CV", z=0).power_spectrum()
    >>> scatter = cl.ensemble.cosmic_variance(power, relative=True)
    >>> scatter.dims, scatter.units
    (('k',), '1')
    """
    check_has_runs(result)
    check_flags({"relative": relative}, "relative")
    check_count("ddof", ddof, 0, 1)
    scatter = map_suites(result, partial(_variance_of_part, relative, ddof))
    if scatter is None:
        raise MissingDataError("Cosmic variance takes two CV runs or more; there are 0.")
    return scatter


def _variance_of_part(relative: bool, ddof: int, result: Any) -> Any:
    """Return the cosmic variance of one suite and volume, or None if it has no CV runs."""
    result = own_runs(result)
    rows = np.flatnonzero(result["set"].values == "CV")
    if not len(rows):
        return None
    if len(rows) < 2:
        holder = " ".join(suite_and_volume(result)).strip() or "the result"
        raise MissingDataError(f"Cosmic variance takes two CV runs or more; {holder} has 1.")

    def summarise(values: xr.DataArray) -> xr.DataArray:
        """Return the labelled standard deviation of one variable over `run`.

        With `relative` it is divided by the absolute mean. It is NaN where fewer than two runs have
        a value.
        """
        # This is written out because NumPy's nanstd warns of every bin that no run fills.
        count, doubles = values.count("run"), values.astype(np.float64)
        count = count.where(count > 1)
        mean = doubles.sum("run") / count
        std = (((doubles - mean) ** 2).sum("run") / (count - ddof)) ** 0.5
        if relative:
            std = std / abs(mean.where(mean != 0))
        prefix = "relative scatter of" if relative else "scatter of"
        return label_summary(std, values, prefix, relative)

    scatter = reduce_runs(result.isel(run=rows), summarise)
    return scatter.assign_attrs(runs=f"CV: {len(rows)}", ddof=ddof)
