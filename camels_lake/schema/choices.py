"""Interpreting the value of one selection option, such as `run=` or `z=`.

A *choice* is such a value: a scalar, a list, a slice, or None for everything. `Selector`, in
`selector.py`, combines the choices of all six options.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, listing, short_repr
from camels_lake.schema.outputs import ListedOutputs, log_distance
from camels_lake.schema.suites import natural_key

Missing = Literal["raise", "nan", "drop"]  # what a query does about a box that is not stored
Errors = Literal["raise", "nan"]  # what a query does about a box whose statistic fails
NameChoice = str | Iterable[str] | slice | None
NumberChoice = float | Iterable[float] | slice | None

# If outputs are not listed, `z=` matches one whose a is within this fraction of its own.
MAX_SCALE_FACTOR_ERROR = 0.05


def is_scalar(choice: object) -> bool:
    """Return whether a choice is a single string or number, or a zero-dimensional array."""
    return isinstance(choice, str | numbers.Number) or getattr(choice, "ndim", None) == 0


def as_list(option: str, choice: Any, item_type: type, expected: str) -> list[Any]:
    """Return a scalar or a sequence as a list of Python values, checking their type.

    Raises `UsageError` if the list is empty or an item is not an `item_type`. The message names the
    `option` and says that it takes `expected`, such as "a name". It is also raised for a bool, and
    for more items than `limits.LIST` allows.
    """
    if hasattr(choice, "ndim"):
        limits.LIST.check_length(f"{option}=", choice)
        choice = np.asarray(choice).tolist()
    is_sequence = isinstance(choice, Iterable) and not is_scalar(choice)
    items = limits.LIST.listed(f"{option}=", choice) if is_sequence else [choice]
    if not items or not all(isinstance(i, item_type) and not isinstance(i, bool) for i in items):
        raise UsageError(
            f"{option}= takes {expected}, a list or a slice, not {short_repr(choice)}."
        )
    return items


def check_not_a_range(option: str, choice: Any) -> None:
    """Raise `UsageError` for a tuple of two values, which may be meant as the ends of a range.

    Names pass unless they are numbered runs of one set, with others between them.
    """
    if not (isinstance(choice, tuple) and len(choice) == 2):
        return
    if all(isinstance(end, str) for end in choice):
        (set_name, _, first), (other, _, last) = (end.partition("_") for end in choice)
        are_numbered = set_name == other and first.isdecimal() and last.isdecimal()
        if not are_numbered or abs(int(last) - int(first)) < 2:
            return
    ends = ", ".join(map(short_repr, choice))
    raise UsageError(
        f"{option}=({ends}) is ambiguous. Write slice({ends}) for the range, or [{ends}] for "
        "just those two."
    )


def choice_from_text(text: str, convert: Callable[[str], Any]) -> Any:
    """Parse a choice written as text: `90` is a scalar, `44,90` a list and `80:90` a slice.

    `convert` turns each token into a value, as `int`, `float` or `str` would. Any other text raises
    `UsageError`.
    """
    try:
        if ":" in text and "," in text:  # otherwise the list would pass for the name of one end
            raise ValueError
        if ":" in text:
            ends = (end.strip() for end in text.split(":"))
            start, stop = (convert(end) if end else None for end in ends)
            return slice(start, stop)
        items = [convert(token.strip()) for token in text.split(",") if token.strip()]
        return items if "," in text else items[0]
    except (ValueError, IndexError):
        raise UsageError(
            f"{short_repr(text)} is not a value, a list A,B or one range A:B."
        ) from None


def slice_bounds(option: str, choice: slice) -> tuple[float, float]:
    """Return the lower and upper bounds of a slice of numbers. An open end is infinite.

    Reversed ends are swapped. A step, or an end that is not a number, raises `UsageError`.
    """
    ends = [choice.start, choice.stop]
    # NaN is the one number that does not equal itself.
    are_numbers = (end is None or (isinstance(end, numbers.Real) and end == end) for end in ends)
    if choice.step is not None or not all(are_numbers):
        raise UsageError(
            f"{option}= takes a slice of two numbers and no step, not {short_repr(choice)}."
        )
    start = -math.inf if choice.start is None else choice.start
    stop = math.inf if choice.stop is None else choice.stop
    return min(start, stop), max(start, stop)


def _slice_step(option: str, choice: slice) -> int:
    """Return a slice's step, which is 1 by default and must be a whole number other than 0."""
    step = 1 if choice.step is None else choice.step
    if not isinstance(step, numbers.Integral) or step == 0:
        raise UsageError(f"The step of {option}= is a whole number other than zero, not {step!r}.")
    return int(step)


def select_names(option: str, choice: NameChoice, known: Iterable[str] = ()) -> list[str] | None:
    """Return the names that a choice stands for, or None if the choice is None.

    A name or a list is returned as a list, whether or not its names are `known`. A slice takes
    the `known` names between its ends, both included, in natural order.
    """
    if choice is None:
        return None
    if not isinstance(choice, slice):
        return [str(name) for name in as_list(option, choice, str, "a name")]
    if not all(isinstance(end, str | None) for end in (choice.start, choice.stop)):
        raise UsageError(f"{option}= takes a slice of names, not {short_repr(choice)}.")
    return [
        name
        for name in sorted(known, key=natural_key)
        if choice.start is None or natural_key(name) >= natural_key(choice.start)
        if choice.stop is None or natural_key(name) <= natural_key(choice.stop)
    ][:: _slice_step(option, choice)]


