"""Placing a run's files in time, and picking those that were asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from camels_lake.errors import MissingDataError, SourceError, listing
from camels_lake.ingestion.planning.remote_scan import probe_remote, remote_candidates
from camels_lake.ingestion.planning.timeline import OutputTime, Timeline
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.choices import select_snapshots
from camels_lake.schema.header import TableHeader
from camels_lake.schema.outputs import SCALE_FACTORS, nearest_output
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, PRODUCTS, SNAPSHOT, WHOLE_RUN
from camels_lake.schema.suites import is_release_volume
from camels_lake.sources.files import FileSet
from camels_lake.sources.partial_downloads import (
    DownloadLeftovers,
    check_not_recently_modified,
    flag_if_still_arriving,
)
from camels_lake.sources.products.snapshot import (
    SourceSnapshot,
    find_snapshots,
    read_scale_factor,
    read_snapshot,
)
from camels_lake.sources.web.downloads import RemoteFileSet
from camels_lake.store.stored_products import RunContents, StoredProduct


@dataclass(frozen=True)
class SourceFiles:
    """A unit's files, placed in time."""

    files: FileSet
    signature: str
    number: int
    a: float
    sample: SourceSnapshot | TableHeader | None  # None if the lake has converted these very files
    rows: tuple[int, ...] = ()  # as far as a header tells

    @property
    def box_size(self) -> float:
        """Of the box in comoving Mpc/h, if these are new files and their header states it."""
        sample = self.sample
        return (
            sample.header if isinstance(sample, SourceSnapshot) else sample or TableHeader()
        ).size


@dataclass(frozen=True)
class UnusableFiles:
    number: int | None  # that of the file's name, if its time is unknown
    a: float | None
    error: SourceError


@dataclass
class ScanResult:
    usable: dict[int, SourceFiles] = field(default_factory=dict)
    unusable: list[UnusableFiles] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def scan_run(
    run: SourceRun, held: RunContents | None, request: IngestRequest
) -> tuple[dict[str, ScanResult], Timeline]:
    """The requested units of each product of a run, given what the lake has of it."""
    timeline, located = Timeline(is_release_volume(run.volume)), {}
    last = max(list(PRODUCTS).index(product) for product in request.products)
    for product in list(PRODUCTS)[: last + 1]:
        units = held.stored_products(product) if held else {}
        # Elsewhere than in the release's volumes, these two give the outputs their numbers.
        numbering = product in (SNAPSHOT, "subfind") and not timeline.is_release_volume
        seen = ScanResult()
        if product in request.products or numbering:
            seen = _scan_product(run, product, units.values(), request, timeline)
        if product in request.products:
            located[product] = (
                _keep_selected(run, product, seen, request)
                if product in PER_OUTPUT_PRODUCTS
                else seen
            )
        if product in PER_OUTPUT_PRODUCTS:
            for number, item in seen.usable.items():
                name = item.files.number, item.files.has_release_name
                timeline.add(number, OutputTime(item.a, product, str(item.files.paths[0]), name))
            for number, unit in (
                () if request.trust_file_names and timeline.is_release_volume else units.items()
            ):
                timeline.add(number, OutputTime(unit.a, product, f"the lake's {product} {number}"))
    return located, timeline


def _is_exact(request: IngestRequest) -> bool:
    return any(c is not None and not isinstance(c, slice) for c in (request.snapshot, request.z))


def _keep_selected(
    run: SourceRun, product: str, seen: ScanResult, request: IngestRequest
) -> ScanResult:
    if not seen.usable and not seen.unusable:
        return seen
    times = {item.number: item.a for item in seen.unusable if item.a and item.number is not None}
    times |= {number: item.a for number, item in seen.usable.items()}
    notes = list(seen.notes)
    try:
        chosen = set(select_snapshots(request.snapshot, request.z, run.volume, times))
    except MissingDataError as error:
        notes.append(f"{run.label(product=product)}: {error}")
        chosen = set()
    # A file of unknown time may be the one that is wanted, until all of those are accounted for.
    accounted = _is_exact(request) and chosen and chosen <= times.keys()
    unusable = [u for u in seen.unusable if u.number in chosen or not (u.a or accounted)]
    if absent := sorted(chosen - times.keys() - {item.number for item in unusable}):
        notes.append(f"{run.label()} has no {product} {listing(absent)}.")
    found = {number: seen.usable[number] for number in sorted(chosen & seen.usable.keys())}
    return ScanResult(found, unusable, notes)


