"""Finding the stored products and boxes of a lake that a `Selector` chooses."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from camels_lake.errors import MissingDataError
from camels_lake.results.dependencies import BoxKey
from camels_lake.schema.products import MEMBERS, PRODUCTS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.selector import Selector, no_match_in, sets_by_volume
from camels_lake.schema.suites import hydro_name
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.stored_products import StoredProduct

StoredProducts = dict[ProductKey, StoredProduct]


def select_stored_products(
    log: CommitLog, selector: Selector, products: Sequence[str]
) -> StoredProducts:
    """Return the log's records of the given products for the selected runs, twins and outputs.

    Halo membership comes with snapshots, and a whole-run product with any output of its run.
    Raises `MissingDataError` if the selector names a run that the lake lacks.
    """
    if SNAPSHOT in products:
        products = [*products, MEMBERS]
    no_match = no_match_in(f"in {log.storage.location}", MissingDataError)
    selected = {}
    runs = selector.match_runs_with_twins(list(log.runs.values()), no_match)
    sets = sets_by_volume(runs)
    for run in runs:
        contents = log.run_contents(run.key)
        listed = run.listed_outputs(sets[hydro_name(run.suite), run.volume])
        numbers = set()
        with suppress(MissingDataError):  # this run has no output near the chosen redshift
            numbers.update(selector.match_outputs(listed, contents.scale_factors()))
        if numbers or not selector.chooses_outputs:
            numbers.add(WHOLE_RUN)
        for product in products:
            for number, stored in contents.stored_products(product).items():
                if number in numbers:
                    selected[run.key, product, number] = stored
    return selected


def select_boxes(log: CommitLog, selector: Selector) -> list[BoxKey]:
    """Return the selected boxes that store any product, as (run, snapshot number).

    Each of their runs also gets the box `(run, WHOLE_RUN)`. Raises `MissingDataError` if there are
    none.
    """
    selected = select_stored_products(log, selector, list(PRODUCTS))
    if not selected:
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    return boxes_of_products(selected)


def boxes_of_products(keys: Iterable[ProductKey]) -> list[BoxKey]:
    """Return the distinct boxes of some stored products, and a WHOLE_RUN box for each run."""
    boxes = ((run, number) for run, _, snapshot in keys for number in (snapshot, WHOLE_RUN))
    return list(dict.fromkeys(boxes))
