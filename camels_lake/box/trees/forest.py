"""Finding the way through one run's merger trees, in plain arrays.

A node is named by its row in the layout of `schema/trees.py`.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import ALL, Catalog
from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.outputs import contradiction_error, tree_outputs
from camels_lake.errors import MissingDataError, check_choice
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

_WITNESSES = 16  # nodes that are compared with a catalog before it is trusted


class StartNodes(NamedTuple):
    rows: np.ndarray  # NONE for an object that is in no tree
    stops: np.ndarray  # the row after the last of its main branch


class TreeWalk(NamedTuple):
    """The nodes that were reached from some starts."""

    starts: np.ndarray  # from which of them
    rows: np.ndarray


def walk_ranges(starts: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> TreeWalk:
    lengths = stops - firsts
    shifts = firsts - (lengths.cumsum() - lengths)
    return TreeWalk(starts.repeat(lengths), np.arange(lengths.sum()) + shifts.repeat(lengths))


class ForestReader:
    def __init__(self, stored: BoxReader, kind: str) -> None:
        check_choice("kind of tree", kind, TREE_KINDS)
        self.stored, self.kind, self.about = stored, kind, TREE_KINDS[kind]
        self.sheet = stored.table_manifest(kind).sheets[NODES]
        stored.record_dependency(f"{kind}/")
        labels, counts, highest = (self.read(OUTPUTS, n) for n in ("label", "nodes", "highest_id"))
        self.outputs = tree_outputs(stored, kind, labels, highest)
        ends = [0, *counts.cumsum().tolist()]
        self._index = dict(
            zip(self.outputs.numbers.tolist(), map(slice, ends, ends[1:]), strict=True)
        )

    def read(
        self, table: str, name: str, rows: slice | np.ndarray = ALL, component: int | None = None
    ) -> np.ndarray:
        """Stored values."""
        return self.stored.table_reader(self.kind, table, [name]).read(name, rows, component)

    def has(self, name: str) -> bool:
        self.stored.record_dependency(f"{self.kind}/{NODES}/{name}")
        return name in self.sheet.fields

    def outputs_at(self, rows: np.ndarray) -> np.ndarray:
        """Each node's place among the `outputs`."""
        return self.read(STEPS, "output", rows)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Each node's ID in the catalog of its output."""
        return self.read(NODES, self.about.id, rows).astype(np.int64, copy=False)

    def phantoms(self, rows: np.ndarray) -> np.ndarray:
        """Whether each node was interpolated by Consistent-Trees, where Rockstar found nothing."""
        return self.read(STEPS, "phantom", rows)

    def rockstar_ids(self, rows: np.ndarray) -> np.ndarray:
        """The IDs in `out_N.list`. A phantom's stored one is another halo's, so it gets NONE."""
        return np.where(self.phantoms(rows), NO_NODE, self.read(NODES, ROCKSTAR_ID, rows))

    def find(self, number: int, ids: np.ndarray, *, by_rockstar_id: bool = False) -> StartNodes:
        """The nodes with these IDs at an output."""
        found, span = StartNodes(*np.full((2, len(ids)), NO_NODE)), self._index.get(number)
        if span is None:
            return found
        if by_rockstar_id:
            held = self.rockstar_ids(self.read(INDEX, "row", span))
            order = held.argsort()
            places = order[held.searchsorted(ids, sorter=order).clip(max=len(held) - 1)]
        else:
            held = self.read(INDEX, "id", span)
            places = held.searchsorted(ids).clip(max=len(held) - 1)
        present = (held[places] == ids) & (ids != NO_NODE)
        for values, name in zip(found, ("row", "stop"), strict=True):
            values[present] = self.read(INDEX, name, span.start + places[present])
        return found

    def catalog(self, number: int, kind: str, units: Units = "code") -> Catalog | None:
        """The run's catalog at an output, if the lake has it. The trees depend on them all."""
        at = BoxReader(
            self.stored.storage, self.stored.run_contents, number, {}
        ).without_recording()
        product, tables = CATALOG_KINDS[kind].product, CATALOG_KINDS[kind].tables
        held = at.peek_product(product) and at.table_manifest(product).sheets.keys() & tables
        return Catalog(at, kind, units) if held else None

    def rows_in(self, catalog: Catalog, ids: np.ndarray) -> np.ndarray:
        """The rows of IDs that the trees say a catalog has."""
        try:
            return catalog.rows_of_ids(ids)
        except MissingDataError as error:
            raise contradiction_error(self.stored, self.kind, str(error).rstrip(".")) from error

    def check_against(self, catalog: Catalog, rows: np.ndarray) -> None:
        """Refuse a catalog whose objects are not these nodes, which are at its output."""
        name = next(filter(self.has, self.about.check_fields), None)
        if name is None or not len(rows := rows[:_WITNESSES]):
            return
        ids, at = self.ids(rows), f"at output {catalog._reader.snapshot}"
        places = self.rows_in(catalog, ids)
        try:
            differs = catalog.read(self.about.check_fields[name], places) != self.read(
                NODES, name, rows
            )
        except MissingDataError:  # the catalog lacks the field
            return
        if differs.any():
            raise contradiction_error(
                self.stored, self.kind, f"{name} of ID {ids[differs][0]} {at} differs"
            )

    def main_branches(self, nodes: StartNodes) -> TreeWalk:
        """Each start and its main progenitors, back in time."""
        return walk_ranges(np.arange(len(nodes.rows)), *nodes)

    @cached_property
    def _branches(self) -> tuple[np.ndarray, np.ndarray]:
        """The row of each head, then the number of rows; and the row that each merges into."""
        heads = np.append(self.read(BRANCHES, "head"), self.sheet.rows)
        return heads, self.read(BRANCHES, "descendant")

    def descendants(self, nodes: StartNodes) -> TreeWalk:
        """Each start and all that it becomes."""
        heads, joins = self._branches
        starts = np.flatnonzero(nodes.rows != NO_NODE)
        rows = nodes.rows[starts]
        ranges = [np.empty((3, 0), int)]
        while len(rows):
            branches = heads.searchsorted(rows, "right") - 1
            ranges.append(np.stack([starts, heads[branches], rows + 1]))
            merges = joins[branches] != NO_NODE
            starts, rows = starts[merges], joins[branches[merges]]
        return walk_ranges(*np.concatenate(ranges, axis=1))

    def subtrees(self, nodes: StartNodes, depth: float = np.inf) -> TreeWalk:
        """Each start and its progenitors, in the order of starts and then of rows.

        A `depth` of 1 stops at the branches that merge into the main one.
        """
        heads, joins = self._branches
        starts = np.flatnonzero(nodes.rows != NO_NODE)
        ranges = [np.stack([starts, nodes.rows[starts], nodes.stops[starts]])]
        while ranges[-1].size and len(ranges) <= depth:
            merging = np.vstack([ranges[-1][0], heads[joins.searchsorted(ranges[-1][1:])]])
            ranges.append(merging[:, merging[1] < merging[2]])
        every = np.concatenate(ranges, axis=1)
        return walk_ranges(*every[:, every[0].argsort(kind="stable")])

    def links(self, subtrees: TreeWalk) -> tuple[np.ndarray, np.ndarray]:
        """The place in the walk of each node's descendant or NONE, and whether it heads a branch.

        A start has no descendant there, and heads its branch.
        """
        (heads, joins), (starts, rows) = self._branches, subtrees
        branches = heads.searchsorted(rows, "right") - 1
        is_start = np.diff(starts, prepend=NO_NODE) != 0
        merges = (heads[branches] == rows) & ~is_start
        descendants = np.where(is_start, NO_NODE, np.arange(len(rows)) - 1)
        offsets = starts * self.sheet.rows
        descendants[merges] = (offsets + rows).searchsorted(
            offsets[merges] + joins[branches[merges]]
        )
        return descendants, is_start | merges
