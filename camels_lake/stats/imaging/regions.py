"""The part of a box that a map or grid covers, and checks of its size and resolution."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake.box import Box
from camels_lake.errors import UsageError, is_number, short_repr
from camels_lake.kernels.imaging.footprints import PixelWindow
from camels_lake.limits import ZOOM, Limit
from camels_lake.schema.choices import is_scalar

AXES = ("x", "y", "z")
INTEGRATED_KERNELS = ("sphere", "spline")  # the kernels that are integrated over each pixel

_LARGEST_USUAL_RADIUS = 12  # in mean particle spacings; the emptiest voids have about 8


@dataclass(frozen=True)
class PixelRegion:
    """A square of pixels or a cube of voxels in a box. Lengths are in comoving Mpc/h."""

    box: Box
    center: tuple[float, ...]
    width: float
    pixels: int  # along each side

    @classmethod
    def from_options(
        cls,
        box: Box,
        center: Sequence[float] | None,
        width: float | None,
        pixels: int | None,
        pixel_limit: Limit,
    ) -> "PixelRegion":
        """Check a user's options, and return the region that they describe.

        The default is the whole box, with one pixel for each mean particle spacing.
        """
        if center is None and width is not None:
            raise UsageError("width= needs the region's center=(x, y, z), in comoving Mpc/h.")
        width = checked_length(box, "width", width)
        if pixels is None:
            pixels = max(1, round(box.particles_per_side * width / box.size))
        pixel_limit.check("pixels", pixels)
        point = (box.size / 2,) * 3 if center is None else _checked_center(box, center)
        return cls(box, point, width, int(pixels))

    @property
    def pixel_size(self) -> float:
        """The side of one pixel, in comoving Mpc/h."""
        return self.width / self.pixels

    def in_code_units(self, length: float) -> float:
        """Convert a length from comoving Mpc/h to the snapshot's own unit."""
        return length / self.box.size * self.box.header.box_size

    def corner(self, side: float, shift: float = 0.0) -> tuple[float, float, float]:
        """Return the lowest corner, in code units, of a cube of this side around the centre.

        The cube is moved by `shift` towards lower coordinates along every axis.
        """
        x, y, z = (self.in_code_units(middle - side / 2 - shift) for middle in self.center)
        return x, y, z

    def window(self, shift: float = 0.0) -> PixelWindow:
        """Return the region as the kernels take it: in code units, and moved down by `shift`."""
        box_size, width = self.in_code_units(self.box.size), self.in_code_units(self.width)
        return PixelWindow(box_size, self.corner(self.width, shift), width, self.pixels)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that record the region in a result."""
        return {
            "pixels": self.pixels,
            "width_Mpc_h": self.width,
            "center_Mpc_h": list(self.center),
            "periodic": int(self.width == self.box.size),
        }


def checked_length(
    box: Box, option: str, length: float | None, default: float | None = None
) -> float:
    """Return the value of an option in comoving Mpc/h; for None, `default` or the box's size.

    A value within rounding of the box's size becomes that size. Anything that is no number, is too
    small, or is greater than the box (as if in kpc) raises a UsageError that names `option`.
    """
    if length is None:
        return default or box.size
    number: Any = np.asarray(length).item() if is_scalar(length) else None
    if not is_number(number):
        number = math.nan
    # A box's size that was rounded to float32 still means the whole periodic box.
    if math.isclose(number, box.size, rel_tol=1e-7):
        return box.size
    least = box.size / ZOOM.most
    if not least <= number < box.size:
        raise UsageError(
            f"{option} is in comoving Mpc/h, from {least:g} to {box.size:g}, "
            f"not {short_repr(length)}."
        )
    return float(number)


def largest_usual_radius(box: Box) -> float:
    """Return the largest smoothing radius, in comoving Mpc/h, for which coarse levels are made.

    It is known before the radii are, so the memory for those levels can be declared.
    """
    return box.size * min(1, _LARGEST_USUAL_RADIUS / box.particles_per_side)


def check_pixel_size(box: Box, pixel_size: float, zoom_limit: Limit) -> None:
    """Raise a UsageError if `pixel_size`, in comoving Mpc/h, is too small for smoothed particles.

    The least is the mean particle spacing divided by `zoom_limit.most`.
    """
    finest = box.size / box.particles_per_side / zoom_limit.most
    if pixel_size < finest:
        raise UsageError(
            f"{box.label}: spheres cannot be shared among pixels of {pixel_size:.3g} Mpc/h. The "
            f"least is {finest:.3g}, or 1/{zoom_limit.most:,} of the particles' mean spacing. Ask "
            "for fewer pixels or a greater width."
        )


def axes_of_sight(rotation: Any) -> Sequence[int]:
    """Return the indices of the axes along which the option `rotation` may look: one, or all."""
    is_axis = isinstance(rotation, str) and rotation in AXES
    return (AXES.index(rotation),) if is_axis else (0, 1, 2)


def three_items_as_array(value: Any) -> np.ndarray:
    """Return three numbers, or three rows of numbers, as a float array; else an empty array."""
    with suppress(TypeError, ValueError, OverflowError):
        if len(value) == 3:
            return np.asarray(value, float)
    return np.empty(0)


def _checked_center(box: Box, center: Any) -> tuple[float, ...]:
    """Return the option `center` as three floats (x, y, z), in comoving Mpc/h.

    Raises a UsageError if it is not three numbers, or lies more than one side outside the box.
    """
    point = three_items_as_array(center)
    if point.shape != (3,) or not (abs(point - box.size / 2) <= 1.5 * box.size).all():
        raise UsageError(
            f"center is (x, y, z) in comoving Mpc/h, in a box of {box.size:g}, "
            f"not {short_repr(center)}."
        )
    return tuple(point.tolist())
