"""Placing a run's files in time, and picking those that were asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from camels_lake.errors import MissingDataError, SourceError, listing
from camels_lake.ingestion.request import Request, SourceRun
from camels_lake.schema.choices import snapshots_in
from camels_lake.schema.outputs import nearest_output
from camels_lake.schema.suites import is_release_volume
from camels_lake.sources.discovery import SnapshotFiles, find_snapshots
from camels_lake.sources.snapshot import SourceSnapshot, read_snapshot, scale_factor_of
from camels_lake.store.units import Unit


@dataclass(frozen=True)
class Found:
    """A snapshot's files, placed in time."""

    files: SnapshotFiles
    signature: str
    number: int
    a: float
    rows: tuple[int, ...]
    sample: SourceSnapshot | None  # None if the lake has converted these very files


@dataclass(frozen=True)
class Unusable:
    number: int  # that of the file's name, if its time is unknown
    a: float | None
    message: str


@dataclass
class Located:
    found: dict[int, Found] = field(default_factory=dict)
    unusable: list[Unusable] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def locate(run: SourceRun, units: Iterable[Unit], request: Request) -> Located:
    """The requested snapshots of a run, by number. `units` are those that the lake has of it."""
    choice = request.snapshot, request.z
    exact = any(c is not None and not isinstance(c, slice) for c in choice)
    by_name = exact and is_release_volume(run.volume)
    seen = _survey(
        run, units, request, set(snapshots_in(*choice, run.volume, {})) if by_name else None
    )
    times = {item.number: item.a for item in seen.unusable if item.a}
    times |= {number: item.a for number, item in seen.found.items()}
    try:
        chosen = set(snapshots_in(*choice, run.volume, times))
    except MissingDataError as error:
        seen.notes.append(f"{run.label()}: {error}")
        chosen = set()
    # A file of unknown time may be the one that is wanted, until all of those are accounted for.
    accounted = exact and chosen and chosen <= times.keys()
    unusable = [u for u in seen.unusable if u.number in chosen or not (u.a or accounted)]
    if absent := sorted(chosen - times.keys() - {item.number for item in unusable}):
        seen.notes.append(f"{run.label()} has no snapshot {listing(absent)}.")
    found = {number: seen.found[number] for number in sorted(chosen & seen.found.keys())}
    return Located(found, unusable, seen.notes)


def _survey(
    run: SourceRun, units: Iterable[Unit], request: Request, wanted: set[int] | None
) -> Located:
    """Every snapshot of a run, or enough of them to include those `wanted`."""
    seen, released = Located(), is_release_volume(run.volume)
    known = {unit.signature: unit for unit in units}
    candidates = [f for folder in run.folders for f in find_snapshots(folder, request.source)]
    # The likeliest names first, so that choosing one output does not open all 91.
    candidates.sort(
        key=lambda f: (f.number not in (wanted or ()), not f.has_released_name, -f.number)
    )
    disputed = {}
    for files in candidates:
        if wanted is not None and files.number not in wanted and wanted <= seen.found.keys():
            break
        try:
            item = _place(files, known, request, released)
        except SourceError as error:
            a = scale_factor_of(files)
            number = nearest_output(a) if a and released else files.number
            place = (files.number, None) if number is None else (number, a)
            seen.unusable.append(Unusable(*place, str(error)))
            continue
        first = seen.found.setdefault(item.number, item)
        one, other = first.files.paths[0], files.paths[0]
        if (first.a, first.rows) != (item.a, item.rows):
            message = f"{one} and {other} are both snapshot {item.number}, but differ. Remove one."
            disputed[item.number] = Unusable(item.number, item.a, message)
        elif first.signature != item.signature:
            seen.notes.append(f"{other} was left out: it repeats {one}.")
    found = {number: item for number, item in seen.found.items() if number not in disputed}
    return Located(found, [*seen.unusable, *disputed.values()], seen.notes)


def _place(files: SnapshotFiles, known: dict[str, Unit], request: Request, released: bool) -> Found:
    signature = files.signature()
    if unit := known.get(signature):
        return Found(files, signature, unit.snapshot, unit.a, unit.rows, None)
    sample = read_snapshot(files, request.fields, sample=True)
    a = sample.header.frame.a
    number = nearest_output(a) if released else files.number
    if number is None:
        raise SourceError(f"{files.paths[0]} is at z = {1 / a - 1:.2f}, none of the 91 outputs.")
    return Found(files, signature, number, a, sample.header.rows, sample)
