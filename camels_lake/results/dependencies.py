"""Which stored products a stored result depends on, and which boxes can read a product.

`drop`, `gc`, `verify` and cache eviction use this to judge results without their queries.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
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
from camels_lake.schema.suites import is_nbody
from camels_lake.schema.twins import pair_twins
from camels_lake.store.log import CommitLog, ProductKey, RunKey
from camels_lake.store.states import tagged_states
from camels_lake.store.stored_products import StoredProduct

BoxKey = tuple[RunKey, int]  # a run and a snapshot number


def stored_twins(log: CommitLog) -> dict[RunKey, list[RunKey]]:
    """Return, for each hydro run, the runs in the lake that can serve as its twin, best first."""
    return pair_twins({key: run.set for key, run in log.runs.items()})


def boxes_reading(log: CommitLog, products: Iterable[ProductKey]) -> dict[str, BoxKey]:
    """Return the boxes whose results may depend on any of these stored products, by `box_name`.

    A box can read its own products and its twin's. It reads particles only at its own output, but
    the other products at any output of its run.
    """
    products, hydro_runs_of = list(products), defaultdict(list)
    has_twin = any(is_nbody(run[0]) for run, _, _ in products)
    for run, twins in stored_twins(log).items() if has_twin else ():
        for twin in twins:
            hydro_runs_of[twin].append(run)
    boxes, whole_runs = set(), set()
    for run, product, snapshot in products:
        for reading_run in (run, *hydro_runs_of[run]):
            if product in (SNAPSHOT, MEMBERS):
                boxes.add((reading_run, snapshot))
            else:
                whole_runs.add(reading_run)
    for run in whole_runs:
        snapshots = WHOLE_RUN, *log.run_contents(run).scale_factors()
        boxes.update((run, snapshot) for snapshot in snapshots)
    return {box_name(log.lake_id, *box): box for box in boxes}


def dropped_products(log: CommitLog) -> list[ProductKey]:
    """Return the keys of all stored products whose data was dropped, other than kept results."""
    return [
        (run, product, snapshot)
        for product, rows_by_run in log.product_rows.items()
        if product != KEPT_RESULTS
        for run, rows in rows_by_run.items()
        for snapshot in rows["snapshot"][rows["dropped"]].tolist()
    ]


def irreplaceable_boxes(log: CommitLog) -> set[str]:
    """Return the `box_name` of each box whose results may have been computed from dropped data.

    That includes data which has been restored, if a tag names a state in which it was dropped.
    """
    boxes: set[str] = set()
    for state in (log, *tagged_states(log).values()):
        if dropped := dropped_products(state):
            boxes.update(boxes_reading(state, dropped))
    return boxes


def stored_products_read(
    reader: BoxReader, dependencies: Dependencies
) -> Iterator[tuple[str, StoredProduct]]:
    """Yield the name and stored product of each of a reader's products that a result read.

    If the result depends on `ALL_CATALOGS`, the run's catalogs at every output are yielded too.
    """
    for product in products_found(dependencies.items()):
        if stored := reader.peek_product(product):
            yield product, stored
    if ALL_CATALOGS in dependencies:
        for product in CATALOG_PRODUCTS:
            for stored in reader.run_contents.stored_products(product).values():
                yield product, stored


class InputFinder:
    """Finds what a stored result was computed from, using only its recorded dependencies."""

    def __init__(self, log: CommitLog) -> None:
        """Keep the commit log."""
        self._log = log

    @cached_property
    def _twins(self) -> dict[RunKey, list[RunKey]]:
        """The N-body twins of each hydro run, which take a while to find in a large lake."""
        return stored_twins(self._log)

    def products_read(self, box: BoxKey, dependencies: Dependencies) -> set[ProductKey] | None:
        """Return the stored products that a result read, or None if any has certainly changed.

        Changes to the formulas of derived fields and maps are not noticed here: only a query can
        judge those.
        """
        run, snapshot = box
        twin_dependencies = {
            name.removeprefix(TWIN): value
            for name, value in dependencies.items()
            if name.startswith(TWIN)
        }
        products = self._products_of_run(run, snapshot, dependencies)
        if products is None or not twin_dependencies:
            return products
        # A result does not name its twin, so take the first candidate that has the same data.
        for twin in self._twins.get(run, ()):
            twin_products = self._products_of_run(twin, snapshot, twin_dependencies)
            if twin_products is not None:
                return products | twin_products
        return None

    @cached_property
    def _formulas(self) -> dict[str, str]:
        """The fingerprint of each derived field that the user has defined, by dependency name."""
        fields = captured_fields().items()
        return {f"{DERIVED}/{name}": field.fingerprint for name, field in fields}

    def uses_redefined_field(self, dependencies: Dependencies) -> bool:
        """Return whether a result used a derived field that this process defines differently."""
        used = ((name.removeprefix(TWIN), value) for name, value in dependencies.items())
        return any(self._formulas.get(name, value) != value for name, value in used)

    def is_stale(self, box: BoxKey, dependencies: Dependencies) -> bool:
        """Return whether any of the lake's data that a result read has changed since."""
        return self.products_read(box, dependencies) is None

    def _products_of_run(
        self, run: RunKey, snapshot: int, dependencies: Dependencies
    ) -> set[ProductKey] | None:
        """Return the products of one run that `dependencies` name, or None if any has changed."""
        run_contents = self._log.run_contents(run)
        reader = BoxReader(self._log.storage, run_contents, snapshot, {}).without_recording()
        with suppress(LakeError):  # an unreadable manifest is no evidence of a change
            names = filter(is_lake_input, dependencies)
            if any(reader.fingerprint(name) != dependencies[name] for name in names):
                return None
        products = stored_products_read(reader, dependencies)
        return {(run, product, stored.snapshot) for product, stored in products}
