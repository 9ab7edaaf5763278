"""Giving a run its parameters, and refusing a table that is not about these snapshots."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.ingestion.request import SourceRun
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.tables import Row, find_row, may_describe, read_table, table_paths
from camels_lake.store.units import Run

# Tables are rounded to four digits or more.
_ROUNDING = 2e-3


class Tables:
    """The user's tables first, then those in the source tree. Each is read once."""

    def __init__(self, named: tuple[Path, ...]) -> None:
        self._named = named
        self._read = functools.cache(read_table)
        self._exists = functools.cache(os.path.isfile)

    def check_named(self, run: SourceRun) -> None:
        """A table that the user named must read, even where an earlier one has the run."""
        for path in self._named:
            if not self._exists(path) or may_describe(path, run.suite, run.volume):
                self._read(path, run.suite)

    def row(self, run: SourceRun) -> tuple[Row, Path | None]:
        for path in self._paths(run):
            if row := find_row(self._read(path, run.suite), run.name):
                return row, path
        return {}, None

    def _paths(self, run: SourceRun) -> Iterator[Path]:
        yield from (path for path in self._named if may_describe(path, run.suite, run.volume))
        for folder in run.folders:
            for place in dict.fromkeys([folder, Path(os.path.realpath(folder))]):
                yield from filter(self._exists, table_paths(place, run.suite, run.volume, run.set))


def _disagreement(suite: str, simulated: Row, stated: Row) -> str | None:
    """The first parameter of a header that `stated` contradicts."""
    for name, value in simulated.items():
        unused = name == "OmegaBaryon" and is_nbody(suite)
        if not unused and not math.isclose(stated.get(name, value), value, rel_tol=_ROUNDING):
            return name
    return None


def check_table(run: SourceRun, cosmology: Row, row: Row, table: Path | None) -> None:
    if name := _disagreement(run.suite, cosmology, row):
        raise SourceError(
            f"{table} gives {run.name} {name} = {row[name]:g}, but the header in "
            f"{run.folders[0]} has {cosmology[name]:g}, so the table is about another run. "
            "Name the right one with --parameters."
        )


def check_same_run(run: Run, path: Path, cosmology: Row) -> None:
    if name := _disagreement(run.suite, cosmology, run.cosmology):
        raise SourceError(
            f"{path} has {name} = {cosmology[name]:g}, but the other snapshots of {run.name} have "
            f"{run.cosmology[name]:g}, so it is of another simulation. Give that its own name, or "
            "replace all of the run's snapshots in one ingestion."
        )
