"""`verify`: checking a lake's checksums and, given the source, comparing with it and repairing.

The checks themselves are in `upkeep/`. This module finds each product's source files, and converts
the damaged products again.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    DamagedLakeError,
    IngestError,
    LakeError,
    MissingDataError,
    SourceError,
    UsageError,
    message_of,
    refusing_unknown_options,
)
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.announcing import announce_suites, announcing
from camels_lake.ingestion.conversion.packed_tables import table_memory_needed
from camels_lake.ingestion.conversion.stored_parts import shared_parts
from camels_lake.ingestion.conversion.whole_box_checks import (
    check_particles_fill_box,
    check_total_mass,
)
from camels_lake.ingestion.membership import repair_membership
from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.ingestion.planning.scan import UnusableFiles, scan_run
from camels_lake.ingestion.publish import convert_and_commit, scratch_folder
from camels_lake.ingestion.request import IngestRequest, SourceRun, make_request
from camels_lake.ingestion.source_runs import requested_runs
from camels_lake.results.dependencies import BoxKey
from camels_lake.runtime.memory import memory
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice
from camels_lake.schema.products import MEMBERS, WHOLE_RUN
from camels_lake.schema.selector import Selector
from camels_lake.sources.products.snapshot import read_snapshot
from camels_lake.sources.readers import fetch_files, read_tables
from camels_lake.sources.reorder import reorder_memory_needed
from camels_lake.store.freed_columns import without_freed_columns
from camels_lake.store.log import CommitLog, ProductKey, RunKey
from camels_lake.store.manifest import SnapshotManifest, TableManifest, read_any_manifest
from camels_lake.store.storage import Location, Storage, open_for_writing, open_storage
from camels_lake.store.stored_products import (
    Run,
    RunContents,
    StoredProduct,
    data_folder_path,
    product_label,
)
from camels_lake.upkeep.compare import snapshot_differences, table_differences
from camels_lake.upkeep.listing_checks import verify_listing
from camels_lake.upkeep.report import Action, Outcome, Report
from camels_lake.upkeep.selecting import select_stored_products
from camels_lake.upkeep.tag_repair import restore_tagged_files
from camels_lake.upkeep.verify import (
    find_damage,
    tagged_outcomes,
    tagged_versions,
    verify_kept_results,
    verify_tagged_results,
)

_ProductAndOutput = tuple[str, int | None]  # a product's name and a snapshot number


@dataclass(frozen=True)
class _ProductCheck:
    """One stored product to verify, with its source if one was given and has it."""

    run: Run
    product: str
    stored: StoredProduct
    source: Conversion | UnusableFiles | None  # a conversion that would write it anew

    @property
    def key(self) -> ProductKey:
        """The run, product and snapshot number under which the commit log lists it."""
        return self.run.key, self.product, self.stored.snapshot

    @property
    def box_key(self) -> BoxKey:
        """The run and snapshot number of the product's box."""
        return self.run.key, self.stored.snapshot

    @property
    def label(self) -> str:
        """The name of the product in reports."""
        return product_label(self.run.key, self.stored.snapshot, self.product)


@fill_docstring
@refusing_unknown_options
def verify(
    lake: Location,
    source: Location | None = None,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
    products: str | Iterable[str] | None = None,
    length_unit: str | None = None,
    repair: bool = False,
    scratch: Location | None = None,
    progress: bool = True,
) -> Report:
    """Check a lake's data against its checksums and, if one is given, against its source.

    The call reads every byte of the selected products, of the results that their boxes keep, and of
    the commit log. The N-body twins of the selected runs are checked too, and so are the earlier
    versions that tags keep.

    Parameters
    ----------
    lake
        The lake's folder or URL.
    source
        The release's folder or URL, as in `cl.ingest`. If it is given, every value is also compared
        with it, bit for bit. By default, only checksums are checked.
    {selector.OPTIONS}
    {selector.PRODUCTS}
    {selector.LENGTH_UNIT}
    repair
        If True, convert the products that fail again. This needs `source`.
    {selector.SCRATCH}
    progress
        Whether to show progress bars.

    Returns
    -------
    Report
        An `Outcome` for each stored product, whose action is "verified" or "repaired".

    Raises
    ------
    IngestError
        If any failure remains. Its `report` lists them all.
    MissingDataError
        If the lake has nothing in the selection.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "new-lake", run="CV_0", z=0, products="subfind", progress=False)
    >>> cl.verify("new-lake", "CAMELS", progress=False)
    Subfind catalogs: 2 verified.
    """
    if repair and source is None:
        raise UsageError("Repairing needs the source.")
    log = CommitLog.open(open_for_writing(lake) if repair else open_storage(lake))
    selector = Selector(suite, volume, set, run, snapshot, z)
    request = make_request(source or ".", selector, products=products, length_unit=length_unit)
    report = Report([Outcome("The log", "failed", problem) for problem in log.find_problems()])
    source_runs = [] if source is None else requested_runs(request, log.storage)[0]
    checks = list(_plan_checks(log, request, source_runs))
    if not checks:
        raise MissingDataError(f"{log.storage.location} has nothing in this selection.")
    if source is not None:
        report.notes += _absent_source_notes(checks, request)
    folder = scratch_folder(log.storage, scratch, writing=repair)
    announce_suites(log.storage, (check.run.key for check in checks))
    with announcing(log.storage, "verify", report):
        _run_checks(checks, log, request, folder, report, repair=repair, progress=progress)
    if report.failed:
        raise IngestError(repr(report), report)
    return report


