"""Small helpers for handing blocks of values to kernels."""

from collections.abc import Sequence

import numpy as np


def floats(values: np.ndarray) -> np.ndarray:
    """The values in one of the two forms for which kernels are compiled: float32 or float64."""
    return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """In double precision, and without the threads of a linear-algebra library."""
    return float(np.einsum("i,i", first, second, dtype=float, casting="unsafe"))


def nan_percentiles(values: np.ndarray, ranks: Sequence[float] | np.ndarray) -> np.ndarray:
    """As `numpy.nanpercentile` over the last axis, which the ranks replace.

    That one loops over the other axes in Python, warns where all are NaN, and fails on infinities.
    """
    if not values.shape[-1]:
        return np.full((*values.shape[:-1], len(ranks)), np.nan)
    ordered = np.sort(values.astype(np.float64, copy=False))
    starts = np.arange(0, ordered.size, ordered.shape[-1]).reshape(ordered.shape[:-1])
    return of_sorted(ordered.ravel(), starts, (~np.isnan(ordered)).sum(axis=-1), ranks)


def of_sorted(
    ordered: np.ndarray, starts: np.ndarray, counts: np.ndarray, ranks: Sequence[float] | np.ndarray
) -> np.ndarray:
    """The same of many ascending stretches of one array. An empty one gives NaN."""
    places = np.maximum(counts - 1, 0)[..., None] * np.asarray(ranks) / 100
    padded = np.append(ordered, np.nan)
    firsts = np.where(counts, starts, len(ordered))[..., None]
    low, high = (padded[firsts + f(places).astype(int)] for f in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(low), low, low + (high - low) * (places % 1))
