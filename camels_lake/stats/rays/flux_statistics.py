"""The mean, distribution and power spectrum of the transmitted flux of the Lyman-alpha forest."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.fft
import xarray as xr

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice
from camels_lake.results import statistic
from camels_lake.runtime.threads import thread_map
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.rays.choice import Rays
from camels_lake.stats.rays.hydrogen_absorption import row_blocks, velocity_extent
from camels_lake.stats.rays.lyman_alpha import ForestStatistic, mean_flux_of

_MEANS = {
    "mean_flux": "mean transmitted flux",
    "tau_eff": "effective optical depth",
    "tau_factor": "factor on the optical depths",
}
_K_LIMITS = 10**-2.6, 10**-0.6  # s/km


@dataclass(frozen=True, kw_only=True)
class _FluxStatistic(ForestStatistic):
    """A statistic of all spectra of a box together."""

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid, or asks for rays about halos."""
        if self.impact is not None:
            raise UsageError(
                "Statistics of the flux are of the whole box, so they take no impact=. For spectra "
                "about halos, use lyman_alpha."
            )
        super().__post_init__()

    def spectra(self, box: Box, rays: Rays) -> tuple[np.ndarray, float]:
        """Return the optical depths and their factor, or NaN for a box without gas."""
        if not box.count("gas"):
            return np.full((1, self.pixels), np.nan, np.float32), math.nan
        return super().spectra(box, rays)

    def checked_attrs(self, box: Box) -> dict[str, Any]:
        """Check the options against a box, and return the attributes of a result."""
        return self.attrs | {"sightlines": len(Rays(box, self, empty=True)), "pixels": self.pixels}


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class MeanFlux(_FluxStatistic):
    """Compute the mean transmitted flux of the Lyman-alpha forest.

    It is the mean of exp(-tau) over all pixels of `cl.stats.lyman_alpha`, and reads what that does.

    Parameters
    ----------
    {statistics.BOX}
    {sightlines.RAYS}
    {sightlines.KERNEL}
    {forest.SPECTRA}

    Returns
    -------
    xarray.Dataset
        Three dimensionless scalars. ``mean_flux`` is the mean, and ``tau_eff`` is minus its natural
        logarithm. ``tau_factor`` is the factor on the optical depths that the option `mean_flux`
        took, or 1 without it.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> scaled = cl.stats.mean_flux(box, count=50, mean_flux=0.9)
    >>> list(scaled), round(float(scaled.mean_flux), 4)
    (['mean_flux', 'tau_eff', 'tau_factor'], 0.9)
    """

    def template(self, box: Box) -> xr.Dataset:
        """Return a result with all its labels, and NaN for its values."""
        attrs = self.checked_attrs(box) | {"long_name": "mean Lyman-alpha flux"}
        variables = {
            name: xr.Variable((), np.nan, {"long_name": long_name, "units": "1"})
            for name, long_name in _MEANS.items()
        }
        return xr.Dataset(variables, attrs=attrs)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the gas, and return the three labelled numbers."""
        result = self.template(box)
        depths, factor = self.spectra(box, Rays(box, self))
        mean = mean_flux_of(depths)
        values = mean, abs(math.log(mean)) if mean else math.inf, factor
        return result.copy(data=dict(zip(_MEANS, values, strict=True)))


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class FluxPdf(_FluxStatistic):
    """Compute the probability density of the transmitted flux of the Lyman-alpha forest.

    It counts exp(-tau) in all pixels of `cl.stats.lyman_alpha`, and reads what that does.

    Parameters
    ----------
    {statistics.BOX}
    {sightlines.RAYS}
    {sightlines.KERNEL}
    {forest.SPECTRA}
    bins
        The number of equal bins of flux from 0 to 1, or their edges. Bins are closed below, and
        the last one is also closed above.

    Returns
    -------
    xarray.DataArray
        The share of all pixels in each bin, divided by its width. It is over ``flux``, the bin's
        centre, with the edges ``flux_low`` and ``flux_high``.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> dict(lake.apply(cl.stats.flux_pdf, count=50, bins=10).sizes)
    {'run': 3, 'flux': 10}
    """

    bins: Bins = 20

    @property
    def _edges(self) -> np.ndarray:
        """The edges of the bins of flux."""
        return bin_edges("bins", self.bins, (0, 1), log=False)

    def template(self, box: Box) -> xr.DataArray:
        """Return a distribution with all its labels, and NaN for its values."""
        coords = bin_labels("flux", self._edges, {"long_name": "transmitted flux", "units": "1"})
        attrs = {"long_name": "probability density of the flux", "units": "1"}
        return _empty_curve("flux_pdf", "flux", coords, attrs | self.checked_attrs(box))

    def compute(self, box: Box) -> xr.DataArray:
        """Read the gas, and return the labelled distribution."""
        result, edges = self.template(box), self._edges
        depths, factor = self.spectra(box, Rays(box, self))
        if math.isnan(factor):
            return result

        def count(block: slice) -> np.ndarray:
            """Return the histogram of some rays."""
            return np.histogram(np.exp(-depths[block]), edges)[0]

        counts = sum(thread_map(count, row_blocks(*depths.shape)))
        return result.copy(data=counts / depths.size / np.diff(edges))


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class FluxPowerSpectrum(_FluxStatistic):
    """Compute the 1D power spectrum of the transmitted flux of the Lyman-alpha forest.

    It is the rays' extent in km/s times the mean squared Fourier mode of F / mean(F) - 1, where F
    is exp(-tau) from `cl.stats.lyman_alpha`, and reads what that does. The mean is of all rays.

    Parameters
    ----------
    {statistics.BOX}
    {sightlines.RAYS}
    {sightlines.KERNEL}
    {forest.SPECTRA}
    bins
        The number of logarithmic bins of k from 0.0025 to 0.25 s/km, or their edges. A box's modes
        depend on its cosmology and redshift, so the power is interpolated linearly between them,
        and averaged over each bin. With "modes", every mode is returned instead.

    Returns
    -------
    xarray.DataArray
        The power in km/s over ``k``, a bin's centre in s/km, with the edges ``k_low`` and
        ``k_high``. It is NaN in a bin that reaches below the box's first mode or above its last.
        With ``bins="modes"`` it is over ``mode``, from 1, and ``k`` differs between boxes.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> power = lake.apply(cl.stats.flux_power_spectrum, count=50)
    >>> dict(power.sizes), power.units, power.k.units
    ({'run': 3, 'k': 20}, 'km/s', 's/km')
    """

    bins: Bins | Literal["modes"] = 20

    @property
    def _edges(self) -> np.ndarray | None:
        """The edges of the bins of k in s/km, or None for every mode."""
        if isinstance(self.bins, str):
            check_choice("named choice of bins", self.bins, ["modes"])
            return None
        edges = bin_edges("bins", self.bins, _K_LIMITS)
        if edges[0] <= 0:
            raise UsageError(
                f"The edges in bins= are wavenumbers above 0 in s/km, but one is {edges[0]:g}. "
                "Give the values themselves, and not their logarithms."
            )
        return edges

    def template(self, box: Box) -> xr.DataArray:
        """Return a spectrum with the labels that all boxes share, and NaN for the rest."""
        attrs = {"long_name": "flux power", "units": "km/s"} | self.checked_attrs(box)
        k_attrs = {"long_name": "wavenumber", "units": "s/km"}
        if (edges := self._edges) is not None:
            return _empty_curve("flux_power", "k", bin_labels("k", edges, k_attrs), attrs)
        modes = np.arange(1, self.pixels // 2 + 1)
        coords = {
            "mode": ("mode", modes, {"long_name": "waves across the box", "units": "1"}),
            "k": ("mode", np.full(len(modes), np.nan), k_attrs),
        }
        return _empty_curve("flux_power", "mode", coords, attrs)

    def compute(self, box: Box) -> xr.DataArray:
        """Read the gas, and return the labelled spectrum."""
        result, edges, extent = self.template(box), self._edges, velocity_extent(box)
        power = extent * _mode_power(self.spectra(box, Rays(box, self))[0])
        k = np.arange(1, len(power) + 1) * (2 * np.pi / extent)
        if edges is None:
            return result.copy(data=power).assign_coords(k=result.k.variable.copy(data=k))
        return result.copy(data=_bin_means(k, power, edges))


def _empty_curve(
    name: str, dim: str, coords: dict[str, Any], attrs: dict[str, Any]
) -> xr.DataArray:
    """Return NaN over one dimension, whose coordinate is a tuple (dim, values, attrs)."""
    return xr.DataArray(np.full(len(coords[dim][1]), np.nan), coords, dim, name, attrs)


def _mode_power(depths: np.ndarray) -> np.ndarray:
    """Return the mean squared Fourier mode of F / mean(F) - 1, from the first mode on."""

    def sums(block: slice) -> np.ndarray:
        """Return the sum over some rays of their mean flux, and then of each mode's square."""
        flux = np.exp(-depths[block], dtype=float)
        modes = scipy.fft.rfft(flux, norm="forward", overwrite_x=True)
        total = (modes.real**2 + modes.imag**2).sum(axis=0)
        total[0] = modes[:, 0].real.sum()
        return total

    means = np.sum(list(thread_map(sums, row_blocks(*depths.shape))), axis=0) / len(depths)
    with np.errstate(invalid="ignore", divide="ignore"):  # if no light gets through
        return means[1:] / means[0] ** 2


def _bin_means(k: np.ndarray, power: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the mean in each bin of the line through the points, or NaN where that ends."""
    means = np.full(len(edges) - 1, np.nan)
    for index in np.flatnonzero((edges[:-1] >= k[0]) & (edges[1:] <= k[-1])):
        low, high = edges[index : index + 2]
        nodes = np.concatenate([[low], k[(k > low) & (k < high)], [high]])
        means[index] = np.trapezoid(np.interp(nodes, k, power), nodes) / (high - low)
    return means


mean_flux = statistic(MeanFlux, id="mean_flux", version=1)
flux_pdf = statistic(FluxPdf, id="flux_pdf", version=1)
flux_power_spectrum = statistic(FluxPowerSpectrum, id="flux_power_spectrum", version=1)
