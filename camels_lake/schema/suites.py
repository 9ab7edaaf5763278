"""Suites, volumes, sets and the names of runs, from `catalogs/suites.toml`."""

import functools
import math
import re
from collections.abc import Iterable, Mapping

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.parameters import PARAMETERS, SUITE_PARAMETERS, Parameter


class Erratum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A known error in the release's tables: these sets list one value, but ran with another."""

    sets: list[str]
    parameter: str
    listed: float
    actual: float


class _FixedParameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Parameters that have their fiducial values in every run of some sets."""

    sets: list[str]
    parameters: list[str]


class _RunTableColumn(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A number in a run's own file of parameters: `factor` times the parameter, plus `offset`."""

    parameter: str
    factor: float = 1.0
    offset: float = 0.0


class RunTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The name, top-level folder and columns of a file with the parameters of one run."""

    name: str
    folder: str
    columns: list[_RunTableColumn]


class Suite(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is known about one suite. `catalogs/suites.toml` explains each field."""

    volumes: dict[str, dict[str, int]] = {}  # volume -> set -> released runs
    seeds: dict[str, dict[str, int]] = {}  # volume -> set -> the seed of run 0
    default_volume: str | None = None  # of a path that names none, if not the release's usual one
    folders: list[str] = []
    spellings: list[str] = []
    unnamed_columns: list[int] = []
    amplitudes: dict[str, str] = {}  # a name such as "A_SN1" -> the parameter that it scales
    fixed: list[_FixedParameters] = []
    errata: list[Erratum] = []
    run_table: RunTable | None = None


class _PairedSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The set of zooms, whose base and surrogate runs come in pairs, and its table."""

    set: str
    blocks: list[int]
    table: str
    mass_column: str
    base_column: str


class _OneParameterSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The name of the 1P set, the pattern of its runs' names, and the name of its fiducial run."""

    set: str
    pattern: str
    fiducial: str


