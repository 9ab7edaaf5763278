"""Maps and grids on the GPU, with one thread for each particle adding into float64 sums."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.gpu import scheduling
from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.imaging import discs, shapes
from camels_lake.kernels.imaging.disc_vectors import SPARE_PIXELS
from camels_lake.kernels.imaging.discs import TABLE_STEPS, inverse_chord, mass_between, mass_beyond
from camels_lake.kernels.imaging.footprints import (
    SMALLEST_SHARE,
    SmoothedParticles,
    bounded_radius,
    edge_offset,
    first_pixel,
    fixed_radius,
    last_edge,
    lowest_image,
    radius_in_pixels,
    tracer_pixel,
    wrapped_coordinate,
)
from camels_lake.kernels.imaging.levels import (
    BORDER,
    CELLS,
    CELLS_PER_PIXEL,
    FIRST_CELL,
    SHRINKAGE,
    level_for,
    radius_on_level,
)
from camels_lake.kernels.imaging.project import Projector
from camels_lake.kernels.imaging.shapes import octant_at
from camels_lake.kernels.imaging.voxels import Voxelizer, radius_in_cells
from camels_lake.runtime.compiling import inline

_BLOCK_BYTES = 512 << 20  # the GPU memory that is allowed for one block of particles


def require_memory(shape_at: Callable[[int], tuple[int, ...]], pixels: int) -> None:
    """Raise `ResourceError` if sums of the shape `shape_at(pixels)` do not fit on the GPU."""
    blocks = scheduling.IN_FLIGHT * _BLOCK_BYTES
    scheduling.require_memory(
        lambda count: 8 * math.prod(shape_at(count)) + blocks, pixels, "pixels"
    )


def _flat_arrays(particles: SmoothedParticles) -> tuple[Any, ...]:
    """Return the particles' positions, radii and values as one-dimensional arrays."""
    return particles.positions.ravel(), particles.radii, particles.values.ravel()


def project(
    projector: Projector, blocks: Iterable[LazyBlock[SmoothedParticles]], width: int
) -> np.ndarray:
    """Project all blocks on the GPU, and return the sums of `Projector.add` on the host.

    `width` is the number of channels, the quantities that are deposited together.
    """
    sums = cupy.zeros(projector.sums_shape(width))
    across, along = (cupy.asarray(array.ravel()) for array in projector.geometry)
    profile_arguments: tuple[Any, ...]
    if projector.kernel == "tracers":
        kernel, profile_arguments = (
            _add_tracers,
            (projector.window.pixels, cupy.asarray(shapes.tracer_points())),
        )
    else:
        profile = discs.PROFILES[projector.kernel]
        tables = map(cupy.asarray, (projector.level_table, discs.cap_table(profile)))
        kernel, profile_arguments = _add_discs, (*tables, profile, fixed_radius(projector.kernel))
    with scheduling.stream_blocks(blocks) as arriving:
        for particles in arriving:
            for axis, view in zip(projector.axes, sums, strict=True):
                target = axis, *view.shape, view.ravel()
                kernel.launch_per_item(
                    len(particles.radii),
                    *_flat_arrays(particles),
                    across,
                    along,
                    *target,
                    *profile_arguments,
                )
    return cupy.asnumpy(sums)


def voxelize(
    voxelizer: Voxelizer, blocks: Iterable[LazyBlock[SmoothedParticles]], band: slice, width: int
) -> np.ndarray:
    """Deposit all blocks in a band of x planes on the GPU.

    Returns the sums (x, y, z, channel) on the host, with `width` channels. As in `Voxelizer.add`,
    each spatial axis ends in a spare voxel.
    """
    window = voxelizer.window
    sums = cupy.zeros(voxelizer.sums_shape(band.stop - band.start, width))
    target = width, sums.ravel(), cupy.asarray(voxelizer.table), cupy.asarray(voxelizer.sizing)
    geometry = *window.origin, window.scale, window.period, band.start, band.stop, window.pixels
    with scheduling.stream_blocks(blocks) as arriving:
        for particles in arriving:
            _add_voxels.launch_per_item(
                len(particles.radii), *_flat_arrays(particles), *geometry, *target
            )
    return cupy.asnumpy(sums)


@inline
def _add_channels(sums: Any, pixel: int, share: float, values: Any, row: int, width: int) -> None:
    """Atomically add `share` of a particle's `width` values to one pixel of the output `sums`."""
    for channel in range(width):
        jit.atomic_add(sums, pixel * width + channel, share * values[row * width + channel])


