"""How crowded the surroundings of galaxies are."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.box import Box, Catalog
from camels_lake.errors import SourceError, UsageError, check_choice, is_number, short_repr
from camels_lake.kernels.spatial.neighbours import fill_kth_distances
from camels_lake.kernels.spatial.tree import build_tree
from camels_lake.limits import NEIGHBOURS
from camels_lake.results import statistic
from camels_lake.stats.catalogs.binned import GalaxyBins, QuantityLabel
from camels_lake.stats.catalogs.relations import BinnedSummary


@dataclass(frozen=True, kw_only=True)
class GalaxyOverdensity(GalaxyBins, BinnedSummary):
    """The `relation` of 1 + delta, the density of galaxies around a galaxy, to its stellar `mass`.

    Galaxies are subhalos whose stellar mass exceeds `least_mass`, in Msun without h. The density
    is that of the periodic sphere out to the `rank`-th nearest other one, over the "median" or
    "mean" `reference` density of them all. `where` chooses those to bin, not their neighbours.
    """

    kind: str = field(init=False, default="subhalos")
    rank: int = 10
    least_mass: float = 1e8
    reference: str = "median"

    def __post_init__(self) -> None:
        super().__post_init__()
        NEIGHBOURS.check("rank", self.rank)
        check_choice("reference", self.reference, ("median", "mean"))
        if not (is_number(self.least_mass) and self.least_mass >= 0):
            raise UsageError(
                f"least_mass is a stellar mass in Msun, not {short_repr(self.least_mass)}."
            )

    def about(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        attrs = {
            "y": f"density within the distance to neighbour {self.rank}, over its {self.reference}",
            "sample": f"subhalos with a stellar mass above {self.least_mass:g} Msun",
        }
        return QuantityLabel(f"galaxy overdensity 1 + delta{self.rank}", "1"), attrs

    def values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        comoving = box.catalog_columns(self.kind)
        masses = comoving.read("SubhaloMassType[stars]").astype(np.float64) / box.h
        sample, found = np.flatnonzero(masses > self.least_mass), np.full(catalog.rows, np.nan)
        if len(sample) > self.rank:
            places = comoving.read("SubhaloPos", sample).astype(np.float64)
            if not np.isfinite(places).all():
                raise SourceError(f"{box.label}: some of its SubhaloPos are not finite.")
            tree = build_tree(lambda start, stop: places[start:stop], [(0, len(places))], box.size)
            distances = np.full(len(places), np.nan)
            fill_kth_distances(tree, self.rank + 1, distances)
            with np.errstate(divide="ignore", invalid="ignore"):
                density = distances**-3
                found[sample] = density / getattr(np, self.reference)(density)
        return found[rows]


galaxy_overdensity = statistic(GalaxyOverdensity, id="galaxy_overdensity", version=1)
