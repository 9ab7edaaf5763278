"""Percentiles that pass over NaN."""

from collections.abc import Sequence

import numpy as np


def percentiles_of(values: np.ndarray, ranks: Sequence[float] | np.ndarray) -> np.ndarray:
    """As `numpy.nanpercentile` over the last axis, which the ranks replace.

    That one loops over the other axes in Python, warns where all are NaN, and fails on infinities.
    """
    if not values.shape[-1]:
        return np.full((*values.shape[:-1], len(ranks)), np.nan)
    ordered = np.sort(values.astype(np.float64, copy=False))
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=-1, keepdims=True) - 1, 0)
    places = last * np.asarray(ranks) / 100
    low, high = (
        np.take_along_axis(ordered, f(places).astype(int), -1) for f in (np.floor, np.ceil)
    )
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(low), low, low + (high - low) * (places % 1))