def _local_candidates(run: SourceRun, product: str, source: Path) -> list[FileSet]:
    """If the source is one of a run's files or subfolders, only what lies there."""

    def lies_there(files: FileSet) -> bool:
        # A gzipped file stands for the plain copy that is read in its place.
        places = (place for p in files.paths for place in (p, p.parent, Path(f"{p}.gz")))
        return source in places

    found = []
    # The product's own tree first: the release corrected its catalogs there.
    for folder in sorted(run.folders, key=lambda f: PRODUCTS[product].folder not in f.parts):
        held = (
            find_snapshots(folder)
            if product == SNAPSHOT
            else READERS[product].find(folder, run.key)
        )
        if folder in source.parents:
            forms = (filter(lies_there, (files, *files.alternatives)) for files in held)
            held = [named for each in forms if (named := next(each, None))]
        found += held
    return found


def _scan_product(
    run: SourceRun,
    product: str,
    units: Iterable[StoredProduct],
    request: IngestRequest,
    timeline: Timeline,
) -> ScanResult:
    """Every unit of a product, or enough of them to include those requested."""
    wanted = None
    if _is_exact(request) and timeline.is_release_volume and product in PER_OUTPUT_PRODUCTS:
        wanted = set(select_snapshots(request.snapshot, request.z, run.volume, {}))
    known = {unit.signature: unit for unit in units}
    strays, notes = DownloadLeftovers(), []
    if request.remote:
        candidates = remote_candidates(run, product, request)
    else:
        candidates = _local_candidates(run, product, request.source)
        notes = list(strays.describe_skipped(run.folders, product, candidates))
    # The likeliest names first, so that choosing one output does not open all 91.
    candidates.sort(
        key=lambda f: (f.number not in (wanted or ()), not f.has_release_name, -(f.number or 0))
    )
    probed: list[tuple[SourceFiles, int | None]] = []
    unusable = []
    for files in candidates:
        if wanted and files.number not in wanted and wanted <= {number for _, number in probed}:
            break
        try:
            with flag_if_still_arriving(files):
                strays.check_complete(() if request.remote else files.paths)
                probed.append(_probe_files(files, product, known, request, timeline))
        except SourceError as error:
            a = read_scale_factor(files) if product == SNAPSHOT and not request.remote else None
            number = nearest_output(a) if a and timeline.is_release_volume else files.number
            timed = number is not None
            unusable.append(
                UnusableFiles(number if timed else files.number, a if timed else None, error)
            )
    if (
        request.trust_file_names and timeline.is_release_volume and product in PER_OUTPUT_PRODUCTS
    ):  # so that all times agree
        probed = [(replace(item, a=SCALE_FACTORS[n or 0]), n) for item, n in probed]
    counted = timeline.number_by_order({item.a: number for item, number in probed})
    numbered = [replace(item, number=counted[item.a] if n is None else n) for item, n in probed]
    return _resolve_duplicates(numbered, product, timeline, ScanResult({}, unusable, notes))


def _probe_files(
    files: FileSet,
    product: str,
    known: dict[str, StoredProduct],
    request: IngestRequest,
    timeline: Timeline,
) -> tuple[SourceFiles, int | None]:
    signature = files.signature()
    if unit := known.get(signature):
        if product in PER_OUTPUT_PRODUCTS:
            timeline.check_stored_number(unit.snapshot, unit.a, product, files)
        rows = unit.rows if product == SNAPSHOT else ()
        return SourceFiles(files, signature, unit.snapshot, unit.a, None, rows), unit.snapshot
    check_not_recently_modified(files, request.min_file_age)
    if isinstance(files, RemoteFileSet):
        header = probe_remote(
            files, product, by_name=request.trust_file_names and timeline.is_release_volume
        )
        found = SourceFiles(files, signature, 0, header.a, header, header.totals)
    elif product == SNAPSHOT:
        sample = read_snapshot(files, request.fields, sample=True)
        found = SourceFiles(files, signature, 0, sample.header.frame.a, sample, sample.header.rows)
    else:
        header = READERS[product].probe(files)
        found = SourceFiles(files, signature, 0, header.a, header, header.totals)
    if product not in PER_OUTPUT_PRODUCTS:
        return found, WHOLE_RUN
    return found, timeline.output_number(found.a, product, files.number, files.paths[0])


def _resolve_duplicates(
    items: list[SourceFiles], product: str, timeline: Timeline, seen: ScanResult
) -> ScanResult:
    refused = {}
    for item in items:
        first = seen.usable.setdefault(item.number, item)
        one, other = first.files.paths[0], item.files.paths[0]
        try:
            if first.a != item.a or (first.rows and item.rows and first.rows != item.rows):
                raise SourceError(
                    f"{one} and {other} are both {product} {item.number}, but differ. Remove one."
                )
            if product in PER_OUTPUT_PRODUCTS:
                timeline.check_time(item.number, item.a, product, item.files)
        except SourceError as error:
            refused[item.number] = UnusableFiles(item.number, item.a, error)
        if item.number not in refused and first.signature != item.signature:
            seen.notes.append(f"{other} was left out: it repeats {one}.")
    found = {number: item for number, item in seen.usable.items() if number not in refused}
    return ScanResult(found, [*seen.unusable, *refused.values()], seen.notes)
