"""`SelectionList`: the selections of all the suites and volumes that a `Lake` stands for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product, zip_longest
from typing import TYPE_CHECKING, Any

from camels_lake.errors import LakeError, MissingDataError, UsageError, listing
from camels_lake.query.selections.selection import (
    OutOfRangeError,
    Selection,
    known_runs,
    not_in_selection,
    suites_and_volumes,
)
from camels_lake.schema.choices import NameChoice, NumberChoice, is_scalar, select_names
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import natural_key
from camels_lake.store.log import CommitLog, RunKey

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.supplier import LakeSource

LIST_DIMS = ("suite", "volume")


@dataclass(frozen=True)
class SelectionList:
    """Every combination of some suites, volumes, runs and snapshots.

    Attributes
    ----------
    parts
        A `Selection` for each suite and volume that has any of the runs, suite by suite.
    suites, volumes
        The names of all that were selected, whether or not they have a part.
    dims
        Which of "suite" and "volume" were given as lists, and so are dimensions of results.
    run_order
        The runs' names in the order that was asked for, or None for their natural order.
    left_out
        The runs that a suite has, but that a choice by parameter left out of it. They are no gaps.
    by_redshift
        Whether each part chose its own snapshots, as the nearest to some redshifts. Those of the
        other parts are then no gaps in it.
    """

    parts: tuple[Selection, ...]
    suites: tuple[str, ...]
    volumes: tuple[str, ...]
    dims: tuple[str, ...] = ()
    run_order: tuple[str, ...] | None = None
    left_out: frozenset[RunKey] = frozenset()
    by_redshift: bool = False

    @classmethod
    def of(cls, selection: Selection) -> "SelectionList":
        """Return the list of one selection, whose suite and volume are scalars."""
        return cls((selection,), (selection.suite,), (selection.volume,))

    @classmethod
    def everything(
        cls,
        log: CommitLog,
        suite: NameChoice,
        volume: NameChoice,
        source: "LakeSource | None" = None,
    ) -> "SelectionList":
        """Return all the runs and snapshots of the suites and volumes that `open_lake` is given.

        Either choice may be None if the other leaves no doubt. If not, or if a name has no run in
        any of the combinations, `UsageError` lists what there is.
        """
        known, holder = known_runs(log, source)
        stored = sorted({key[:2] for key in known})
        suites = _distinct_names("suite", suite, dict(suites_and_volumes(known)))
        volumes = _distinct_names("volume", volume, {name for _, name in stored})
        pairs = suites_and_volumes(known, suites, volumes)
        found = [list(dict.fromkeys(pair[axis] for pair in pairs)) for axis in (0, 1)]
        problem, available = "", stored
        for dim, named, names in zip(LIST_DIMS, (suites, volumes), found, strict=True):
            if not pairs:
                problem = "no such suite and volume"
            elif absent := [name for name in named or () if name not in names]:
                problem, available = f"no such suite and volume for {dim}={absent[0]!r}", stored
                break
            elif named is None and len(names) > 1:
                problem, available = "several suites or volumes", pairs
        if problem:
            choices = "; ".join(f"suite={s!r}, volume={v!r}" for s, v in available)
            advice = " A list opens several." if available is pairs else ""
            raise UsageError(f"{holder} holds {problem}. Choose from: {choices}.{advice}")
        suites, volumes = suites or found[0], volumes or found[1]
        parts = [
            Selection.everything(log, *pair, source)
            for pair in product(suites, volumes)
            if pair in pairs
        ]
        dims = _listed_dims((), {"suite": suite, "volume": volume})
        return cls(tuple(parts), tuple(suites), tuple(volumes), dims)

    @property
    def only(self) -> Selection:
        """The selection of the one suite and volume. Raises `UsageError` if there are several."""
        if len(self.suites) * len(self.volumes) > 1:
            names = [f"{suite} {volume}" for suite, volume in product(self.suites, self.volumes)]
            raise UsageError(
                f"This takes one suite and volume, but the selection has {listing(names)}. "
                "Narrow it with sel(suite=..., volume=...), or loop over its split()."
            )
        return self.parts[0]

    @cached_property
    def runs(self) -> tuple[str, ...]:
        """The names of the runs that any part has, in the order in which results list them."""
        names = [run.name for part in self.parts for run in part.runs]
        if len(self.parts) == 1:
            return tuple(names)
        if self.run_order is None:
            return tuple(sorted(set(names), key=natural_key))
        return tuple(filter(set(names).__contains__, self.run_order))

    def with_parts(self, parts: Iterable[Selection]) -> "SelectionList":
        """Return the same suites and volumes with other parts."""
        return replace(self, parts=tuple(parts))

    def changed(self, **changes: Any) -> "SelectionList":
        """Return the list with the same fields of every part replaced."""
        return self.with_parts(replace(part, **changes) for part in self.parts)

    def with_user_fields(self) -> "SelectionList":
        """Return the list with one copy of the user's derived fields, unless it has one."""
        if self.parts[0].user_fields is not None:
            return self
        return self.changed(user_fields=self.parts[0].current_user_fields())

    @property
    def identity(self) -> object:
        """A value that changes whenever anything that the list can read changes."""
        if not self.dims:
            return self.only.identity
        labels = self.suites, self.volumes, self.dims, self.runs, sorted(self.left_out)
        return [part.identity for part in self.parts], labels, self.by_redshift

    def has_any(self, product: str) -> bool:
        """Return whether at least one selected box has the given product."""
        return any(part.has_any(product) for part in self.parts)

    def narrow(
        self,
        /,
        *,
        suite: NameChoice = None,
        volume: NameChoice = None,
        set: NameChoice = None,
        run: NameChoice = None,
        snapshot: NumberChoice = None,
        z: NumberChoice = None,
        **ranges: Any,
    ) -> "SelectionList":
        """Return the part of the list that the keywords of `Lake.sel` choose.

        Raises `MissingDataError` if nothing matches, or if a name is in none of the parts.
        """
        selector = Selector(suite, volume, set, run, snapshot, z)
        narrowed = self._with_suites_and_volumes(selector)
        outputs: dict[str, Any] = {"snapshot": selector.snapshot, "z": selector.z}
        if selector.names_redshifts:
            narrowed = replace(narrowed, by_redshift=True)
        if not narrowed.dims:
            names: dict[str, Any] = {"set": selector.set, "run": selector.run}
            return narrowed.with_parts([narrowed.parts[0].narrow(**names, **outputs, **ranges)])
        if set is not None or run is not None:
            narrowed = narrowed._with_runs(Selector(set=selector.set, run=selector.run))
        if ranges:
            narrowed = narrowed._leaving_out(lambda part: part.narrow(**ranges), OutOfRangeError)
        if selector.chooses_outputs:
            narrowed = narrowed.where_possible(lambda part: part.narrow(**outputs))
        return narrowed

    def varying(self, parameter: str) -> "SelectionList":
        """Return the 1P runs that vary a parameter in each suite, in the order of its value."""
        varied = self._leaving_out(lambda part: part.varying(parameter))
        order = _merged_orders([[run.name for run in part.runs] for part in varied.parts])
        return replace(varied, run_order=tuple(order))

    @contextmanager
    def naming(self, part: Selection) -> Iterator[None]:
        """Return a context in which an error's message says which part of a list it is about."""
        try:
            yield
        except LakeError as error:
            if self.dims:
                error.args = (f"In {' '.join(part.stored_names)}: {error}",)
            raise

    def where_possible(
        self, narrow: Callable[[Selection], Selection], empty: type[LakeError] = MissingDataError
    ) -> "SelectionList":
        """Return the list with each part narrowed, less the parts of which nothing would be left.

        Those are the parts for which `narrow` raises `empty`. If all do, the first error is raised.
        """
        parts, errors = [], []
        for part in self.parts:
            try:
                with self.naming(part):
                    parts.append(narrow(part))
            except empty as error:
                errors.append(error)
        if not parts:
            raise errors[0]
        return self.with_parts(parts)

    def _leaving_out(
        self, narrow: Callable[[Selection], Selection], empty: type[LakeError] = MissingDataError
    ) -> "SelectionList":
        """Return `where_possible`, with the runs that each part loses noted as left out."""
        narrowed = self.where_possible(narrow, empty)
        if not self.dims:
            return narrowed
        before, after = ({r.key for p in each.parts for r in p.runs} for each in (self, narrowed))
        return replace(narrowed, left_out=self.left_out | (before - after))

    def _with_suites_and_volumes(self, selector: Selector) -> "SelectionList":
        """Return the list of the suites and volumes that a selector chooses."""
        choices = {"suite": selector.suite, "volume": selector.volume}
        chosen = []
        for (dim, choice), known in zip(choices.items(), (self.suites, self.volumes), strict=True):
            names = _distinct_names(dim, choice, known)
            absent = [name for name in names or () if name not in known]
            if absent or names == []:
                raise not_in_selection(dim, absent, list(known))
            chosen.append(tuple(names or known))
        suites, volumes = chosen
        by_pair = {(part.suite, part.volume): part for part in self.parts}
        parts = tuple(by_pair[pair] for pair in product(suites, volumes) if pair in by_pair)
        if not parts:
            raise MissingDataError(
                f"The selection has no runs of {listing(suites)} in {listing(volumes)}. It has "
                f"runs of {listing(map(' '.join, by_pair))}."
            )
        dims = _listed_dims(self.dims, choices)
        return replace(self, parts=parts, suites=suites, volumes=volumes, dims=dims)

    def _with_runs(self, selector: Selector) -> "SelectionList":
        """Return the list of the runs that a selector's `set` and `run` choose in any part."""
        runs = [run for part in self.parts for run in part.runs]
        chosen = selector.match_runs(runs, not_in_selection)
        parts = []
        for part in self.parts:
            if own := [run for run in chosen if run.key[:2] == (part.suite, part.volume)]:
                parts.append(part.with_runs(own, as_scalar=is_scalar(selector.run)))
        if selector.run is None:
            return self.with_parts(parts)
        if isinstance(selector.run, slice):
            order = list(dict.fromkeys(run.name for run in chosen))
        else:
            order = select_names("run", selector.run) or []
        return replace(self, parts=tuple(parts), run_order=tuple(order))


