"""How crowded the surroundings of galaxies are, against their stellar mass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.box import Box, Catalog
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import SourceError, UsageError, check_choice, is_number, short_repr
from camels_lake.kernels.spatial.neighbours import fill_kth_distances
from camels_lake.kernels.spatial.tree import build_tree
from camels_lake.limits import NEIGHBOURS
from camels_lake.results import statistic
from camels_lake.stats.catalogs.binned import GalaxyBins, QuantityLabel
from camels_lake.stats.catalogs.summaries import BinnedSummary
from camels_lake.stats.whole_box import zoom_error


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class GalaxyOverdensity(GalaxyBins, BinnedSummary):
    """Summarise 1 + delta, the density of galaxies around a galaxy, in bins of its stellar mass.

    The density is that of the periodic sphere out to a galaxy's `rank`-th nearest neighbour.
    `where` chooses the galaxies to bin, and does not change who their neighbours are. Reads the
    masses and positions of the subhalos, and no particles.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.BINNED_FIELD}
    {statistics.BINNING}
    {statistics.SUMMARY}
    rank
        Which neighbour sets the radius of the sphere, not counting the galaxy itself.
    least_mass
        The stellar mass that a subhalo must exceed to be a galaxy, in Msun without h.
    reference
        Whether densities are divided by their "median" or their "mean" over the box's galaxies.

    Returns
    -------
    xarray.Dataset
        The dimensionless 1 + delta as ``value``, over stellar mass in Msun/h by default. It is NaN
        throughout if the box has no more than `rank` galaxies.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> median = cl.stats.galaxy_overdensity(box, rank=5).value
    >>> median.dims, median.long_name
    (('mass',), 'galaxy overdensity 1 + delta5')
    """

    kind: str = field(init=False, default="subhalos")
    rank: int = 10
    least_mass: float = 1e8
    reference: str = "median"

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        super().__post_init__()
        NEIGHBOURS.check("rank", self.rank)
        check_choice("reference", self.reference, ("median", "mean"))
        # A value below 100 would be a logarithm.
        if not (is_number(self.least_mass) and (self.least_mass == 0 or self.least_mass >= 100)):
            raise UsageError(
                f"least_mass is a stellar mass in Msun, not {short_repr(self.least_mass)}."
            )

    def check_zoom(self, label: str) -> None:
        """Raise a UsageError, since a zoom's galaxies give no typical density to compare with."""
        raise zoom_error(label, "the overdensity of its galaxies")

    def describe_values(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        """Return the label of 1 + delta, and attributes that record its definition and sample."""
        attrs = {
            "y": f"density within the distance to neighbour {self.rank}, over its {self.reference}",
            "sample": f"subhalos with a stellar mass above {self.least_mass:g} Msun",
        }
        return QuantityLabel(f"galaxy overdensity 1 + delta{self.rank}", "1"), attrs

    def row_values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Return 1 + delta for some rows of the catalog, or NaN for those below `least_mass`.

        Neighbours are sought among all galaxies of the box. All values are NaN if there are no more
        than `rank` galaxies, and a position that is not finite raises a SourceError.
        """
        comoving = box.catalog_columns(self.kind)
        masses = comoving.read("SubhaloMassType[stars]").astype(np.float64) / box.h
        galaxies = np.flatnonzero(masses > self.least_mass)
        overdensity = np.full(catalog.rows, np.nan)
        if len(galaxies) > self.rank:
            positions = comoving.read("SubhaloPos", galaxies).astype(np.float64)
            if not np.isfinite(positions).all():
                raise SourceError(f"{box.label}: some of its SubhaloPos are not finite.")
            all_rows = [(0, len(positions))]
            tree = build_tree(lambda start, stop: positions[start:stop], all_rows, box.size)
            distances = np.full(len(positions), np.nan)
            fill_kth_distances(tree, self.rank + 1, distances)  # the nearest is the galaxy itself
            with np.errstate(divide="ignore", invalid="ignore"):
                density = distances**-3
                typical = np.median(density) if self.reference == "median" else np.mean(density)
                overdensity[galaxies] = density / typical
        return overdensity[rows]


galaxy_overdensity = statistic(GalaxyOverdensity, id="galaxy_overdensity", version=1)
