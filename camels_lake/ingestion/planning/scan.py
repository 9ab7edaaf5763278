"""Finding a run's source files, giving them snapshot numbers, and keeping the selected ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from camels_lake.errors import MissingDataError, SourceError, listing
from camels_lake.ingestion.planning.remote_scan import probe_remote, remote_candidates
from camels_lake.ingestion.planning.timeline import OutputTime, Timeline
from camels_lake.ingestion.readers import READERS, find_product_files
from camels_lake.ingestion.request import IngestRequest, SourceRun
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
    read_scale_factor,
    read_snapshot,
)
from camels_lake.sources.web.downloads import RemoteFileSet
from camels_lake.store.stored_products import RunContents, StoredProduct


@dataclass(frozen=True)
class SourceFiles:
    """The usable source files of one product at one output, with its number and scale factor."""

    files: FileSet
    signature: str
    number: int
    a: float
    # What was read of the files. It is None if the lake has already converted these very files.
    sample: SourceSnapshot | TableHeader | None
    rows: tuple[int, ...] = ()  # the row counts, if a header states them

    @property
    def box_size(self) -> float:
        """The box's side in comoving Mpc/h, or zero if no header that states it was read."""
        if isinstance(self.sample, SourceSnapshot):
            return self.sample.header.size
        return self.sample.size if self.sample else 0.0


@dataclass(frozen=True)
class UnusableFiles:
    """The source files of one product at one output that cannot be ingested, and the reason."""

    number: int | None  # taken from the file's name if its scale factor is unknown
    a: float | None
    error: SourceError


@dataclass
class ScanResult:
    """What a source has of one product of one run: usable files by number, the rest, and notes."""

    usable: dict[int, SourceFiles] = field(default_factory=dict)
    unusable: list[UnusableFiles] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def scan_run(
    run: SourceRun, contents: RunContents | None, request: IngestRequest
) -> tuple[dict[str, ScanResult], Timeline]:
    """Return the selected source files of each requested product of a run, and its `Timeline`.

    `contents` is what the lake stores of the run. Files that it has already converted are not
    opened; of the others, only headers are read.
    """
    timeline, scans = Timeline(is_release_volume(run.volume)), {}
    last = max(list(PRODUCTS).index(product) for product in request.products)
    for product in list(PRODUCTS)[: last + 1]:
        stored_products = contents.stored_products(product) if contents else {}
        # Outside the release's volumes these two products give the outputs their numbers, so they
        # are scanned even if they were not requested.
        gives_numbers = product in (SNAPSHOT, "subfind") and not timeline.is_release_volume
        scan = ScanResult()
        if product in request.products or gives_numbers:
            scan = _scan_product(run, product, stored_products.values(), request, timeline)
        if product not in PER_OUTPUT_PRODUCTS:
            if product in request.products:
                scans[product] = scan
            continue
        if product in request.products:
            scans[product] = _keep_selected(run, product, scan, request)
        for number, item in scan.usable.items():
            origin, files = str(item.files.paths[0]), item.files
            file_number = files.number, files.has_release_name
            timeline.add(number, OutputTime(item.a, product, origin, file_number))
        if not _uses_nominal_times(request, timeline):
            for number, stored in stored_products.items():
                origin = f"the lake's {product} {number}"
                timeline.add(number, OutputTime(stored.a, product, origin))
    return scans, timeline


def _uses_nominal_times(request: IngestRequest, timeline: Timeline) -> bool:
    """Return whether files are dated by their names, with the release's nominal scale factors."""
    return request.trust_file_names and timeline.is_release_volume


def _keep_selected(
    run: SourceRun, product: str, scan: ScanResult, request: IngestRequest
) -> ScanResult:
    """Return the part of a scan that `snapshot=` or `z=` selects, with notes on what is missing."""
    if not scan.usable and not scan.unusable:
        return scan
    scale_factors = {
        item.number: item.a for item in scan.unusable if item.a and item.number is not None
    }
    scale_factors |= {number: item.a for number, item in scan.usable.items()}
    notes = list(scan.notes)
    try:
        chosen = set(request.selector.match_outputs(run.volume, scale_factors))
    except MissingDataError as error:
        notes.append(f"{run.label(product=product)}: {error}")
        chosen = set()
    # A file of unknown time may be a selected output, unless all of those have been found.
    all_accounted_for = request.selector.names_outputs and chosen and chosen <= scale_factors.keys()
    unusable = [u for u in scan.unusable if u.number in chosen or not (u.a or all_accounted_for)]
    if absent := sorted(chosen - scale_factors.keys() - {item.number for item in unusable}):
        notes.append(f"{run.label()} has no {product} {listing(absent)}.")
    usable = {number: scan.usable[number] for number in sorted(chosen & scan.usable.keys())}
    return ScanResult(usable, unusable, notes)


def _local_candidates(run: SourceRun, product: str, source: Path) -> list[FileSet]:
    """Return the sets of files on disk that look like a product of a run, judging by their names.

    If `source` is one of the run's files or subfolders, only the files there are returned.
    """

    def is_in_source(files: FileSet) -> bool:
        """Return whether `source` is one of these files, or the folder that contains one."""
        # A gzipped file stands for the plain copy that is read in its place.
        locations = (location for p in files.paths for location in (p, p.parent, Path(f"{p}.gz")))
        return source in locations

    candidates = []
    # Search the product's own tree first, since the release corrected its catalogs there.
    for folder in sorted(run.folders, key=lambda f: PRODUCTS[product].folder not in f.parts):
        in_folder = find_product_files(product, folder, run.key)
        if folder in source.parents:
            matching = (filter(is_in_source, (files, *files.alternatives)) for files in in_folder)
            in_folder = [first for alternatives in matching if (first := next(alternatives, None))]
        candidates += in_folder
    return candidates


