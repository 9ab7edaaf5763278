"""Exact k-th neighbour radii in a periodic box, on all cores.

A species that fits in memory gets one tree. A larger one is searched a range of x slabs at a time,
with a margin of slabs on both sides. A radius that stays inside the margin is final. The others,
in voids, are upper bounds, and are searched again with a margin that wide.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from camels_lake.kernels.spatial.neighbours import fill_kth_distances
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.kernels.spatial.tree import build_tree, tree_bytes
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import thread_for_each

_MARGIN_SPACINGS = 7.5  # enough for a void at 2% of the mean density
_MOST_TREE_ROWS = 20_000_000  # a species of 256³ fits, and larger trees gain little


@dataclass(frozen=True)
class SlabPositions:
    """Positions in a periodic box, sorted into equal slabs along x."""

    size: float
    offsets: Sequence[int]  # the first row of each slab, then the number of rows
    read: Callable[[int, int], np.ndarray]

    @property
    def count(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class _Layer:
    """A range of slabs to search, and how many more to load on each side of it."""

    slabs: SlabPositions
    first: int
    last: int
    margin: int

    @property
    def loads_all(self) -> bool:
        return self.last - self.first + 2 * self.margin >= self.slabs.count

    @property
    def loaded_ranges(self) -> list[tuple[int, int]]:
        """The rows of the layer and its margins, which may wrap around the box."""
        offsets, count = self.slabs.offsets, self.slabs.count
        low, high = (self.first - self.margin) % count, (self.last + self.margin) % count
        if self.loads_all:
            return [(0, offsets[-1])]
        if low < high:
            return [(offsets[low], offsets[high])]
        return [(0, offsets[high]), (offsets[low], offsets[-1])]

    @property
    def loaded_rows(self) -> int:
        return sum(stop - start for start, stop in self.loaded_ranges)


def _plan_layers(slabs: SlabPositions) -> list[_Layer]:
    """Divide the box into as few layers as memory allows, none thinner than its margin."""
    rows = slabs.offsets[-1]

    def fits(loaded: int) -> bool:
        return loaded <= _MOST_TREE_ROWS and tree_bytes(loaded) <= (memory.budget - 4 * rows) // 2

    if fits(rows):
        return [_Layer(slabs, 0, slabs.count, 0)]
    margin = math.ceil(_MARGIN_SPACINGS * slabs.count / max(rows, 1) ** (1 / 3))
    layers, first = [], 0
    while first < slabs.count:
        last = min(first + margin, slabs.count)
        while last < slabs.count and fits(_Layer(slabs, first, last + 1, margin).loaded_rows):
            last += 1
        layers.append(_Layer(slabs, first, last, margin))
        first = last
    return layers


def radii_bytes(slabs: SlabPositions) -> int:
    """Return the memory that `neighbour_radii` needs, its result included."""
    rows = max(layer.loaded_rows for layer in _plan_layers(slabs))
    return 4 * slabs.offsets[-1] + tree_bytes(rows)


def neighbour_radii(slabs: SlabPositions, k: int, near: TargetRegions | None = None) -> np.ndarray:
    """Return the distance from each particle to its k-th nearest, itself included, as float32.

    With fewer than k particles, it is the distance to the farthest. With `near`, it is 0 for many
    of the particles whose spheres cannot reach any of those boxes.
    """
    radii = np.empty(slabs.offsets[-1], np.float32)
    # NaN marks a radius that is still wanted. Touching new memory is too slow for one thread.
    thread_for_each(lambda part: part.fill(np.nan), np.array_split(radii, 1 + (len(radii) >> 19)))
    pending = _plan_layers(slabs)
    while pending:
        layer = pending.pop()
        start, stop = slabs.offsets[layer.first], slabs.offsets[layer.last]
        if start == stop:
            continue
        tree, own = build_tree(slabs.read, layer.loaded_ranges, slabs.size), radii[start:stop]
        fill_kth_distances(
            tree, min(k, len(radii)), own, start, near.leaves_in_reach if near else None
        )
        del tree
        if near:
            own[np.isnan(own)] = 0
        if not layer.loads_all:
            pending += _reset_uncertain_radii(layer, radii)
    return radii


def _reset_uncertain_radii(layer: _Layer, radii: np.ndarray) -> list[_Layer]:
    """Reset the radii that may pass the layer's margin to NaN. Returns layers to settle them."""
    slabs, again = layer.slabs, list[_Layer]()
    width = slabs.size / slabs.count * (1 - 1e-6)  # a radius may have been rounded down
    for slab in range(layer.first, layer.last):
        own = radii[slabs.offsets[slab] : slabs.offsets[slab + 1]]
        room = width * (layer.margin + min(slab - layer.first, layer.last - 1 - slab))
        if (largest := float(own.max(initial=0))) > room:
            own[own > room] = np.nan
            # A bound can be far too large, so the margin grows by steps.
            margin, first = int(min(largest / width + 1, 3 * layer.margin)), slab
            if again and slab - again[-1].last < margin:
                first, margin = again[-1].first, max(margin, again.pop().margin)
            again.append(_Layer(slabs, first, slab + 1, margin))
    return again
