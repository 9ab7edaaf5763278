"""Ingesting single columns, as a query does, and looking at what the lake then stores."""

from dataclasses import replace
from functools import partial

import camels_lake as cl
from camels_lake.ingestion.conversion.convert import convert
from camels_lake.ingestion.ingest import ingest_runs
from camels_lake.ingestion.planning.plan import RunState, plan_run
from camels_lake.ingestion.request import make_request
from camels_lake.ingestion.source_runs import requested_runs
from camels_lake.schema.selector import Selector
from camels_lake.store.storage import open_for_writing
from camels_lake.upkeep.report import Report


def ingest_columns(source, lake, product, *columns, **selection):
    """Ingest some columns of one product, and return the action for each of its outputs."""
    request = make_request(source, Selector(**selection), products=product)
    request = replace(request, columns=frozenset(columns))
    storage, report = open_for_writing(lake), Report()
    runs = requested_runs(request, storage)[0]
    ingest_runs(request, runs, storage, report, scratch=None, dry_run=False, progress=False)
    assert not report.failed, report
    return [outcome.action for outcome in report.outcomes if outcome.product == product]


def plan_one(source, lake):
    """Return a function that converts the source's one snapshot in the thread that calls it."""
    request, storage = make_request(source, Selector(), products="snapshot"), open_for_writing(lake)
    [run] = requested_runs(request, storage)[0]
    [(conversion, _)] = plan_run(RunState(run, {}, None, None), request, storage).conversions
    return partial(convert, conversion, storage, lake / "scratch")


def open_box(lake, **selection):
    """Return the one box of a lake, or of a selection of it."""
    return cl.open_lake(lake, cache=False).sel(**selection).box()
