"""The words that choose runs and snapshots, which mean the same in a source and in a lake."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, listing, short_repr
from camels_lake.schema.outputs import SCALE_FACTORS, log_distance, nearest_output
from camels_lake.schema.suites import is_release_volume, natural_key

Missing = Literal["raise", "nan", "drop"]
Errors = Literal["raise", "nan"]
NameChoice = str | Iterable[str] | slice | None
NumberChoice = float | Iterable[float] | slice | None

_FARTHEST = 0.05  # in a, outside the release's volumes


def is_scalar(choice: object) -> bool:
    return isinstance(choice, str | numbers.Number) or getattr(choice, "ndim", None) == 0


def as_list(option: str, choice: Any, kind: type, example: str) -> list[Any]:
    """A scalar or a sequence as a list of Python values, all of one kind."""
    if hasattr(choice, "ndim"):
        limits.LIST.check_length(f"{option}=", choice)
        choice = np.asarray(choice).tolist()
    several = isinstance(choice, Iterable) and not is_scalar(choice)
    items = limits.LIST.listed(f"{option}=", choice) if several else [choice]
    if not items or not all(isinstance(i, kind) and not isinstance(i, bool) for i in items):
        raise UsageError(f"{option}= takes {example}, a list or a slice, not {short_repr(choice)}.")
    return items


def choice_from_text(text: str, kind: Callable[[str], Any]) -> Any:
    """`90` is a scalar, `44,90` a list and `80:90` a slice."""
    try:
        if ":" in text and "," in text:  # or the list would pass for the name of an end
            raise ValueError
        if ":" in text:
            start, stop = (kind(end.strip()) if end.strip() else None for end in text.split(":"))
            return slice(start, stop)
        items = [kind(word.strip()) for word in text.split(",") if word.strip()]
        return items if "," in text else items[0]
    except (ValueError, IndexError):
        raise UsageError(
            f"{short_repr(text)} is not a value, a list A,B or one range A:B."
        ) from None


def slice_bounds(option: str, choice: slice) -> tuple[float, float]:
    """The ends of a slice of numbers, lower first."""
    ends = [choice.start, choice.stop]
    real = (end is None or (isinstance(end, numbers.Real) and end == end) for end in ends)
    if choice.step is not None or not all(real):
        raise UsageError(
            f"{option}= takes a slice of two numbers and no step, not {short_repr(choice)}."
        )
    low, high = -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]
    return min(low, high), max(low, high)


def _slice_step(word: str, choice: slice) -> int:
    step = 1 if choice.step is None else choice.step
    if not isinstance(step, numbers.Integral) or step == 0:
        raise UsageError(f"The step of {word}= is a whole number other than zero, not {step!r}.")
    return int(step)


def select_names(option: str, choice: NameChoice, known: Iterable[str] = ()) -> list[str] | None:
    """The names chosen. A slice takes those of `known` between its ends, both included."""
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


def select_snapshots(
    snapshot: NumberChoice, z: NumberChoice, volume: str, times: Mapping[int, float]
) -> list[int]:
    """The snapshot numbers chosen, given the scale factors of those that exist.

    A slice takes those that exist. A number or a redshift means the same whatever exists.
    """
    if snapshot is not None and z is not None:
        raise UsageError("Choose by snapshot= or by z=, not by both.")
    released = is_release_volume(volume)
    if isinstance(snapshot, slice):
        low, high = slice_bounds("snapshot", slice(snapshot.start, snapshot.stop))
        within = [number for number in sorted(times) if low <= number <= high]
        return within[:: _slice_step("snapshot", snapshot)]
    if isinstance(z, slice):
        low, high = slice_bounds("z", z)
        nominal = {n: SCALE_FACTORS[n] if released else times[n] for n in sorted(times)}
        # Exactly or to two decimals, as in the release's labels: slice(0, 2) includes z = 2.002.
        return [
            number
            for number, a in nominal.items()
            if any(low <= round(1 / a - 1, decimals) <= high for decimals in (2, 9))
        ]
    if z is not None:
        return [
            _snapshot_at_redshift(item, released, times)
            for item in as_list("z", z, numbers.Real, "a number")
        ]
    if snapshot is None:
        return sorted(times)
    chosen = [
        int(item) for item in as_list("snapshot", snapshot, numbers.Integral, "a whole number")
    ]
    last = len(SCALE_FACTORS) - 1 if released else limits.SNAPSHOT.most
    if beyond := [n for n in chosen if not 0 <= n <= last]:
        raise UsageError(
            f"Snapshots of {volume} count from 0 to {last:,}; there is no {listing(beyond)}."
        )
    return chosen


def _snapshot_at_redshift(z: float, released: bool, times: Mapping[int, float]) -> int:
    if not -1 < z < math.inf:
        raise UsageError(f"z = {z} is not a redshift.")
    a = 1 / (1 + z)
    if released:
        if (number := nearest_output(a)) is None:
            raise UsageError(f"z = {z:g} is outside the release's outputs, from z = 15 to 0.")
        return number
    nearest = min(times, key=lambda number: log_distance(a, times[number]), default=None)
    if nearest is None or abs(times[nearest] / a - 1) > _FARTHEST:
        held = listing((f"{abs(1 / time - 1):.2f}" for _, time in sorted(times.items())), limit=16)
        raise MissingDataError(
            f"No snapshot lies within 5% in a of z = {z:g}. There are z = {held}."
        )
    return nearest
