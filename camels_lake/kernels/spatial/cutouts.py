"""The rows of cell-ordered particles that lie in a sphere, a box or a halo.

A patch is a periodic block of cells: the first along x, y and z, then how many along each.
"""

import numpy as np

from camels_lake.kernels.spatial.cells import box_fraction
from camels_lake.runtime.compiling import inline, kernel


@kernel
def patch_row_ranges(
    patches: np.ndarray, shape: tuple[int, int, int], first_slab: int, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending ranges of rows for each patch, and where each patch's ranges start among them.

    `offsets` are those of the cells of some whole slabs, from `first_slab` on.
    """
    nx, ny, nz = shape
    slabs = (len(offsets) - 1) // (ny * nz)
    spans = np.empty((2 * (np.minimum(patches[:, 3], slabs) * patches[:, 4]).sum(), 2), np.int64)
    edges, count = np.zeros(len(patches) + 1, np.int64), 0
    for number, (x, y, z, width, height, depth) in enumerate(patches):
        wrapped_y, wrapped_z = max(0, y + height - ny), max(0, z + depth - nz)
        for slab in range(slabs):
            for step in range(height if (first_slab + slab - x) % nx < width else 0):
                line = (slab * ny + (step if step < wrapped_y else y + step - wrapped_y)) * nz
                for low, high in ((0, wrapped_z), (z, z + depth - wrapped_z)):
                    spans[count, 0], spans[count, 1] = offsets[line + low], offsets[line + high]
                    count += spans[count, 1] > spans[count, 0]
        edges[number + 1] = count
    return spans[:count], edges


@kernel
def merge_row_ranges(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of all the ranges, each once and ascending; and the ranges as places among those."""
    order = np.argsort(spans[:, 0])
    moved, count, reached = np.empty_like(spans), 0, 0
    for span in order:
        start, stop = spans[span, 0], spans[span, 1]
        moved[span, 0] = count - max(0, reached - start)
        moved[span, 1] = moved[span, 0] + stop - start
        count, reached = max(count, moved[span, 1]), max(reached, stop)
    rows, filled = np.empty(count, np.int64), 0
    for span in order:
        for place in range(filled, moved[span, 1]):
            rows[place] = place + spans[span, 0] - moved[span, 0]
        filled = max(filled, moved[span, 1])
    return rows, moved


@inline
def nearest_offset(offset: float, size: float) -> float:
    return offset - size * np.floor(offset * (1 / size) + 0.5)


def nearest_image(offsets: np.ndarray, size: float) -> np.ndarray:
    """Separations in a periodic box, from -size/2 to size/2."""
    return nearest_offset.py_func(offsets, size)  # type: ignore[attr-defined]


@kernel
def rows_in_aperture(
    spans: np.ndarray,
    positions: np.ndarray,
    scale: float,
    size: float,
    center: np.ndarray,
    radius: float,
    half: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows within both a radius and three half widths of a centre, and their offsets from it.

    `scale` takes positions into the unit of the other lengths.
    """
    most = (spans[:, 1] - spans[:, 0]).sum()
    rows, offsets, count = np.empty(most, np.int64), np.empty((most, 3)), 0
    (cx, cy, cz), (hx, hy, hz) = center, half
    for start, stop in spans:
        for row in range(start, stop):
            x = nearest_offset(positions[row, 0] * scale - cx, size)
            y = nearest_offset(positions[row, 1] * scale - cy, size)
            z = nearest_offset(positions[row, 2] * scale - cz, size)
            rows[count], offsets[count, 0], offsets[count, 1], offsets[count, 2] = row, x, y, z
            in_box = (-hx <= x) & (x < hx) & (-hy <= y) & (y < hy) & (-hz <= z) & (z < hz)
            count += in_box & (x * x + y * y + z * z <= radius * radius)
    return rows[:count], offsets[:count]


@kernel
def rows_of_owner(
    spans: np.ndarray, owners: np.ndarray, own: int, first: int, stop: int
) -> np.ndarray:
    """The rows whose owner is `own`, or lies from `first` up to `stop`."""
    rows, count = np.empty((spans[:, 1] - spans[:, 0]).sum(), np.int64), 0
    for start, end in spans:
        for row in range(start, end):
            rows[count] = row
            count += (owners[row] == own) | ((first <= owners[row]) & (owners[row] < stop))
    return rows[:count]


@kernel
def measure_owner_extents(
    owners: np.ndarray,
    positions: np.ndarray,
    size: float,
    shape: tuple[int, int, int],
    anchors: np.ndarray,
    corners: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Widen each owner's lowest and highest cell, unwrapped about its anchor, to its particles.

    `sums` gains their number and their distances from the anchor. Both are in sides of the box.
    """
    inverse_size = 1.0 / size
    for row, owner in enumerate(owners):
        if owner < 0:
            continue
        squared = 0.0
        for axis in range(3):
            fraction = box_fraction(positions[row, axis], inverse_size)
            turns = np.floor(fraction - anchors[owner, axis] + 0.5)
            cell = int(fraction * shape[axis]) - int(turns) * shape[axis]
            corners[owner, 0, axis] = min(corners[owner, 0, axis], cell)
            corners[owner, 1, axis] = max(corners[owner, 1, axis], cell)
            squared += (fraction - turns - anchors[owner, axis]) ** 2
        sums[owner, 0] += 1
        sums[owner, 1] += np.sqrt(squared)


def patches_from_corners(
    low: np.ndarray, high: np.ndarray, shape: tuple[int, int, int]
) -> np.ndarray:
    """The patches from unwrapped lowest cells to highest ones."""
    low, high = low.astype(np.int64), high.astype(np.int64)
    counts = (high - low + 1).clip(0, shape)
    return np.hstack([np.where(counts > 0, low % shape, 0), counts])


@kernel
def rows_in_view(
    offsets: np.ndarray,
    radii: np.ndarray,
    shift: np.ndarray,
    rotation: np.ndarray,
    half_width: float,
    half_depth: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that lie within the depth and reach into the square, and their places in its plane.

    The rows of `rotation` are the directions of u, v and the line of sight. Offsets are first moved
    by `shift`, to another periodic image.
    """
    rows, places, count = np.empty(len(offsets), np.int64), np.empty((len(offsets), 3)), 0
    (ux, uy, uz), (vx, vy, vz), (wx, wy, wz) = rotation[0], rotation[1], rotation[2]
    for row in range(len(offsets)):
        x, y, z = offsets[row, 0] + shift[0], offsets[row, 1] + shift[1], offsets[row, 2] + shift[2]
        u, v, w = ux * x + uy * y + uz * z, vx * x + vy * y + vz * z, wx * x + wy * y + wz * z
        rows[count], places[count, 0], places[count, 1], places[count, 2] = row, u, v, 0.0
        reaches = max(abs(u), abs(v)) <= half_width + radii[row]
        count += reaches & (-half_depth <= w) & (w < half_depth)
    return rows[:count], places[:count]
