"""Link the subhalos of a run's catalogs into merger trees, for any tree code's format."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from camels_lake.synthetic.model.epoch import NO_ROW
from camels_lake.synthetic.model.group_catalog import (
    ColumnArrays,
    SyntheticCatalog,
    concatenate_tables,
)


def linked_values(links: np.ndarray, values: np.ndarray, absent: float = NO_ROW) -> np.ndarray:
    """Return `values[links]`, with `absent` wherever a link is `NO_ROW`."""
    return np.where(links == NO_ROW, absent, values[links])


class SubhaloForest:
    """The merger trees of one run. Its nodes are ordered by output, and then by catalog row.

    `catalogs` maps snapshot numbers to catalogs, the earliest first; those without subhalos are
    skipped. `tracked_mass` returns a mass for each subhalo of a catalog, and each subhalo with a
    positive one is a node. Progenitors are ranked by that mass or, with `by_history`, by
    `mass_history`. If `node_count` is 0, the arrays are not set.

    Attributes
    ----------
    outputs
        The slice of the nodes of each output.
    snapshot, a, row, mass
        Each node's snapshot number, scale factor, catalog row and tracked mass.
    mass_history
        The sum of the masses along each node's main branch.
    descendant, first_progenitor, next_progenitor, main_leaf, root
        Links to other nodes, or `NO_ROW`.
    subtree_size
        The number of nodes in each node's subtree, including itself.
    central
        The first node of each node's FoF group.
    columns
        The catalog columns of each node's subhalo and group.
    """

    def __init__(
        self,
        catalogs: Mapping[int, SyntheticCatalog],
        tracked_mass: Callable[[SyntheticCatalog], np.ndarray],
        *,
        by_history: bool,
    ) -> None:
        """Make the nodes, link each to a descendant up to two outputs later, and rank them."""
        non_empty = {number: catalog for number, catalog in catalogs.items() if catalog.subhalos}
        rows = [np.flatnonzero(tracked_mass(catalog) > 0) for catalog in non_empty.values()]
        edges = np.cumsum([0, *map(len, rows)])
        self.outputs = [slice(*span) for span in pairwise(edges)]
        self.node_count = int(edges[-1])
        if not self.node_count:
            return
        self.row, self.snapshot = np.concatenate(rows), np.repeat(list(non_empty), np.diff(edges))
        self.a = np.repeat([catalog.a for catalog in non_empty.values()], np.diff(edges))
        catalog_rows = list(zip(non_empty.values(), rows, strict=True))
        self.mass = np.concatenate(
            [tracked_mass(catalog)[row] for catalog, row in catalog_rows]
        ).astype(float)
        self.columns = concatenate_tables(
            [_subhalo_and_group_columns(catalog, row) for catalog, row in catalog_rows]
        )
        group_key = self.snapshot * 2**32 + self.columns["SubhaloGrNr"]
        self.central = np.searchsorted(group_key, group_key)

        self.descendant = np.full(self.node_count, NO_ROW)
        for index, (catalog, row) in enumerate(catalog_rows):
            node_of = np.full(len(catalog.extras["halo"]), NO_ROW)
            node_of[row] = edges[index] + np.arange(len(row))
            # A galaxy that is lost for one output is looked for in the next.
            earlier = slice(edges[max(index - 2, 0)], edges[index])
            candidates = linked_values(
                catalog.subhalo_of_halo[self.columns["halo"][earlier]], node_of
            )
            links = self.descendant[earlier]
            links[links == NO_ROW] = candidates[links == NO_ROW]
        self._rank_progenitors(by_history)

    def label_trees(self) -> np.ndarray:
        """Return each node's tree number. Nodes linked by descent or by a group share a tree."""
        nodes = np.arange(self.node_count)
        links = np.tile(nodes, 2), np.append(self.root, self.central)
        graph = coo_array((np.ones(2 * self.node_count), links), (self.node_count, self.node_count))
        return connected_components(graph, directed=False)[1]

    def depth_first_index(self, tree: np.ndarray) -> np.ndarray:
        """Return each node's index in depth-first order.

        `tree` has each node's tree number. The order is by that number and, within a tree, starts
        from the latest roots. The indices run on from tree to tree.
        """
        roots = np.flatnonzero(self.descendant == NO_ROW)
        roots = roots[np.lexsort((-self.snapshot[roots], tree[roots]))]
        index = np.zeros(self.node_count, np.int64)
        index[roots] = np.cumsum(self.subtree_size[roots]) - self.subtree_size[roots]
        for nodes in reversed(self.outputs):
            index[nodes] += (
                linked_values(self.descendant[nodes], index, 0) + self._depth_first_offset[nodes]
            )
        return index

    def _rank_progenitors(self, by_history: bool) -> None:
        """Rank each node's progenitors, and set the links, sizes and histories that follow."""
        self.first_progenitor, self.next_progenitor = np.full((2, self.node_count), NO_ROW)
        self.mass_history, self.subtree_size = self.mass.copy(), np.ones(self.node_count, np.int64)
        self.main_leaf, self.root = np.arange(self.node_count), np.arange(self.node_count)
        # How far each node comes after its descendant in depth-first order.
        self._depth_first_offset = np.zeros(self.node_count, np.int64)
        by_descendant = np.argsort(self.descendant, kind="stable")
        sorted_links = self.descendant[by_descendant]
        for output in self.outputs:
            span = np.searchsorted(sorted_links, [output.start, output.stop])
            nodes = by_descendant[slice(*span)]
            merit = (self.mass_history if by_history else self.mass)[nodes]
            nodes = nodes[np.lexsort((-merit, self.descendant[nodes]))]
            descendants = self.descendant[nodes]
            first = np.searchsorted(descendants, descendants)
            before = np.cumsum(self.subtree_size[nodes])
            before -= self.subtree_size[nodes]
            self._depth_first_offset[nodes] = 1 + before - before[first]
            self.next_progenitor[nodes[:-1]] = np.where(np.diff(descendants), NO_ROW, nodes[1:])
            self.first_progenitor[descendants] = nodes[first]
            self.main_leaf[descendants] = self.main_leaf[nodes[first]]
            self.mass_history[descendants] = (
                self.mass[descendants] + self.mass_history[nodes[first]]
            )
            np.add.at(self.subtree_size, descendants, self.subtree_size[nodes])
        for output in reversed(self.outputs):
            descendants = self.descendant[output]
            self.root[output] = np.where(
                descendants == NO_ROW, self.root[output], self.root[descendants]
            )


def _subhalo_and_group_columns(catalog: SyntheticCatalog, rows: np.ndarray) -> ColumnArrays:
    """Return all columns of the subhalos at `rows`, together with those of their groups."""
    groups = catalog.subhalos["SubhaloGrNr"][rows]
    own = {name: column[rows] for name, column in (catalog.subhalos | catalog.extras).items()}
    return own | {name: column[groups] for name, column in catalog.groups.items()}
