"""Projecting spheres on the CPU as the CAMELS maps do, by 1,000 fixed points each."""

import numpy as np

from camels_lake.kernels.imaging.disc_vectors import SPARE_PIXELS
from camels_lake.kernels.imaging.footprints import bounded_radius, tracer_pixel, wrapped_coordinate
from camels_lake.kernels.imaging.shapes import RINGS, SPOKES
from camels_lake.kernels.intrinsics.memory import add_scaled
from camels_lake.runtime.compiling import kernel


@kernel
def add_tracers(
    positions: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    across: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    sums: np.ndarray,
    width: tuple[int, ...],
    count: int,
    tracers: np.ndarray,
) -> None:
    """Add each particle's tracer points to the output `sums` (axis, slab, cell, channel).

    `across` and `along` are `Projector.geometry`. The length of `width` is the number of channels,
    `count` is the number of pixels a side, and `tracers` is `shapes.tracer_points()`.
    """
    slabs, map_cells, side = sums.shape[1], sums.shape[2], count + SPARE_PIXELS
    shares, period = tracers[2], across[0, 2]
    within = np.cumsum(shares[::-1])[::-1]
    cells = np.empty(len(shares), np.int32)
    offsets_u, offsets_v = tracers[0], tracers[1]
    for row in range(len(positions)):
        radius, source = bounded_radius(radii[row] * across[0, 1], period), row * len(width)
        for view in range(len(axes)):
            axis = axes[view]
            slab = int(
                wrapped_coordinate(positions[row, axis], along[axis, 0], along[1, 1], along[1, 2])
            )
            if slab >= slabs:
                continue
            plane, u, v = (view * slabs + slab) * map_cells + 1, (axis + 1) % 3, (axis + 2) % 3
            centre_u = wrapped_coordinate(positions[row, u], across[u, 0], across[u, 1], period)
            centre_v = wrapped_coordinate(positions[row, v], across[v, 0], across[v, 1], period)
            # The rings that stay inside the central pixel go in together.
            rest_u, rest_v = centre_u - np.floor(centre_u), centre_v - np.floor(centre_v)
            clearance = min(rest_u, 1 - rest_u, rest_v, 1 - rest_v)
            if period != count and max(centre_u, centre_v) > np.floor(period):
                clearance = 0.0
            inner = RINGS if clearance >= radius else int(clearance / radius * RINGS)
            outer = (RINGS - inner) * SPOKES
            for point in range(outer):
                at_u = tracer_pixel(centre_u + radius * offsets_u[point], period, count)
                at_v = tracer_pixel(centre_v + radius * offsets_v[point], period, count)
                cells[point] = at_u * side + at_v
            for point in range(outer):
                target = (plane + cells[point]) * len(width)
                add_scaled(sums, target, values, source, shares[point], width)
            if inner:
                target = plane + min(int(centre_u), count) * side + min(int(centre_v), count)
                add_scaled(sums, target * len(width), values, source, within[outer], width)
