"""Convolving ready-made maps and stamps with a telescope's Gaussian beam."""

import math
from functools import partial

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.runtime.threads import thread_for_each
from camels_lake.sky.geometry import (
    BEAM_ATTR,
    IMAGE_DIMS,
    Images,
    check_same_observer,
    image_fields,
    is_periodic,
    pixel_arcminutes,
    whole_images,
)
from camels_lake.stats.imaging.angles import SIGMA_PER_FWHM, checked_beam, observer_attrs

_TAIL = 4  # in sigma; 3e-5 of the beam lies beyond it on each side


@fill_docstring
@refusing_unknown_options
@records_provenance
def apply_beam(
    images: Images, beam: float, *, observed_z: float | None = None, box: Box | None = None
) -> Images:
    """Convolve maps or stamps with a Gaussian beam, whose width is an angle on the sky.

    A map of a whole box wraps around. In any other image, the pixels within four sigma of the edge
    would need gas from outside it, and become NaN. The result is lazy if the images are.

    Parameters
    ----------
    {statistics.SKY_IMAGES}
    {statistics.BEAM}
    {statistics.OBSERVED_Z}
    {statistics.IMAGE_BOX}

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The images with the same dimensions and units. The attribute ``beam_arcmin`` has the width
        of all the beams that were applied, added in quadrature.

    Raises
    ------
    UsageError
        If the beam would leave no pixel of an image, or is wider than a periodic map.

    Examples
    --------
    >>> maps = cl.open_lake("demo/lake").sel(set="SB35", z=0).maps("y", pixels=64, kernel="cic")
    >>> seen = cl.sky.apply_beam(maps, 1.6, observed_z=0.5)
    >>> seen.y.dims, seen.y.beam_arcmin
    (('run', 'axis', 'slab', 'u', 'v'), 1.6)
    """
    if not checked_beam(beam):
        raise UsageError("A beam of 0 arcminutes has no effect. Use the images as they are.")
    blurred = {}
    for name, field in image_fields("apply_beam", images).items():
        check_same_observer(field, observed_z)
        sigmas = beam * SIGMA_PER_FWHM / pixel_arcminutes(field, observed_z, box)
        periodic = is_periodic(field)
        if not sigmas.chunks:
            _check_fits(sigmas.values, min(field.sizes[dim] for dim in IMAGE_DIMS), periodic)
        values = xr.apply_ufunc(
            partial(_blur, periodic=periodic),
            whole_images(field),
            sigmas,
            input_core_dims=[IMAGE_DIMS, []],
            output_core_dims=[IMAGE_DIMS],
            dask="parallelized",
            output_dtypes=[np.result_type(field.dtype, np.float32)],
        )
        attrs = {BEAM_ATTR: math.hypot(beam, field.attrs.get(BEAM_ATTR, 0))}
        blurred[name] = field.copy(data=values.transpose(*field.dims).data).assign_attrs(
            attrs | observer_attrs(observed_z)
        )
    return images.assign(blurred) if isinstance(images, xr.Dataset) else blurred[images.name]


def _check_fits(sigmas: np.ndarray, side: int, periodic: bool) -> None:
    """Raise a UsageError if a beam is too wide for images of `side` pixels. Sigma is in pixels."""
    widest = float(np.max(sigmas, initial=0, where=np.isfinite(sigmas)))
    needed = widest / SIGMA_PER_FWHM if periodic else 2 * math.ceil(_TAIL * widest) + 1
    if needed > side:
        raise UsageError(
            f"The beam spans {needed:.0f} pixels, but an image has only {side} along a side. Make "
            f"images over {needed / side:.2g} times as wide, or use a smaller beam."
        )


def _blur(images: np.ndarray, sigmas: np.ndarray, periodic: bool) -> np.ndarray:
    """Return images over (..., u, v), each convolved with a Gaussian whose sigma is in pixels."""
    _check_fits(sigmas, min(images.shape[-2:]), periodic)
    sigmas = np.broadcast_to(sigmas, images.shape[:-2])
    blurred = np.full(images.shape, np.nan, np.result_type(images.dtype, np.float32))

    def blur_one(index: tuple[int, ...]) -> None:
        """Fill in one image, unless it is a gap or has no width."""
        if np.isfinite(sigma := float(sigmas[index])):
            edge = {"mode": "wrap"} if periodic else {"mode": "constant", "cval": np.nan}
            radius = math.ceil(_TAIL * sigma)
            gaussian_filter(images[index], sigma, output=blurred[index], radius=radius, **edge)

    thread_for_each(blur_one, list(np.ndindex(sigmas.shape)))
    return blurred
