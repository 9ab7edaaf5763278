"""Searching a source for the runs that have some products, and for their parameters."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from camels_lake.errors import outlook_of
from camels_lake.execution.tasks import warn_user
from camels_lake.ingestion.planning.run_parameters import ParameterTables
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.ingestion.source_runs import NothingFoundError, requested_runs
from camels_lake.schema.suites import (
    describe_suite,
    fixed_parameters,
    is_nbody,
    released_run_count,
)
from camels_lake.sources.parameter_files import FILE_PREFIX
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import Run


class OfferedRun(msgspec.Struct, frozen=True, array_like=True):
    """A `SourceRun` in a form that is quick to store and load, with its folders as text."""

    suite: str
    volume: str
    name: str
    set: str
    folders: list[str]
    renumbered: bool

    @property
    def key(self) -> tuple[str, str, str]:
        """The suite, volume and name, which identify the run in a lake."""
        return self.suite, self.volume, self.name

    def in_source(self, request: IngestRequest) -> SourceRun:
        """Return the run as ingestion takes it."""
        folders = tuple(map(type(request.source), self.folders))
        return SourceRun(*self.key, self.set, folders, renumbered=self.renumbered)


def search_runs(request: IngestRequest, lake: Storage) -> list[OfferedRun]:
    """Return the runs whose folders may have the request's products, or [] if there are none.

    A fault that may be temporary raises `SourceError`, since a list with holes must not be
    remembered. A folder that is closed for good gives a warning.
    """
    try:
        runs, errors, _ = requested_runs(request, lake)
    except NothingFoundError:
        return []
    for error in errors:
        if outlook_of(error) == "passing":
            raise error
        warn_user(f"A part of the source is left out. {error}")
    return [
        OfferedRun(*run.key, run.set, list(map(str, run.folders)), run.renumbered) for run in runs
    ]


def is_whole_release(runs: Sequence[OfferedRun]) -> bool:
    """Return whether some runs are all that were released in their suites and volumes."""
    for suite, volume in {run.key[:2] for run in runs if not is_nbody(run.suite)}:
        found = [run.set for run in runs if run.key[:2] == (suite, volume)]
        sets = describe_suite(suite).volumes.get(volume) or {"": 1}
        if any(found.count(name) < (released_run_count(suite, volume, name) or 1) for name in sets):
            return False
    return bool(runs)


def labelled_runs(runs: Iterable[OfferedRun], request: IngestRequest) -> list[Run]:
    """Return the runs as the commit log will record them, with their rows of the parameter tables.

    A faulty table raises `SourceError`.
    """
    tables = ParameterTables(request.parameter_tables, request.filesystem)
    table_of_set: dict[tuple[str, str, str], Path | None] = {}

    def labelled(run: OfferedRun) -> Run:
        """Label one run, looking first in the table that had the previous run of its set."""
        group, source = (run.suite, run.volume, run.set), run.in_source(request)
        has_own_table = describe_suite(run.suite).run_table is not None
        if request.filesystem.is_remote and not has_own_table:
            # A request for each run's own folder would take minutes.
            own = (path.parent if path.name == run.name else path for path in source.folders)
            source = replace(source, folders=tuple(own))
        tables.check_user_tables(source)
        row, table = tables.find_run_row(source, None, likeliest=table_of_set.get(group))
        if table and table.name.startswith(FILE_PREFIX) and table not in request.parameter_tables:
            table_of_set[group] = table
        return Run(
            *run.key,
            run.set,
            cosmology={},
            table_row=row,
            table_named=table in request.parameter_tables,
            fixed=fixed_parameters(run.suite, run.volume, run.set),
            renumbered=run.renumbered,
        )

    return list(map(labelled, runs))
