"""Which boxes' results rest on which units."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from camels_lake.box.snapshot import (
    CATALOGS_HELD,
    DERIVED,
    TWIN,
    Dependencies,
    Snapshot,
    is_own_input,
)
from camels_lake.box.tracing import products_in
from camels_lake.errors import LakeError
from camels_lake.results.keys import box_name
from camels_lake.results.user_fields import captured_fields
from camels_lake.schema.products import CATALOGS, KEPT, MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import twins_among
from camels_lake.store.log import Log, RunKey, UnitKey

BoxKey = tuple[RunKey, int]


def twins_held(log: Log) -> dict[RunKey, list[RunKey]]:
    """The runs in the lake that can serve as each hydro run's twin, best first."""
    return twins_among({key: run.set for key, run in log.runs.items()})


def boxes_reading(log: Log, units: Iterable[UnitKey]) -> dict[str, BoxKey]:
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


def dropped_units(log: Log) -> list[UnitKey]:
    return [
        (run, product, snapshot)
        for product, held in log.unit_rows.items()
        if product != KEPT
        for run, rows in held.items()
        for snapshot in rows["snapshot"][rows["dropped"]].tolist()
    ]


def irreplaceable(log: Log) -> set[str]:
    """The boxes whose results may have been computed from data that has been dropped."""
    dropped = dropped_units(log)
    return set(boxes_reading(log, dropped)) if dropped else set()


class InputFinder:
    """Tells what a stored result was computed from, without the query that made it."""

    def __init__(self, log: Log) -> None:
        self._log, self._twins = log, twins_held(log)

    def units_of(self, box: BoxKey, dependencies: Dependencies) -> set[UnitKey] | None:
        """Return the units that a result read, or None if they have certainly changed since.

        The formulas of derived fields and maps are for a query to judge.
        """
        run, number = box
        of_twin = {k.removeprefix(TWIN): v for k, v in dependencies.items() if k.startswith(TWIN)}
        own = self._units(run, number, dependencies)
        if own is None or not of_twin:
            return own
        of_each = (self._units(twin, number, of_twin) for twin in self._twins.get(run, ()))
        return next((own | units for units in of_each if units is not None), None)

    @cached_property
    def _formulas(self) -> dict[str, str]:
        fields = captured_fields().items()
        return {f"{DERIVED}/{name}": field.fingerprint for name, field in fields}

    def is_redefined(self, dependencies: Dependencies) -> bool:
        """Return whether a result used a derived field that this process defines otherwise."""
        used = ((name.removeprefix(TWIN), value) for name, value in dependencies.items())
        return any(self._formulas.get(name, value) != value for name, value in used)

    def is_stale(self, box: BoxKey, dependencies: Dependencies) -> bool:
        return self.units_of(box, dependencies) is None

    def _units(self, run: RunKey, number: int, dependencies: Dependencies) -> set[UnitKey] | None:
        held = self._log.holdings(run)
        reader = Snapshot(self._log.storage, held, number, {}).unrecorded()
        with suppress(LakeError):  # a manifest that cannot be read shows no change
            names = filter(is_own_input, dependencies)
            if any(reader.fingerprint(name) != dependencies[name] for name in names):
                return None
        found = ((product, reader.peek(product)) for product in products_in(dependencies.items()))
        units = {(run, product, unit.snapshot) for product, unit in found if unit}
        if CATALOGS_HELD in dependencies:
            units |= {(run, product, n) for product in CATALOGS for n in held.units(product)}
        return units
