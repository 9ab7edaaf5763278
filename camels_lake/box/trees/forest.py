"""Find nodes in one run's merger trees and follow their links, on plain arrays.

A node is one object at one output. It is identified by its row in the stored layout, which
`schema/trees.py` describes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import ALL, Catalog
from camels_lake.box.reader import BoxReader, supply_together
from camels_lake.box.trees.outputs import contradiction_error, tree_outputs
from camels_lake.errors import MissingDataError, NotIngestedError, check_choice
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.trees import (
    BRANCHES,
    INDEX,
    NO_NODE,
    NODES,
    OUTPUTS,
    ROCKSTAR_ID,
    STEPS,
    TREE_KINDS,
)
from camels_lake.store.tables.packed_tables import PackedTable

_SAMPLE_NODES = 16  # nodes that are compared with a catalog before it is trusted


class StartNodes(NamedTuple):
    """The nodes at which walks through the trees start."""

    rows: np.ndarray  # NO_NODE for an object that is in no tree
    stops: np.ndarray  # the row after the last node of each one's main branch


class TreeWalk(NamedTuple):
    """The nodes that were reached from some starts, one entry for each start and node."""

    starts: np.ndarray  # the index of the start from which each node was reached
    rows: np.ndarray


def walk_ranges(starts: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> TreeWalk:
    """Return the walk in which each of `starts` reaches the rows from `firsts` up to `stops`."""
    lengths = stops - firsts
    shifts = firsts - (lengths.cumsum() - lengths)
    return TreeWalk(starts.repeat(lengths), np.arange(lengths.sum()) + shifts.repeat(lengths))


class ForestReader:
    """The reader of all merger trees of one kind in one run."""

    def __init__(self, reader: BoxReader, kind: str) -> None:
        """Read which outputs the trees have, and record dependencies on them and the catalogs.

        Raises a MissingDataError if the trees were not ingested, and a SourceError if their outputs
        contradict the run's catalogs.
        """
        check_choice("kind of tree", kind, TREE_KINDS)
        self.reader, self.kind, self.tree_kind = reader, kind, TREE_KINDS[kind]
        reader.record_dependency(f"{kind}/")
        labels, counts, highest = (self.read(OUTPUTS, n) for n in ("label", "nodes", "highest_id"))
        self.outputs = tree_outputs(reader, kind, labels, highest)
        if reader.supplier:  # Only the catalogs state the exact times of SubLink's outputs.
            dated = self.outputs.numbers[self.outputs.nominal | np.isnan(self.outputs.a)].tolist()
            product = CATALOG_KINDS[self.tree_kind.catalog].product
            supply_together([reader.at_output(number) for number in dated], product)
            reader.catch_up()
            self.outputs = tree_outputs(reader, kind, labels, highest)
        ends = [0, *counts.cumsum().tolist()]
        self._index_rows = dict(
            zip(self.outputs.numbers.tolist(), map(slice, ends, ends[1:]), strict=True)
        )

    @property
    def node_table(self) -> PackedTable:
        """The description of the table of nodes."""
        return self.reader.table_manifest(self.kind).tables[NODES]

    def read(
        self, table: str, name: str, rows: slice | np.ndarray = ALL, component: int | None = None
    ) -> np.ndarray:
        """Read a field of one of the trees' tables, unconverted, and record a dependency on it."""
        return self.reader.table_reader(self.kind, table, [name]).read(name, rows, component)

    def has(self, name: str) -> bool:
        """Return whether the trees store a field for their nodes, and record a dependency on it."""
        self.reader.record_dependency(f"{self.kind}/{NODES}/{name}")
        return name in self.node_table.fields

    def outputs_at(self, rows: np.ndarray) -> np.ndarray:
        """Read the output of each node, as an index into the arrays of `outputs`."""
        return self.read(STEPS, "output", rows)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Read each node's ID in the catalog of its output."""
        return self.read(NODES, self.tree_kind.id, rows).astype(np.int64, copy=False)

    def phantoms(self, rows: np.ndarray) -> np.ndarray:
        """Read whether each node was interpolated by Consistent-Trees, not found by Rockstar."""
        return self.read(STEPS, "phantom", rows)

    def rockstar_ids(self, rows: np.ndarray) -> np.ndarray:
        """Read each node's ID in Rockstar's `out_N.list`.

        A phantom gets NO_NODE, since the ID that is stored for it is another halo's.
        """
        return np.where(self.phantoms(rows), NO_NODE, self.read(NODES, ROCKSTAR_ID, rows))

    def find(self, number: int, ids: np.ndarray, *, by_rockstar_id: bool = False) -> StartNodes:
        """Return the nodes with the given IDs at output `number`, and NO_NODE for absent IDs.

        With `by_rockstar_id`, the IDs are those of Rockstar's `out_N.list`, not the trees' own.
        """
        nodes, span = StartNodes(*np.full((2, len(ids)), NO_NODE)), self._index_rows.get(number)
        if span is None:
            return nodes
        if by_rockstar_id:
            stored_ids = self.rockstar_ids(self.read(INDEX, "row", span))
            order = stored_ids.argsort()
            indices = order[
                stored_ids.searchsorted(ids, sorter=order).clip(max=len(stored_ids) - 1)
            ]
        else:
            stored_ids = self.read(INDEX, "id", span)
            indices = stored_ids.searchsorted(ids).clip(max=len(stored_ids) - 1)
        present = (stored_ids[indices] == ids) & (ids != NO_NODE)
        for values, name in zip(nodes, ("row", "stop"), strict=True):
            values[present] = self.read(INDEX, name, span.start + indices[present])
        return nodes

    def catalog(self, number: int, kind: str, units: Units = "code") -> Catalog | None:
        """Open the run's catalog at output `number`, or return None if the lake lacks it.

        It records no dependencies, since the trees depend on all of the run's catalogs already.
        """
        reader = self.reader.at_output(number)
        product, tables = CATALOG_KINDS[kind].product, CATALOG_KINDS[kind].tables
        if reader.has(product) and reader.table_manifest(product).tables.keys() & tables:
            return Catalog(reader, kind, units)
        return None

    def rows_in(self, catalog: Catalog, ids: np.ndarray) -> np.ndarray:
        """Return a catalog's rows for IDs from the trees. Raise a SourceError if one is absent."""
        try:
            return catalog.rows_of_ids(ids)
        except MissingDataError as error:
            raise contradiction_error(self.reader, self.kind, str(error).rstrip(".")) from error

    def check_against(self, catalog: Catalog, rows: np.ndarray) -> None:
        """Raise a SourceError if a sample of the nodes at `rows` disagrees with their catalog.

        This reveals trees and catalogs that come from different runs.
        """
        name = next(filter(self.has, self.tree_kind.check_fields), None)
        sample = rows[:_SAMPLE_NODES]
        if name is None or not len(sample):
            return
        ids = self.ids(sample)
        catalog_rows = self.rows_in(catalog, ids)
        try:
            in_catalog = catalog.read(self.tree_kind.check_fields[name], catalog_rows)
            differs = in_catalog != self.read(NODES, name, sample)
        except NotIngestedError:
            raise
        except MissingDataError:  # the catalog lacks the field
            return
        if differs.any():
            cause = f"{name} of ID {ids[differs][0]} at output {catalog._reader.snapshot} differs"
            raise contradiction_error(self.reader, self.kind, cause)

    def main_branches(self, nodes: StartNodes) -> TreeWalk:
        """Return the walk over each start and its main progenitors, back in time."""
        return walk_ranges(np.arange(len(nodes.rows)), *nodes)

    @cached_property
    def _branches(self) -> tuple[np.ndarray, np.ndarray]:
        """Two arrays: the first row of each branch, and the row of the node that it merges into.

        The first ends with the number of rows. The second has NO_NODE for a branch that never
        merges.
        """
        heads = np.append(self.read(BRANCHES, "head"), self.node_table.rows)
        return heads, self.read(BRANCHES, "descendant")

    def descendants(self, nodes: StartNodes) -> TreeWalk:
        """Return the walk over each start and all its descendants."""
        heads, merges_into = self._branches
        starts = np.flatnonzero(nodes.rows != NO_NODE)
        rows = nodes.rows[starts]
        ranges = [np.empty((3, 0), int)]  # each column is a start, a first row and a stop
        while len(rows):
            branches = heads.searchsorted(rows, "right") - 1
            ranges.append(np.stack([starts, heads[branches], rows + 1]))
            merges = merges_into[branches] != NO_NODE
            starts, rows = starts[merges], merges_into[branches[merges]]
        return walk_ranges(*np.concatenate(ranges, axis=1))

    def subtrees(self, nodes: StartNodes, depth: float = np.inf) -> TreeWalk:
        """Return the walk over each start and its progenitors, ordered by start and then by row.

        A `depth` of 1 stops at the branches that merge into the main one.
        """
        heads, merges_into = self._branches
        starts = np.flatnonzero(nodes.rows != NO_NODE)
        # Each array has the ranges of one depth, with a start, a first row and a stop per column.
        # All the branches that merge into one range of rows are themselves one range.
        ranges = [np.stack([starts, nodes.rows[starts], nodes.stops[starts]])]
        while ranges[-1].size and len(ranges) <= depth:
            merging = np.vstack([ranges[-1][0], heads[merges_into.searchsorted(ranges[-1][1:])]])
            ranges.append(merging[:, merging[1] < merging[2]])
        all_ranges = np.concatenate(ranges, axis=1)
        return walk_ranges(*all_ranges[:, all_ranges[0].argsort(kind="stable")])

    def links(self, subtrees: TreeWalk) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays over the nodes of a walk from `subtrees`.

        The first has the index in the walk of each node's descendant. The second says whether the
        node heads a branch, that is, is its latest node. A start has the descendant NO_NODE, and
        heads its branch.
        """
        heads, merges_into = self._branches
        starts, rows = subtrees
        branches = heads.searchsorted(rows, "right") - 1
        is_start = np.diff(starts, prepend=NO_NODE) != 0
        merges = (heads[branches] == rows) & ~is_start
        descendants = np.where(is_start, NO_NODE, np.arange(len(rows)) - 1)
        # With these offsets, the rows of all starts ascend together and can be searched at once.
        offsets = starts * self.node_table.rows
        descendants[merges] = (offsets + rows).searchsorted(
            offsets[merges] + merges_into[branches[merges]]
        )
        return descendants, is_start | merges
