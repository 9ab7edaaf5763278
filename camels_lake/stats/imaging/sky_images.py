"""The geometry on the sky of ready-made maps and stamps."""

from typing import Any, TypeVar

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.errors import UsageError, short_repr
from camels_lake.stats.imaging.sky import (
    arcminute_in,
    arcminute_length,
    check_observed_z,
    observer_attrs,
)

Images = TypeVar("Images", xr.DataArray, xr.Dataset)

IMAGE_DIMS = ["u", "v"]
BEAM_ATTR = "beam_arcmin"


def image_fields(function: str, images: Any) -> dict[Any, xr.DataArray]:
    """Return the fields of maps or stamps by name, or raise a UsageError that names `function`."""
    fields = {}
    if isinstance(images, xr.DataArray):
        fields = {images.name: images}
    elif isinstance(images, xr.Dataset):
        fields = dict(images.items())
    if not fields or not all(
        dim in field.dims and dim in field.coords for field in fields.values() for dim in IMAGE_DIMS
    ):
        raise UsageError(
            f"{function} takes a result of maps or stamps, with its coordinates u and v, not "
            f"{short_repr(getattr(images, 'dims', type(images).__name__))}."
        )
    for name, field in fields.items():
        if field.attrs.get("per", "area") != "area":
            raise UsageError(
                f"{name} is a mean by {field.attrs['per']}, and {function} adds pixels up. Choose "
                'fields that are sums, as in images[["y", "kSZ"]].'
            )
    return fields


def pixel_step(image: xr.DataArray) -> float:
    """Return the side of a pixel in the unit of `u`. Raises a UsageError unless pixels are square."""
    steps = np.concatenate([np.diff(image[dim].values) for dim in IMAGE_DIMS])
    if min(image.sizes[dim] for dim in IMAGE_DIMS) < 2 or not (
        steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-4, atol=0)
    ):
        raise UsageError(
            "u and v must rise in equal steps, over two pixels or more. Pass whole images, or cut "
            "them with slices."
        )
    return float(steps.mean())


def is_periodic(image: xr.DataArray) -> bool:
    """Return whether an image is an uncut map of a whole periodic box."""
    sides = [image.sizes[dim] * pixel_step(image) for dim in IMAGE_DIMS]
    is_whole = np.allclose(sides, image.attrs.get("width_Mpc_h", 0), rtol=1e-6)
    return bool(image.attrs.get("periodic", False) and is_whole)


def pixel_arcminutes(image: xr.DataArray, observed_z: float | None, box: Box | None) -> xr.Variable:
    """Return the side of each image's pixels in arcminutes; NaN where a gap has no redshift."""
    pixel = xr.Variable((), pixel_step(image))
    if image["u"].attrs.get("units") != "cMpc/h":
        if "width" not in image.coords:
            raise UsageError(
                "u is not in cMpc/h, and no coordinate `width` gives its unit. Pass maps or stamps "
                "with all their coordinates."
            )
        pixel = pixel * image["width"].variable
    return pixel / _arcminute_lengths(image, observed_z, box)


def _arcminute_lengths(image: xr.DataArray, observed_z: float | None, box: Box | None) -> Any:
    """Return the comoving Mpc/h that an arcminute spans, from the images' coordinates or a box."""
    check_observed_z(observed_z)
    if {"redshift", "Omega0"} <= set(image.coords):
        if box is not None:
            raise UsageError("box= has no effect on images with their own cosmology. Leave it out.")
    elif isinstance(box, Box):
        return arcminute_in(box, observed_z)
    else:
        raise UsageError(
            "Angles need the coordinates `redshift` and `Omega0`, which the results of a lake "
            "have. For images that were computed from one Box, pass it as box=."
        )

    def length(redshift: float, omega_matter: float, omega_lambda: float) -> float:
        """Return the length of an arcminute in one box, or NaN for a gap."""
        if np.isnan(redshift):
            return np.nan
        if not omega_matter > 0:
            raise UsageError("A run of these images has no Omega0. Ingest again with --parameters.")
        return arcminute_length("An image", redshift, omega_matter, omega_lambda, observed_z)

    matter = image["Omega0"].variable.compute()
    vacuum = (
        image["OmegaLambda"].variable.compute() if "OmegaLambda" in image.coords else 1 - matter
    )
    redshifts = image["redshift"].variable.compute()
    with np.errstate(invalid="ignore"):
        return xr.apply_ufunc(
            np.vectorize(length, [float]), redshifts, matter, vacuum, keep_attrs=False
        )


def whole_images(image: xr.DataArray) -> xr.Variable:
    """Return the values of images, with each image in one chunk if they are lazy."""
    values = image.variable
    return values.chunk(dict.fromkeys(IMAGE_DIMS, -1)) if values.chunks else values


def check_same_observer(image: xr.DataArray, observed_z: float | None) -> None:
    """Raise a UsageError if a beam was applied to the images at another `observed_z`."""
    [(name, now)] = observer_attrs(observed_z).items()
    if (earlier := image.attrs.get(name, now)) != now:
        raise UsageError(
            f"These images got their beam with observed_z as {earlier}, and now it is {now}. Pass "
            "the same observed_z."
        )
