"""Suites, volumes and sets, the names of runs, and which N-body twin each run has."""

import functools
import re
from collections.abc import Iterable

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.parameters import PARAMETERS


class Erratum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sets: list[str]
    parameter: str
    listed: float
    actual: float


class Suite(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    volumes: dict[str, dict[str, int]] = {}  # volume -> set -> released runs
    seeds: dict[str, dict[str, int]] = {}  # volume -> set -> the seed of run 0
    folders: list[str] = []
    catalogued_parameters: bool = False
    amplitudes: dict[str, str] = {}
    errata: list[Erratum] = []

    @property
    def parameters(self) -> list[str]:
        """The parameters that every index of this suite has, known or not."""
        return [p.name for p in PARAMETERS.values() if self.catalogued_parameters or p.cosmological]


class _OneParameterSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    set: str
    pattern: str
    fiducial: str


class _SuitesFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    nbody_suffix: str
    default_volume: str
    cmd_suites: dict[str, str]
    sets_of_one_seed: list[str]
    one_parameter: _OneParameterSet
    shared_twins: dict[str, str]
    suites: dict[str, Suite]


RELEASE = load_toml("suites", _SuitesFile)
VOLUME_NAME = re.compile(r"L\d+(\.\d+)?n\d+")
RUN_NAME = re.compile(r"(?P<set>[A-Za-z0-9]+)_[\w.+-]+")
RELEASE_SETS = {
    name for s in RELEASE.suites.values() for sets in s.volumes.values() for name in sets
}


def hydro_name(suite: str) -> str:
    return suite.removesuffix(RELEASE.nbody_suffix)


def nbody_name(suite: str) -> str:
    return hydro_name(suite) + RELEASE.nbody_suffix


def is_nbody(suite: str) -> bool:
    return suite.endswith(RELEASE.nbody_suffix)


def describe_suite(suite: str) -> Suite:
    """What the catalog says of a suite or of its twins; empty for an unlisted one."""
    return RELEASE.suites.get(hydro_name(suite), Suite())


def suite_of_folder(folder: str) -> str | None:
    """The listed suite that a folder of this name holds."""
    for name, suite in RELEASE.suites.items():
        if hydro_name(folder) in (name, *suite.folders):
            return nbody_name(name) if is_nbody(folder) else name
    return None


def is_release_volume(volume: str) -> bool:
    """Whether the volume's snapshots are numbered 0 to 90 by the release's output times."""
    return any(volume in suite.volumes for suite in RELEASE.suites.values())


def nominal_box_size(volume: str) -> float:
    """The side of one of the release's boxes in Mpc/h, for products that state none; else NaN."""
    return float(volume[1:].partition("n")[0] if is_release_volume(volume) else "nan")


def released_run_count(suite: str, volume: str, set_name: str) -> int | None:
    """How many runs of a set were released, where that is known."""
    sharing = set_name == RELEASE.one_parameter.set or set_name in RELEASE.shared_twins
    if is_nbody(suite) and sharing:
        return None
    return describe_suite(suite).volumes.get(volume, {}).get(set_name)


def released_seed(suite: str, volume: str, run: str) -> float:
    """The seed of a released run's initial conditions, where a rule gives it; else NaN."""
    set_name, _, number = run.partition("_")
    first = describe_suite(suite).seeds.get(volume, {}).get(set_name, float("nan"))
    if set_name in RELEASE.sets_of_one_seed:
        return float(first)
    return first + float(number if number.isdecimal() else "nan")


def parse_variation(run: str) -> tuple[int, int] | None:
    """The parameter number (from 1) and signed step of a 1P run; None for any other run."""
    match = re.fullmatch(RELEASE.one_parameter.pattern, run)
    return (int(match["parameter"]), int(match["step"].replace("n", "-"))) if match else None


def release_spelling(run: str) -> str:
    """`1p_P3_N1` as `1P_p3_n1`. A name that is not of the release's kind stays as it is."""
    set_name, _, rest = run.partition("_")
    spelt = f"{set_name.upper()}_{rest.lower()}"
    return (
        spelt
        if set_name.upper() in RELEASE_SETS and (rest.isdecimal() or parse_variation(spelt))
        else run
    )


@functools.lru_cache(1 << 14)
def natural_key(name: str) -> tuple[str | int, ...]:
    """Sorts `SB35_2` before `SB35_10`, and `1P_p1_n2` before `1P_p1_n1` before `1P_p1_0`."""
    words = re.split(r"((?<=_)n\d+$|\d+)", name)
    return tuple(int(w.replace("n", "-")) if i % 2 else w for i, w in enumerate(words))


def is_fiducial(run: str) -> bool:
    """Whether a run is the fiducial one of the 1P set, under any of its names."""
    varied = parse_variation(run)
    return varied is not None and varied[1] == 0


def fiducial_names(runs: Iterable[str]) -> list[str]:
    """Those of `runs` that name the 1P fiducial, the release's own name first."""
    names = sorted(filter(is_fiducial, runs), key=natural_key)
    return sorted(names, key=lambda name: name != RELEASE.one_parameter.fiducial)
