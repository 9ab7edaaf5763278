"""`Trees`: one interface to the merger trees of SubLink and Consistent-Trees."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.catalogs.columns import ID
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.datasets import as_grid, as_table
from camels_lake.box.trees.histories import (
    LabelledArray,
    Moment,
    NodeTable,
    RunStarts,
    Scope,
    TreeRequest,
    labelled,
)
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import UNIT_SYSTEMS, Units
from camels_lake.schema.halos import CATALOG_KINDS, HALO_KINDS
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.trees import NO_NODE, TREE_KINDS
from camels_lake.store.stored_products import Run

Start = xr.Dataset | int | Iterable[int]
_Work = Callable[[RunStarts], NodeTable]


@dataclass(frozen=True, repr=False)
class Trees:
    """The merger trees of some runs. `Lake.trees` and `Box.trees` make one.

    Every method reads now. Its `start` is a `catalog` result of any of these runs and their
    snapshots, in which a FoF halo stands for its central; or, for one box, IDs of subhalos or of
    Consistent-Trees. `fields` are any of the trees' or of the catalogs', by default the trees'
    mass. `units` are those of `catalog`, with each output's own a. A run without trees, or a field
    that needs a catalog that the lake lacks, is an error unless `missing` is "nan"; "drop" leaves
    out the starts of such runs.
    """

    kind: str
    suite: str
    volume: str
    runs: Mapping[str, Run]  # which label the results, by name
    stored: Callable[[str], BoxReader | None]  # by name, if the run has these trees
    numbers: Callable[[], Sequence[int]]  # of the outputs that bare IDs could be at
    each: Callable[[_Work, list[RunStarts]], Iterable[NodeTable]] = map

    def __post_init__(self) -> None:
        check_choice("kind of tree", self.kind, TREE_KINDS)

    def __repr__(self) -> str:
        return f"<{PRODUCTS[self.kind].plural} of {self.suite} {self.volume}: {listing(self.runs)}>"

    def main_branch(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Each start and its main progenitors, as a Dataset over (row, snapshot).

        Rows are those of `start`. Where a branch has no node, values are NaN and `id` is -1.
        Coordinates give the `redshift`, the universe's `age` in Gyr, the catalog's `id`, and the
        run's parameters.
        """
        return self._grid(self._reading(fields, units, missing).main_branches, start, missing)

    def descendants(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Each start and all that it becomes or merges into, in the form of `main_branch`."""
        return self._grid(self._reading(fields, units, missing).descendants, start, missing)

    def subtree(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Each start and all its progenitors, as a Dataset with a `row` for each node.

        `start` is the row of the start. Nodes come `branch` by branch, each back in time, with
        the main one, 0, first. `descendant_snapshot` and `descendant_id` link them.
        """
        reading = self._reading(fields, units, missing)
        return as_table(*self._gather(reading.subtrees, start, missing))

    def mergers(
        self,
        start: Start,
        fields: Fields = (),
        *,
        scope: Scope,
        mass: str | None = None,
        at: Moment = "own_peak",
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """The mergers onto each start's "main_branch", or in its whole "tree", one to a `row`.

        Each progenitor but the main one, the primary, is the secondary of one merger. `snapshot`,
        `id`, the times and the `fields` are those of their descendant.

        `mass_ratio` is the secondary's `mass` over the primary's, and can exceed 1. By default
        each counts with the greatest mass that its main branch had before the merger. With
        `at="secondary_peak"` the primary counts with its mass when the secondary had its greatest
        (Rodriguez-Gomez et al. 2015). The ratio is NaN where the primary had no mass.
        """
        check_choice("scope", scope, get_args(Scope))
        check_choice("at", at, get_args(Moment))
        if not isinstance(mass, str | None):
            raise UsageError(f"mass= takes the name of one field, not {mass!r}.")
        work = partial(self._reading(fields, units, missing).mergers, scope, mass, at)
        recipe = {"scope": scope, "mass": mass or TREE_KINDS[self.kind].mass, "at": at}
        return as_table(*self._gather(work, start, missing)).assign_attrs(recipe)

    def _reading(self, fields: Fields, units: Units, missing: Missing) -> TreeRequest:
        check_choice("units", units, UNIT_SYSTEMS)
        check_choice("missing", missing, get_args(Missing))
        names = [TREE_KINDS[self.kind].mass] if fields is None else field_list(fields)
        return TreeRequest(self.kind, tuple(names), units, missing == "nan")

    def _grid(self, work: _Work, start: Start, missing: Missing) -> xr.Dataset:
        parts, labels, attrs = self._gather(work, start, missing)
        names, parameters = labels["run"].values, dict[str, np.ndarray]()
        for name, rows in _rows_by_run(names).items():
            for parameter, value in self.runs[name].parameters.items():
                if parameter not in parameters:
                    parameters[parameter] = np.full(len(names), np.nan)
                parameters[parameter][rows] = value
        asked = parts[0][1].variables
        labels |= {n: labelled(v, n) for n, v in parameters.items() if n not in asked}
        return as_grid(parts, labels, attrs)

    def _gather(
        self, work: _Work, start: Start, missing: Missing
    ) -> tuple[list[tuple[np.ndarray, NodeTable]], dict[str, LabelledArray], dict[str, Any]]:
        """Each run's table with the rows of its starts; the starts' labels; and attributes."""
        parse = self._of_catalog if isinstance(start, xr.Dataset) else self._of_ids
        kind, names, numbers, ids = parse(start)
        groups = _rows_by_run(names)
        stored = self._holders(list(groups), missing)
        places = [groups.get(name, np.empty(0, int)) for name in stored]
        pairs = zip(stored.values(), places, strict=True)
        each = self.each if len(stored) > 1 else map
        tables = list(each(work, [RunStarts(s, kind, numbers[p], ids[p]) for s, p in pairs]))
        sets, kept = np.empty(len(ids), object), np.full(len(ids), missing != "drop")
        for name, rows in groups.items():
            sets[rows] = self.runs[name].set
        for rows, table in zip(places, tables, strict=True):
            numbers[rows], kept[rows] = table.start_numbers, True
        labels = {
            "start": labelled(np.flatnonzero(kept), "row of the start"),
            "run": labelled(names[kept].astype(object), "run"),
            "set": labelled(sets[kept], "set"),
            "start_snapshot": labelled(numbers[kept], "output of the start"),
            "start_id": labelled(ids[kept], "ID of the start"),
        }
        attrs = {"trees": self.kind, "suite": self.suite, "volume": self.volume}
        renumbered = kept.cumsum() - 1
        return [(renumbered[p], t) for p, t in zip(places, tables, strict=True)], labels, attrs

    def _holders(self, names: list[str], missing: Missing) -> dict[str, BoxReader]:
        """Those of the runs that have trees. Without names, one that can tell the fields' form."""
        if strangers := [name for name in names if name not in self.runs]:
            raise UsageError(f"The start has rows of {listing(strangers)}, but these are {self}.")
        held = ((name, found) for name in names or self.runs if (found := self.stored(name)))
        stored = dict(itertools.islice(held, len(names) or 1))
        if stored and (missing != "raise" or len(stored) >= len(names)):
            return stored
        lacking = (name for name in names or self.runs if name not in stored)
        advice = ' Pass missing="nan" or missing="drop" to go on without them.' if stored else ""
        raise MissingDataError(
            f"These runs of {self.suite} {self.volume} lack {self.kind}, which was never "
            f"ingested: {listing(lacking)}.{advice}"
        )

    def _of_catalog(self, start: Any) -> tuple[str | None, np.ndarray, np.ndarray, np.ndarray]:
        said = start.attrs | dict(start.variables)
        if absent := [
            n for n in ("kind", "suite", "volume", "run", "snapshot", ID) if n not in said
        ]:
            raise UsageError(f"The start is no result of catalog(): it has no {listing(absent)}.")
        if (said["suite"], said["volume"]) != (self.suite, self.volume):
            raise UsageError(
                f"The start is a catalog of {said['suite']} {said['volume']}, but these are trees "
                f"of {self.suite} {self.volume}. Twins have their own, in nbody.trees()."
            )
        product = CATALOG_KINDS[TREE_KINDS[self.kind].catalog].product
        fitting = [name for name, kind in HALO_KINDS.items() if kind.product == product]
        if said["kind"] not in fitting:
            raise UsageError(
                f"{self.kind} starts from a catalog of {listing(fitting)}, not of {said['kind']}."
            )
        ids = _whole_numbers(said[ID])
        names, numbers = (np.broadcast_to(said[name], ids.shape) for name in ("run", "snapshot"))
        return said["kind"], names, numbers.astype(np.int64), ids

    def _of_ids(self, start: Any) -> tuple[str | None, np.ndarray, np.ndarray, np.ndarray]:
        ids, numbers = _whole_numbers(start), self.numbers()
        if len(self.runs) != 1 or len(numbers) > 1:
            raise UsageError(
                f"IDs belong to one box, but the selection has {len(self.runs):,} runs and "
                f"{len(numbers)} snapshots. Narrow it with sel(run=..., snapshot=...), or start "
                "from a result of catalog()."
            )
        names = np.broadcast_to(np.array(list(self.runs), object), ids.shape)
        return None, names, np.full(len(ids), numbers[0] if numbers else NO_NODE), ids


def _rows_by_run(names: np.ndarray) -> dict[str, np.ndarray]:
    # They come in stretches, and comparing neighbours is quicker than sorting text.
    firsts = np.flatnonzero(np.append(True, names[1:] != names[:-1])[: len(names)])
    stretches: dict[str, list[np.ndarray]] = {}
    for rows in np.split(np.arange(len(names)), firsts)[1:]:
        stretches.setdefault(str(names[rows[0]]), []).append(rows)
    return {name: np.concatenate(parts) for name, parts in stretches.items()}


def _whole_numbers(start: Any) -> np.ndarray:
    limits.OBJECTS.check_length("The start", start)
    ids = np.atleast_1d(start)
    if ids.ndim > 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < NO_NODE)):
        raise UsageError(
            "A start is a result of catalog(), or a list of IDs, which are whole numbers; not "
            f"{listing(ids.ravel(), 3)}."
        )
    return ids.astype(np.int64)
