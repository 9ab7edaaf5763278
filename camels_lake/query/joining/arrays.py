"""Stacking the arrays of several suites and volumes, over the union of their runs and snapshots."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import chain, product
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError, listing
from camels_lake.query.coordinates import GRID_DIMS, TRIANGLE_EDGES, label_variable
from camels_lake.query.joining.placement import stretches_of
from camels_lake.query.joining.variables import (
    Gap,
    Member,
    Result,
    holders_of,
    is_shared,
    joined_result,
    joined_variable,
    labels_of,
    nan_gap,
    unlike_bins_error,
)
from camels_lake.query.selections.selection_list import LIST_DIMS, SelectionList, joined_snapshots
from camels_lake.schema.suites import natural_key

_LABELS = frozenset([*LIST_DIMS, *GRID_DIMS, "set"])


def join_results(results: Sequence[Result]) -> Any:
    """Return results of different suites or volumes as one, which is lazy if they are.

    It has the dimensions `suite` and `volume` as far as the results differ in them, or have them.
    Raises `UsageError` if a result does not say what it is of, or two are of the same.
    """
    for result in results:
        if absent := [dim for dim in LIST_DIMS if dim not in result.coords]:
            raise UsageError(
                f"Results are joined by their coordinate {absent[0]}, but one has none."
            )
    pairs = [pair for r in results for pair in product(*(labels_of(r, d) for d in LIST_DIMS))]
    if len(set(pairs)) < len(pairs):
        raise UsageError(
            "Only results of different suites or volumes can be joined, but these are of "
            f"{listing(map(' '.join, pairs))}."
        )
    labels: dict[str, list[Any]] = {}
    for dim, names in zip(LIST_DIMS, zip(*pairs, strict=True), strict=True):
        if len(set(names)) > 1 or any(dim in result.dims for result in results):
            labels[dim] = list(dict.fromkeys(names))
    return _stacked(results, labels, None, nan_gap, {}) if labels else results[0]


def join_arrays(
    listed: SelectionList,
    results: Sequence[Result],
    shared: Collection[Hashable] = (),
    *,
    gap: Gap = nan_gap,
    runs_per_chunk: int = 0,
) -> Any:
    """Return the results of a list's parts as one, over those of suite and volume that are lists.

    Of the coordinates that are equal in all parts, those in `shared` do not get these dimensions.
    """
    if not listed.dims:
        return results[0]
    labels: dict[str, list[Any]] = {"suite": list(listed.suites), "volume": list(listed.volumes)}
    labels = {dim: labels[dim] for dim in listed.dims}
    if "run" in listed.parts[0].dims:
        labels["run"] = list(listed.runs)
    return _stacked(results, labels, shared, gap, {"run": runs_per_chunk})


def _stacked(
    results: Sequence[Result],
    labels: dict[str, list[Any]],
    shared: Collection[Hashable] | None,
    gap: Gap,
    steps: Mapping[Hashable, int],
) -> Any:
    """Return results placed at their `labels`, by default all their runs and snapshots.

    `shared` names the coordinates that are left as they are if equal in all results; None for any.
    """
    dims = [dim for dim in LIST_DIMS if dim in labels]
    for dim in GRID_DIMS:
        has_dim = [dim in result.dims for result in results]
        if any(has_dim) and not all(has_dim):
            raise UsageError(f"Only some of the results lie over {dim}. Select it alike in all.")
        if all(has_dim) and dim not in labels:
            merge = _joined_runs if dim == "run" else joined_snapshots
            labels[dim] = merge([labels_of(result, dim) for result in results])
    members = [Member.of(result, dims) for result in results]
    for member, result in zip(members, results, strict=True):
        for dim, joined in labels.items():
            member.stretches[dim] = stretches_of(labels_of(result, dim), joined)
    sizes: dict[Hashable, int] = {dim: len(joined) for dim, joined in labels.items()}
    variables: dict[Hashable, xr.Variable] = {}
    by_name = holders_of(members)
    for name, holders in by_name.items():  # first, since unlike bins explain any other difference
        is_index = name not in labels and holders[0].variables[name].dims == (name,)
        if (is_index or name in TRIANGLE_EDGES) and not is_shared(name, holders):
            raise unlike_bins_error(name, holders)
    for name, holders in by_name.items():
        first, is_data = holders[0].variables[name], name in holders[0].data_names
        may_be_shared = shared is None or name in shared or name in _LABELS or name in first.dims
        is_of_boxes = is_data or any(dim in labels for dim in first.dims)
        if name in labels:
            variables[name] = label_variable(str(name), labels[str(name)], first.attrs)
        elif name == "set" and first.dims == ("run",):
            variables[name] = _sets_of_runs(holders, labels["run"])
        elif may_be_shared and not is_of_boxes and is_shared(name, holders):
            variables[name] = first
        else:
            fill = gap if is_data else nan_gap
            variables[name] = joined_variable(name, holders, dims, sizes, steps, fill)
    return joined_result(results, members, variables, dims)


def _joined_runs(lists: Sequence[list[str]]) -> list[str]:
    """Return the names in some lists of runs: as they are if all agree, else in natural order."""
    if all(names == lists[0] for names in lists):
        return lists[0]
    return sorted(set(chain(*lists)), key=natural_key)


def _sets_of_runs(members: Sequence[Member], runs: list[str]) -> xr.Variable:
    """Return the coordinate `set` over `run`. Raise `UsageError` if members disagree on a run's."""
    sets: dict[str, str] = {}
    for member in members:
        own = (member.variables[name].values.tolist() for name in ("run", "set"))
        for run, name in zip(*own, strict=True):
            if sets.setdefault(run, name) != name:
                raise UsageError(
                    f"The run {run} is in the set {name} of {member.name}, but elsewhere in "
                    f"{sets[run]}. Select one of the two sets."
                )
    return label_variable("run", [sets[run] for run in runs])


def zero_gap(dtype: np.dtype) -> np.ndarray:
    """Return the gap of an index, where an absent box has no product and no bytes: False or 0."""
    return np.zeros((), dtype) if dtype.kind in "biu" else nan_gap(dtype)
