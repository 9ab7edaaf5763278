"""One merger tree."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize

from camels_lake.errors import UsageError, check_choice, check_count
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label
from camels_lake.plot.scales import is_wide

_AREAS = 6, 90  # of the smallest and the largest dot, in points^2


def tree(
    subtree: xr.Dataset, *, hue: str | None = None, branches: int = 40, ax: Axes | None = None
) -> Axes:
    """The `subtree` of one object against cosmic age, with its main branch on the left.

    Dots show the field `hue`, by default the first. Only that many `branches` are drawn: those
    that lead to its greatest values.
    """
    if not isinstance(subtree, xr.Dataset) or "branch" not in subtree.coords:
        raise UsageError("A tree is drawn from the result of trees(...).subtree(...).")
    if (count := len(np.unique(subtree["start"]))) != 1:
        raise UsageError(f"The tree of one object can be drawn, but this holds those of {count}.")
    fields = [str(name) for name, values in subtree.items() if values.ndim == 1]
    check_choice("field", hue := hue or next(iter(fields), ""), fields)
    check_count("branches", branches, 1)
    values, branch, later = (
        subtree[hue].values.astype(float),
        subtree.branch.values,
        _later(subtree),
    )
    heads = np.flatnonzero(np.diff(branch, prepend=-1))
    own = np.searchsorted(heads, np.arange(len(branch)), "right") - 1
    columns = _columns(own[later[heads]], np.fmax.reduceat(values, heads), branches)
    time = subtree.age if subtree.age.notnull().all() else subtree.snapshot
    points, shown = np.stack([columns[own], time.values], axis=1), columns[own] >= 0

    ax = axes_or_new(ax)
    corners = np.stack([points[:, 0], points[later, 1]], axis=1)
    lines = np.stack([points, corners, points[later]], axis=1)[shown]
    ax.add_collection(LineCollection(list(lines), colors=UNKNOWN_COLOUR, linewidths=0.7, zorder=1))
    values = values[shown]
    norm = LogNorm() if is_wide(values) else Normalize()
    shares = np.ma.filled(norm(np.ma.masked_invalid(values)), 0)
    areas = _AREAS[0] * (_AREAS[1] / _AREAS[0]) ** shares
    x, y = points[shown].T
    ax.scatter(x, y, s=_AREAS[0], c=UNKNOWN_COLOUR, linewidths=0)
    dots = ax.scatter(x, y, s=areas, c=values, norm=norm, linewidths=0)
    ax.figure.colorbar(dots, ax=ax, label=axis_label(subtree[hue]))
    drawn = f"{branches:,} of " if len(heads) > branches else ""
    ax.set(xticks=[], xlabel=f"{drawn}{len(heads):,} branches", ylabel=axis_label(time))
    return ax


def _later(subtree: xr.Dataset) -> np.ndarray:
    """The row of each node's descendant; its own if there is none."""

    def keys(prefix: str) -> list[tuple[int, int]]:
        numbers, ids = (subtree[prefix + name].values.tolist() for name in ("snapshot", "id"))
        return list(zip(numbers, ids, strict=True))

    rows = {key: row for row, key in enumerate(keys(""))}
    return np.array([rows.get(key, row) for row, key in enumerate(keys("descendant_"))])


def _columns(parents: np.ndarray, peaks: np.ndarray, most: int) -> np.ndarray:
    """Where each branch is drawn, or -1. Earlier mergers lie nearer, so that no lines cross."""
    weights = np.nan_to_num(peaks, nan=-np.inf)
    for branch in reversed(range(len(parents))):
        weights[parents[branch]] = max(weights[parents[branch]], weights[branch])
    children: dict[int, list[int]] = {}
    for branch in np.sort(np.argsort(-weights, kind="stable")[:most]).tolist():
        children.setdefault(-1 if parents[branch] == branch else parents[branch], []).append(branch)
    columns, waiting = np.full(len(parents), -1), children[-1]
    for column in range(most):
        if waiting:
            columns[branch := waiting.pop()] = column
            waiting += children.get(branch, [])
    return columns
