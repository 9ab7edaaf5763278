"""A rectangle of runs and snapshots within one suite and volume."""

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

# Twins are paired by number, and their outputs differ by a time step. More means another output.
_TWIN_TIME_TOLERANCE = 0.02


def suites_and_volumes(
    log: CommitLog, suite: str | None, volume: str | None
) -> list[tuple[str, str]]:
    """Those in the lake that match. A hydro suite stands for its twins as well."""
    pairs = {key[:2] for key in log.runs if suite in (None, key[0]) and volume in (None, key[1])}
    return sorted(pairs - {(nbody_name(name), size) for name, size in pairs if not is_nbody(name)})


@dataclass(frozen=True)
class Selection:
    log: CommitLog
    suite: str
    volume: str
    runs: tuple[Run, ...]
    chosen_snapshots: tuple[int, ...] | None = None  # None: all that any of the runs has
    dims: tuple[str, ...] = ("run", "snapshot")  # those that no scalar has dropped
    of_twins: bool = False
    named_snapshots: bool = False  # one by one, so that each must exist; a slice takes what does
    needs: tuple[str, ...] = ()  # the products without which a box is a gap
    user_fields: UserFields | None = None  # the user's fields, once a query has copied them

    @classmethod
    def everything(cls, log: CommitLog, suite: str | None, volume: str | None) -> "Selection":
        if not log.runs:
            raise MissingDataError(f"The lake at {log.storage.location} holds nothing yet.")
        pairs = suites_and_volumes(log, suite, volume)
        if len(pairs) != 1:
            offered = pairs or sorted({key[:2] for key in log.runs})
            choices = "; ".join(f"suite={s!r}, volume={v!r}" for s, v in offered)
            problem = "several suites or volumes" if pairs else "no such suite and volume"
            raise UsageError(f"{log.storage.location} holds {problem}. Choose from: {choices}.")
        runs = (run for key, run in log.runs.items() if key[:2] == pairs[0])
        return cls(log, *pairs[0], tuple(sorted(runs, key=lambda run: natural_key(run.name))))

    def with_user_fields(self) -> "Selection":
        """Return the selection with a copy of the user's derived fields, unless it has one."""
        return replace(self, user_fields=captured_fields()) if self.user_fields is None else self

    @property
    def identity(self) -> object:
        """All that the selection can read. Dropping data or keeping results changes none of it."""
        log = self.log
        attempts = [
            (product, run, rows["attempt"].tobytes())
            for product, held in sorted(log.product_rows.items())
            if product != KEPT_RESULTS
            for run, rows in sorted(held.items())
        ]
        names, outputs = [run.name for run in self.runs], [int(n) for n in self.snapshots]
        chosen = self.suite, self.volume, names, outputs, self.dims, self.of_twins
        return fingerprint([sorted(log.runs.items()), attempts, chosen]), self.user_fields

    @cached_property
    def times(self) -> dict[int, float]:
        """The scale factor of each snapshot in the selection that some run has."""
        times: dict[int, float] = {}
        for held in filter(None, map(self.log.product_rows.get, reversed(PER_OUTPUT_PRODUCTS))):
            if rows := [held[run.key] for run in self.runs if run.key in held]:
                numbers, a = (np.concatenate([r[name] for r in rows]) for name in ("snapshot", "a"))
                distinct, first = np.unique(numbers, return_index=True)
                times |= zip(distinct.tolist(), a[first].tolist(), strict=True)
        chosen = self.chosen_snapshots
        return {
            number: a for number, a in sorted(times.items()) if chosen is None or number in chosen
        }

    @property
    def snapshots(self) -> tuple[int, ...]:
        return tuple(self.times) if self.chosen_snapshots is None else self.chosen_snapshots

    @cached_property
    def own_grid(self) -> BoxGrid:
        """The selected runs themselves, which give results their labels."""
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
        """The boxes that are read."""
        return self.twin_grid if self.of_twins else self.own_grid

    def has_any(self, product: str) -> bool:
        return bool(self.requiring((product,)).grid.present.any())

    def requiring(self, products: tuple[str, ...]) -> "Selection":
        """For work on these products: over the outputs that have them, unless some were named."""
        needy = replace(self, needs=products)
        if products and all(STORED_PRODUCTS[product].whole_run for product in products):
            return replace(needy._without_dim("snapshot"), chosen_snapshots=(WHOLE_RUN,))
        if self.named_snapshots:
            return needy
        held = needy.own_grid.present.any(axis=0)
        held = held if held.any() else needy.grid.present.any(axis=0)
        if held.all() or not held.any():
            return needy
        return replace(needy, chosen_snapshots=tuple(needy.own_grid.snapshots[held].tolist()))

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The seed and each parameter along `run`. NaN where neither table nor header gave one."""
        rows = [run.parameters for run in self.runs]
        usual = ["seed", *describe_suite(self.suite).parameters]
        values = {name: np.full(len(rows), np.nan) for name in dict.fromkeys(chain(usual, *rows))}
        alike = defaultdict(list)  # the runs of a set all state the same parameters
        for number, row in enumerate(rows):
            alike[tuple(row)].append(number)
        for names, members in alike.items():
            table = np.array([list(rows[number].values()) for number in members])
            at = np.array(members)
            for name, column in zip(names, table.T, strict=True):
                values[name][at] = column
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
        series = one_parameter_series([run.name for run in self.runs], self.parameters)
        chosen = find_series(parameter, series, describe_suite(self.suite).amplitudes)
        return replace(self, runs=tuple(self.runs[row] for row in chosen.rows))

    def _without_dim(self, dim: str) -> "Selection":
        return replace(self, dims=tuple(kept for kept in self.dims if kept != dim))

    def _with_parameter(self, word: str, choice: Any) -> "Selection":
        name = canonical_name(word)
        if name not in self.parameters:
            words = ["set", "run", "snapshot", "z", *self.parameters]
            raise UsageError(unknown_name("selection word", word, words))
        values = self.parameters[name]
        if isinstance(choice, slice):
            low, high = slice_bounds(word, choice)
            keep = (low <= values) & (values <= high)
        else:
            wanted = as_list(word, choice, numbers.Real, "a number")
            keep = np.asarray(np.isclose(values[:, None], wanted, rtol=1e-9, atol=0).any(axis=1))
        if not keep.any():
            known = values[~np.isnan(values)]
            span = f"runs from {known.min():g} to {known.max():g}" if known.size else "is not known"
            raise MissingDataError(
                f"No selected run has {word}={short_repr(choice)}: {name} {span}."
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
        """Drop the snapshots that no run has, then the runs that lack any of the rest."""
        columns = self.grid.present.any(axis=0)
        rows = self.grid.present[:, columns].all(axis=1)
        if not columns.any() or not rows.any():
            raise MissingDataError(f"Dropping the gaps leaves nothing. {self.describe_gaps()}")
        runs, snapshots = np.array(self.runs, object)[rows], np.array(self.snapshots)[columns]
        return replace(self, runs=tuple(runs), chosen_snapshots=tuple(snapshots.tolist()))

    def describe_gaps(self) -> str:
        rows, columns = np.nonzero(~self.grid.present)
        at = ["" if number == WHOLE_RUN else f" snapshot {number}" for number in self.snapshots]
        boxes = (
            self.runs[row].name + at[column] for row, column in zip(rows, columns, strict=True)
        )
        what = "N-body twins (at the same time)" if self.of_twins else "boxes"
        place = f"These {what} of {self.suite} {self.volume}"
        lacking = [need for need in self.needs if not self.grid.has(need).all()]
        if not rows.size:
            return f"{self.suite} {self.volume} has no snapshots or catalogs in this selection."
        if lacking == [SNAPSHOT] and self.grid.occupied[rows, columns].any():
            return f"{place} lack particles, which were never ingested: {listing(boxes)}."
        if lacking in ([], [SNAPSHOT]):
            return f"{place} were never ingested: {listing(boxes)}."
        return f"{place} lack {' or '.join(lacking)}, which was never ingested: {listing(boxes)}."

    def describe_runs(self) -> str:
        """Such as `CV: 27 of 27, SB35: 10 of 1,024`."""

        def share(set_name: str, count: int) -> str:
            released = released_run_count(self.suite, self.volume, set_name)
            return f"{set_name}: {count:,}" + (f" of {released:,}" if released else "")

        return ", ".join(share(*item) for item in Counter(run.set for run in self.runs).items())


def provenance(selection: Selection, whole: Selection | None = None) -> dict[str, Any]:
    """`whole` is the selection before its gaps were dropped."""
    dropped = len(whole.runs) - len(selection.runs) if whole else 0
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
