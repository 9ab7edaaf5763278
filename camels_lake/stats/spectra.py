"""The power spectrum of one box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.modes import bins_of
from camels_lake.kernels.spectrum import Estimator, Layout, fit_layout, measure
from camels_lake.resources import memory
from camels_lake.stats.clouds import MASSIVE, cloud_of, slab_count
from camels_lake.stats.statistic import statistic

LARGEST_MESH = 4096


def _mesh(box: Box, mesh: int | None) -> int:
    if mesh is None:
        rows = box.stored.unit.rows
        return 2 * max(1, round((rows[1] or max(rows)) ** (1 / 3)))
    if not isinstance(mesh, int | np.integer) or not 2 <= mesh <= LARGEST_MESH:
        raise UsageError(f"mesh is a whole number from 2 to {LARGEST_MESH}, not {mesh!r}.")
    return int(mesh)


def _layout(box: Box, mesh: int | None) -> Layout:
    return fit_layout(Estimator(_mesh(box, mesh)), 1, slab_count(box), memory.budget)


def _template(box: Box, species: str | Sequence[str], mesh: int | None, wind: bool) -> xr.DataArray:
    names = list(species) if isinstance(species, list | tuple) else [species]
    for name in names or [None]:
        check_choice("species", name, MASSIVE)
    mesh = _mesh(box, mesh)
    bins, fundamental = bins_of(mesh), 2 * np.pi / box.size
    coords: dict[str, Any] = {
        "species": names,
        "k": ("k", bins.mean_n * fundamental, {"units": "h/Mpc", "long_name": "wavenumber"}),
        "modes": ("k", bins.modes, {"long_name": "independent modes"}),
    }
    attrs = {
        "long_name": "power spectrum",
        "units": "(Mpc/h)^3",
        "mesh": mesh,
        "window": "cic",
        "wind": "counted as stars" if wind else "left out",
        "box_size_Mpc_h": box.size,
        "k_nyquist": fundamental * mesh / 2,
    }
    power = np.full((len(names), len(bins.modes)), np.nan)
    result = xr.DataArray(power, coords, ("species", "k"), "power", attrs)
    if isinstance(species, str):
        return result.squeeze("species", drop=True).assign_attrs(species=species)
    return result


@statistic(version=1, template=_template, memory=lambda box, mesh, **_: _layout(box, mesh).bytes)
def power_spectrum(
    box: Box, species: str | Sequence[str] = "matter", mesh: int | None = None, *, wind: bool = True
) -> xr.DataArray:
    """P(k) in (Mpc/h)^3 over `k` in h/Mpc, as `Lake.power_spectrum` describes."""
    result = _template(box, species, mesh, wind)
    estimator, layout = Estimator(_mesh(box, mesh)), _layout(box, mesh)
    names = [species] if isinstance(species, str) else species
    spectra = [measure([cloud_of(box, name, wind)], estimator, layout).power for name in names]
    return result.copy(data=np.reshape(spectra, result.shape) * box.size**3)
