"""Aperture photometry of ready-made maps and stamps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    UsageError,
    check_flags,
    check_units,
    is_number,
    refusing_unknown_options,
    short_repr,
)
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.sky.geometry import (
    IMAGE_DIMS,
    Images,
    check_same_observer,
    image_fields,
    is_periodic,
    pixel_arcminutes,
    pixel_step,
    whole_images,
)
from camels_lake.stats.imaging import angles


@fill_docstring
@refusing_unknown_options
@records_provenance
def photometry(
    images: Images,
    radii: angles.Radii = angles.DEFAULT_RADII,
    *,
    compensated: bool = True,
    center: Sequence[float] | None = None,
    observed_z: float | None = None,
    box: Box | None = None,
) -> Images:
    """Integrate maps or stamps over apertures on the sky, after any `cl.sky.apply_beam`.

    A pixel counts by the exact share of its area that is inside. A map of a whole box wraps around.
    The result is lazy if the images are.

    Parameters
    ----------
    {statistics.SKY_IMAGES}
    {statistics.FILTER}
    center
        The apertures' centre as (u, v), in the unit of those coordinates. The default is the halo
        of a stamp, and the middle of a map.
    {statistics.OBSERVED_Z}
    {statistics.IMAGE_BOX}

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The integrals in the images' units times arcmin^2, with ``theta`` in place of (u, v). An
        image that is all NaN, such as a gap, gives NaN.

    Raises
    ------
    UsageError
        If an aperture or its ring runs off an image, or into the NaN that a beam leaves at its
        edge. Lazy images may raise this only when they are computed.

    See Also
    --------
    cl.stats.aperture_photometry : The same from the particles, which is faster and has no pixels.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> stamps = lake.apply(cl.stats.stamps, fields="y", width=8, top=1, by="GroupMass")
    >>> seen = cl.sky.apply_beam(stamps.y, 1.6, observed_z=0.5)
    >>> signal = cl.sky.photometry(seen, [1, 2, 3], observed_z=0.5)
    >>> dict(signal.sizes), signal.units
    ({'row': 4, 'theta': 3}, 'arcmin^2')
    """
    check_flags({"compensated": compensated}, "compensated")
    arcminutes, measured = angles.checked_radii(radii), {}
    for name, field in image_fields("photometry", images).items():
        check_same_observer(field, observed_z)
        geometry = _center_in_pixels(field, center), is_periodic(field)
        values = xr.apply_ufunc(
            functools.partial(_integrals, arcminutes, bool(compensated), *geometry),
            whole_images(field),
            pixel_arcminutes(field, observed_z, box),
            input_core_dims=[IMAGE_DIMS, []],
            output_core_dims=[[angles.THETA]],
            dask="parallelized",
            output_dtypes=[float],
            dask_gufunc_kwargs={"output_sizes": {angles.THETA: len(arcminutes)}},
        )
        attrs = angles.photometry_attrs(field.attrs, compensated) | angles.observer_attrs(
            observed_z
        )
        measured[name] = xr.Variable(values.dims, values.data, attrs)
    coords = {n: c.variable for n, c in images.coords.items() if set(IMAGE_DIMS).isdisjoint(c.dims)}
    coords.update(angles.theta_coords(arcminutes))
    if isinstance(images, xr.Dataset):
        return xr.Dataset(measured, coords, images.attrs)
    return xr.DataArray(measured[images.name], coords, name=images.name)


def _center_in_pixels(image: xr.DataArray, center: Any) -> tuple[float, float]:
    """Check the option `center`, and return it in pixels from the image's lowest corner."""
    if center is None:
        is_stamp = "rotation" in image.coords
        center = [0.0 if is_stamp else float(image[dim].mean()) for dim in IMAGE_DIMS]
    check_units("center", center, image["u"].attrs.get("units"))
    point = np.asarray(center).tolist() if hasattr(center, "dtype") else center
    if not (isinstance(point, list | tuple) and len(point) == 2 and all(map(is_number, point))):
        raise UsageError(f"center is two numbers, u and v, not {short_repr(center)}.")
    u, v = (
        (value - float(image[dim][0])) / pixel_step(image) + 0.5
        for value, dim in zip(point, IMAGE_DIMS, strict=True)
    )
    return u, v


def _disc_shares(radius: float, u_edges: np.ndarray, v_edges: np.ndarray) -> np.ndarray:
    """Return the area of each pixel that lies in a disc, given their edges from its centre."""

    def under_arc(u: np.ndarray) -> np.ndarray:
        """Return the area of the upper half of the disc from 0 to u."""
        height = np.sqrt((radius - u) * (radius + u))
        return (u * height + radius**2 * np.arctan2(u, height)) / 2

    u, v = np.minimum(abs(u_edges), radius)[:, None], np.minimum(abs(v_edges), radius)
    crossing = np.minimum(u, np.sqrt((radius - v) * (radius + v)))  # where the arc falls below v
    to_corners = crossing * v + under_arc(u) - under_arc(crossing)
    signed = to_corners * np.outer(np.sign(u_edges), np.sign(v_edges))
    return np.diff(np.diff(signed, axis=0), axis=1)


def _integrals(
    radii: np.ndarray,
    compensated: bool,
    center: tuple[float, float],
    periodic: bool,
    images: np.ndarray,
    pixel_sizes: np.ndarray,
) -> np.ndarray:
    """Return the integrals over (..., radius) of images over (..., u, v).

    `radii` and `pixel_sizes` are in arcminutes, and `center` in pixels from the lowest corner.
    """
    pixel_sizes, sides = np.broadcast_to(pixel_sizes, images.shape[:-2]), images.shape[-2:]
    integrals = np.full((*pixel_sizes.shape, len(radii)), np.nan)
    outermost = radii[-1] * (angles.RING_RADIUS if compensated else 1)
    has_values = ~np.isnan(images).all(axis=(-2, -1))
    for pixel in np.unique(pixel_sizes[has_values & (pixel_sizes > 0)]).tolist():
        reach = outermost / pixel
        rooms = [
            side / 2 if periodic else min(at, side - at)
            for at, side in zip(center, sides, strict=True)
        ]
        if reach > min(rooms):
            raise _off_edge_error(outermost, f"an image ends at {max(min(rooms), 0) * pixel:.3g}")
        u, v = (np.arange(math.floor(at - reach), math.ceil(at + reach) + 1) for at in center)
        chosen = has_values & (pixel_sizes == pixel)
        near = images[chosen][:, u[:-1, None] % sides[0], v[:-1] % sides[1]].astype(float)
        edges = u - center[0], v - center[1]
        is_blank = np.isnan(near)
        if (is_blank & (_disc_shares(reach, *edges) > 1e-9)).any():
            raise _off_edge_error(outermost, "an image has NaN there, as a beam leaves at its edge")
        near[is_blank], columns = 0, []
        for radius in radii / pixel:
            weights = _disc_shares(radius, *edges)
            if compensated:
                weights = 2 * weights - _disc_shares(angles.RING_RADIUS * radius, *edges)
            columns.append(pixel**2 * np.einsum("nuv,uv->n", near, weights))
        integrals[chosen] = np.transpose(columns)
    return integrals


def _off_edge_error(reach: float, obstacle: str) -> UsageError:
    """Return the error for an aperture that reaches this many arcminutes, past an obstacle."""
    return UsageError(
        f"The largest aperture, with any ring, reaches {reach:.3g} arcminutes from the centre, but "
        f"{obstacle}. Use wider images or smaller radii, or cl.stats.aperture_photometry, which "
        "needs no images."
    )
