"""What every summary over runs does with a result's variables and labels."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.stats.arrays import nan_percentiles

Stacked = TypeVar("Stacked", xr.DataArray, xr.Dataset)


def check_stacked(result: object) -> None:
    dims = tuple(result.dims) if isinstance(result, xr.DataArray | xr.Dataset) else None
    if dims is None or "run" not in dims or not {"run", "set"} <= set(result.coords):  # type: ignore[attr-defined]
        found = type(result).__name__ if dims is None else f"one over {dims}"
        raise UsageError(f"Expected a result over `run`, with the runs' labels, not {found}.")


def over_runs(result: Stacked, summarise: Callable[[xr.DataArray], xr.DataArray]) -> Stacked:
    """`summarise` each variable along `run`. The redshift that is left is the runs' median."""
    bare = result.drop_vars([name for name, c in result.coords.items() if "run" in c.dims])
    if isinstance(bare, xr.DataArray):
        summary = summarise(bare).rename(result.name)
    else:
        summary = bare.assign({n: summarise(v) for n, v in bare.items() if "run" in v.dims})
    if "redshift" in result.coords and "run" in result.redshift.dims:
        redshift = result.redshift.variable.transpose(..., "run")
        median = nan_percentiles(redshift.values, [50])[..., 0]
        summary = summary.assign_coords(redshift=(redshift.dims[:-1], median))
    return summary


def along(
    function: Callable[[np.ndarray], np.ndarray],
    values: xr.DataArray,
    old: str,
    new: str,
    size: int,
) -> xr.DataArray:
    """A function of the last axis, which turns the dimension `old` into `new`, lazily."""
    return xr.apply_ufunc(
        function,
        values,
        input_core_dims=[[old]],
        output_core_dims=[[new]],
        exclude_dims={old},
        keep_attrs=True,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {new: size}, "allow_rechunk": True},
    )


def described(values: xr.DataArray, like: xr.DataArray, what: str, unitless: bool) -> xr.DataArray:
    """With the attributes of `like`, as `what` of it."""
    long_name = f"{what} {like.attrs.get('long_name', like.name or 'the result')}"
    units = {"units": "1"} if unitless else {}
    return values.drop_attrs(deep=False).assign_attrs(like.attrs | {"long_name": long_name} | units)
