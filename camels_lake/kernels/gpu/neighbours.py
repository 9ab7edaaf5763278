"""Searching a kd-tree on the card, one thread for each point. Host threads build the trees."""

from typing import Any

import cupy
import numpy as np
from cupyx import jit

from camels_lake.kernels.gpu import card
from camels_lake.kernels.gpu.compile import Kernel
from camels_lake.kernels.tree import Tree, search_tree

_THREADS = 128
_HEAP = 33  # for up to 32 neighbours; an odd stride spreads the threads over the memory banks
_HEAPS = _THREADS * _HEAP


def kth_distances(tree: Tree, k: int, out: np.ndarray) -> None:
    """The same as `kernels.neighbours.kth_distances`."""
    assert k < _HEAP
    on_card = card.upload(out)
    _search.each(len(tree.points), *map(card.upload, tree), k, on_card, threads=_THREADS)
    out[:] = cupy.asnumpy(on_card)


@Kernel
def _search(count: int, points: Any, boxes: Any, links: Any, k: int, out: Any) -> None:
    """Points are in the order of the leaves, so the threads of a warp walk much the same path."""
    heaps = jit.shared_memory(np.float64, _HEAPS)
    row = int(jit.grid(1))
    if row < count and points[row, 3] >= 0:
        heap = heaps + int(jit.threadIdx.x) * _HEAP
        out[int(points[row, 3])] = np.sqrt(search_tree(points, boxes, links, row, heap, k))
