"""Array helpers for statistics: casts for kernels, dot products, and percentiles that skip NaN."""

from collections.abc import Sequence

import numpy as np


def as_floats(values: np.ndarray) -> np.ndarray:
    """Return the values as contiguous float32 or float64, the types that kernels are built for."""
    return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """Return the dot product of two vectors in double precision, without starting BLAS threads."""
    return float(np.einsum("i,i", first, second, dtype=float, casting="unsafe"))


def nan_percentiles(values: np.ndarray, ranks: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return percentiles over the last axis, skipping NaN. The `ranks` (0 to 100) replace the axis.

    `numpy.nanpercentile` is not used because it loops over the other axes in Python, warns where
    all values are NaN, and fails on infinities.
    """
    if not values.shape[-1]:
        return np.full((*values.shape[:-1], len(ranks)), np.nan)
    ordered = np.sort(values.astype(np.float64, copy=False))
    starts = np.arange(0, ordered.size, ordered.shape[-1]).reshape(ordered.shape[:-1])
    counts = (~np.isnan(ordered)).sum(axis=-1)
    return percentiles_of_segments(ordered.ravel(), starts, counts, ranks)


def percentiles_of_segments(
    ordered: np.ndarray, starts: np.ndarray, counts: np.ndarray, ranks: Sequence[float] | np.ndarray
) -> np.ndarray:
    """Return the percentiles of each sorted segment `ordered[start : start + count]` of an array.

    The result has the shape of `starts`, and a last axis for the `ranks`. An empty segment gives
    NaN.
    """
    positions = np.maximum(counts - 1, 0)[..., None] * np.asarray(ranks) / 100
    padded = np.append(ordered, np.nan)  # empty segments point at this NaN
    firsts = np.where(counts, starts, len(ordered))[..., None]
    low = padded[firsts + np.floor(positions).astype(int)]
    high = padded[firsts + np.ceil(positions).astype(int)]
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(low), low, low + (high - low) * (positions % 1))
