"""Sorting points along a Hilbert curve, on all cores. Any run of them is then compact in space."""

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
    """The region that a curve fills."""

    x: float
    y: float
    z: float
    side: float


@cache
def _curve_table() -> np.ndarray:
    """Tabulate the curve through a grid of 8 x 8 x 8 cells, in each of its 24 orientations.

    An entry's upper bits are the curve's orientation inside the cell, and its lowest nine are the
    cell's place along the curve. An orientation is a corner to enter by and an axis to leave along.
    """
    corner, axis, x, y, z = np.indices((8, 3, 8, 8, 8)).reshape(5, -1)
    octant_places = np.array([0, 1, 3, 2, 7, 6, 4, 5])  # the inverse of the Gray code
    entries, exits = np.array([0, 0, 0, 3, 3, 6, 6, 5]), np.array([0, 1, 1, 2, 2, 1, 1, 0])
    places = np.zeros_like(x)
    for bit in reversed(range(_STEP)):
        octant = ((x >> bit & 1) << 2 | (y >> bit & 1) << 1 | z >> bit & 1) ^ corner
        turn = (axis + 1) % 3
        place = octant_places[(octant >> turn | octant << 3 - turn) & 7]
        corner = corner ^ (entries[place] << turn | entries[place] >> 3 - turn) & 7
        axis, places = (axis + exits[place] + 1) % 3, places << 3 | place
    return ((corner * 3 + axis) << _STEP_BITS | places).astype(np.uint16)


@inline
def _finest_cell(offset: float, scale: float) -> int:
    return int(min(max(offset * scale, 0.0), 2.0 ** (_STEP * _FINE_STEPS) - 1))


@inline
def _curve_key(points: np.ndarray, row: int, cube: CurveCube, table: np.ndarray, steps: int) -> int:
    """Return a point's place along the curve through a grid of 8^steps cells on a side."""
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
    for row in range(len(points)):
        keys[row] = _curve_key(points, row, cube, table, _COARSE_STEPS)


@kernel
def _fine_keys(points: np.ndarray, cube: CurveCube, table: np.ndarray, keys: np.ndarray) -> None:
    """Put each row's number below its key, since sorting is much quicker than `argsort`."""
    for row in range(len(points)):
        keys[row] = _curve_key(points, row, cube, table, _FINE_STEPS) * _MAX_TASK_ROWS + row


@kernel
def _scatter(
    block: np.ndarray, tags: np.ndarray, places: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(block)):
        place = places[row]
        out[place] = tags[row]
        for axis in range(3):
            points[place, axis] = block[row, axis]


@kernel
def _gather(
    block: np.ndarray, tags: np.ndarray, keys: np.ndarray, points: np.ndarray, out: np.ndarray
) -> bool:
    """Copy rows in the order of the sorted keys. Returns whether there is a long tie."""
    has_tie = False
    for place in range(len(keys)):
        row = np.uint64(keys[place] & _MAX_TASK_ROWS - 1)
        out[place] = tags[row]
        for axis in range(3):
            points[place, axis] = block[row, axis]
        if place >= _LONGEST_TIE:
            has_tie |= keys[place] ^ keys[place - _LONGEST_TIE] < _MAX_TASK_ROWS
    return has_tie


def sort_along_curve(
    points: np.ndarray, tags: np.ndarray, cube: CurveCube, out: np.ndarray, out_tags: np.ndarray
) -> None:
    """Copy `points` and their `tags` in the order of the curve through `cube`, overwriting both.

    A counting sort into coarse cells divides the work into tasks, which then sort their own rows.
    """
    if len(points) <= _TASK_ROWS:
        _sort_task(points, tags, cube, out, out_tags)
        return
    places, blocks = np.empty(len(points), np.uint32), _row_blocks(len(points))
    thread_for_each(lambda at: _coarse_keys(points[at], cube, _curve_table(), places[at]), blocks)
    offsets = rank_in_place(places, 1 << _COARSE_STEPS * _STEP_BITS)
    thread_for_each(lambda at: _scatter(points[at], tags[at], places[at], out, out_tags), blocks)

    def sort(at: slice) -> None:
        _sort_task(out[at].copy(), out_tags[at].copy(), cube, out[at], out_tags[at])

    tasks = _task_ranges(offsets)
    thread_for_each(sort, [at for at in tasks if at.stop - at.start <= _MAX_TASK_ROWS])
    for at in tasks:
        if at.stop - at.start > _MAX_TASK_ROWS:
            _sort_crowded(out[at], out_tags[at], points[at], tags[at])


def _row_blocks(rows: int) -> list[slice]:
    return [slice(start, start + 2 * _TASK_ROWS) for start in range(0, rows, 2 * _TASK_ROWS)]


def _task_ranges(offsets: np.ndarray) -> list[slice]:
    """Group the cells into ranges of about equal rows. A crowded cell has a range of its own."""
    marks = np.arange(0, offsets[-1], _TASK_ROWS, dtype=offsets.dtype)
    ends = offsets.searchsorted(marks, "right")
    crowded = ends[offsets[ends] - offsets[ends - 1] > _TASK_ROWS]
    cuts = np.unique(offsets[np.concatenate([ends - 1, crowded, [-1]])]).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


def _sort_task(
    points: np.ndarray, tags: np.ndarray, cube: CurveCube, out: np.ndarray, out_tags: np.ndarray
) -> None:
    keys = np.empty(len(points), np.int64)
    _fine_keys(points, cube, _curve_table(), keys)
    keys.sort()
    if _gather(points, tags, keys, out, out_tags):
        ends = np.flatnonzero(np.diff(keys // _MAX_TASK_ROWS, prepend=-1, append=-1))
        for tie in np.flatnonzero(np.diff(ends) > _LONGEST_TIE):
            at = slice(ends[tie], ends[tie + 1])
            _sort_crowded(out[at], out_tags[at], points[at], tags[at])


def _sort_crowded(
    points: np.ndarray, tags: np.ndarray, spare: np.ndarray, spare_tags: np.ndarray
) -> None:
    """Sort the points of one cell in place, along a curve of their own, unless they coincide."""

    def copy(at: slice) -> list[list[float]]:
        spare[at], spare_tags[at] = points[at], tags[at]
        return [[column.min(), column.max()] for column in points[at].T]

    bounds = np.array(list(thread_map(copy, _row_blocks(len(points)))))
    low, high = bounds.min(axis=(0, 2)), bounds.max(axis=(0, 2))
    if (side := float(np.max(high - low))) > 1e-290:  # below that, dividing by it overflows
        sort_along_curve(spare, spare_tags, CurveCube._make([*low.tolist(), side]), points, tags)
