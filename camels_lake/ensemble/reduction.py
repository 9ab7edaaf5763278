"""The xarray steps that the summaries share: reducing a dimension lazily, and relabelling."""

from collections.abc import Callable
from typing import TypeVar

import cloudpickle
import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.suite_parts import has_run, run_numbers
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles

ArrayOrDataset = TypeVar("ArrayOrDataset", xr.DataArray, xr.Dataset)


def check_has_runs(result: object) -> None:
    """Raise a UsageError unless `result` is an xarray object over `run`, with the runs' sets."""
    actual_dims = getattr(result, "dims", ())
    if isinstance(result, xr.DataArray | xr.Dataset):
        if "run" in result.dims and {"run", "set"} <= set(result.coords):
            return
        actual = f"one over {tuple(result.dims)}"
    else:
        actual = type(result).__name__
    advice = " `cl.ensemble.per_run` makes one from a table." if ROW in actual_dims else ""
    raise UsageError(f"Expected a result over `run`, with the runs' labels, not {actual}.{advice}")


def own_runs(part: ArrayOrDataset) -> ArrayOrDataset:
    """Return the part of one suite and volume without the runs that only other ones have.

    Raises a UsageError if two different runs have one name, as when `xr.concat` has joined two
    suites and kept the labels of the first.
    """
    kept = has_run(part) & part["set"].notnull().values  # `xr.concat` fills in NaN for a set
    if not kept.all():
        part = part.isel(run=kept)
    names = part["run"].values
    _, first, same = np.unique(names, return_index=True, return_inverse=True)
    if len(first) < len(names):
        for name, values in run_numbers(part).items():
            if not np.array_equal(values, values[first[same]], equal_nan=True):
                raise UsageError(
                    f"This result has runs of one name that differ in {name}, and nothing says "
                    "which suite or volume each is from. Open the lake with suite=[...] or "
                    'volume=[...], or join results with xr.concat(results, "suite").'
                )
    return part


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


class _Picklable:
    """A nested function that `pickle` can save, so that the lazy results that call it can be."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._function, self.__name__ = function, function.__name__  # Dask names tasks after it

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._function(values)

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self._function)

    def __setstate__(self, state: bytes) -> None:
        self._function = cloudpickle.loads(state)
        self.__name__ = self._function.__name__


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
        _Picklable(function),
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
