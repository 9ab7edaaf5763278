"""Exact k-th neighbour radii of a whole species in a periodic box, on all cores.

A species that fits in memory gets one tree. A larger one is searched a layer of x slabs at a time,
with a margin of slabs on both sides. A radius that stays inside the margin is final. The others, in
voids, are upper bounds, and are searched again with a margin that wide.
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
_MAX_TREE_ROWS = 20_000_000  # 256³ particles fit, and larger trees gain little


@dataclass(frozen=True)
class SlabPositions:
    """A reader of positions in a periodic box, which are sorted into equal slabs along x."""

    size: float  # the side of the box, in the unit of the positions
    offsets: Sequence[int]  # the first row of each slab, then the number of rows
    read: Callable[[int, int], np.ndarray]  # returns the positions (n, 3) of a range of rows

    @property
    def count(self) -> int:
        """The number of slabs."""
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
        """Whether the layer and its margins cover the whole box."""
        return self.last - self.first + 2 * self.margin >= self.slabs.count

    @property
    def loaded_ranges(self) -> list[tuple[int, int]]:
        """The row ranges of the layer and its margins: two if they wrap around the box."""
        offsets, count = self.slabs.offsets, self.slabs.count
        low, high = (self.first - self.margin) % count, (self.last + self.margin) % count
        if self.loads_all:
            return [(0, offsets[-1])]
        if low < high:
            return [(offsets[low], offsets[high])]
        return [(0, offsets[high]), (offsets[low], offsets[-1])]

    @property
    def loaded_rows(self) -> int:
        """The number of rows in the layer and its margins."""
        return sum(stop - start for start, stop in self.loaded_ranges)


def _plan_layers(slabs: SlabPositions) -> list[_Layer]:
    """Return as few layers as memory allows that cover the box, none thinner than its margin."""
    rows = slabs.offsets[-1]

    def fits(loaded: int) -> bool:
        """Return whether a tree of `loaded` points is within the limits on rows and memory."""
        return loaded <= _MAX_TREE_ROWS and tree_bytes(loaded) <= (memory.budget - 4 * rows) // 2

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
    """Return the bytes of memory that `neighbour_radii` needs, its result included."""
    rows = max(layer.loaded_rows for layer in _plan_layers(slabs))
    return 4 * slabs.offsets[-1] + tree_bytes(rows)


def neighbour_radii(slabs: SlabPositions, k: int, near: TargetRegions | None = None) -> np.ndarray:
    """Return the distance from each particle to its k-th nearest, itself included, as float32.

    Distances are in the unit of the positions. With fewer than k particles, the farthest is taken.
    Without `near`, every radius is computed. With it, many of the particles whose spheres reach
    none of its regions are skipped, and get a radius of 0.
    """
    radii = np.empty(slabs.offsets[-1], np.float32)
    # NaN marks a radius that is not known yet. All cores fill it, since new pages are slow to get.
    thread_for_each(lambda part: part.fill(np.nan), np.array_split(radii, 1 + (len(radii) >> 19)))
    pending = _plan_layers(slabs)
    while pending:
        layer = pending.pop()
        start, stop = slabs.offsets[layer.first], slabs.offsets[layer.last]
        if start == stop:
            continue
        tree, layer_radii = (
            build_tree(slabs.read, layer.loaded_ranges, slabs.size),
            radii[start:stop],
        )
        fill_kth_distances(
            tree, min(k, len(radii)), layer_radii, start, near.leaves_in_reach if near else None
        )
        del tree
        if near:
            layer_radii[np.isnan(layer_radii)] = 0
        if not layer.loads_all:
            pending += _reset_uncertain_radii(layer, radii)
    return radii


def _reset_uncertain_radii(layer: _Layer, radii: np.ndarray) -> list[_Layer]:
    """Set the layer's radii that may reach past its margin to NaN, in place.

    Returns layers with wider margins, in which to search those particles again.
    """
    slabs, retries = layer.slabs, list[_Layer]()
    width = slabs.size / slabs.count * (1 - 1e-6)  # a radius may have been rounded down
    for slab in range(layer.first, layer.last):
        slab_radii = radii[slabs.offsets[slab] : slabs.offsets[slab + 1]]
        safe_radius = width * (layer.margin + min(slab - layer.first, layer.last - 1 - slab))
        if (largest := float(slab_radii.max(initial=0))) > safe_radius:
            slab_radii[slab_radii > safe_radius] = np.nan
            # A bound can be far too large, so the margin grows by steps.
            margin, first = int(min(largest / width + 1, 3 * layer.margin)), slab
            if retries and slab - retries[-1].last < margin:
                previous = retries.pop()  # it is near enough to merge with
                first, margin = previous.first, max(margin, previous.margin)
            retries.append(_Layer(slabs, first, slab + 1, margin))
    return retries
