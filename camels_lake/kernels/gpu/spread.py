"""Maps and grids on the card: one thread for each particle, adding into float64 sums."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from camels_lake.jit import inline
from camels_lake.kernels import shapes
from camels_lake.kernels.blocks import Block
from camels_lake.kernels.footprints import (
    SMALLEST_SHARE,
    Particles,
    edge_offset,
    first_pixel,
    last_edge,
    place_in,
    tracer_pixel,
)
from camels_lake.kernels.gpu import card
from camels_lake.kernels.gpu.compile import Kernel
from camels_lake.kernels.project import WIDEST_COARSE, Projector
from camels_lake.kernels.shapes import octant_at, quadrant_at
from camels_lake.kernels.voxels import Voxelizer

_BLOCK_BYTES = 512 << 20


def require_room(shape_at: Callable[[int], tuple[int, ...]], pixels: int) -> None:
    """Refuse sums that the card cannot hold, given their shape for any number of pixels."""
    blocks = card.IN_FLIGHT * _BLOCK_BYTES
    card.require(lambda count: 8 * math.prod(shape_at(count)) + blocks, pixels, "pixels")


def _flat(particles: Particles) -> tuple[Any, ...]:
    return particles.positions.ravel(), particles.radii, particles.values.ravel()


def project(projector: Projector, blocks: Iterable[Block[Particles]], width: int) -> np.ndarray:
    """The sums that `Projector.add` would make of all the blocks."""
    sums = cupy.zeros(projector.shape(width))
    across, along = (cupy.asarray(array.ravel()) for array in projector.geometry)
    tables: tuple[Any, ...]
    if projector.kernel == "tracers":
        kernel, tables = _add_tracers, (cupy.asarray(shapes.tracers()),)
    else:
        kernel, tables = _add_shapes, (*map(cupy.asarray, projector.tables), projector.fixed_radius)
    with card.stream(blocks) as arriving:
        for particles in arriving:
            for axis, view in zip(projector.axes, sums, strict=True):
                target = axis, projector.depth.slabs, projector.window.pixels, width, view.ravel()
                kernel.each(
                    len(particles.radii), *_flat(particles), across, along, *target, *tables
                )
    return cupy.asnumpy(sums)


def voxelize(
    voxelizer: Voxelizer, blocks: Iterable[Block[Particles]], band: slice, width: int
) -> np.ndarray:
    """The sums that `Voxelizer.add` would make of all the blocks."""
    window = voxelizer.window
    sums, table = (
        cupy.zeros(voxelizer.shape(band.stop - band.start, width)),
        cupy.asarray(voxelizer.table),
    )
    geometry = *window.origin, window.scale, window.period, band.start, band.stop, window.pixels
    with card.stream(blocks) as arriving:
        for particles in arriving:
            target = width, sums.ravel(), table, voxelizer.fixed_radius
            _add_voxels.each(len(particles.radii), *_flat(particles), *geometry, *target)
    return cupy.asnumpy(sums)


@inline
def _add_channels(sums: Any, pixel: int, share: float, values: Any, row: int, width: int) -> None:
    for channel in range(width):
        jit.atomic_add(sums, pixel * width + channel, share * values[row * width + channel])


@Kernel
def _add_shapes(
    count: int,
    positions: Any,
    radii: Any,
    values: Any,
    across: Any,
    along: Any,
    axis: int,
    slabs: int,
    pixels: int,
    width: int,
    sums: Any,
    coarse: Any,
    fine: Any,
    fixed_radius: float,
) -> None:
    row = int(jit.grid(1))
    if row >= count:
        return
    slab = int(place_in(positions[3 * row + axis], along[3 * axis], along[1], along[2]))
    if slab >= slabs:
        return
    scale = across[1]
    period = across[2]
    u = (axis + 1) % 3
    v = (axis + 2) % 3
    centre_u = place_in(positions[3 * row + u], across[3 * u], scale, period)
    centre_v = place_in(positions[3 * row + v], across[3 * v], scale, period)
    radius = fixed_radius if fixed_radius >= 0 else radii[row] * scale
    table = coarse
    if radius > WIDEST_COARSE:
        table = fine
    for image in range(9):
        at_u = centre_u + (image // 3 - 1) * period
        at_v = centre_v + (image % 3 - 1) * period
        first_v = first_pixel(at_v, radius, 0)
        last_v = last_edge(at_v, radius, pixels)
        for i in range(
            first_pixel(at_u, radius, 0), last_edge(at_u, radius, pixels) if first_v < last_v else 0
        ):
            low_u = edge_offset(i, at_u, radius)
            high_u = edge_offset(i + 1, at_u, radius)
            left = 0.0
            for j in range(first_v, last_v + 1):
                edge_v = edge_offset(j, at_v, radius)
                right = quadrant_at(table, high_u, edge_v) - quadrant_at(table, low_u, edge_v)
                if j > first_v and right - left > SMALLEST_SHARE:
                    pixel = (slab * (pixels + 1) + i) * (pixels + 1) + j - 1
                    _add_channels(sums, pixel, right - left, values, row, width)
                left = right


@Kernel
def _add_tracers(
    count: int,
    positions: Any,
    radii: Any,
    values: Any,
    across: Any,
    along: Any,
    axis: int,
    slabs: int,
    pixels: int,
    width: int,
    sums: Any,
    tracers: Any,
) -> None:
    row = int(jit.grid(1))
    if row >= count:
        return
    slab = int(place_in(positions[3 * row + axis], along[3 * axis], along[1], along[2]))
    if slab >= slabs:
        return
    period = across[2]
    u = (axis + 1) % 3
    v = (axis + 2) % 3
    centre_u = place_in(positions[3 * row + u], across[3 * u], across[1], period)
    centre_v = place_in(positions[3 * row + v], across[3 * v], across[1], period)
    radius = radii[row] * across[1]
    pixel = -1
    gathered = 0.0
    # Points that follow each other into one pixel are added together.
    for point in range(tracers.size // 3 + 1):
        following = -1
        if point < tracers.size // 3:
            i = tracer_pixel(centre_u + radius * tracers[0, point], period, pixels)
            j = tracer_pixel(centre_v + radius * tracers[1, point], period, pixels)
            following = (slab * (pixels + 1) + i) * (pixels + 1) + j
        if following != pixel and pixel >= 0:
            _add_channels(sums, pixel, gathered, values, row, width)
            gathered = 0.0
        if following >= 0:
            gathered += tracers[2, point]
        pixel = following


@Kernel
def _add_voxels(
    count: int,
    positions: Any,
    radii: Any,
    values: Any,
    origin_x: float,
    origin_y: float,
    origin_z: float,
    scale: float,
    period: float,
    start: int,
    stop: int,
    pixels: int,
    width: int,
    sums: Any,
    table: Any,
    fixed_radius: float,
) -> None:
    row = int(jit.grid(1))
    if row >= count:
        return
    radius = fixed_radius if fixed_radius >= 0 else radii[row] * scale
    centre_x = place_in(positions[3 * row], origin_x, scale, period)
    centre_y = place_in(positions[3 * row + 1], origin_y, scale, period)
    centre_z = place_in(positions[3 * row + 2], origin_z, scale, period)
    for image in range(27):
        x = centre_x + (image // 9 - 1) * period
        y = centre_y + (image // 3 % 3 - 1) * period
        z = centre_z + (image % 3 - 1) * period
        first_z = first_pixel(z, radius, 0)
        last_z = last_edge(z, radius, pixels)
        for i in range(
            first_pixel(x, radius, start), last_edge(x, radius, stop) if first_z < last_z else 0
        ):
            low_x = edge_offset(i, x, radius)
            high_x = edge_offset(i + 1, x, radius)
            for j in range(first_pixel(y, radius, 0), last_edge(y, radius, pixels)):
                low_y = edge_offset(j, y, radius)
                high_y = edge_offset(j + 1, y, radius)
                left = 0.0
                for k in range(first_z, last_z + 1):
                    edge_z = edge_offset(k, z, radius)
                    right = octant_at(table, high_x, high_y, edge_z) - octant_at(
                        table, low_x, high_y, edge_z
                    )
                    right -= octant_at(table, high_x, low_y, edge_z) - octant_at(
                        table, low_x, low_y, edge_z
                    )
                    if k > first_z and right - left > SMALLEST_SHARE:
                        voxel = ((i - start) * (pixels + 1) + j) * (pixels + 1) + k - 1
                        _add_channels(sums, voxel, right - left, values, row, width)
                    left = right
