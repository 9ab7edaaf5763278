"""Merger trees over the subhalos of a run's catalogs, whichever program's format they get."""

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
    """The values of the nodes that are linked to."""
    return np.where(links == NO_ROW, absent, values[links])


class SubhaloForest:
    """Each subhalo with a positive `weight` is a node, by output and then by catalog row.

    By node: `snapshot`, `a`, `row`, `mass`, `history` (the masses summed along its main branch),
    the links `descendant`, `first_progenitor`, `next_progenitor`, `main_leaf` and `root`, `size`
    (of its subtree) and `group` (the first node of its FoF group). `columns` joins the catalogs'.
    Progenitors rank by mass, or `by_history`. `outputs` slices the nodes.
    """

    def __init__(
        self,
        catalogs: Mapping[int, SyntheticCatalog],
        weight: Callable[[SyntheticCatalog], np.ndarray],
        *,
        by_history: bool,
    ) -> None:
        filled = {number: catalog for number, catalog in catalogs.items() if catalog.subhalos}
        rows = [np.flatnonzero(weight(catalog) > 0) for catalog in filled.values()]
        edges = np.cumsum([0, *map(len, rows)])
        self.outputs = [slice(*span) for span in pairwise(edges)]
        self.node_count = int(edges[-1])
        if not self.node_count:
            return
        self.row, self.snapshot = np.concatenate(rows), np.repeat(list(filled), np.diff(edges))
        self.a = np.repeat([catalog.a for catalog in filled.values()], np.diff(edges))
        kept = list(zip(filled.values(), rows, strict=True))
        self.mass = np.concatenate([weight(catalog)[row] for catalog, row in kept]).astype(float)
        self.columns = concatenate_tables([_joined(catalog, row) for catalog, row in kept])
        group = self.snapshot * 2**32 + self.columns["SubhaloGrNr"]
        self.central = np.searchsorted(group, group)

        self.descendant = np.full(self.node_count, NO_ROW)
        for index, (catalog, row) in enumerate(kept):
            node_of = np.full(len(catalog.extras["halo"]), NO_ROW)
            node_of[row] = edges[index] + np.arange(len(row))
            # A galaxy that is lost for one output is looked for in the next.
            earlier = slice(edges[max(index - 2, 0)], edges[index])
            found = linked_values(catalog.subhalo_of_halo[self.columns["halo"][earlier]], node_of)
            links = self.descendant[earlier]
            links[links == NO_ROW] = found[links == NO_ROW]
        self._rank_progenitors(by_history)

    def label_trees(self) -> np.ndarray:
        """Numbers the sets of nodes that descent and shared groups connect."""
        nodes = np.arange(self.node_count)
        links = np.tile(nodes, 2), np.append(self.root, self.central)
        graph = coo_array((np.ones(2 * self.node_count), links), (self.node_count, self.node_count))
        return connected_components(graph, directed=False)[1]

    def depth_first_index(self, tree: np.ndarray) -> np.ndarray:
        """Each node's place, by `tree` and then from the latest and first of its roots."""
        roots = np.flatnonzero(self.descendant == NO_ROW)
        roots = roots[np.lexsort((-self.snapshot[roots], tree[roots]))]
        place = np.zeros(self.node_count, np.int64)
        place[roots] = np.cumsum(self.subtree_size[roots]) - self.subtree_size[roots]
        for nodes in reversed(self.outputs):
            place[nodes] += linked_values(self.descendant[nodes], place, 0) + self._steps[nodes]
        return place

    def _rank_progenitors(self, by_history: bool) -> None:
        self.first_progenitor, self.next_progenitor = np.full((2, self.node_count), NO_ROW)
        self.mass_history, self.subtree_size = self.mass.copy(), np.ones(self.node_count, np.int64)
        self.main_leaf, self.root = np.arange(self.node_count), np.arange(self.node_count)
        self._steps = np.zeros(self.node_count, np.int64)  # from the descendant, depth first
        by_descendant = np.argsort(self.descendant, kind="stable")
        sorted_links = self.descendant[by_descendant]
        for output in self.outputs:
            span = np.searchsorted(sorted_links, [output.start, output.stop])
            nodes = by_descendant[slice(*span)]
            merit = (self.mass_history if by_history else self.mass)[nodes]
            nodes = nodes[np.lexsort((-merit, self.descendant[nodes]))]
            heirs = self.descendant[nodes]
            first, before = np.searchsorted(heirs, heirs), np.cumsum(self.subtree_size[nodes])
            before -= self.subtree_size[nodes]
            self._steps[nodes] = 1 + before - before[first]
            self.next_progenitor[nodes[:-1]] = np.where(np.diff(heirs), NO_ROW, nodes[1:])
            self.first_progenitor[heirs] = nodes[first]
            self.main_leaf[heirs] = self.main_leaf[nodes[first]]
            self.mass_history[heirs] = self.mass[heirs] + self.mass_history[nodes[first]]
            np.add.at(self.subtree_size, heirs, self.subtree_size[nodes])
        for output in reversed(self.outputs):
            heirs = self.descendant[output]
            self.root[output] = np.where(heirs == NO_ROW, self.root[output], self.root[heirs])


def _joined(catalog: SyntheticCatalog, rows: np.ndarray) -> ColumnArrays:
    groups = catalog.subhalos["SubhaloGrNr"][rows]
    own = {name: column[rows] for name, column in (catalog.subhalos | catalog.extras).items()}
    return own | {name: column[groups] for name, column in catalog.groups.items()}
