"""`Selection`: the runs and snapshots of one suite and volume that a `Lake` stands for."""

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from camels_lake import limits
from camels_lake.box.derived_fields import UserFields
from camels_lake.box.reader import BoxReader
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_units,
    listing,
    short_repr,
    unknown_name,
)
from camels_lake.query.selections.box_grid import NO_RUN, BoxGrid
from camels_lake.query.selections.output_choices import OutputChoices, describe_nearest_stored
from camels_lake.results.capture.captured import captured_fields
from camels_lake.schema.choices import (
    NameChoice,
    NumberChoice,
    as_list,
    check_not_a_range,
    is_scalar,
    select_names,
    slice_bounds,
)
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.photometry import PHOTOMETRY
from camels_lake.schema.products import (
    KEPT_RESULTS,
    MEMBERS,
    PER_OUTPUT_PRODUCTS,
    PRODUCTS,
    SNAPSHOT,
    WHOLE_RUN,
    WHOLE_RUN_PRODUCTS,
)
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import (
    is_nbody,
    natural_key,
    nbody_name,
    released_run_count,
    suite_parameters,
    with_amplitudes,
)
from camels_lake.schema.twins import find_twins
from camels_lake.schema.variations import find_series, one_parameter_series
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import Run

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.offer import Offer
    from camels_lake.ingestion.on_demand.supplier import LakeSource

_RUNS_LISTED_TOGETHER = 64
# A twin's output of the same number differs in scale factor by about a time step. If it differs
# by more than this fraction, it is a different output.
_TWIN_TIME_TOLERANCE = 0.02


class OutOfRangeError(MissingDataError):
    """Every run's value of a parameter is known, and none is among those that were asked for."""


def suites_and_volumes(
    runs: Iterable[RunKey], suite: NameChoice = None, volume: NameChoice = None
) -> list[tuple[str, str]]:
    """Return the runs' (suite, volume) pairs that match the given choices. None matches any.

    An N-body suite that is not named is left out if its hydro suite is returned, which gives access
    to its twins.
    """
    pairs = {key[:2] for key in runs}
    for axis, (option, choice) in enumerate({"suite": suite, "volume": volume}.items()):
        if (names := select_names(option, choice, {pair[axis] for pair in pairs})) is not None:
            pairs = {pair for pair in pairs if pair[axis] in names}
    twins = {(nbody_name(name), volume_name) for name, volume_name in pairs if not is_nbody(name)}
    return sorted(pairs - twins if isinstance(suite, slice | None) else pairs)


def known_runs(log: CommitLog, source: "LakeSource | None") -> tuple[list[RunKey], object]:
    """Return the runs that can be opened, and their location: the source, or else the lake.

    An empty lake raises `MissingDataError`.
    """
    if source:
        return list(source.offer.runs), source.offer.request.source
    if not log.runs:
        raise MissingDataError(f"The lake at {log.storage.location} holds nothing yet.")
    return list(log.runs), log.storage.location


