"""Sorting points along a Hilbert curve, on all cores, so that consecutive points lie together."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.spatial.cells import rank_in_place
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import thread_for_each, thread_map

_STEP = 3  # halvings of the cube for each look-up in the table
_STEP_BITS = 3 * _STEP
_COARSE_STEPS, _FINE_STEPS = 2, 5
_TASK_ROWS = 1 << 16
_MAX_TASK_ROWS = 1 << (64 - _FINE_STEPS * _STEP_BITS - 1)  # a key and a row share 64 bits
_LONGEST_TIE = 128  # more points than this in one cell of the finest grid are sorted again


class CurveCube(NamedTuple):
    """The cube that a Hilbert curve fills: its lowest corner and its side."""

    x: float
    y: float
    z: float
    side: float


@cache
def _curve_table() -> np.ndarray:
    """Return a table of the curve through 8 x 8 x 8 cells, in each of its 24 orientations.

    An entry's upper bits are the curve's orientation inside the cell, and its lowest nine are the
    cell's rank along the curve. An orientation is a corner to enter by and an axis to leave along.
    """
    corner, axis, x, y, z = np.indices((8, 3, 8, 8, 8)).reshape(5, -1)
    octant_ranks = np.array([0, 1, 3, 2, 7, 6, 4, 5])  # the inverse of the Gray code
    entries, exits = np.array([0, 0, 0, 3, 3, 6, 6, 5]), np.array([0, 1, 1, 2, 2, 1, 1, 0])
    ranks = np.zeros_like(x)
    for bit in reversed(range(_STEP)):
        octant = ((x >> bit & 1) << 2 | (y >> bit & 1) << 1 | z >> bit & 1) ^ corner
        turn = (axis + 1) % 3
        rank = octant_ranks[(octant >> turn | octant << 3 - turn) & 7]
        corner = corner ^ (entries[rank] << turn | entries[rank] >> 3 - turn) & 7
        axis, ranks = (axis + exits[rank] + 1) % 3, ranks << 3 | rank
    return ((corner * 3 + axis) << _STEP_BITS | ranks).astype(np.uint16)


@inline
def _finest_cell(offset: float, scale: float) -> int:
    """Return the cell of the finest grid along one axis, for an offset from the cube's corner."""
    return int(min(max(offset * scale, 0.0), 2.0 ** (_STEP * _FINE_STEPS) - 1))


@inline
def _curve_key(points: np.ndarray, row: int, cube: CurveCube, table: np.ndarray, steps: int) -> int:
    """Return the rank of a point's cell along the curve through a grid of 8^steps cells a side."""
    scale = 2.0 ** (_STEP * _FINE_STEPS) / cube.side
    x, y = (
        _finest_cell(points[row, 0] - cube.x, scale),
        _finest_cell(points[row, 1] - cube.y, scale),
    )
    z = _finest_cell(points[row, 2] - cube.z, scale)
    key = orientation = 0
    for step in range(steps):
        shift = _STEP * (_FINE_STEPS - 1 - step)
        cell = (x >> shift & 7) << 6 | (y >> shift & 7) << 3 | z >> shift & 7
        entry = table[np.uint64(orientation | cell)]
        key, orientation = key << _STEP_BITS | entry & 511, entry & ~511
    return key


@kernel
def _coarse_keys(points: np.ndarray, cube: CurveCube, table: np.ndarray, keys: np.ndarray) -> None:
    """Fill the output `keys` with the rank of each point's coarse cell along the curve."""
    for row in range(len(points)):
        keys[row] = _curve_key(points, row, cube, table, _COARSE_STEPS)


@kernel
def _fine_keys(points: np.ndarray, cube: CurveCube, table: np.ndarray, keys: np.ndarray) -> None:
    """Fill the output `keys` with each point's rank on the finest grid, packed with its row.

    The row is in the lower bits, because sorting such keys is much faster than `argsort`.
    """
    for row in range(len(points)):
        keys[row] = _curve_key(points, row, cube, table, _FINE_STEPS) * _MAX_TASK_ROWS + row


@kernel
def _scatter(
    block: np.ndarray,
    tags: np.ndarray,
    ranks: np.ndarray,
    out_points: np.ndarray,
    out_tags: np.ndarray,
) -> None:
    """Copy each point of `block` and its tag to row `ranks[row]` of `out_points` and `out_tags`."""
    for row in range(len(block)):
        rank = ranks[row]
        out_tags[rank] = tags[row]
        for axis in range(3):
            out_points[rank, axis] = block[row, axis]