def check_output_choice(snapshot: NumberChoice, z: NumberChoice) -> None:
    """Raise `UsageError` if `snapshot` or `z` has the wrong type, or if both are given."""
    if snapshot is not None and z is not None:
        raise UsageError("Choose by snapshot= or by z=, not by both.")
    if isinstance(snapshot, slice):
        slice_bounds("snapshot", slice(snapshot.start, snapshot.stop))
        _slice_step("snapshot", snapshot)
    elif snapshot is not None:
        _snapshot_list(snapshot)
    elif isinstance(z, slice):
        slice_bounds("z", z)
    elif z is not None:
        _redshift_list(z)


def _snapshot_list(snapshot: NumberChoice) -> list[int]:
    """Return one or more snapshot numbers as a list of ints."""
    return [int(n) for n in as_list("snapshot", snapshot, numbers.Integral, "a whole number")]


def _redshift_list(z: NumberChoice) -> list[float]:
    """Return one or more redshifts as a list of numbers."""
    return as_list("z", z, numbers.Real, "a number")


def select_snapshots(
    snapshot: NumberChoice,
    z: NumberChoice,
    listed: ListedOutputs | None,
    scale_factors: Mapping[int, float],
) -> list[int]:
    """Return the snapshot numbers that `snapshot` or `z` chooses; if both are None, all that exist.

    `listed` has the outputs of the selected sets, or is None for the user's own suite or volume.
    `scale_factors` maps the number of each existing output to its scale factor. A slice takes only
    existing outputs. A number, or a redshift among `listed` outputs, names its output whether or
    not that exists. Any other redshift takes the nearest existing output, and raises
    `MissingDataError` if none is near. `UsageError` is raised for a number or redshift outside the
    possible range, and for two redshifts that give one output.
    """
    existing = sorted(scale_factors)
    if isinstance(snapshot, slice):
        low, high = slice_bounds("snapshot", slice(snapshot.start, snapshot.stop))
        within = [number for number in existing if low <= number <= high]
        return within[:: _slice_step("snapshot", snapshot)]
    if isinstance(z, slice):
        low, high = slice_bounds("z", z)
        nominal = listed.scale_factors if listed else scale_factors
        # A redshift may match exactly, or rounded to two decimals as in the release's file names,
        # so that slice(0, 2) includes z = 2.002.
        return [
            number
            for number in existing
            if any(low <= round(1 / nominal[number] - 1, decimals) <= high for decimals in (2, 9))
        ]
    if z is not None:
        return _snapshots_at_redshifts(_redshift_list(z), listed, scale_factors)
    if snapshot is None:
        return existing
    chosen = _snapshot_list(snapshot)
    last = len(listed.scale_factors) - 1 if listed else limits.SNAPSHOT.most
    if out_of_range := [number for number in chosen if not 0 <= number <= last]:
        raise UsageError(
            f"Snapshots of {listed.volume if listed else 'a run'} count from 0 to {last:,}; "
            f"there is no {listing(out_of_range)}."
        )
    return chosen


def _snapshots_at_redshifts(
    redshifts: list[float], listed: ListedOutputs | None, scale_factors: Mapping[int, float]
) -> list[int]:
    """Return the number of the output nearest to each redshift.

    Raises `UsageError` if two different redshifts give one output, which would pass for two.
    """
    number_of: dict[float, int] = {}
    for z in dict.fromkeys(redshifts):
        number = _snapshot_at_redshift(z, listed, scale_factors)
        if other := [earlier for earlier, taken in number_of.items() if taken == number]:
            a = listed.scale_factors[number] if listed else scale_factors[number]
            raise UsageError(
                f"z = {other[0]:g} and z = {z:g} both give snapshot {number}, at "
                f"z = {abs(1 / a - 1):.2f}, the nearest output that the selected sets have. Leave "
                "one out, or choose by snapshot=."
            )
        number_of[z] = number
    return [number_of[z] for z in redshifts]


def _snapshot_at_redshift(
    z: float, listed: ListedOutputs | None, scale_factors: Mapping[int, float]
) -> int:
    """Return the number of the output nearest to a redshift, or raise if none is near.

    The candidates are the `listed` outputs if there are any, and else those of `scale_factors`.
    The error is `UsageError` for the former or for an invalid redshift, and `MissingDataError` for
    the latter if none is within 5% in a.
    """
    if not -1 < z < math.inf:
        raise UsageError(f"z = {z} is not a redshift.")
    a = 1 / (1 + z)
    if listed:
        if (number := listed.nearest(a)) is None:
            first = 1 / listed.scale_factors[0] - 1
            raise UsageError(
                f"z = {z:g} is outside the release's outputs, from z = {first:.0f} to 0."
            )
        return number
    nearest = min(
        scale_factors, key=lambda number: log_distance(a, scale_factors[number]), default=None
    )
    if nearest is None or abs(scale_factors[nearest] / a - 1) > MAX_SCALE_FACTOR_ERROR:
        redshifts = listing(
            (f"{abs(1 / time - 1):.2f}" for _, time in sorted(scale_factors.items())), limit=16
        )
        raise MissingDataError(
            f"No snapshot lies within 5% in a of z = {z:g}. There are z = {redshifts}."
        )
    return nearest
