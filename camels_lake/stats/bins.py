"""The edges of bins, and the coordinates that label them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from camels_lake.errors import UsageError, is_number, short_repr
from camels_lake.limits import BINS

Bins = int | Sequence[float] | np.ndarray


def checked_increasing(word: str, values: Any, least: int, most: int) -> np.ndarray:
    """Raise a UsageError unless these are finite numbers in rising order."""
    is_row = isinstance(values, Sequence) or getattr(values, "ndim", 0) == 1
    listed = values[: most + 1] if is_row else []
    listed = np.asarray(listed).tolist() if hasattr(listed, "dtype") else listed
    real = least <= len(listed) <= most and all(map(is_number, listed))
    array = np.array(listed if real else [np.nan], float)
    if not np.isfinite(array).all() or (np.diff(array) <= 0).any():
        count = least if least == most else f"{least} to {most:,}"
        raise UsageError(
            f"{word} are {count} finite numbers in rising order, not {short_repr(values)}."
        )
    return array


def are_edges(bins: Bins) -> bool:
    return not isinstance(bins, str) and (isinstance(bins, Sequence) or np.ndim(bins) > 0)


def bin_edges(word: str, bins: Bins, limits: Any = None, log: bool = True) -> np.ndarray:
    """From the option `word`, which is the edges themselves or a number of bins within `limits`."""
    if are_edges(bins):
        return checked_increasing(f"The edges in {word}=", bins, 2, BINS.most + 1)
    BINS.check(word, bins)
    low, high = checked_increasing("With a number of bins, limits", limits, 2, 2)
    if log and low <= 0:
        raise UsageError(f"Logarithmic bins cannot start at {low:g}. Pass log=False.")
    return (np.geomspace if log else np.linspace)(low, high, int(bins) + 1)  # type: ignore[arg-type]


def _look_logarithmic(edges: np.ndarray) -> bool:
    """Whether their ratios are more even than their widths."""
    if edges[0] <= 0:
        return False
    steps, widths = np.diff(np.log(edges)), np.diff(edges)
    return bool(steps.std() / steps.mean() <= widths.std() / widths.mean())


def bin_labels(
    dim: str, edges: np.ndarray, attrs: dict[str, Any], geometric: bool | None = None
) -> dict[str, Any]:
    """Centres and edges. By default, the centres of logarithmic bins are `geometric`."""
    low, high, log = edges[:-1], edges[1:], _look_logarithmic(edges)
    geometric = log if geometric is None else geometric
    centers = np.sqrt(low) * np.sqrt(high) if geometric else (low + high) / 2
    units = {"units": attrs["units"]}
    about = {"long_name": attrs.get("long_name", dim), "scale": "log" if log else "linear"}
    return {
        dim: (dim, centers, about | units),
        f"{dim}_low": (dim, low, {"long_name": "lower edge of the bin"} | units),
        f"{dim}_high": (dim, high, {"long_name": "upper edge of the bin"} | units),
    }
