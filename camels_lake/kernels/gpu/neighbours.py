"""The exact distance from each point to its k-th nearest in a periodic box, on the GPU.

Each point has a thread, which keeps its k smallest distances in a heap in shared memory. They are
computed in float64 and kept as float32: rounding preserves their order, so the k-th is the same as
on the CPU.

A thread gets a first bound from the points next to its own on the Hilbert curve. It then walks the
tree outwards from its own leaf, without a stack. It collects several leaves before it scans them,
because the 32 threads of a warp wait for one another at each change between walking and scanning.
"""

from typing import Any

import cupy
import numpy as np
from cupyx import jit

from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.gpu.tree import LEAF_SIZE, GpuTree
from camels_lake.runtime.compiling import inline

MAX_NEIGHBOURS = 32
_SEED_LEAVES = 4  # the leaves on each side of a point's own that give its first bound
_QUEUE = 8  # the leaves that a thread collects before it scans them
# The heaps and queues of a block's threads are interleaved, so each has a memory bank to itself.
_THREADS = 128
_HEAPS, _QUEUES = _THREADS * MAX_NEIGHBOURS, _THREADS * _QUEUE


class NeighbourSearch:
    """A search for the k-th neighbour distance of each point of a tree.

    Constructing it searches the tree itself, and fills the output `radii`, which is over the rows
    that the tree was built from. `size` is the side of the periodic box. A point counts as its own
    nearest, and `k` is at most 32. A `resumable` search keeps every point's heap, so that `include`
    can bring in the points of other trees.
    """

    def __init__(self, tree: GpuTree, size: float, k: int, radii: Any, *, resumable: bool) -> None:
        """Launch the search of `tree` for its own points' neighbours, which fills `radii`."""
        assert k <= min(MAX_NEIGHBOURS, len(radii))
        heaps = cupy.empty(k * len(radii) if resumable else 1, np.float32)
        self._count = len(radii)
        self._state = tree.points.ravel(), tree.rows, size, np.int32(k), radii, heaps, resumable
        self._launch(tree, is_own=True)

    def include(self, tree: GpuTree) -> None:
        """Count the points of another tree as neighbours too, which can only lower the radii.

        The search must be `resumable`. Its output `radii` is updated in place.
        """
        self._launch(tree, is_own=False)

    def _launch(self, tree: GpuTree, is_own: bool) -> None:
        """Launch the search of a tree. `is_own` says whether it is the tree of the query points."""
        searched = tree.points.ravel(), tree.boxes.ravel(), is_own
        _search.launch_per_item(self._count, *self._state, *searched, threads=_THREADS)


