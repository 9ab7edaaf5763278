"""The distinct boxes of a selection."""

from collections.abc import Iterator
from typing import Any, NamedTuple, overload

import numpy as np

from camels_lake.box.box import Box, BoxList
from camels_lake.box.derived_fields import UserFields
from camels_lake.box.reader import BoxReader
from camels_lake.query.selections.box_grid import NO_RUN, BoxGrid
from camels_lake.query.selections.selection import Selection
from camels_lake.results.caching.cache import Cache
from camels_lake.results.capture.captured import captured_fields
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.log_excerpts import LogExcerpt, LogVersion, portable_log
from camels_lake.store.stored_products import RunContents

GAP = -1


class SelectedBoxes(BoxList):
    """The boxes at some `cells` of a grid, which count along its rows. It pickles compactly."""

    def __init__(
        self,
        grid: BoxGrid,
        twins: BoxGrid | None,
        cells: np.ndarray,
        cache: Cache,
        derived: UserFields,
    ) -> None:
        self._grid, self._cells = grid, cells
        self._log: CommitLog | LogExcerpt | LogVersion = grid.log
        self._storage, self._derived, self._cache = grid.log.storage, derived, cache
        self._snapshots = grid.snapshots.tolist()
        self._runs: list[RunKey] = []
        self._holdings: dict[int, RunContents] = {}
        self._owners = self._add_runs(grid)
        self._twins = None if twins is None else self._add_runs(twins)

    def _add_runs(self, grid: BoxGrid) -> np.ndarray:
        """Add the grid's runs that serve a box, and return each box's index into all the runs."""
        owners = grid.run_indices.ravel()[self._cells]
        used = np.flatnonzero(np.bincount(owners[owners != NO_RUN]))
        numbers = np.full(len(grid.runs) + 1, NO_RUN, np.int32)  # the last is that of NOBODY
        numbers[used] = len(self._runs) + np.arange(len(used))
        self._runs += [grid.runs[row].key for row in used.tolist()]
        return numbers[owners]

    def __getstate__(self) -> dict[str, Any]:
        log = self._log
        if isinstance(log, CommitLog):
            log = portable_log(log, self._runs, self._snapshots)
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
        other = NO_RUN if self._twins is None else self._twins.item(index)
        twin = None if other == NO_RUN else self._reader(other, output)
        return Box(self._reader(self._owners.item(index), output), twin, self._cache)

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))

    def _reader(self, run: int, output: int) -> BoxReader:
        if run not in self._holdings:
            self._holdings[run] = self._log.run_contents(self._runs[run])
        return BoxReader(self._storage, self._holdings[run], output, self._derived)

    def indexed(self, product: str, field: str) -> np.ndarray:
        return self._grid.values(product, field, self._cells)


class BoxLookup(NamedTuple):
    distinct: SelectedBoxes  # a twin that several runs share appears once
    indices: np.ndarray  # the index into them of each (run, snapshot), or GAP


def boxes_of(selection: Selection, cache: Cache, *, twins: bool = True) -> BoxLookup:
    """Without `twins`, the boxes are quicker to make but have no `nbody`."""
    grid = selection.grid
    cells = np.flatnonzero(grid.present).astype(np.int32)
    firsts, numbers = _find_distinct(grid, cells)
    places = np.full(grid.present.shape, GAP, np.int32)
    places.flat[cells] = numbers
    paired = twins and not (selection.of_twins or is_nbody(selection.suite))
    derived = captured_fields() if selection.user_fields is None else selection.user_fields
    distinct = SelectedBoxes(
        grid, selection.twin_grid if paired else None, cells[firsts], cache, derived
    )
    return BoxLookup(distinct, places)


def _find_distinct(grid: BoxGrid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the cells are the first with their box, and each cell's box among those.

    Cells have the same box if they share a twin, or if a list names a run or an output twice.
    """
    runs = _first_occurrences([run.name for run in grid.runs])
    outputs = _first_occurrences(grid.snapshots.tolist())
    boxes = (
        (runs[grid.run_indices] * len(outputs) + outputs).ravel()[cells] if len(cells) else cells
    )
    _, firsts, inverse = np.unique(boxes, return_index=True, return_inverse=True)
    thread_map = np.sort(firsts)
    return thread_map, thread_map.searchsorted(firsts)[inverse]


def _first_occurrences(items: list[Any]) -> np.ndarray:
    first: dict[Any, int] = {}
    return np.array([first.setdefault(item, at) for at, item in enumerate(items)], int)