@inline
def _terms_at(table: Any, x: float) -> Any:
    """Return the 8 polynomial coefficients of the cap at x, interpolated in a `cap_table`."""
    coordinate = min(abs(x), 1.0) * TABLE_STEPS
    row = int(coordinate)
    rest = coordinate - row
    return (
        table[row, 0] + table[row, 8] * rest,
        table[row, 1] + table[row, 9] * rest,
        table[row, 2] + table[row, 10] * rest,
        table[row, 3] + table[row, 11] * rest,
        table[row, 4] + table[row, 12] * rest,
        table[row, 5] + table[row, 13] * rest,
        table[row, 6] + table[row, 14] * rest,
        table[row, 7] + table[row, 15] * rest,
    )


@inline
def _sign(offset: float) -> float:
    """Return -1.0 for a negative offset, and otherwise 1.0."""
    return -1.0 if offset < 0 else 1.0


@inline
def _add_row(
    table: Any,
    profile: int,
    low_x: float,
    high_x: float,
    centre: float,
    radius: float,
    cells: int,
    line: int,
    sums: Any,
    values: Any,
    row: int,
    width: int,
) -> None:
    """Add the part of a particle between two edges in u to one row of cells of the output `sums`.

    The edges `low_x` and `high_x` are in radii from the particle. Its `centre` along v and its
    `radius` are in cells. The row has `cells` cells, and starts at cell `line`.
    """
    a0, a1, a2, a3, a4, a5, a6, a7 = _terms_at(table, low_x)
    b0, b1, b2, b3, b4, b5, b6, b7 = _terms_at(table, high_x)
    c0, c1, c2, c3, c4, c5, c6, c7 = _terms_at(table, 0.0)
    low_chord = inverse_chord(profile, min(abs(low_x), 1.0))
    high_chord = inverse_chord(profile, min(abs(high_x), 1.0))
    low_sign = _sign(low_x)
    high_sign = _sign(high_x)
    change = high_sign - low_sign
    half = mass_between(low_sign * a0, high_sign * b0, change, c0)
    first = first_pixel(centre, radius, 0)
    last_beyond = 0.0
    last_sign = -1.0
    for edge in range(first, last_edge(centre, radius, cells) + 1):
        y = edge_offset(edge, centre, radius)
        sign = _sign(y)
        beyond = sign * mass_between(
            low_sign * mass_beyond(profile, low_chord, y, a0, a1, a2, a3, a4, a5, a6, a7),
            high_sign * mass_beyond(profile, high_chord, y, b0, b1, b2, b3, b4, b5, b6, b7),
            change,
            mass_beyond(profile, 1.0, y, c0, c1, c2, c3, c4, c5, c6, c7) if change > 0 else 0.0,
        )
        share = mass_between(last_beyond, beyond, sign - last_sign, half)
        if edge > first and share > SMALLEST_SHARE:
            _add_channels(sums, line + edge - 1, share, values, row, width)
        last_beyond = beyond
        last_sign = sign


@GpuKernel
def _add_discs(
    count: int,
    positions: Any,
    radii: Any,
    values: Any,
    across: Any,
    along: Any,
    axis: int,
    slabs: int,
    map_cells: int,
    width: int,
    sums: Any,
    levels: Any,
    table: Any,
    profile: int,
    fixed: float,
) -> None:
    """Add each particle as a disc to the output `sums` (slab, cell, channel) of maps along `axis`.

    All arrays but `levels` and `table` are flattened. `across` and `along` are
    `Projector.geometry`, `levels` is its `level_table`, `table` is the profile's `cap_table`, and
    `fixed` is `fixed_radius`.
    """
    row = int(jit.grid(1))
    if row >= count:
        return
    slab = int(wrapped_coordinate(positions[3 * row + axis], along[3 * axis], along[1], along[2]))
    if slab >= slabs:
        return
    radius = radius_in_pixels(radii[row], across[1], fixed, across[2])
    level = level_for(radius, levels)
    ratio = levels[level, CELLS_PER_PIXEL]
    border = levels[level, BORDER]
    cells = int(levels[level, CELLS])
    start = slab * map_cells + int(levels[level, FIRST_CELL])
    radius = radius_on_level(radius, ratio, levels[level, SHRINKAGE])
    period = across[2] * ratio
    u = (axis + 1) % 3
    v = (axis + 2) % 3
    centre_u = wrapped_coordinate(positions[3 * row + u], across[3 * u], across[1], across[2])
    centre_v = wrapped_coordinate(positions[3 * row + v], across[3 * v], across[1], across[2])
    at_u = lowest_image(centre_u * ratio + border, radius, period)
    while at_u - radius < cells:
        at_v = lowest_image(centre_v * ratio + border, radius, period)
        while at_v - radius < cells:
            for i in range(first_pixel(at_u, radius, 0), last_edge(at_u, radius, cells)):
                low = edge_offset(i, at_u, radius)
                high = edge_offset(i + 1, at_u, radius)
                line = start + i * (cells + SPARE_PIXELS)
                _add_row(
                    table, profile, low, high, at_v, radius, cells, line, sums, values, row, width
                )
            at_v += period
        at_u += period


