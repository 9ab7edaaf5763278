"""Exact k-th neighbour radii of a species on the GPU, in parts if it does not fit at once."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import cupy
import numpy as np

from camels_lake.errors import ResourceError, byte_size
from camels_lake.kernels.blocks import LazyBlock, block_ranges
from camels_lake.kernels.gpu import scheduling
from camels_lake.kernels.gpu.neighbours import MAX_NEIGHBOURS, NeighbourSearch
from camels_lake.kernels.gpu.tree import build_tree

# Bytes for each particle: positions and radii; a tree's points, rows and boxes; and temporaries.
_WHOLE_BYTES = 28 + (24 + 8 + 24) + 24
# A part also has its heaps, and stays on the GPU while the tree of another part is built.
_PART_BYTES = (4 + 24 + 8 + 4 * MAX_NEIGHBOURS) + _WHOLE_BYTES


@dataclass(frozen=True)
class HostPositions:
    """A reader of positions on the host, sorted into equal slabs along x of a periodic box."""

    size: float  # the side of the box, in the unit of the positions
    offsets: Sequence[int]  # the first row of each slab, then the number of rows
    dtype: np.dtype
    read: Callable[..., np.ndarray]  # takes start and stop rows, and an allocator

    def blocks(self, start: int, stop: int) -> list[LazyBlock[Any]]:
        """Return lazy blocks of the positions in the rows `start` to `stop`."""

        def block(start: int, stop: int) -> LazyBlock[Any]:
            """Return one lazy block that reads the positions in the rows `start` to `stop`."""
            return LazyBlock(lambda empty: [self.read(start, stop, empty)], itemgetter(0))

        return list(itertools.starmap(block, block_ranges(start, stop, "gpu")))

    def gap(self, rows: range, others: range) -> float:
        """Return a lower bound on the periodic distance between two ranges of rows.

        It is in the unit of the positions, and is negative if their slabs touch or overlap.
        """
        slabs = len(self.offsets) - 1
        (first, last), (other_first, other_last) = sorted(
            [bisect_right(self.offsets, row) for row in (part[0], part[-1])]
            for part in (rows, others)
        )
        between = min(other_first - last, first + slabs - other_last) - 1
        return (between / slabs - 1e-9) * self.size


class ResidentSpecies(NamedTuple):
    """The positions (n, 3) and radii (n,) of a species, as arrays that stay on the GPU."""

    positions: Any
    radii: Any


def neighbour_radii(positions: HostPositions, k: int) -> ResidentSpecies | np.ndarray:
    """Compute each particle's distance to its k-th nearest, itself included, in a GPU task.

    k is at most 32. A species that fits is returned as arrays on the GPU. Otherwise the radii alone
    are returned, on the host. They equal those of `kernels.spatial.radii.neighbour_radii`.
    """
    count = positions.offsets[-1]
    k = min(k, count)
    if not count:
        return np.empty(0, np.float32)
    blocks = scheduling.take_turn(positions.blocks(0, count))
    if count * _WHOLE_BYTES > scheduling.available_bytes():
        del blocks
        return radii_in_parts(positions, k, scheduling.available_bytes() // _PART_BYTES)
    species = ResidentSpecies(
        _upload(blocks, count, positions.dtype), cupy.empty(count, np.float32)
    )
    tree = build_tree(species.positions, positions.size)
    NeighbourSearch(tree, positions.size, k, species.radii, resumable=False)
    return species


def radii_on_host(result: ResidentSpecies | np.ndarray) -> np.ndarray:
    """Return the radii in a result of `neighbour_radii` as a NumPy array."""
    return cupy.asnumpy(result.radii) if isinstance(result, ResidentSpecies) else result


def largest_radii(radii: Any, starts: Sequence[int]) -> np.ndarray:
    """Return on the host the largest of the GPU's `radii` from each of `starts` to the next.

    The last range runs to the end of `radii`, and no range may be empty.
    """
    largest = cupy.empty(len(starts), np.float32)
    for number, (start, stop) in enumerate(itertools.pairwise([*starts, len(radii)])):
        largest[number] = radii[start:stop].max()
    return cupy.asnumpy(largest)


def _upload(blocks: list[LazyBlock[Any]], count: int, dtype: np.dtype) -> Any:
    """Copy blocks of positions to the GPU, and return them as one array (count, 3)."""
    joined, done = cupy.empty((count, 3), dtype), 0
    with scheduling.stream_blocks(blocks) as arriving:
        for block in arriving:
            joined[done : done + len(block)] = block
            done += len(block)
    return joined


def radii_in_parts(positions: HostPositions, k: int, max_rows: int) -> np.ndarray:
    """Return the k-th neighbour radii on the host, searching at most `max_rows` rows at a time.

    A part is a range of rows, and need not end where a slab does. Raises `ResourceError` if
    `max_rows` is below 2 k.
    """
    count = positions.offsets[-1]
    if max_rows < 2 * k:
        raise ResourceError(
            f"The GPU has only {byte_size(scheduling.available_bytes())} of memory free, which is "
            'too little for radii. Use device="cpu".'
        )
    part_count = -(-count // max_rows)
    parts = [
        range(count * n // part_count, count * (n + 1) // part_count) for n in range(part_count)
    ]
    radii = np.empty(count, np.float32)
    for part in parts:
        others = [other for other in parts if other != part]
        radii[part.start : part.stop] = _radii_of_part(positions, part, others, k)
    return radii


def _radii_of_part(
    positions: HostPositions, part: range, others: list[range], k: int
) -> np.ndarray:
    """Return the radii of one part's rows on the host.

    The part itself is searched first, then the `others` from the nearest on, as far as any radius
    reaches.
    """

    def tree_of(rows: range) -> Any:
        """Upload a range of rows and return their tree."""
        blocks = positions.blocks(rows.start, rows.stop)
        return build_tree(_upload(blocks, len(rows), positions.dtype), positions.size)

    radii = cupy.empty(len(part), np.float32)
    search = NeighbourSearch(tree_of(part), positions.size, k, radii, resumable=True)
    for other in sorted(others, key=lambda other: positions.gap(part, other)):
        if positions.gap(part, other) >= float(radii.max()):
            break
        search.include(tree_of(other))
    return cupy.asnumpy(radii)
