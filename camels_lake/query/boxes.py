"""The distinct boxes of a selection."""

from typing import NamedTuple

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.derived import registered
from camels_lake.box.snapshot import Snapshot
from camels_lake.query.selection import Grid, Selection
from camels_lake.schema.suites import is_nbody
from camels_lake.store.cache import Cache
from camels_lake.store.units import from_rows

GAP = -1


class Boxes(NamedTuple):
    distinct: list[Box]  # a twin that several runs share appears once
    places: np.ndarray  # the index into them of each (run, snapshot), or GAP


def boxes_of(selection: Selection, cache: Cache) -> Boxes:
    def snapshots(grid: Grid) -> list[Snapshot | None]:
        pairs = zip(grid.owners[present], from_rows(grid.units[present]), strict=True)
        return [
            Snapshot(selection.log.storage, run, unit, registered()) if unit.a else None
            for run, unit in pairs
        ]

    present = selection.grid.present
    own = snapshots(selection.grid)
    hydro = not (selection.of_twins or is_nbody(selection.suite))
    twins = snapshots(selection.twins) if hydro else [None] * len(own)
    numbers: dict[str, int] = {}
    distinct: list[Box] = []
    found = []
    for stored, twin in zip(own, twins, strict=True):
        assert stored is not None
        if stored.label not in numbers:
            numbers[stored.label] = len(distinct)
            distinct.append(Box(stored, twin, cache))
        found.append(numbers[stored.label])
    places = np.full(present.shape, GAP)
    places[present] = found
    return Boxes(distinct, places)
