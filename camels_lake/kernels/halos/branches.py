"""Walks along the branches of merger trees."""

import numpy as np

from camels_lake.runtime.compiling import kernel


@kernel
def order_by_branch(
    roots: np.ndarray, descendant: np.ndarray, progenitor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes branch by branch, the place of each branch's head, and the place it merges into.

    Links are node numbers or -1, and `progenitor` is the main one. Branches that merge come after
    those of the `roots`, in the order of the places that they merge into.
    """
    count = len(descendant)
    first_side, next_side = np.full(count, -1), np.full(count, -1)
    branches = len(roots)
    for node in range(count - 1, -1, -1):
        if descendant[node] >= 0 and progenitor[descendant[node]] != node:
            next_side[node], first_side[descendant[node]] = first_side[descendant[node]], node
            branches += 1
    order, heads, joins = np.empty(count, np.int64), np.full(branches, -1), np.full(branches, -1)
    heads[: len(roots)] = roots
    queued, place = len(roots), 0
    for branch in range(branches):
        node, heads[branch] = heads[branch], place
        while node >= 0:
            order[place], side = node, first_side[node]
            while side >= 0:
                heads[queued], joins[queued] = side, place
                queued, side = queued + 1, next_side[side]
            node, place = progenitor[node], place + 1
    return order, heads, joins


@kernel
def peak_nodes(values: np.ndarray, is_head: np.ndarray) -> np.ndarray:
    """For each node, the latest at which its main branch has its greatest value, NaN aside."""
    found = np.arange(len(values))
    for node in range(len(values) - 2, -1, -1):
        earlier = found[node + 1]
        if not is_head[node + 1] and (values[earlier] > values[node] or np.isnan(values[node])):
            found[node] = earlier
    return found


@kernel
def progenitors_at(
    nodes: np.ndarray, wanted: np.ndarray, outputs: np.ndarray, is_head: np.ndarray
) -> np.ndarray:
    """On each node's main branch, the latest node at or before its `wanted` output, or -1."""
    found = nodes.copy()
    for index, node in enumerate(nodes):
        while node >= 0 and outputs[node] > wanted[index]:
            node = node + 1 if node + 1 < len(outputs) and not is_head[node + 1] else -1
        found[index] = node
    return found
