"""Suites, volumes, sets and the names of runs, from `catalogs/suites.toml`."""

import functools
import math
import re
from collections.abc import Iterable

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.parameters import PARAMETERS


class Erratum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A known error in the release's tables: these sets list one value, but ran with another."""

    sets: list[str]
    parameter: str
    listed: float
    actual: float


class Suite(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is known about one suite: its volumes, sets and seeds, and how to read its tables."""

    volumes: dict[str, dict[str, int]] = {}  # volume -> set -> released runs
    seeds: dict[str, dict[str, int]] = {}  # volume -> set -> the seed of run 0
    default_volume: str | None = None  # of a path that names none, if not the release's usual one
    folders: list[str] = []  # other folder names under which the release has this suite
    catalogued_parameters: bool = False  # whether it has all those of parameters.toml
    amplitudes: dict[str, str] = {}  # a name such as "A_SN1" -> the parameter that it scales
    errata: list[Erratum] = []

    @property
    def parameters(self) -> list[str]:
        """The parameters that a lake's index always lists for this suite, if need be as NaN."""
        return [p.name for p in PARAMETERS.values() if self.catalogued_parameters or p.cosmological]


class _OneParameterSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The name of the 1P set, the pattern of its runs' names, and the name of its fiducial run."""

    set: str
    pattern: str
    fiducial: str


class _SuitesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/suites.toml`."""

    nbody_suffix: str
    default_volume: str
    cmd_suites: dict[str, str]
    unread_folders: list[str]
    sets_of_one_seed: list[str]
    one_parameter: _OneParameterSet
    shared_twins: dict[str, str]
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


def is_release_volume(volume: str) -> bool:
    """Return whether a volume is one of the release's, whose snapshots are numbered 0 to 90."""
    return any(volume in suite.volumes for suite in RELEASE.suites.values())


def nominal_box_size(volume: str) -> float:
    """Return the box's side in comoving Mpc/h from a release volume's name, or else NaN."""
    return float(volume[1:].partition("n")[0]) if is_release_volume(volume) else math.nan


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
    return first + float(number) if number.isdecimal() else math.nan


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
