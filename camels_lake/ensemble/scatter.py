"""How results scatter within a set."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from camels_lake.ensemble.reduction import Stacked, along, check_stacked, described, over_runs
from camels_lake.errors import MissingDataError, UsageError, check_count, check_flags
from camels_lake.query.coordinates import label_variable
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles
from camels_lake.stats.bins import checked_increasing


def bands(result: Stacked, *, percentiles: Sequence[float] = (16, 84)) -> Stacked:
    """The median and two percentiles over the runs of each set, in the result's units.

    `run` gives way to `set` and `band`, which is "lower", "median" or "upper". NaN is passed over.
    The coordinate `n_runs` counts each set's runs. A table of halos is summarised over each
    set's rows instead, which `n_rows` counts. Lazy if the result is.
    """
    is_table = isinstance(result, xr.DataArray | xr.Dataset) and ROW in result.dims
    if is_table and "run" in result.coords:
        if not result.sizes[ROW]:
            raise MissingDataError("The table has no rows: nothing met its condition.")
        result = result.swap_dims({ROW: "run"})
    check_stacked(result)
    lower, upper = checked_increasing("percentiles", percentiles, 2, 2)
    if not 0 <= lower <= 50 <= upper <= 100:
        raise UsageError(f"A band lies around 50 and within 0 to 100, unlike {percentiles!r}.")
    sets = result["set"].values
    members = {name: np.flatnonzero(sets == name) for name in dict.fromkeys(sets.tolist())}

    def of_set(values: xr.DataArray) -> xr.DataArray:
        return along(partial(nan_percentiles, ranks=(lower, 50, upper)), values, "run", "band", 3)

    def summarise(values: xr.DataArray) -> xr.DataArray:
        parts = [of_set(values.isel(run=rows)) for rows in members.values()]
        return xr.concat(parts, "set").transpose("set", "band", ...)

    summary = over_runs(result, summarise).assign_attrs(band_percentiles=[lower, upper])
    if is_table:
        summary = summary.assign_coords(n_rows=("set", list(map(len, members.values()))))
    runs = result["run"].values
    return summary.assign_coords(
        set=label_variable("set", list(members)),
        band=label_variable("band", ["lower", "median", "upper"]),
        n_runs=("set", [len(set(runs[rows])) for rows in members.values()]),
    )


def cosmic_variance(result: Stacked, *, relative: bool = False, ddof: int = 1) -> Stacked:
    """The standard deviation over the CV runs, in the result's units or `relative` to their mean.

    NaN is passed over, and a bin that fewer than two runs fill is NaN. The sum of squares is
    divided by the number of runs less `ddof`. `run` is dropped. Lazy if the result is.
    """
    check_stacked(result)
    check_flags({"relative": relative}, "relative")
    check_count("ddof", ddof, 0, 1)
    rows = np.flatnonzero(result["set"].values == "CV")
    if len(rows) < 2:
        raise MissingDataError(f"Cosmic variance takes two CV runs or more; there are {len(rows)}.")

    def summarise(values: xr.DataArray) -> xr.DataArray:
        # Written out, since NumPy warns of every bin that no run fills.
        count, doubles = values.count("run"), values.astype(np.float64)
        count = count.where(count > 1)
        mean = doubles.sum("run") / count
        scatter = (((doubles - mean) ** 2).sum("run") / (count - ddof)) ** 0.5
        scatter = scatter / abs(mean.where(mean != 0)) if relative else scatter
        return described(
            scatter, values, "relative scatter of" if relative else "scatter of", relative
        )

    scatter = over_runs(result.isel(run=rows), summarise)
    return scatter.assign_attrs(runs=f"CV: {len(rows)}", ddof=ddof)
