"""The distinct boxes of a selection."""

import functools
from typing import NamedTuple

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.derived import registered
from camels_lake.box.snapshot import Snapshot
from camels_lake.query.grid import NOBODY, Grid
from camels_lake.query.selection import Selection
from camels_lake.schema.suites import is_nbody
from camels_lake.store.cache import Cache

GAP = -1


class Boxes(NamedTuple):
    distinct: list[Box]  # a twin that several runs share appears once
    places: np.ndarray  # the index into them of each (run, snapshot), or GAP


def boxes_of(selection: Selection, cache: Cache, *, twins: bool = True) -> Boxes:
    """Without `twins`, the boxes are quicker to make but have no `nbody`."""
    log, grid, derived = selection.log, selection.grid, registered()
    holdings = functools.cache(log.holdings)
    present = grid.present
    numbers = np.broadcast_to(grid.snapshots, present.shape)[present].tolist()

    def snapshots(of: Grid) -> list[Snapshot | None]:
        held = [holdings(run.key) for run in of.runs]
        return [
            None if owner == NOBODY else Snapshot(log.storage, held[owner], number, derived)
            for owner, number in zip(of.owners[present].tolist(), numbers, strict=True)
        ]

    paired = twins and not (selection.of_twins or is_nbody(selection.suite))
    others = snapshots(selection.twins) if paired else [None] * len(numbers)
    seen: dict[tuple[str, int], int] = {}
    distinct: list[Box] = []
    found = []
    for stored, twin in zip(snapshots(grid), others, strict=True):
        assert stored is not None
        found.append(seen.setdefault((stored.run.name, stored.number), len(distinct)))
        if found[-1] == len(distinct):
            distinct.append(Box(stored, twin, cache))
    places = np.full(present.shape, GAP)
    places[present] = found
    return Boxes(distinct, places)
