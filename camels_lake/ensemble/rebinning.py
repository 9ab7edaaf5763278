"""Averaging power spectra over wider bins, which boxes of different sizes can share."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.ensemble.reduction import apply_along
from camels_lake.errors import UsageError
from camels_lake.results.provenance.attributes import records_provenance
from camels_lake.stats.bins import Bins, are_edges, bin_edges

_SPECTRUM_COORDS = {"k", "k_low", "k_high", "modes", "beyond_nyquist"}
_ROUNDING = 1e-9


@records_provenance
def rebin(*spectra: xr.DataArray, bins: Bins = 20) -> Any:
    """Average power spectra over wider bins of k, weighting each old bin by its modes.

    All the results have the same bins, so spectra of boxes of different sizes can be divided. This
    reads no data if the spectra are lazy.

    Parameters
    ----------
    *spectra
        One or more results of `Lake.power_spectrum`, or ratios of them.
    bins
        The new edges in comoving h/Mpc; an old bin goes whole to the new one that contains its mean
        k. Or the greatest number of bins to make: they are then about even in log k, follow the
        edges of the smallest box's bins, and end at the lowest Nyquist frequency.

    Returns
    -------
    xarray.DataArray or tuple of xarray.DataArray
        A result for each spectrum, with the same dimensions and units, lazy if it was. `k` is each
        bin's geometric centre, and `k_mean` the mean wavenumber of that spectrum's own modes in it.
        A bin without modes is NaN.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="CV", z=0).power_spectrum()
    >>> coarse = cl.ensemble.rebin(power, bins=[0.2, 1, 2, 4])
    >>> dict(coarse.sizes), coarse.units
    ({'run': 3, 'k': 3}, '(Mpc/h)^3')
    """
    if not spectra:
        raise UsageError("rebin takes spectra over `k`, but was given none.")
    for power in spectra:
        if not isinstance(power, xr.DataArray) or "k" not in power.dims:
            raise UsageError(f"rebin takes spectra over `k`, not {type(power).__name__}.")
        if absent := _SPECTRUM_COORDS - set(power.coords):
            raise UsageError(f"rebin needs a spectrum's coordinates, but {min(absent)} is gone.")
    if are_edges(bins):
        edges = bin_edges("bins", bins)
        if edges[0] <= 0:
            raise UsageError(f"Bins of k start above 0, not at {edges[0]:g}.")
    else:
        limits.BINS.check("bins", bins)
        edges = _shared_edges(spectra, cast(int, bins))
    results = tuple(_rebin_spectrum(power.sortby("k"), edges) for power in spectra)
    return results if len(results) > 1 else results[0]


def _shared_edges(spectra: Sequence[xr.DataArray], bin_count: int) -> np.ndarray:
    """Return the edges of up to `bin_count` bins, about even in log k, that all spectra resolve.

    Each edge is a multiple of the widest old bin, which is that of the smallest box. The edges are
    in h/Mpc, and end at or below the lowest Nyquist frequency. Spectra that share no such range
    raise a UsageError.
    """
    step = max(float((power.k_high - power.k_low).max()) for power in spectra)
    low = max(float(power.k_low.min()) for power in spectra)
    high = min(
        power.k_high.values[~power.beyond_nyquist.values].max(initial=0) for power in spectra
    )
    first, last = np.ceil(low / step - _ROUNDING), np.floor(high / step + _ROUNDING)
    if last <= first:
        raise UsageError("These spectra share no range of k below their Nyquist frequencies.")
    return np.unique(np.geomspace(first, last, bin_count + 1).round()) * step


def _rebin_spectrum(power: xr.DataArray, edges: np.ndarray) -> xr.DataArray:
    """Return a spectrum's mode-weighted mean in each bin between `edges`, with new coordinates.

    `power` must already be sorted by k. A bin without modes is NaN.
    """
    k, modes = power.k.values, power.modes.values
    bounds = k.searchsorted(edges)
    spans = list(map(slice, bounds[:-1], bounds[1:]))
    new_modes = np.array([modes[span].sum() for span in spans])

    def average(values: np.ndarray) -> np.ndarray:
        """Return the mode-weighted mean in each new bin, along the last axis."""
        sums = np.stack([(values[..., span] * modes[span]).sum(axis=-1) for span in spans], axis=-1)
        return sums / np.where(new_modes, new_modes, np.nan)

    result = apply_along(average, power, "k", "k", len(spans))
    return result.transpose(*power.dims).assign_coords(
        k=("k", np.sqrt(edges[:-1] * edges[1:]), power.k.attrs),
        k_low=("k", edges[:-1], power.k_low.attrs),
        k_high=("k", edges[1:], power.k_high.attrs),
        k_mean=("k", average(k), power.k.attrs | {"long_name": "mean wavenumber of the modes"}),
        modes=("k", new_modes, power.modes.attrs),
        beyond_nyquist=("k", [power.beyond_nyquist.values[span].any() for span in spans]),
    )
