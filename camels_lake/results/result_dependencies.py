"""Which boxes' results rest on which units."""

from collections import defaultdict
from collections.abc import Iterable

from camels_lake.results.keys import box_name
from camels_lake.schema.products import MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import twins_among
from camels_lake.store.log import Log, RunKey, UnitKey


def twins_held(log: Log) -> dict[RunKey, list[RunKey]]:
    """The runs in the lake that can serve as each hydro run's twin, best first."""
    return twins_among({key: run.set for key, run in log.runs.items()})


def boxes_reading(log: Log, units: Iterable[UnitKey]) -> dict[str, tuple[RunKey, int]]:
    """The boxes that can read any of these units: as their own, a twin's or another output's."""
    hydro = defaultdict(list)
    for run, twins in twins_held(log).items():
        for twin in twins:
            hydro[twin].append(run)
    boxes, whole = set(), set()
    for run, product, snapshot in units:
        for reader in (run, *hydro[run]):
            if product in (SNAPSHOT, MEMBERS):
                boxes.add((reader, snapshot))
            else:
                whole.add(reader)
    boxes.update((run, n) for run in whole for n in (WHOLE_RUN, *log.holdings(run).times()))
    return {box_name(log.lake_id, *box): box for box in boxes}


def irreplaceable(log: Log) -> set[str]:
    """The boxes whose results may have been computed from data that has been dropped."""
    dropped = [
        (run, product, snapshot)
        for product, held in log.unit_rows.items()
        for run, rows in held.items()
        for snapshot in rows["snapshot"][rows["dropped"]].tolist()
    ]
    return set(boxes_reading(log, dropped)) if dropped else set()
