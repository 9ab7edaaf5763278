"""Which boxes' results rest on which units."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from camels_lake.box.reader import (
    ALL_CATALOGS,
    DERIVED,
    TWIN,
    BoxReader,
    Dependencies,
    is_lake_input,
)
from camels_lake.box.tracing import products_found
from camels_lake.errors import LakeError
from camels_lake.results.capture.captured import captured_fields
from camels_lake.results.entries import box_name
from camels_lake.schema.products import CATALOG_PRODUCTS, KEPT_RESULTS, MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.twins import pair_twins
from camels_lake.store.log import CommitLog, ProductKey, RunKey

BoxKey = tuple[RunKey, int]


def stored_twins(log: CommitLog) -> dict[RunKey, list[RunKey]]:
    """The runs in the lake that can serve as each hydro run's twin, best first."""
    return pair_twins({key: run.set for key, run in log.runs.items()})


def boxes_reading(log: CommitLog, units: Iterable[ProductKey]) -> dict[str, BoxKey]:
    """The boxes that can read any of these units: as their own, a twin's or another output's."""
    hydro = defaultdict(list)
    for run, twins in stored_twins(log).items():
        for twin in twins:
            hydro[twin].append(run)
    boxes, whole = set(), set()
    for run, product, snapshot in units:
        for reader in (run, *hydro[run]):
            if product in (SNAPSHOT, MEMBERS):
                boxes.add((reader, snapshot))
            else:
                whole.add(reader)
    boxes.update(
        (run, n) for run in whole for n in (WHOLE_RUN, *log.run_contents(run).scale_factors())
    )
    return {box_name(log.lake_id, *box): box for box in boxes}


def dropped_products(log: CommitLog) -> list[ProductKey]:
    return [
        (run, product, snapshot)
        for product, held in log.product_rows.items()
        if product != KEPT_RESULTS
        for run, rows in held.items()
        for snapshot in rows["snapshot"][rows["dropped"]].tolist()
    ]


def irreplaceable_boxes(log: CommitLog) -> set[str]:
    """The boxes whose results may have been computed from data that has been dropped."""
    dropped = dropped_products(log)
    return set(boxes_reading(log, dropped)) if dropped else set()


class InputFinder:
    """Tells what a stored result was computed from, without the query that made it."""

    def __init__(self, log: CommitLog) -> None:
        self._log, self._twins = log, stored_twins(log)

    def products_read(self, box: BoxKey, dependencies: Dependencies) -> set[ProductKey] | None:
        """Return the units that a result read, or None if they have certainly changed since.

        The formulas of derived fields and maps are for a query to judge.
        """
        run, number = box
        of_twin = {k.removeprefix(TWIN): v for k, v in dependencies.items() if k.startswith(TWIN)}
        own = self._products_of_run(run, number, dependencies)
        if own is None or not of_twin:
            return own
        of_each = (
            self._products_of_run(twin, number, of_twin) for twin in self._twins.get(run, ())
        )
        return next((own | units for units in of_each if units is not None), None)

    @cached_property
    def _formulas(self) -> dict[str, str]:
        fields = captured_fields().items()
        return {f"{DERIVED}/{name}": field.fingerprint for name, field in fields}

    def uses_redefined_field(self, dependencies: Dependencies) -> bool:
        """Return whether a result used a derived field that this process defines otherwise."""
        used = ((name.removeprefix(TWIN), value) for name, value in dependencies.items())
        return any(self._formulas.get(name, value) != value for name, value in used)

    def is_stale(self, box: BoxKey, dependencies: Dependencies) -> bool:
        return self.products_read(box, dependencies) is None

    def _products_of_run(
        self, run: RunKey, number: int, dependencies: Dependencies
    ) -> set[ProductKey] | None:
        held = self._log.run_contents(run)
        reader = BoxReader(self._log.storage, held, number, {}).without_recording()
        with suppress(LakeError):  # a manifest that cannot be read shows no change
            names = filter(is_lake_input, dependencies)
            if any(reader.fingerprint(name) != dependencies[name] for name in names):
                return None
        found = (
            (product, reader.peek_product(product))
            for product in products_found(dependencies.items())
        )
        units = {(run, product, unit.snapshot) for product, unit in found if unit}
        if ALL_CATALOGS in dependencies:
            units |= {
                (run, product, n)
                for product in CATALOG_PRODUCTS
                for n in held.stored_products(product)
            }
        return units
