"""The distinct boxes of a selection."""

from collections.abc import Iterator
from typing import Any, NamedTuple, overload

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.box_list import BoxList
from camels_lake.box.derived import UserFields
from camels_lake.box.snapshot import Snapshot
from camels_lake.query.grid import NOBODY, Grid
from camels_lake.query.selection import Selection
from camels_lake.results.cache import Cache
from camels_lake.results.user_fields import captured_fields
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import Log, RunKey
from camels_lake.store.log_excerpts import Excerpt, LogVersion, portable
from camels_lake.store.units import Holdings

GAP = -1


class SelectedBoxes(BoxList):
    """The boxes at some `cells` of a grid, which count along its rows. It pickles compactly."""

    def __init__(
        self, grid: Grid, twins: Grid | None, cells: np.ndarray, cache: Cache, derived: UserFields
    ) -> None:
        self._grid, self._cells = grid, cells
        self._log: Log | Excerpt | LogVersion = grid.log
        self._storage, self._derived, self._cache = grid.log.storage, derived, cache
        self._snapshots = grid.snapshots.tolist()
        self._runs: list[RunKey] = []
        self._holdings: dict[int, Holdings] = {}
        self._owners = self._add_runs(grid)
        self._twins = None if twins is None else self._add_runs(twins)

    def _add_runs(self, grid: Grid) -> np.ndarray:
        """Add the grid's runs that serve a box, and return each box's index into all the runs."""
        owners = grid.owners.ravel()[self._cells]
        used = np.flatnonzero(np.bincount(owners[owners != NOBODY]))
        numbers = np.full(len(grid.runs) + 1, NOBODY, np.int32)  # the last is that of NOBODY
        numbers[used] = len(self._runs) + np.arange(len(used))
        self._runs += [grid.runs[row].key for row in used.tolist()]
        return numbers[owners]

    def __getstate__(self) -> dict[str, Any]:
        log = self._log
        if isinstance(log, Log):
            log = portable(log, self._runs, self._snapshots)
        return vars(self) | {"_log": log, "_grid": None, "_holdings": {}}

    def __len__(self) -> int:
        return len(self._cells)

    @overload
    def __getitem__(self, index: int) -> Box: ...

    @overload
    def __getitem__(self, index: slice) -> list[Box]: ...

    def __getitem__(self, index: int | slice) -> Box | list[Box]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        output = self._snapshots[self._cells.item(index) % len(self._snapshots)]
        other = NOBODY if self._twins is None else self._twins.item(index)
        twin = None if other == NOBODY else self._snapshot(other, output)
        return Box(self._snapshot(self._owners.item(index), output), twin, self._cache)

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))

    def _snapshot(self, run: int, output: int) -> Snapshot:
        if run not in self._holdings:
            self._holdings[run] = self._log.holdings(self._runs[run])
        return Snapshot(self._storage, self._holdings[run], output, self._derived)

    def indexed(self, product: str, field: str) -> np.ndarray:
        return self._grid.values(product, field, self._cells)


class Boxes(NamedTuple):
    distinct: SelectedBoxes  # a twin that several runs share appears once
    places: np.ndarray  # the index into them of each (run, snapshot), or GAP


def boxes_of(selection: Selection, cache: Cache, *, twins: bool = True) -> Boxes:
    """Without `twins`, the boxes are quicker to make but have no `nbody`."""
    grid = selection.grid
    cells = np.flatnonzero(grid.present).astype(np.int32)
    firsts, numbers = _distinct(grid, cells)
    places = np.full(grid.present.shape, GAP, np.int32)
    places.flat[cells] = numbers
    paired = twins and not (selection.of_twins or is_nbody(selection.suite))
    derived = captured_fields() if selection.derived is None else selection.derived
    distinct = SelectedBoxes(
        grid, selection.twins if paired else None, cells[firsts], cache, derived
    )
    return Boxes(distinct, places)


def _distinct(grid: Grid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the cells are the first with their box, and each cell's box among those.

    Cells have the same box if they share a twin, or if a list names a run or an output twice.
    """
    runs = _first_occurrences([run.name for run in grid.runs])
    outputs = _first_occurrences(grid.snapshots.tolist())
    boxes = (runs[grid.owners] * len(outputs) + outputs).ravel()[cells] if len(cells) else cells
    _, firsts, inverse = np.unique(boxes, return_index=True, return_inverse=True)
    thread_map = np.sort(firsts)
    return thread_map, thread_map.searchsorted(firsts)[inverse]


def _first_occurrences(items: list[Any]) -> np.ndarray:
    first: dict[Any, int] = {}
    return np.array([first.setdefault(item, at) for at, item in enumerate(items)], int)
