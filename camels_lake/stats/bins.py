"""The edges of bins, and the coordinates that label them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from camels_lake.errors import UsageError, is_number, short_repr
from camels_lake.limits import BINS

Bins = int | Sequence[float] | np.ndarray  # a number of bins, or their edges

# By unit, a value that nothing in a simulation stays below. Bins that end below it are logarithms.
_LEAST_TOP_EDGE = dict.fromkeys(["Msun/h", "Msun", "(Msun/h)/(cMpc/h)^3", "Msun/Mpc^3"], 100) | {
    "K": 12
}


def checked_increasing(subject: str, values: Any, min_count: int, max_count: int) -> np.ndarray:
    """Return `min_count` to `max_count` finite, strictly rising numbers as an array of floats.

    Anything else raises a UsageError, whose message starts with `subject`.
    """
    is_sequence = isinstance(values, Sequence) or getattr(values, "ndim", 0) == 1
    items = values[: max_count + 1] if is_sequence else []
    if hasattr(items, "dtype"):
        items = np.asarray(items).tolist()
    if min_count <= len(items) <= max_count and all(map(is_number, items)):
        array = np.array(items, float)
        if np.isfinite(array).all() and (np.diff(array) > 0).all():
            return array
    count = min_count if min_count == max_count else f"{min_count} to {max_count:,}"
    raise UsageError(
        f"{subject} are {count} finite numbers in rising order, not {short_repr(values)}."
    )


def are_edges(bins: Bins) -> bool:
    """Return whether a `bins` option lists edges, rather than giving a number of bins."""
    return not isinstance(bins, str) and (isinstance(bins, Sequence) or np.ndim(bins) > 0)


def one_or_several(values: Any) -> Any:
    """Return an option as a sequence. It may be one number, such as an item of a coordinate."""
    if hasattr(values, "dtype"):
        return np.atleast_1d(np.asarray(values))
    return values if are_edges(values) else [values]


def bin_edges(option: str, bins: Bins, limits: Any = None, log: bool = True) -> np.ndarray:
    """Return the edges that `bins` lists, or those of that number of bins between `limits`.

    A number of bins is spaced evenly in the logarithm if `log`, and otherwise linearly. Invalid
    bins or limits raise a UsageError, in which `option` names the user's option.
    """
    if are_edges(bins):
        return checked_increasing(f"The edges in {option}=", bins, 2, BINS.most + 1)
    BINS.check(option, bins)
    low, high = checked_increasing("With a number of bins, limits", limits, 2, 2)
    if log and low <= 0:
        raise UsageError(
            f"Logarithmic bins cannot start at {low:g}. Their limits are values, not logarithms. "
            "For linear bins, pass log=False."
        )
    space = np.geomspace if log else np.linspace
    return space(low, high, int(bins) + 1)  # type: ignore[arg-type]


def check_not_logarithms(subject: str, edges: Sequence[float] | np.ndarray, units: str) -> None:
    """Raise a UsageError if the edges of some bins are too small to be anything but logarithms."""
    if edges[-1] <= _LEAST_TOP_EDGE.get(units, -np.inf):
        raise logarithms_error(subject, edges, f"they are in {units}")


def logarithms_error(subject: str, edges: Sequence[float] | np.ndarray, reason: str) -> UsageError:
    """Return the error for edges that seem to be logarithms, for the `reason` given."""
    low, high = edges[0], edges[-1]
    return UsageError(
        f"The limits of {subject} run from {low:g} to {high:g}, like logarithms, but {reason}. "
        f"Give the values themselves, such as 10**{low:g} and 10**{high:g}."
    )


def _look_logarithmic(edges: np.ndarray) -> bool:
    """Return whether edges are spaced more evenly in their logarithm than in their value."""
    if edges[0] <= 0:
        return False
    steps, widths = np.diff(np.log(edges)), np.diff(edges)
    return bool(steps.std() / steps.mean() <= widths.std() / widths.mean())


def bin_labels(
    dim: str, edges: np.ndarray, attrs: dict[str, Any], geometric: bool | None = None
) -> dict[str, Any]:
    """Return the xarray coordinates of bins: the centres `dim`, and edges `dim_low` and `dim_high`.

    `attrs` gives their units and long name. By default, the centres are `geometric` if the bins
    look logarithmic. Edges that can only be logarithms themselves raise a UsageError.
    """
    check_not_logarithms(f"the bins of {attrs.get('long_name', dim)}", edges, attrs["units"])
    low, high = edges[:-1], edges[1:]
    is_logarithmic = _look_logarithmic(edges)
    if geometric is None:
        geometric = is_logarithmic
    centers = np.sqrt(low) * np.sqrt(high) if geometric else (low + high) / 2
    units = {"units": attrs["units"]}
    scale = "log" if is_logarithmic else "linear"
    return {
        dim: (dim, centers, {"long_name": attrs.get("long_name", dim), "scale": scale} | units),
        f"{dim}_low": (dim, low, {"long_name": "lower edge of the bin"} | units),
        f"{dim}_high": (dim, high, {"long_name": "upper edge of the bin"} | units),
    }
