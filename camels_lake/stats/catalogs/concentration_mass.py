"""The NFW concentration of halos against their mass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box import Box, Catalog, evaluate_expression
from camels_lake.box.physics import CRITICAL_DENSITY
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_choice, check_unused
from camels_lake.results import statistic
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import QuantityLabel
from camels_lake.stats.catalogs.summaries import BinnedSummary
from camels_lake.where import parse

_PEAK_RADIUS = 2.162581587  # where an NFW halo's circular velocity peaks, in scale radii
_GRAVITY = 3 * 100**2 / (8 * np.pi * CRITICAL_DENSITY)  # Newton's G, in Mpc (km/s)^2 / Msun


class _ConcentrationEstimator(NamedTuple):
    """One way to find a concentration from the columns of a catalog."""

    kind: str  # of catalog
    symbol: str
    formula: str  # an expression of its fields, or else a description


_ESTIMATORS = {
    "velocity": _ConcentrationEstimator(
        "halos", "c200", "NFW halo with the same SubhaloVmax / V200c"
    ),
    "radius": _ConcentrationEstimator(
        "halos", "c200", f"{_PEAK_RADIUS} * Group_R_Crit200 / SubhaloVmaxRad"
    ),
    "rockstar": _ConcentrationEstimator("rockstar", "cvir", "Rvir / rs"),
    "klypin": _ConcentrationEstimator("rockstar", "cvir", "Rvir / Rs_Klypin"),
}

# A table that gives c from (Vmax / V200)^2, which is proportional to c / (ln(1 + c) - c / (1 + c)).
# That ratio has its minimum, 1, at the first entry. Near there, log c is a smooth function not of
# the ratio but of sqrt(ln(ratio)), so that is what is interpolated.
_TABLE_C = np.geomspace(_PEAK_RADIUS, 1e8, 1 << 14)
_TABLE_RATIOS = _TABLE_C / (np.log1p(_TABLE_C) - _TABLE_C / (1 + _TABLE_C))
_TABLE_ROOTS = np.sqrt(np.log(_TABLE_RATIOS / _TABLE_RATIOS[0]))


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class ConcentrationMass(BinnedSummary):
    """Summarise the NFW concentration of host halos in bins of their mass.

    In a hydro run a galaxy can set the peak of the circular velocity, which biases the estimators
    that use it, and "radius" most of all. Reads a few columns of a catalog, and no particles.

    Parameters
    ----------
    {statistics.BOX}
    x
        What is binned: a field of the catalog, or an expression of its fields. The default is
        M200c for Subfind's estimators, and ``Mvir`` for Rockstar's.
    {statistics.BINNING}
    {statistics.SUMMARY}
    estimator
        How the concentration is found. From Subfind's halos, "velocity" solves for the c200 that
        gives the central's Vmax / V200c, and "radius" is 2.163 R200c over the radius of Vmax. From
        Rockstar's, "rockstar" is ``Rvir / rs`` and "klypin" is ``Rvir / Rs_Klypin``.
    unsolved
        What "velocity" does with halos that have Vmax < V200c, as no NFW halo does. "lowest" counts
        them with the lowest solution, 2.163, which preserves the median. "drop" leaves them out,
        which raises it.

    Returns
    -------
    xarray.Dataset
        The dimensionless concentration as ``value``, over halo mass in Msun/h by default.
        {statistics.RELATION_VARIABLES}

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> median = lake.nbody.apply(cl.stats.concentration_mass).value
    >>> median.dims, median.long_name
    (('run', 'mass'), 'concentration c200')
    """

    bins: Bins = 16
    limits: tuple[float, float] | None = (1e11, 1e15)
    kind: str = field(init=False)
    x: str = ""
    estimator: str = "velocity"
    unsolved: str = "lowest"

    def __post_init__(self) -> None:
        """Check the options, and set `kind`, `x` and `where` to the host halos of the estimator."""
        check_choice("estimator", self.estimator, _ESTIMATORS)
        check_choice("unsolved", self.unsolved, ("lowest", "drop"))
        if self.estimator != "velocity":
            check_unused(self, "unsolved", 'without estimator="velocity"')
        self.use_host_halos(_ESTIMATORS[self.estimator].kind)
        super().__post_init__()

    def describe_values(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        """Return the label of the concentration, and attributes that record its estimator."""
        estimator = _ESTIMATORS[self.estimator]
        attrs = {"estimator": self.estimator, "y": estimator.formula}
        if self.estimator == "velocity":
            attrs["unsolved"] = self.unsolved
        return QuantityLabel(f"concentration {estimator.symbol}", "1"), attrs

    def row_values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Return the NFW concentrations of some rows of the catalog, by the chosen estimator.

        With "velocity", a halo with Vmax < V200c gets 2.163, or NaN if `unsolved` is "drop".
        """
        if self.estimator != "velocity":
            return evaluate_expression(catalog, parse(_ESTIMATORS[self.estimator].formula), rows)
        # The radius must be physical, but h cancels between mass and radius.
        to_physical = catalog.read("a", rows) if self.units == "comoving" else 1
        expression = parse("SubhaloVmax**2 * Group_R_Crit200 / Group_M_Crit200")
        ratio = (
            evaluate_expression(catalog, expression, rows) * to_physical / _GRAVITY
        )  # (Vmax / V200)^2
        roots = np.sqrt(np.log(np.maximum(ratio, 1)))
        concentrations = np.exp(np.interp(roots, _TABLE_ROOTS, np.log(_TABLE_C), right=np.nan))
        if self.unsolved == "drop":
            return np.where(ratio < 1, np.nan, concentrations)
        return concentrations


concentration_mass = statistic(ConcentrationMass, id="concentration_mass", version=1, brief=True)
