"""`Selector`: which runs and outputs the options `suite` to `z` stand for.

Queries, ingestion and upkeep all select through this one class, so the options mean the same in a
lake as in a source.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

from camels_lake import limits
from camels_lake.errors import LakeError, check_choice, listing
from camels_lake.schema.choices import (
    NameChoice,
    NumberChoice,
    as_list,
    check_not_a_range,
    check_output_choice,
    select_names,
    select_snapshots,
)
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import RELEASE, hydro_name, is_fiducial, natural_key
from camels_lake.schema.twins import NamedRun, RunKey, best_twins

AnyRun = TypeVar("AnyRun", bound=NamedRun)

# Makes the error for a choice that names something absent. It is given the option, the absent
# names (none, for a slice that matched nothing) and the names that exist.
NoMatch = Callable[[str, list[str], list[str]], LakeError]

_NAME_OPTIONS = "suite", "volume", "set", "run"


@dataclass(frozen=True)
class Selector:
    """A user's choice of runs and outputs. Each option is a value, a list, a slice or None for all.

    Making one raises `UsageError` if an option has the wrong type, or if both `snapshot` and `z`
    are given. Whether the chosen runs and outputs exist is checked when they are matched.
    """

    suite: NameChoice = None
    volume: NameChoice = None
    set: NameChoice = None
    run: NameChoice = None
    snapshot: NumberChoice = None
    z: NumberChoice = None

    def __post_init__(self) -> None:
        """Turn iterators into lists, since each choice is read many times, and validate them."""
        for field in fields(self):
            if isinstance(choice := getattr(self, field.name), Iterator):
                object.__setattr__(self, field.name, limits.LIST.listed(f"{field.name}=", choice))
            check_not_a_range(field.name, choice)
        for option in _NAME_OPTIONS:
            select_names(option, getattr(self, option))
        check_output_choice(self.snapshot, self.z)

    @property
    def chooses_outputs(self) -> bool:
        """Whether `snapshot` or `z` was given."""
        return self.snapshot is not None or self.z is not None

    @property
    def names_outputs(self) -> bool:
        """Whether outputs were chosen one by one, by a value or a list, and not by a slice."""
        return self.chooses_outputs and not isinstance(self._output_choice, slice)

    @property
    def steps_through_outputs(self) -> bool:
        """Whether outputs were chosen by a slice with a step, which counts those that exist."""
        return isinstance(self._output_choice, slice) and bool(self._output_choice.step)

    @property
    def _output_choice(self) -> NumberChoice:
        """Whichever of `snapshot` and `z` was given."""
        return self.z if self.snapshot is None else self.snapshot

    @property
    def names_redshifts(self) -> bool:
        """Whether `z` is a value or a list, whose outputs depend on which sets are selected."""
        return self.z is not None and self.names_outputs

    def match_outputs(
        self, listed: ListedOutputs | None, scale_factors: Mapping[int, float]
    ) -> list[int]:
        """Return the chosen snapshot numbers, given the scale factor of each output that exists.

        `listed` has the outputs that all the selected sets of one suite and volume have. Outputs
        that were named one by one may be returned although they do not exist; see
        `select_snapshots`.
        """
        return select_snapshots(self.snapshot, self.z, listed, scale_factors)

    def match_runs(self, runs: Sequence[AnyRun], no_match: NoMatch) -> list[AnyRun]:
        """Return the chosen runs: in the order in which `run` lists them, or else as given.

        A hydro suite's name also matches its N-body suite. If an option names something that none
        of the runs has, the error that `no_match` makes is raised.
        """
        return self._match_names(self._match_sets(runs, no_match), no_match)

    def match_runs_with_twins(self, runs: Sequence[AnyRun], no_match: NoMatch) -> list[AnyRun]:
        """Return the chosen runs and their N-body twins, once each and in the order of `runs`.

        This adds to `match_runs` the twins that have another name, because runs share them.
        """
        candidates = self._match_sets(runs, no_match)
        chosen = self._match_names(candidates, no_match)
        keys = {run.key for run in chosen} | best_twins(chosen, candidates)
        return [run for run in candidates if run.key in keys]

    def may_match(self, option: str, name: str) -> bool:
        """Return whether the suite, volume, set or run of this name can contain a chosen run.

        This lets a search skip a folder before it knows which other names exist.
        """
        names = {name, hydro_name(name)}
        chosen = select_names(option, getattr(self, option), names)
        if chosen is not None and names.isdisjoint(chosen):
            return False
        if option == "set" and not isinstance(self.run, slice | None):
            run_names = select_names("run", self.run) or ()
            return any(run.partition("_")[0] in names for run in run_names)
        return True

    def run_name_filter(self) -> Callable[[str], bool]:
        """Return a quick test that is False for the name of a run that is surely not needed.

        A run is needed if `run` chooses it, or if it could be the shared twin of a chosen run.
        """
        listed = None if isinstance(self.run, slice) else select_names("run", self.run)
        needed = {*(listed or ()), *RELEASE.shared_twins.values()}

        def may_be_needed(name: str) -> bool:
            """Return whether a run of this name may be chosen, or could be a shared twin."""
            if name in needed or is_fiducial(name):
                return True
            return listed is None and self.may_match("run", name)

        return may_be_needed

    def _match_sets(self, runs: Sequence[AnyRun], no_match: NoMatch) -> Sequence[AnyRun]:
        """Return the runs that lie in the chosen suites, volumes and sets, in the given order."""
        if self.suite is not None:
            known = (name for run in runs for name in (run.suite, hydro_name(run.suite)))
            suites = frozenset(self._require("suite", known, no_match))
            runs = [run for run in runs if run.suite in suites or hydro_name(run.suite) in suites]
        if self.volume is not None:
            volumes = frozenset(self._require("volume", (run.volume for run in runs), no_match))
            runs = [run for run in runs if run.volume in volumes]
        if self.set is not None:
            sets = frozenset(self._require("set", (run.set for run in runs), no_match))
            runs = [run for run in runs if run.set in sets]
        return runs

    def _match_names(self, runs: Sequence[AnyRun], no_match: NoMatch) -> list[AnyRun]:
        """Return the runs that `run` chooses, in its order and with its repetitions."""
        if self.run is None:
            return list(runs)
        names = self._require("run", [run.name for run in runs], no_match)
        chosen = frozenset(names)
        # Several suites and volumes can have a run of the same name, and `runs` can repeat a run.
        by_name: dict[str, dict[RunKey, AnyRun]] = defaultdict(dict)
        for run in runs:
            if run.name in chosen:
                by_name[run.name][run.key] = run
        return [run for name in names for run in by_name[name].values()]

    def _require(self, option: str, known: Iterable[str], no_match: NoMatch) -> list[str]:
        """Return the names that an option chooses. Raise if there are none, or any is unknown."""
        existing = dict.fromkeys(known)
        chosen = select_names(option, getattr(self, option), existing) or []
        absent = [name for name in chosen if name not in existing]
        if absent or not chosen:
            raise no_match(option, absent, list(existing))
        return chosen


class LenientSelector(Selector):
    """A `Selector` that passes over the listed names that no run has, if any other is there."""

    def _require(self, option: str, known: Iterable[str], no_match: NoMatch) -> list[str]:
        """Return those of the names that an option chooses that exist. Raise if there are none."""
        existing = dict.fromkeys(known)
        chosen = select_names(option, getattr(self, option), existing) or []
        found = [name for name in chosen if name in existing]
        return found or super()._require(option, existing, no_match)


def sets_by_volume(runs: Iterable[NamedRun]) -> dict[tuple[str, str], frozenset[str]]:
    """Return the sets of some runs, by the name of their hydro suite and their volume.

    `z=` picks one output for all the sets of such a group, and so for runs and their twins alike.
    """
    sets = defaultdict(list)
    for run in runs:
        sets[hydro_name(run.suite), run.volume].append(run.set)
    return {group: frozenset(names) for group, names in sets.items()}


def no_match_in(location: str, error_type: type[LakeError]) -> NoMatch:
    """Return a `NoMatch` whose errors list what exists at `location`, such as "under CAMELS/"."""

    def make_error(option: str, absent: list[str], known: list[str]) -> LakeError:
        """Return (not raise) the error that names what is absent, and lists what exists."""
        missing = listing(absent) if absent else "in that range"
        existing = listing(sorted(known, key=natural_key))
        return error_type(f"No {option} {missing} {location}. Found: {existing}.")

    return make_error


def select_products(choice: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the products that `products=` names, in their standard order. None means all."""
    names = list(PRODUCTS) if choice is None else as_list("products", choice, str, "a name")
    for name in names:
        check_choice("product", name, PRODUCTS)
    return tuple(name for name in PRODUCTS if name in names)
