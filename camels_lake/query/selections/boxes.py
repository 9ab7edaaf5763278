"""Turning a selection into the list of its distinct `Box` objects."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from camels_lake.box.box import Box, BoxList
from camels_lake.box.derived_fields import UserFields
from camels_lake.box.reader import BoxReader
from camels_lake.box.supply import Supplier
from camels_lake.query.selections.box_grid import NO_RUN, BoxGrid
from camels_lake.query.selections.selection import Selection
from camels_lake.results.caching.cache import Cache
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.log_excerpts import LogExcerpt, LogVersion, portable_log
from camels_lake.store.stored_products import RunContents

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.costs import Allowance
    from camels_lake.ingestion.on_demand.supplier import LakeSource

GAP = -1


class SelectedBoxes(BoxList):
    """A list of boxes that makes each `Box` on demand, and is small when pickled.

    `cells` are the boxes' flat indices into the (run, snapshot) `grid`. `twins` is the matching
    grid of N-body twins, if the boxes are to have them.
    """

    def __init__(
        self,
        grid: BoxGrid,
        twins: BoxGrid | None,
        cells: np.ndarray,
        cache: Cache,
        user_fields: UserFields,
        stored_abundances: bool,
        source: "LakeSource | None",
    ) -> None:
        """List the runs that the boxes and their twins belong to, without making any `Box` yet."""
        self._grid, self._cells = grid, cells
        self._log: CommitLog | LogExcerpt | LogVersion = grid.log
        self._storage, self._user_fields, self._cache = grid.log.storage, user_fields, cache
        self._stored_abundances, self.source = stored_abundances, source
        self._expected: Mapping[str | None, frozenset[str]] = {}
        self._allowance: Allowance | None = None
        self._snapshots = grid.snapshots.tolist()
        self._runs: list[RunKey] = []
        self._contents: dict[int, RunContents] = {}
        self._run_indices = self._add_runs(grid)
        self._twin_indices = None if twins is None else self._add_runs(twins)

    def _add_runs(self, grid: BoxGrid) -> np.ndarray:
        """Append the runs of a grid's boxes to `_runs`, and return each box's index into it.

        A box that no run supplies, such as a missing twin, gets `NO_RUN`.
        """
        grid_runs = grid.run_indices.ravel()[self._cells]
        used = np.flatnonzero(np.bincount(grid_runs[grid_runs != NO_RUN]))
        # The extra last item is the one that NO_RUN, which is -1, indexes.
        new_indices = np.full(len(grid.runs) + 1, NO_RUN, np.int32)
        new_indices[used] = len(self._runs) + np.arange(len(used))
        self._runs += [grid.runs[row].key for row in used.tolist()]
        return new_indices[grid_runs]

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, with only the part of the commit log that the boxes need."""
        log: object = self._log
        if self.source:  # whose boxes read the latest log
            log = None
        elif isinstance(log, CommitLog):
            log = portable_log(log, self._runs, self._snapshots)
        return vars(self) | {"_log": log, "_grid": None, "_contents": {}}

    def __len__(self) -> int:
        return len(self._cells)

    @overload
    def __getitem__(self, index: int) -> Box: ...

    @overload
    def __getitem__(self, index: slice) -> list[Box]: ...

    def __getitem__(self, index: int | slice) -> Box | list[Box]:
        """Return a new `Box`, with its N-body twin if it has one, or a list for a slice."""
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        output = self._snapshots[self._cells.item(index) % len(self._snapshots)]
        twin_index = NO_RUN if self._twin_indices is None else self._twin_indices.item(index)
        supplier = self.source.supplier(self._expected, self._allowance) if self.source else None
        twin = None if twin_index == NO_RUN else self._reader(twin_index, output, supplier)
        return Box(self._reader(self._run_indices.item(index), output, supplier), twin, self._cache)

    def expecting(
        self, inputs: Mapping[str | None, frozenset[str]], allowance: "Allowance"
    ) -> "SelectedBoxes":
        """Return the same boxes, which fetch these `inputs` of each part of a result at once.

        All that they fetch counts towards one `allowance`.
        """
        boxes = object.__new__(SelectedBoxes)
        vars(boxes).update(vars(self), _expected=inputs, _allowance=allowance)
        return boxes

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))

    def _reader(self, run: int, output: int, supplier: Supplier | None) -> BoxReader:
        """Return a `BoxReader` for one output of the run with the given index into `_runs`."""
        if supplier:
            contents = supplier.contents(self._runs[run])
        elif run in self._contents:
            contents = self._contents[run]
        else:
            contents = self._contents[run] = self._log.run_contents(self._runs[run])
        options = self._user_fields, self._stored_abundances, supplier
        return BoxReader(self._storage, contents, output, *options)

    def names(self) -> "BoxNames":
        """Return the boxes' names, in a form that is small enough to send to a scheduler."""
        snapshots = np.array(self._snapshots, np.int32)[self._cells % len(self._snapshots)]
        return BoxNames(self._storage.location, self._runs, self._run_indices, snapshots)

    def indexed(self, product: str, field: str) -> np.ndarray:
        """Return one field of the log's record of a product for each box, without reading data.

        The value is zero where a box lacks the product. This does not work on an unpickled list.
        """
        return self._grid.values(product, field, self._cells)


