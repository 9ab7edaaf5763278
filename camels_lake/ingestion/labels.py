"""Giving a run its parameters, and refusing a table that is not about these snapshots."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.ingestion.request import SourceRun
from camels_lake.schema.suites import is_nbody
from camels_lake.sources.tables import Row, find_row, read_table, table_paths

# Tables are rounded to four digits or more.
_ROUNDING = 2e-3


class Tables:
    """The user's tables first, then those in the source tree. Each is read once."""

    def __init__(self, named: tuple[Path, ...]) -> None:
        self._named = named
        self._read = functools.cache(read_table)
        self._exists = functools.cache(_is_file)

    def check_named(self, suite: str) -> None:
        for path in self._named:
            self._read(path, suite)

    def row(self, run: SourceRun) -> tuple[Row, Path | None]:
        for path in self._paths(run):
            if row := find_row(self._read(path, run.suite), run.name):
                return row, path
        return {}, None

    def _paths(self, run: SourceRun) -> Iterator[Path]:
        yield from self._named
        for folder in run.folders:
            for place in dict.fromkeys([folder, folder.resolve()]):
                yield from filter(self._exists, table_paths(place, run.suite, run.volume, run.set))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except PermissionError:
        return False


def check_agreement(run: SourceRun, cosmology: Row, row: Row, table: Path | None) -> None:
    for name, simulated in cosmology.items():
        unused = name == "OmegaBaryon" and is_nbody(run.suite)
        if not unused and not math.isclose(row.get(name, simulated), simulated, rel_tol=_ROUNDING):
            raise SourceError(
                f"{table} gives {run.name} {name} = {row[name]:g}, but the header in "
                f"{run.folders[0]} has {simulated:g}, so the table is about another run. "
                "Name the right one with --parameters."
            )
