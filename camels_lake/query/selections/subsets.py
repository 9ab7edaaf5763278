"""Subsets of a selection: the part that has certain products, or a few runs and snapshots."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, check_flags
from camels_lake.query.selections.selection import Selection


def restrict_to_products(selection: Selection, products: tuple[str, ...], twins: bool) -> Selection:
    """Return the selection of the runs and snapshots in which some box has all the products.

    With `twins`, a box counts only if its N-body twin has them too. Raises `MissingDataError` if
    no box does.
    """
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


def subsample(selection: Selection, runs: int | None, snapshots: int | None) -> Selection:
    """Return the first `runs` runs of each set, at `snapshots` evenly spaced outputs.

    The last output is always included. None leaves that axis as it is.
    """
    if runs is not None:
        limits.BOXES.check("runs", runs)
        count_by_set: Counter[str] = Counter()
        first_runs = []
        for run in selection.runs:
            count_by_set[run.set] += 1
            if count_by_set[run.set] <= runs:
                first_runs.append(run)
        selection = replace(selection, runs=tuple(first_runs))
    if snapshots is not None:
        limits.BOXES.check("snapshots", snapshots)
        numbers = sorted(selection.snapshots)
        positions = (
            np.linspace(len(numbers) - 1, 0, min(snapshots, len(numbers))).round().astype(int)
        )
        selection = selection.at_snapshots(tuple(numbers[p] for p in positions[::-1]))
    return selection