@kernel
def _gather(
    block: np.ndarray,
    tags: np.ndarray,
    keys: np.ndarray,
    out_points: np.ndarray,
    out_tags: np.ndarray,
) -> bool:
    """Copy `block` and `tags` to `out_points` and `out_tags`, in the order of sorted fine keys.

    Returns whether more than `_LONGEST_TIE` points share one cell of the finest grid.
    """
    has_tie = False
    for rank in range(len(keys)):
        row = np.uint64(keys[rank] & _MAX_TASK_ROWS - 1)
        out_tags[rank] = tags[row]
        for axis in range(3):
            out_points[rank, axis] = block[row, axis]
        if rank >= _LONGEST_TIE:
            has_tie |= keys[rank] ^ keys[rank - _LONGEST_TIE] < _MAX_TASK_ROWS
    return has_tie


def sort_along_curve(
    points: np.ndarray, tags: np.ndarray, cube: CurveCube, out: np.ndarray, out_tags: np.ndarray
) -> None:
    """Sort `points` (n, 3) and their `tags` along the curve through `cube`.

    A tag is an integer that moves with its point, such as its row. The outputs are `out` and
    `out_tags`. The inputs serve as scratch space, and may be overwritten. A counting sort into
    coarse cells divides the work into tasks, which then sort their own rows.
    """
    if len(points) <= _TASK_ROWS:
        _sort_task(points, tags, cube, out, out_tags)
        return
    ranks, blocks = np.empty(len(points), np.uint32), _row_blocks(len(points))
    thread_for_each(
        lambda rows: _coarse_keys(points[rows], cube, _curve_table(), ranks[rows]), blocks
    )
    offsets = rank_in_place(ranks, 1 << _COARSE_STEPS * _STEP_BITS)
    thread_for_each(
        lambda rows: _scatter(points[rows], tags[rows], ranks[rows], out, out_tags), blocks
    )

    def sort(rows: slice) -> None:
        """Sort these rows of `out` and `out_tags` along the curve, in place."""
        _sort_task(out[rows].copy(), out_tags[rows].copy(), cube, out[rows], out_tags[rows])

    tasks = _task_ranges(offsets)
    thread_for_each(sort, [rows for rows in tasks if rows.stop - rows.start <= _MAX_TASK_ROWS])
    for rows in tasks:
        if rows.stop - rows.start > _MAX_TASK_ROWS:
            _sort_crowded(out[rows], out_tags[rows], points[rows], tags[rows])


def _row_blocks(rows: int) -> list[slice]:
    """Return slices that split this many rows into equal blocks for threads."""
    return [slice(start, start + 2 * _TASK_ROWS) for start in range(0, rows, 2 * _TASK_ROWS)]


def _task_ranges(offsets: np.ndarray) -> list[slice]:
    """Return slices of about equally many rows, each made of whole coarse cells.

    `offsets` has the first row of each cell. A crowded cell gets a slice of its own.
    """
    marks = np.arange(0, offsets[-1], _TASK_ROWS, dtype=offsets.dtype)
    ends = offsets.searchsorted(marks, "right")
    crowded = ends[offsets[ends] - offsets[ends - 1] > _TASK_ROWS]
    cuts = np.unique(offsets[np.concatenate([ends - 1, crowded, [-1]])]).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


def _sort_task(
    points: np.ndarray, tags: np.ndarray, cube: CurveCube, out: np.ndarray, out_tags: np.ndarray
) -> None:
    """Sort one task's points into `out` and `out_tags`. The inputs may be overwritten."""
    keys = np.empty(len(points), np.int64)
    _fine_keys(points, cube, _curve_table(), keys)
    keys.sort()
    if _gather(points, tags, keys, out, out_tags):
        ends = np.flatnonzero(np.diff(keys // _MAX_TASK_ROWS, prepend=-1, append=-1))
        for tie in np.flatnonzero(np.diff(ends) > _LONGEST_TIE):
            rows = slice(ends[tie], ends[tie + 1])
            _sort_crowded(out[rows], out_tags[rows], points[rows], tags[rows])


def _sort_crowded(
    points: np.ndarray, tags: np.ndarray, spare: np.ndarray, spare_tags: np.ndarray
) -> None:
    """Sort the points of one crowded cell in place, along a curve through their bounding cube.

    Points that all coincide are left as they are. `spare` and `spare_tags` are scratch space.
    """

    def copy_and_bound(rows: slice) -> list[list[float]]:
        """Copy some rows to the scratch space, and return their [min, max] along each axis."""
        spare[rows], spare_tags[rows] = points[rows], tags[rows]
        return [[column.min(), column.max()] for column in points[rows].T]

    bounds = np.array(list(thread_map(copy_and_bound, _row_blocks(len(points)))))
    low, high = bounds.min(axis=(0, 2)), bounds.max(axis=(0, 2))
    if (side := float(np.max(high - low))) > 1e-290:  # below that, dividing by it overflows
        sort_along_curve(spare, spare_tags, CurveCube._make([*low.tolist(), side]), points, tags)
