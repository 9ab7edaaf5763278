"""Where one map, or one plane of a grid, lies in its box."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from camels_lake.errors import UsageError, listing
from camels_lake.plot.labels import escape_mathtext, typeset_units

_AXES = "xyz"


def one_plane(data: Any, kind: Any) -> Any:
    """`data`, computed, over only its two image dimensions. Nothing is read if it holds more."""
    if not isinstance(data, kind):
        wanted = 'one field, such as maps["Mgas"]' if kind is xr.DataArray else "a Dataset of maps"
        raise UsageError(f"This draws {wanted}, not a {type(data).__name__}.")
    if isinstance(data, xr.Dataset) and len(data):  # a stamp's centre and rotation are over others
        data = data.drop_dims(set(data.dims).difference(*(field.dims for field in data.values())))
    dims = [dim for dim in ("u", "v", *_AXES) if dim in data.dims]
    sizes = data.sizes
    if len(dims) != 2:
        raise UsageError(f"A picture is over (u, v) or two of x, y and z, not ({listing(sizes)}).")
    if extra := [f"{dim} ({size})" for dim, size in sizes.items() if dim not in dims and size != 1]:
        raise UsageError(f"A picture shows one map, but there are several along {listing(extra)}.")
    only = {dim: 0 for dim in sizes if dim not in dims}
    return data.isel(only).transpose(*dims).compute()


def title_of(plane: xr.DataArray | xr.Dataset) -> str:
    known = {name: coord.item() for name, coord in plane.coords.items() if not coord.ndim}
    words = [known["run"]] if "run" in known else []
    if np.isfinite(known.get("redshift", np.nan)):
        words.append(f"redshift {abs(known['redshift']):.2f}")
    if {"slab", "axis"} <= known.keys():
        words.append(f"slab {known['slab']} along {known['axis']}")
    return escape_mathtext(", ".join(words))


@dataclass(frozen=True)
class _Side:
    name: str
    edges: tuple[float, float]


def _side(plane: xr.DataArray, number: int) -> _Side:
    name, attrs, corner = str(plane.dims[number]), plane.attrs, 0.0
    centres, width = plane[name].values, attrs.get("width_Mpc_h", 1.0)
    half = (centres[1] - centres[0] if len(centres) > 1 else width / attrs.get("pixels", 1)) / 2
    if name not in _AXES and "axis" in plane.coords and "center_Mpc_h" in attrs:
        axis = (_AXES.index(plane["axis"].item()) + 1 + number) % 3
        name, corner = _AXES[axis], attrs["center_Mpc_h"][axis] - width / 2
    return _Side(name, (corner + centres[0] - half, corner + centres[-1] + half))


def show(ax: Axes, plane: xr.DataArray, pixels: np.ndarray, **style: Any) -> AxesImage:
    """Draw `pixels`, which are indexed as `plane` is: across, then up."""
    across, up = _side(plane, 0), _side(plane, 1)
    extent = (*across.edges, *up.edges)
    drawn = ax.imshow(pixels.swapaxes(0, 1), origin="lower", extent=extent, **style)
    units = typeset_units(plane[plane.dims[0]].attrs.get("units", "cMpc/h"))
    ax.set(xlabel=f"${across.name}$ [{units}]", ylabel=f"${up.name}$ [{units}]")
    ax.set_title(title_of(plane), fontsize="medium")
    return drawn
