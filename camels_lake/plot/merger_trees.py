"""Plots of one merger tree against cosmic time."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, check_count, refusing_unknown_options
from camels_lake.plot.figures import UNKNOWN_COLOUR, axes_or_new
from camels_lake.plot.labels import axis_label
from camels_lake.plot.scales import suits_log_axis
from camels_lake.query.suite_parts import split_suites

_MIN_AREA, _MAX_AREA = 6, 90  # of a dot, in points^2


@fill_docstring
@refusing_unknown_options
def tree(
    subtree: xr.Dataset, *, hue: str | None = None, branches: int = 40, ax: Axes | None = None
) -> Axes:
    """Draw the merger tree of one object against cosmic age, with its main branch on the left.

    If some ages are not known, the vertical axis is the snapshot's number. This reads no data.

    Parameters
    ----------
    subtree
        The result of `Trees.subtree` for one start.
    hue
        The field that the size and colour of the dots show. By default it is the first that has
        one number for each node.
    branches
        The greatest number of branches to draw. Those that lead to the largest values of `hue` are
        chosen.
    {plots.AX}

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn in.

    Examples
    --------
    >>> trees = cl.open_lake("demo/lake").sel(run="CV_0", z=0).trees("sublink")
    >>> subtree = trees.subtree(0, "SubhaloMass")
    >>> cl.plot.tree(subtree, branches=10).figure.savefig("tree.png")
    """
    if not isinstance(subtree, xr.Dataset) or "branch" not in subtree.coords:
        raise UsageError("A tree is drawn from the result of trees(...).subtree(...).")
    start_count = sum(len(np.unique(part["start"])) for part in split_suites(subtree))
    if start_count != 1:
        raise UsageError(
            f"The tree of one object can be drawn, but this has those of {start_count}."
        )
    fields = [str(name) for name, values in subtree.items() if values.ndim == 1]
    hue = hue or next(iter(fields), "")
    check_choice("field", hue, fields)
    check_count("branches", branches, 1)

    # The nodes come branch by branch, and each branch starts with its latest node.
    values, descendants = subtree[hue].values.astype(float), _descendant_rows(subtree)
    first_rows = np.flatnonzero(np.diff(subtree.branch.values, prepend=-1))
    branch_of_node = np.searchsorted(first_rows, np.arange(len(values)), "right") - 1
    parent_branches = branch_of_node[descendants[first_rows]]
    peaks = np.fmax.reduceat(values, first_rows)
    column_of_node = _branch_columns(parent_branches, peaks, branches)[branch_of_node]
    time = subtree.age if subtree.age.notnull().all() else subtree.snapshot
    points, is_drawn = np.stack([column_of_node, time.values], axis=1), column_of_node >= 0

    ax = axes_or_new(ax)
    corners = np.stack([points[:, 0], points[descendants, 1]], axis=1)
    lines = np.stack([points, corners, points[descendants]], axis=1)[is_drawn]
    ax.add_collection(LineCollection(list(lines), colors=UNKNOWN_COLOUR, linewidths=0.7, zorder=1))
    _draw_nodes(ax, points[is_drawn], values[is_drawn], axis_label(subtree[hue]))
    count_text = f"{len(first_rows):,} branches"
    if len(first_rows) > branches:
        count_text = f"{branches:,} of {count_text}"
    ax.set(xticks=[], xlabel=count_text, ylabel=axis_label(time))
    return ax


def _draw_nodes(ax: Axes, points: np.ndarray, values: np.ndarray, label: str) -> None:
    """Draw a dot at each of `points`, over (node, 2), sized and coloured by its value.

    A colour bar with the `label` is added. Its scale is logarithmic if the values suit that.
    """
    norm = LogNorm() if suits_log_axis(values) else Normalize()
    fractions = np.ma.filled(norm(np.ma.masked_invalid(values)), 0)
    areas = _MIN_AREA * (_MAX_AREA / _MIN_AREA) ** fractions
    x, y = points.T
    ax.scatter(x, y, s=_MIN_AREA, c=UNKNOWN_COLOUR, linewidths=0)  # shows nodes that have no colour
    dots = ax.scatter(x, y, s=areas, c=values, norm=norm, linewidths=0)
    ax.figure.colorbar(dots, ax=ax, label=label)


def _descendant_rows(subtree: xr.Dataset) -> np.ndarray:
    """Return the row of each node's descendant, or the node's own row if it has none."""

    def node_keys(prefix: str) -> list[tuple[int, int]]:
        """Return the (snapshot, id) pairs in the coordinates whose names start with `prefix`."""
        numbers, ids = (subtree[prefix + name].values.tolist() for name in ("snapshot", "id"))
        return list(zip(numbers, ids, strict=True))

    rows = {key: row for row, key in enumerate(node_keys(""))}
    return np.array([rows.get(key, row) for row, key in enumerate(node_keys("descendant_"))])


def _branch_columns(parents: np.ndarray, peaks: np.ndarray, max_branches: int) -> np.ndarray:
    """Return the column in which each branch is drawn, or -1 if it is left out.

    `parents` gives the branch that each one merges into, which for the main branch is itself, and
    `peaks` its greatest value. The `max_branches` branches that lead to the highest peaks are kept.
    Branches that merge earlier lie nearer, so that no lines cross.
    """
    # A branch counts as much as the best one that leads into it, so a chosen one keeps its parent.
    weights = np.nan_to_num(peaks, nan=-np.inf)
    for branch in reversed(range(len(parents))):
        weights[parents[branch]] = max(weights[parents[branch]], weights[branch])
    children: dict[int, list[int]] = {}
    for branch in np.sort(np.argsort(-weights, kind="stable")[:max_branches]).tolist():
        children.setdefault(-1 if parents[branch] == branch else parents[branch], []).append(branch)
    columns, stack = np.full(len(parents), -1), children[-1]
    column = 0
    while stack:
        branch = stack.pop()
        columns[branch] = column
        stack += children.get(branch, [])
        column += 1
    return columns