class _SuitesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/suites.toml`."""

    nbody_suffix: str
    default_volume: str
    box_sizes: dict[str, float]
    cmd_volumes: list[str]
    cmd_suites: dict[str, str]
    unread_folders: list[str]
    sets_of_one_seed: list[str]
    one_parameter: _OneParameterSet
    shared_twins: dict[str, str]
    paired_set: _PairedSet
    suites: dict[str, Suite]


RELEASE = load_toml("suites", _SuitesFile)
VOLUME_NAME = re.compile(r"L\d+(\.\d+)?n\d+|zoom")
RUN_NAME = re.compile(r"(?P<set>[A-Za-z0-9]+)_[\w.+-]+")
RELEASE_SETS = {
    name for s in RELEASE.suites.values() for sets in s.volumes.values() for name in sets
}


def hydro_name(suite: str) -> str:
    """Return the name of the hydrodynamic suite: "IllustrisTNG" for it or for "IllustrisTNG_DM"."""
    return suite.removesuffix(RELEASE.nbody_suffix)


def nbody_name(suite: str) -> str:
    """Return the name of the N-body suite: "IllustrisTNG_DM" for it or for "IllustrisTNG"."""
    return hydro_name(suite) + RELEASE.nbody_suffix


def is_nbody(suite: str) -> bool:
    """Return whether a suite's name is that of an N-body suite, which ends in "_DM"."""
    return suite.endswith(RELEASE.nbody_suffix)


def describe_suite(suite: str) -> Suite:
    """Return the entry of `suites.toml` for a hydro or N-body suite, or an empty `Suite`."""
    return RELEASE.suites.get(hydro_name(suite), Suite())


@functools.cache
def suite_parameters(suite: str) -> dict[str, Parameter]:
    """Return a suite's parameters by name, in its own order, and then the cosmological ones.

    A lake's index always lists these, if need be as NaN. The user's own suite has only the
    cosmological ones.
    """
    own = {p.name: p for p in SUITE_PARAMETERS.get(hydro_name(suite), ())}
    return own | {name: p for name, p in PARAMETERS.items() if p.cosmological and name not in own}


def suite_amplitudes(suite: str) -> dict[str, Parameter]:
    """Return a suite's amplitudes, such as "A_SN1": its parameters over their fiducial values."""
    amplitudes = {}
    for name, scaled_name in describe_suite(suite).amplitudes.items():
        scaled, symbol = suite_parameters(suite)[scaled_name], rf"A_\mathrm{{{name[2:]}}}"
        low, high = (end / scaled.fiducial for end in scaled.range)
        meaning = f"{scaled_name} over its fiducial value"
        amplitudes[name] = Parameter(name, symbol, meaning, 1.0, (low, high), scaled.log)
    return amplitudes


def with_amplitudes(suite: str, parameters: Mapping[str, float]) -> dict[str, float]:
    """Return a run's parameters, with those of its suite's amplitudes that follow from them."""
    derived = {
        name: parameters[scaled] / suite_parameters(suite)[scaled].fiducial
        for name, scaled in describe_suite(suite).amplitudes.items()
        if scaled in parameters and name not in parameters
    }
    return {**parameters, **derived}


@functools.cache
def known_parameters(suite: str) -> dict[str, Parameter]:
    """Return the description of each name that a suite's runs may be labelled with.

    These are its parameters, in their order, and its amplitudes. In the user's own suite, the names
    of IllustrisTNG's parameters are taken to mean those.
    """
    if hydro_name(suite) not in RELEASE.suites:
        return PARAMETERS
    return suite_parameters(suite) | suite_amplitudes(suite)


def unnamed_columns(suite: str, count: int) -> list[str]:
    """Return the names of the `count` parameters in a table without a heading; [] if unknown."""
    is_known = count in describe_suite(suite).unnamed_columns
    return list(suite_parameters(suite))[:count] if is_known else []


def fixed_parameters(suite: str, volume: str, set_name: str) -> dict[str, float]:
    """Return the cosmological parameters that all the runs of a released set share, by name.

    There are none for a set that the release does not have in this volume.
    """
    if set_name not in describe_suite(suite).volumes.get(volume, {}):
        return {}
    groups = (group for group in describe_suite(suite).fixed if set_name in group.sets)
    parameters = suite_parameters(suite)
    return {name: parameters[name].fiducial for group in groups for name in group.parameters}


def suite_of_folder(folder: str) -> str | None:
    """Return the name of the known suite that a folder of this name stands for, or None.

    The release's other folder names for a suite are recognised, and "_DM" is kept.
    """
    for name, suite in RELEASE.suites.items():
        if hydro_name(folder) in (name, *suite.folders):
            return nbody_name(name) if is_nbody(folder) else name
    return None


def default_volume(suite: str) -> str:
    """Return the volume of a suite's runs whose path does not name one."""
    return describe_suite(suite).default_volume or RELEASE.default_volume


def nominal_box_size(volume: str) -> float:
    """Return the side of a release volume's box in comoving Mpc/h, or NaN for another volume."""
    return RELEASE.box_sizes.get(volume, math.nan)


def released_run_count(suite: str, volume: str, set_name: str) -> int | None:
    """Return how many runs of a set were released, or None if that is not known."""
    shares_twins = set_name == RELEASE.one_parameter.set or set_name in RELEASE.shared_twins
    if is_nbody(suite) and shares_twins:
        return None
    return describe_suite(suite).volumes.get(volume, {}).get(set_name)


def released_seed(suite: str, volume: str, run: str) -> float:
    """Return the seed of a released run's initial conditions, or NaN if no rule gives it."""
    set_name, _, number = run.partition("_")
    first = describe_suite(suite).seeds.get(volume, {}).get(set_name, math.nan)
    if set_name in RELEASE.sets_of_one_seed:
        return float(first)
    if set_name == RELEASE.paired_set.set:
        return first + _pair_of(number)[0]
    return first + float(number) if number.isdecimal() else math.nan


def _pair_of(number: str) -> tuple[float, str]:
    """Return the index of a zoom's pair among all pairs, and the number of its base run.

    `number` is the zoom's own. For a number that the release does not have, the result is NaN
    and that number.
    """
    position, pairs_before = int(number) if number.isdecimal() else -1, 0
    for size in RELEASE.paired_set.blocks:
        if 0 <= position < 2 * size:
            return pairs_before + position % size, str(2 * pairs_before + position % size)
        position, pairs_before = position - 2 * size, pairs_before + size
    return math.nan, number


def base_run(run: str, row: Mapping[str, float]) -> str:
    """Return the name of the base run of a surrogate zoom. Any other run's own name is returned.

    `row` is the run's row in the zooms' table. Without one, the release's order of runs is used.
    """
    zooms, (set_name, _, number) = RELEASE.paired_set, run.partition("_")
    if set_name != zooms.set:
        return run
    if math.isfinite(base := row.get(zooms.base_column, math.nan)):
        return f"{set_name}_{base:.0f}"
    return run if zooms.mass_column in row else f"{set_name}_{_pair_of(number)[1]}"


def parse_variation(run: str) -> tuple[int, int] | None:
    """Return the parameter number (from 1) and signed step in a 1P run's name; None for other runs.

    For example, "1P_p3_n1" gives (3, -1).
    """
    match = re.fullmatch(RELEASE.one_parameter.pattern, run)
    return (int(match["parameter"]), int(match["step"].replace("n", "-"))) if match else None


def release_spelling(run: str) -> str:
    """Return a run's name in the release's capitalisation, such as "1P_p3_n1" for "1p_P3_N1".

    A name that does not follow the release's patterns is returned unchanged.
    """
    set_name, _, rest = run.partition("_")
    spelt = f"{set_name.upper()}_{rest.lower()}"
    if set_name.upper() in RELEASE_SETS and (rest.isdecimal() or parse_variation(spelt)):
        return spelt
    return run


@functools.lru_cache(1 << 14)
def natural_key(name: str) -> tuple[str | int, ...]:
    """Return a sort key that orders the numbers within a name by value.

    It sorts "SB35_2" before "SB35_10", and "1P_p1_n2" before "1P_p1_n1" before "1P_p1_0".
    """
    tokens = re.split(r"((?<=_)n\d+$|\d+)", name)
    return tuple(int(token.replace("n", "-")) if i % 2 else token for i, token in enumerate(tokens))


def is_fiducial(run: str) -> bool:
    """Return whether a name is one of those of the 1P set's fiducial run, such as "1P_p3_0"."""
    varied = parse_variation(run)
    return varied is not None and varied[1] == 0


def fiducial_names(runs: Iterable[str]) -> list[str]:
    """Return the names in `runs` that stand for the 1P fiducial run, with "1P_p1_0" first."""
    names = sorted(filter(is_fiducial, runs), key=natural_key)
    return sorted(names, key=lambda name: name != RELEASE.one_parameter.fiducial)
