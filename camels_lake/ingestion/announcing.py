"""Telling a cluster's dashboard which products an ingestion is asked for, and what came of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from camels_lake.execution.active import active_client
from camels_lake.execution.client_events import send_from_client
from camels_lake.execution.dashboard_events import LAKE_TOPIC, REQUEST_TOPIC
from camels_lake.execution.outcome_reports import sending_outcomes
from camels_lake.ingestion.request import SourceRun
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import parse_label
from camels_lake.upkeep.report import Report

_job_runs: ContextVar[list[SourceRun] | None] = ContextVar("job_runs", default=None)


def announcing(storage: Storage, activity: str, report: Report) -> AbstractContextManager[None]:
    """Return a context in which the dashboard hears of each outcome that is added to `report`.

    `activity` is "ingest" or "verify".
    """

    def outcomes_after(count: int) -> list[tuple[str, str, str]]:
        """Return the label, action and message of each outcome after the first `count`."""
        return [(each.unit, each.action, each.message) for each in report.outcomes[count:]]

    return sending_outcomes(storage.location, activity, outcomes_after)


@contextmanager
def announcing_job(storage: Storage, runs: list[SourceRun], report: Report) -> Iterator[None]:
    """Announce a job's `report`, and expect all its `runs` while it ingests a few at a time."""
    announce_suites(storage, (run.key for run in runs))
    announce_request(storage, runs)
    token = _job_runs.set(runs)
    try:
        with announcing(storage, "ingest", report):
            yield
    finally:
        _job_runs.reset(token)


def announce_suites(storage: Storage, runs: Iterable[tuple[str, str, str]]) -> None:
    """Make the dashboard show the coverage of these runs' suites, in a lake that may be new."""
    suites = {run[:2] for run in runs}
    send_from_client((LAKE_TOPIC, storage.location, *suite, True) for suite in suites)


def announce_request(storage: Storage, runs: list[SourceRun], labels: Iterable[str] = ()) -> None:
    """Make the dashboard expect the runs, and the products that `labels` name.

    What any run of a set has is expected of all its `runs`, so that a run which failed before its
    files were listed still counts. Within a job, it is expected of all the job's runs.
    """
    if not (runs and active_client()):
        return
    runs = _job_runs.get() or runs
    names: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for run in runs:
        names[run.suite, run.volume, run.set].append(run.name)
    groups = {run.key: (run.suite, run.volume, run.set) for run in runs}
    outputs: dict[tuple[tuple[str, str, str], str], set[int]] = {(g, ""): set() for g in names}
    for key, product, number in filter(None, map(parse_label, labels)):
        if key in groups and number is not None:
            outputs.setdefault((groups[key], product), set()).add(number)
    send_from_client(
        (REQUEST_TOPIC, storage.location, *group, product, names[group], numbers)
        for (group, product), numbers in outputs.items()
    )
