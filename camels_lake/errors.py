"""The package's exceptions, checks of arguments, and helpers that word error messages."""

import dataclasses
import difflib
import errno
import functools
import inspect
import math
import numbers
import reprlib
import traceback
from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from typing import Any, Literal, ParamSpec, TypeVar

# Whether to retry after a failure. "final": no, it needs a person. "arriving": later, since its
# source files are still being copied. "passing": yes, since the fault may be temporary.
P = ParamSpec("P")
R = TypeVar("R")
Outlook = Literal["final", "arriving", "passing"]

_PASSING_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN),
    *(errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE),
}

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlist = _SHORT_REPR.maxtuple = 12
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = 200


class LakeError(Exception):
    """The base class of every error that camels_lake raises on purpose.

    Attributes
    ----------
    outlook : str
        Whether trying again may help: "final" if not, "arriving" if source files are still being
        copied, or "passing" after a fault that may be temporary, such as a timeout.

    Examples
    --------
    >>> try:
    ...     cl.open_lake("demo/lake").sel(run="CV_0", z=0).particles("gass")
    ... except cl.LakeError as error:
    ...     print(type(error).__name__, error.outlook)
    UsageError final
    """

    def __init__(self, *args: object, outlook: Outlook = "final") -> None:
        super().__init__(*args)
        self.outlook = outlook

    def __reduce__(self) -> Any:
        """Set `outlook` from the error's causes, which pickling drops, and then pickle as usual."""
        self.outlook = outlook_of(self)
        return super().__reduce__()


class UsageError(LakeError, ValueError):
    """An argument or option is wrong.

    It is also a `ValueError`. The message says what was expected.

    Examples
    --------
    >>> try:
    ...     cl.open_lake("demo/lake").sel(run="CV_0", z=0).particles("gass")
    ... except cl.UsageError as error:
    ...     print(str(error).partition(" Choices")[0])
    Unknown species 'gass'. Did you mean 'gas'?
    """


class SourceError(LakeError):
    """A source file is missing, damaged or ambiguous, or contradicts another.

    Examples
    --------
    >>> try:
    ...     cl.ingest("no-such-folder", "unused-lake")
    ... except cl.SourceError as error:
    ...     print("no-such-folder" in str(error))
    True
    """


class UnfinishedError(SourceError):
    """Source files are missing or cut short, as they are while a copy is in progress."""


class MissingDataError(LakeError):
    """The lake does not contain a run, product or field that was asked for.

    Statistics and catalogs take `missing="nan"` or `missing="drop"` to go on without such boxes.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> try:
    ...     box.map_files()
    ... except cl.MissingDataError as error:
    ...     print("never ingested" in str(error))
    True
    """


class NotIngestedError(MissingDataError):
    """The source has a field that the lake lacks, so it must not be taken to be absent."""


class UncorrectedError(MissingDataError):
    """A field was ingested, but those that are needed to correct its values were not."""


class DamagedLakeError(LakeError):
    """A file of the lake is missing or fails its checksum.

    `cl.verify` finds all such files.

    Examples
    --------
    >>> def read_halos(box):
    ...     try:
    ...         return box.catalog("halos")
    ...     except cl.DamagedLakeError as error:
    ...         print(f"Run `camels-lake verify`: {error}")
    """


class OutdatedError(LakeError):
    """Data was replaced or dropped, and its files removed, after the lake was opened.

    An open lake shows the commit at which it was opened. Open it again to see the present one.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake")
    >>> try:
    ...     halos = lake.sel(run="CV_0", z=0).catalog("halos", "GroupMass").compute()
    ... except cl.OutdatedError:
    ...     lake = cl.open_lake("demo/lake")
    """


class StorageError(LakeError):
    """The disk, web server or object store refused a request, or did not answer.

    Its `outlook` is "passing" if the fault may be temporary.

    Examples
    --------
    >>> try:
    ...     lake = cl.open_lake("demo/lake")
    ... except cl.StorageError as error:
    ...     worth_retrying = error.outlook == "passing"
    """


class ResourceError(LakeError):
    """The work does not fit in the memory or on the disk, or needs a GPU that is not usable.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> try:
    ...     parts = [box.particles("gas", "Masses")]
    ... except cl.ResourceError:
    ...     parts = box.blocks("gas", "Masses")
    """


class MissingExtraError(LakeError, ImportError):
    """A feature needs optional libraries that are not installed.

    It is also an `ImportError`. The message names the extra to install.

    Examples
    --------
    >>> def save(table):
    ...     try:
    ...         cl.to_parquet(table, "halos.parquet")
    ...     except ImportError:
    ...         table.to_netcdf("halos.nc")
    """


class IngestError(LakeError):
    """Some products could not be ingested or verified, and all the others were finished.

    Attributes
    ----------
    report : Report
        The outcome of every product, whether it failed or not.

    Examples
    --------
    >>> try:
    ...     report = cl.ingest("CAMELS", "log-lake", run="CV_0", products="sfr", progress=False)
    ... except cl.IngestError as error:
    ...     report = error.report
    >>> len(report.failed)
    0
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class TryLaterError(IngestError):
    """A job is unfinished only because files are still arriving or a fault may be temporary.

    It is a kind of `cl.IngestError`, with the same `report`. Run the job again later.

    Examples
    --------
    >>> def is_finished(job_file):
    ...     try:
    ...         cl.run_job(job_file)
    ...     except cl.TryLaterError:
    ...         return False
    ...     return True
    """


def outlook_of(error: BaseException | None) -> Outlook:
    """Return an error's `Outlook`: "passing" or "arriving" if a retry may help, or else "final".

    The chain of causes is followed until an error has an outlook other than "final". An `OSError`
    such as a timeout or a full disk is "passing".
    """
    if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
        return "passing"
    if isinstance(error, LakeError) and error.outlook != "final":
        return error.outlook
    return "final" if error is None else outlook_of(error.__cause__)


def clear_tracebacks(error: BaseException | None) -> None:
    """Clear the local variables in the tracebacks of an error and of those that preceded it.

    An exception that is kept would otherwise keep the failed work's buffers in memory.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def message_of(error: Exception) -> str:
    """Return an error's message, preceded by the name of its type unless it is a `LakeError`."""
    return str(error) if isinstance(error, LakeError) else f"{type(error).__name__}: {error}"


