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
from camels_lake.errors import UsageError, check_count, check_flags, is_positive, short_repr
from camels_lake.kernels.halos.members import add_within_spheres
from camels_lake.results import statistic
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import dot
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.species import StarForming, check_star_forming

_NEEDS = ("snapshot", "subfind")
_RADIUS = "SubhaloHalfmassRad"
_LIMITS = 1e3, 10**8.5
_KELVIN = {"long_name": "mass-weighted temperature of the gas", "units": "K"}
_SUBHALO_NUMBERS = 8  # three sums, and a share of its place and of the catalog's columns


def _table(ids: np.ndarray, sums: np.ndarray, attrs: dict[str, Any]) -> xr.Dataset:
    cells, mass, heat = sums
    with np.errstate(invalid="ignore"):
        variables = {
            "Temperature": (ROW, heat / mass, _KELVIN),
            "gas_mass": (ROW, mass, {"long_name": "mass of those cells", "units": "Msun/h"}),
            "cells": (ROW, cells.astype(int), {"long_name": "gas cells counted", "units": "1"}),
        }
    about = {"long_name": "temperatures of subhalos", "kind": "subhalos"}
    return xr.Dataset(variables, {ID: (ROW, ids)}, about | attrs)


def _of_members(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    """One pass over the gas, whose cost does not grow with the number of subhalos."""
    assert spheres.ids is not None and spheres.radii is not None
    sphere_of = np.full(box.catalog_columns("subhalos").rows, NO_ID)
    sphere_of[spheres.ids] = np.arange(len(spheres))
    geometry = sphere_of, spheres.centers, spheres.radii, spheres.size

    def add(sums: np.ndarray, owners: np.ndarray, *values: np.ndarray) -> None:
        mass, kelvin, *rate, positions = values
        counted = np.where(rate[0] <= 0, owners, NO_ID) if rate else owners
        add_within_spheres(sums, counted, positions, mass, kelvin, *geometry)

    stream = box.stream("gas", ["SubhaloID", *names], vectors=["Coordinates"])
    return stream.total(add, (3, len(spheres)))


def _of_spheres(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    def measure(piece: AperturePiece) -> tuple[float, float, float]:
        mass, kelvin, *rate = piece.values
        if rate:
            mass, kelvin = mass[rate[0] <= 0], kelvin[rate[0] <= 0]
        return len(mass), mass.sum(dtype=float), dot(mass, kelvin)

    gas, sums = box.species("gas"), np.zeros((3, len(spheres)))
    fields = [gas.field(name, "comoving") for name in names]
    for number, part in ApertureScan(gas, spheres, fields).map(measure):
        sums[:, number] += part
    return sums


@dataclass(frozen=True, kw_only=True)
class SubhaloTemperatures:
    """A `row` for each subhalo that meets `where`: `Temperature` in K, `gas_mass` and `cells`.

    The mean by mass over its own gas within `radius` of its position, or over all gas there
    without `members`. `radius` is a length of the catalog, such as "2 * SubhaloHalfmassRadType[4]",
    or a number of comoving Mpc/h. NaN without such gas. Streams the gas.
    """

    where: str | None = None
    radius: str | float = _RADIUS
    members: bool = True
    star_forming: StarForming = "excluded"

    def __post_init__(self) -> None:
        check_flags(vars(self), "members")
        check_star_forming(self.star_forming)
        if not (isinstance(self.radius, str) or is_positive(self.radius)):
            raise UsageError(
                f"radius is a length of the catalog or a positive number, not {short_repr(self.radius)}."
            )

    @property
    def _definitions(self) -> dict[str, Any]:
        return {
            "where": self.where or "all subhalos",
            "radius": self.radius,
            "gas": "the subhalo's own cells" if self.members else "all cells in the sphere",
            "star_forming": self.star_forming,
        }

    def template(self, box: Box) -> xr.DataArray | xr.Dataset:
        return _table(np.empty(0, int), np.empty((3, 0)), self._definitions)

    def memory(self, box: Box) -> int:
        numbers = _SUBHALO_NUMBERS * box.catalog_columns("subhalos").rows
        visiting = 0 if self.members else scan_bytes(box.species("gas"), 1)
        return stream_bytes(box.row_counts(), numbers) + visiting

    def compute(self, box: Box) -> xr.DataArray | xr.Dataset:
        catalog = box.catalog_columns("subhalos")
        ids = catalog.read(ID, Cut.from_options(self.where).rows(catalog))
        spheres = box.apertures(subhalo=ids, radius=self.radius)
        rate = ["StarFormationRate"] if self.star_forming == "excluded" else []
        sums = np.zeros((3, len(ids)))
        if len(ids) and box.count("gas"):
            add_up = _of_members if self.members else _of_spheres
            sums = add_up(box, spheres, ["Masses", "Temperature", *rate])
        return _table(ids, sums, self._definitions)


@dataclass(frozen=True, kw_only=True)
class SubhaloTemperatureFunction(SubhaloTemperatures):
    """Subhalos per (comoving Mpc/h)^3 and per dex, over `Temperature` in K.

    `bins` are edges, or a number of logarithmic bins from 1e3 to 10^8.5 K. A subhalo counts if its
    temperature rests on `least_cells`. The other options are those of `subhalo_temperatures`.
    Streams the gas.
    """

    bins: Bins = 22
    least_cells: int = 1

    def template(self, box: Box) -> xr.DataArray:
        check_count("least_cells", self.least_cells, 1, limits.PARTICLES.most)
        edges = bin_edges("bins", self.bins, _LIMITS)
        if edges[0] <= 0:
            raise UsageError(
                f"The edges are in K, and bins from {edges[0]:g} have no width in dex."
            )
        attrs = {
            "long_name": "dn/dlog10(T)",
            "units": "(cMpc/h)^-3 dex^-1",
            "least_cells": self.least_cells,
        }
        coords, zeros = bin_labels("Temperature", edges, _KELVIN), np.zeros(len(edges) - 1)
        return xr.DataArray(
            zeros, coords, "Temperature", "number_density", attrs | self._definitions
        )

    def compute(self, box: Box) -> xr.DataArray:
        result, table = self.template(box), super().compute(box)
        edges = np.append(result.Temperature_low, result.Temperature_high[-1])
        counted = table.Temperature.values[table.cells.values >= self.least_cells]
        return result.copy(
            data=np.histogram(counted, edges)[0] / (np.diff(np.log10(edges)) * box.size**3)
        )


subhalo_temperatures = statistic(
    SubhaloTemperatures, id="subhalo_temperatures", version=1, needs=_NEEDS
)
subhalo_temperature_function = statistic(
    SubhaloTemperatureFunction, id="subhalo_temperature_function", version=1, needs=_NEEDS
)
