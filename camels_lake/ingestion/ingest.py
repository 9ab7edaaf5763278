"""`ingest`: from a copy of the release to a lake."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.errors import (
    IngestError,
    ResourceError,
    SourceError,
    UsageError,
    listing,
    unknown_name,
)
from camels_lake.execution.dashboard_events import announce_failure, announce_lake
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.membership import plan_membership, update_membership
from camels_lake.ingestion.planning.disk_space import describe_shortage, peak_scratch_bytes
from camels_lake.ingestion.planning.plan import RunPlan, RunState, plan_run
from camels_lake.ingestion.planning.run_parameters import ParameterTables
from camels_lake.ingestion.publish import convert_and_commit, group_aliases, scratch_folder
from camels_lake.ingestion.request import (
    IngestRequest,
    SourceRun,
    make_request,
    nothing_found_error,
    requested_runs,
)
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.fields import FIELD_PRESETS, FIELDS, SPELLINGS
from camels_lake.schema.products import PRODUCTS
from camels_lake.store.log import CommitLog
from camels_lake.store.marker import read_marker
from camels_lake.store.storage import Folder, Location, Storage, open_for_writing
from camels_lake.upkeep.report import Outcome, Report


def ingest(
    source: Location,
    lake: Location,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
    products: str | Iterable[str] | None = None,
    fields: str | Iterable[str] | None = None,
    parameters: Location | Iterable[Location] = (),
    scratch: Location | None = None,
    restore: bool = True,
    dry_run: bool = False,
    progress: bool = True,
) -> Report:
    """Convert the products under `source` that the lake lacks, and report what was done.

    `source` is the release's root or any folder below it, on disk or at an `https://` URL, and is
    only read. `lake` is a folder or an `s3://` URL. `suite`, `volume`, `set`, `run`, `snapshot` and
    `z` choose as in `Lake.sel`; N-body twins come along. For a folder outside the release's layout,
    the first four name it.

    `products` is any of snapshot, subfind, rockstar, sublink, sublink_gal, consistent_trees, sfr,
    pk and cmd; by default, all that are found. `fields` chooses among the particles' fields: it
    takes names, or "mass" for just what matter spectra need; more can be added later.
    The name of a derived field or of a map brings what it is made from.
    `parameters` names tables to prefer to those in the source tree. `scratch` is a folder on disk
    for downloads and for sorting large boxes. `dry_run` only estimates bytes and files. Dropped
    data is brought back; without `restore`, only if its source has changed or more fields are asked
    for.

    Each unit appears whole or not at all, so a killed job resumes when it is run again.
    If some fail, the rest are finished and `IngestError` is raised, with the report.
    """
    words = suite, volume, set, run, snapshot, z
    request = make_request(source, *words, products=products, fields=fields, parameters=parameters)
    request = replace(request, restore=restore)
    storage = open_for_writing(lake)
    check_destination(storage)
    runs, errors, notes = requested_runs(request)
    report = Report([Outcome.failure("A folder", error) for error in errors], notes)
    ingest_runs(request, runs, storage, report, scratch=scratch, dry_run=dry_run, progress=progress)
    finish_report(request, report)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def ingest_runs(
    request: IngestRequest,
    runs: list[SourceRun],
    storage: Storage,
    report: Report,
    *,
    scratch: Location | None,
    dry_run: bool,
    progress: bool,
) -> None:
    """Bring some of a request's runs up to date, adding to a report that is theirs alone."""
    log, request = (
        CommitLog.find(storage),
        replace(request, trust_file_names=dry_run and bool(request.remote)),
    )
    plans = _plan_runs(request, runs, storage, log, report, progress)
    for failure in report.failed:
        announce_failure("plan-run", failure.unit, failure.message)
    jobs = [job for plan in plans for job, _ in plan.conversions]
    estimates = {job.label: estimate for plan in plans for job, estimate in plan.conversions}
    for _, *aliases in group_aliases(jobs):
        estimates |= {alias.label: alias.outcome("planned") for alias in aliases}
    places = {place for plan in plans for place in plan.membership_boxes}
    if dry_run or jobs:
        coming = plan_membership(log, places, (pair for plan in plans for pair in plan.conversions))
        estimates |= {outcome.unit: outcome for outcome in coming}
    folder, held = scratch_folder(storage, scratch), peak_scratch_bytes(plans)
    too_large = describe_shortage(
        storage, sum(each.bytes_written for each in estimates.values()), folder, held
    )
    if dry_run:
        report.outcomes += estimates.values()
        report.scratch_bytes = held
        report.notes += [too_large] if too_large else []
    elif too_large:
        raise ResourceError(too_large)
    elif log or jobs:
        log = log or CommitLog.create(storage)
        log.restore_last_entry()
        for plan in plans:
            if plan.relabelled:
                log.commit(plan.relabelled)
        convert_and_commit(jobs, log, folder, report, progress)
        update_membership(log, places, report, progress)


