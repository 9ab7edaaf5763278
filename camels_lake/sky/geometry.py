"""The geometry on the sky of ready-made maps and stamps."""

from typing import Any, TypeVar

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.errors import UsageError, short_repr
from camels_lake.query.table_boxes import RECORD, read_record
from camels_lake.stats.imaging.angles import (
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
    """Return the side of a pixel in the unit of `u`. Raises a UsageError unless it is square."""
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
    """Return the comoving Mpc/h that an arcminute spans, from a box or the images' own labels."""
    check_observed_z(observed_z)
    if box is not None:
        _check_of_box(image, box)
        return arcminute_in(box, observed_z)

    def length(redshift: float, omega_matter: float) -> float:
        """Return the length of an arcminute in one box, or NaN for a gap."""
        if np.isnan(redshift):
            return np.nan
        if not omega_matter > 0:
            raise UsageError("A run of these images has no Omega0. Ingest again with --parameters.")
        return arcminute_length("An image", redshift, omega_matter, 1 - omega_matter, observed_z)

    matter = _matter_densities(image)
    if matter is None or "redshift" not in image.coords:
        raise UsageError(
            "Angles need each run's redshift and Omega0, which the results of a lake record. For "
            "images that were computed from one Box, pass it as box=."
        )
    redshifts, lengths = image["redshift"].variable.compute(), np.vectorize(length, [float])
    with np.errstate(invalid="ignore"):
        return xr.apply_ufunc(lengths, redshifts, matter, keep_attrs=False)


def _check_of_box(image: xr.DataArray, box: Any) -> None:
    """Raise a UsageError unless `box` is a Box, and labelled images are of its run and output."""
    if not isinstance(box, Box):
        raise UsageError(f"box= takes a Box, as from lake.box(), not a {type(box).__name__}.")
    for name in ("run", "snapshot"):
        if name in image.coords and np.any(image[name].values != getattr(box, name)):
            raise UsageError(f"These images are not all of {box.label}. Leave box= out.")


def _matter_densities(image: xr.DataArray) -> xr.Variable | None:
    """Return the Omega0 of each image, from its coordinate or a table's record; else None."""
    if "Omega0" in image.coords:
        return image["Omega0"].variable.compute()
    labels = "suite", "volume", "run"
    if not set(labels) <= set(image.coords) or RECORD not in image["run"].attrs:
        return None
    known = {}
    for part in read_record(image["run"].attrs[RECORD]).parts:
        boxes = part.as_dataset()
        if "Omega0" in boxes.coords:
            for run, value in zip(boxes["run"].values, boxes["Omega0"].values, strict=True):
                known[part.attrs["suite"], part.attrs["volume"], run] = value
    look_up = np.vectorize(lambda *key: known.get(key, np.nan), [float])
    columns = (image[name].variable.compute() for name in labels)
    return xr.apply_ufunc(look_up, *columns, keep_attrs=False)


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
