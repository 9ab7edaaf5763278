"""The units of a lake that the words of `ingest` choose."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from camels_lake.errors import MissingDataError
from camels_lake.ingestion.request import IngestRequest, chosen_runs, products_in
from camels_lake.schema.choices import NameChoice, NumberChoice, select_snapshots
from camels_lake.schema.products import MEMBERS, SNAPSHOT, WHOLE_RUN
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.stored_products import StoredProduct


def selecting(
    suite: NameChoice,
    volume: NameChoice,
    set: NameChoice,
    run: NameChoice,
    snapshot: NumberChoice,
    z: NumberChoice,
    products: str | Iterable[str] | None,
) -> IngestRequest:
    """A request that has no source."""
    return IngestRequest(Path(), suite, volume, set, run, snapshot, z, products_in(products))


def select_stored_products(
    log: CommitLog, request: IngestRequest
) -> dict[ProductKey, StoredProduct]:
    """Halo membership comes with snapshots, and trees with any output of their run."""
    products = [*request.products, *[MEMBERS] * (SNAPSHOT in request.products)]
    place, units = f"in {log.storage.location}", dict[ProductKey, StoredProduct]()
    for run in chosen_runs(list(log.runs.values()), request, place, MissingDataError):
        held = log.run_contents(run.key)
        numbers = {WHOLE_RUN} if request.snapshot is None and request.z is None else set()
        with suppress(MissingDataError):
            if outputs := select_snapshots(
                request.snapshot, request.z, run.volume, held.scale_factors()
            ):
                numbers |= {WHOLE_RUN, *outputs}
        for product in products:
            chosen = (item for item in held.stored_products(product).items() if item[0] in numbers)
            units |= {(run.key, product, number): unit for number, unit in chosen}
    return units