def _run_checks(
    checks: list[_ProductCheck],
    log: CommitLog,
    request: IngestRequest,
    folder: Path,
    report: Report,
    *,
    repair: bool,
    progress: bool,
) -> None:
    """Verify the products, `repair` the damaged ones if asked, and add the outcomes to `report`.

    `folder` is for scratch files.
    """
    to_convert, damaged_memberships = [], []
    for check, problems in run_each(
        functools.partial(_find_problems, storage=log.storage, scratch=folder),
        checks,
        name="verify-product",
        label="Verifying",
        size=lambda check: 0 if check.stored.dropped else check.stored.bytes,
        progress=progress,
        at_once=request.filesystem.connections,
    ):
        if isinstance(problems, Exception):
            problems = [message_of(problems)]
        if problems and _was_superseded(check, log):
            report.notes.append(f"{check.label} changed while it was verified. Verify it again.")
        elif problems and repair and isinstance(check.source, Conversion):
            to_convert.append(check.source)
        elif problems and repair and check.product == MEMBERS:
            damaged_memberships.append(check.box_key)
        else:
            action: Action = "failed" if problems else "verified"
            message = " ".join(problems)
            report.outcomes.append(Outcome(check.label, action, message, product=check.product))
    if to_convert:
        convert_and_commit(to_convert, log, folder, report, progress)
    if repair:
        boxes = {check.box_key for check in checks}
        repair_membership(log, boxes, damaged_memberships, report, progress)
    keys = [check.key for check in checks]
    verify_kept_results(log, keys, report)
    verify_listing(log, keys, report, repair=repair)
    _verify_tags(log, keys, folder, report, repair=repair, progress=progress)


def _verify_tags(
    log: CommitLog,
    keys: list[ProductKey],
    folder: Path,
    report: Report,
    *,
    repair: bool,
    progress: bool,
) -> None:
    """Check the checksums of the versions of some products that only tags still have.

    The source has only the present version, so these are not compared with it. With `repair`,
    damaged files are restored from the present version wherever that has the same values.
    """
    checks, names = {}, defaultdict(list)
    for tag, key, stored in tagged_versions(log, keys):
        checks[key, stored.version] = _ProductCheck(log.runs[key[0]], key[1], stored, None)
        names[key, stored.version].append(tag.name)
    for check, problems in run_each(
        functools.partial(_find_problems, storage=log.storage, scratch=folder),
        list(checks.values()),
        name="verify-tagged",
        label="Verifying tags",
        size=lambda check: check.stored.bytes,
        progress=progress and bool(checks),
    ):
        if isinstance(problems, Exception):
            problems = [message_of(problems)]
        tags = names[check.key, check.stored.version]
        action: Action = "verified"
        if problems and repair:
            with suppress(DamagedLakeError):
                restore_tagged_files(log, check.key, check.stored)
                problems, action = _find_problems(check, log.storage, folder), "repaired"
        report.outcomes += tagged_outcomes(log, check.label, check.product, tags, problems, action)
    verify_tagged_results(log, keys, report)


def _absent_source_notes(checks: list[_ProductCheck], request: IngestRequest) -> list[str]:
    """Return a list with a note if the source lacks some of the products, or else [].

    Raises `SourceError` if it lacks them all. Halo membership, which has no source, is not counted.
    """
    in_source = [check.source is not None for check in checks if check.product != MEMBERS]
    if all(in_source):
        return []
    if not any(in_source):
        raise SourceError(f"None of the chosen products is under {request.source}.")
    absent = in_source.count(False)
    return [f"{absent:,} products are not in the source: only checksums were checked."]


