"""Giving a run its parameters, and refusing a table that is not about these snapshots."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.ingestion.request import SourceRun
from camels_lake.sources.cmd import label_row
from camels_lake.sources.downloads import stand_in, standing_in
from camels_lake.sources.remote import Remote
from camels_lake.sources.tables import Row, find_row, may_describe, read_table, table_paths
from camels_lake.store.units import Run
from camels_lake.web import WebPath


class Tables:
    """The user's tables first, then those in the source tree. Each is read once."""

    def __init__(self, named: tuple[Path, ...], remote: Remote | None) -> None:
        self._named, self._remote = named, remote
        self._read = functools.cache(self._table)
        self._exists = functools.cache(os.path.isfile)

    def _table(self, path: Path, suite: str) -> dict[str, Row]:
        if not (self._remote and isinstance(path, WebPath)):
            return read_table(path, suite)
        with tempfile.TemporaryDirectory() as name, standing_in(path, Path(name)):
            (copy := stand_in(path, Path(name))).write_bytes(self._remote.small_file(path))
            return read_table(copy, suite)

    def check_named(self, run: SourceRun) -> None:
        """A table that the user named must read, even where an earlier one has the run."""
        for path in self._named:
            if not self._exists(path) or may_describe(path, run.suite, run.volume):
                self._read(path, run.suite)

    def row(self, run: SourceRun, held: Row) -> tuple[Row, Path | None]:
        """CMD's labels serve last, and never in place of a `held` row that says more."""
        for path in self._paths(run):
            if row := find_row(self._read(path, run.suite), run.name):
                return row, path
        row, labels = label_row(run.folders, run.key, self._remote)
        return (row, labels) if held.keys() <= row.keys() else ({}, None)

    def _paths(self, run: SourceRun) -> Iterator[Path]:
        yield from (path for path in self._named if may_describe(path, run.suite, run.volume))
        for folder in run.folders:
            if self._remote:
                places = table_paths(folder, run.suite, run.volume, run.set)
                yield from filter(self._remote.has, places)
                continue
            for place in dict.fromkeys([folder, Path(os.path.realpath(folder))]):
                yield from filter(self._exists, table_paths(place, run.suite, run.volume, run.set))


def check_table(run: Run, folder: Path, table: Path | None) -> None:
    if name := run.conflict(run.cosmology, run.table_row):
        raise SourceError(
            f"{table} gives {run.name} {name} = {run.table_row[name]:g}, but the header in "
            f"{folder} has {run.cosmology[name]:g}, so the table is about another run. "
            "Name the right one with --parameters."
        )


def cosmology_conflict(run: Run, path: Path, cosmology: Row) -> list[str]:
    """A note if a catalog's header contradicts the run's snapshots or table, which are believed."""
    name = run.conflict(cosmology)
    if name is None:
        return []
    return [
        f"{path} has {name} = {cosmology[name]:g}, but the run's {run.parameters[name]:g} is used."
    ]


def check_same_run(run: Run, path: Path, cosmology: Row) -> None:
    if name := run.conflict(cosmology, run.cosmology):
        raise SourceError(
            f"{path} has {name} = {cosmology[name]:g}, but the other snapshots of {run.name} have "
            f"{run.cosmology[name]:g}, so it is of another simulation. Give that its own name, or "
            "replace all of the run's snapshots in one ingestion."
        )
