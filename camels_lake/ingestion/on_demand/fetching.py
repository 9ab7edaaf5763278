"""Ingesting some columns of one product of one box, in the calling thread."""

from dataclasses import replace
from pathlib import Path

from camels_lake.errors import IngestError
from camels_lake.execution.tasks import in_calling_thread
from camels_lake.ingestion.membership import update_membership
from camels_lake.ingestion.on_demand.costs import FetchCost
from camels_lake.ingestion.on_demand.offer import Offer
from camels_lake.ingestion.planning.plan import Conversion, RunState, plan_run
from camels_lake.ingestion.publish import convert_and_commit
from camels_lake.ingestion.request import IngestRequest
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import PRODUCTS, SNAPSHOT
from camels_lake.schema.selector import Selector
from camels_lake.sources.web.datasets import estimate_product
from camels_lake.sources.web.server import WebServer
from camels_lake.store.log import CommitLog, ProductKey, RunKey
from camels_lake.upkeep.report import Outcome, Report

_TABLES = {SNAPSHOT: PARTICLE_TYPES, "subfind": ("Group", "Subhalo", "IDs")}
_CHUNK_INDEX_REQUESTS = 3  # what it takes besides to find the chunks of a compressed file


def request_for(offer: Offer, key: ProductKey, columns: frozenset[str]) -> IngestRequest:
    """Return the request for some columns of one product of one box."""
    _, product, snapshot = key
    return replace(
        offer.request,
        selector=Selector(snapshot=None if PRODUCTS[product].whole_run else snapshot),
        products=(product,),
        columns=columns,
        transient=product == SNAPSHOT,
    )


def plan_fetch(
    offer: Offer, log: CommitLog, key: ProductKey, columns: frozenset[str]
) -> tuple[Conversion, Outcome] | None:
    """Return the conversion that brings some columns into the lake, with an estimate of it.

    The result is None if there is nothing to do, or if the source lacks the product, which the
    offer then remembers. Files that cannot be used raise `IngestError`.
    """
    run, product, snapshot = key
    if not offer.may_have(run, product, snapshot) or not (source := offer.source_run(run, product)):
        return None
    contents = log.run_contents(run) if run in log.runs else None
    state = RunState(source, offer.labelled(run, log).table_row, None, contents)
    plan = plan_run(state, request_for(offer, key, columns), log.storage)
    _raise_failures(Report(plan.outcomes))
    if not plan.conversions and not plan.outcomes:
        offer.note_absent(run, product, snapshot)
    if not plan.conversions:
        return None
    conversion, estimate = plan.conversions[0]
    if conversion.files.is_downloaded and not _sends_ranges(offer):
        # Whole files come in any case, and each further column would bring them again.
        everything = frozenset(f"{table}/" for table in _TABLES.get(product, ()))
        conversion = replace(conversion, columns=columns | everything)
        estimate = replace(estimate, bytes_written=estimate.bytes_read)
    return replace(conversion, run=offer.with_table_origin(conversion.run, log)), estimate


def cost_of_conversion(conversion: Conversion, estimate: Outcome) -> FetchCost:
    """Return the cost of a planned conversion."""
    files, requests = conversion.files, 0
    if files.is_downloaded:
        is_partial = estimate.bytes_read < files.size()
        requests = estimate_product(files, estimate.bytes_read if is_partial else None).requests
        if is_partial and conversion.product == SNAPSHOT:
            requests += _CHUNK_INDEX_REQUESTS * len(files.paths)
    elif files.filesystem.is_remote:  # one run's part of each of a set's files
        requests = len(conversion.columns or ())
    if files.filesystem.is_remote:
        requests += len({path.parent for path in files.paths}) + (len(files.pieces) > 1)  # listings
    if conversion.product == SNAPSHOT:
        return FetchCost(estimate.bytes_read, requests, particle_bytes=estimate.bytes_written)
    return FetchCost(estimate.bytes_read, requests, other_bytes=estimate.bytes_written)


def _sends_ranges(offer: Offer) -> bool:
    """Return False if the source's server has proved to ignore requests for parts of files."""
    server = offer.request.filesystem
    return not isinstance(server, WebServer) or server.ranges.has_ranges


def convert_here(conversion: Conversion, log: CommitLog, scratch: Path) -> None:
    """Run a conversion and commit it to `log`, or raise `IngestError`."""
    report = Report()
    with in_calling_thread():
        convert_and_commit([conversion], log, scratch, report, progress=False)
    _raise_failures(report)


def assign_members(log: CommitLog, run: RunKey, snapshot: int) -> None:
    """Bring a box's halo membership up to date if its inputs allow, or raise `IngestError`."""
    report = Report()
    with in_calling_thread():
        update_membership(log, [(run, snapshot)], report, progress=False)
    _raise_failures(report)


def _raise_failures(report: Report) -> None:
    """Raise `IngestError` for the first failure in a report, if it has any."""
    for failure in report.failed:
        error = IngestError(f"Cannot fetch {failure.unit}. {failure.message}", report)
        error.outlook = failure.outlook
        raise error
