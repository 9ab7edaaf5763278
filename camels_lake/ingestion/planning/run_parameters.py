"""Finding a run's parameters in the tables, and checking that tables and headers agree."""

import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.ingestion.request import SourceRun
from camels_lake.runtime.http import WebPath
from camels_lake.sources.parameter_tables import (
    ParameterRow,
    candidate_table_paths,
    find_parameter_row,
    read_parameter_table,
    table_may_describe,
)
from camels_lake.sources.partial_downloads import DownloadLeftovers
from camels_lake.sources.products.cmd import find_label_row
from camels_lake.sources.web.downloads import local_copy_path, report_remote_paths
from camels_lake.sources.web.server import RemoteSource
from camels_lake.store.stored_products import Run


class ParameterTables:
    """The parameter tables of one ingestion: the user's, then the source's. Each is read once."""

    def __init__(self, user_tables: tuple[Path, ...], remote: RemoteSource | None) -> None:
        self._user_tables, self._remote = user_tables, remote
        self._read = functools.cache(self._read_table)
        self._exists = functools.cache(os.path.isfile)

    def _read_table(self, path: Path, suite: str) -> dict[str, ParameterRow]:
        """Read a parameter table from disk or the web server, and return its rows by run.

        A local table that is still being downloaded, or differs from a second download, raises
        `SourceError`.
        """
        if not (self._remote and isinstance(path, WebPath)):
            DownloadLeftovers().check_complete([path])
            return read_parameter_table(path, suite)
        with tempfile.TemporaryDirectory() as name, report_remote_paths(path, Path(name)):
            copy = local_copy_path(path, Path(name))
            copy.write_bytes(self._remote.read_small_file(path))
            return read_parameter_table(copy, suite)

    def check_user_tables(self, run: SourceRun) -> None:
        """Read each of the user's tables that may describe a run, so that a faulty one raises.

        A table must be readable even if an earlier one already has the run.
        """
        for path in self._user_tables:
            if not self._exists(path) or table_may_describe(path, run.suite, run.volume):
                self._read(path, run.suite)

    def find_run_row(
        self, run: SourceRun, stored_run: Run | None
    ) -> tuple[ParameterRow, Path | None]:
        """Return a run's parameters and their file, or `({}, None)` to keep the lake's.

        The order of preference is: the user's tables, a stored row from a table that the user named
        earlier, the source's tables, and CMD's labels unless the stored row has other parameters.
        """
        paths = (
            path for path in self._user_tables if table_may_describe(path, run.suite, run.volume)
        )
        keep_stored = stored_run is not None and stored_run.table_named
        for path in itertools.chain(paths, () if keep_stored else self._source_tables(run)):
            if row := find_parameter_row(self._read(path, run.suite), run.name):
                return row, path
        if keep_stored:
            return {}, None
        row, labels = find_label_row(run.folders, run.key, self._remote)
        if stored_run and not stored_run.table_row.keys() <= row.keys():
            return {}, None
        return row, labels

    def _source_tables(self, run: SourceRun) -> Iterator[Path]:
        """Return the paths of the source's own tables that exist and may describe a run."""
        exists = self._remote.exists if self._remote else self._exists
        return filter(exists, source_table_paths(run))


def source_table_paths(run: SourceRun) -> Iterator[Path]:
    """Yield the paths at which the source may have a run's table, also following linked folders."""
    for folder in run.folders:
        linked = [] if isinstance(folder, WebPath) else [Path(os.path.realpath(folder))]
        for location in dict.fromkeys([folder, *linked]):
            yield from candidate_table_paths(location, run.suite, run.volume, run.set)


def check_table_matches_header(
    run: Run, folder: Path, table: Path | None, stored_run: Run | None
) -> None:
    """Raise `SourceError` if a run's table row contradicts the cosmology in its snapshot headers.

    Without a new row, the row that the lake stores is checked, unless a snapshot has confirmed it.
    """
    row = run.table_row
    if not row and stored_run and not stored_run.cosmology:
        row = stored_run.table_row
    if name := run.conflicting_parameter(run.cosmology, row):
        origin = table or "The table of an earlier ingestion"
        raise SourceError(
            f"{origin} gives {run.name} {name} = {row[name]:g}, but the header in "
            f"{folder} has {run.cosmology[name]:g}, so the table is about another run. "
            "Name the right one with --parameters."
        )


def cosmology_conflict_notes(run: Run, path: Path, cosmology: ParameterRow) -> list[str]:
    """Return a list with one note if a catalog's header contradicts the run's cosmology.

    This is no error: the run's snapshots and table are believed, since some catalogs are wrong.
    """
    name = run.conflicting_parameter(cosmology)
    if name is None:
        return []
    return [
        f"{path} has {name} = {cosmology[name]:g}, but the run's {run.parameters[name]:g} is used."
    ]


def check_same_box_size(run: Run, path: Path, size: float, expected: float, product: str) -> None:
    """Raise `SourceError` if a file's box size differs from that of the run's files of `product`.

    Sizes are in comoving Mpc/h, and a `size` of zero is unknown. Volumes are easily mixed up, since
    their runs, outputs and files have the same names.
    """
    if size and not math.isclose(size, expected, rel_tol=1e-3):
        raise SourceError(
            f"{path} is of a box of {size:g} Mpc/h, but the {product} files of {run.name} have "
            f"{expected:g}. Put each volume in a folder of its own. If the lake stores the wrong "
            "one, drop that first."
        )


def check_same_cosmology(run: Run, path: Path, cosmology: ParameterRow) -> None:
    """Raise `SourceError` if a snapshot's cosmology differs from that of its run's others."""
    if name := run.conflicting_parameter(cosmology, run.cosmology):
        raise SourceError(
            f"{path} has {name} = {cosmology[name]:g}, but the other snapshots of {run.name} have "
            f"{run.cosmology[name]:g}, so it is of another simulation. Give that its own name, or "
            "replace all of the run's snapshots in one ingestion."
        )
