"""What maps and grids have in common: a region, the fields spread over it, and their labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.errors import check_choice, check_flags
from camels_lake.limits import Limit
from camels_lake.runtime.devices import Device
from camels_lake.stats.imaging.channels import FieldChannels, check_weighting
from camels_lake.stats.imaging.regions import (
    RESOLVED_KERNELS,
    PixelRegion,
    check_resolved,
    largest_usual_radius,
)


class DepositStatistic(ABC):
    """The declarations that maps and grids share. A subclass has these among its options."""

    fields: str | Sequence[str]
    pixels: int | None
    kernel: str
    center: Sequence[float] | None
    width: float | None
    weight: str | None
    species: str | None
    wind: bool
    device: Device

    @abstractmethod
    def plan(self, box: Box) -> "DepositPlan":
        """Check the options against a box."""

    def template(self, box: Box) -> xr.Dataset:
        check_weighting(self.fields, self.weight, self.species)
        plan = self.plan(box)
        blank = np.broadcast_to(np.float32(0), plan.shape)
        return plan.dataset(dict.fromkeys(plan.channels.fields, blank))

    def inputs(self, box: Box) -> int:
        return self.plan(box).channels.radii_bytes[0]

    def memory(self, box: Box) -> int:
        """The radii are computed before anything else is allocated."""
        plan = self.plan(box)
        if self.device == "gpu":  # the host holds no tree
            return plan.bytes
        return max(plan.bytes, plan.channels.radii_bytes[1])


class DepositPlan(ABC):
    """The options of a map or grid, checked against one box. Reads no particles."""

    KERNELS: ClassVar[tuple[str, ...]]
    PIXELS: ClassVar[Limit]
    ZOOM: ClassVar[Limit]
    shape: tuple[int, ...]  # of each field

    def __init__(self, box: Box, options: DepositStatistic) -> None:
        self.kernel, self.wind, self.device = options.kernel, options.wind, options.device
        check_choice("kernel", self.kernel, self.KERNELS)
        check_flags(vars(options), "wind")
        self.region = PixelRegion.of(
            box, options.center, options.width, options.pixels, self.PIXELS
        )
        if self.kernel in RESOLVED_KERNELS and options.width is not None:
            check_resolved(box, self.region.pixel, self.ZOOM)
        self.largest_radius = self.region.stored(largest_usual_radius(box))
        self.channels = FieldChannels(
            box, options.fields, self.kernel, options.weight, options.species, self.wind
        )

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The host memory that spreading takes, once the radii are there."""

    @abstractmethod
    def dataset(self, fields: dict[str, np.ndarray], /) -> xr.Dataset:
        """Label an array of `shape` for each field."""
