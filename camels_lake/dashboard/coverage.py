"""The coverage that the Lake tab shows: how many runs of each set are stored at each snapshot."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

from camels_lake.errors import LakeError
from camels_lake.query.lake import open_lake
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import is_nbody, nbody_name, released_run_count

_LABELS = {"present": "particles", "all_fields": "all fields", "nbody_present": "twin ingested"}


class CoverageRow(NamedTuple):
    """The number of a set's runs for which one flag of the index, such as `present`, is true."""

    label: str
    runs: list[int]  # at each snapshot; or one number, for a flag that belongs to whole runs


class SetCoverage(NamedTuple):
    """The coverage of one set of runs, with a row for each flag of the index."""

    name: str
    runs: int
    released: bool  # whether `runs` counts those released, or only those in the lake
    rows: list[CoverageRow]


class LakeCoverage(NamedTuple):
    """The coverage of one suite and volume of a lake, or the `problem` that prevents reading it."""

    title: str
    location: str
    problem: str = ""
    bytes: int = 0
    snapshots: tuple[int, ...] = ()
    sets: tuple[SetCoverage, ...] = ()


def coverages(lakes: Iterable[tuple[str, str, str]]) -> list[LakeCoverage]:
    """Read the coverage of each lake, given as (location, suite, volume).

    An N-body suite is left out if its hydro suite is there, whose coverage includes the twins.
    """
    lakes = set(lakes)
    twins = {
        (location, nbody_name(suite), volume)
        for location, suite, volume in lakes
        if not is_nbody(suite)
    }
    return [_read_coverage(*lake) for lake in sorted(lakes - twins)]


def _read_coverage(location: str, suite: str, volume: str) -> LakeCoverage:
    """Read the index of one suite and volume of a lake, and return its coverage set by set.

    Dropped products do not count as stored, and flags that no box has get no row. If the lake
    cannot be opened, the error's message is returned as `problem`.
    """
    title = f"{suite} {volume}"
    try:
        lake = open_lake(location, suite=suite, volume=volume, cache=False)
        index = lake.index
    except LakeError as error:
        return LakeCoverage(title, location, str(error))
    for name in ("present", "all_fields"):  # what was dropped has a row of its own
        index = index.assign({name: index[name] & ~index["dropped"]})
    for product in (name for name in PRODUCTS if f"has_{name}" in index):
        flag, selection = index[f"has_{product}"], lake._selection
        grid = (selection.requiring((product,)) if PRODUCTS[product].whole_run else selection).grid
        index[flag.name] = flag & ~grid.values(product, "dropped").reshape(flag.shape)
    flags = [flag for flag in index.data_vars.values() if flag.dtype == bool and flag.any()]
    sets = []
    for name in dict.fromkeys(index["set"].values.tolist()):
        members = index["set"].values == name
        stored, released = int(members.sum()), released_run_count(suite, volume, name) or 0
        rows = [_count_runs(flag.isel(run=members)) for flag in flags]
        sets.append(SetCoverage(name, max(stored, released), released >= stored, rows))
    snapshots = tuple(index["snapshot"].values.tolist())
    return LakeCoverage(title, location, "", int(index["bytes"].sum()), snapshots, tuple(sets))


def _count_runs(flag: xr.DataArray) -> CoverageRow:
    """Return the row that counts the runs for which a boolean variable of the index is true."""
    runs = np.atleast_1d(flag.sum("run")).tolist()
    return CoverageRow(_LABELS.get(str(flag.name), str(flag.name).removeprefix("has_")), runs)
