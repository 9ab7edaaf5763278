"""Summing particles against filters that depend only on the distance from a line of sight.

A filter is tabulated at some radii, its nodes. Particles are first shared among the nodes, so the
cost of a particle does not grow with the number of filters.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.runtime.compiling import kernel, vector_kernel

_BATCH = 512  # particles whose radii are found together, with SIMD


class Cylinders(NamedTuple):
    """Sections of lines of sight in a periodic box. Each must fit within half a box of its middle.

    Lengths are in the unit of the particles' positions.
    """

    box_size: float
    centers: np.ndarray  # (cylinder, xyz): the halo, from which depths are measured
    sights: np.ndarray  # (cylinder, xyz): unit vectors
    middles: np.ndarray  # (cylinder, xyz): the section's middle, relative to the halo
    depths: np.ndarray  # (cylinder, 2): where the section starts and, exclusive, where it ends


class TabulatedFilters(NamedTuple):
    """Filters that are zero from `reach` on, and either smooth or constant within rings.

    Smooth filters have no `ring_edges`. Their nodes are evenly spaced from 0 to `reach`, and they
    are linear between them. Otherwise node n is the ring that ends at `ring_edges[n]`, and a last
    node of zeros follows.
    """

    values: np.ndarray  # (filter, node)
    reach: float
    ring_edges: np.ndarray  # as fractions of `reach`


@vector_kernel
def _weighted_sum(first: np.ndarray, second: np.ndarray) -> float:
    """Return the dot product of two vectors."""
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@kernel
def _find_radii(
    xyz: np.ndarray,
    cylinders: Cylinders,
    number: int,
    scale: float,
    radii: np.ndarray,
) -> None:
    """Fill `radii` with `scale` times the distances from a cylinder's axis; inf beyond its ends.

    `xyz` has three coordinates for each particle. It is flat so that the compiler knows its stride.
    """
    size, inverse = cylinders.box_size, 1 / cylinders.box_size
    (cx, cy, cz), (nx, ny, nz) = cylinders.centers[number], cylinders.sights[number]
    (mx, my, mz), (near, far) = cylinders.middles[number], cylinders.depths[number]
    for row in range(len(xyz) // 3):
        # Adjacent sections get the same offset to the last bit, so a particle is in exactly one.
        dx, dy, dz = xyz[3 * row] - cx, xyz[3 * row + 1] - cy, xyz[3 * row + 2] - cz
        dx -= size * np.floor((dx - mx) * inverse + 0.5)
        dy -= size * np.floor((dy - my) * inverse + 0.5)
        dz -= size * np.floor((dz - mz) * inverse + 0.5)
        depth = dx * nx + dy * ny + dz * nz
        dx, dy, dz = dx - depth * nx, dy - depth * ny, dz - depth * nz
        radius = scale * np.sqrt(np.float32(dx * dx + dy * dy + dz * dz))
        radii[row] = radius if (near <= depth) & (depth < far) else np.inf


@kernel
def add_filtered(
    coordinates: np.ndarray,
    values: np.ndarray,
    numbers: np.ndarray,
    spans: np.ndarray,
    cylinders: Cylinders,
    filters: TabulatedFilters,
    slots: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the particles in some cylinders, weighted by each filter, to `sums`.

    `coordinates` are the flattened positions and `values` are over (channel, particle), in float64.
    `spans` are the (start, stop) rows to try, and `numbers` their cylinders, in ascending order.
    `sums` is over (slot, filter, channel), and `slots` has the slot of each span.
    """
    channels, nodes = len(values), filters.values.shape[1]
    last, is_smooth = nodes - 1.0, len(filters.ring_edges) == 0
    at_nodes, radii = np.zeros((channels, nodes)), np.empty(_BATCH)
    rows, lower = np.empty(_BATCH, np.uint32), np.empty(_BATCH, np.uint32)
    for span, number in enumerate(numbers):
        for start in range(spans[span, 0], spans[span, 1], _BATCH):
            stop = min(start + _BATCH, spans[span, 1])
            xyz = coordinates[3 * start : 3 * stop]
            _find_radii(xyz, cylinders, number, last / filters.reach, radii)
            # The particles inside move to the front, where `radii` becomes the upper node's share.
            count = np.uint64(0)
            for row in range(stop - start):
                rows[count], radii[count] = row, radii[row]
                count += np.uint64(radii[count] < last)
            if is_smooth:
                for at in range(count):
                    node = np.int32(radii[at])
                    lower[at], radii[at] = node, radii[at] - node
            else:
                for at in range(count):
                    lower[at] = np.searchsorted(filters.ring_edges, radii[at] / last)
                    radii[at] = 0.0
            for channel in range(channels):
                column, totals = values[channel, start:stop], at_nodes[channel]
                for at in range(count):
                    value, below = column[rows[at]], np.uint64(lower[at])
                    upper = value * radii[at]
                    totals[below] += value - upper
                    totals[below + np.uint64(1)] += upper
        if span + 1 == len(numbers) or slots[span + 1] != slots[span]:
            for index, weights in enumerate(filters.values):
                for channel in range(channels):
                    sums[slots[span], index, channel] += _weighted_sum(weights, at_nodes[channel])
            at_nodes[:] = 0.0
