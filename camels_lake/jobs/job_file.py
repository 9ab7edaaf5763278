"""Reading a job file, and validating it before any work starts."""

import inspect
import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, cast

import msgspec
from msgspec import Meta

from camels_lake import limits
from camels_lake.errors import UsageError, check_choice
from camels_lake.query.fetching.opening import parse_size
from camels_lake.results import SelectionContext, Statistic, check_has_twin
from camels_lake.runtime.devices import DEVICES
from camels_lake.schema.choices import NumberChoice, as_list, choice_from_text
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.selector import Selector
from camels_lake.stats.by_name import built_in_statistic
from camels_lake.store.storage import Location, local_path

Side = Literal["hydro", "nbody"]
_SIDES = "hydro", "nbody"
_BACKSLASH_HINT = "Put a path with backslashes between single quotes."
_Seconds = Annotated[float, Meta(ge=0, le=30 * 24 * 3600)]
_Count = Annotated[int, Meta(ge=1)]
_Names = str | list[str] | None
_CHOICE_TYPES: dict[str, Callable[[str], Any]] = {
    "snapshot": int,
    "z": float,
    **dict.fromkeys(["suite", "volume", "set", "run", "products", "fields"], str),
}


class ClusterSettings(msgspec.Struct):
    """A job file's `[cluster]` table: a scheduler's `address`, or the arguments of `cl.cluster`.

    A setting is None if the table omits it.
    """

    address: str | None = None
    workers: _Count | None = None
    threads: _Count | None = None
    memory: int | str | None = None
    device: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The settings that the job file gives, by name."""
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}


class JobStatistic(msgspec.Struct):
    """A statistic that a job computes, and for which runs."""

    statistic: Statistic
    options: dict[str, Any]  # with the defaults filled in, as a query would have them
    sides: list[Side]  # whether to compute it for the hydro runs, the N-body runs or both
    position: int  # of its entry in the job file, counting from 1

    def needs(self, has_product: Callable[[str], bool]) -> tuple[str, ...]:
        """Return the products that the statistic needs, given a test of which are available."""
        return self.statistic.bind(self.options, SelectionContext(has_product)).needs


class JobFile(msgspec.Struct):
    """The settings of a job file. `docs/jobs.md` explains each key.

    None means that the file omits a key, which then restricts or changes nothing.
    """

    source: str | None = None
    lake: str | None = None
    suite: _Names = None
    volume: _Names = None
    set: _Names = None
    run: _Names = None
    snapshot: int | str | list[int] | None = None
    z: float | str | list[float] | None = None
    products: _Names = None
    fields: _Names = None
    parameters: str | list[str] = []
    length_unit: str | None = None
    scratch: str | None = None
    statistics: list[Any] = []
    abundances: Literal["corrected", "stored"] = "corrected"
    keep_particles: bool = True
    max_size: float | str = 0  # `read_job` makes it a number of bytes
    runs_at_once: _Count = 1
    settle_seconds: _Seconds = 30
    wait_seconds: _Seconds = 600
    retries: Annotated[int, Meta(ge=0, le=100)] = 3
    cluster: ClusterSettings | None = None

    def selector(self) -> Selector:
        """Return the job's choice of runs and outputs, as `read_job` has parsed it."""
        snapshot, z = cast(NumberChoice, self.snapshot), cast(NumberChoice, self.z)
        return Selector(self.suite, self.volume, self.set, self.run, snapshot, z)


class _BoxNeeded(Exception):
    """Raised by `_NoBox` when a statistic tries to use it."""

    pass


class _NoBox:
    """A stand-in for a box, so that a statistic can check its options before any data exists."""

    def __getattr__(self, name: str) -> NoReturn:
        """Raise `_BoxNeeded`, since the statistic has begun to use its box."""
        raise _BoxNeeded


def read_job(file: Location, overrides: dict[str, Any]) -> JobFile:
    """Read and validate a job file, and return its settings with the `overrides` applied.

    The file's paths are taken from its folder, ranges such as "80:90" become slices, and
    `statistics` becomes a list of `JobStatistic`. Overrides are used as given, except that None is
    ignored, and one of `snapshot` or `z` replaces both. Any mistake raises `UsageError`.
    """
    path = local_path(file)
    try:
        job = _validate_job(_read_toml(path), path.parent)
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {str(error).replace('$.', '')}") from None
    replacements = {option: value for option, value in overrides.items() if value is not None}
    for option in replacements:
        check_choice(
            "argument",
            option,
            ["source", "lake", *_CHOICE_TYPES, "parameters", "length_unit", "scratch"],
        )
    if replacements.keys() & {"snapshot", "z"}:
        job.snapshot = job.z = None
    job = msgspec.structs.replace(job, **replacements)
    for option in ("source", "lake"):
        if not getattr(job, option):
            raise UsageError(
                f'{path} has no {option}. Add {option} = "...", or give SOURCE and LAKE.'
            )
    return job


