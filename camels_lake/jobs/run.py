"""`run_job`: repeated passes over the source, until no failure is left that a retry could fix."""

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
from camels_lake.ingestion.announcing import announcing_job
from camels_lake.ingestion.ingest import check_destination, finish_report
from camels_lake.ingestion.request import IngestRequest, SourceRun, make_request
from camels_lake.ingestion.source_runs import FOLDER_LABEL, requested_runs, search_failures
from camels_lake.jobs.job_file import ClusterSettings, JobFile, read_job
from camels_lake.jobs.job_pass import JobPass
from camels_lake.jobs.journal import Journal, LogStyle
from camels_lake.jobs.parts import JobPart, parse_part
from camels_lake.runtime.http import without_secrets
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.twins import pair_twins
from camels_lake.store.storage import Location, open_for_writing
from camels_lake.upkeep.report import Outcome, Report

_FIRST_PAUSE = 2.0  # seconds, doubled each time
_LONGEST_PAUSE = 120.0
_WHOLE_JOB = "The job"  # the label of a failure that stopped a whole pass
# These failures belong to no single run, so to retry one is to retry every run.
_GENERAL_FAILURES = frozenset({_WHOLE_JOB, FOLDER_LABEL})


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
    r"""Run a job file: ingest what the lake lacks, and compute the statistics that it lists.

    The call reads data and returns when the job has ended. It waits for files that are still
    being downloaded, and retries faults that may be temporary. Whatever the lake already has is
    skipped, so a job that was killed resumes when it is run again.

    Parameters
    ----------
    file
        The path of the job file, which is TOML. Relative paths in it start from its folder.
    source
        The release's folder or URL, as in `cl.ingest`. By default, the job file's `source`.
    lake
        The lake's folder or URL, as in `cl.ingest`. By default, the job file's `lake`.
    part
        The share of the runs to do: "I/N" for part I of N, counting from 0, or "slurm" to take
        both from a Slurm job array. By default, all the runs.
    dry_run
        If True, write nothing, and only estimate the bytes and files.
    log
        The style of the log on standard output: "text", "json" for JSON lines, or None for no log.
    **overrides
        Values that replace the job file's `suite`, `volume`, `set`, `run`, `snapshot`, `z`,
        `products`, `fields`, `parameters`, `length_unit` or `scratch`, given as in `cl.ingest`.

    Returns
    -------
    Report
        An `Outcome` for each stored product, and for each statistic of each box.

    Raises
    ------
    UsageError
        If the job file or an argument is wrong.
    TryLaterError
        If files are still arriving, or a fault may be temporary. Its `report` lists all outcomes.
    IngestError
        If anything else failed. Its `report` lists all outcomes.

    See Also
    --------
    ingest : Ingest once, without a job file.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("job.toml").write_text('run = "CV_0"\nz = 0\nproducts = "subfind"')
    >>> report = cl.run_job("job.toml", "CAMELS", "job-lake", log=None)
    >>> report.done[0].unit
    'IllustrisTNG L50n512 CV_0 subfind 90'
    """
    journal, report = Journal(log), Report()
    try:
        job = read_job(file, overrides | {"source": source, "lake": lake})
        _run_passes(job, parse_part(part), dry_run, journal, report)
        if report.failed:
            is_final = any(outcome.outlook == "final" for outcome in report.failed)
            error_type = IngestError if is_final else TryLaterError
            raise error_type(repr(report), report)
    except LakeError as error:
        journal.log_end(report, error)
        raise
    journal.log_end(report, None)
    return report


def _run_passes(
    job: JobFile, part: JobPart, dry_run: bool, journal: Journal, report: Report
) -> None:
    """Make passes over the job's runs, adding to `report`, with growing pauses between them.

    After the first pass, only runs with a failure worth retrying are visited: files that are still
    arriving, for up to `wait_seconds`, and temporary faults, for up to `retries` more passes.
    Failures that remain are left in `report`, not raised. A dry run makes one pass.
    """
    request, storage = _job_request(job), open_for_writing(str(job.lake))
    check_destination(storage)
    details = {"source": str(request.source), "lake": storage.location, "part": str(part)}
    journal.log_event(
        "start", "Ingesting {source} into {lake}, part {part}.".format(**details), **details
    )
    deadline, retries, pause = time.monotonic() + job.wait_seconds, job.retries, _FIRST_PAUSE
    to_retry: set[str] = {_WHOLE_JOB}
    while True:
        job_pass = JobPass(job, _job_request(job), storage, journal, dry_run)
        _merge_reports(report, _run_one_pass(job_pass, part, to_retry), to_retry)
        outlooks = {outcome.unit: outcome.outlook for outcome in report.failed}
        seconds_left = deadline - time.monotonic()
        retryable = set()
        if seconds_left > 0:
            retryable.add("arriving")
        if retries > 0:
            retryable.add("passing")
        to_retry = {label for label, outlook in outlooks.items() if outlook in retryable}
        if dry_run or not to_retry:
            break
        is_temporary = any(outlooks[label] == "passing" for label in to_retry)
        if is_temporary:
            retries -= 1
        seconds = pause if is_temporary else min(pause, seconds_left)
        journal.log_event(
            "wait", f"Trying {len(to_retry):,} again in {seconds:.0f} s.", seconds=seconds
        )
        time.sleep(seconds)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if part.total == 1:  # one part of several may rightly find nothing to do
        with _source_errors_as_usage_errors():
            finish_report(request, report)


