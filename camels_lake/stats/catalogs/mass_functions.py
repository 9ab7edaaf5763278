"""Number densities of halos and galaxies in bins of mass, or of anything else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box, values_in_range
from camels_lake.errors import UsageError, check_flags
from camels_lake.kernels.reductions.histograms import add_counts_per_box
from camels_lake.results import statistic
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import BinnedStatistic, GalaxyBins, HaloBins, meaning_of
from camels_lake.where import parse


@dataclass(frozen=True, kw_only=True)
class NumberDensity(BinnedStatistic):
    per_dex: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(vars(self), "per_dex")
        if self.per_dex and self.edges[0] <= 0:
            raise UsageError(f"Bins from {self.edges[0]:g} have no width in dex.")

    def template(self, box: Box) -> xr.DataArray:
        catalog = self.catalog(box)
        dim, coords, attrs = self.bin_labels(catalog)
        symbol = "M" if dim.endswith("mass") else "x"
        volume = "(cMpc/h)^-3" if self.units == "comoving" else "cMpc^-3"
        width = meaning_of(catalog, self.x).units
        if self.per_dex:
            attrs |= {"long_name": f"dn/dlog10({symbol})", "units": f"{volume} dex^-1"}
        else:
            units = {"1": volume, "unknown": width}.get(width, f"{volume} ({width})^-1")
            attrs |= {"long_name": f"dn/d{symbol}", "units": units}
        return xr.DataArray(np.zeros(len(self.edges) - 1), coords, dim, "number_density", attrs)

    def compute_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        edges = self.edges_in(boxes)
        counts = np.zeros((len(boxes), len(self.edges) - 1))
        catalog, x = self.catalog(*boxes), parse(self.x)
        for block, values in values_in_range(catalog, x, edges[:, 0], edges[:, -1], self.condition):
            add_counts_per_box(values, block.starts, edges[block.boxes], counts[block.boxes])
        sides = (box.size if self.units == "comoving" else box.size / box.h for box in boxes)
        volumes = np.array([side**3 for side in sides])
        widths = np.diff(np.log10(edges) if self.per_dex else edges)
        return list(counts / (widths * volumes[:, None]))


@dataclass(frozen=True, kw_only=True)
class MassFunction(NumberDensity):
    """Rows per comoving volume and per unit of `x`, or `per_dex`, over the bins of `x`."""

    kind: str = "halos"
    x: str = "Group_M_Crit200"
    bins: Bins = 25
    limits: tuple[float, float] | None = (1e10, 1e15)


@dataclass(frozen=True, kw_only=True)
class HaloMassFunction(HaloBins, NumberDensity):
    """dn/dM of FoF halos per (comoving Mpc/h)^3 and Msun/h, or `per_dex`, over `reduced_mass`.

    As in the CAMELS library, the bins are of M / Omega0, while dM is their width in M itself.
    """


@dataclass(frozen=True, kw_only=True)
class StellarMassFunction(GalaxyBins, NumberDensity):
    """dn/dM of subhalos per (comoving Mpc/h)^3 and Msun/h, or `per_dex`, over stellar `mass`."""


mass_function = statistic(MassFunction, id="mass_function", version=1, brief=True)
halo_mass_function = statistic(HaloMassFunction, id="halo_mass_function", version=1, brief=True)
stellar_mass_function = statistic(
    StellarMassFunction, id="stellar_mass_function", version=1, brief=True
)