def short_repr(value: object) -> str:
    """Return a short `repr` of a value for a message, quickly however large the value is."""
    return _SHORT_REPR.repr(value)


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Return up to `limit` names joined by commas, and a count of the rest; "none" if empty."""
    texts = [str(name)[:200] for name in names]
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return (", ".join(texts[:limit]) + remainder) or "none"


def aligned(rows: Collection[Collection[str]]) -> list[str]:
    """Return the lines of a table, whose cells are padded to the width of their columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "1 run" or "1,024 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return a message that refuses `name`, suggests the nearest of `known`, and lists them."""
    by_lower = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(str(name)[:200].lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[close[0]]!r}?" if close else ""
    choices = listing(by_lower.values(), limit=16)
    return f"Unknown {kind} {short_repr(name)}.{hint} Choices: {choices}."


def is_number(value: Any) -> bool:
    """Return whether a value is a finite real number that fits in a float64, and is not a bool."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return False
    return abs(value) < 2**1023 if isinstance(value, int) else math.isfinite(value)


def is_positive(value: Any) -> bool:
    """Return whether a value is a finite real number above zero."""
    return is_number(value) and value > 0


def check_choice(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a UsageError unless `name` is one of `known`. `kind` says what the name stands for."""
    if not isinstance(name, str) or name not in known:
        raise UsageError(unknown_name(kind, name, known))


def check_option(function: str, name: str, known: Collection[str]) -> None:
    """Raise a UsageError of one line, with the nearest option, unless a function has `name`."""
    if name not in known:
        close = difflib.get_close_matches(name[:200].lower(), known, n=1, cutoff=0.5)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {listing(known, 24)}."
        raise UsageError(f"{function} has no option {short_repr(name)}. {hint}")


def refusing_unknown_options(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that an unknown keyword gets the error of `check_option`."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        """Call the function, after checking the names of its keywords."""
        for name in options:
            check_option(function.__name__, name, known)
        return function(*arguments, **options)

    return checked


def check_count(option: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Raise a UsageError unless an option's value is an integer from `minimum` to `maximum`.

    Both ends are included, and a `maximum` of None sets no upper limit. A bool is refused.
    """
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= value and (maximum is None or value <= maximum)):
        allowed = (
            f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        )
        raise UsageError(f"{option} is a whole number {allowed}, not {short_repr(value)}.")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise a MissingExtraError unless the optional `modules`, which `extra` installs, are there.

    `purpose` starts the message, as in "Writing Parquet".
    """
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs {listing(missing)}, from the extra `{extra}`. In the project's "
            f'folder, run `pip install ".[{extra}]"`.'
        )


def check_flags(options: dict[str, Any], names: str) -> None:
    """Raise a UsageError unless the options in `names`, separated by spaces, are True or False.

    Without this check, the text "no" would count as true.
    """
    for name in names.split():
        value = options[name]
        is_array = getattr(value, "ndim", 0) > 0
        if is_array or value not in (True, False):
            raise UsageError(f"{name} is True or False, not {short_repr(value)}.")


def check_units(option: str, value: Any, expected: str | None = None) -> None:
    """Raise a UsageError if a value carries a unit that NumPy would drop, or a list's item does.

    A quantity of astropy, unyt or Pint is always refused. An xarray object is refused if its
    `units` are not the `expected` ones. It is not converted, since arithmetic leaves that attribute
    as it was.
    """
    if isinstance(value, list | tuple):
        are_numbers = {int, float}.issuperset(map(type, value))
        for item in () if are_numbers else value:
            check_units(option, item, expected)
    elif hasattr(value, "dims") and hasattr(value, "attrs"):
        check_units(option, getattr(value, "data", None))
        if expected and value.attrs.get("units", expected) != expected:
            raise UsageError(
                f"{option} is in {value.attrs['units']}, but this query takes {expected}. Read it "
                "in that unit, or convert it and pass its `.values`."
            )
    elif any(getattr(value, name, None) is not None for name in ("unit", "units")):
        raise UsageError(
            f"{option} takes plain numbers, not a quantity with a unit. Convert it to "
            f"{expected or 'the unit that the documentation gives for it'}, and pass its value."
        )


def check_unused(options: Any, names: str, needed: str) -> None:
    """Raise a UsageError if some of a dataclass's fields, which would have no effect, were given.

    `names` are separated by spaces. `needed` says what they would need, as in "without depth=".
    """
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    for name in names.split():
        value = getattr(options, name)
        is_default = isinstance(value, str | numbers.Number | tuple) and value == defaults[name]
        if value is not None and not is_default:
            raise UsageError(f"{name}= has no effect {needed}. Leave it out.")


def byte_size(count: float) -> str:
    """Return a number of bytes as text in decimal units, such as `4.3 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"