@dataclass(frozen=True)
class Selection:
    """Every combination of some runs and some snapshots, within one suite and volume of a lake.

    A selection is immutable, and is built from the commit log and from what the lake's source
    offers, if it has one. A combination that neither of them has is a *gap*.
    """

    log: CommitLog
    suite: str
    volume: str
    runs: tuple[Run, ...]
    chosen_snapshots: tuple[int, ...] | None = None  # None: all that any of the runs has
    dims: tuple[str, ...] = ("run", "snapshot")  # a scalar choice removes its dimension
    of_twins: bool = False  # read the runs' N-body twins, under the runs' own labels
    # Whether the snapshots were named one by one, so that each must exist, and not by a slice.
    named_snapshots: bool = False
    needs: tuple[str, ...] = ()  # the products without which a box is a gap
    # Further gaps, as (run name, snapshot): the outputs that a run's photometry does not cover.
    photometry_gaps: tuple[tuple[str, int], ...] = ()
    # The user's derived fields, once a query has copied them.
    user_fields: UserFields | None = None
    stored_abundances: bool = False  # whether SIMBA's abundances are left uncorrected
    # What gave `chosen_snapshots`, if they have to be chosen again when fewer sets are selected.
    output_choices: OutputChoices | None = None
    source: "LakeSource | None" = None

    @classmethod
    def everything(
        cls, log: CommitLog, suite: str, volume: str, source: "LakeSource | None" = None
    ) -> "Selection":
        """Return the selection of all the runs and snapshots of one suite and volume.

        The runs are sorted by name, with numbers in numerical order.
        """
        known = [*source.offer.runs, *log.runs] if source else log.runs
        empty = cls(log, suite, volume, (), source=source)
        keys = sorted(
            {key for key in known if key[:2] == (suite, volume)}, key=lambda k: natural_key(k[2])
        )
        return replace(empty, runs=tuple(map(empty._run, keys)))

    @property
    def stored_names(self) -> tuple[str, str]:
        """The suite and volume of the boxes that are read: the N-body suite, for twins."""
        return nbody_name(self.suite) if self.of_twins else self.suite, self.volume

    @property
    def offer(self) -> "Offer | None":
        """What the lake's source offers, or None if it has no source."""
        return self.source.offer if self.source else None

    def _run(self, key: RunKey) -> Run:
        """Return the names and parameters of a run of the lake or of its source."""
        return self.offer.labelled(key, self.log) if self.offer else self.log.runs[key]

    def reader(self, run: RunKey, snapshot: int) -> BoxReader:
        """Return a reader of one box, for work whose result is not cached."""
        supplier = self.source.supplier() if self.source else None
        contents = supplier.contents(run) if supplier else self.log.run_contents(run)
        reader = BoxReader(self.log.storage, contents, snapshot, {}, supplier=supplier)
        reader.recording = False
        return reader

    def up_to_date(self) -> "Selection":
        """Return the same selection with all that has been fetched and listed since it was made."""
        if self.offer is None:
            return self
        latest = replace(self, log=self.offer.latest_log())
        return replace(latest, runs=tuple(latest._run(run.key) for run in self.runs))

    @property
    def is_confirmed(self) -> bool:
        """Whether every box that is `present` is known to exist, and not merely presumed to."""
        if self.offer is None:
            return True
        grid = self.grid
        return bool(self.needs) and all(
            self.offer.is_listed(grid.runs[index].key, need)
            for need in self.needs
            for index in np.unique(grid.run_indices[grid.present & ~grid.has(need)]).tolist()
        )

    def confirmed(self, *, wholly: bool = False) -> "Selection":
        """Return the selection once its first box is known to exist, or `wholly` all its boxes.

        That takes a listing of each of those runs' folders. If one contradicts what was presumed,
        so may the others, and more of them are listed.
        """
        selection, count = self, len(self.runs) if wholly else 1
        while offer := self.offer:
            grid, revision = selection.grid, offer.revision
            indices = dict.fromkeys(grid.run_indices[grid.present].tolist())
            needs = [*self.needs, *((SNAPSHOT, "subfind") if MEMBERS in self.needs else ())]
            for product in (p for p in needs or offer.main_products if p in PRODUCTS):
                is_stored = grid.has(product) if needs else grid.a > 0
                unstored = set(grid.run_indices[grid.present & ~is_stored].tolist())
                runs = [grid.runs[n].key for n in islice(indices, count) if n in unstored]
                listed = offer.outputs(runs, product, certain=True)
                if not needs and all(each.keys() >= set(selection.snapshots) for each in listed):
                    break  # Without needs, any one product makes a box.
            if offer.revision == revision:
                break
            selection = self.requiring(self.needs)
            if np.array_equal(selection.grid.present, grid.present):
                break
            count = max(count, _RUNS_LISTED_TOGETHER)
        return selection

    def current_user_fields(self) -> UserFields:
        """Return the selection's copy of the user's derived fields, or else a new copy of them."""
        return captured_fields() if self.user_fields is None else self.user_fields

    def with_user_fields(self) -> "Selection":
        """Return the selection with a copy of the user's derived fields, unless it has one."""
        if self.user_fields is not None:
            return self  # and with it, the grids that it has already built
        return replace(self, user_fields=self.current_user_fields())

    @property
    def identity(self) -> object:
        """A value that changes whenever anything that the selection can read changes.

        Dropping data or keeping results does not change it.
        """
        log = self.log
        data_folders = [
            (product, run, rows["folder_id"].tobytes())
            for product, rows_by_run in sorted(log.product_rows.items())
            if product != KEPT_RESULTS
            for run, rows in sorted(rows_by_run.items())
        ]
        names, outputs = [run.name for run in self.runs], [int(n) for n in self.snapshots]
        chosen = self.suite, self.volume, names, outputs, self.dims, self.of_twins
        state = [sorted(log.runs.items()), data_folders, chosen]
        options = ["stored abundances"] if self.stored_abundances else []
        if self.offer:
            options.append(self.offer.remembered.name)
        return fingerprint(state + options), self.user_fields

    @property
    def listed_outputs(self) -> ListedOutputs | None:
        """The outputs that all the selected sets have, or None if they are not listed."""
        return self.runs[0].listed_outputs(self._sets)

    @cached_property
    def _sets(self) -> frozenset[str]:
        """The names of the selected runs' sets."""
        return frozenset(run.set for run in self.runs)

    @cached_property
    def _stored_times(self) -> dict[int, float]:
        """The scale factor of every snapshot that some run has, in the order of their numbers."""
        times = self._offered_times()
        for product in reversed(
            PER_OUTPUT_PRODUCTS
        ):  # so that earlier products overrule later ones
            rows_by_run = self.log.product_rows.get(product)
            if not rows_by_run:
                continue
            if rows := [rows_by_run[run.key] for run in self.runs if run.key in rows_by_run]:
                numbers, a = (np.concatenate([r[name] for r in rows]) for name in ("snapshot", "a"))
                distinct, first = np.unique(numbers, return_index=True)
                times |= zip(distinct.tolist(), a[first].tolist(), strict=True)
        return dict(sorted(times.items()))

    def _offered_times(self) -> dict[int, float]:
        """Return the scale factor, perhaps nominal, of each snapshot that the source may have."""
        times: dict[int, float] = {}
        if offer := self.offer:
            keys = [run.key for run in self.runs]
            products = [p for p in PER_OUTPUT_PRODUCTS if p in (*offer.main_products, *self.needs)]
            for outputs in offer.possible_outputs(keys, products[::-1]):
                times |= outputs
        return times

    @cached_property
    def times(self) -> dict[int, float]:
        """The scale factor of each selected snapshot that some run has, by snapshot number."""
        chosen = self.chosen_snapshots
        return {n: a for n, a in self._stored_times.items() if chosen is None or n in chosen}

    @property
    def snapshots(self) -> tuple[int, ...]:
        """The selected snapshot numbers: those chosen, or else all that any of the runs has."""
        if self.output_choices and self.output_choices.fail:
            self._snapshots_of(self.output_choices)  # raises the error that was put off
        return tuple(self.times) if self.chosen_snapshots is None else self.chosen_snapshots

    @cached_property
    def own_grid(self) -> BoxGrid:
        """The boxes of the selected runs themselves, which give results their labels."""
        return self._grid_of(self.runs, gaps=self.photometry_gaps)

    def _grid_of(self, runs: Sequence[Run], **options: Any) -> BoxGrid:
        """Return the grid of some runs at the selected snapshots."""
        return BoxGrid(self.log, runs, self.snapshots, self.needs, offer=self.offer, **options)

    @cached_property
    def twin_grid(self) -> BoxGrid:
        """The boxes of the selected runs' N-body twins, in the same shape as `own_grid`.

        Each box gets the best of its run's twins that has the needed products at that time, or else
        the best that has anything then. A box without such a twin is a gap.
        """
        twin_volume = nbody_name(self.suite), self.volume
        known = [*self.log.runs, *(self.offer.runs if self.offer else ())]
        available = {key for key in known if key[:2] == twin_volume}
        run_indices = np.full(self.own_grid.run_indices.shape, NO_RUN)
        if not available:
            return self._grid_of([], run_indices=run_indices)
        twins = find_twins({run.key: run.set for run in self.runs}, available)
        index_of = {key: n for n, key in enumerate(dict.fromkeys(chain(*twins.values())))}
        candidates = [[index_of[key] for key in twins[run.key]] for run in self.runs]
        nbody = self._grid_of(list(map(self._run, index_of)))
        # Later assignments overwrite earlier ones, so go from the worst kind of match to the best.
        for usable in (nbody.occupied, nbody.present):
            for rank in reversed(range(max(map(len, candidates)))):
                rows = [row for row, indices in enumerate(candidates) if rank < len(indices)]
                chosen = np.array([candidates[row][rank] for row in rows])
                time_differs = (
                    np.abs(nbody.a[chosen] / self.own_grid.a[rows] - 1) > _TWIN_TIME_TOLERANCE
                )
                matches = usable[chosen] & ~time_differs
                run_indices[rows] = np.where(matches, chosen[:, None], run_indices[rows])
        return self._grid_of(nbody.runs, run_indices=run_indices)

    @property
    def grid(self) -> BoxGrid:
        """The boxes that a query reads: the twins' if `of_twins` is set, and else the runs' own."""
        return self.twin_grid if self.of_twins else self.own_grid

    def has_any(self, product: str) -> bool:
        """Return whether at least one selected box has the given product."""
        return bool(self.requiring((product,)).confirmed().grid.present.any())

    def requiring(self, products: tuple[str, ...]) -> "Selection":
        """Return the selection in which a box that lacks any of the given products is a gap.

        Outputs at which no run has the products are left out, unless the snapshots were named one
        by one. If all the products cover whole runs, the `snapshot` dimension is removed.
        """
        selection = replace(self, needs=products)
        if products and WHOLE_RUN_PRODUCTS.issuperset(products):
            return replace(selection._without_dim("snapshot"), chosen_snapshots=(WHOLE_RUN,))
        if self.named_snapshots:
            return selection
        has_output = selection.own_grid.present.any(axis=0)
        if not has_output.any():  # the twins may have the products although their runs do not
            has_output = selection.grid.present.any(axis=0)
        if has_output.all() or not has_output.any():
            return selection
        return replace(
            selection, chosen_snapshots=tuple(selection.own_grid.snapshots[has_output].tolist())
        )

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The seed and each parameter, as arrays along `run`, with NaN where they are unknown."""
        rows = [with_amplitudes(self.suite, run.parameters) for run in self.runs]
        always_listed = ["seed", *suite_parameters(self.suite)]
        values = {
            name: np.full(len(rows), np.nan) for name in dict.fromkeys(chain(always_listed, *rows))
        }
        # The runs of a set all state the same parameters, so each such group is converted at once.
        runs_by_names = defaultdict(list)
        for position, row in enumerate(rows):
            runs_by_names[tuple(row)].append(position)
        for names, positions in runs_by_names.items():
            table = np.array([list(rows[position].values()) for position in positions])
            indices = np.array(positions)
            for name, column in zip(names, table.T, strict=True):
                values[name][indices] = column
        return values

    def narrow(
        self,
        /,
        *,
        set: NameChoice = None,
        run: NameChoice = None,
        snapshot: NumberChoice = None,
        z: NumberChoice = None,
        **ranges: NumberChoice,
    ) -> "Selection":
        """Return the part of the selection that the keywords of `Lake.sel` choose.

        `ranges` are choices of simulation parameters, by their names. A scalar `run`, `snapshot` or
        `z` removes its dimension. Raises `MissingDataError` if nothing matches, or if a name is not
        in the selection.
        """
        selector, narrowed = Selector(set=set, run=run, snapshot=snapshot, z=z), self
        if set is not None or run is not None:
            narrowed = replace(self, runs=tuple(selector.match_runs(self.runs, not_in_selection)))
        if is_scalar(run):
            narrowed = narrowed._without_dim("run")
        # Parameters come after names, so that a range may rule out a named run without an error.
        for name, choice in ranges.items():
            narrowed = narrowed._with_parameter(name, choice)
        if selector.chooses_outputs:
            narrowed = narrowed._with_outputs(selector)
        else:
            narrowed = narrowed.chosen_again(self)
        if narrowed.named_snapshots:  # a list may repeat itself, or name what does not exist
            outputs = len(narrowed.chosen_snapshots or ())
            limits.BOXES.check("Runs times snapshots", len(narrowed.runs) * max(1, outputs))
        return narrowed

    def varying(self, parameter: str) -> "Selection":
        """Return the selection of the 1P runs that vary a parameter, and of their fiducial run.

        The runs are sorted by the parameter's value.
        """
        series = one_parameter_series([run.name for run in self.runs], self.parameters, self.suite)
        chosen = find_series(parameter, series, self.suite)
        return self.with_runs([self.runs[row] for row in chosen.rows])

    def with_runs(self, runs: Iterable[Run], *, as_scalar: bool = False) -> "Selection":
        """Return the selection of some of its runs, without the dimension `run` if `as_scalar`."""
        narrowed = replace(self, runs=tuple(runs))
        return (narrowed._without_dim("run") if as_scalar else narrowed).chosen_again(self)

    def at_snapshots(self, snapshots: tuple[int, ...]) -> "Selection":
        """Return the selection at these snapshots, which stay whichever sets are selected later."""
        return replace(self, chosen_snapshots=snapshots, output_choices=None)

    def _without_dim(self, dim: str) -> "Selection":
        """Return the selection without the `run` or `snapshot` dimension in its results."""
        return replace(self, dims=tuple(kept for kept in self.dims if kept != dim))

    def _with_parameter(self, option: str, choice: Any) -> "Selection":
        """Return the selection of the runs whose parameter matches a value, a list or a slice.

        `option` is the parameter's name, and a slice includes both ends. Raises `UsageError` for an
        unknown name, and `MissingDataError` if no run matches or if a run's value is unknown.
        """
        name = canonical_name(option)
        if name not in self.parameters:
            options = ["suite", "volume", "set", "run", "snapshot", "z", *self.parameters]
            raise UsageError(unknown_name("selection word", option, options))
        check_not_a_range(option, choice)
        check_units(option, choice)
        values = self.parameters[name]
        if unknown := [run.name for run, v in zip(self.runs, values, strict=True) if math.isnan(v)]:
            raise MissingDataError(
                f"{name} is not known for {listing(unknown)} of {self.suite} {self.volume}, so "
                f"{option}= cannot say whether they belong. Select the other sets or runs first, "
                "or ingest again with --parameters."
            )
        if isinstance(choice, slice):
            low, high = slice_bounds(option, choice)
            keep = (low <= values) & (values <= high)
        else:
            targets = as_list(option, choice, numbers.Real, "a number")
            keep = np.asarray(np.isclose(values[:, None], targets, rtol=1e-9, atol=0).any(axis=1))
        if not keep.any():
            span = f"runs from {values.min():g} to {values.max():g}"
            raise OutOfRangeError(
                f"No selected run has {option}={short_repr(choice)}: {name} {span}."
            )
        return replace(self, runs=tuple(np.array(self.runs, object)[keep]))

    def _with_outputs(self, selector: Selector) -> "Selection":
        """Return the selection at the snapshots that a selector's `snapshot` or `z` chooses.

        A scalar choice removes the `snapshot` dimension. Raises `MissingDataError` if it chooses
        none, or one that an earlier choice left out.
        """
        choices = (self.output_choices or OutputChoices(self.chosen_snapshots)).then(selector)
        if self.output_choices or selector.names_redshifts:
            narrowed = self._with_choices(choices)
        else:  # Snapshot numbers and ranges of z do not depend on the selected sets.
            narrowed = self.at_snapshots(self._snapshots_of(choices))
        narrowed = replace(narrowed, named_snapshots=self.named_snapshots or selector.names_outputs)
        if is_scalar(selector.snapshot) or is_scalar(selector.z):
            return narrowed._without_dim("snapshot")
        return narrowed

    def chosen_again(self, wider: "Selection") -> "Selection":
        """Return the selection with its outputs fitted to its runs, which are some of `wider`'s.

        A range of outputs loses those that none of the runs has. With fewer sets, `z=` is matched
        anew.
        """
        if self.chosen_snapshots and not self.named_snapshots:
            stored = tuple(n for n in self.chosen_snapshots if n in self._stored_times)
            return replace(self, chosen_snapshots=stored) if stored else self
        if not self.output_choices or self._sets == wider._sets:
            return self
        return self._with_choices(self.output_choices)

    def _with_choices(self, choices: OutputChoices) -> "Selection":
        """Return the selection at the snapshots that some choices give for its sets.

        If they fail, but would not for one of the sets alone, the error is put off until the
        snapshots are needed, so that the order of the calls of `sel` does not matter.
        """
        try:
            snapshots, fail = self._snapshots_of(choices), False
        except (MissingDataError, UsageError):
            if len(self._sets) == 1 or not any(self._fit_set(choices, n) for n in self._sets):
                raise
            snapshots, fail = (), True
        return replace(self, chosen_snapshots=snapshots, output_choices=choices._replace(fail=fail))

    def _fit_set(self, choices: OutputChoices, name: str) -> bool:
        """Return whether some choices of outputs can be made for the runs of one set alone."""
        one_set = replace(self, runs=tuple(run for run in self.runs if run.set == name))
        with suppress(MissingDataError, UsageError):
            return bool(one_set._snapshots_of(choices))
        return False

    def _snapshots_of(self, choices: OutputChoices) -> tuple[int, ...]:
        """Return the snapshots that some choices give for the selected runs, or raise."""
        return choices.snapshots(self.listed_outputs, self._stored_times)

    def without_gaps(self) -> "Selection":
        """Return the selection less the snapshots that no run has, then less runs with gaps.

        One gap is enough to remove a run. Raises `MissingDataError` if nothing is left.
        """
        columns = self.grid.present.any(axis=0)
        rows = self.grid.present[:, columns].all(axis=1)
        if not columns.any() or not rows.any():
            raise MissingDataError(f"Dropping the gaps leaves nothing. {self.describe_gaps()}")
        runs, snapshots = np.array(self.runs, object)[rows], np.array(self.snapshots)[columns]
        return replace(self, runs=tuple(runs)).at_snapshots(tuple(snapshots.tolist()))

    def describe_gaps(self) -> str:
        """Return sentences for an error message that list the gaps and say what they lack.

        If `z=` chose an output that none of the runs has, the nearest that they do have is named.
        """
        listed, stored, text = self.listed_outputs, self._stored_times, self._list_gaps()
        absent = [number for number in self.snapshots if number not in (*stored, WHOLE_RUN)]
        if listed and self.output_choices and stored and absent:
            return f"{text} {describe_nearest_stored(absent[0], listed, stored)}"
        return text

    def _list_gaps(self) -> str:
        """Return a sentence that lists the gaps and says what they lack."""
        rows, columns = np.nonzero(~self.grid.present)
        suffixes = [
            "" if number == WHOLE_RUN else f" snapshot {number}" for number in self.snapshots
        ]
        boxes = (
            self.runs[row].name + suffixes[column]
            for row, column in zip(rows, columns, strict=True)
        )
        noun = "N-body twins (at the same time)" if self.of_twins else "boxes"
        subject = f"These {noun} of {self.suite} {self.volume}"
        lacking = [need for need in self.needs if not self.grid.available(need).all()]
        if self.photometry_gaps and PHOTOMETRY not in lacking:
            lacking.append(PHOTOMETRY)
        if not rows.size:
            return f"{self.suite} {self.volume} has no snapshots or catalogs in this selection."
        if self.source:
            what = " or ".join(lacking) or "data"
            return f"{subject} have no {what}, in the lake or in its source: {listing(boxes)}."
        if lacking == [SNAPSHOT] and self.grid.occupied[rows, columns].any():
            return f"{subject} lack particles, which were never ingested: {listing(boxes)}."
        if lacking in ([], [SNAPSHOT]):
            return f"{subject} were never ingested: {listing(boxes)}."
        return f"{subject} lack {' or '.join(lacking)}, which was never ingested: {listing(boxes)}."

    def describe_runs(self) -> str:
        """Return the number of runs in each set, such as "CV: 27 of 27, SB35: 10 of 1,024"."""

        def describe_set(set_name: str, count: int) -> str:
            """Return a set's name and count, with the number of released runs if that is known."""
            released = released_run_count(self.suite, self.volume, set_name)
            return f"{set_name}: {count:,}" + (f" of {released:,}" if released else "")

        return ", ".join(
            describe_set(*item) for item in Counter(run.set for run in self.runs).items()
        )


def provenance(selection: Selection, with_gaps: Selection | None = None) -> dict[str, Any]:
    """Return the `suite`, `volume` and `runs` attributes that say what a result was computed from.

    `with_gaps` is the selection before its gaps were dropped, from which lost runs are counted.
    There is also `abundances`, if that option of the lake is not at its default.
    """
    dropped = len(with_gaps.runs) - len(selection.runs) if with_gaps else 0
    runs = selection.describe_runs() + (f" ({dropped:,} dropped for gaps)" if dropped else "")
    suite, _ = selection.stored_names
    options = {"abundances": "stored"} if selection.stored_abundances else {}
    return {"suite": suite, "volume": selection.volume, "runs": runs} | options


def not_in_selection(option: str, absent: list[str], known: list[str]) -> MissingDataError:
    """Return the error for a name that a selection lacks, or for a slice that is empty."""
    if not absent:
        return MissingDataError(f"No {option} lies in that slice. There are {listing(known)}.")
    _, _, suggestions = unknown_name(option, absent[0], known).partition(". ")
    return MissingDataError(
        f"{option.capitalize()} {absent[0]:.200} was never ingested, or is not in this selection. "
        f"{suggestions}"
    )
