"""Stacking the rows of a table in bins, with jackknife errors, and by velocity for kSZ."""

import functools
import operator
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError, check_units, is_positive, short_repr
from camels_lake.schema.products import ROW

KSZ, VELOCITY = "kSZ", "velocity"


def check_v_rms(v_rms: float | None, has_ksz: bool) -> None:
    """Raise a UsageError unless the option `v_rms` is None, or a speed for a kSZ stack."""
    if v_rms is None:
        return
    check_units("v_rms", v_rms)
    if not is_positive(v_rms):
        raise UsageError(f"v_rms is a positive number of km/s, not {short_repr(v_rms)}.")
    if not has_ksz:
        raise UsageError(f'v_rms= has no effect without the field "{KSZ}". Leave it out.')


def bin_numbers(x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the bin of each value, which includes its lower edge; -1 outside, and for NaN."""
    numbers = edges.searchsorted(x, "right") - 1
    return np.where(numbers < len(edges) - 1, numbers, -1)


def _slopes(
    values: np.ndarray, weights: np.ndarray, numbers: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `sum(values * weights) / sum(weights**2)` in each bin, and its jackknife error.

    With weights of 1, they are the mean and its standard error. Rows lie along the last axis, which
    the bins replace. `numbers` has the bin of each row. NaN is skipped.
    """
    slopes, errors = np.full((2, *values.shape[:-1], bins), np.nan)
    weights, numbers = weights.ravel(), numbers.ravel()
    for number in np.unique(numbers[numbers >= 0]):
        rows = np.flatnonzero(numbers == number)
        products = values[..., rows].astype(float) * weights[rows]
        is_known = ~np.isnan(products)
        products, squares = (np.where(is_known, a, 0) for a in (products, weights[rows] ** 2))
        top, bottom, count = (a.sum(axis=-1, keepdims=True) for a in (products, squares, is_known))
        with np.errstate(invalid="ignore", divide="ignore"):
            slope = top / bottom
            # The change from leaving out each row, which is 0 for one that is not known.
            shifts = (slope * squares - products) / (bottom - squares)
            mean_shift = shifts.sum(axis=-1, keepdims=True) / count
            spread = (is_known * (shifts - mean_shift) ** 2).sum(axis=-1, keepdims=True)
            error = np.where(count > 1, np.sqrt(spread * (count - 1) / count), np.nan)
        slopes[..., number], errors[..., number] = slope[..., 0], error[..., 0]
    return slopes, errors


def _counts(numbers: np.ndarray, bins: int) -> np.ndarray:
    """Return the number of rows in each bin."""
    return np.bincount(numbers[numbers >= 0], minlength=bins)


def _reduce_rows(function: Any, arrays: list[xr.Variable], dim: str, bins: int, dtypes: Any) -> Any:
    """Call `function(*arrays, bins)`, which turns their last axis `row` into `dim`, lazily."""
    # Each bin may need any of the rows.
    whole = [array.chunk({ROW: -1}) if array.chunks else array for array in arrays]
    return xr.apply_ufunc(
        function,
        *whole,
        kwargs={"bins": bins},
        input_core_dims=[[ROW]] * len(arrays),
        output_core_dims=[[dim]] * len(dtypes),
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=dtypes,
        dask_gufunc_kwargs={"output_sizes": {dim: bins}},
    )


def stack_rows(
    fields: dict[str, xr.Variable],
    numbers: xr.Variable,
    velocities: xr.Variable | None,
    v_rms: float | None,
    dim: str,
    bins: int,
) -> dict[str, xr.Variable]:
    """Return the stack of each field and its error over (dim, ...), `counts`, and any `v_rms`.

    `numbers` has the bin of each row, or -1. "kSZ" needs the `velocities` along the line of sight.
    Rows in which every field is all NaN are not counted. Lazy variables stay lazy.
    """
    has_values = {
        name: field.notnull().any([dim for dim in field.dims if dim != ROW])
        for name, field in fields.items()
    }
    numbers = numbers.where(functools.reduce(operator.or_, has_values.values()), -1)
    ones, stacks = xr.ones_like(numbers, float), {}
    for name, field in fields.items():
        attrs = field.attrs | {"long_name": f"stacked {field.attrs.get('long_name', name)}"}
        if name == KSZ:
            assert velocities is not None
            velocities = velocities.astype(float).where(has_values[name])
            squares, _ = _reduce_rows(
                _slopes, [velocities**2, ones, numbers], dim, bins, [float] * 2
            )
            speed = squares**0.5 if v_rms is None else xr.full_like(squares, v_rms)
            label = {"long_name": "rms velocity along the line of sight", "units": "km/s"}
            stacks["v_rms"] = xr.Variable(dim, speed.data, label)
            slope, error = _reduce_rows(
                _slopes, [field, velocities, numbers], dim, bins, [float] * 2
            )
            value, error = slope * -speed, error * speed
            attrs["sign"] = "positive for gas that moves with its halo"
        else:
            value, error = _reduce_rows(_slopes, [field, ones, numbers], dim, bins, [float] * 2)
        error_attrs = attrs | {"long_name": f"error of {attrs['long_name']}"}
        for key, array, own in ((name, value, attrs), (f"{name}_error", error, error_attrs)):
            ordered = array.transpose(dim, ...)
            stacks[key] = xr.Variable(ordered.dims, ordered.data, own)
    counts = _reduce_rows(_counts, [numbers], dim, bins, [int])
    stacks["counts"] = xr.Variable(dim, counts.data, {"long_name": "number of halos", "units": "1"})
    return dict(sorted(stacks.items(), key=lambda item: item[0] == "v_rms"))