def _read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a TOML file. Raise `UsageError` if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.JOB_FILE.most + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}.") from None
    if len(data) > limits.JOB_FILE.most:
        raise UsageError("It is larger than 1 MB, so it is not a job file.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError("It is not UTF-8 text. Save it in that encoding.") from None
    except (ValueError, RecursionError) as error:
        hint = f" {_BACKSLASH_HINT}" if b"\\" in data else ""
        raise UsageError(f"It is not TOML: {error}.{hint}") from None


def _validate_job(table: dict[str, Any], folder: Path) -> JobFile:
    """Return the `JobFile` for a parsed TOML table, with relative paths taken from `folder`."""
    for key in table:
        check_choice("key", key, JobFile.__struct_fields__)
    if isinstance(table.get("cluster"), dict):
        for key in table["cluster"]:
            check_choice("key of [cluster]", key, ClusterSettings.__struct_fields__)
    job = msgspec.convert(table, JobFile)
    for option, convert in _CHOICE_TYPES.items():
        if isinstance(text := getattr(job, option), str):
            setattr(job, option, choice_from_text(text, convert))
    job.source, job.lake, job.scratch = (
        location and _resolve_path(folder, location)
        for location in (job.source, job.lake, job.scratch)
    )
    tables = [job.parameters] if isinstance(job.parameters, str) else job.parameters
    job.parameters = [_resolve_path(folder, location) for location in tables]
    entries = enumerate(job.statistics, 1)
    job.statistics = [
        each for n, entry in entries for each in _statistics_of_entry(entry, n, folder)
    ]
    if not job.keep_particles and not job.statistics:
        raise UsageError("With keep_particles = false and no [[statistics]], nothing would remain.")
    job.max_size = parse_size("max_size", job.max_size)
    if "max_size" in table and job.keep_particles:
        raise UsageError(
            "max_size limits the particles that a job does not keep. Add keep_particles = false."
        )
    if job.cluster and job.cluster.address and len(job.cluster.options) > 1:
        raise UsageError("[cluster] has an address, or describes a local cluster, but not both.")
    return job


def _resolve_path(folder: Path, location: str) -> str:
    """Return a job file's path with `~` expanded and `folder` as its base. A URL is unchanged.

    A path that starts with `$`, or has a control character, raises `UsageError`.
    """
    if location.startswith("$"):
        raise UsageError(
            f"Variables are not expanded in {location!r}. Give it on the command line."
        )
    if re.search(r"[\x00-\x1f]", location):
        raise UsageError(f"{location!r} has a control character. {_BACKSLASH_HINT}")
    # Path.expanduser would refuse a folder named like an unknown user, such as `~camels`.
    expanded = os.path.expanduser(location)  # noqa: PTH111
    return location if "://" in location else os.fspath(folder / expanded)


def _statistics_of_entry(entry: Any, position: int, folder: Path) -> list[JobStatistic]:
    """Return what to compute for one `[[statistics]]` table: its statistic, or that one's terms."""
    if not isinstance(entry, dict) or "name" not in entry:
        raise UsageError('Each [[statistics]] has a name, such as name = "power_spectrum".')
    options = dict(entry)
    name, sides = options.pop("name"), as_list("of", options.pop("of", "hydro"), str, "a name")
    statistic = built_in_statistic(name)
    for side in sides:
        check_choice("`of`", side, _SIDES)
    allowed_keys = ["name", "of", *list(inspect.signature(statistic).parameters)[1:]]
    for key in options:
        check_choice(f"option of {name}", key, allowed_keys)
    if isinstance(table := options.get("emissivity"), str) and Path(table).suffix:
        options["emissivity"] = _resolve_path(folder, table)
    if not statistic.has_terms:
        return [_validate_statistic(statistic, options, sides, position)]
    check_has_twin(name, 'of = "nbody"', "nbody" in sides)
    return [
        _validate_statistic(term, own_options, ["nbody" if of_twin else "hydro"], position)
        for term, own_options, of_twin in statistic.terms(options)
    ]


def _validate_statistic(
    statistic: Statistic, options: dict[str, Any], sides: list[Side], position: int
) -> JobStatistic:
    """Return the `JobStatistic` with these fields, after checking all the options."""
    name, options = statistic.id, statistic.complete_options(**options)
    if statistic.separable:
        as_list(statistic.separable, options[statistic.separable], str, "a name")
    if statistic.on_gpu:
        check_choice("device", options["device"], DEVICES)
    if statistic.version is None:
        raise UsageError(f"{name} is never cached, so there is no use in computing it beforehand.")
    # Binding the options validates them.
    bound = statistic.bind(options, SelectionContext(lambda product: True))
    if options.get("weight", "") is None:  # a map of a particle field must have a weight
        named = getattr(statistic.definition, "NAMED_FIELDS", MAP_FIELDS)
        for field in filter(None, bound.parts):
            check_choice("map (a particle field needs a weight)", field, named)
    # A template checks whichever options it can before it first uses the box.
    with suppress(_BoxNeeded):
        bound.template(cast(Any, _NoBox()))
    return JobStatistic(statistic, options, sides, position)
