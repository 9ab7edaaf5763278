"""Which N-body run is the twin of which hydro run.

A twin usually has its hydro run's name, in the suite that ends in "_DM". But runs that differ only
in astrophysics share one twin: those of the EX set, and the 1P runs that vary no cosmological
parameter. `twin_candidates` states that rule, and everything else here is derived from it.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.suites import RELEASE, fiducial_names, is_nbody, nbody_name, parse_variation

RunKey = tuple[str, str, str]  # suite, volume and name

_COSMOLOGICAL_NUMBERS = frozenset(
    number for number, parameter in enumerate(PARAMETERS.values(), 1) if parameter.cosmological
)


class NamedRun(Protocol):
    """The names of a run, whether it is in a source or in a lake."""

    @property
    def suite(self) -> str:
        """The suite's name, such as "IllustrisTNG"."""

    @property
    def volume(self) -> str:
        """The volume's name, such as "L50n512"."""

    @property
    def set(self) -> str:
        """The set's name, such as "CV"."""

    @property
    def name(self) -> str:
        """The run's own name, such as "CV_0"."""

    @property
    def key(self) -> RunKey:
        """The suite, volume and name, which identify the run."""


def twin_candidates(run: str, set_name: str, fiducials: list[str]) -> list[str]:
    """Return the names of the N-body runs that could be a run's twin, best first.

    `fiducials` are the names under which the 1P set's fiducial N-body run is available.
    """
    if set_name in RELEASE.shared_twins:
        return [RELEASE.shared_twins[set_name], run]
    variation = parse_variation(run)
    if variation is None:
        return [run]
    number, step = variation
    return [run] if step != 0 and number in _COSMOLOGICAL_NUMBERS else [*fiducials, run]


def released_twin(run: str, set_name: str) -> str:
    """Return the name that a run's twin has in the complete release."""
    return twin_candidates(run, set_name, [RELEASE.one_parameter.fiducial])[0]


def can_be_twin(nbody_run: str, hydro_run: str) -> bool:
    """Return whether an N-body run can be the twin of a hydro run, judging by their names."""
    set_name = hydro_run.partition("_")[0]
    return nbody_run in twin_candidates(hydro_run, set_name, fiducial_names([nbody_run]))


def find_twins(
    sets: Mapping[RunKey, str], available: Collection[RunKey]
) -> dict[RunKey, list[RunKey]]:
    """Return, for each run, the `available` N-body runs that can be its twin, best first.

    `sets` maps the key of each run to the name of its set. An N-body run has the same twins as the
    hydro run of its name.
    """
    fiducials = fiducial_names({name for suite, _, name in available if is_nbody(suite)})
    twins = {}
    for (suite, volume, name), set_name in sets.items():
        twin_suite = nbody_name(suite)
        keys = [(twin_suite, volume, twin) for twin in twin_candidates(name, set_name, fiducials)]
        twins[suite, volume, name] = [key for key in keys if key in available]
    return twins


def pair_twins(sets: Mapping[RunKey, str]) -> dict[RunKey, list[RunKey]]:
    """Return, for each hydro run in `sets`, the N-body runs there that can be its twin, best first.

    `sets` maps the key of each run to the name of its set.
    """
    hydro = {key: set_name for key, set_name in sets.items() if not is_nbody(key[0])}
    return find_twins(hydro, sets)


def best_twins(runs: Iterable[NamedRun], among: Iterable[NamedRun]) -> set[RunKey]:
    """Return the keys of the runs in `among` that are the best twin of one of `runs`."""
    twins = find_twins({run.key: run.set for run in runs}, {run.key for run in among})
    return {candidates[0] for candidates in twins.values() if candidates}