class BoxNames(NamedTuple):
    """The runs of a list of boxes, and each box's index into them and its snapshot number."""

    lake: str  # the location of their lake
    runs: list[RunKey]
    run_indices: np.ndarray
    snapshots: np.ndarray

    def of(self, index: int) -> tuple[RunKey, int]:
        """Return the run and the snapshot number of the box at `index`."""
        return self.runs[self.run_indices.item(index)], self.snapshots.item(index)


class BoxLookup(NamedTuple):
    """The distinct boxes of a selection, and which of them lies at each (run, snapshot)."""

    distinct: SelectedBoxes  # a twin that several runs share appears once
    indices: np.ndarray  # over (run, snapshot): an index into `distinct`, or GAP


def boxes_of(
    selection: Selection, cache: Cache, *, twins: bool = True, only: np.ndarray | None = None
) -> BoxLookup:
    """Return the distinct boxes of a selection, with each (run, snapshot)'s index into them.

    A gap has the index `GAP`. If `twins` is False the boxes are quicker to make, but have no
    `nbody`. `only` is a mask over (run, snapshot), outside which boxes count as gaps too.
    """
    grid = selection.grid
    cells = np.flatnonzero(grid.present if only is None else grid.present & only).astype(np.int32)
    first_cells, box_of_cell = _find_distinct(grid, cells)
    indices = np.full(grid.present.shape, GAP, np.int32)
    indices.flat[cells] = box_of_cell
    paired = twins and not (selection.of_twins or is_nbody(selection.suite))
    twin_grid = selection.twin_grid if paired else None
    user_fields = selection.current_user_fields()
    distinct = SelectedBoxes(
        grid,
        twin_grid,
        cells[first_cells],
        cache,
        user_fields,
        selection.stored_abundances,
        selection.source,
    )
    return BoxLookup(distinct, indices)


def _find_distinct(grid: BoxGrid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position in `cells` of each distinct box, and each cell's index into those boxes.

    Cells have the same box if they share a twin, or if a list names a run or an output twice.
    """
    runs = _first_occurrences([run.name for run in grid.runs])
    outputs = _first_occurrences(grid.snapshots.tolist())
    boxes = (
        (runs[grid.run_indices] * len(outputs) + outputs).ravel()[cells] if len(cells) else cells
    )
    _, firsts, inverse = np.unique(boxes, return_index=True, return_inverse=True)
    sorted_firsts = np.sort(firsts)
    return sorted_firsts, sorted_firsts.searchsorted(firsts)[inverse]


def _first_occurrences(items: list[Any]) -> np.ndarray:
    """Return, for each item of a list, the index at which that value first occurs."""
    first: dict[Any, int] = {}
    return np.array([first.setdefault(item, index) for index, item in enumerate(items)], int)
