"""What maps and grids share: their options, and the plan for depositing one box's particles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.errors import check_choice, check_flags
from camels_lake.kernels.backends import backend_of
from camels_lake.limits import Limit
from camels_lake.runtime.devices import Device
from camels_lake.stats.imaging.channels import FieldChannels, check_weighting
from camels_lake.stats.imaging.regions import (
    AXES,
    INTEGRATED_KERNELS,
    PixelRegion,
    check_pixel_size,
    checked_length,
    largest_usual_radius,
)
from camels_lake.stats.whole_box import check_whole_box

_ZOOM_ADVICE = (
    'Use stamps with where="is_target", or give center=, width= and pixels= for a region.'
)


@dataclass(frozen=True)
class DepositStatistic(ABC):
    """The options, template and memory needs that `maps` and `grids` share.

    A subclass adds `plan` and `compute`. `grids` has the same options in the same order, except for
    `slabs`, `axis` and `depth`.
    """

    fields: str | Sequence[str]
    pixels: int | None = None
    slabs: int | None = None
    kernel: str = "sphere"
    _: KW_ONLY
    axis: str | Sequence[str] = AXES
    center: Sequence[float] | None = None
    width: float | None = None
    depth: float | None = None
    weight: str | None = None
    species: str | None = None
    wind: bool = True
    device: Device = "auto"

    @abstractmethod
    def plan(self, box: Box) -> "DepositPlan":
        """Check the options against a box, and return the plan for computing it."""

    def template(self, box: Box) -> xr.Dataset:
        """Return a result that has all its labels, and zeros for its values."""
        check_weighting(self.fields, self.weight, self.species)
        plan = self.plan(box)
        zeros = np.broadcast_to(np.float32(0), plan.shape)
        return plan.labelled(dict.fromkeys(plan.channels.fields, zeros))

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes of radii that will be cached."""
        return self.plan(box).channels.radii_bytes

    def memory(self, box: Box) -> int:
        """Return the bytes of host memory needed to find the radii or, later, to deposit."""
        plan = self.plan(box)
        return max(plan.deposit_bytes, plan.channels.radii_search_bytes)


class DepositPlan(ABC):
    """The options of a map or grid, checked against one box. Making it reads no particles."""

    KERNELS: ClassVar[tuple[str, ...]]  # the smoothing kernels that may be chosen
    PIXEL_LIMIT: ClassVar[Limit]  # on the pixels along a side
    ZOOM_LIMIT: ClassVar[Limit]  # on the pixels to a mean particle spacing
    shape: tuple[int, ...]  # of each field of the result

    def __init__(self, box: Box, options: DepositStatistic, axes: Sequence[int] = ()) -> None:
        """Check the options, choose the back end and the region, and open the particle fields.

        `axes` are the indices of a map's lines of sight. An invalid option, or pixels that are too
        small for the kernel, raise a UsageError.
        """
        self.kernel, self.wind = options.kernel, options.wind
        check_choice("kernel", self.kernel, self.KERNELS)
        check_flags(vars(options), "wind")
        self.backend = backend_of(options.device)
        if options.pixels is None or checked_length(box, "width", options.width) == box.size:
            subject = "a map or grid of its whole box, or at its mean particle spacing,"
            check_whole_box(box, subject, _ZOOM_ADVICE)
        self.region = PixelRegion.from_options(
            box, options.center, options.width, options.pixels, self.PIXEL_LIMIT
        )
        if self.kernel in INTEGRATED_KERNELS and options.width is not None:
            check_pixel_size(box, self.region.pixel_size, self.ZOOM_LIMIT)
        self.largest_radius = self.region.in_code_units(largest_usual_radius(box))
        weighting = options.weight, options.species, options.wind
        self.channels = FieldChannels(
            box, options.fields, self.kernel, *weighting, options.device, axes
        )

    @property
    @abstractmethod
    def deposit_bytes(self) -> int:
        """The bytes of host memory that depositing takes, including the loaded radii."""

    @abstractmethod
    def labelled(self, fields: dict[str, np.ndarray], /) -> xr.Dataset:
        """Return a Dataset of the fields, each an array of `shape`, with coordinates and units."""
