"""Subsets of a selection: the part that has certain products, or a few runs and snapshots."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, check_flags
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList, joined_snapshots
from camels_lake.schema.products import WHOLE_RUN_PRODUCTS


def restrict_to_products(
    listed: SelectionList, products: tuple[str, ...], twins: bool
) -> SelectionList:
    """Return the list of the runs and snapshots in which some box has all the products.

    With `twins`, a box counts only if its N-body twin has them too. Raises `MissingDataError` if
    no box does.
    """
    having = listed.where_possible(lambda part: _restricted(part, products, twins))
    if not listed.dims:
        return having
    # A run that one suite keeps stays in the others, where it may then be a gap.
    listed = _with_runs(listed, frozenset(having.runs))
    own = {(part.suite, part.volume): part.snapshots for part in having.parts}
    kept = joined_snapshots(list(own.values()))
    if WHOLE_RUN_PRODUCTS.issuperset(products) and products:
        return listed
    if listed.by_redshift:
        return listed.with_parts(
            part.at_snapshots(own.get((part.suite, part.volume), part.snapshots))
            for part in listed.parts
        )
    return listed.with_parts(part.at_snapshots(tuple(kept)) for part in listed.parts)


def _with_runs(listed: SelectionList, names: frozenset[str]) -> SelectionList:
    """Return the list of the runs with these names, less any part that has none of them."""
    kept = ([run for run in part.runs if run.name in names] for part in listed.parts)
    pairs = zip(listed.parts, kept, strict=True)
    return listed.with_parts(replace(part, runs=tuple(runs)) for part, runs in pairs if runs)


def _restricted(selection: Selection, products: tuple[str, ...], twins: bool) -> Selection:
    """Return `restrict_to_products` of one suite and volume."""
    check_flags({"twins": twins}, "twins")
    present = np.ones((len(selection.runs), 1), bool)
    sides = [selection, replace(selection, of_twins=True)] if twins else [selection]
    for side in sides:
        # Treat the outputs as named, so that the runs and their twins keep the same ones.
        required = replace(side, named_snapshots=True).requiring(products).confirmed(wholly=True)
        present = present & required.grid.present
        if not present.any():
            raise MissingDataError(required.describe_gaps())
    rows, columns = (np.ravel(present.any(axis=axis)) for axis in (1, 0))
    restricted = replace(selection, runs=tuple(compress(selection.runs, rows)))
    if required.snapshots != selection.snapshots:  # the products cover whole runs
        return restricted.chosen_again(selection)
    return restricted.at_snapshots(tuple(compress(selection.snapshots, columns)))


def subsample(listed: SelectionList, runs: int | None, snapshots: int | None) -> SelectionList:
    """Return the first `runs` runs of each set, at `snapshots` evenly spaced outputs.

    The last output is always included. None leaves that axis as it is. Several suites or volumes
    keep the same runs, and outputs that all of them have if there are any.
    """
    if runs is not None:
        limits.BOXES.check("runs", runs)
        sets = {run.name: run.set for part in listed.parts for run in part.runs}
        names_by_set: defaultdict[str, list[str]] = defaultdict(list)
        for name in listed.runs:
            names_by_set[sets[name]].append(name)
        firsts = (name for names in names_by_set.values() for name in names[:runs])
        listed = _with_runs(listed, frozenset(firsts))
    if snapshots is not None:
        limits.BOXES.check("snapshots", snapshots)
        common = set.intersection(*(set(part.snapshots) for part in listed.parts))
        is_alike = bool(common) and not listed.by_redshift
        listed = listed.with_parts(
            part.at_snapshots(_evenly_spaced(common if is_alike else part.snapshots, snapshots))
            for part in listed.parts
        )
    return listed


def _evenly_spaced(snapshots: Iterable[int], count: int) -> tuple[int, ...]:
    """Return up to `count` of some snapshot numbers, evenly spaced and ending with the last."""
    numbers = sorted(snapshots)
    positions = np.linspace(len(numbers) - 1, 0, min(count, len(numbers))).round().astype(int)
    return tuple(numbers[position] for position in positions[::-1])
