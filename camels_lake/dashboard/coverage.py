"""How much of each set a lake holds, snapshot by snapshot."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

from camels_lake.errors import LakeError
from camels_lake.query.lake import open_lake
from camels_lake.schema.suites import is_nbody, nbody_name, released_run_count

_LABELS = {"present": "particles", "all_fields": "all fields", "nbody_present": "twin ingested"}


class CoverageRow(NamedTuple):
    """One of the index's flags, such as `present`."""

    label: str
    runs: list[int]  # those that have it, at each snapshot; or one number, for a flag of whole runs


class SetCoverage(NamedTuple):
    name: str
    runs: int
    released: bool  # whether `runs` counts those released, or only those in the lake
    rows: list[CoverageRow]


class LakeCoverage(NamedTuple):
    title: str
    location: str
    problem: str = ""
    bytes: int = 0
    snapshots: tuple[int, ...] = ()
    sets: tuple[SetCoverage, ...] = ()


def coverages(lakes: Iterable[tuple[str, str, str]]) -> list[LakeCoverage]:
    """For each location, suite and volume. A hydro suite stands for its twins as well."""
    lakes = set(lakes)
    twins = {(at, nbody_name(suite), volume) for at, suite, volume in lakes if not is_nbody(suite)}
    return [_coverage(*lake) for lake in sorted(lakes - twins)]


def _coverage(location: str, suite: str, volume: str) -> LakeCoverage:
    title = f"{suite} {volume}"
    try:
        index = open_lake(location, suite=suite, volume=volume, cache=False).index
    except LakeError as error:
        return LakeCoverage(title, location, str(error))
    for name in ("present", "all_fields"):  # what was dropped has a row of its own
        index = index.assign({name: index[name] & ~index["dropped"]})
    flags = [flag for flag in index.data_vars.values() if flag.dtype == bool and flag.any()]
    sets = []
    for name in dict.fromkeys(index["set"].values.tolist()):
        members = index["set"].values == name
        held, released = int(members.sum()), released_run_count(suite, volume, name) or 0
        rows = [_row(flag.isel(run=members)) for flag in flags]
        sets.append(SetCoverage(name, max(held, released), released >= held, rows))
    snapshots = tuple(index["snapshot"].values.tolist())
    return LakeCoverage(title, location, "", int(index["bytes"].sum()), snapshots, tuple(sets))


def _row(flag: xr.DataArray) -> CoverageRow:
    runs = np.atleast_1d(flag.sum("run")).tolist()
    return CoverageRow(_LABELS.get(str(flag.name), str(flag.name).removeprefix("has_")), runs)
