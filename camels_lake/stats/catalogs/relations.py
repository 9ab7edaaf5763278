"""Scaling relations: one property of halos or galaxies, summarised in bins of another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake.box import Box, Catalog, evaluate_expression
from camels_lake.docstrings import fill_docstring
from camels_lake.results import statistic
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import GalaxyBins, HaloBins, QuantityLabel, quantity_label
from camels_lake.stats.catalogs.summaries import BinnedSummary
from camels_lake.where import parse

_STELLAR_TO_HALO = "SubhaloMassType[stars] / Group_M_Crit200"
_BARYON_FRACTION = (
    "(GroupMassType[gas] + GroupMassType[stars] + GroupMassType[bh]) / GroupMass"
    " / (OmegaBaryon / Omega0)"
)
# The units of an expression are not worked out, so those of the default ratios are given here.
_RATIO_LABELS = {
    _STELLAR_TO_HALO: QuantityLabel("stellar-to-halo mass ratio", "1"),
    _BARYON_FRACTION: QuantityLabel("baryon fraction over the cosmic one", "1"),
}


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class Relation(BinnedSummary):
    """Summarise any quantity `y` of a catalog in bins of any other, `x`.

    Zeros count, and so do their logarithms, which rank lowest. Reads the columns of the catalog
    that `x`, `y` and `where` name, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The summary of `y` as ``value``, in the units of that field. The units of an expression are
        not worked out, and read "unknown".
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> gas = lake.apply(
    ...     cl.stats.relation,
    ...     kind="halos",
    ...     x="Group_M_Crit200",
    ...     y="GroupMassType[gas] / GroupMass",
    ...     limits=(1e11, 1e15),
    ...     summary=[16, 50, 84],
    ... )
    >>> gas.value.dims, gas.counts.dims
    (('run', 'mass', 'percentile'), ('run', 'mass'))
    """

    y: str

    def describe_values(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        """Return the label of `y`, and the attribute that records it."""
        label = quantity_label(catalog, self.y)
        return _RATIO_LABELS.get(self.y, label), {"y": self.y}

    def row_values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Return `y` for some rows of the catalog."""
        return np.broadcast_to(evaluate_expression(catalog, parse(self.y), rows), rows.shape)


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class StellarToHaloRatio(Relation):
    """Summarise the ratio of a central galaxy's stellar mass to M200c, in bins of M200c.

    This is `cl.stats.relation` with other defaults. Reads a few columns of the catalog, and no
    particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The dimensionless ratio as ``value``, over M200c in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.stellar_to_halo_ratio).value
    >>> median.dims, median.units
    (('run', 'mass'), '1')
    """

    kind: str = "halos"
    x: str = "Group_M_Crit200"
    y: str = _STELLAR_TO_HALO
    bins: Bins = 16
    limits: tuple[float, float] | None = (1e10, 1e14)


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class BaryonFraction(HaloBins, Relation):
    """Summarise the baryon fraction of FoF halos, relative to the cosmic one, in bins of mass.

    This is `cl.stats.relation` with other defaults. Baryons are gas, stars and black holes, and the
    cosmic fraction is the run's own OmegaBaryon / Omega0. The sample and bins are those of
    `cl.stats.halo_mass_function`. Reads a few columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The dimensionless ratio as ``value``, over M / Omega0 in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.baryon_fraction).value
    >>> median.dims, median.units
    (('run', 'reduced_mass'), '1')
    """

    y: str = _BARYON_FRACTION


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class BlackHoleMass(GalaxyBins, Relation):
    """Summarise the black-hole mass of subhalos in bins of their stellar mass.

    This is `cl.stats.relation` with other defaults. The sample and bins are those of
    `cl.stats.stellar_mass_function`. Reads a few columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The black-hole mass as ``value``, over stellar mass. Both are in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.black_hole_mass).value
    >>> median.dims, median.units
    (('run', 'mass'), 'Msun/h')
    """

    y: str = "SubhaloBHMass"


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class CircularVelocity(GalaxyBins, Relation):
    """Summarise the maximum circular velocity of subhalos in bins of their stellar mass.

    This is `cl.stats.relation` with other defaults. The sample and bins are those of
    `cl.stats.stellar_mass_function`. Reads a few columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        Vmax in physical km/s as ``value``, over stellar mass in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.circular_velocity).value
    >>> median.dims, median.units
    (('run', 'mass'), 'km/s')
    """

    y: str = "SubhaloVmax"


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class GalaxySize(GalaxyBins, Relation):
    """Summarise the stellar half-mass radius of subhalos in bins of their stellar mass.

    This is `cl.stats.relation` with other defaults. The sample and bins are those of
    `cl.stats.stellar_mass_function`. Reads a few columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The radius as ``value``, over stellar mass. They are in comoving Mpc/h and Msun/h by
        default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.galaxy_size).value
    >>> median.dims, median.units
    (('run', 'mass'), 'cMpc/h')
    """

    y: str = "SubhaloHalfmassRadType[stars]"


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class StarFormationRate(GalaxyBins, Relation):
    """Summarise the star-formation rate of subhalos in bins of their stellar mass.

    This is `cl.stats.relation` with other defaults. The sample and bins are those of
    `cl.stats.stellar_mass_function`. Reads a few columns of the catalog, and no particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The rate in Msun/yr as ``value``, over stellar mass in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.star_formation_rate).value
    >>> median.dims, median.units
    (('run', 'mass'), 'Msun/yr')
    """

    y: str = "SubhaloSFR"


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class GasMetallicity(GalaxyBins, Relation):
    """Summarise the metallicity of the gas in subhalos, in bins of their stellar mass.

    This is `cl.stats.relation` with other defaults. The metallicity is the metal mass fraction
    within twice the stellar half-mass radius. The default `where` leaves out subhalos without gas
    there, for which the catalog has a meaningless zero. Reads a few columns of the catalog, and no
    particles.

    Parameters
    ----------
    {statistics.RELATION_OPTIONS}

    Returns
    -------
    xarray.Dataset
        The mass fraction as ``value``, over stellar mass in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.apply(cl.stats.gas_metallicity).value
    >>> median.dims, median.units
    (('run', 'mass'), '1')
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
