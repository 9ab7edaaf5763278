"""`Selection`: the runs and snapshots of one suite and volume that a `Lake` stands for."""

import numbers
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from camels_lake import limits
from camels_lake.box.derived_fields import UserFields
from camels_lake.errors import MissingDataError, UsageError, listing, short_repr, unknown_name
from camels_lake.query.selections.box_grid import NO_RUN, BoxGrid
from camels_lake.results.capture.captured import captured_fields
from camels_lake.schema.choices import (
    NameChoice,
    NumberChoice,
    as_list,
    is_scalar,
    select_names,
    select_snapshots,
    slice_bounds,
)
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.products import (
    KEPT_RESULTS,
    PER_OUTPUT_PRODUCTS,
    SNAPSHOT,
    STORED_PRODUCTS,
    WHOLE_RUN,
)
from camels_lake.schema.suites import (
    describe_suite,
    fiducial_names,
    is_nbody,
    natural_key,
    nbody_name,
    released_run_count,
)
from camels_lake.schema.twins import twin_candidates
from camels_lake.schema.variations import find_series, one_parameter_series
from camels_lake.store.log import CommitLog
from camels_lake.store.records import fingerprint
from camels_lake.store.stored_products import Run

# A twin's output of the same number differs in scale factor by about a time step. If it differs
# by more than this fraction, it is a different output.
_TWIN_TIME_TOLERANCE = 0.02


def suites_and_volumes(
    log: CommitLog, suite: str | None, volume: str | None
) -> list[tuple[str, str]]:
    """Return the lake's (suite, volume) pairs that match the given names. None matches any.

    An N-body suite is left out if its hydro suite is returned, which gives access to its twins.
    """
    pairs = {key[:2] for key in log.runs if suite in (None, key[0]) and volume in (None, key[1])}
    return sorted(
        pairs
        - {(nbody_name(name), volume_name) for name, volume_name in pairs if not is_nbody(name)}
    )