@GpuKernel
def _search(
    count: int,
    queries: Any,
    rows: Any,
    size: float,
    k: int,
    radii: Any,
    saved_heaps: Any,
    resumable: bool,
    points: Any,
    boxes: Any,
    is_own: bool,
) -> None:
    """Write each query point's k-th neighbour distance to the output `radii[rows[query]]`.

    `queries` has the `count` query points, and `points` and `boxes` are the tree to search, all
    flattened. Unless that tree `is_own`, the search continues from `saved_heaps` (k, count), which
    is updated if the search is `resumable`.
    """
    heaps = jit.shared_memory(np.float32, _HEAPS)
    queues = jit.shared_memory(np.int32, _QUEUES)
    heap = heaps + jit.threadIdx.x
    queue = queues + jit.threadIdx.x
    query = int(jit.grid(1))
    if query >= count:
        return
    x = queries[3 * query]
    y = queries[3 * query + 1]
    z = queries[3 * query + 2]
    first_leaf = np.int32(boxes.size // 12)
    branch = np.int32(1)  # the top of the part of the tree that is being walked; 0 at the end
    first_seed = np.int32(0)
    last_seed = np.int32(-1)
    if is_own:
        own_leaf = first_leaf + query // LEAF_SIZE
        branch = own_leaf ^ 1
        first_seed = max(own_leaf - _SEED_LEAVES, first_leaf)
        last_seed = own_leaf + _SEED_LEAVES
    for slot in range(k):
        heap[slot * _THREADS] = np.float32(np.inf) if is_own else saved_heaps[slot * count + query]
    for leaf in range(first_seed, last_seed + 1):
        _scan_leaf(points, leaf - first_leaf, x, y, z, size, heap, k)
    node = branch
    while branch > 0:
        bound = _squared_bound(heap)
        queued = np.int32(0)
        while branch > 0 and queued < _QUEUE:
            if _squared_gap(boxes, node, x, y, z, size) < bound:
                if node < first_leaf:
                    node = 2 * node
                    continue
                if node < first_seed or node > last_seed:
                    queue[queued * _THREADS] = node
                    queued += 1
            while node != branch and node & 1 == 1:
                node >>= 1
            if node == branch:  # go on with its parent's sibling, if there is one
                branch = np.int32((branch >> 1) ^ 1 if branch > 3 else 0)
                node = branch
            else:
                node += 1
        for slot in range(queued):
            _scan_leaf(points, queue[slot * _THREADS] - first_leaf, x, y, z, size, heap, k)
    radii[rows[query]] = heap[0]
    if resumable:
        for slot in range(k):
            saved_heaps[slot * count + query] = heap[slot * _THREADS]


@inline
def _squared_bound(heap: Any) -> float:
    """Return the squared distance at and beyond which a point cannot enter the heap.

    The square of a float32 is exact in float64.
    """
    return np.float64(heap[0]) * np.float64(heap[0])


@inline
def _gap(offset: float, half_side: float, size: float) -> float:
    """Return the periodic distance along one axis to an interval centred at `offset`."""
    apart = abs(offset)
    gap = (apart if apart < 0.5 * size else size - apart) - half_side
    return gap if gap > 0.0 else 0.0  # `max` would also test both for NaN


@inline
def _squared_gap(boxes: Any, node: Any, x: float, y: float, z: float, size: float) -> float:
    """Return a lower bound on the squared distance to the nearest image of a node's points."""
    along_x = _gap(boxes[6 * node] - x, boxes[6 * node + 3], size)
    along_y = _gap(boxes[6 * node + 1] - y, boxes[6 * node + 4], size)
    along_z = _gap(boxes[6 * node + 2] - z, boxes[6 * node + 5], size)
    return along_x * along_x + along_y * along_y + along_z * along_z


@inline
def _squared_step(origin: float, other: float, size: float) -> float:
    """Return the squared distance along one axis to the nearest image of `other`."""
    step = other - origin
    if abs(step) > 0.5 * size:
        step = other + (size if origin > 0.5 * size else -size) - origin
    square = step * step
    # The test stops the compiler from fusing the product with a sum, which would round differently.
    return square if square > 0.0 else 0.0


@inline
def _scan_leaf(
    points: Any, leaf: Any, x: float, y: float, z: float, size: float, heap: Any, k: int
) -> None:
    """Put the distance from (x, y, z) to each point of a leaf in the `heap`, if small enough."""
    bound = _squared_bound(heap)
    for at in range(3 * LEAF_SIZE * leaf, min(3 * LEAF_SIZE * (leaf + 1), points.size), 3):
        squared = _squared_step(x, points[at], size) + _squared_step(y, points[at + 1], size)
        squared += _squared_step(z, points[at + 2], size)
        if squared < bound:
            _replace_largest(heap, k, np.float32(np.sqrt(squared)))
            bound = _squared_bound(heap)


@inline
def _replace_largest(heap: Any, k: int, distance: Any) -> None:
    """Replace the largest of the k distances in a thread's interleaved max-heap by `distance`."""
    parent = np.int32(0)
    child = np.int32(_THREADS)
    end = np.int32(k * _THREADS)
    while child < end:
        larger = heap[child]
        sibling = np.int32(child + _THREADS)
        if sibling < end and heap[sibling] > larger:
            larger = heap[sibling]
            child = sibling
        if larger <= distance:
            break
        heap[parent] = larger
        parent = child
        child = 2 * child + _THREADS
    heap[parent] = distance
