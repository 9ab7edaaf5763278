"""Walking along the branches of merger trees.

A node is one halo at one output. A branch is a chain of main progenitors, and its head is its
latest node. In branch order, each node is followed by its main progenitor, if it has one.
"""

import numpy as np

from camels_lake.runtime.compiling import kernel


@kernel
def order_by_branch(
    roots: np.ndarray, descendant: np.ndarray, progenitor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the nodes of merger trees into branch order.

    `descendant` and `progenitor` (the main one) have a node number or -1 for each node. The
    branches of the `roots` come first. Branches that merge follow, in the order of the nodes that
    they join.

    Returns the node numbers in branch order; the position in that order of each branch's head; and
    the position of the node that each branch merges into, or -1 for the branch of a root.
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
    queued, position = len(roots), 0
    for branch in range(branches):
        node, heads[branch] = heads[branch], position
        while node >= 0:
            order[position], side = node, first_side[node]
            while side >= 0:
                heads[queued], joins[queued] = side, position
                queued, side = queued + 1, next_side[side]
            node, position = progenitor[node], position + 1
    return order, heads, joins


@kernel
def peak_nodes(values: np.ndarray, is_head: np.ndarray) -> np.ndarray:
    """Return, for each node, the node at which `values` peaks along its main progenitors.

    The node itself counts, the latest node wins a tie, and NaN is ignored. If all the values are
    NaN, the result is the branch's earliest node. All arrays are over the nodes in branch order,
    and `is_head` marks the first node of each branch.
    """
    peaks = np.arange(len(values))
    for node in range(len(values) - 2, -1, -1):
        earlier = peaks[node + 1]
        if not is_head[node + 1] and (values[earlier] > values[node] or np.isnan(values[node])):
            peaks[node] = earlier
    return peaks


@kernel
def progenitors_at(
    nodes: np.ndarray, target_outputs: np.ndarray, outputs: np.ndarray, is_head: np.ndarray
) -> np.ndarray:
    """Return each node's latest main progenitor at or before its target output, or -1 if none.

    Nodes are given and returned as positions in branch order, and -1 stays -1. A node counts as its
    own progenitor. `nodes` and `target_outputs` have the same length, while `outputs` (snapshot
    numbers) and `is_head` (which marks each branch's first node) are over all nodes.
    """
    progenitors = nodes.copy()
    for index, node in enumerate(nodes):
        while node >= 0 and outputs[node] > target_outputs[index]:
            node = node + 1 if node + 1 < len(outputs) and not is_head[node + 1] else -1
        progenitors[index] = node
    return progenitors
