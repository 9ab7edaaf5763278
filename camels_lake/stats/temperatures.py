"""The temperature of the gas in each subhalo, and the number density of subhalos against it."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.apertures import Apertures, apertures_of
from camels_lake.box.box import Box
from camels_lake.box.catalog import ID, NONE, Catalog
from camels_lake.box.cuts import Cut
from camels_lake.box.particles import Particles
from camels_lake.box.visits import Piece, Visits
from camels_lake.errors import UsageError, check_count, check_flags, is_positive, shown
from camels_lake.kernels.members import add_within_spheres
from camels_lake.resources import cores
from camels_lake.results.statistic import statistic
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import Bins, bin_labels, edges_of
from camels_lake.stats.star_forming import StarForming, check_star_forming
from camels_lake.stats.sums import Stream, dot, summing_bytes
from camels_lake.store.manifest import BLOCK_ROWS

_NEEDS = ("snapshot", "subfind")
_RADIUS = "SubhaloHalfmassRad"
_LIMITS = 1e3, 10**8.5
_KELVIN = {"long_name": "mass-weighted temperature of the gas", "units": "K"}
_SUBHALO_NUMBERS = 8  # three sums, and a share of its place and of the catalog's columns
_VISITED_ROW_BYTES = 160


def _definitions(
    where: str | None, radius: str | float, members: bool, star_forming: str, **_: Any
) -> dict[str, Any]:
    check_flags({"members": members}, "members")
    check_star_forming(star_forming)
    if not (isinstance(radius, str) or is_positive(radius)):
        raise UsageError(
            f"radius is a length of the catalog or a positive number, not {shown(radius)}."
        )
    return {
        "where": where or "all subhalos",
        "radius": radius,
        "gas": "the subhalo's own cells" if members else "all cells in the sphere",
        "star_forming": star_forming,
    }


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


def _bytes(box: Box, members: bool, **_: Any) -> int:
    summing = summing_bytes(box, _SUBHALO_NUMBERS * Catalog(box.stored, "subhalos").rows)
    if members:
        return summing
    layer = max(BLOCK_ROWS, *np.diff(Particles(box.stored, "gas").slab_offsets).tolist())
    return summing + min(cores() * layer, box.count("gas")) * _VISITED_ROW_BYTES


def _of_members(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    """One pass over the gas, whose cost does not grow with the number of subhalos."""
    assert spheres.ids is not None and spheres.radii is not None
    sphere_of = np.full(Catalog(box.stored, "subhalos").rows, NONE)
    sphere_of[spheres.ids] = np.arange(len(spheres))
    geometry = sphere_of, spheres.centers, spheres.radii, spheres.size

    def add(sums: np.ndarray, owners: np.ndarray, *values: np.ndarray) -> None:
        mass, kelvin, *rate, positions = values
        counted = np.where(rate[0] <= 0, owners, NONE) if rate else owners
        add_within_spheres(sums, counted, positions, mass, kelvin, *geometry)

    stream = Stream(box, "gas", ["SubhaloID", *names], vectors=["Coordinates"])
    return stream.total(add, (3, len(spheres)))


def _of_spheres(box: Box, spheres: Apertures, names: list[str]) -> np.ndarray:
    def measure(piece: Piece) -> tuple[float, float, float]:
        mass, kelvin, *rate = piece.values
        if rate:
            mass, kelvin = mass[rate[0] <= 0], kelvin[rate[0] <= 0]
        return len(mass), mass.sum(dtype=float), dot(mass, kelvin)

    gas, sums = Particles(box.stored, "gas"), np.zeros((3, len(spheres)))
    fields = [gas.field(name, "comoving") for name in names]
    for number, part in Visits(gas, spheres, fields).map(measure):
        sums[:, number] += part
    return sums


@statistic(
    version=1,
    needs=_NEEDS,
    template=lambda box, **o: _table(np.empty(0, int), np.empty((3, 0)), _definitions(**o)),
    memory=_bytes,
)
def subhalo_temperatures(
    box: Box,
    *,
    where: str | None = None,
    radius: str | float = _RADIUS,
    members: bool = True,
    star_forming: StarForming = "excluded",
) -> xr.Dataset:
    """A `row` for each subhalo that meets `where`: `Temperature` in K, `gas_mass` and `cells`.

    The mean by mass over its own gas within `radius` of its position, or over all gas there
    without `members`. `radius` is a length of the catalog, such as "2 * SubhaloHalfmassRadType[4]",
    or a number of comoving Mpc/h. NaN without such gas. Streams the gas.
    """
    attrs, catalog = (
        _definitions(where, radius, members, star_forming),
        Catalog(box.stored, "subhalos"),
    )
    ids = catalog.read(ID, Cut.of(where, None, None).rows(catalog))
    spheres = apertures_of(box.stored, {"subhalo": ids, "radius": radius})
    names = ["Masses", "Temperature", *["StarFormationRate"] * (star_forming == "excluded")]
    sums = np.zeros((3, len(ids)))
    if len(ids) and box.count("gas"):
        sums = (_of_members if members else _of_spheres)(box, spheres, names)
    return _table(ids, sums, attrs)


def _function_template(box: Box, bins: Bins, least_cells: int, **options: Any) -> xr.DataArray:
    check_count("least_cells", least_cells, 1, limits.PARTICLES.most)
    edges = edges_of("bins", bins, _LIMITS)
    if edges[0] <= 0:
        raise UsageError(f"The edges are in K, and bins from {edges[0]:g} have no width in dex.")
    attrs = {"long_name": "dn/dlog10(T)", "units": "(cMpc/h)^-3 dex^-1", "least_cells": least_cells}
    coords, zeros = bin_labels("Temperature", edges, _KELVIN), np.zeros(len(edges) - 1)
    attrs |= _definitions(**options)
    return xr.DataArray(zeros, coords, "Temperature", "number_density", attrs)


@statistic(version=1, needs=_NEEDS, template=_function_template, memory=_bytes)
def subhalo_temperature_function(
    box: Box,
    *,
    bins: Bins = 22,
    least_cells: int = 1,
    where: str | None = None,
    radius: str | float = _RADIUS,
    members: bool = True,
    star_forming: StarForming = "excluded",
) -> xr.DataArray:
    """Subhalos per (comoving Mpc/h)^3 and per dex, over `Temperature` in K.

    `bins` are edges, or a number of logarithmic bins from 1e3 to 10^8.5 K. A subhalo counts if its
    temperature rests on `least_cells`. The other options are those of `subhalo_temperatures`.
    Streams the gas.
    """
    options = {"where": where, "radius": radius, "members": members, "star_forming": star_forming}
    result, table = (
        _function_template(box, bins, least_cells, **options),
        subhalo_temperatures(box, **options),
    )
    edges = np.append(result.Temperature_low, result.Temperature_high[-1])
    counts, _ = np.histogram(table.Temperature.values[table.cells.values >= least_cells], edges)
    return result.copy(data=counts / (np.diff(np.log10(edges)) * box.size**3))
