"""`run_job`: passes over the source until nothing is left that waiting could mend."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from camels_lake.errors import (
    IngestError,
    LakeError,
    SourceError,
    StorageError,
    TryLaterError,
    UsageError,
    outlook_of,
)
from camels_lake.ingestion.ingest import check_destination, finish_report
from camels_lake.ingestion.request import IngestRequest, SourceRun, make_request, requested_runs
from camels_lake.jobs.job_file import ClusterSettings, JobFile, read_job
from camels_lake.jobs.job_pass import JobPass
from camels_lake.jobs.journal import Journal, LogStyle
from camels_lake.jobs.parts import JobPart, parse_part
from camels_lake.runtime.http import without_secrets
from camels_lake.schema.choices import select_snapshots
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.twins import pair_twins
from camels_lake.store.storage import Location, open_for_writing
from camels_lake.upkeep.report import Outcome, Report

_FIRST_PAUSE = 2.0  # seconds, doubled each time
_LONGEST_PAUSE = 120.0
_EVERYTHING = "The job"
_FOLDER = "A folder"


def run_job(
    file: Location,
    source: Location | None = None,
    lake: Location | None = None,
    *,
    part: str | None = None,
    dry_run: bool = False,
    log: LogStyle = "text",
    **overrides: Any,
) -> Report:
    """Do what a job file asks for and the lake lacks, and report what was done.

    `source`, `lake` and the keywords of `ingest` override the file. `part` is "I/N", with I from
    0, or "slurm" in a job array. `log` is "text", "json" or None, and goes to standard output.

    Raises `UsageError` if the job is wrong, `TryLaterError` if files are still arriving or a fault
    may pass, and `IngestError` if anything else failed. The last two carry the report.
    """
    journal, report = Journal(log), Report()
    try:
        job = read_job(file, overrides | {"source": source, "lake": lake})
        _run_passes(job, parse_part(part), dry_run, journal, report)
        if report.failed:
            final = any(outcome.outlook == "final" for outcome in report.failed)
            raise (IngestError if final else TryLaterError)(repr(report), report)
    except LakeError as error:
        journal.log_end(report, error)
        raise
    journal.log_end(report, None)
    return report


def _run_passes(
    job: JobFile, part: JobPart, dry_run: bool, journal: Journal, report: Report
) -> None:
    request, storage = _job_request(job), open_for_writing(str(job.lake))
    check_destination(storage)
    places = {"source": str(request.source), "lake": storage.location, "part": str(part)}
    journal.log_event(
        "start", "Ingesting {source} into {lake}, part {part}.".format(**places), **places
    )
    deadline, retries, pause = time.monotonic() + job.wait_seconds, job.retries, _FIRST_PAUSE
    again: set[str] = {_EVERYTHING}
    while True:
        work = JobPass(job, _job_request(job), storage, journal, dry_run)
        _merge_reports(report, _run_one_pass(work, part, again), again)
        outlooks = {outcome.unit: outcome.outlook for outcome in report.failed}
        left = deadline - time.monotonic()
        hopeful = ["arriving"] * (left > 0) + ["passing"] * (retries > 0)
        again = {unit for unit, outlook in outlooks.items() if outlook in hopeful}
        if dry_run or not again:
            break
        passing = any(outlooks[unit] == "passing" for unit in again)
        retries -= passing
        seconds = pause if passing else min(pause, left)
        journal.log_event(
            "wait", f"Trying {len(again):,} again in {seconds:.0f} s.", seconds=seconds
        )
        time.sleep(seconds)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if part.total == 1:  # a part may well have nothing
        with _source_errors_as_usage_errors():
            finish_report(request, report)


def _job_request(job: JobFile) -> IngestRequest:
    words = job.suite, job.volume, job.set, job.run, job.snapshot, job.z
    request = make_request(
        str(job.source), *words, products=job.products, fields=job.fields, parameters=job.parameters
    )
    if job.snapshot is not None:
        select_snapshots(request.snapshot, request.z, "", {})
    for wanted in job.statistics:
        needs = wanted.needs(request.products.__contains__)
        if lacking := [p for p in needs if p in PRODUCTS and p not in request.products]:
            raise UsageError(f"{wanted.statistic.id} needs {lacking[0]}. Add that to products.")
    return replace(request, min_file_age=job.settle_seconds)


def _run_one_pass(work: JobPass, part: JobPart, again: set[str]) -> Report:
    """Over the part's runs that have one of the units `again`."""
    report = work.report
    try:
        with _source_errors_as_usage_errors():
            runs, errors, report.notes = requested_runs(work.request)
        report.outcomes += [Outcome.failure(_FOLDER, error) for error in errors]
        runs = [run for run in runs if part.includes(run, with_twin=bool(work.job.statistics))]
        if runs := _runs_to_retry(runs, again, with_twins=bool(work.job.statistics)):
            with _job_cluster(None if work.dry_run else work.job.cluster):
                work.process(runs)
    except (IngestError, SourceError, StorageError) as error:
        report.outcomes.append(Outcome.failure(_EVERYTHING, error))
    return report


def _runs_to_retry(runs: list[SourceRun], units: set[str], *, with_twins: bool) -> list[SourceRun]:
    """A statistic may read a run and its twin, so then either brings the other."""
    if units & {_EVERYTHING, _FOLDER}:
        return runs
    named = set(map(_run_label, units))
    keys = {run.key for run in runs if run.label() in named}
    if with_twins:
        twins = pair_twins({run.key: run.set for run in runs})
        keys |= {run for run, held in twins.items() if keys.intersection(held[:1])}
        keys |= {twin for run in keys for twin in twins.get(run, [])[:1]}
    return [run for run in runs if run.key in keys]


def _run_label(unit: str) -> str:
    return " ".join(unit.split()[:3])


def _merge_reports(report: Report, latest: Report, again: set[str]) -> None:
    """What was tried again no longer counts as failed, and what was done is not unchanged."""
    retried = {*map(_run_label, again), _FOLDER}
    retried |= {_run_label(outcome.unit) for outcome in latest.outcomes}
    everything = bool(again & {_EVERYTHING, _FOLDER})
    kept = [
        outcome
        for outcome in report.outcomes
        if outcome.action != "failed" or not (everything or _run_label(outcome.unit) in retried)
    ]
    known = {outcome.unit for outcome in kept}
    idle = "unchanged", "cached"
    report.outcomes = kept + [
        o for o in latest.outcomes if o.action not in idle or o.unit not in known
    ]
    report.notes += latest.notes
    report.scratch_bytes = latest.scratch_bytes


@contextmanager
def _source_errors_as_usage_errors() -> Iterator[None]:
    """A source that lacks the selection altogether means that the job names the wrong one."""
    try:
        yield
    except SourceError as error:
        if outlook_of(error) == "final":
            raise UsageError(str(error)) from error
        raise


@contextmanager
def _job_cluster(described: ClusterSettings | None) -> Iterator[None]:
    if described is None:
        yield
        return
    from distributed import Client

    from camels_lake.execution.cluster import cluster

    address = without_secrets(described.address or "")
    try:
        client = Client(described.address) if address else cluster(**described.options)
    except OSError as error:
        raise StorageError(f"No scheduler answers at {address}.", outlook="passing") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"[cluster]: {without_secrets(str(error))}") from None
    with client:
        yield
