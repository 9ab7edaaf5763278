"""What maps and grids have in common: a region, the fields spread over it, and their labels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.devices import Device
from camels_lake.errors import check_choice, check_flags
from camels_lake.limits import Limit
from camels_lake.stats.channels import Channels, check_weighting
from camels_lake.stats.regions import RESOLVED_KERNELS, Region, check_resolved, largest_usual_radius

BLOCK_BYTES = 128 << 20  # of one thread's particles in flight


class Spreading(ABC):
    """The options of a map or grid, checked against one box. Reads no particles."""

    KERNELS: ClassVar[tuple[str, ...]]
    PIXELS: ClassVar[Limit]
    ZOOM: ClassVar[Limit]
    shape: tuple[int, ...]  # of each field

    def __init__(self, box: Box, **options: Any) -> None:
        self.kernel, self.wind = options["kernel"], options["wind"]
        check_choice("kernel", self.kernel, self.KERNELS)
        check_flags(options, "wind")
        self.device: Device = options["device"]
        self.region = Region.of(
            box, options["center"], options["width"], options["pixels"], self.PIXELS
        )
        if self.kernel in RESOLVED_KERNELS and options["width"] is not None:
            check_resolved(box, self.region.pixel, self.ZOOM)
        self.largest_radius = self.region.stored(largest_usual_radius(box))
        words = (options[word] for word in ("fields", "kernel", "weight", "species", "wind"))
        self.channels = Channels(box, *words)

    @classmethod
    def template(cls, box: Box, **options: Any) -> xr.Dataset:
        check_weighting(options)
        plan = cls(box, **options)
        blank = np.broadcast_to(np.float32(0), plan.shape)
        return plan.dataset(dict.fromkeys(plan.channels.fields, blank))

    @classmethod
    def inputs(cls, box: Box, **options: Any) -> int:
        return cls(box, **options).channels.radii_bytes[0]

    @classmethod
    def peak_bytes(cls, box: Box, **options: Any) -> int:
        """The radii are computed before anything else is allocated."""
        plan = cls(box, **options)
        if plan.device == "gpu":  # the host holds no tree
            return plan.bytes
        return max(plan.bytes, plan.channels.radii_bytes[1])

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The host memory that spreading takes, once the radii are there."""

    @abstractmethod
    def dataset(self, fields: dict[str, np.ndarray], /) -> xr.Dataset:
        """Label an array of `shape` for each field."""
