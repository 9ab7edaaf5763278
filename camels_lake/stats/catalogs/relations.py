"""One property of halos or galaxies, summarised in bins of another."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import Box, Catalog, evaluate_expression, values_in_range
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.reductions.histograms import sort_into_bins
from camels_lake.limits import PERCENTILES
from camels_lake.results import statistic
from camels_lake.stats.arrays import of_sorted
from camels_lake.stats.bins import Bins, checked_increasing
from camels_lake.stats.catalogs.binned import (
    BinnedStatistic,
    GalaxyBins,
    HaloBins,
    QuantityLabel,
    meaning_of,
)
from camels_lake.where import parse

_STELLAR_TO_HALO = "SubhaloMassType[stars] / Group_M_Crit200"
_BARYONS = (
    "(GroupMassType[gas] + GroupMassType[stars] + GroupMassType[bh]) / GroupMass"
    " / (OmegaBaryon / Omega0)"
)
_RATIOS = {
    _STELLAR_TO_HALO: QuantityLabel("stellar-to-halo mass ratio", "1"),
    _BARYONS: QuantityLabel("baryon fraction over the cosmic one", "1"),
}


@dataclass(frozen=True, kw_only=True)
class BinnedSummary(BinnedStatistic):
    """A subclass gives `values`, and says in `about` what they are."""

    summary: str | float | Sequence[float] = "median"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.ranks[0] <= self.ranks[-1] <= 100:
            raise UsageError(f"Percentiles lie between 0 and 100, unlike {self.summary!r}.")

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        if isinstance(self.summary, str):
            check_choice("summary", self.summary, ("median", "mean"))
            return np.array([50.0])
        listed = [self.summary] if isinstance(self.summary, numbers.Real) else self.summary
        return checked_increasing("The percentiles in summary=", listed, 1, PERCENTILES.most)

    @property
    def _has_many(self) -> bool:
        return not isinstance(self.summary, str | numbers.Real)

    @property
    def along(self) -> dict[str, Any]:
        """The coordinate of a second axis of `values`, if they have one."""
        return {}

    def about(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        raise NotImplementedError

    def values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Return what is summarised of some rows.

        `box` is the catalog's first, and so its only one unless the statistic is `brief`.
        """
        raise NotImplementedError

    def template(self, box: Box) -> xr.Dataset:
        catalog = self.catalog(box)
        (dim, coords, attrs), (meaning, definition) = self.bin_labels(catalog), self.about(catalog)
        is_word = isinstance(self.summary, str)
        summary = (
            self.summary if is_word else f"percentile {', '.join(f'{r:g}' for r in self.ranks)}"
        )
        attrs |= definition | {"summary": summary}
        coords |= self.along
        dims = counted = (dim, *self.along)
        if self._has_many:
            dims, coords["percentile"] = (*dims, "percentile"), ("percentile", self.ranks)
        shape = [len(coords[name][1]) for name in dims]
        rows = {"long_name": f"{self.kind} in the bin", "units": "1"}
        variables = {
            "value": (dims, np.zeros(shape), attrs | meaning._asdict()),
            "counts": (counted, np.zeros(shape[: len(counted)], int), rows),
        }
        return xr.Dataset(variables, coords, attrs)

    def compute_many(self, boxes: Sequence[Box]) -> list[dict[str, np.ndarray]]:
        catalog, edges, x = self.catalog(*boxes), self.edges_in(boxes), parse(self.x)
        results = []
        for block, found in values_in_range(catalog, x, edges[:, 0], edges[:, -1], self.condition):
            inside, order, sizes = sort_into_bins(found, block.starts, edges[block.boxes])
            values = self.values(boxes[0], catalog, catalog.layout.row_numbers(block.rows, inside))
            summaries, counts = self._summarise(values[order].astype(np.float64), sizes.ravel())
            by_box = (part.reshape(sizes.shape + part.shape[1:]) for part in (summaries, counts))
            results += [{"value": value, "counts": n} for value, n in zip(*by_box, strict=True)]
        return results

    def _summarise(self, values: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the summary and the count of each bin, whose `sizes` values lie end to end."""
        # Minus infinity stays: it is the logarithm of a zero, and dropping it would lift medians.
        values[values == np.inf] = np.nan
        # A row for each place along the second axis, if there is one, with the bins end to end.
        table = np.ascontiguousarray(np.atleast_2d(values.T))
        starts, is_known = sizes.cumsum() - sizes, ~np.isnan(table)

        def per_bin(terms: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(table), len(sizes)), terms.dtype)
            sums[:, sizes > 0] = np.add.reduceat(terms, starts[sizes > 0], axis=1)
            return sums.T.reshape(len(sizes), *values.shape[1:])

        counts = per_bin(is_known.astype(int))
        if isinstance(self.summary, str) and self.summary == "mean":
            sums = per_bin(np.where(is_known, table, 0))
            return sums / np.where(counts, counts, np.nan), counts
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            table[:, start : start + size].sort()  # NaN comes last
        firsts = starts[:, None] + table.shape[1] * np.arange(len(table))
        found = of_sorted(table.ravel(), firsts.reshape(counts.shape), counts, self.ranks)
        return found if self._has_many else found[..., 0], counts


@dataclass(frozen=True, kw_only=True)
class Relation(BinnedSummary):
    """The `value` of a field or expression `y` over the bins of `x`, with the rows' `counts`.

    `summary` is "median", "mean", a percentile, or a list of them, which adds `percentile`.
    Rows where `y` is NaN or plus infinity are left out. An empty bin is NaN.
    """

    y: str

    def about(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        meaning = meaning_of(catalog, self.y)
        return _RATIOS.get(self.y, meaning), {"y": self.y}

    def values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        return np.broadcast_to(evaluate_expression(catalog, parse(self.y), rows), rows.shape)


@dataclass(frozen=True, kw_only=True)
class StellarToHaloRatio(Relation):
    """The `relation` of the central's stellar mass over M200c, against M200c as `mass`."""

    kind: str = "halos"
    x: str = "Group_M_Crit200"
    y: str = _STELLAR_TO_HALO
    bins: Bins = 16
    limits: tuple[float, float] | None = (1e10, 1e14)


@dataclass(frozen=True, kw_only=True)
class BaryonFraction(HaloBins, Relation):
    """The `relation` of FoF halos' baryon fraction, over the cosmic one, to `reduced_mass`."""

    y: str = _BARYONS


@dataclass(frozen=True, kw_only=True)
class BlackHoleMass(GalaxyBins, Relation):
    """The `relation` of black-hole mass in Msun/h to subhalos' stellar `mass`."""

    y: str = "SubhaloBHMass"


@dataclass(frozen=True, kw_only=True)
class CircularVelocity(GalaxyBins, Relation):
    """The `relation` of Vmax in physical km/s to subhalos' stellar `mass`."""

    y: str = "SubhaloVmax"


@dataclass(frozen=True, kw_only=True)
class GalaxySize(GalaxyBins, Relation):
    """The `relation` of stellar half-mass radius in comoving Mpc/h to subhalos' stellar `mass`."""

    y: str = "SubhaloHalfmassRadType[stars]"


@dataclass(frozen=True, kw_only=True)
class StarFormationRate(GalaxyBins, Relation):
    """The `relation` of SFR in Msun/yr to subhalos' stellar `mass`."""

    y: str = "SubhaloSFR"


@dataclass(frozen=True, kw_only=True)
class GasMetallicity(GalaxyBins, Relation):
    """The `relation` of the gas's metal mass fraction to subhalos' stellar `mass`.

    It is that within twice the stellar half-mass radius. Subhalos without gas there are left out,
    since the catalog's zero is then no metallicity.
    """

    y: str = "SubhaloGasMetallicity"
    where: str | None = "SubhaloMassInRadType[gas] > 0"


relation = statistic(Relation, id="relation", version=1, brief=True)
stellar_to_halo_ratio = statistic(
    StellarToHaloRatio, id="stellar_to_halo_ratio", version=1, brief=True
)
baryon_fraction = statistic(BaryonFraction, id="baryon_fraction", version=1, brief=True)
black_hole_mass = statistic(BlackHoleMass, id="black_hole_mass", version=1, brief=True)
circular_velocity = statistic(CircularVelocity, id="circular_velocity", version=1, brief=True)
galaxy_size = statistic(GalaxySize, id="galaxy_size", version=1, brief=True)
star_formation_rate = statistic(StarFormationRate, id="star_formation_rate", version=1, brief=True)
gas_metallicity = statistic(GasMetallicity, id="gas_metallicity", version=1, brief=True)
