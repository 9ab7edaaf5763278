"""The exceptions of the package, and the phrases their messages share."""

import difflib
import errno
import math
import numbers
import reprlib
import traceback
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from typing import Any, Literal

# Whether a failure needs a person, or its files are still arriving, or another try may work.
Outlook = Literal["final", "arriving", "passing"]

_PASSING_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN),
    *(errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE),
}

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 12
_SHORT.maxstring = _SHORT.maxother = 200


class LakeError(Exception):
    """Base of every error that camels_lake raises on purpose."""

    def __init__(self, *args: object, outlook: Outlook = "final") -> None:
        super().__init__(*args)
        self.outlook = outlook

    def __reduce__(self) -> Any:
        self.outlook = outlook_of(self)  # pickling drops the cause
        return super().__reduce__()


class UsageError(LakeError, ValueError):
    """An argument is wrong."""


class SourceError(LakeError):
    """A source file is missing, damaged or ambiguous."""


class UnfinishedError(SourceError):
    """Source files look like a copy that is not finished."""


class MissingDataError(LakeError):
    """The lake does not hold what was asked for."""


class DamagedLakeError(LakeError):
    """A file of the lake is missing or fails its checksum."""


class OutdatedError(LakeError):
    """Data was replaced or dropped, and then removed, after the lake was opened."""


class StorageError(LakeError):
    """The disk or object store refused a request."""


class ResourceError(LakeError):
    """The job does not fit in the memory or disk at hand."""


class MissingExtraError(LakeError, ImportError):
    """A feature needs optional libraries that are not installed."""


class IngestError(LakeError):
    """Some units failed. The others were finished, and `report` lists them all."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class TryLaterError(IngestError):
    """A job's only failures are files that are still arriving, and faults that may pass."""


def outlook_of(error: BaseException | None) -> Outlook:
    """As the error says, or else as its causes do."""
    if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
        return "passing"
    if isinstance(error, LakeError) and error.outlook != "final":
        return error.outlook
    return "final" if error is None else outlook_of(error.__cause__)


def clear_tracebacks(error: BaseException | None) -> None:
    """Free the buffers of the work that failed, which a kept exception would otherwise hold."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, LakeError) else f"{type(error).__name__}: {error}"


def short_repr(value: object) -> str:
    """A value for a message: short, and quick to make however long the value is."""
    return _SHORT.repr(value)


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Names joined by commas, cut short after `most`."""
    words = [str(name)[:200] for name in names]
    rest = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return (", ".join(words[:limit]) + rest) or "none"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A sentence that refuses `name` and offers the nearest of `known`."""
    by_lower = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(str(name)[:200].lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[close[0]]!r}?" if close else ""
    return (
        f"Unknown {kind} {short_repr(name)}.{hint} Choices: {listing(by_lower.values(), limit=16)}."
    )


def is_number(value: Any) -> bool:
    """Whether it is a finite real number that a double can hold, and no flag."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and (abs(value) < 2**1023 if isinstance(value, int) else math.isfinite(value))


def is_positive(value: Any) -> bool:
    return is_number(value) and value > 0


def check_choice(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a UsageError unless `name` is one of `known`."""
    if not isinstance(name, str) or name not in known:
        raise UsageError(unknown_name(kind, name, known))


def check_count(option: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Raise a UsageError unless `value` is a whole number from `least` to `most`, if given."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and minimum <= value and (maximum is None or value <= maximum)):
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
    """Raise a UsageError unless these options are True or False: the text "no" would be true."""
    for word in names.split():
        if getattr(value := options[word], "ndim", 0) or value not in (True, False):
            raise UsageError(f"{word} is True or False, not {short_repr(value)}.")


def check_unitless(option: str, value: Any) -> None:
    """Raise a UsageError for a quantity of astropy, unyt or Pint, whose unit NumPy would drop."""
    if isinstance(value, list | tuple):
        for item in value[:3]:  # enough for x, y and z
            check_unitless(option, item)
    elif not hasattr(value, "attrs") and (hasattr(value, "unit") or hasattr(value, "units")):
        raise UsageError(
            f"{option} takes plain numbers, not a quantity with a unit. Convert it to the units of "
            "the query, by default comoving Mpc/h and Msun/h, and pass its value."
        )


def byte_size(count: float) -> str:
    """A number of bytes in decimal units, such as `4.3 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"
