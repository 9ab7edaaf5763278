"""Number densities of halos and galaxies in bins of mass, or of any other quantity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, values_in_range
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_flags
from camels_lake.kernels.reductions.histograms import add_counts_per_box
from camels_lake.results import statistic
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import BinnedStatistic, GalaxyBins, HaloBins, quantity_label
from camels_lake.stats.whole_box import check_size_known, zoom_error
from camels_lake.where import parse


@dataclass(frozen=True, kw_only=True)
class NumberDensity(BinnedStatistic):
    """The base of the mass functions: rows of a catalog per comoving volume and per bin width."""

    per_dex: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        super().__post_init__()
        check_flags(vars(self), "per_dex")
        if self.per_dex and self.edges[0] <= 0:
            raise UsageError(f"Bins from {self.edges[0]:g} have no width in dex.")

    def check_zoom(self, label: str) -> None:
        """Raise a UsageError, since the resolved part of a zoom has no known volume."""
        raise zoom_error(label, "a number of halos or galaxies per volume")

    def template(self, box: Box) -> xr.DataArray:
        """Return a mass function that has all its labels, and zeros for its values."""
        catalog = self.open_catalog(box)
        dim, coords, attrs = self.describe_bins(catalog)
        symbol = "M" if dim.endswith("mass") else "x"
        per_volume = "(cMpc/h)^-3" if self.units == "comoving" else "cMpc^-3"
        x_units = quantity_label(catalog, self.x).units
        if self.per_dex:
            attrs |= {"long_name": f"dn/dlog10({symbol})", "units": f"{per_volume} dex^-1"}
        else:
            special_units = {"1": per_volume, "unknown": "unknown"}
            units = special_units.get(x_units, f"{per_volume} ({x_units})^-1")
            attrs |= {"long_name": f"dn/d{symbol}", "units": units}
        return xr.DataArray(np.zeros(len(self.edges) - 1), coords, dim, "number_density", attrs)

    def compute_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        """Read the boxes' catalogs, and return each box's number density in each bin.

        It is the count per comoving volume and per bin width, in `x` or, with `per_dex`, in dex.
        """
        edges = self.edges_per_box(boxes)
        counts = np.zeros((len(boxes), len(self.edges) - 1))
        catalog, x = self.open_catalog(*boxes), parse(self.x)
        for block, values in values_in_range(catalog, x, edges[:, 0], edges[:, -1], self.condition):
            add_counts_per_box(values, block.starts, edges[block.boxes], counts[block.boxes])
        sides = (box.size if self.units == "comoving" else box.size / box.h for box in boxes)
        volumes = np.array([side**3 for side in sides])
        check_size_known(boxes[int(volumes.argmin())])
        widths = np.diff(np.log10(edges) if self.per_dex else edges)
        return list(counts / (widths * volumes[:, None]))


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class MassFunction(NumberDensity):
    """Compute the number density of the rows of any catalog, in bins of any quantity.

    By default it is the mass function of all FoF halos in M200c. Reads the columns of the catalog
    that `x` and `where` name, and no particles.

    Parameters
    ----------
    {statistics.BINNED_OPTIONS}
    {statistics.PER_DEX}

    Returns
    -------
    xarray.DataArray
        dn/dx, or dn/dlog10(x) with `per_dex`, which is 0 in an empty bin. The volume is always
        comoving: (Mpc/h)^3, or Mpc^3 in physical `units`.
        {statistics.BIN_LABELS}

    See Also
    --------
    cl.stats.halo_mass_function : The CAMELS library's mass function of halos.
    cl.stats.stellar_mass_function : The CAMELS library's mass function of galaxies.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> density = lake.apply(cl.stats.mass_function, per_dex=True)
    >>> density.dims, density.units
    (('run', 'mass'), '(cMpc/h)^-3 dex^-1')
    """

    kind: str = "halos"
    x: str = "Group_M_Crit200"
    bins: Bins = 25
    limits: tuple[float, float] | None = (1e10, 1e15)


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class HaloMassFunction(HaloBins, NumberDensity):
    """Compute the mass function of FoF halos, as the CAMELS library defines it.

    Halos with more than 50 dark-matter particles are counted in bins of M / Omega0, while dM is
    the width of a bin in M itself. Reads two columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.BINNED_OPTIONS}
    {statistics.PER_DEX}

    Returns
    -------
    xarray.DataArray
        dn/dM per (comoving Mpc/h)^3 and per Msun/h, or per dex, over ``reduced_mass`` by default.
        An empty bin is 0. In physical `units` the volume is in comoving Mpc^3.
        {statistics.BIN_LABELS}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> density = lake.apply(cl.stats.halo_mass_function)
    >>> density.dims, density.units
    (('run', 'reduced_mass'), '(cMpc/h)^-3 (Msun/h)^-1')
    """


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class StellarMassFunction(GalaxyBins, NumberDensity):
    """Compute the stellar mass function of subhalos, as the CAMELS library defines it.

    The stellar mass is all that is bound to a subhalo. Reads that column of the catalog, and no
    particles.

    Parameters
    ----------
    {statistics.BINNED_OPTIONS}
    {statistics.PER_DEX}

    Returns
    -------
    xarray.DataArray
        dn/dM per (comoving Mpc/h)^3 and per Msun/h, or per dex, over stellar ``mass`` by default.
        An empty bin is 0. In physical `units` the volume is in comoving Mpc^3.
        {statistics.BIN_LABELS}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> density = cl.stats.stellar_mass_function(box, per_dex=True)
    >>> dict(density.sizes), density.mass.units
    ({'mass': 10}, 'Msun/h')
    """


mass_function = statistic(MassFunction, id="mass_function", version=1, brief=True)
halo_mass_function = statistic(HaloMassFunction, id="halo_mass_function", version=1, brief=True)
stellar_mass_function = statistic(
    StellarMassFunction, id="stellar_mass_function", version=1, brief=True
)
