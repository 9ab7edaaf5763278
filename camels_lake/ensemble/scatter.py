"""The scatter of a result among the runs of a set: percentile bands and cosmic variance."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from camels_lake.ensemble.reduction import (
    ArrayOrDataset,
    apply_along,
    check_has_runs,
    label_summary,
    reduce_runs,
)
from camels_lake.errors import MissingDataError, UsageError, check_count, check_flags
from camels_lake.query.coordinates import label_variable
from camels_lake.results.provenance.attributes import records_provenance
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles
from camels_lake.stats.bins import checked_increasing


@records_provenance
def bands(result: ArrayOrDataset, *, percentiles: Sequence[float] = (16, 84)) -> ArrayOrDataset:
    """Take the median and two percentiles of a result over the runs of each set.

    NaN, such as an empty bin or a gap, is ignored. This reads no data if the result is lazy.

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
        counts a table's rows, and `redshift` is the runs' median.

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
    is_table = isinstance(result, xr.DataArray | xr.Dataset) and ROW in result.dims
    if is_table and "run" in result.coords:
        if not result.sizes[ROW]:
            raise MissingDataError("The table has no rows: nothing met its condition.")
        result = result.swap_dims({ROW: "run"})
    check_has_runs(result)
    lower, upper = checked_increasing("percentiles", percentiles, 2, 2)
    if not 0 <= lower <= 50 <= upper <= 100:
        raise UsageError(
            f"A band's percentiles lie on either side of 50, from 0 to 100, not {percentiles!r}."
        )
    sets = result["set"].values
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


@records_provenance
def cosmic_variance(
    result: ArrayOrDataset, *, relative: bool = False, ddof: int = 1
) -> ArrayOrDataset:
    """Take the standard deviation of a result over the CV runs, which differ only in their seeds.

    Runs of other sets, and NaN, are ignored. This reads no data if the result is lazy.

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
        unitless if `relative`. A bin that fewer than two runs fill is NaN.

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
    rows = np.flatnonzero(result["set"].values == "CV")
    if len(rows) < 2:
        raise MissingDataError(f"Cosmic variance takes two CV runs or more; there are {len(rows)}.")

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
