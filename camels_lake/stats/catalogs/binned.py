"""What statistics in bins of a catalog's field share: their options, bins and labels."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box import Box, Catalog, joined_catalog
from camels_lake.errors import MissingDataError, UsageError, check_choice, check_flags
from camels_lake.schema.halos import HALO_KINDS
from camels_lake.schema.parameters import PARAMETERS as RUN_PARAMETERS
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.where import Expression, parse

# Where a field's description is too long for an axis.
_SHORT_NAMES = {
    "Group_M_Crit200": "M200c",
    "SubhaloMassType[stars]": "stellar mass",
    "SubhaloHalfmassRadType[stars]": "stellar half-mass radius",
    "SubhaloBHMass": "black-hole mass",
    "SubhaloGasMetallicity": "metal mass fraction of gas",
}
_SHARED_OPTIONS = """

`x` is a field of the catalog `kind`, or an expression of fields, and `where` chooses the rows.
`bins` are edges, or a number of bins between `limits`, even in the logarithm unless `log` is
False. `reduced` bins x / Omega0. `centers` are "geometric" or "arithmetic". `units` is "comoving"
(Msun/h, comoving Mpc/h) or "physical" (Msun, Mpc), for the bins and `where` too.
Reads those columns of the catalog, and no particles.
"""


class QuantityLabel(NamedTuple):
    long_name: str
    units: str


def meaning_of(catalog: Catalog, text: str) -> QuantityLabel:
    """Of a field. An expression is its own name, and its units are not worked out."""
    columns = list(map(catalog.column, parse(text).names))
    if not parse(text).is_name:
        return QuantityLabel(text, "unknown")
    return QuantityLabel(_SHORT_NAMES.get(text, columns[0].attrs["long_name"]), columns[0].units)


def _check_stated(name: str, boxes: Sequence[Box], is_stated: np.ndarray) -> None:
    if not is_stated.all():
        run = boxes[int(is_stated.argmin())].run
        raise MissingDataError(f"{run} states no {name}. Ingest again with --parameters.")


@dataclass(frozen=True, kw_only=True)
class BinnedStatistic:
    """The options of a statistic, checked. A subclass gives `template` and `compute_many`."""

    kind: str
    x: str
    where: str | None = None
    bins: Bins = 20
    limits: tuple[float, float] | None = None
    log: bool = True
    reduced: bool = False
    centers: Literal["geometric", "arithmetic"] | None = None
    units: Literal["comoving", "physical"] = "comoving"

    def __init_subclass__(cls) -> None:
        """Explain the shared options in the docstring of each statistic."""
        cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + _SHARED_OPTIONS

    def __post_init__(self) -> None:
        check_choice("kind of catalog", self.kind, HALO_KINDS)
        check_choice("units", self.units, ("comoving", "physical"))
        check_flags(vars(self), "log reduced")
        check_choice("centers", self.centering, ("geometric", "arithmetic"))
        if self.edges[0] <= 0 and self.centering == "geometric":
            raise UsageError(
                f"Bins from {self.edges[0]:g} have no geometric centres. Pass log=False."
            )

    def of_hosts(self, kind: str) -> None:
        """For a statistic of host halos, whose other options decide between the halo finders."""
        where = self.where
        if kind == "rockstar":
            where = "is_central" if where is None else f"is_central and ({parse(where).text})"
        mass = "Mvir" if kind == "rockstar" else "Group_M_Crit200"
        vars(self).update(kind=kind, x=self.x or mass, where=where)

    @property
    def centering(self) -> str:
        return self.centers or ("geometric" if self.log else "arithmetic")

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return bin_edges("bins", self.bins, self.limits, self.log)

    @functools.cached_property
    def condition(self) -> Expression | None:
        return None if self.where is None else parse(self.where)

    @functools.cached_property
    def _parameters(self) -> list[str]:
        texts = filter(None, (self.x, self.where, getattr(self, "y", None)))
        return [n for text in texts for n in parse(text).names if n == "h" or n in RUN_PARAMETERS]

    def memory(self, box: Box) -> int:
        return 0  # a few columns of a catalog

    def needs(self) -> tuple[str, ...]:
        return (HALO_KINDS[self.kind].product,)

    def catalog(self, *boxes: Box) -> Catalog:
        """Return the catalogs of some boxes, end to end."""
        catalog = joined_catalog(boxes, self.kind, units=self.units)
        for name in self._parameters:  # or the result would look like that of a box without halos
            if (values := catalog.box_constants(name)) is not None:
                _check_stated(name, boxes, ~np.isnan(values))
        return catalog

    def edges_in(self, boxes: Sequence[Box]) -> np.ndarray:
        """Return the values of `x` at the edges, over (box, edge)."""
        if not self.reduced:
            return np.tile(self.edges, (len(boxes), 1))
        matter = np.array([box.cosmology("Omega0") for box in boxes])
        _check_stated("Omega0", boxes, matter > 0)
        return self.edges * matter[:, None]

    def bin_labels(self, catalog: Catalog) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The dimension of the bins, its coordinates, and the definitions as attributes."""
        long_name, units = meaning_of(catalog, self.x)
        dim = "mass" if units in ("Msun/h", "Msun") else "x"
        if self.reduced:
            dim, long_name = f"reduced_{dim}", f"{long_name} / Omega0"
        about = {"long_name": long_name, "units": units}
        coords = bin_labels(dim, self.edges, about, self.centering == "geometric")
        for name in self.condition.names if self.condition else ():
            catalog.column(name)  # a misspelt field is refused before anything is computed
        attrs = {"kind": self.kind, "x": self.x, "where": self.where or "all rows"}
        return dim, coords, attrs | {"centers": self.centering}

    def template(self, box: Box) -> xr.DataArray | xr.Dataset:
        raise NotImplementedError

    def compute_many(self, boxes: Sequence[Box]) -> list[Any]:
        """Return each box's arrays. Only a `brief` statistic is given several boxes at once."""
        raise NotImplementedError

    def compute(self, box: Box) -> Any:
        return self.compute_many([box])[0]


@dataclass(frozen=True, kw_only=True)
class HaloBins(BinnedStatistic):
    """The CAMELS library's sample and bins of FoF halos."""

    kind: str = "halos"
    x: str = "GroupMass"
    where: str | None = "GroupLenType[dm] > 50"
    bins: Bins = 30
    limits: tuple[float, float] | None = (1e10, 1e14)
    reduced: bool = True


@dataclass(frozen=True, kw_only=True)
class GalaxyBins(BinnedStatistic):
    """The CAMELS library's sample and bins of galaxies."""

    kind: str = "subhalos"
    x: str = "SubhaloMassType[stars]"
    bins: Bins = 10
    limits: tuple[float, float] | None = (1e9, 5e11)
    centers: Literal["geometric", "arithmetic"] | None = "arithmetic"
