"""The temperature of the gas in each subhalo, and the number density of subhalos against it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import (
    ID,
    NO_ID,
    AperturePiece,
    Apertures,
    ApertureScan,
    Box,
    Cut,
    scan_bytes,
    stream_bytes,
)
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_count, check_flags, is_positive, short_repr
from camels_lake.kernels.halos.members import add_within_spheres
from camels_lake.results import statistic
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import as_floats, dot
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.species import StarForming, check_star_forming
from camels_lake.stats.whole_box import check_whole_box

_PRODUCTS = ("snapshot", "subfind")
_KELVIN_LIMITS = 1e3, 10**8.5
_TEMPERATURE_ATTRS = {"long_name": "mass-weighted temperature of the gas", "units": "K"}
_NUMBERS_PER_SUBHALO = 8  # three sums, and a share of its position and of the catalog's columns


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class SubhaloTemperatures:
    """Compute the mass-weighted temperature of the gas within a radius of each subhalo.

    Reads the Subfind catalog and all gas, a block at a time. Without `members` it reads only the
    gas around the chosen subhalos.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.SUBHALO_GAS}

    Returns
    -------
    xarray.Dataset
        A table over ``row``, in the order of the catalog, with each subhalo's ``id``, its
        ``Temperature`` in K, and the ``gas_mass`` in Msun/h and number of ``cells`` that were
        averaged. The temperature is NaN for a subhalo without such gas.

    See Also
    --------
    cl.stats.subhalo_temperature_function : The number density of these temperatures.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.subhalo_temperatures(box, where="SubhaloMass > 1e12")
    >>> list(table), table.Temperature.dims, table.Temperature.units
    (['Temperature', 'gas_mass', 'cells'], ('row',), 'K')
    """

    where: str | None = None
    radius: str | float = "SubhaloHalfmassRad"
    members: bool = True
    star_forming: StarForming = "excluded"

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        check_flags(vars(self), "members")
        check_star_forming(self.star_forming)
        if not (isinstance(self.radius, str) or is_positive(self.radius)):
            raise UsageError(
                "radius is a length of the catalog or a positive number, "
                f"not {short_repr(self.radius)}."
            )

    @property
    def _definition_attrs(self) -> dict[str, Any]:
        """The attributes that record which subhalos and which gas were counted."""
        return {
            "where": self.where or "all subhalos",
            "radius": self.radius,
            "gas": "the subhalo's own cells" if self.members else "all cells in the sphere",
            "star_forming": self.star_forming,
        }

    def template(self, box: Box) -> xr.DataArray | xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return _temperature_table(np.empty(0, int), np.empty((3, 0)), self._definition_attrs)

    def memory(self, box: Box) -> int:
        """Return the bytes of the gas that is read at once, and of the sums of all subhalos."""
        numbers = _NUMBERS_PER_SUBHALO * box.catalog_columns("subhalos").rows
        scanning = 0 if self.members else scan_bytes(box.species("gas"), 1)
        return stream_bytes(box.row_counts(), numbers) + scanning

    def compute(self, box: Box) -> xr.DataArray | xr.Dataset:
        """Read the catalog and the gas, and return the table of temperatures."""
        catalog = box.catalog_columns("subhalos")
        catalog.check_subfind_was_run()
        ids = catalog.read(ID, Cut.from_options(self.where).rows(catalog))
        spheres = box.apertures(subhalo=ids, radius=self.radius)
        names = ["Masses", "Temperature"]
        if self.star_forming == "excluded" and box.species("gas").marks_star_formation:
            names.append("StarFormationRate")
        if not (len(ids) and box.count("gas")):
            sums = np.zeros((3, len(ids)))
        elif self.members:
            sums = _sum_member_gas(box, spheres, names)
        else:
            sums = _sum_all_gas(box, spheres, names)
        return _temperature_table(ids, sums, self._definition_attrs)


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class SubhaloTemperatureFunction(SubhaloTemperatures):
    """Compute the number density of subhalos in bins of the temperature of their gas.

    The temperatures are those of `cl.stats.subhalo_temperatures`, and the same data are read.
    Subhalos without a temperature are not counted.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.SUBHALO_GAS}
    bins
        The edges of the bins in K, or a number of logarithmic bins from 1e3 to 10^8.5 K.
    least_cells
        The fewest gas cells with which a subhalo's temperature counts.

    Returns
    -------
    xarray.DataArray
        dn/dlog10(T) per (comoving Mpc/h)^3, over ``Temperature`` in K. An empty bin is 0. The
        coordinates ``Temperature_low`` and ``Temperature_high`` are the edges.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> density = cl.stats.subhalo_temperature_function(box, least_cells=5)
    >>> dict(density.sizes), density.units
    ({'Temperature': 22}, '(cMpc/h)^-3 dex^-1')
    """

    bins: Bins = 22
    least_cells: int = 1

    def template(self, box: Box) -> xr.DataArray:
        """Check the bins, and return a result that has all its labels, and zeros for its values."""
        check_whole_box(box, "a number of subhalos per volume")
        check_count("least_cells", self.least_cells, 1, limits.PARTICLES.most)
        edges = bin_edges("bins", self.bins, _KELVIN_LIMITS)
        if edges[0] <= 0:
            raise UsageError(
                f"The edges are in K, and bins from {edges[0]:g} have no width in dex."
            )
        attrs = {
            "long_name": "dn/dlog10(T)",
            "units": "(cMpc/h)^-3 dex^-1",
            "least_cells": self.least_cells,
        }
        attrs |= self._definition_attrs
        coords = bin_labels("Temperature", edges, _TEMPERATURE_ATTRS)
        zeros = np.zeros(len(edges) - 1)
        return xr.DataArray(zeros, coords, "Temperature", "number_density", attrs)

    def compute(self, box: Box) -> xr.DataArray:
        """Compute the subhalos' temperatures, and return their labelled number density."""
        result, table = self.template(box), super().compute(box)
        edges = np.append(result.Temperature_low, result.Temperature_high[-1])
        temperatures = table.Temperature.values[table.cells.values >= self.least_cells]
        counts = np.histogram(temperatures, edges)[0]
        return result.copy(data=counts / (np.diff(np.log10(edges)) * box.size**3))


