"""The xarray steps that the summaries share: reducing a dimension lazily, and relabelling."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.stats.arrays import nan_percentiles

ArrayOrDataset = TypeVar("ArrayOrDataset", xr.DataArray, xr.Dataset)


def check_has_runs(result: object) -> None:
    """Raise a UsageError unless `result` is an xarray object over `run`, with the runs' sets."""
    if isinstance(result, xr.DataArray | xr.Dataset):
        if "run" in result.dims and {"run", "set"} <= set(result.coords):
            return
        actual = f"one over {tuple(result.dims)}"
    else:
        actual = type(result).__name__
    raise UsageError(f"Expected a result over `run`, with the runs' labels, not {actual}.")


def reduce_runs(
    result: ArrayOrDataset, summarise: Callable[[xr.DataArray], xr.DataArray]
) -> ArrayOrDataset:
    """Return `result` with `summarise` applied to each variable that lies along `run`.

    Coordinates along `run` are dropped, except that `redshift` becomes the runs' median.
    """
    of_runs = [name for name, coord in result.coords.items() if "run" in coord.dims]
    values = result.drop_vars(of_runs)
    if isinstance(values, xr.DataArray):
        summary = summarise(values).rename(result.name)
    else:
        summary = values.assign({n: summarise(v) for n, v in values.items() if "run" in v.dims})
    if "redshift" in of_runs:
        redshift = result.redshift.variable.transpose(..., "run")
        median = nan_percentiles(redshift.values, [50])[..., 0]
        summary = summary.assign_coords(redshift=(redshift.dims[:-1], median))
    return summary


def apply_along(
    function: Callable[[np.ndarray], np.ndarray],
    values: xr.DataArray,
    old_dim: str,
    new_dim: str,
    new_size: int,
) -> xr.DataArray:
    """Apply `function` along `old_dim`, which it turns into `new_dim`, keeping `values` lazy.

    `function` gets that dimension as the last axis, and returns floats with `new_size` there.
    """
    return xr.apply_ufunc(
        function,
        values,
        input_core_dims=[[old_dim]],
        output_core_dims=[[new_dim]],
        exclude_dims={old_dim},
        keep_attrs=True,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {new_dim: new_size}, "allow_rechunk": True},
    )


def label_summary(
    summary: xr.DataArray, original: xr.DataArray, prefix: str, unitless: bool
) -> xr.DataArray:
    """Return `summary` with the attributes of `original`, and `prefix` before its long name.

    If `unitless`, its units are "1".
    """
    attrs = dict(original.attrs)
    attrs["long_name"] = f"{prefix} {attrs.get('long_name', original.name or 'the result')}"
    if unitless:
        attrs["units"] = "1"
    return summary.drop_attrs(deep=False).assign_attrs(attrs)
