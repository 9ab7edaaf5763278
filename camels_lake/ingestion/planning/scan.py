"""Finding a run's source files, giving them snapshot numbers, and keeping the selected ones."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from camels_lake.errors import MissingDataError, SourceError, listing, outlook_of
from camels_lake.ingestion.planning.candidates import (
    find_candidates,
    is_mere_copy,
    likely_number,
    output_from_name,
)
from camels_lake.ingestion.planning.numbering import (
    FoundOutput,
    StoredOutputs,
    check_numbers_fit_sublink,
    number_own_outputs,
)
from camels_lake.ingestion.planning.timeline import OutputTime, Timeline
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.header import TableHeader
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.products import (
    CMD_PRODUCTS,
    PER_OUTPUT_PRODUCTS,
    PRODUCTS,
    SNAPSHOT,
    WHOLE_RUN,
)
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.partial_downloads import (
    DownloadLeftovers,
    check_not_recently_modified,
    flag_if_still_arriving,
)
from camels_lake.sources.readers import READERS
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import RunContents, StoredProduct


@dataclass(frozen=True)
class SourceFiles:
    """The usable source files of one product at one output, with its number and scale factor."""

    files: FileSet
    signature: str
    number: int
    a: float
    header: TableHeader | None  # None if the lake has already converted these very files
    rows: tuple[int, ...] = ()  # the row counts, if a header states them

    @property
    def box_size(self) -> float:
        """The box's side in comoving Mpc/h, or zero if no header that states it was read."""
        return self.header.size if self.header else 0.0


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
    run: SourceRun, contents: RunContents | None, request: IngestRequest, lake: Storage
) -> tuple[dict[str, ScanResult], Timeline]:
    """Return the selected source files of each requested product of a run, and its `Timeline`.

    `contents` is what the lake stores of the run. Files that it has already converted are not
    opened; of the others, only headers are read.
    """
    timeline, scans = Timeline(run.outputs), {}
    numbering: dict[str, ScanResult] = {}
    list_folder = functools.cache(functools.partial(SourceFolder.listed, request.filesystem))
    last = max(list(PRODUCTS).index(product) for product in request.products)
    for product in list(PRODUCTS)[: last + 1]:
        stored_products = contents.stored_products(product) if contents else {}
        # If outputs are not listed, these two products give them their numbers, so they
        # are scanned even if they were not requested.
        gives_numbers = product in (SNAPSHOT, "subfind") and not timeline.listed
        scan = ScanResult()
        if product in request.products or gives_numbers:
            probed, scan = _probe_product(
                run, product, stored_products.values(), request, timeline, list_folder
            )
            if timeline.listed or product not in PER_OUTPUT_PRODUCTS:
                items = [replace(item, number=n) for item, n in probed if n is not None]
            else:
                stored_outputs = StoredOutputs(product, contents, lake)
                items = _with_own_numbers(probed, run, stored_outputs, timeline)
                scan.notes += [
                    f"{item.files.paths[0]} takes the number {item.number}, to fit the lake's."
                    for item in items
                    if product == SNAPSHOT and item.files.number not in (None, item.number)
                ]
            scan = _resolve_duplicates(items, product, timeline, scan)
        if gives_numbers:
            numbering[product] = scan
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
        if not _nominal_times(request, timeline):
            for number, stored in stored_products.items():
                origin = f"the lake's {product} {number}"
                timeline.add(number, OutputTime(stored.a, product, origin))
    if numbering:
        _check_sublink(numbering, scans, contents, lake)
    return scans, timeline


def _check_sublink(
    numbering: dict[str, ScanResult],
    scans: dict[str, ScanResult],
    contents: RunContents | None,
    lake: Storage,
) -> None:
    """Check the numbers in `numbering` against SubLink's trees, if either may bring a conflict."""
    trees = "sublink", "sublink_gal"
    has_new_trees = any(
        item.header for name in trees for item in scans.get(name, ScanResult()).usable.values()
    )
    has_new_numbers = any(
        item.header and item.number != item.files.number
        for scan in numbering.values()
        for item in scan.usable.values()
    )
    if has_new_trees or (
        has_new_numbers and contents and any(map(contents.stored_products, trees))
    ):
        scanned = {
            product: {number: item.files for number, item in scan.usable.items()}
            for product, scan in numbering.items()
        }
        check_numbers_fit_sublink(scanned, contents, lake)


def _nominal_times(request: IngestRequest, timeline: Timeline) -> ListedOutputs | None:
    """Return the set's listed outputs if files' times are taken from their names, or else None."""
    return timeline.listed if request.trust_file_names else None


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
        chosen = set(request.selector.match_outputs(run.common_outputs, scale_factors))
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


def _with_own_numbers(
    probed: list[tuple[SourceFiles, int | None]],
    run: SourceRun,
    stored: StoredOutputs,
    timeline: Timeline,
) -> list[SourceFiles]:
    """Return copies of probed files with their snapshot numbers, where outputs are not listed."""
    found = []
    for item, number in probed:
        if item.header:  # New files are certain of their number only if another product gives it.
            number = timeline.output_number(item.a, stored.product, None, item.files.paths[0])
        found.append(FoundOutput(item.files, item.a, number))
    numbers = number_own_outputs(found, stored, timeline, is_named=bool(run.named_file))
    return [replace(item, number=n) for (item, _), n in zip(probed, numbers, strict=True)]


