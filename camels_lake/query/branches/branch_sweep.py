"""A sweep over the boxes that some branches pass through, in which each box has its own options."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.box.catalogs.columns import ID
from camels_lake.box.tracing import reader_of
from camels_lake.errors import MissingDataError, UsageError, listing
from camels_lake.execution.tasks import warn_user
from camels_lake.query.fetching.plan import on_preview
from camels_lake.query.provenance.recording import sweep_provenance
from camels_lake.query.selections.boxes import GAP, BoxLookup, boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import LIST_DIMS, SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.graph import SweepGraph
from camels_lake.query.sweeps.planning import SweepPlan
from camels_lake.query.sweeps.tokens import sweep_token
from camels_lake.query.sweeps.worker import SweepSpec
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.record import Provenance
from camels_lake.results.provenance_attributes import joined_record
from camels_lake.results.statistics.statistic import BoundStatistic
from camels_lake.schema.products import ROW
from camels_lake.store.log import RunKey
from camels_lake.store.records import digest, fingerprint

BoxName = tuple[RunKey, int]
# Takes a box's name and what was prepared for it, and returns that box's own options.
MakeOptions = Callable[[BoxName, Any], dict[str, Any]]


class BranchGroup(NamedTuple):
    """The branches of one suite and volume."""

    selection: Selection  # their runs, at all the outputs of the branches
    rows: np.ndarray  # the branches' rows in the result, run by run
    runs: np.ndarray  # for each of those, the index of its run in the selection

    def rows_by_run(self) -> list[np.ndarray]:
        """Return the rows of each run of the selection."""
        return np.split(self.rows, self.runs.searchsorted(np.arange(1, len(self.selection.runs))))


def branch_groups(listed: SelectionList, branches: xr.Dataset) -> list[BranchGroup]:
    """Return the branches of each suite and volume that has any.

    Without any branch there is one group of no rows, whose runs can still give a template.
    """
    names, outputs, groups = branches.run.values, tuple(branches.snapshot.values.tolist()), []
    at_outputs = listed.changed(chosen_snapshots=outputs, output_choices=None, named_snapshots=True)
    for part in at_outputs.with_user_fields().parts:
        is_own = np.ones(len(names), bool)
        for dim in filter(listed.dims.__contains__, LIST_DIMS):
            is_own &= branches[dim].values == getattr(part, dim)
        rows, known = np.flatnonzero(is_own), {run.name: run for run in part.runs}
        indices: dict[str, int] = {}
        runs = np.array([indices.setdefault(name, len(indices)) for name in names[rows]], int)
        if not len(names):
            return [BranchGroup(part, rows, runs)]
        if indices:
            order = runs.argsort(kind="stable")
            selection = replace(part, runs=tuple(known[name] for name in indices))
            groups.append(BranchGroup(selection, rows[order], runs[order]))
    return groups


@dataclass(frozen=True)
class _BoxOptions:
    """The function that gives a box its own options. It is sent to the workers."""

    make: MakeOptions
    prepared: dict[BoxName, Any]

    def __call__(self, box: Box) -> dict[str, Any]:
        name = reader_of(box).run.key, box.snapshot
        return self.make(name, self.prepared[name])


class BranchSweep:
    """The boxes of one group of branches, and after `build` the graph that computes them.

    Attributes
    ----------
    boxes
        The boxes that are wanted and have what the statistic needs.
    cells
        Over (row of the group, snapshot): the index of each one's box, or GAP.
    """

    graph: SweepGraph

    def __init__(
        self,
        group: BranchGroup,
        cache: Cache,
        bound: BoundStatistic,
        settings: SweepSettings,
        branches: xr.Dataset,
        wanted: np.ndarray,
    ) -> None:
        """Find the boxes of the `wanted` cells, which is a mask over the branches' dimensions."""
        selection = replace(group.selection, needs=settings.needs).confirmed(wholly=True)
        self.group, self.bound, self._settings = group, bound, settings
        self._plan = SweepPlan(selection, cache, bound, settings)
        usable = np.full(selection.grid.present.shape, not branches.sizes[ROW])
        np.logical_or.at(usable, group.runs, wanted[group.rows])
        if selection.of_twins:
            usable &= _is_twin_with_trees(selection, branches.attrs["trees"])
        self.boxes: BoxLookup = boxes_of(selection, cache, only=usable)
        self.cells = np.where(wanted[group.rows], self.boxes.indices[group.runs], GAP)
        self.prepared: list[Any] = []

    @property
    def is_empty(self) -> bool:
        """Whether there is no box to compute, and so no graph."""
        return not len(self.boxes.distinct)

    def distinct_ids(self, branches: xr.Dataset) -> list[np.ndarray]:
        """Return the ascending IDs of the objects that the branches have in each box."""
        is_used = self.cells != GAP
        ids, boxes = branches[ID].values[self.group.rows][is_used], self.cells[is_used]
        order = boxes.argsort(kind="stable")
        edges = boxes[order].searchsorted(np.arange(1, len(self.boxes.distinct)))
        return [np.unique(each) for each in np.split(ids[order], edges)]

    def build(self, make: MakeOptions, prepared: list[Any], identity: Sequence[np.ndarray]) -> None:
        """Make the graph, in which box `n` has the options `make(its name, prepared[n])`.

        `identity` are arrays that determine `prepared`. Without a template, one box is computed.
        """
        plan, names, template = self._plan, self.boxes.distinct.names(), self._settings.template
        self.prepared = prepared
        by_name = {names.of(index): value for index, value in enumerate(prepared)}
        call = replace(plan.call, box_options=_BoxOptions(make, by_name))
        if call.caching_warning:
            warn_user(call.caching_warning)
        if template is None:
            template = plan.on_example(
                self.boxes.distinct, partial(on_preview, look=self.bound.template)
            )
        spec = SweepSpec(call, failures_are_gaps=self._settings.errors == "nan")
        hashes = [digest(array.tobytes()) for array in (self.cells, *identity)]
        token = fingerprint([sweep_token(spec, plan.selection), hashes])
        self.graph = SweepGraph(spec, self.boxes, token, template, gaps=False)
        if not self.graph.schema.is_table:
            raise UsageError(
                f"To be followed, {call.name} must return a table with a `row` for each halo of "
                'its catalog, such as catalog.assign(value=("row", values)).'
            )

    @property
    def provenance(self) -> Provenance:
        """The record of the statistic and of the boxes that it may read."""
        return sweep_provenance(self._plan.selection, self._plan.call)

    @property
    def needs(self) -> tuple[str, ...]:
        """The products without which a box is a gap."""
        return self._settings.needs


