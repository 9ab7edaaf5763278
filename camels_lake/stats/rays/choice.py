"""The choice of rays through a box: random, given, or at impact parameters about halos."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.errors import (
    UsageError,
    check_choice,
    check_units,
    check_unused,
    is_number,
    short_repr,
)
from camels_lake.results import SelectionContext
from camels_lake.schema.products import ROW, SNAPSHOT
from camels_lake.stats.bins import checked_increasing
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.whole_box import check_whole_box

SIGHTLINE, IMPACT = "sightline", "impact"
LENGTH_UNIT = "cMpc/h"

_RANDOM_RAYS, _RAYS_PER_RING = 1000, 8
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # whose multiples spread evenly around a circle


@dataclass(frozen=True, kw_only=True)
class RayStatistic(HaloStatistic):
    """The base of the statistics along rays: the options that choose the rays and the kernel."""

    positions: Sequence[Sequence[float]] | Sequence[float] | np.ndarray | None = None
    count: int | None = None
    axis: str = "z"
    seed: int = 0
    impact: float | Sequence[float] | None = None
    scale: str | None = None
    kernel: str | None = None

    def needs(self) -> tuple[str, ...]:
        """Return the products that are read: the snapshot, and about halos their catalog."""
        return (SNAPSHOT,) if self.impact is None else HALO_PRODUCTS

    def settle(self, scope: SelectionContext) -> dict[str, Any]:
        """Return the options to replace: the default `count`, and those that choose halos."""
        if self.impact is not None:
            count = _RAYS_PER_RING if self.count is None else self.count
            return super().settle(scope) | {"count": count}
        check_unused(self, "where top by kind catalog scale", "without impact=")
        return {"count": _RANDOM_RAYS} if self.count is None and self.positions is None else {}


class Rays:
    """The rays through one box. Making it reads the catalog if they surround halos, and no gas.

    `positions` are (n, 2), in comoving Mpc/h and the image axes of maps, and `axis` is 0, 1 or 2.
    Results have the `dims` and `shape` into which those n fold. About halos, `sample` has the
    halos, and `halo_depths` the coordinate of each ray's halo along the axis.
    """

    def __init__(self, box: Box, options: RayStatistic, *, empty: bool = False) -> None:
        """Check the options and place the rays. With `empty`, no halos are chosen."""
        check_whole_box(box, "a ray through its whole box")
        check_choice("axis", options.axis, AXES)
        limits.SEED.check("seed", options.seed)
        self.box, self.axis, self._options = box, AXES.index(options.axis), options
        self.sample: HaloSample | None = None
        self.dims: tuple[str, ...] = (SIGHTLINE,)
        self._coords: dict[str, Any] = {}
        if options.positions is not None:
            check_unused(options, "impact count seed", "with positions=")
            positions = _checked_positions(options.positions, box.size)
        else:
            limits.RAYS.check("count", options.count)
            random = np.random.default_rng(options.seed)
            if options.impact is None:
                positions = box.size * random.random((options.count or 0, 2))
            else:
                positions = self._about_halos(random.random(), empty)
        self.shape, self.positions = positions.shape[:-1], positions.reshape(-1, 2)

    def __len__(self) -> int:
        """Return the number of rays."""
        return len(self.positions)

    def _about_halos(self, phase: float, empty: bool) -> np.ndarray:
        """Choose the halos, and return their rays' positions over (halo, impact, sightline, uv).

        The rays of a ring are evenly spaced. Each halo's are turned by an angle that follows from
        its ID and `phase`, in turns.
        """
        options, box, count = self._options, self.box, self._options.count or 0
        self.sample = sample = HaloSample(box, options, "comoving", empty=empty)
        listed = [options.impact] if is_number(options.impact) else options.impact
        impacts = checked_increasing("The values of impact=", listed, 1, limits.BINS.most)
        if impacts[0] < 0:
            raise UsageError(f"impact= takes distances from a halo, not {impacts[0]:g}.")
        limits.RAYS.check("The number of rays", max(len(sample), 1) * len(impacts) * count)
        if options.scale is None:
            check_units("impact", options.impact, LENGTH_UNIT)
            scales, unit = np.ones(len(sample)), LENGTH_UNIT
        elif isinstance(options.scale, str):
            scales, unit = sample.lengths("scale", options.scale), length_label(options.scale)
        else:
            raise UsageError(
                f"scale is a length of the catalog, such as {R200C!r}, not {options.scale!r}. "
                f"Without it, impact is in {LENGTH_UNIT}."
            )
        widest = impacts[-1] * scales.max(initial=options.scale is None)
        if widest > box.size / 2:
            raise UsageError(
                f"{box.label}: impact reaches {widest:g} {LENGTH_UNIT}, but may be at most half of "
                f"the box, {box.size / 2:g}."
            )
        turns = phase + _GOLDEN_RATIO * sample.ids[:, None, None] + np.arange(count) / count
        offsets = (scales[:, None] * impacts)[..., None] * np.exp(2j * np.pi * turns)
        u, v, depths = np.roll(sample.centers, -1 - self.axis, axis=1).T[..., None, None]
        self.dims = ROW, IMPACT, SIGHTLINE
        self.halo_depths = np.broadcast_to(depths, offsets.shape).ravel()
        self._has_size = scales > 0
        self._coords[IMPACT] = IMPACT, impacts, {"long_name": "impact parameter", "units": unit}
        return np.stack([u + offsets.real, v + offsets.imag], axis=-1) % box.size

    def dataset(
        self, variables: dict[str, Any], coords: dict[str, Any], attrs: dict[str, Any]
    ) -> xr.Dataset:
        """Return a labelled result, from (further dims, values over (ray, ...), attrs) by name.

        All variables also get `attrs`. The rays of a halo whose `scale` is zero get NaN.
        """
        attrs = {"line_of_sight": self._options.axis} | attrs
        folded = {}
        for name, (dims, values, own_attrs) in variables.items():
            values = values.reshape(*self.shape, *values.shape[1:])
            if self.sample is not None and not self._has_size.all():
                values[~self._has_size] = np.nan
            folded[name] = (*self.dims, *dims), values, own_attrs | attrs
        coords = {SIGHTLINE: np.arange(self.shape[-1])} | self._coords | coords
        for offset, name in enumerate("uv"):
            long_name = f"{AXES[(self.axis + 1 + offset) % 3]} of the ray"
            values = self.positions[:, offset].reshape(self.shape)
            coords[name] = self.dims, values, {"long_name": long_name, "units": LENGTH_UNIT}
        if self.sample is None:
            return xr.Dataset(folded, coords, attrs)
        return self.sample.table(folded, coords, attrs)


def length_label(length: str) -> str:
    """Return a length of the catalog, such as "2 * Group_R_Crit200", as the name of a unit."""
    return length.replace(R200C, "R200c")


def _checked_positions(value: Any, size: float) -> np.ndarray:
    """Return the option `positions` as an array over (ray, uv), or raise a UsageError."""
    limits.RAYS.check_length("positions=", value)
    positions: np.ndarray = np.empty(0)
    with suppress(TypeError, ValueError):
        positions = np.asarray(value).astype(float, casting="same_kind")
    if positions.ndim == 1 and not len(positions) % 2:  # as it is typed on a command line
        positions = positions.reshape(-1, 2)
    if not (positions.size and positions.shape[1:] == (2,) and np.isfinite(positions).all()):
        raise UsageError(
            f"positions has two finite numbers for each ray, not {short_repr(value)}. Along z they "
            "are x and y, along x they are y and z, and along y they are z and x."
        )
    if (far := positions[abs(positions / size - 0.5) > 1.5]).size:
        raise UsageError(
            f"A ray at {far[0]:g} is far outside the box, whose side is {size:g} {LENGTH_UNIT}. "
            "Give positions in comoving Mpc/h."
        )
    return positions
