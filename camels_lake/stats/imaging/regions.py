"""The part of a box that a map or grid covers."""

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
RESOLVED_KERNELS = ("sphere", "spline")  # those that are integrated over each pixel

_LARGEST_USUAL_RADIUS = 12  # in mean particle spacings; the emptiest voids have about 8


@dataclass(frozen=True)
class PixelRegion:
    """A square or cube of pixels. Lengths are in comoving Mpc/h."""

    box: Box
    center: tuple[float, ...]
    width: float
    pixels: int

    @classmethod
    def of(
        cls,
        box: Box,
        center: Sequence[float] | None,
        width: float | None,
        pixels: int | None,
        limit: Limit,
    ) -> "PixelRegion":
        """By default the whole box, with one pixel to each particle spacing."""
        if center is None and width is not None:
            raise UsageError(
                "A region of some width needs its center=(x, y, z), in comoving Mpc/h."
            )
        width = length_within(box, "width", width)
        if pixels is None:
            pixels = max(1, round(box.particles_per_side * width / box.size))
        limit.check("pixels", pixels)
        return cls(
            box, (box.size / 2,) * 3 if center is None else _point(box, center), width, int(pixels)
        )

    @property
    def pixel(self) -> float:
        return self.width / self.pixels

    def stored(self, length: float) -> float:
        """A length in the file's own unit."""
        return length / self.box.size * self.box.header.box_size

    def corner(self, extent: float, shift: float = 0.0) -> tuple[float, float, float]:
        """The lowest corner of a cube of this extent, in the file's own unit."""
        x, y, z = (self.stored(middle - extent / 2 - shift) for middle in self.center)
        return x, y, z

    def window(self, shift: float = 0.0) -> PixelWindow:
        size = self.stored(self.box.size)
        return PixelWindow(
            size, self.corner(self.width, shift), self.stored(self.width), self.pixels
        )

    @property
    def attrs(self) -> dict[str, Any]:
        return {
            "pixels": self.pixels,
            "width_Mpc_h": self.width,
            "center_Mpc_h": list(self.center),
            "periodic": int(self.width == self.box.size),
        }


def length_within(box: Box, word: str, length: float | None, default: float | None = None) -> float:
    """A length of at most the box. Anything longer was probably given in kpc."""
    if length is None:
        return default or box.size
    number: Any = np.asarray(length).item() if is_scalar(length) else None
    number = number if is_number(number) else math.nan
    # A box's size in float32 is still the whole periodic box.
    if math.isclose(number, box.size, rel_tol=1e-7):
        return box.size
    if not (least := box.size / ZOOM.most) <= number < box.size:
        raise UsageError(
            f"{word} is in comoving Mpc/h, from {least:g} to {box.size:g}, not {short_repr(length)}."
        )
    return float(number)


def largest_usual_radius(box: Box) -> float:
    """Return the largest radius, in comoving Mpc/h, for which coarse levels are made.

    It is known before the radii are, so the memory for those levels can be declared.
    """
    return box.size * min(1, _LARGEST_USUAL_RADIUS / box.particles_per_side)


def check_resolved(box: Box, pixel: float, limit: Limit) -> None:
    """Refuse pixels, of a side in comoving Mpc/h, that are too small for the box's spheres."""
    finest = box.size / box.particles_per_side / limit.most
    if pixel < finest:
        raise UsageError(
            f"{box.label}: spheres cannot be shared among pixels of {pixel:.3g} Mpc/h. The "
            f"least is {finest:.3g}, or 1/{limit.most:,} of the particles' mean spacing. Ask for "
            "fewer pixels or a greater width."
        )


def triples_in(value: Any) -> np.ndarray:
    """Three numbers, or three rows, as an array. Anything else gives an empty one."""
    with suppress(TypeError, ValueError, OverflowError):
        if len(value) == 3:
            return np.asarray(value, float)
    return np.empty(0)


def _point(box: Box, center: Any) -> tuple[float, ...]:
    point = triples_in(center)
    if point.shape != (3,) or not (abs(point - box.size / 2) <= 1.5 * box.size).all():
        raise UsageError(
            f"center is (x, y, z) in comoving Mpc/h, in a box of {box.size:g}, not {short_repr(center)}."
        )
    return tuple(point.tolist())
