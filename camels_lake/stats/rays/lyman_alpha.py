"""Lyman-alpha spectra, and the options that all statistics of the forest share."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.optimize import brentq

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_flags, check_unused, is_positive, short_repr
from camels_lake.kernels.sightlines.sph_kernels import TOP_HAT
from camels_lake.results import statistic
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.products import ROW
from camels_lake.stats.rays.choice import Rays, RayStatistic
from camels_lake.stats.rays.gas_kernels import VORONOI
from camels_lake.stats.rays.hydrogen_absorption import (
    HydrogenAbsorption,
    row_blocks,
    velocity_extent,
)
from camels_lake.stats.species import StarForming, check_star_forming

_MOST_LOG_SCALE = 40.0  # of the factor on the optical depths, which then still fit in float32


def mean_flux_of(depths: np.ndarray, factor: float = 1.0) -> float:
    """Return the mean of exp(-factor tau) over an array of optical depths over (ray, pixel)."""

    def total(block: slice) -> float:
        """Return the summed flux of some rays."""
        flux = depths[block] * np.float32(-factor)
        return float(np.exp(flux, out=flux).sum(axis=1).sum(dtype=float))

    return sum(thread_map(total, row_blocks(*depths.shape))) / depths.size


def _factor_for(depths: np.ndarray, target: float) -> float:
    """Return the factor on optical depths that gives a mean flux, or NaN if there is none."""
    tried: dict[float, float] = {}

    def excess(log_factor: float) -> float:
        """Return how far the mean flux lies above the target."""
        if log_factor not in tried:
            tried[log_factor] = mean_flux_of(depths, math.exp(log_factor)) - target
        return tried[log_factor]

    near, far = 0.0, math.copysign(_MOST_LOG_SCALE / 32, excess(0.0))
    while not excess(near) * excess(far) <= 0:
        if abs(far) >= _MOST_LOG_SCALE:
            return math.nan
        near, far = far, 2 * far
    return math.exp(brentq(excess, near, far, xtol=1e-7))


@dataclass(frozen=True, kw_only=True)
class ForestStatistic(RayStatistic):
    """The base of the statistics of Lyman-alpha spectra: their options, inputs and memory."""

    pixels: int = 2500
    mean_flux: float | None = None
    star_forming: StarForming = "neutral"
    like_fake_spectra: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError if an option of the spectra is invalid."""
        limits.VELOCITY_PIXELS.check("pixels", self.pixels)
        check_star_forming(self.star_forming)
        if self.mean_flux is not None and not (is_positive(self.mean_flux) and self.mean_flux < 1):
            raise UsageError(
                f"mean_flux lies between 0 and 1, so it cannot be {short_repr(self.mean_flux)}. "
                "For an effective optical depth, pass exp(-tau_eff)."
            )
        check_flags(vars(self), "like_fake_spectra")
        if self.like_fake_spectra and self.kernel not in (None, TOP_HAT, VORONOI):
            raise UsageError(
                f"like_fake_spectra=True takes the kernel {TOP_HAT!r} or {VORONOI!r}, not "
                f"{self.kernel!r}."
            )
        if self.impact is not None:
            check_unused(self, "mean_flux", "about halos, where the flux is not the cosmic mean")

    def absorption(self, box: Box, rays: Rays) -> HydrogenAbsorption:
        """Open the fields that give the spectra on some rays. Reads no particles."""
        return HydrogenAbsorption(
            box,
            rays,
            pixels=self.pixels,
            kernel=self.kernel,
            star_forming=self.star_forming,
            like_fake_spectra=self.like_fake_spectra,
        )

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self.absorption(box, Rays(box, self, empty=True))
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of the spectra, and of the gas and rays that are traced at once."""
        return self.absorption(box, Rays(box, self)).memory()

    def spectra(self, box: Box, rays: Rays) -> tuple[np.ndarray, float]:
        """Return the optical depths over (ray, pixel), and the factor that scaled them."""
        depths = self.absorption(box, rays).optical_depths()
        if self.mean_flux is None:
            return depths, 1.0
        factor = _factor_for(depths, self.mean_flux)
        depths *= np.float32(factor)
        return depths, factor

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that say how the spectra were made."""
        scaled = {} if self.mean_flux is None else {"scaled_to_mean_flux": self.mean_flux}
        return {"line": "HI 1215.67", "star_forming": self.star_forming} | scaled


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class LymanAlpha(ForestStatistic):
    """Compute the Lyman-alpha optical depth along rays through the whole periodic box.

    Each stretch of gas absorbs with a Voigt profile of its temperature, about the sum of the Hubble
    flow and its peculiar velocity. Reads the gas's positions, velocities, density, temperature and
    neutral hydrogen, in one pass.

    Parameters
    ----------
    {statistics.BOX}
    {sightlines.RAYS}
    {sightlines.KERNEL}
    {forest.SPECTRA}

    Returns
    -------
    xarray.DataArray
        The optical depth as float32 over ``(sightline, velocity)``, or about halos over ``(row,
        impact, sightline, velocity)``. ``velocity`` is the centre of each pixel in km/s, from the
        low end of the axis, and the depth is the value at that point. The pixels span a H(a) L,
        which differs between boxes, so in a sweep that coordinate also lies over the runs and
        snapshots. About halos, ``halo_velocity`` is the Hubble flow at each halo's centre.

    See Also
    --------
    cl.stats.mean_flux, cl.stats.flux_pdf, cl.stats.flux_power_spectrum : Statistics of the flux.
    cl.stats.sightlines : Column densities on the same rays.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> tau = cl.stats.lyman_alpha(box, count=10, pixels=500)
    >>> dict(tau.sizes), tau.velocity.units
    ({'sightline': 10, 'velocity': 500}, 'km/s')
    """

    def template(self, box: Box) -> xr.DataArray:
        """Return spectra whose velocities are NaN, since they differ between boxes."""
        rays = Rays(box, self, empty=True)
        depths = np.broadcast_to(np.float32("nan"), (len(rays), self.pixels))
        return self._labelled(box, rays, depths, math.nan)

    def compute(self, box: Box) -> xr.DataArray:
        """Read the gas, and return the labelled optical depths."""
        rays = Rays(box, self)
        return self._labelled(box, rays, self.spectra(box, rays)[0], velocity_extent(box))

    def _labelled(self, box: Box, rays: Rays, depths: np.ndarray, extent: float) -> xr.DataArray:
        """Return optical depths over (ray, pixel) with labels, for an `extent` in km/s."""
        speed = {"long_name": "velocity", "units": "km/s"}
        centres = (np.arange(self.pixels) + 0.5) * (extent / self.pixels)
        coords: dict[str, Any] = {"velocity": ("velocity", centres, speed)}
        if rays.sample is not None:  # All that differs between the boxes of a table lies over rows.
            by_row = np.broadcast_to(centres, (len(rays.sample), self.pixels))
            flow = rays.sample.centers[:, rays.axis] % box.size * (extent / box.size)
            coords = {
                "velocity": ((ROW, "velocity"), by_row, speed),
                "halo_velocity": (ROW, flow, speed | {"long_name": "Hubble flow at the halo"}),
            }
        attrs = {"long_name": "Lyman-alpha optical depth", "units": "1"} | self.attrs
        return rays.dataset({"tau": (("velocity",), depths, attrs)}, coords, {})["tau"]


lyman_alpha = statistic(LymanAlpha, id="lyman_alpha", version=1)
