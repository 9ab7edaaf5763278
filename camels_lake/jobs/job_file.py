"""Reading and checking a job file."""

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

from camels_lake import limits, stats
from camels_lake.errors import UsageError, check_choice
from camels_lake.results import SelectionContext, Statistic
from camels_lake.runtime.devices import DEVICES
from camels_lake.schema.choices import as_list, choice_from_text
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.store.storage import Location, local_path

Side = Literal["hydro", "nbody"]
_SIDES = "hydro", "nbody"
_BACKSLASHES = "Put a path with backslashes between single quotes."
_Seconds = Annotated[float, Meta(ge=0, le=30 * 24 * 3600)]
_Count = Annotated[int, Meta(ge=1)]
_Names = str | list[str] | None
_CHOICES: dict[str, Callable[[str], Any]] = {
    "snapshot": int,
    "z": float,
    **dict.fromkeys(["suite", "volume", "set", "run", "products", "fields"], str),
}


class ClusterSettings(msgspec.Struct):
    """The `address` of a running scheduler, or the arguments of `cluster`."""

    address: str | None = None
    workers: _Count | None = None
    threads: _Count | None = None
    memory: int | str | None = None
    device: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}


class JobStatistic(msgspec.Struct):
    statistic: Statistic
    options: dict[str, Any]  # all of them, as a query would complete them
    sides: list[Side]

    def needs(self, has: Callable[[str], bool]) -> tuple[str, ...]:
        return self.statistic.bind(self.options, SelectionContext(has)).needs


class JobFile(msgspec.Struct):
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
    scratch: str | None = None
    statistics: list[Any] = []
    keep_particles: bool = True
    runs_at_once: _Count = 1
    settle_seconds: _Seconds = 30
    wait_seconds: _Seconds = 600
    retries: Annotated[int, Meta(ge=0, le=100)] = 3
    cluster: ClusterSettings | None = None


class _BoxNeeded(Exception):
    pass


class _NoBox:
    def __getattr__(self, name: str) -> NoReturn:
        raise _BoxNeeded


def read_job(file: Location, overrides: dict[str, Any]) -> JobFile:
    """With paths made absolute, ranges made slices, and `statistics` a list of `JobStatistic`."""
    path = local_path(file)
    try:
        job = _validate_job(_read_toml(path), path.parent)
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {str(error).replace('$.', '')}") from None
    given = {word: value for word, value in overrides.items() if value is not None}
    for word in given:
        check_choice("argument", word, ["source", "lake", *_CHOICES, "parameters", "scratch"])
    if given.keys() & {"snapshot", "z"}:
        job.snapshot = job.z = None
    job = msgspec.structs.replace(job, **given)
    for word in ("source", "lake"):
        if not getattr(job, word):
            raise UsageError(f'{path} has no {word}. Add {word} = "...", or give SOURCE and LAKE.')
    return job


def _read_toml(path: Path) -> dict[str, Any]:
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
        raise UsageError("It is not UTF-8 text. Save it as that.") from None
    except (ValueError, RecursionError) as error:
        paths = f" {_BACKSLASHES}" * (b"\\" in data)
        raise UsageError(f"It is not TOML: {error}.{paths}") from None


def _validate_job(table: dict[str, Any], folder: Path) -> JobFile:
    for key in table:
        check_choice("key", key, JobFile.__struct_fields__)
    for key in table["cluster"] if isinstance(table.get("cluster"), dict) else ():
        check_choice("key of [cluster]", key, ClusterSettings.__struct_fields__)
    job = msgspec.convert(table, JobFile)
    for word, kind in _CHOICES.items():
        if isinstance(text := getattr(job, word), str):
            setattr(job, word, choice_from_text(text, kind))
    job.source, job.lake, job.scratch = (
        place and _resolve_path(folder, place) for place in (job.source, job.lake, job.scratch)
    )
    tables = [job.parameters] if isinstance(job.parameters, str) else job.parameters
    job.parameters = [_resolve_path(folder, place) for place in tables]
    job.statistics = [_validate_statistic(entry) for entry in job.statistics]
    if not job.keep_particles and not job.statistics:
        raise UsageError("With keep_particles = false and no [[statistics]], nothing would remain.")
    if job.cluster and job.cluster.address and len(job.cluster.options) > 1:
        raise UsageError("[cluster] has an address, or describes a local cluster, but not both.")
    return job


def _resolve_path(folder: Path, place: str) -> str:
    if place.startswith("$"):
        raise UsageError(f"Variables are not expanded in {place!r}. Give it on the command line.")
    if re.search(r"[\x00-\x1f]", place):
        raise UsageError(f"{place!r} has a control character. {_BACKSLASHES}")
    home = os.path.expanduser(place)  # noqa: PTH111  # Path's refuses a folder `~camels`
    return place if "://" in place else os.fspath(folder / home)


def _validate_statistic(entry: Any) -> JobStatistic:
    if not isinstance(entry, dict) or "name" not in entry:
        raise UsageError('Each [[statistics]] has a name, such as name = "power_spectrum".')
    options = dict(entry)
    name, sides = options.pop("name"), as_list("of", options.pop("of", "hydro"), str, "a name")
    offered = {word: getattr(stats, word) for word in dir(stats)}
    check_choice("statistic", name, [n for n, f in offered.items() if isinstance(f, Statistic)])
    statistic = offered[name]
    for side in sides:
        check_choice("`of`", side, _SIDES)
    words = ["name", "of", *list(inspect.signature(statistic).parameters)[1:]]
    for word in options:
        check_choice(f"option of {name}", word, words)
    options = statistic.complete_options(**options)
    if statistic.separable:
        as_list(statistic.separable, options[statistic.separable], str, "a name")
    if statistic.on_gpu:
        check_choice("device", options["device"], DEVICES)
    if statistic.version is None:
        raise UsageError(f"{name} is never cached, so there is no use in computing it beforehand.")
    bound = statistic.bind(options, SelectionContext(lambda product: True))  # for the checks alone
    if options.get("weight", "") is None:  # only a weight makes a map of a particle field
        for field in filter(None, bound.parts):
            check_choice("map (a particle field needs a weight)", field, MAP_FIELDS)
    with suppress(_BoxNeeded):  # a template refuses what it can before it first looks at the box
        bound.template(cast(Any, _NoBox()))
    return JobStatistic(statistic, options, sides)
