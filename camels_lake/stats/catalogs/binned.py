"""What all statistics in bins of a catalog's field share: their options, bins and labels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box import Box, Catalog, joined_catalog
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    check_flags,
    check_units,
    check_unused,
)
from camels_lake.schema.halos import HALO_KINDS
from camels_lake.schema.parameters import KNOWN_NAMES
from camels_lake.schema.zooms import CONTAMINATION, IS_TARGET
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels
from camels_lake.stats.whole_box import zoom_error
from camels_lake.where import Expression, parse

# Axis labels for the fields whose descriptions are too long for an axis.
_SHORT_NAMES = {
    "Group_M_Crit200": "M200c",
    "SubhaloMassType[stars]": "stellar mass",
    "SubhaloHalfmassRadType[stars]": "stellar half-mass radius",
    "SubhaloBHMass": "black-hole mass",
    "SubhaloGasMetallicity": "metal mass fraction of gas",
}


class QuantityLabel(NamedTuple):
    """The name and units with which a quantity is labelled in a result."""

    long_name: str
    units: str


def quantity_label(catalog: Catalog, expression: str) -> QuantityLabel:
    """Return the label of a catalog's field. A longer expression is its own name, in unknown units.

    A field that the catalog lacks raises an error in either case.
    """
    parsed = parse(expression)
    columns = list(map(catalog.column, parsed.names))
    if not parsed.is_name:
        return QuantityLabel(expression, "unknown")
    long_name = _SHORT_NAMES.get(expression, columns[0].attrs["long_name"])
    return QuantityLabel(long_name, columns[0].units)


def _check_parameter_known(name: str, boxes: Sequence[Box], is_known: np.ndarray) -> None:
    """Raise a MissingDataError for the first box whose run has no value of a parameter.

    `is_known` says for each of the `boxes` whether its run has a value of the parameter `name`.
    """
    if not is_known.all():
        run = boxes[int(is_known.argmin())].run
        raise MissingDataError(f"{run} states no {name}. Ingest again with --parameters.")


@dataclass(frozen=True, kw_only=True)
class BinnedStatistic:
    """The options of a statistic in bins of `x`. A subclass adds `template` and `compute_many`."""

    kind: str
    x: str
    where: str | None = None
    bins: Bins = 20
    limits: tuple[float, float] | None = None
    log: bool = True
    reduced: bool = False
    centers: Literal["geometric", "arithmetic"] | None = None
    units: Literal["comoving", "physical"] = "comoving"

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        check_choice("kind of catalog", self.kind, HALO_KINDS)
        check_choice("units", self.units, ("comoving", "physical"))
        check_flags(vars(self), "log reduced")
        if are_edges(self.bins):
            check_unused(self, "limits", "if bins= lists the edges")
        check_choice("centers", self.centering, ("geometric", "arithmetic"))
        if self.edges[0] <= 0 and self.centering == "geometric":
            raise UsageError(
                f"Bins from {self.edges[0]:g} have no geometric centres. Pass log=False."
            )

    def use_host_halos(self, kind: str) -> None:
        """Change `kind`, `where` and `x` in place, so that host halos are binned by their mass.

        For Rockstar, "is_central" is added to `where`. An empty `x` becomes Mvir for Rockstar, and
        otherwise M200c. A subclass calls this from `__post_init__` if its other options decide the
        halo finder.
        """
        where, mass = self.where, "Group_M_Crit200"
        if kind == "rockstar":
            where = "is_central" if where is None else f"is_central and ({parse(where).text})"
            mass = "Mvir"
        vars(self).update(kind=kind, x=self.x or mass, where=where)  # the dataclass is frozen

    @property
    def centering(self) -> str:
        """Whether bins have "geometric" or "arithmetic" centres, with the default resolved."""
        return self.centers or ("geometric" if self.log else "arithmetic")

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """The edges of the bins: values of `x`, or of x / Omega0 with `reduced`."""
        return bin_edges("bins", self.bins, self.limits, self.log)

    @functools.cached_property
    def condition(self) -> Expression | None:
        """The parsed option `where`, or None if all rows count."""
        return None if self.where is None else parse(self.where)

    @functools.cached_property
    def _run_parameters(self) -> list[str]:
        """The names of run parameters, such as Omega0 or h, that `x`, `where` or `y` mention."""
        texts = filter(None, (self.x, self.where, getattr(self, "y", None)))
        return [n for text in texts for n in parse(text).names if n == "h" or n in KNOWN_NAMES]

    def memory(self, box: Box) -> int:
        """Return 0 bytes, since a few columns of a catalog need no reservation."""
        return 0

    def needs(self) -> tuple[str, ...]:
        """Return the product that contains the catalog."""
        return (HALO_KINDS[self.kind].product,)

    def open_catalog(self, *boxes: Box) -> Catalog:
        """Open the catalogs of some boxes as one table, in the statistic's `units`.

        Raises a MissingDataError if `x`, `where` or `y` uses a parameter, such as Omega0, for which
        one of the runs has no value, or if subhalos are wanted from a catalog of FoF groups alone.
        Zooms must pass `check_zoom`.
        """
        catalog = joined_catalog(boxes, self.kind, units=self.units)
        catalog.check_subfind_was_run()
        if zooms := catalog.zoom_labels():
            self.check_zoom(zooms[0])
        # With an unknown parameter, the result would look like that of a box without halos.
        for name in self._run_parameters:
            if (values := catalog.box_constants(name)) is not None:
                _check_parameter_known(name, boxes, ~np.isnan(values))
        return catalog

    def check_zoom(self, label: str) -> None:
        """Raise a UsageError for the zoom `label`, unless `where` says which halos to trust."""
        if self.condition is None or {CONTAMINATION, IS_TARGET}.isdisjoint(self.condition.names):
            advice = (
                f'Choose resolved ones in Subfind\'s catalogs, with where="{CONTAMINATION} == 0" '
                f'or where="{IS_TARGET}".'
            )
            raise zoom_error(label, "a summary of all its halos or galaxies", advice)

    def edges_per_box(self, boxes: Sequence[Box]) -> np.ndarray:
        """Return each box's bin edges as values of `x`, over (box, edge).

        With `reduced` they are `edges` times the run's Omega0, and a run without one raises a
        MissingDataError. Otherwise every box has `edges`.
        """
        if not self.reduced:
            return np.tile(self.edges, (len(boxes), 1))
        omega_matter = np.array([box.cosmology("Omega0") for box in boxes])
        _check_parameter_known("Omega0", boxes, omega_matter > 0)
        return self.edges * omega_matter[:, None]

    def describe_bins(self, catalog: Catalog) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """Return the name of the bins' dimension, its coordinates, and the defining attributes.

        The attributes record `kind`, `x`, `where` and the type of centres. A field in `x` or
        `where` that the catalog lacks raises an error.
        """
        long_name, units = quantity_label(catalog, self.x)
        for option in ("bins", "limits"):
            check_units(option, getattr(self, option), units)
        dim = "mass" if units in ("Msun/h", "Msun") else "x"
        if self.reduced:
            dim, long_name = f"reduced_{dim}", f"{long_name} / Omega0"
        label = {"long_name": long_name, "units": units}
        coords = bin_labels(dim, self.edges, label, self.centering == "geometric")
        if self.condition is not None:
            for name in self.condition.names:
                catalog.column(name)  # a misspelt field is refused before anything is computed
        attrs = {"kind": self.kind, "x": self.x, "where": self.where or "all rows"}
        return dim, coords, attrs | {"centers": self.centering}

    def template(self, box: Box) -> xr.DataArray | xr.Dataset:
        """Return a result that has all its labels, and zeros for its values."""
        raise NotImplementedError

    def compute_many(self, boxes: Sequence[Box]) -> list[Any]:
        """Return each box's unlabelled arrays. A subclass must implement this.

        It gets several boxes only if the statistic is declared with `brief=True`, as quick ones
        are.
        """
        raise NotImplementedError

    def compute(self, box: Box) -> Any:
        """Return the unlabelled arrays of one box."""
        return self.compute_many([box])[0]


@dataclass(frozen=True, kw_only=True)
class HaloBins(BinnedStatistic):
    """Defaults that give the CAMELS library's sample and bins of FoF halos."""

    kind: str = "halos"
    x: str = "GroupMass"
    where: str | None = "GroupLenType[dm] > 50"
    bins: Bins = 30
    limits: tuple[float, float] | None = (1e10, 1e14)
    reduced: bool = True


@dataclass(frozen=True, kw_only=True)
class GalaxyBins(BinnedStatistic):
    """Defaults that give the CAMELS library's sample and bins of galaxies."""

    kind: str = "subhalos"
    x: str = "SubhaloMassType[stars]"
    bins: Bins = 10
    limits: tuple[float, float] | None = (1e9, 5e11)
    centers: Literal["geometric", "arithmetic"] | None = "arithmetic"
