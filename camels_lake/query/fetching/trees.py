"""Keeping a query of merger trees within the limit on what it may fetch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from camels_lake.box.trees.histories import RunStarts
from camels_lake.ingestion.on_demand.costs import FetchCost

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.supplier import BoxSupplier, LakeSource

R = TypeVar("R")
_Work = Callable[[RunStarts], R]


def map_within_limit(
    source: "LakeSource",
    kind: str,
    map_runs: Callable[[_Work[R], Sequence[RunStarts]], list[R]],
    work: _Work[R],
    runs: Sequence[RunStarts],
) -> list[R]:
    """Return `map_runs(work, runs)`, unless the first run that fetches shows it to cost too much.

    Which catalogs and columns the trees need shows only as they are read. So runs are taken one by
    one until one has fetched something, and the others are expected to fetch as much.
    """
    results = []
    for position, starts in enumerate(runs, 1):
        supplier = cast("BoxSupplier", starts.reader.supplier)
        results.append(work(starts))
        if supplier.fetched != FetchCost():
            rest = runs[position:]
            cost = supplier.fetched.times(len(rest))
            source.check_cost(cost, f"Reading the {kind} of {len(rest):,} more runs")
            return results + map_runs(work, rest)
    return results
