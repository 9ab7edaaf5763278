"""Parts of a selection, for work that need not or cannot take all of it."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, check_flags
from camels_lake.query.selections.selection import Selection


def restrict_to_products(selection: Selection, products: tuple[str, ...], twins: bool) -> Selection:
    check_flags({"twins": twins}, "twins")
    present = np.ones((len(selection.runs), 1), bool)
    for side in [selection, replace(selection, of_twins=True)][: 1 + twins]:
        # As if the outputs were named, so that both sides keep the same ones.
        needy = replace(side, named_snapshots=True).requiring(products)
        present = present & needy.grid.present
        if not present.any():
            raise MissingDataError(needy.describe_gaps())
    rows, columns = (np.ravel(present.any(axis=axis)) for axis in (1, 0))
    kept = replace(selection, runs=tuple(compress(selection.runs, rows)))
    if needy.snapshots != selection.snapshots:  # products of whole runs
        return kept
    return replace(kept, chosen_snapshots=tuple(compress(selection.snapshots, columns)))


def subsample(selection: Selection, runs: int | None, snapshots: int | None) -> Selection:
    if runs is not None:
        limits.BOXES.check("runs", runs)
        seen: Counter[str] = Counter()
        first = []
        for run in selection.runs:
            seen[run.set] += 1
            if seen[run.set] <= runs:
                first.append(run)
        selection = replace(selection, runs=tuple(first))
    if snapshots is not None:
        limits.BOXES.check("snapshots", snapshots)
        held = sorted(selection.snapshots)
        places = np.linspace(len(held) - 1, 0, min(snapshots, len(held))).round().astype(int)
        selection = replace(selection, chosen_snapshots=tuple(held[p] for p in places[::-1]))
    return selection