subhalo_temperatures = statistic(
    SubhaloTemperatures, id="subhalo_temperatures", version=1, needs=_PRODUCTS
)
subhalo_temperature_function = statistic(
    SubhaloTemperatureFunction, id="subhalo_temperature_function", version=1, needs=_PRODUCTS
)


def _temperature_table(ids: np.ndarray, sums: np.ndarray, attrs: dict[str, Any]) -> xr.Dataset:
    """Return a table of each subhalo's mass-weighted `Temperature`, `gas_mass` and `cells`.

    `sums` has the number of cells, their mass and their mass times T, over (3, subhalo).
    """
    cells, mass, mass_kelvin = sums
    with np.errstate(invalid="ignore"):
        variables = {
            "Temperature": (ROW, mass_kelvin / mass, _TEMPERATURE_ATTRS),
            "gas_mass": (ROW, mass, {"long_name": "mass of those cells", "units": "Msun/h"}),
            "cells": (ROW, cells.astype(int), {"long_name": "gas cells counted", "units": "1"}),
        }
    description = {"long_name": "temperatures of subhalos", "kind": "subhalos"}
    return xr.Dataset(variables, {ID: (ROW, ids)}, description | attrs)


def _sum_member_gas(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    """Sum each subhalo's own gas within its sphere, in one pass however many subhalos there are.

    `names` are the mass, the temperature and, to leave out star-forming cells, their rate. Returns
    the sums of cells, mass and mass times T, over (3, sphere).
    """
    assert spheres.ids is not None and spheres.radii is not None
    sphere_of_subhalo = np.full(box.catalog_columns("subhalos").rows, NO_ID)
    sphere_of_subhalo[spheres.ids] = np.arange(len(spheres))
    geometry = sphere_of_subhalo, spheres.centers, spheres.radii, spheres.size

    def add_block(sums: np.ndarray, subhalo_ids: np.ndarray, *values: np.ndarray) -> None:
        """Add each cell of a block to its own subhalo's sums, if it lies within the sphere.

        If `values` include the star-formation rate, star-forming cells are skipped.
        """
        mass, kelvin, *rate, positions = map(as_floats, values)
        if rate:
            subhalo_ids = np.where(rate[0] <= 0, subhalo_ids, NO_ID)
        add_within_spheres(sums, subhalo_ids, positions, mass, kelvin, *geometry)

    stream = box.stream("gas", ["SubhaloID", *names], vectors=["Coordinates"])
    return stream.total(add_block, (3, len(spheres)))


def _sum_all_gas(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    """Sum all gas in each sphere, whichever subhalo it belongs to.

    `names` are the mass, the temperature and, to leave out star-forming cells, their rate. Returns
    the sums of cells, mass and mass times T, over (3, sphere).
    """

    def sum_piece(piece: AperturePiece) -> tuple[float, float, float]:
        """Return the number, mass and mass times T of some of the cells in one sphere.

        If the piece includes the star-formation rate, star-forming cells are skipped.
        """
        mass, kelvin, *rate = piece.values
        if rate:
            mass, kelvin = mass[rate[0] <= 0], kelvin[rate[0] <= 0]
        return len(mass), mass.sum(dtype=float), dot(mass, kelvin)

    gas, sums = box.species("gas"), np.zeros((3, len(spheres)))
    fields = [gas.field(name, "comoving") for name in names]
    for sphere, piece_sums in ApertureScan(gas, spheres, fields).map(sum_piece):
        sums[:, sphere] += piece_sums
    return sums