def _is_twin_with_trees(selection: Selection, trees: str) -> np.ndarray:
    """Return whether each box is of the twin that the trees are of, since a run can have two."""
    own, of_trees = selection.grid, selection.requiring((trees,)).grid
    # The extra last name is the one that NO_RUN, which is -1, indexes.
    names = [np.array([*(run.name for run in g.runs), ""])[g.run_indices] for g in (own, of_trees)]
    return np.asarray(names[0] == names[1])


def with_boxes(sweeps: Sequence[BranchSweep]) -> Iterator[BranchSweep]:
    """Return the sweeps that have boxes, or raise a MissingDataError if none has."""
    if all(sweep.is_empty for sweep in sweeps):
        raise MissingDataError(
            f"No output of these branches has {listing(sweeps[0].needs)}, which "
            f"{sweeps[0].bound.statistic.id} needs. Ingest them for the outputs to follow."
        )
    return (sweep for sweep in sweeps if not sweep.is_empty)


def join_graphs(sweeps: Sequence[BranchSweep]) -> Provenance:
    """Check that built sweeps give results that stack, and return their joint provenance.

    What they would fetch is then checked as a whole.
    """
    first, *others = built = list(with_boxes(sweeps))
    for other in others:
        names = " ".join(other.group.selection.stored_names)
        first.graph.schema.conform(other.graph.schema.example, f"The result of {names}")
    if others and first.group.selection.source:
        SweepGraph.share_fetch_check([sweep.graph for sweep in built])
    return joined_record([sweep.provenance for sweep in built])