def joined_snapshots(lists: Sequence[Sequence[int]]) -> list[int]:
    """Return the snapshot numbers of several parts as one list, in the order that they share."""
    if all(list(numbers) == list(lists[0]) for numbers in lists):
        return list(lists[0])
    if all(list(numbers) == sorted(numbers) for numbers in lists):
        return sorted(set(chain(*lists)))
    return [n for n in dict.fromkeys(chain(*zip_longest(*lists))) if n is not None]


def _merged_orders(orders: list[list[str]]) -> list[str]:
    """Return the names in some lists once each, with each new name before its list's next one."""
    merged: list[str] = []
    for order in orders:
        position = len(merged)
        for name in reversed(order):
            if name not in merged:
                merged.insert(position, name)
            position = merged.index(name)
    return merged


def _distinct_names(dim: str, choice: NameChoice, known: Iterable[str]) -> list[str] | None:
    """Return the suites or volumes that a choice names. Raise `UsageError` if it repeats one."""
    names = select_names(dim, choice, known)
    if names and len(set(names)) < len(names):
        raise UsageError(f"{dim}= names one of {listing(names)} twice. Name each once.")
    return names


def _listed_dims(dims: tuple[str, ...], choices: dict[str, NameChoice]) -> tuple[str, ...]:
    """Return the dimensions that there are once a list has added one, or a scalar dropped it."""
    return tuple(
        dim
        for dim, choice in choices.items()
        if (dim in dims if choice is None else not is_scalar(choice))
    )
