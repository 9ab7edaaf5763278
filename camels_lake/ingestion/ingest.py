"""`ingest`: converting a copy of the release into a lake."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from camels_lake.box.catalogs.source_columns import SUBFIND_NAMES
from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    IngestError,
    ResourceError,
    SourceError,
    UsageError,
    listing,
    refusing_unknown_options,
    unknown_name,
)
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.announcing import announce_request, announce_suites, announcing
from camels_lake.ingestion.membership import plan_membership, update_membership
from camels_lake.ingestion.planning.disk_space import describe_shortage, peak_scratch_bytes
from camels_lake.ingestion.planning.plan import Conversion, RunPlan, RunState, plan_run
from camels_lake.ingestion.planning.run_parameters import ParameterTables
from camels_lake.ingestion.publish import convert_and_commit, group_aliases, scratch_folder
from camels_lake.ingestion.request import (
    IngestRequest,
    SourceRun,
    make_request,
)
from camels_lake.ingestion.source_runs import nothing_found_error, requested_runs, search_failures
from camels_lake.results.dependencies import BoxKey
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.fields import FIELD_PRESETS, FIELDS, SPELLINGS
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.selector import Selector
from camels_lake.store.log import CommitLog
from camels_lake.store.marker import read_marker
from camels_lake.store.storage import Folder, Location, Storage, open_for_writing
from camels_lake.upkeep.report import Outcome, Report


@fill_docstring
@refusing_unknown_options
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
    length_unit: str | None = None,
    scratch: Location | None = None,
    restore: bool = True,
    dry_run: bool = False,
    progress: bool = True,
) -> Report:
    """Convert the products under `source` that the lake lacks, and report what was done.

    The call reads data and returns when all is converted. Work runs on the active Dask client, or
    else on this machine's cores. The N-body twins of the selected runs are ingested with them. Each
    stored product (one product of one run, at one output) appears whole or not at all, so an
    ingestion that was killed resumes when it is run again.

    For a folder outside the release's layout, `suite`, `volume`, `set` and `run` give it its names.

    Parameters
    ----------
    source
        The release's root, or any folder or file below it, on disk or at an `https://` URL. It is
        only read.
    lake
        The lake to make or add to: a folder or an `s3://` URL.
    {selector.OPTIONS}
    {selector.PRODUCTS}
    fields
        The fields to store. By default, all; more can be added later. Particle fields, such as
        "Velocities", or "mass" for what matter spectra need, restrict only snapshots. Fields of
        halos and subhalos, such as "Group_M_Crit200", restrict only Subfind catalogs, and if there
        are no others, `products` defaults to "subfind". The name of a derived field or of a map
        brings the fields that it is made from.
    parameters
        Paths of parameter tables to prefer to those in the source.
    {selector.LENGTH_UNIT}
    {selector.SCRATCH}
    restore
        Whether to bring back data that `cl.drop_particles` freed. If False, dropped data is
        ingested only if its source has changed or more fields are asked for.
    dry_run
        If True, write nothing, and only estimate the bytes and files.
    progress
        Whether to show progress bars.

    Returns
    -------
    Report
        An `Outcome` for each stored product, and notes on whatever was left out.

    Raises
    ------
    IngestError
        If some products fail. The rest are finished first, and its `report` lists them all.
    SourceError
        If the source has nothing in the selection.
    ResourceError
        If the estimated size exceeds the free disk space. Nothing is written then.

    See Also
    --------
    run_job : Ingest unattended, from a job file.
    verify : Check a lake against its checksums and its source.

    Examples
    --------
    >>> report = cl.ingest("CAMELS", "lake", run="CV_0", z=0, products="subfind", progress=False)
    >>> for outcome in report.done:
    ...     print(outcome.unit, outcome.action)
    IllustrisTNG L50n512 CV_0 subfind 90 ingested
    IllustrisTNG_DM L50n512 CV_0 subfind 90 ingested
    """
    selector = Selector(suite, volume, set, run, snapshot, z)
    request = make_request(
        source,
        selector,
        products=products,
        fields=fields,
        parameters=parameters,
        length_unit=length_unit,
    )
    request = replace(request, restore=restore)
    storage = open_for_writing(lake)
    check_destination(storage)
    runs, errors, notes = requested_runs(request, storage)
    report = Report(search_failures(errors), notes)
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
    """Plan, convert and commit what the request selects of the given runs.

    Outcomes and notes are added to `report`, which must not yet contain those of other runs. The
    boxes' halo membership is updated too, and the lake is created if need be. Too little disk space
    raises `ResourceError` before anything is written. With `dry_run`, nothing is written, and
    `report` gets estimates instead.
    """
    announce_suites(storage, (run.key for run in runs))
    with announcing(storage, "ingest", report):
        _plan_and_ingest(request, runs, storage, report, scratch, dry_run, progress)


def _plan_and_ingest(
    request: IngestRequest,
    runs: list[SourceRun],
    storage: Storage,
    report: Report,
    scratch: Location | None,
    dry_run: bool,
    progress: bool,
) -> None:
    """Do the work of `ingest_runs`. Except in a dry run, tell the dashboard what to expect."""
    log = CommitLog.find(storage)
    request = replace(request, trust_file_names=dry_run and request.filesystem.is_remote)
    wanted_runs = [] if dry_run else runs
    announce_request(storage, wanted_runs)
    plans = _plan_runs(request, runs, storage, log, report, progress)
    planned = [pair for plan in plans for pair in plan.conversions]
    outcomes = chain(report.outcomes, (estimate for _, estimate in planned))
    announce_request(storage, wanted_runs, (outcome.unit for outcome in outcomes))
    conversions = [conversion for conversion, _ in planned]
    boxes = {box for plan in plans for box in plan.membership_boxes}
    estimates = _estimate_outcomes(log, planned, boxes) if dry_run or conversions else []
    bytes_written = sum(estimate.bytes_written for estimate in estimates)
    folder, scratch_bytes = scratch_folder(storage, scratch), peak_scratch_bytes(plans)
    shortage = describe_shortage(storage, bytes_written, folder, scratch_bytes)
    if dry_run:
        report.outcomes += estimates
        report.scratch_bytes = scratch_bytes
        if shortage:
            report.notes.append(shortage)
    elif shortage:
        raise ResourceError(shortage)
    elif log or conversions:
        log = log or CommitLog.create(storage)
        log.restore_last_entry()
        log.update_listing()
        for plan in plans:
            if plan.relabelled:
                log.commit(plan.relabelled)
        sizes = {estimate.unit: estimate.bytes_read for _, estimate in planned}
        convert_and_commit(conversions, log, folder, report, progress, sizes)
        update_membership(log, boxes, report, progress)


def _estimate_outcomes(
    log: CommitLog | None, planned: list[tuple[Conversion, Outcome]], boxes: Iterable[BoxKey]
) -> list[Outcome]:
    """Return the expected outcomes of the planned conversions, and of the boxes' membership.

    A run whose files are links to another run's is counted as reading and writing nothing.
    """
    estimates = {conversion.label: estimate for conversion, estimate in planned}
    for _, *aliases in group_aliases([conversion for conversion, _ in planned]):
        estimates |= {alias.label: alias.outcome("planned") for alias in aliases}
    return [*estimates.values(), *plan_membership(log, boxes, planned)]


def finish_report(request: IngestRequest, report: Report) -> None:
    """Add a note to `report` for each product that was requested by name but not found.

    Raises `SourceError` if the report has no outcomes at all.
    """
    if not report.outcomes:
        raise nothing_found_error(request, report.notes[0] if report.notes else "")
    if request.products != tuple(PRODUCTS):
        reported = {outcome.product for outcome in report.outcomes}
        report.notes += [
            f"No {name} was found." for name in request.products if name not in reported
        ]


def check_destination(storage: Storage) -> None:
    """Raise `UsageError` unless the destination is a lake, is empty, or does not exist yet.

    A mistyped or swapped argument must not scatter a lake among somebody's files.
    """
    if read_marker(storage):
        return
    if not isinstance(storage, Folder):
        # Ignore empty objects, which is how an S3 console makes a folder.
        names = [entry.key for entry in islice(storage.entries(""), 4) if entry.size]
    elif storage.root.is_dir():
        names = [path.name for path in storage.root.iterdir() if path.name != "lost+found"]
    elif storage.root.exists():
        raise UsageError(f"{storage.root} is a file, so it cannot be a lake.")
    else:
        return
    names = [name for name in names if not name.startswith(".")]
    # Look for the marker again, since another writer may have just started the lake.
    if names and not read_marker(storage):
        raise UsageError(
            f"{storage.location} is neither a lake nor empty (it holds "
            f"{listing(sorted(names), 4)}). The source comes first and the lake second."
        )


def _run_states(
    runs: list[SourceRun], request: IngestRequest, log: CommitLog | None, report: Report
) -> Iterator[RunState]:
    """Yield each run's `RunState`: its parameters, and what the lake stores of it.

    A faulty table of the user's raises `SourceError`. A faulty one of the source's skips the run,
    and adds a failure to `report`.
    """
    tables = ParameterTables(request.parameter_tables, request.filesystem)
    for run in runs:
        tables.check_user_tables(run)
        contents = log.run_contents(run.key) if log and run.key in log.runs else None
        try:
            row, table = tables.find_run_row(run, contents.run if contents else None)
        except SourceError as error:
            report.outcomes.append(Outcome.failure(run.label(), error))
        else:
            yield RunState(run, row, table, contents)


def _plan_runs(
    request: IngestRequest,
    runs: list[SourceRun],
    storage: Storage,
    log: CommitLog | None,
    report: Report,
    progress: bool,
) -> list[RunPlan]:
    """Plan the runs in parallel, and return their plans in order.

    What needs no conversion, such as unchanged products and unusable files, is added to `report`.
    So are the notes, and the failure of a run that cannot be planned; only a `UsageError` is
    raised.
    """
    states = list(_run_states(runs, request, log, report))
    work = functools.partial(plan_run, request=request, storage=storage)
    plan_by_run = {}
    for state, plan in run_each(
        work,
        states,
        name="plan-run",
        label="Planning",
        progress=progress,
        at_once=request.filesystem.connections,
    ):
        if isinstance(plan, UsageError):
            raise plan
        if isinstance(plan, Exception):
            plan = RunPlan(outcomes=[Outcome.failure(state.source.label(), plan)])
        plan_by_run[state.source.key] = plan
    plans = [plan_by_run[state.source.key] for state in states]
    report.outcomes += [outcome for plan in plans for outcome in plan.outcomes]
    report.notes += [note for plan in plans for note in plan.notes]
    states_with_data = [
        state
        for state, plan in zip(states, plans, strict=True)
        if plan.conversions or plan.outcomes
    ]
    report.notes += _absent_field_notes(request, plans) + _missing_parameter_notes(states_with_data)
    return plans


def _absent_field_notes(request: IngestRequest, plans: list[RunPlan]) -> list[str]:
    """Return a list with a note on the requested fields that no snapshot has, or else [].

    Raises `UsageError` if such a name is not a known field either.
    """
    source_fields = {name for plan in plans for name in plan.fields_seen}
    # The masses of an N-body run are in its header, and one spelling of a field is enough.
    spellings = ({item.field for item in items} for items in SPELLINGS.values())
    optional = {"Masses", *BUILT_IN_FIELDS}
    for names in spellings:
        if names & source_fields:
            optional |= names
    absent = sorted((request.fields or frozenset()) - source_fields - optional)
    if misspelt := [name for name in absent if name not in FIELDS]:
        known = [*FIELD_PRESETS, *sorted(source_fields or FIELDS), *SUBFIND_NAMES]
        raise UsageError(unknown_name("field", misspelt[0], known))
    return [f"The source has no {listing(absent)}."] if absent and source_fields else []


def _missing_parameter_notes(states: list[RunState]) -> list[str]:
    """Return a note that lists the runs for which no parameter table has a row, if any."""
    without_row = (s for s in states if not s.row and not (s.contents and s.contents.run.table_row))
    names = dict.fromkeys(state.source.name for state in without_row)
    note = (
        f"No parameter table has {listing(names)}: parameters that the headers lack are NaN. "
        "Run again with --parameters to add them."
    )
    return [note] if names else []