def _was_superseded(check: _ProductCheck, log: CommitLog) -> bool:
    """Return whether a product was replaced or dropped while it was being checked.

    Its files may then have been removed, which is not damage.
    """
    with suppress(LakeError):
        log.catch_up()
    current = log.stored_product(*check.key)
    return current is not None and current.version != check.stored.version


def _plan_checks(
    log: CommitLog, request: IngestRequest, source_runs: list[SourceRun]
) -> Iterator[_ProductCheck]:
    """Yield a check for each selected stored product, with its source files where there are any."""
    source_by_key = {run.key: run for run in source_runs}
    selected = select_stored_products(log, request.selector, request.products)
    by_run: dict[RunKey, dict[_ProductAndOutput, StoredProduct]] = defaultdict(dict)
    for (run, product, number), stored in selected.items():
        by_run[run][product, number] = stored
    for run, stored_products in by_run.items():
        contents, sources = log.run_contents(run), {}
        if run in source_by_key:
            sources = _find_in_source(
                source_by_key[run], contents, stored_products, request, log.storage
            )
        for key, stored in stored_products.items():
            yield _ProductCheck(contents.run, key[0], stored, sources.get(key))


def _find_in_source(
    run: SourceRun,
    contents: RunContents,
    stored_products: dict[_ProductAndOutput, StoredProduct],
    request: IngestRequest,
    lake: Storage,
) -> dict[_ProductAndOutput, Conversion | UnusableFiles]:
    """Scan a run's source files, and return what there is by (product, snapshot number).

    Each value is a `Conversion` that would write the product anew, or the `UnusableFiles` that say
    why it cannot. If the scan itself fails, every stored product but membership gets that error.
    """
    if request.selector.names_redshifts:  # The source may have other sets than the lake.
        numbers = sorted({stored.snapshot for stored in stored_products.values()} - {WHOLE_RUN})
        request = replace(request, selector=Selector(snapshot=numbers or None))
    try:
        scans, timeline = scan_run(run, contents, request, lake)
    except SourceError as error:
        return {
            (product, number): UnusableFiles(number, None, error)
            for product, number in stored_products
            if product != MEMBERS
        }
    sources: dict[_ProductAndOutput, Conversion | UnusableFiles] = {}
    for product, scan in scans.items():
        sources |= {(product, item.number): item for item in scan.unusable}
        for number, item in scan.usable.items():
            sources[product, number] = Conversion(
                run=contents.run,
                product=product,
                snapshot=number,
                files=item.files,
                signature=item.signature,
                fields=None,
                columns=frozenset(),  # none beyond those that are stored
                previous=stored_products.get((product, number)),
                timeline=timeline,
                redo=True,
            )
    return sources


def _find_problems(check: _ProductCheck, storage: Storage, scratch: Path) -> list[str]:
    """Verify one stored product, and return a sentence for each fault.

    Of a dropped product, only the manifest is checked. One that is damaged is not compared with
    its source.
    """
    stored, source = check.stored, check.source
    prefix = data_folder_path(check.run, stored.snapshot, stored.folder_id, check.product)
    manifest = read_any_manifest(storage, prefix, check.product)
    if stored.dropped:
        return []
    problems = list(find_damage(storage, manifest))
    if isinstance(source, UnusableFiles):
        problems.append(str(source.error))
    elif source and not problems:
        choice = ALL_COLUMNS if stored.complete else ColumnChoice(manifest.columns)
        with fetch_files(check.product, source.files, choice, scratch) as files:
            local = replace(source, files=files)
            differences = _source_differences(local, storage, manifest, scratch)
        problems += [f"{source.files.paths[0]}: {difference}." for difference in differences]
    return problems


def _source_differences(
    conversion: Conversion,
    storage: Storage,
    manifest: SnapshotManifest | TableManifest,
    scratch: Path,
) -> list[str]:
    """Read a conversion's source files, and return how the stored product differs from them."""
    purpose = f"Verifying {conversion.label}"
    choice = ColumnChoice(manifest.columns)
    if isinstance(manifest, TableManifest):
        with memory.reserve(table_memory_needed(conversion, choice), purpose):
            tables = read_tables(conversion.product, conversion.files, choice)
            return list(table_differences(*shared_parts(conversion.product, manifest, tables)))
    snapshot, manifest = read_snapshot(conversion.files, choice), without_freed_columns(manifest)
    # An earlier release may have stored a snapshot that ingestion now refuses.
    assert conversion.previous is not None
    check_particles_fill_box(conversion.files.paths[0], storage, manifest)
    check_total_mass(conversion.files.paths[0], manifest.header, sum(conversion.previous.mass))
    with memory.reserve(max(map(reorder_memory_needed, snapshot.tables.values())), purpose):
        return list(snapshot_differences(storage, manifest, snapshot, scratch))