def _probe_product(
    run: SourceRun,
    product: str,
    stored_products: Iterable[StoredProduct],
    request: IngestRequest,
    timeline: Timeline,
    list_folder: Callable[[Path], SourceFolder],
) -> tuple[list[tuple[SourceFiles, int | None]], ScanResult]:
    """Find a run's files of one product, and read their headers.

    Returns what `_probe_files` gives for each usable set, and a scan that so far has only the
    unusable ones and the notes. Probing stops once the selected outputs are found, but the result
    may include others. `stored_products` are the lake's records of that product.
    """
    selected = None
    if request.selector.names_outputs and timeline.listed and product in PER_OUTPUT_PRODUCTS:
        selected = set(request.selector.match_outputs(run.common_outputs, {}))
    by_signature = {stored.signature: stored for stored in stored_products}
    leftovers = DownloadLeftovers(request.filesystem)
    candidates, searched = find_candidates(run, product, request, list_folder)
    if request.takes_some_columns(product):
        # A file that an ingestion has seen before is probably unchanged, and will not be read.
        seen = {stored.snapshot for stored in by_signature.values() if request.columns is None}
        candidates = [replace(f, is_read_in_part=f.number not in seen) for f in candidates]
    notes = list(dict.fromkeys(leftovers.describe_skipped(searched, product, candidates)))
    # Try the likeliest names first, so that selecting one output does not open all 91.
    candidates.sort(
        key=lambda files: (
            is_mere_copy(files, product),
            files.number not in (selected or ()),
            not files.has_release_name,
            -(files.number or 0),
        )
    )
    probed: list[tuple[SourceFiles, int | None]] = []
    unusable: list[UnusableFiles] = []
    # The release corrected its catalogs in their own tree, so copies elsewhere may be outdated.
    in_own_tree: set[int | None] = set()
    for files in candidates:
        if selected and files.number not in selected and selected <= {n for _, n in probed}:
            continue
        is_copy = is_mere_copy(files, product)
        if is_copy and files.has_release_name and files.number in in_own_tree:
            continue
        item: SourceFiles | UnusableFiles
        try:
            with flag_if_still_arriving(files):
                leftovers.check_complete(files.paths)
                item, number = _probe_files(files, product, by_signature, request, timeline)
        except SourceError as error:
            item = _describe_unusable(files, product, error, timeline)
            number = item.number
            if is_copy and not item.a and likely_number(files, timeline.listed) in in_own_tree:
                continue
        if not is_copy:
            in_own_tree.add(number)
        elif number in in_own_tree or (in_own_tree and _is_broken_link(files)):
            continue
        if isinstance(item, SourceFiles):
            probed.append((item, number))
        else:
            unusable.append(item)
    if (nominal := _nominal_times(request, timeline)) and product in PER_OUTPUT_PRODUCTS:
        # Files whose headers were read must agree with those that were dated by name alone.
        probed = [(replace(item, a=nominal.scale_factors[n or 0]), n) for item, n in probed]
    return probed, ScanResult({}, unusable, notes)


def _is_broken_link(files: FileSet) -> bool:
    """Return whether the first of some files is listed in its folder, but cannot be reached."""
    try:
        files.filesystem.status(files.paths[0])
    except SourceError as error:
        return outlook_of(error) != "passing"
    return False


def _describe_unusable(
    files: FileSet, product: str, error: SourceError, timeline: Timeline
) -> UnusableFiles:
    """Return the record of files that cannot be used, dated by any piece that has a sound header.

    Without one, they keep the number in their name.
    """
    can_be_dated = product in PER_OUTPUT_PRODUCTS and outlook_of(error) != "passing"
    for piece in files.each_piece() if can_be_dated else ():
        with suppress(SourceError):
            a = READERS[product].probe(piece).a
            number = timeline.listed.number_at(a) if a and timeline.listed else files.number
            if a and number is not None:
                return UnusableFiles(number, a, error)
    return UnusableFiles(files.number, None, error)


def _header_from_name(files: FileSet, product: str, listed: ListedOutputs) -> TableHeader | None:
    """Return what the files' name says of their time in a release volume, or None if nothing.

    A product of the whole run has no time, and gets an empty header.
    """
    if product not in PER_OUTPUT_PRODUCTS:
        return TableHeader()
    number = output_from_name(files, listed)
    if number is None or number >= len(listed.scale_factors):
        return None
    return TableHeader(listed.scale_factors[number])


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
    stored = by_signature.get(signature)
    if product in CMD_PRODUCTS:
        files = replace(files, named_a=stored.a if stored else timeline.actual_time(files.named_a))
    if stored:
        if product in PER_OUTPUT_PRODUCTS:
            timeline.check_stored_number(stored.snapshot, stored.a, product, files)
        rows = stored.rows if product == SNAPSHOT else ()
        return SourceFiles(files, signature, stored.snapshot, stored.a, None, rows), stored.snapshot
    check_not_recently_modified(files, request.min_file_age)
    nominal = _nominal_times(request, timeline)
    header = _header_from_name(files, product, nominal) if nominal else None
    header = header or READERS[product].probe(files)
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
