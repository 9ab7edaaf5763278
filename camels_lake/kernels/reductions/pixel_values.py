"""The histogram and the range of the values of many maps or grids."""

import math
from typing import Any

import numpy as np

from camels_lake.kernels.mesh_batches import Index, batch_length, batches, for_any_thread, on_host
from camels_lake.kernels.reductions.histograms import (
    SLOT_ABOVE,
    SLOT_BELOW,
    SLOT_NAN,
    BinLookup,
    count_in_slots,
)
from camels_lake.runtime.threads import thread_map


def _parts(shape: tuple[int, ...], ndim: int) -> list[Index]:
    """Return the indices of batches of whole meshes, or of the rows of meshes too large for one."""
    return batches(shape[: 1 - ndim], batch_length(math.prod(shape[1 - ndim :])))


def shares_in_bins(meshes: Any, ndim: int, lookup: BinLookup) -> np.ndarray:
    """Return the share of each mesh's values in each bin, over (..., bin).

    NaN is left out of the total, so a mesh that has nothing else gives NaN.
    """
    meshes, leading = for_any_thread(meshes, meshes.shape), meshes.ndim - ndim
    counts = np.zeros((*meshes.shape[:leading], len(lookup.ends)), np.int64)

    def count(index: Index) -> np.ndarray:
        """Return the counts of each mesh that a part of the array has values of."""
        own = np.zeros_like(counts[index[:leading]])
        rows = own.reshape(-1, own.shape[-1])
        with on_host(meshes[index]) as values:
            count_in_slots(values.reshape(len(rows), -1), lookup, rows)
        return own

    parts = _parts(meshes.shape, ndim)
    for index, own in zip(parts, thread_map(count, parts), strict=True):
        counts[index[:leading]] += own
    totals = counts[..., :SLOT_NAN].sum(axis=-1, keepdims=True)
    return counts[..., SLOT_BELOW + 1 : SLOT_ABOVE] / np.where(totals, totals, np.nan)


def value_range(meshes: Any, ndim: int) -> tuple[float, float, float]:
    """Return the least, the least positive and the greatest of an array's finite values.

    Where there is none, the first two are infinity and the last is minus infinity.
    """
    meshes = for_any_thread(meshes, meshes.shape)

    def range_of(index: Index) -> list[float]:
        """Return the three values for one part of the array, the last with its sign changed."""
        with on_host(meshes[index]) as values:
            least, greatest = values.min(initial=np.inf), values.max(initial=-np.inf)
            if not np.isfinite([least, greatest]).all():
                values = values[np.isfinite(values)]
                least, greatest = values.min(initial=np.inf), values.max(initial=-np.inf)
            if least > 0:
                return [least, least, -greatest]
            return [least, np.where(values > 0, values, np.inf).min(initial=np.inf), -greatest]

    ranges = [[np.inf] * 3, *thread_map(range_of, _parts(meshes.shape, ndim))]
    least, least_positive, negated = np.min(ranges, axis=0).tolist()
    return least, least_positive, -negated
