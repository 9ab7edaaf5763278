"""The size of maps or grids, their window, and whether they are periodic."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camels_lake import limits
from camels_lake.errors import UsageError, listing
from camels_lake.kernels.mesh_batches import on_host
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.schema.suites import nominal_box_size
from camels_lake.stats.clustering.mesh_arrays import COMOVING, Meshes, checked_size

_ROUNDING = 1e-5  # relative; it allows for lengths that were saved as float32
_EDGE_ADVICE = (
    "Pass periodic=False to taper the edges before the transform, or periodic=True to transform "
    "the values as they are."
)
# How much is looked at to tell whether opposite edges match.
_SAMPLED_PLANES, _SAMPLED_LINES = 8, 512


class Geometry(NamedTuple):
    """What the labels of some meshes say about them. None stands for what they do not say."""

    size: float | None = None  # the length of a side, in `units`
    units: str = COMOVING
    periodic: bool | None = None
    window: str | None = None


def resolve_geometry(
    meshes: Sequence[Meshes], size: Any, periodic: bool | None
) -> tuple[float, str, list[Geometry]]:
    """Return the side of some meshes, its unit, and the geometry that each one's labels state.

    `size` and `periodic` are the user's. A UsageError is raised if the size is unknown or stated in
    two ways, and for meshes that are known not to be periodic, unless `periodic` is given.
    """
    for each in meshes:
        _check_shape(each, meshes[0])
    stated = [_stated_geometry(each, periodic) for each in meshes]
    sizes = [(each.size, each.units) for each in stated if each.size]
    if size is not None:
        sizes.append((checked_size(size), COMOVING))
    if not sizes:
        raise UsageError(f"{meshes[0].subject} needs size=, its side in comoving Mpc/h.")
    length, units = sizes[0]
    if any(u != units or not math.isclose(n, length, rel_tol=_ROUNDING) for n, u in sizes):
        raise UsageError(
            f"{meshes[0].subject} is given sides of {listing(f'{n:g} {u}' for n, u in sizes)}, by "
            "labels or by size=. Meshes that are compared have one size, and labelled ones need no "
            "size=."
        )
    return length, units, stated


def _check_shape(meshes: Meshes, first: Meshes) -> None:
    """Raise a UsageError unless meshes are square or cubic, within the limits, and like `first`."""
    if len(set(meshes.sides)) > 1:
        raise UsageError(
            f"{meshes.subject} has meshes of the shape {meshes.sides}, but a spectrum needs a "
            "square or a cube. Put the pixels' axes last, or cut out a part with equal sides."
        )
    if meshes.sides != first.sides:
        raise UsageError(
            f"{meshes.subject} has meshes of the shape {meshes.sides}, and its counterpart of "
            f"{first.sides}. Give both the same resolution."
        )
    limit = limits.SPECTRUM_PIXELS if meshes.ndim == 2 else limits.MESH
    limit.check("The number of pixels along a side", meshes.sides[0])


def check_same_pixels(first: Meshes, second: Meshes) -> None:
    """Raise a UsageError if the labels of two arguments put their pixels in different places.

    A cross spectrum pairs the pixels by position, so any shift between them would lower it.
    """
    centres = [each.array.attrs.get("center_Mpc_h") for each in (first, second)]
    places = [("the centre", *centres)] if all(each is not None for each in centres) else []
    for dims in zip(first.pixel_dims, second.pixel_dims, strict=True):
        if dims[0] in first.array.coords and dims[1] in second.array.coords:
            own, other = first.array[dims[0]], second.array[dims[1]]
            if own.attrs.get("units", "") == other.attrs.get("units"):
                places.append((f"{dims[0]} =", own.values, other.values))
    for name, *values in places:
        ours, theirs = np.array(values, float)
        if not np.allclose(ours, theirs, 0, _ROUNDING * abs(ours).max()):
            raise UsageError(
                f"{first.subject} has {name} ({listing((f'{n:g}' for n in ours), 3)}), and its "
                f"counterpart ({listing((f'{n:g}' for n in theirs), 3)}). A cross spectrum needs "
                'the same pixels in both, and grids of the kernel "cic" lie half a voxel from all '
                "others. To pair them by position anyway, pass the .values of one."
            )


def _stated_geometry(meshes: Meshes, periodic: bool | None) -> Geometry:
    """Return what the coordinates and attributes of some meshes say about them."""
    array, side = meshes.array, meshes.sides[0]
    attrs, is_ours = array.attrs, meshes.is_of_lake
    volumes = np.ravel(array.coords.get("volume", [])).astype(str)
    box_sizes = set(filter(math.isfinite, map(nominal_box_size, volumes)))
    if attrs.get("periodic") and len(box_sizes) > 1:  # as after xr.concat
        raise UsageError(
            f"{meshes.subject} joins several volumes, but has the size of only one. Take the "
            "spectrum of each by itself, and join those with cl.ensemble.rebin."
        )
    units = str(array[meshes.pixel_dims[0]].attrs.get("units", COMOVING if is_ours else None))
    units = COMOVING if units == "Mpc/h" else units
    has_coords = all(dim in array.coords for dim in meshes.pixel_dims)
    pixel = _pixel_size(meshes) if has_coords and (is_ours or units == COMOVING) else None
    size, units = pixel and pixel * side, units if pixel else COMOVING
    if not is_ours:
        return Geometry(size)
    width, has_own_pixels = attrs.get("width_Mpc_h", math.nan), side == attrs.get("pixels")
    if has_own_pixels if size is None else math.isclose(size, width, rel_tol=_ROUNDING):
        size = float(width)
    fault = _why_not_periodic(meshes, size)
    if fault and periodic is None:
        raise UsageError(f"{meshes.subject} {fault}. {_EDGE_ADVICE}")
    # The window of a kernel is that of the pixels that it was deposited on.
    is_resampled = size == width and not has_own_pixels
    if pixel and "pixels" in attrs:
        is_resampled = not math.isclose(pixel * attrs["pixels"], width, rel_tol=_ROUNDING)
    window = attrs["kernel"] if attrs["kernel"] in ORDERS and not is_resampled else "none"
    return Geometry(size, units, not fault, window)


def _pixel_size(meshes: Meshes) -> float:
    """Return the distance between pixels. Raise a UsageError unless it is the same everywhere."""
    centres = np.array([meshes.array[dim].values for dim in meshes.pixel_dims], float)
    pixel, side = np.ptp(centres[0]) / (centres.shape[1] - 1), centres.shape[1]
    with np.errstate(all="ignore"):
        steps = np.diff(centres) / pixel % side  # so that a rolled or flipped mesh passes
    if not (np.minimum(abs(steps - 1), abs(steps + 1 - side)) < 0.01).all():
        raise UsageError(
            f"{meshes.subject} has pixels that are not evenly spaced, and alike along "
            f"{listing(meshes.pixel_dims)}. A spectrum needs square pixels in their own order."
        )
    return float(pixel)


def _why_not_periodic(meshes: Meshes, size: float | None) -> str | None:
    """Return why a lake's meshes of this size cannot be taken as periodic, or None if they can."""
    attrs, side = meshes.array.attrs, meshes.sides[0]
    if "line_of_sight" in attrs:
        return "holds stamps, which are not periodic"
    if not attrs.get("periodic"):
        return "covers a region of its box, which is not periodic"
    if size is None or size != attrs.get("width_Mpc_h"):
        return "was cut from a mesh of the whole box, and is not periodic"
    if side != attrs["pixels"]:
        # Averaging pixels, as `coarsen` does, leaves their centres where they were on average.
        for dim in meshes.pixel_dims:
            middle = size / 2 if dim in ("u", "v") else attrs["center_Mpc_h"]["xyz".index(str(dim))]
            shift = (middle - float(meshes.array[dim].mean())) * attrs["pixels"] / size
            is_shifted = attrs["kernel"] == "cic" and dim not in ("u", "v")
            if abs(shift - is_shifted / 2) > 0.01:
                return (
                    "skips pixels, which folds the power of small scales into the others. Average "
                    "them with coarsen instead"
                )
    return None


