"""Two-point correlation functions in a periodic box, and the pair counts that give them."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_flags, check_unused
from camels_lake.results import statistic
from camels_lake.stats.clustering.pair_statistic import (
    LENGTH_UNIT,
    PairStatistic,
    PairTotals,
    check_pi_max,
    checked_max_dz,
)
from camels_lake.stats.clustering.particle_correlation import ParticleCorrelation


@dataclass(frozen=True)
class _WithMultipoles(PairStatistic):
    """A statistic of pairs that can have the dimension `ell`."""

    _: KW_ONLY
    multipoles: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        super().__post_init__()
        check_flags(vars(self), "multipoles")

    @property
    def has_multipoles(self) -> bool:
        """The option `multipoles`."""
        return self.multipoles


@fill_docstring
@dataclass(frozen=True)
class CorrelationFunction(_WithMultipoles):
    """Compute the two-point correlation function xi(r) of halos, galaxies or particles.

    It is DD / RR - 1 in the periodic box. DD counts the ordered pairs in a shell, and RR is
    N (N - 1) times the shell's share of the box, so no random points are drawn. Reads the positions
    and the fields that the options name, and the velocities in redshift space.

    `kind` or `cross` may also be a species of particles: "matter", "gas", "dm", "stars" or "bh".
    They are weighted as in `cl.stats.power_spectrum`, by default by mass, and the same quantity is
    then estimated from a mesh. A bin with an edge between 0 and four cells is NaN, and so
    are the higher multipoles of a bin from 0.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PAIR_OPTIONS}
    {statistics.PAIR_MULTIPOLES}
    mesh
        For particles, the number of nodes along a side of the mesh. The default is twice the
        number of particles along a side of the box.
    wind
        Whether wind particles count as "stars". They always count as matter.

    Returns
    -------
    xarray.DataArray
        The dimensionless xi over ``r`` in comoving Mpc/h, after ``ell`` if that was asked for.
        ``r`` is a bin's centre, and ``r_low`` and ``r_high`` are its edges. It is -1 in a bin
        without pairs, and NaN throughout if the samples are too small to have any.

    See Also
    --------
    cl.stats.projected_correlation_function : Its integral along the line of sight.
    cl.stats.pair_counts : DD and RR themselves.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> galaxies = "SubhaloLenType[stars] > 0"
    >>> xi = lake.apply(cl.stats.correlation_function, where=galaxies, bins=[0.5, 2, 5, 10])
    >>> dict(xi.sizes), xi.r.units
    ({'run': 3, 'r': 3}, 'cMpc/h')
    >>> cl.stats.correlation_function(lake.sel(run="CV_0").box(), "gas", bins=[2, 5, 10]).kind
    'gas'
    """

    _: KW_ONLY
    mesh: int | None = None
    wind: bool = True

    def check_samples(self) -> None:
        """Raise a UsageError if the options of a sample are invalid, or have no effect."""
        if "stars" not in (self.kind, self.cross):
            check_unused(self, "wind", 'unless the species is "stars"')
        if self._particles is None:
            check_unused(self, "mesh", "on catalogs, whose pairs are counted exactly")
            super().check_samples()

    @cached_property
    def _particles(self) -> ParticleCorrelation | None:
        """The estimator on a mesh if either sample is of particles, and otherwise None."""
        return ParticleCorrelation.from_options(self, self.mesh, self.wind)

    def is_brief(self) -> bool:
        """Return whether one task should compute many boxes, which it should for catalogs."""
        return self._particles is None

    def needs(self) -> tuple[str, ...]:
        """Return the products that the samples come from."""
        return self._particles.points.products if self._particles else super().needs()

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        return self._particles.inputs(box) if self._particles else super().inputs(box)

    def memory(self, box: Box) -> int:
        """Return the bytes that the mesh or the pairs of this box need."""
        return self._particles.memory(box) if self._particles else super().memory(box)

    def compute(self, box: Box) -> np.ndarray:
        """Return the unlabelled values of one box."""
        return self._particles.compute(box) if self._particles else super().compute(box)

    def template(self, box: Box) -> xr.DataArray:
        """Return a correlation function that has all its labels, and NaN for its values."""
        dims, coords, attrs = self.describe(box)
        if self._particles:
            attrs |= self._particles.attrs(box)
        attrs |= {"long_name": "correlation function", "units": "1"}
        return xr.DataArray(np.nan, coords, dims, "xi", attrs)

    def from_totals(self, box: Box, totals: PairTotals) -> np.ndarray:
        """Return xi in each bin, or its multipoles over (ell, bin)."""
        return totals.excess if self.multipoles else totals.excess[0]


@fill_docstring
@dataclass(frozen=True)
class ProjectedCorrelationFunction(PairStatistic):
    """Compute the projected correlation function w_p(r_p) of halos or galaxies.

    It is the integral of xi along z from -`pi_max` to `pi_max`, which is 2 pi_max (DD / RR - 1) for
    the pairs in a cylindrical shell. Reads the positions and the fields that the options name, and
    the velocities in redshift space.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PAIR_OPTIONS}
    pi_max
        The distance along z below which pairs count, in comoving Mpc/h. It is at most half the box,
        which takes in all pairs, whatever their velocities.

    Returns
    -------
    xarray.DataArray
        w_p over ``r_p``, the separation across z, both in comoving Mpc/h. ``r_p`` is a bin's
        centre, and ``r_p_low`` and ``r_p_high`` are its edges. It is NaN if the samples are too
        small to have any pairs.

    See Also
    --------
    cl.stats.correlation_function : The correlation function in three dimensions.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> wp = cl.stats.projected_correlation_function(box, pi_max=10, redshift_space=True)
    >>> wp.dims, wp.units
    (('r_p',), 'cMpc/h')
    """

    _: KW_ONLY
    pi_max: float = 12.5

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        super().__post_init__()
        check_pi_max(self.pi_max)

    def max_dz(self, box: Box) -> float:
        """Return `pi_max` in comoving Mpc/h."""
        return checked_max_dz(box, self.pi_max)

    def template(self, box: Box) -> xr.DataArray:
        """Return a w_p that has all its labels, and NaN for its values."""
        dims, coords, attrs = self.describe(box)
        attrs |= {"long_name": "projected correlation function", "units": LENGTH_UNIT}
        return xr.DataArray(np.nan, coords, dims, "w_p", attrs)

    def from_totals(self, box: Box, totals: PairTotals) -> np.ndarray:
        """Return w_p in each bin, in comoving Mpc/h."""
        return 2 * self.max_dz(box) * totals.excess[0]


@fill_docstring
@dataclass(frozen=True)
class PairCounts(_WithMultipoles):
    """Count the pairs of halos or galaxies in bins of their separation in the periodic box.

    Pairs are ordered, so each pair within one sample counts twice, and no object is paired with
    itself. Reads the positions and the fields that the options name, and the velocities in redshift
    space.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PAIR_OPTIONS}
    {statistics.PAIR_MULTIPOLES}
    pi_max
        If given, the bins are cylindrical shells: of the separation across z, for pairs that are
        less than this apart along z. It is in comoving Mpc/h, and at most half the box.

    Returns
    -------
    xarray.Dataset
        ``DD``, the number of pairs or the sum of their products of weights, and ``RR``, its mean
        for the same objects at random positions. Both are floats over ``r``, or ``r_p`` with
        `pi_max`, in comoving Mpc/h. With `multipoles`, ``DD`` is over ``(ell, r)``, and each pair
        is multiplied by the Legendre polynomial of its cosine to z.

    See Also
    --------
    cl.stats.correlation_function : DD / RR - 1.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> pairs = lake.apply(cl.stats.pair_counts, kind="halos", bins=[1, 3, 10])
    >>> xi_of_all_runs = pairs.DD.sum("run") / pairs.RR.sum("run") - 1
    >>> xi_of_all_runs.dims
    ('r',)
    """

    _: KW_ONLY
    pi_max: float | None = None

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid, or contradicts another."""
        super().__post_init__()
        if self.pi_max is not None:
            check_pi_max(self.pi_max)
            check_unused(self, "multipoles", "in the cylindrical bins of pi_max=")

    def max_dz(self, box: Box) -> float | None:
        """Return `pi_max` in comoving Mpc/h, or None if the bins are spherical shells."""
        return None if self.pi_max is None else checked_max_dz(box, self.pi_max)

    def template(self, box: Box) -> xr.Dataset:
        """Return counts that have all their labels, and NaN for their values."""
        dims, coords, attrs = self.describe(box)
        is_weighted = self.weight or self.cross_weight
        name, units = ("weighted pairs", "unknown") if is_weighted else ("pairs", "1")
        found = xr.DataArray(np.nan, coords, dims, attrs={"long_name": name, "units": units})
        expected = xr.Variable(dims[-1], np.full(found.shape[-1], np.nan), found.attrs)
        expected.attrs["long_name"] = f"{name} of random points"
        return xr.Dataset({"DD": found, "RR": expected}, attrs=attrs)

    def from_totals(self, box: Box, totals: PairTotals) -> dict[str, np.ndarray]:
        """Return DD and RR in each bin."""
        return {"DD": totals.found if self.multipoles else totals.found[0], "RR": totals.expected}


correlation_function = statistic(
    CorrelationFunction, id="correlation_function", version=1, brief=True
)
projected_correlation_function = statistic(
    ProjectedCorrelationFunction, id="projected_correlation_function", version=1, brief=True
)
pair_counts = statistic(PairCounts, id="pair_counts", version=1, brief=True)
