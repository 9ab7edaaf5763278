"""The NFW concentration of halos against their mass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box import Box, Catalog, evaluate_expression
from camels_lake.box.physics import CRITICAL_DENSITY
from camels_lake.errors import check_choice
from camels_lake.results import statistic
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import QuantityLabel
from camels_lake.stats.catalogs.relations import BinnedSummary
from camels_lake.where import parse

PEAK = 2.162581587  # where an NFW halo's circular velocity peaks, in scale radii
GRAVITY = 3 * 100**2 / (8 * np.pi * CRITICAL_DENSITY)  # Mpc (km/s)^2 / Msun


class _Estimator(NamedTuple):
    kind: str
    name: str
    formula: str


_ESTIMATORS = {
    "velocity": _Estimator("halos", "c200", "NFW halo with the same SubhaloVmax / V200c"),
    "radius": _Estimator("halos", "c200", f"{PEAK} * Group_R_Crit200 / SubhaloVmaxRad"),
    "rockstar": _Estimator("rockstar", "cvir", "Rvir / rs"),
    "klypin": _Estimator("rockstar", "cvir", "Rvir / Rs_Klypin"),
}

_CONCENTRATIONS = np.geomspace(PEAK, 1e8, 1 << 14)
_SPEEDS = _CONCENTRATIONS / (np.log1p(_CONCENTRATIONS) - _CONCENTRATIONS / (1 + _CONCENTRATIONS))
# (Vmax / V200)^2 has its least value, 1, at the peak. Against this root, log c is smooth there.
_ROOTS = np.sqrt(np.log(_SPEEDS / _SPEEDS[0]))


@dataclass(frozen=True, kw_only=True)
class ConcentrationMass(BinnedSummary):
    """The `relation` of host halos' NFW concentration to their `mass`.

    The `estimator` is "velocity" (Subfind's Vmax / V200c) or "radius" (its radius of Vmax), against
    M200c; or "rockstar" (the fitted scale radius) or "klypin" (Rockstar's from Vmax), against Mvir.
    No NFW halo has Vmax < V200c. Those `unsolved` count with the "lowest" concentration that the
    estimator can give, 2.163, which keeps the median; "drop" leaves them out, which raises it.
    """

    bins: Bins = 16
    limits: tuple[float, float] | None = (1e11, 1e15)
    kind: str = field(init=False)
    x: str = ""
    estimator: str = "velocity"
    unsolved: str = "lowest"

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, _ESTIMATORS)
        check_choice("unsolved", self.unsolved, ("lowest", "drop"))
        self.of_hosts(_ESTIMATORS[self.estimator].kind)
        super().__post_init__()

    def about(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        chosen = _ESTIMATORS[self.estimator]
        attrs = {"estimator": self.estimator, "y": chosen.formula}
        if self.estimator == "velocity":
            attrs["unsolved"] = self.unsolved
        return QuantityLabel(f"concentration {chosen.name}", "1"), attrs

    def values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        if self.estimator != "velocity":
            return evaluate_expression(catalog, parse(_ESTIMATORS[self.estimator].formula), rows)
        # h cancels between mass and radius.
        proper = catalog.read("a", rows) if self.units == "comoving" else 1
        speeds = parse("SubhaloVmax**2 * Group_R_Crit200 / Group_M_Crit200")
        ratio = evaluate_expression(catalog, speeds, rows) * proper / GRAVITY  # (Vmax / V200)^2
        roots = np.sqrt(np.log(np.maximum(ratio, 1)))
        found = np.exp(np.interp(roots, _ROOTS, np.log(_CONCENTRATIONS), right=np.nan))
        return found if self.unsolved == "lowest" else np.where(ratio < 1, np.nan, found)


concentration_mass = statistic(ConcentrationMass, id="concentration_mass", version=1, brief=True)