def warn_of_edges(subject: str, values: Any, ndim: int, warned: dict[Any, Any]) -> None:
    """Warn if the opposite edges of some meshes without labels plainly do not match.

    In a periodic mesh, the step from the last row to the first is like that between any two rows.
    So this counts, between each two rows of a few planes, the steps that are more than twice those
    on either side, and compares the count across the edge with the greatest of the others.

    `warned` records the warnings of one call of a statistic. Python's own record would let only a
    session's first call warn.
    """
    leading, side = values.shape[:-ndim], values.shape[-1]
    count = math.prod(leading)
    planes = min(_SAMPLED_PLANES, count * side ** (ndim - 2))
    stride, jumps = -(-planes * side // _SAMPLED_LINES), np.zeros((ndim, side), int)
    for number in range(planes):
        mesh = values[np.unravel_index(number * count // planes, leading)]
        cut = number * side // planes
        views = [mesh, mesh.T] if ndim == 2 else [mesh[:, cut], mesh[cut], mesh[cut].T]
        for own, view in zip(jumps, views, strict=True):
            with on_host(view[:, ::stride]) as lines, np.errstate(all="ignore"):
                steps = abs(lines - np.roll(lines, 1, axis=0))
                beside = np.maximum(np.roll(steps, 1, axis=0), np.roll(steps, -1, axis=0))
                own += (steps > 2 * beside).sum(axis=1)
    usual = jumps[:, 1:].max(axis=1)
    if (jumps[:, 0] > usual + 4 * np.sqrt(usual + 4)).any():
        warnings.warn_explicit(
            f"{subject} does not look periodic: its opposite edges do not match, which adds false "
            f"power. {_EDGE_ADVICE}",
            RuntimeWarning,
            __file__,
            lineno=0,
            registry=warned,
        )