@dataclass(frozen=True)
class Selection:
    """Every combination of some runs and some snapshots, within one suite and volume of a lake.

    A selection is immutable, and is built from the commit log alone. A combination that the lake
    does not store is a *gap*.
    """

    log: CommitLog
    suite: str
    volume: str
    runs: tuple[Run, ...]
    chosen_snapshots: tuple[int, ...] | None = None  # None: all that any of the runs has
    dims: tuple[str, ...] = ("run", "snapshot")  # a scalar choice removes its dimension
    of_twins: bool = False  # read the runs' N-body twins, under the runs' own labels
    # Whether the snapshots were named one by one, so that each must exist. A slice takes those that do.
    named_snapshots: bool = False
    needs: tuple[str, ...] = ()  # the products without which a box is a gap
    # The user's derived fields, once a query has copied them.
    user_fields: UserFields | None = None

    @classmethod
    def everything(cls, log: CommitLog, suite: str | None, volume: str | None) -> "Selection":
        """Return the selection of all the runs and snapshots of one suite and volume.

        Either name may be None if the lake leaves no doubt. Otherwise `UsageError` lists the choices.
        """
        if not log.runs:
            raise MissingDataError(f"The lake at {log.storage.location} holds nothing yet.")
        pairs = suites_and_volumes(log, suite, volume)
        if len(pairs) != 1:
            available = pairs or sorted({key[:2] for key in log.runs})
            choices = "; ".join(f"suite={s!r}, volume={v!r}" for s, v in available)
            problem = "several suites or volumes" if pairs else "no such suite and volume"
            raise UsageError(f"{log.storage.location} holds {problem}. Choose from: {choices}.")
        runs = (run for key, run in log.runs.items() if key[:2] == pairs[0])
        return cls(log, *pairs[0], tuple(sorted(runs, key=lambda run: natural_key(run.name))))

    def with_user_fields(self) -> "Selection":
        """Return the selection with a copy of the user's derived fields, unless it already has one."""
        return replace(self, user_fields=captured_fields()) if self.user_fields is None else self

    @property
    def identity(self) -> object:
        """A value that changes whenever anything that the selection can read changes.

        Dropping data or keeping results does not change it.
        """
        log = self.log
        data_folders = [
            (product, run, rows["attempt"].tobytes())
            for product, rows_by_run in sorted(log.product_rows.items())
            if product != KEPT_RESULTS
            for run, rows in sorted(rows_by_run.items())
        ]
        names, outputs = [run.name for run in self.runs], [int(n) for n in self.snapshots]
        chosen = self.suite, self.volume, names, outputs, self.dims, self.of_twins
        return fingerprint([sorted(log.runs.items()), data_folders, chosen]), self.user_fields

    @cached_property
    def times(self) -> dict[int, float]:
        """The scale factor of each selected snapshot that some run has, by snapshot number."""
        times: dict[int, float] = {}
        for rows_by_run in filter(
            None, map(self.log.product_rows.get, reversed(PER_OUTPUT_PRODUCTS))
        ):
            if rows := [rows_by_run[run.key] for run in self.runs if run.key in rows_by_run]:
                numbers, a = (np.concatenate([r[name] for r in rows]) for name in ("snapshot", "a"))
                distinct, first = np.unique(numbers, return_index=True)
                times |= zip(distinct.tolist(), a[first].tolist(), strict=True)
        chosen = self.chosen_snapshots
        return {
            number: a for number, a in sorted(times.items()) if chosen is None or number in chosen
        }

    @property
    def snapshots(self) -> tuple[int, ...]:
        """The selected snapshot numbers: those chosen, or else all that any of the runs has."""
        return tuple(self.times) if self.chosen_snapshots is None else self.chosen_snapshots

    @cached_property
    def own_grid(self) -> BoxGrid:
        """The boxes of the selected runs themselves, which give results their labels."""
        return BoxGrid(self.log, self.runs, self.snapshots, self.needs)

    @cached_property
    def twin_grid(self) -> BoxGrid:
        suite = nbody_name(self.suite)
        held = {
            key[2]: run for key, run in self.log.runs.items() if key[:2] == (suite, self.volume)
        }
        owners = np.full(self.own_grid.run_indices.shape, NO_RUN)
        if not held:
            return BoxGrid(self.log, [], self.snapshots, self.needs, owners)
        fiducials = fiducial_names(held)
        names = (twin_candidates(run.name, run.set, fiducials) for run in self.runs)
        numbers = {name: number for number, name in enumerate(held)}
        choices = [[numbers[name] for name in options if name in held] for options in names]
        every = BoxGrid(self.log, list(held.values()), self.snapshots, self.needs)
        # Each box gets the first of its choices that has what is needed, else that has anything.
        for usable in (every.occupied, every.present):
            for rank in reversed(range(max(map(len, choices)))):
                rows = [row for row, options in enumerate(choices) if rank < len(options)]
                chosen = np.array([choices[row][rank] for row in rows])
                apart = np.abs(every.a[chosen] / self.own_grid.a[rows] - 1) > _TWIN_TIME_TOLERANCE
                owners[rows] = np.where(usable[chosen] & ~apart, chosen[:, None], owners[rows])
        return BoxGrid(self.log, every.runs, self.snapshots, self.needs, owners)

    @property
    def grid(self) -> BoxGrid:
        """The boxes that a query reads: the twins' if `of_twins` is set, and else the runs' own."""
        return self.twin_grid if self.of_twins else self.own_grid

    def has_any(self, product: str) -> bool:
        """Return whether at least one selected box has the given product."""
        return bool(self.requiring((product,)).grid.present.any())

    def requiring(self, products: tuple[str, ...]) -> "Selection":
        """Return the selection in which a box that lacks any of the given products is a gap.

        Outputs at which no run has the products are left out, unless the snapshots were named one
        by one. If all the products cover whole runs, the `snapshot` dimension is removed.
        """
        selection = replace(self, needs=products)
        if products and all(STORED_PRODUCTS[product].whole_run for product in products):
            return replace(selection._without_dim("snapshot"), chosen_snapshots=(WHOLE_RUN,))
        if self.named_snapshots:
            return selection
        has_output = selection.own_grid.present.any(axis=0)
        has_output = has_output if has_output.any() else selection.grid.present.any(axis=0)
        if has_output.all() or not has_output.any():
            return selection
        return replace(
            selection, chosen_snapshots=tuple(selection.own_grid.snapshots[has_output].tolist())
        )

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The seed and each parameter, as arrays along `run`. NaN where no table or header gave one."""
        rows = [run.parameters for run in self.runs]
        always_listed = ["seed", *describe_suite(self.suite).parameters]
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
        """Return the part that these keywords of `Lake.sel` choose."""
        narrowed = self
        if set is not None:
            held = dict.fromkeys(run.set for run in narrowed.runs)
            chosen = _require_known("set", select_names("set", set, held) or [], held)
            narrowed = replace(narrowed, runs=tuple(r for r in narrowed.runs if r.set in chosen))
        if run is not None:
            by_name = {run.name: run for run in narrowed.runs}
            names = _require_known("run", select_names("run", run, by_name) or [], by_name)
            narrowed = replace(narrowed, runs=tuple(by_name[name] for name in names))
            narrowed = narrowed._without_dim("run") if is_scalar(run) else narrowed
        # After the names, so that a range may rule out a named set or run without an error.
        for name, choice in ranges.items():
            narrowed = narrowed._with_parameter(name, choice)
        if snapshot is not None or z is not None:
            narrowed = narrowed._with_snapshots(snapshot, z)
        if narrowed.named_snapshots:  # a list may repeat itself, or name what does not exist
            limits.BOXES.check("Runs times snapshots", len(narrowed.runs) * len(narrowed.snapshots))
        return narrowed

    def varying(self, parameter: str) -> "Selection":
        """Return the 1P runs that vary a parameter, with the fiducial run, in order of its value."""
        series = one_parameter_series([run.name for run in self.runs], self.parameters)
        chosen = find_series(parameter, series, describe_suite(self.suite).amplitudes)
        return replace(self, runs=tuple(self.runs[row] for row in chosen.rows))

    def _without_dim(self, dim: str) -> "Selection":
        """Return the selection without the `run` or `snapshot` dimension in its results."""
        return replace(self, dims=tuple(kept for kept in self.dims if kept != dim))

    def _with_parameter(self, option: str, choice: Any) -> "Selection":
        """Return the selection of the runs whose parameter matches a value, a list or a slice."""
        name = canonical_name(option)
        if name not in self.parameters:
            options = ["set", "run", "snapshot", "z", *self.parameters]
            raise UsageError(unknown_name("selection word", option, options))
        values = self.parameters[name]
        if isinstance(choice, slice):
            low, high = slice_bounds(option, choice)
            keep = (low <= values) & (values <= high)
        else:
            targets = as_list(option, choice, numbers.Real, "a number")
            keep = np.asarray(np.isclose(values[:, None], targets, rtol=1e-9, atol=0).any(axis=1))
        if not keep.any():
            known = values[~np.isnan(values)]
            span = f"runs from {known.min():g} to {known.max():g}" if known.size else "is not known"
            raise MissingDataError(
                f"No selected run has {option}={short_repr(choice)}: {name} {span}."
            )
        return replace(self, runs=tuple(np.array(self.runs, object)[keep]))

    def _with_snapshots(self, snapshot: NumberChoice, z: NumberChoice) -> "Selection":
        chosen, before = (
            select_snapshots(snapshot, z, self.volume, self.times),
            self.chosen_snapshots,
        )
        if not chosen or (before is not None and not set(chosen) <= set(before)):
            asked = f"snapshot={short_repr(snapshot)}" if z is None else f"z={short_repr(z)}"
            raise MissingDataError(
                f"{asked} is not among the selection's snapshots: {listing(self.snapshots, 16)}."
            )
        named = self.named_snapshots or not isinstance(z if snapshot is None else snapshot, slice)
        narrowed = replace(self, chosen_snapshots=tuple(chosen), named_snapshots=named)
        return (
            narrowed._without_dim("snapshot") if is_scalar(snapshot) or is_scalar(z) else narrowed
        )

    def without_gaps(self) -> "Selection":
        """Return the selection without the snapshots that no run has, or the runs with other gaps."""
        columns = self.grid.present.any(axis=0)
        rows = self.grid.present[:, columns].all(axis=1)
        if not columns.any() or not rows.any():
            raise MissingDataError(f"Dropping the gaps leaves nothing. {self.describe_gaps()}")
        runs, snapshots = np.array(self.runs, object)[rows], np.array(self.snapshots)[columns]
        return replace(self, runs=tuple(runs), chosen_snapshots=tuple(snapshots.tolist()))

    def describe_gaps(self) -> str:
        """Return a sentence for an error message that lists the gaps and says what they lack."""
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
        lacking = [need for need in self.needs if not self.grid.has(need).all()]
        if not rows.size:
            return f"{self.suite} {self.volume} has no snapshots or catalogs in this selection."
        if lacking == [SNAPSHOT] and self.grid.occupied[rows, columns].any():
            return f"{subject} lack particles, which were never ingested: {listing(boxes)}."
        if lacking in ([], [SNAPSHOT]):
            return f"{subject} were never ingested: {listing(boxes)}."
        return f"{subject} lack {' or '.join(lacking)}, which was never ingested: {listing(boxes)}."

    def describe_runs(self) -> str:
        """Return the number of runs in each set, such as "CV: 27 of 27, SB35: 10 of 1,024"."""

        def describe_set(set_name: str, count: int) -> str:
            released = released_run_count(self.suite, self.volume, set_name)
            return f"{set_name}: {count:,}" + (f" of {released:,}" if released else "")

        return ", ".join(
            describe_set(*item) for item in Counter(run.set for run in self.runs).items()
        )


def provenance(selection: Selection, with_gaps: Selection | None = None) -> dict[str, Any]:
    """Return the `suite`, `volume` and `runs` attributes that say what a result was computed from.

    `with_gaps` is the selection before its gaps were dropped, from which lost runs are counted.
    """
    dropped = len(with_gaps.runs) - len(selection.runs) if with_gaps else 0
    runs = selection.describe_runs() + (f" ({dropped:,} dropped for gaps)" if dropped else "")
    suite = nbody_name(selection.suite) if selection.of_twins else selection.suite
    return {"suite": suite, "volume": selection.volume, "runs": runs}


def _require_known(word: str, chosen: list[str], held: dict[str, Any]) -> list[str]:
    if not chosen:
        raise MissingDataError(f"No {word} lies in that slice. There are {listing(held)}.")
    for name in chosen:
        if name not in held:
            raise MissingDataError(
                f"{word.capitalize()} {name:.200} was never ingested, or is not in this selection. "
                + unknown_name(word, name, held).partition(". ")[2]
            )
    return chosen