def finish_report(request: IngestRequest, report: Report) -> None:
    """Refuse a request that found nothing, and note the named products that were not found."""
    if not report.outcomes:
        raise nothing_found_error(request, report.notes[0] if report.notes else "")
    if request.products != tuple(PRODUCTS):
        seen = {outcome.product for outcome in report.outcomes}
        report.notes += [f"No {name} was found." for name in request.products if name not in seen]


def check_destination(storage: Storage) -> None:
    """A mistyped or swapped argument must not scatter a lake among somebody's files."""
    if read_marker(storage):
        return
    if not isinstance(storage, Folder):
        # A console makes a folder as an empty object.
        names = [entry.key for entry in islice(storage.entries(""), 4) if entry.size]
    elif storage.root.is_dir():
        names = [path.name for path in storage.root.iterdir() if path.name != "lost+found"]
    elif storage.root.exists():
        raise UsageError(f"{storage.root} is a file, so it cannot be a lake.")
    else:
        return
    # Asked again, since another writer may have just started the lake.
    if (names := [name for name in names if name[0] != "."]) and not read_marker(storage):
        raise UsageError(
            f"{storage.location} is neither a lake nor empty (it holds "
            f"{listing(sorted(names), 4)}). The source comes first and the lake second."
        )


def _run_states(
    runs: list[SourceRun], request: IngestRequest, log: CommitLog | None, report: Report
) -> Iterator[RunState]:
    tables = ParameterTables(request.parameter_tables, request.remote)
    for run in runs:
        tables.check_user_tables(run)
        held = log.run_contents(run.key) if log and run.key in log.runs else None
        try:
            row, table = tables.find_run_row(run, held.run if held else None)
        except SourceError as error:
            report.outcomes.append(Outcome.failure(run.label(), error))
        else:
            yield RunState(run, row, table, held)


def _plan_runs(
    request: IngestRequest,
    runs: list[SourceRun],
    storage: Storage,
    log: CommitLog | None,
    report: Report,
    progress: bool,
) -> list[RunPlan]:
    for suite, volume in {run.key[:2] for run in runs}:
        announce_lake(storage.location, suite, volume)
    known = list(_run_states(runs, request, log, report))
    work = functools.partial(plan_run, request=request, storage=storage)
    planned = {}
    for situation, plan in run_each(
        work,
        known,
        name="plan-run",
        label="Planning",
        progress=progress,
        at_once=request.max_connections,
    ):
        if isinstance(plan, UsageError):
            raise plan
        if isinstance(plan, Exception):
            plan = RunPlan(outcomes=[Outcome.failure(situation.source.label(), plan)])
        planned[situation.source.key] = plan
    plans = [planned[situation.source.key] for situation in known]
    report.outcomes += [outcome for plan in plans for outcome in plan.outcomes]
    report.notes += [note for plan in plans for note in plan.notes]
    busy = [s for s, plan in zip(known, plans, strict=True) if plan.conversions or plan.outcomes]
    report.notes += _absent_field_notes(request, plans) + _missing_parameter_notes(busy)
    return plans


def _absent_field_notes(request: IngestRequest, plans: list[RunPlan]) -> list[str]:
    seen = {name for plan in plans for name in plan.fields_seen}
    # The masses of an N-body run are in its header, and one spelling of a field is enough.
    spellings = ({item.field for item in items} for items in SPELLINGS.values())
    optional = {"Masses", *BUILT_IN_FIELDS}.union(*(names for names in spellings if names & seen))
    absent = sorted((request.fields or frozenset()) - seen - optional)
    if misspelt := [name for name in absent if name not in FIELDS]:
        raise UsageError(
            unknown_name("field", misspelt[0], [*FIELD_PRESETS, *sorted(seen or FIELDS)])
        )
    return [f"The source has no {listing(absent)}."] if absent and seen else []


def _missing_parameter_notes(situations: list[RunState]) -> list[str]:
    bare = (s for s in situations if not s.row and not (s.contents and s.contents.run.table_row))
    names = dict.fromkeys(situation.source.name for situation in bare)
    note = (
        f"No parameter table has {listing(names)}: parameters that the headers lack are NaN. "
        "Run again with --parameters to add them."
    )
    return [note] if names else []