def _scan_product(
    run: SourceRun,
    product: str,
    stored_products: Iterable[StoredProduct],
    request: IngestRequest,
    timeline: Timeline,
) -> ScanResult:
    """Find a run's files of one product, read their headers, and return them by snapshot number.

    Files that cannot be used are listed in the result with their errors. Probing stops once the
    selected outputs are found, but the result may include others. `stored_products` are the lake's
    records of that product.
    """
    selected = None
    if (
        request.selector.names_outputs
        and timeline.is_release_volume
        and product in PER_OUTPUT_PRODUCTS
    ):
        selected = set(request.selector.match_outputs(run.volume, {}))
    by_signature = {stored.signature: stored for stored in stored_products}
    leftovers, notes = DownloadLeftovers(), []
    if request.remote:
        candidates = remote_candidates(run, product, request)
    else:
        candidates = _local_candidates(run, product, request.source)
        notes = list(leftovers.describe_skipped(run.folders, product, candidates))
    # Try the likeliest names first, so that selecting one output does not open all 91.
    candidates.sort(
        key=lambda f: (f.number not in (selected or ()), not f.has_release_name, -(f.number or 0))
    )
    probed: list[tuple[SourceFiles, int | None]] = []
    unusable = []
    for files in candidates:
        if (
            selected
            and files.number not in selected
            and selected <= {number for _, number in probed}
        ):
            break
        try:
            with flag_if_still_arriving(files):
                leftovers.check_complete(() if request.remote else files.paths)
                probed.append(_probe_files(files, product, by_signature, request, timeline))
        except SourceError as error:
            a = read_scale_factor(files) if product == SNAPSHOT and not request.remote else None
            number = nearest_output(a) if a and timeline.is_release_volume else files.number
            if number is None:
                unusable.append(UnusableFiles(files.number, None, error))
            else:
                unusable.append(UnusableFiles(number, a, error))
    if _uses_nominal_times(request, timeline) and product in PER_OUTPUT_PRODUCTS:
        # Files whose headers were read must agree with those that were dated by name alone.
        probed = [(replace(item, a=SCALE_FACTORS[n or 0]), n) for item, n in probed]
    numbers_by_order = timeline.number_by_order({item.a: number for item, number in probed})
    numbered = [
        replace(item, number=numbers_by_order[item.a] if n is None else n) for item, n in probed
    ]
    return _resolve_duplicates(numbered, product, timeline, ScanResult({}, unusable, notes))


def _probe_files(
    files: FileSet,
    product: str,
    by_signature: dict[str, StoredProduct],
    request: IngestRequest,
    timeline: Timeline,
) -> tuple[SourceFiles, int | None]:
    """Read the header of a set of files, and return their description and snapshot number.

    Nothing is opened if the lake has already converted the files, as `by_signature` shows.
    Otherwise the description's own `number` is a placeholder for the caller to replace. The
    returned number is `WHOLE_RUN` for a whole-run product, and None if it can only be inferred from
    the order of the outputs. Unreadable or very recently changed files raise `SourceError`.
    """
    signature = files.signature()
    if stored := by_signature.get(signature):
        if product in PER_OUTPUT_PRODUCTS:
            timeline.check_stored_number(stored.snapshot, stored.a, product, files)
        rows = stored.rows if product == SNAPSHOT else ()
        return SourceFiles(files, signature, stored.snapshot, stored.a, None, rows), stored.snapshot
    check_not_recently_modified(files, request.min_file_age)
    if isinstance(files, RemoteFileSet):
        header = probe_remote(files, product, trust_names=_uses_nominal_times(request, timeline))
        probed = SourceFiles(files, signature, 0, header.a, header, header.totals)
    elif product == SNAPSHOT:
        sample = read_snapshot(files, request.fields, sample=True)
        probed = SourceFiles(files, signature, 0, sample.header.frame.a, sample, sample.header.rows)
    else:
        header = READERS[product].probe(files)
        probed = SourceFiles(files, signature, 0, header.a, header, header.totals)
    if product not in PER_OUTPUT_PRODUCTS:
        return probed, WHOLE_RUN
    return probed, timeline.output_number(probed.a, product, files.number, files.paths[0])


def _resolve_duplicates(
    items: list[SourceFiles], product: str, timeline: Timeline, scan: ScanResult
) -> ScanResult:
    """Add the numbered files to a scan, one set for each output, and return the completed scan.

    A second copy of an output is left out with a note. An output is unusable if its copies differ,
    or if its time contradicts the run's timeline. `scan` itself is changed too, but only the result
    is complete.
    """
    refused = {}
    for item in items:
        first = scan.usable.setdefault(item.number, item)
        first_path, other_path = first.files.paths[0], item.files.paths[0]
        try:
            if first.a != item.a or (first.rows and item.rows and first.rows != item.rows):
                raise SourceError(
                    f"{first_path} and {other_path} are both {product} {item.number}, but differ. "
                    "Remove one."
                )
            if product in PER_OUTPUT_PRODUCTS:
                timeline.check_time(item.number, item.a, product, item.files)
        except SourceError as error:
            refused[item.number] = UnusableFiles(item.number, item.a, error)
        if item.number not in refused and first.signature != item.signature:
            scan.notes.append(f"{other_path} was left out: it repeats {first_path}.")
    usable = {number: item for number, item in scan.usable.items() if number not in refused}
    return ScanResult(usable, [*scan.unusable, *refused.values()], scan.notes)
