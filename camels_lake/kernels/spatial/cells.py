"""Sorting particles by the cell of a grid that they lie in, with a stable counting sort.

Cells are numbered with x slowest and z fastest. A slab is all the cells with the same x.
"""

import itertools

import numpy as np

from camels_lake.kernels.intrinsics.memory import prefetch
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import cores, thread_map

# Slabs stay thin even in a small box, so that a fine mesh is painted a few planes at a time.
_MIN_SLABS = 128
# A zoom's particles crowd into a twentieth of the box's side, which must still have many slabs.
_MIN_SLABS_OF_ZOOM = 1024
_ROWS_PER_CELL = 64


def cell_grid_shape(rows: int, *, is_zoom: bool = False) -> tuple[int, int, int]:
    """Return the numbers of cells along x, y and z for a box, each a power of two.

    `rows` is the number of particles of the box's most numerous species. There are at least 128
    cells along x, and 1,024 in a zoom.
    """
    side = 1 << round(np.log2(max(rows / _ROWS_PER_CELL, 1)) / 3)
    return max(side, _MIN_SLABS_OF_ZOOM if is_zoom else _MIN_SLABS), side, side


@inline
def box_fraction(position: float, inverse_size: float) -> float:
    """Return a coordinate as a fraction of the periodic box, wrapped into [0, 1).

    NaN and infinity give 0, so the result is always safe to make an index from.
    """
    fraction = position * inverse_size
    fraction -= np.floor(fraction)
    return fraction if fraction < 1.0 else 0.0


@inline
def wrapped_position(position: float, size: float) -> float:
    """Return a coordinate wrapped into the periodic box, by the same shift as `box_fraction`.

    The result lies in the x slab in which the particle is stored. Rounding may leave it just
    outside that slab, and so just outside [0, size), but no coordinate ends up farther out.
    """
    fraction = box_fraction(position, 1.0 / size)
    wrapped = position - size * np.rint(position * (1.0 / size) - fraction)
    # Very far out, the difference has lost all its digits, and may itself be far out or NaN.
    return wrapped if abs(wrapped - fraction * size) <= 1e-12 * size else fraction * size


@kernel
def find_cells(
    positions: np.ndarray, size: float, shape: tuple[int, int, int], cells: np.ndarray
) -> int:
    """Fill the output `cells` with the cell number of each of the `positions` (n, 3).

    The grid of `shape` covers a periodic box of side `size`, with x slowest. Returns the first row
    whose position is not finite, where it stops, or else -1.
    """
    inverse_size = 1.0 / size
    for row in range(len(positions)):
        x, y, z = positions[row, 0], positions[row, 1], positions[row, 2]
        if not (np.isfinite(x) and np.isfinite(y) and np.isfinite(z)):
            return row
        slab = int(box_fraction(x, inverse_size) * shape[0])
        line = slab * shape[1] + int(box_fraction(y, inverse_size) * shape[1])
        cells[row] = line * shape[2] + int(box_fraction(z, inverse_size) * shape[2])
    return -1


@kernel
def _count_keys(keys: np.ndarray, counts: np.ndarray) -> None:
    """Add the number of occurrences of each key to the output `counts[key]`."""
    for key in keys:
        counts[key] += 1


@kernel
def _starts_from_counts(counts: np.ndarray, offsets: np.ndarray) -> None:
    """Replace `counts[part, key]` by the first sorted row of that part's share of that key.

    The output `offsets` gets the first sorted row of each key, and then the number of rows.
    """
    total = 0
    for key in range(counts.shape[1]):
        offsets[key] = total
        for part in range(counts.shape[0]):
            count = counts[part, key]
            counts[part, key] = total
            total += count
    offsets[-1] = total


@kernel
def _assign_ranks(keys: np.ndarray, next_rank: np.ndarray) -> None:
    """Replace each key by `next_rank[key]`, and increment that entry."""
    for row in range(len(keys)):
        key = keys[row]
        keys[row] = next_rank[key]
        next_rank[key] += 1


def rank_in_place(keys: np.ndarray, key_count: int) -> np.ndarray:
    """Replace each uint32 key, which is below `key_count`, by its row in stably sorted order.

    Returns the first sorted row of each possible key, and then the number of rows.
    """
    parts = np.array_split(keys, min(cores(), 8, 1 + len(keys) // (1 << 20)))
    counts = np.zeros((len(parts), key_count), np.uint32)
    offsets = np.empty(key_count + 1, np.uint32)
    list(thread_map(lambda pair: _count_keys(*pair), zip(parts, counts, strict=True)))
    _starts_from_counts(counts, offsets)
    list(thread_map(lambda pair: _assign_ranks(*pair), zip(parts, counts, strict=True)))
    return offsets


@kernel
def _scatter_rows(
    rows: np.ndarray, targets: np.ndarray, first: int, out: np.ndarray, unroll: tuple[int, ...]
) -> None:
    """Do `out[targets - first] = rows` for two-dimensional arrays of unsigned integers.

    The length of `unroll` is the width of a row, or 4 for any width of 4 or more.
    """
    last = len(targets) - 1
    for row in range(len(targets)):
        prefetch(out, (np.int64(targets[min(row + 32, last)]) - first) * out.shape[1])
        target = np.uint64(targets[row] - first)
        for column in range(len(unroll) if len(unroll) < 4 else rows.shape[1]):
            out[target, column] = rows[row, column]


def scatter_rows(rows: np.ndarray, targets: np.ndarray, out: np.ndarray, first: int = 0) -> None:
    """Do `out[targets - first] = rows` without the GIL, for rows of any type and shape.

    Raw bytes are copied, so `rows` and the output `out` must be contiguous and have the same dtype
    and row shape. The targets are not checked.
    """
    if not (size := rows[:1].nbytes):
        return
    item_type = next(f"u{width}" for width in (8, 4, 1) if size % width == 0)
    source, target = (array.reshape(len(array), -1).view(item_type) for array in (rows, out))
    # The length of a tuple is known at compile time, which unrolls the copy of a short row.
    _scatter_rows(source, targets, first, target, (0,) * min(source.shape[1], 4))


def key_ranges(offsets: np.ndarray) -> list[tuple[int, int, int]]:
    """Return (key, start, stop) for each key that has rows, from the offsets of `rank_in_place`."""
    spans = enumerate(itertools.pairwise(offsets.tolist()))
    return [(key, start, stop) for key, (start, stop) in spans if stop > start]
