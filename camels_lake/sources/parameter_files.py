"""Where the release keeps its parameter tables, and which runs a table's file name stands for."""

import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from camels_lake.schema.suites import (
    RELEASE,
    RELEASE_SETS,
    describe_suite,
    hydro_name,
    suite_of_folder,
)

FILE_PREFIX = "CosmoAstroSeed"

_RELEASE_NAME = re.compile(
    rf"{FILE_PREFIX}_(?:params_)?(?P<suite>[A-Za-z0-9-]+)(?:\w*?_(?P<volume>L\d+n\d+))?"
)
_SUITE_OF_SPELLING = {
    spelling.lower(): name
    for name, suite in RELEASE.suites.items()
    for spelling in (name, *suite.spellings)
}
_ANCESTORS = 5  # from a run's folder to the release's root


def candidate_table_paths(folder: Path, suite: str, volume: str, set_name: str) -> Iterator[Path]:
    """Yield the paths where the table of the set of a run in `folder` may be, the likeliest first.

    The paths need not exist. An N-body twin uses the table of its hydro suite.
    """
    hydro = hydro_name(suite)
    spellings = [hydro, hydro.replace("-", ""), *describe_suite(suite).spellings]
    endings = [f"{spelling}_{volume}_{set_name}" for spelling in spellings]
    # These names date from when the release had only one volume.
    if volume == RELEASE.default_volume:
        endings += [*(f"{spelling}_{set_name}" for spelling in spellings), *spellings]
    names = [f"{FILE_PREFIX}_{ending}.txt" for ending in dict.fromkeys(endings)]
    if set_name == RELEASE.paired_set.set:
        names.insert(0, RELEASE.paired_set.table)
    for name in names:
        for ancestor in (folder, *folder.parents[:_ANCESTORS]):
            yield from _paths_below(ancestor, hydro, volume, set_name, name)


@functools.lru_cache(maxsize=256, typed=True)  # A set's thousand runs have the same ancestors.
def _paths_below(ancestor: Path, suite: str, volume: str, set_name: str, name: str) -> list[Path]:
    """Return the paths below `ancestor` at which the release's layouts keep the file `name`."""
    in_layout = f"{suite}/{volume}/{set_name}"
    folders = ["", in_layout, f"{suite}/{set_name}", "Parameters"]
    folders += [f"Parameters/{each}" for each in (suite, *describe_suite(suite).spellings)]
    return [ancestor / folder / name for folder in (*folders, f"Sims/{in_layout}", f"Sims/{suite}")]


def run_table_paths(folder: Path, suite: str, set_name: str, run: str) -> Iterator[Path]:
    """Yield the paths where a run in `folder` may have a file of its own parameters.

    Only CAMELS-SAM has such files. They lie beside its galaxies, in another top-level folder.
    """
    if table := describe_suite(suite).run_table:
        yield folder / table.name
        for ancestor in folder.parents[:_ANCESTORS]:
            yield ancestor / table.folder / set_name / run / table.name
            yield ancestor / table.folder / run / table.name


def table_may_describe(path: Path, suite: str, volume: str) -> bool:
    """Return False if a table's file name shows that it is for another suite or volume.

    Runs have the same names in every suite and volume, so the rows cannot tell. The user's own
    suite or volume may take any of the release's tables, since it may repeat their runs.
    """
    match = _RELEASE_NAME.match(path.name)
    if match is None:
        return True
    named_suite = _SUITE_OF_SPELLING.get(match["suite"].lower())
    if not (match["volume"] or named_suite):
        return True
    if suite_of_folder(suite) and named_suite != hydro_name(suite):
        return False
    return volume not in RELEASE.box_sizes or volume == (match["volume"] or volume)


def sets_in_file_name(path: Path, own_sets: Collection[str]) -> set[str]:
    """Return the release's sets, and any of `own_sets`, that are words of a table's file name."""
    words = set(re.findall(r"[A-Z0-9]+", path.name.upper()))
    return {name for name in (*RELEASE_SETS, *own_sets) if name.upper() in words}
