"""Spectra in wider bins, which boxes of different sizes can share."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.ensemble.reduction import along
from camels_lake.errors import UsageError
from camels_lake.stats.bins import Bins, are_edges, bin_edges

_LABELS = {"k", "k_low", "k_high", "modes", "beyond_nyquist"}
_ROUNDING = 1e-9


def rebin(*spectra: xr.DataArray, bins: Bins = 20) -> Any:
    """Average spectra over wider bins of `k`, weighted by modes. Several give a tuple.

    `bins` are edges in h/Mpc, and an old bin goes whole to the new one that holds its mean k. Or it
    is the most bins to make, about even in log k, along the edges of the smallest box's bins and
    up to the lowest Nyquist frequency. All results have the same `k`, the geometric centres, so
    they divide. `k_mean` is the mean over each one's own modes. A bin without modes is NaN.
    Other dimensions and the units stay as they are, and a lazy spectrum stays lazy.
    """
    for power in spectra or [None]:
        if not isinstance(power, xr.DataArray) or "k" not in power.dims:
            raise UsageError(f"rebin takes spectra over `k`, not {type(power).__name__}.")
        if absent := _LABELS - set(power.coords):
            raise UsageError(f"rebin needs a spectrum's coordinates, but {min(absent)} is gone.")
    if are_edges(bins):
        edges = bin_edges("bins", bins)
        if edges[0] <= 0:
            raise UsageError(f"Bins of k start above 0, not at {edges[0]:g}.")
    else:
        limits.BINS.check("bins", bins)
        edges = _shared_edges(spectra, cast(int, bins))
    results = tuple(_rebinned(power.sortby("k"), edges) for power in spectra)
    return results if len(results) > 1 else results[0]


def _shared_edges(spectra: Sequence[xr.DataArray], bins: int) -> np.ndarray:
    step = max(float((power.k_high - power.k_low).max()) for power in spectra)
    low = max(float(power.k_low.min()) for power in spectra)
    high = min(
        power.k_high.values[~power.beyond_nyquist.values].max(initial=0) for power in spectra
    )
    first, last = np.ceil(low / step - _ROUNDING), np.floor(high / step + _ROUNDING)
    if last <= first:
        raise UsageError("These spectra share no range of k below their Nyquist frequencies.")
    return np.unique(np.geomspace(first, last, bins + 1).round()) * step


def _rebinned(power: xr.DataArray, edges: np.ndarray) -> xr.DataArray:
    k, modes = power.k.values, power.modes.values
    bounds = k.searchsorted(edges)
    spans = list(map(slice, bounds[:-1], bounds[1:]))
    totals = np.array([modes[span].sum() for span in spans])

    def averaged(values: np.ndarray) -> np.ndarray:
        sums = np.stack([(values[..., span] * modes[span]).sum(axis=-1) for span in spans], axis=-1)
        return sums / np.where(totals, totals, np.nan)

    result = along(averaged, power, "k", "k", len(spans))
    return result.transpose(*power.dims).assign_coords(
        k=("k", np.sqrt(edges[:-1] * edges[1:]), power.k.attrs),
        k_low=("k", edges[:-1], power.k_low.attrs),
        k_high=("k", edges[1:], power.k_high.attrs),
        k_mean=("k", averaged(k), power.k.attrs | {"long_name": "mean wavenumber of the modes"}),
        modes=("k", totals, power.modes.attrs),
        beyond_nyquist=("k", [power.beyond_nyquist.values[span].any() for span in spans]),
    )