def _job_request(job: JobFile) -> IngestRequest:
    """Return the job's `IngestRequest`. Raise if a statistic needs a product that is left out."""
    selector = job.selector()
    request = make_request(
        str(job.source),
        selector,
        products=job.products,
        fields=job.fields,
        parameters=job.parameters,
        length_unit=job.length_unit,
    )
    if job.snapshot is not None:
        selector.match_outputs(None, {})  # refuses numbers that no volume can have
    for entry in job.statistics:
        needs = entry.needs(request.products.__contains__)
        if missing := [p for p in needs if p in PRODUCTS and p not in request.products]:
            raise UsageError(f"{entry.statistic.id} needs {missing[0]}. Add that to products.")
    return replace(request, min_file_age=job.settle_seconds)


def _run_one_pass(job_pass: JobPass, part: JobPart, to_retry: set[str]) -> Report:
    """Process the part's runs once, and return the report, in which failures are recorded.

    Only the runs that the outcome labels in `to_retry` belong to are processed, or all of them if
    a label is that of the whole job or of a source folder.
    """
    report, with_twins = job_pass.report, bool(job_pass.job.statistics)
    try:
        with _source_errors_as_usage_errors():
            runs, errors, report.notes = requested_runs(job_pass.request, job_pass.storage)
        report.outcomes += search_failures(errors)
        runs = [run for run in runs if part.includes(run, with_twin=with_twins)]
        if runs := _runs_to_retry(runs, to_retry, with_twins=with_twins):
            with (
                _job_cluster(None if job_pass.dry_run else job_pass.job.cluster),
                announcing_job(job_pass.storage, [] if job_pass.dry_run else runs, report),
            ):
                job_pass.process(runs)
    except (IngestError, SourceError, StorageError) as error:
        report.outcomes.append(Outcome.failure(_WHOLE_JOB, error))
    return report


def _runs_to_retry(runs: list[SourceRun], labels: set[str], *, with_twins: bool) -> list[SourceRun]:
    """Return the runs that the given outcome labels belong to.

    The label of the whole job, or of a source folder, stands for all `runs`.
    A statistic may read both a run and its twin, so with `with_twins` either brings the other.
    """
    if labels & _GENERAL_FAILURES:
        return runs
    run_labels = set(map(_run_label, labels))
    keys = {run.key for run in runs if run.label() in run_labels}
    if with_twins:
        twins = pair_twins({run.key: run.set for run in runs})
        keys |= {run for run, candidates in twins.items() if keys.intersection(candidates[:1])}
        keys |= {twin for run in keys for twin in twins.get(run, [])[:1]}
    return [run for run in runs if run.key in keys]


def _run_label(label: str) -> str:
    """Return the "suite volume run" with which an outcome's label starts."""
    return " ".join(label.split()[:3])


def _merge_reports(report: Report, latest: Report, to_retry: set[str]) -> None:
    """Add the latest pass's outcomes and notes to the job's `report`, in place.

    Earlier failures of the runs that were retried are removed. What an earlier pass did is not
    listed a second time as "unchanged" or "cached".
    """
    retried = {*map(_run_label, to_retry), FOLDER_LABEL}
    retried |= {_run_label(outcome.unit) for outcome in latest.outcomes}
    retried_all = bool(to_retry & _GENERAL_FAILURES)
    earlier = [
        outcome
        for outcome in report.outcomes
        if outcome.action != "failed" or not (retried_all or _run_label(outcome.unit) in retried)
    ]
    earlier_labels = {outcome.unit for outcome in earlier}
    no_work = "unchanged", "cached"
    report.outcomes = earlier + [
        o for o in latest.outcomes if o.action not in no_work or o.unit not in earlier_labels
    ]
    report.notes += latest.notes
    report.scratch_bytes = latest.scratch_bytes


@contextmanager
def _source_errors_as_usage_errors() -> Iterator[None]:
    """Turn a `SourceError` that no retry can fix into a `UsageError`.

    If the source lacks the selection altogether, the job names the wrong source or selection.
    """
    try:
        yield
    except SourceError as error:
        if outlook_of(error) == "final":
            raise UsageError(str(error)) from error
        raise


@contextmanager
def _job_cluster(settings: ClusterSettings | None) -> Iterator[None]:
    """Connect to or start the job's Dask cluster for the duration of the block, if it has one."""
    if settings is None:
        yield
        return
    from distributed import Client

    from camels_lake.execution.cluster import cluster

    address = without_secrets(settings.address or "")
    try:
        client = Client(settings.address) if address else cluster(**settings.options)
    except OSError as error:
        raise StorageError(f"No scheduler answers at {address}.", outlook="passing") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"[cluster]: {without_secrets(str(error))}") from None
    with client:
        yield