@GpuKernel
def _add_tracers(
    count: int,
    positions: Any,
    radii: Any,
    values: Any,
    across: Any,
    along: Any,
    axis: int,
    slabs: int,
    map_cells: int,
    width: int,
    sums: Any,
    pixels: int,
    tracers: Any,
) -> None:
    """Add each particle's tracer points to the output `sums` (slab, cell, channel) along `axis`.

    `tracers` is `shapes.tracer_points()`. The other arguments are as for `_add_discs`.
    """
    row = int(jit.grid(1))
    if row >= count:
        return
    slab = int(wrapped_coordinate(positions[3 * row + axis], along[3 * axis], along[1], along[2]))
    if slab >= slabs:
        return
    period = across[2]
    u = (axis + 1) % 3
    v = (axis + 2) % 3
    centre_u = wrapped_coordinate(positions[3 * row + u], across[3 * u], across[1], period)
    centre_v = wrapped_coordinate(positions[3 * row + v], across[3 * v], across[1], period)
    radius = bounded_radius(radii[row] * across[1], period)
    pixel = -1
    gathered = 0.0
    # Points that follow each other into one pixel are added together.
    for point in range(tracers.size // 3 + 1):
        following = -1
        if point < tracers.size // 3:
            i = tracer_pixel(centre_u + radius * tracers[0, point], period, pixels)
            j = tracer_pixel(centre_v + radius * tracers[1, point], period, pixels)
            following = slab * map_cells + 1 + i * (pixels + SPARE_PIXELS) + j
        if following != pixel and pixel >= 0:
            _add_channels(sums, pixel, gathered, values, row, width)
            gathered = 0.0
        if following >= 0:
            gathered += tracers[2, point]
        pixel = following


@GpuKernel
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
    sizing: Any,
) -> None:
    """Add each particle of one level to the flattened output `sums` (x - start, y, z, channel).

    The band is the planes `start` to `stop` of a window with `pixels` voxels a side. `table` and
    `sizing` are those of the `Voxelizer`.
    """
    row = int(jit.grid(1))
    if row >= count:
        return
    radius = radius_in_cells(radii[row], sizing)
    if radius < 0:
        return
    centre_y = wrapped_coordinate(positions[3 * row + 1], origin_y, scale, period)
    centre_z = wrapped_coordinate(positions[3 * row + 2], origin_z, scale, period)
    x = lowest_image(
        wrapped_coordinate(positions[3 * row], origin_x, scale, period), radius, period
    )
    while x - radius < stop:
        for i in range(first_pixel(x, radius, start), last_edge(x, radius, stop)):
            low = edge_offset(i, x, radius)
            high = edge_offset(i + 1, x, radius)
            y = lowest_image(centre_y, radius, period)
            while y - radius < pixels:
                z = lowest_image(centre_z, radius, period)
                while z - radius < pixels:
                    plane = (i - start) * (pixels + 1)
                    _add_plane(
                        table, low, high, y, z, radius, pixels, plane, sums, values, row, width
                    )
                    z += period
                y += period
        x += period


@inline
def _add_plane(
    table: Any,
    low_x: float,
    high_x: float,
    y: float,
    z: float,
    radius: float,
    pixels: int,
    first_line: int,
    sums: Any,
    values: Any,
    row: int,
    width: int,
) -> None:
    """Add the part of a particle between two edges in x to one plane of the output `sums`.

    The edges `low_x` and `high_x` are in radii from the particle, while `y`, `z` and `radius` are
    in voxels. `first_line` is the number of the plane's first line of voxels along z.
    """
    first_z = first_pixel(z, radius, 0)
    for j in range(first_pixel(y, radius, 0), last_edge(y, radius, pixels)):
        low_y = edge_offset(j, y, radius)
        high_y = edge_offset(j + 1, y, radius)
        left = 0.0
        for k in range(first_z, last_edge(z, radius, pixels) + 1):
            at = edge_offset(k, z, radius)
            right = octant_at(table, high_x, high_y, at) - octant_at(table, low_x, high_y, at)
            right -= octant_at(table, high_x, low_y, at) - octant_at(table, low_x, low_y, at)
            if k > first_z and right - left > SMALLEST_SHARE:
                voxel = (first_line + j) * (pixels + 1) + k - 1
                _add_channels(sums, voxel, right - left, values, row, width)
            left = right
