"""Exact k-th neighbour radii in a periodic box, a few x slabs at a time.

A stretch of slabs is searched with a margin of its neighbours and of periodic images around it. A
radius no larger than its distance to the margin's edge is final. The others, in voids, are upper
bounds, and are searched again with a margin that wide.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from camels_lake.jit import inline, kernel
from camels_lake.kernels.blocks import short_ranges
from camels_lake.kernels.cells import box_fraction
from camels_lake.kernels.neighbours import kth_distances
from camels_lake.kernels.tree import Tree, build_tree
from camels_lake.resources import cores, in_lanes

_MARGIN_SPACINGS = 5.0  # enough for a void at 6% of the mean density
_STRETCH_MARGINS = 8  # a thinner stretch spends too much of its time on the margins
_MOST_STRETCH_ROWS = 1 << 23
_BYTES_PER_POINT = 32 + 10 + 8  # in the tree, in its nodes, and as a result

Search = Callable[[Tree, int, np.ndarray], None]


@dataclass(frozen=True)
class Slabs:
    """Positions in a periodic box, sorted into equal slabs along x."""

    size: float
    offsets: Sequence[int]  # the first row of each slab, then the number of rows
    read: Callable[[int, int], np.ndarray]

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    @property
    def margin(self) -> float:
        return self.size * _MARGIN_SPACINGS / max(1, self.offsets[-1]) ** (1 / 3)

    def blocks(self, first: int, last: int) -> Iterator[tuple[int, np.ndarray]]:
        for start, stop in short_ranges(self.offsets[first], self.offsets[last]):
            yield start, self.read(start, stop)

    def stretches(self) -> list[tuple[int, int]]:
        """Ranges of slabs with about equal numbers of rows."""
        rows = self.offsets[-1]
        thick = max(1, round(self.size / self.margin / _STRETCH_MARGINS))
        parts = max(
            -(-rows // _MOST_STRETCH_ROWS), min(thick, 8 * cores()), min(cores(), rows >> 15)
        )
        parts += -parts % cores() if parts > 1 else 0
        cuts = np.searchsorted(self.offsets, np.arange(1, parts) * rows / parts).tolist()
        ends = sorted({0, *cuts, self.count})
        return list(itertools.pairwise(ends))

    def around(self, first: int, last: int, margin: float) -> list[tuple[int, int, int]]:
        """The ranges of slabs within `margin` of these, each with its shift in boxes."""
        extra = math.ceil(margin / self.size * self.count)
        spans = (
            (
                max(0, first - extra - n * self.count),
                min(self.count, last + extra - n * self.count),
                n,
            )
            for n in (-1, 0, 1)
        )
        return [span for span in spans if span[0] < span[1]]

    def lane_bytes(self) -> int:
        margin = min(2 * self.margin, self.size / 2)
        rows = max(
            sum(
                self.offsets[stop] - self.offsets[start]
                for start, stop, _ in self.around(*s, margin)
            )
            for s in self.stretches()
        )
        return int(rows * (1 + 2 * margin / self.size) ** 2 * _BYTES_PER_POINT) + (16 << 20)


def neighbour_radii(slabs: Slabs, k: int, lanes: int, search: Search = kth_distances) -> np.ndarray:
    """The distance from each particle to its k-th nearest, itself included, as float32.

    With fewer than k particles, it is the distance to the farthest.
    """
    radii = np.empty(slabs.offsets[-1], np.float32)
    k = min(k, len(radii))

    def lane(stretches: Iterator[tuple[int, int]]) -> None:
        for first, last in stretches:
            start, stop = slabs.offsets[first], slabs.offsets[last]
            radii[start:stop] = _of_stretch(slabs, first, last, k, search)

    in_lanes(lane, slabs.stretches(), lanes)
    return radii


def _of_stretch(slabs: Slabs, first: int, last: int, k: int, search: Search) -> np.ndarray:
    rows = slabs.offsets[last] - slabs.offsets[first]
    radii, unsettled = np.empty(rows), np.ones(rows, bool)
    # Past half the box, two images of one particle could both count as neighbours.
    margin, widest = min(slabs.margin, 0.49 * slabs.size), 0.49 * slabs.size
    while unsettled.any():
        low = np.array([first / slabs.count * slabs.size, 0, 0]) - margin
        high = np.array([last / slabs.count * slabs.size, slabs.size, slabs.size]) + margin
        tree = build_tree(_with_images(slabs, first, last, margin, low, high, unsettled))
        search(tree, k, radii)
        needed = _settle(tree.points, radii, low, high, widest, unsettled)
        del tree
        if margin == widest or needed == 0:
            break
        margin = min(needed * 1.001, 3 * margin, widest)
    if unsettled.any():
        own = slabs.read(slabs.offsets[first], slabs.offsets[last])[unsettled].astype(float)
        nearest = np.full((len(own), k), np.inf)
        for _, block in slabs.blocks(0, slabs.count):
            _keep_nearest(own, block, slabs.size, nearest)
        radii[unsettled] = np.sqrt(nearest.max(axis=1))
    return radii


def _with_images(
    slabs: Slabs,
    first: int,
    last: int,
    margin: float,
    low: np.ndarray,
    high: np.ndarray,
    wanted: np.ndarray,
) -> np.ndarray:
    """Every image between `low` and `high`. Wanted particles are tagged with their number."""
    spans = slabs.around(first, last, margin)
    rows = sum(slabs.offsets[stop] - slabs.offsets[start] for start, stop, _ in spans)
    points, count = np.empty((int(rows * (1 + 2 * margin / slabs.size) ** 2) + 16, 4)), 0
    for start, stop, shift in spans:
        for row, block in slabs.blocks(start, stop):
            number = row - slabs.offsets[first] if shift == 0 else len(wanted)
            arguments = block, slabs.size, shift, low, high, wanted, number
            while (filled := _add_images(*arguments, points, count)) < 0:
                points = np.concatenate([points, np.empty((len(points) // 4 + 4 * len(block), 4))])
            count = filled
    return points[:count]


@inline
def _wrapped(position: float, size: float) -> float:
    """Moved by whole boxes to the slab that it is stored in, which rounding may just miss."""
    boxes = np.rint(position * (1.0 / size) - box_fraction(position, 1.0 / size))
    return position - size * boxes


@kernel
def _add_images(
    positions: np.ndarray,
    size: float,
    shift: int,
    low: np.ndarray,
    high: np.ndarray,
    wanted: np.ndarray,
    number: int,
    points: np.ndarray,
    count: int,
) -> int:
    """Append to `points`. Returns their new count, or -1 if they do not fit."""
    for row in range(len(positions)):
        x = _wrapped(positions[row, 0], size) + shift * size
        if not low[0] <= x <= high[0]:
            continue
        if count + 4 > len(points):
            return -1
        y, z = _wrapped(positions[row, 1], size), _wrapped(positions[row, 2], size)
        tag = number + row if 0 <= number + row < len(wanted) and wanted[number + row] else -1
        other_y, other_z = (
            y + (size if 2 * y < size else -size),
            z + (size if 2 * z < size else -size),
        )
        for image_y in range(1 + (low[1] <= other_y <= high[1])):
            for image_z in range(1 + (low[2] <= other_z <= high[2])):
                points[count, 0], points[count, 3] = x, tag
                points[count, 1] = other_y if image_y else y
                points[count, 2] = other_z if image_z else z
                count, tag = count + 1, -1
    return count


@kernel
def _settle(
    points: np.ndarray,
    radii: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    widest: float,
    unsettled: np.ndarray,
) -> float:
    """Mark the spheres that lie inside the searched region. Returns the largest that does not."""
    needed = 0.0
    for row in range(len(points)):
        tag = int(points[row, 3])
        if tag >= 0:
            room = widest
            for axis in range(3):
                room = min(room, points[row, axis] - low[axis], high[axis] - points[row, axis])
            unsettled[tag] = radii[tag] > room
            needed = max(needed, radii[tag] if unsettled[tag] else 0.0)
    return needed


@kernel
def _keep_nearest(own: np.ndarray, others: np.ndarray, size: float, nearest: np.ndarray) -> None:
    """Brute force over nearest images, for the few particles whose spheres span half the box."""
    for query in range(len(own)):
        kept = nearest[query]
        worst = np.argmax(kept)
        for row in range(len(others)):
            squared = 0.0
            for axis in range(3):
                step = others[row, axis] - own[query, axis]
                squared += (step - size * np.rint(step / size)) ** 2
            if squared < kept[worst]:
                kept[worst] = squared
                worst = np.argmax(kept)
