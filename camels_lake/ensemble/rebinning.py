"""Averaging power spectra over wider bins, which boxes of different sizes can share."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.ensemble.reduction import apply_along
from camels_lake.errors import UsageError, check_units, refusing_unknown_options
from camels_lake.query.coordinates import label_variable
from camels_lake.query.joining.arrays import join_results
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.suite_parts import split_suites
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.stats.bins import Bins, are_edges, bin_edges

_SPECTRUM_COORDS = {"k", "k_low", "k_high", "modes", "beyond_nyquist"}
_ROUNDING = 1e-9


@refusing_unknown_options
@records_provenance
def rebin(*spectra: xr.DataArray | Sequence[xr.DataArray], bins: Bins = 20) -> Any:
    """Average power spectra over wider bins of k, weighting each old bin by its modes.

    All the results have the same bins, so spectra of boxes of different sizes can be divided. This
    reads no data if the spectra are lazy.

    Parameters
    ----------
    *spectra
        One or more results of `Lake.power_spectrum`, or ratios of them. Or one list of such
        results, from different volumes or suites, to get them back as one.
    bins
        The new edges in comoving h/Mpc; an old bin goes whole to the new one that contains its mean
        k. Or the greatest number of bins to make: they are then about even in log k, follow the
        edges of the smallest box's bins, and end at the lowest Nyquist frequency.

    Returns
    -------
    xarray.DataArray or tuple of xarray.DataArray
        A result for each spectrum, with the same dimensions and units, lazy if it was. `k` is each
        bin's geometric centre, and `k_mean` the mean wavenumber of that spectrum's own modes in it.
        A bin without modes is NaN. A list gives one result, over `volume` and, if they differ in
        that too, over `suite`.

    Examples
    --------
    >>> power = cl.open_lake("demo/lake").sel(set="CV", z=0).power_spectrum()
    >>> coarse = cl.ensemble.rebin(power, bins=[0.2, 1, 2, 4])
    >>> dict(coarse.sizes), coarse.units
    ({'run': 3, 'k': 3}, '(Mpc/h)^3')
    >>> parts = cl.open_lake("demo/lake").sel(set="CV", z=0).split()
    >>> cl.ensemble.rebin([part.power_spectrum() for part in parts], bins=4).dims
    ('volume', 'run', 'k')
    """
    if len(spectra) == 1 and isinstance(spectra[0], list | tuple):
        return _joined_volumes(_rebin_all(spectra[0], bins))
    results = _rebin_all(spectra, bins)
    return tuple(results) if len(results) > 1 else results[0]


def _joined_volumes(spectra: list[xr.DataArray]) -> xr.DataArray:
    """Return spectra with the same bins as one result over `volume`."""
    labelled = []
    for power in spectra:
        # A file of an earlier release, or a quotient of two suites, has them only as attributes.
        stated = {
            d: power.attrs[d] for d in LIST_DIMS if d not in power.coords and d in power.attrs
        }
        power = power.assign_coords({d: label_variable((), name) for d, name in stated.items()})
        is_scalar = "volume" in power.coords and not power["volume"].ndim
        labelled.append(power.expand_dims("volume") if is_scalar else power)
    joined = join_results(labelled)
    return joined.transpose(*(dim for dim in LIST_DIMS if dim in joined.dims), ...)


def _rebin_all(spectra: Sequence[Any], bins: Bins) -> list[xr.DataArray]:
    """Check the arguments of `rebin`, and return each spectrum in the new bins."""
    if not spectra:
        raise UsageError("rebin takes spectra over `k`, but was given none.")
    for power in spectra:
        if not isinstance(power, xr.DataArray) or "k" not in power.dims:
            over = f" over {power.dims}" if isinstance(power, xr.DataArray) else ""
            raise UsageError(f"rebin takes spectra over `k`, not {type(power).__name__}{over}.")
        if power.k.attrs.get("units") == "s/km":
            raise UsageError(
                "rebin takes spectra in h/Mpc. Flux power spectra have the same bins in all boxes: "
                "choose them with bins= of flux_power_spectrum."
            )
        if absent := _SPECTRUM_COORDS - set(power.coords):
            raise UsageError(f"rebin needs a spectrum's coordinates, but {min(absent)} is gone.")
    if are_edges(bins):
        check_units("bins", bins, spectra[0].k.attrs.get("units"))
        edges = bin_edges("bins", bins)
        if edges[0] <= 0:
            raise UsageError(f"Bins of k start above 0, not at {edges[0]:g}.")
    else:
        limits.BINS.check("bins", bins)
        edges = _shared_edges([p for power in spectra for p in _by_modes(power)], cast(int, bins))
    return [
        join_results([_rebin_spectrum(part.sortby("k"), edges) for part in _by_modes(power)])
        if power.modes.ndim > 1
        else _rebin_spectrum(power.sortby("k"), edges)
        for power in spectra
    ]


def _by_modes(power: xr.DataArray) -> list[xr.DataArray]:
    """Return a spectrum, or its suites and volumes if it was rebinned and their modes differ."""
    if power.modes.ndim == 1:
        return [power]
    return [part for part in split_suites(power) if part.modes.notnull().all()]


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
