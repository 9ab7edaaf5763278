"""Finding the rows of cell-sorted particles that lie in a sphere, a box, a halo or a view.

A patch is a periodic block of cells, given as six integers: its first cell along x, y and z, and
then its number of cells along each. Spans are ranges of rows, as an array over (span, 2) of starts
and stops.
"""

import numpy as np

from camels_lake.kernels.spatial.cells import box_fraction
from camels_lake.runtime.compiling import inline, kernel

# As a fraction of the box. A particle on a cell's face may have been rounded to either side.
_MARGIN = 1e-9


@kernel
def patch_row_ranges(
    patches: np.ndarray, shape: tuple[int, int, int], first_slab: int, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending spans of rows in each of the `patches` (patch, 6).

    A patch is a periodic block of cells: its first cell along x, y and z, and then its numbers of
    cells. `shape` is that of the cell grid. `offsets` has the first row of each cell of some whole
    x slabs, from `first_slab` on, and then the end of the last cell. Only those slabs are searched.

    Returns the non-empty spans as (start, stop) rows, and `edges` such that those of patch i are
    `spans[edges[i] : edges[i + 1]]`.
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
    """Return the sorted union of the rows in some spans, and each span as a range in that union.

    `spans` has a (start, stop) row for each span. The union is an array of row numbers, and the
    ranges are (start, stop) indices into that array, in the order of `spans`.
    """
    order = np.argsort(spans[:, 0])
    moved, count, reached = np.empty_like(spans), 0, 0
    for span in order:
        start, stop = spans[span, 0], spans[span, 1]
        moved[span, 0] = count - max(0, reached - start)
        moved[span, 1] = moved[span, 0] + stop - start
        count, reached = max(count, moved[span, 1]), max(reached, stop)
    rows, filled = np.empty(count, np.int64), 0
    for span in order:
        for index in range(filled, moved[span, 1]):
            rows[index] = index + spans[span, 0] - moved[span, 0]
        filled = max(filled, moved[span, 1])
    return rows, moved


def unit_spans(rows: np.ndarray) -> np.ndarray:
    """Return a span for each of some rows, which has that row alone."""
    return np.stack([rows, rows + 1], axis=1)


@inline
def nearest_offset(offset: float, size: float) -> float:
    """Return a separation wrapped to the nearest periodic image, from -size/2 to size/2."""
    return offset - size * np.floor(offset * (1 / size) + 0.5)


def nearest_image(offsets: np.ndarray, size: float) -> np.ndarray:
    """Return an array of separations wrapped to the nearest image, from -size/2 to size/2."""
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
    """Return the rows of the (start, stop) spans that lie in both a sphere and a box.

    Also returns their periodic offsets from `center`, over (row, 3). The sphere of `radius`
    includes its surface. The box has the three half widths `half`, and includes only its lower
    faces. `size` is the side of the periodic box. `scale` converts `positions` to the unit of the
    other lengths and of the offsets.
    """
    max_count = (spans[:, 1] - spans[:, 0]).sum()
    rows, offsets, count = np.empty(max_count, np.int64), np.empty((max_count, 3)), 0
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
    spans: np.ndarray, owners: np.ndarray, owner: int, first: int, stop: int
) -> np.ndarray:
    """Return the rows of the (start, stop) spans that belong to one halo or subhalo.

    A row belongs if its entry in `owners` equals `owner`, or if `first <= entry < stop`.
    """
    rows, count = np.empty((spans[:, 1] - spans[:, 0]).sum(), np.int64), 0
    for start, end in spans:
        for row in range(start, end):
            rows[count] = row
            count += (owners[row] == owner) | ((first <= owners[row]) & (owners[row] < stop))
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
    """Update the extent of each owner (a halo or subhalo) with the particles that it owns.

    `owners` has each particle's owner, or -1 to skip it. `size` is the side of the periodic box,
    and `shape` is that of its cell grid. `anchors` (owner, 3) has a point in each owner, as
    fractions of the box. The output `corners` (owner, 2, 3) is widened to the lowest and highest
    cell of the particles, unwrapped about the anchor. The output `sums` (owner, 2) gains their
    number and their summed distance from the anchor, in box sides.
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
    """Return the patches (n, 6) from the unwrapped cells `low` to `high` (n, 3), inclusive.

    A patch is its first cell along x, y and z, wrapped into a grid of `shape`, and then its numbers
    of cells. Each number is at most the grid's, and is 0 where `high` is below `low`.
    """
    low, high = low.astype(np.int64), high.astype(np.int64)
    counts = (high - low + 1).clip(0, shape)
    return np.hstack([np.where(counts > 0, low % shape, 0), counts])


def covering_patches(
    centers: np.ndarray, half_widths: np.ndarray, size: float, shape: tuple[int, int, int]
) -> np.ndarray:
    """Return the patches (n, 6) that cover some cuboids, in a grid of `shape` and period `size`.

    The finite `centers` and the `half_widths`, which may be infinite, are over (n, 3).
    """
    middle, reach = centers / size, (half_widths / size).clip(max=1) + _MARGIN
    low, high = (np.floor((middle + side * reach) * shape) for side in (-1, 1))
    return patches_from_corners(low, high, shape)


@kernel
def rows_in_view(
    offsets: np.ndarray,
    radii: np.ndarray,
    shift: np.ndarray,
    rotation: np.ndarray,
    half_width: float,
    half_depth: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the particles that show in a square image along any line of sight.

    A particle shows if its centre is within `half_depth` of the image plane and its radius reaches
    within `half_width` of the middle. Also returns those particles' positions in the image, as rows
    of (u, v, 0).

    The rows of `rotation` are the directions of u, v and the line of sight. The `offsets` (n, 3)
    from the image's centre are first moved by `shift`, to another periodic image.
    """
    rows, projected, count = np.empty(len(offsets), np.int64), np.empty((len(offsets), 3)), 0
    (ux, uy, uz), (vx, vy, vz), (wx, wy, wz) = rotation[0], rotation[1], rotation[2]
    for row in range(len(offsets)):
        x, y, z = offsets[row, 0] + shift[0], offsets[row, 1] + shift[1], offsets[row, 2] + shift[2]
        u, v, w = ux * x + uy * y + uz * z, vx * x + vy * y + vz * z, wx * x + wy * y + wz * z
        rows[count], projected[count, 0], projected[count, 1], projected[count, 2] = row, u, v, 0.0
        reaches = max(abs(u), abs(v)) <= half_width + radii[row]
        count += reaches & (-half_depth <= w) & (w < half_depth)
    return rows[:count], projected[:count]
