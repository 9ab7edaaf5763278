"""Finding a run's parameters in the tables, and checking that tables and headers agree."""

import functools
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from camels_lake.errors import SourceError, listing
from camels_lake.ingestion.request import SourceRun
from camels_lake.sources.files import SourceFolder
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.parameter_files import (
    candidate_table_paths,
    run_table_paths,
    sets_in_file_name,
    table_may_describe,
)
from camels_lake.sources.parameter_tables import (
    ParameterRow,
    find_parameter_row,
    read_parameter_table,
)
from camels_lake.sources.partial_downloads import DownloadLeftovers
from camels_lake.sources.products.cmd import find_label_row
from camels_lake.store.stored_products import Run


def _read_table(path: Path, suite: str, filesystem: FileSystem) -> dict[str, ParameterRow]:
    """Read a parameter table, and return its rows by run.

    A table that is still being downloaded, or differs from a second download, raises `SourceError`.
    """
    DownloadLeftovers(filesystem).check_complete([path])
    return read_parameter_table(path, suite, filesystem)


class ParameterTables:
    """The parameter tables of one ingestion: the user's, then the source's. Each is read once."""

    def __init__(self, user_tables: tuple[Path, ...], filesystem: FileSystem) -> None:
        """Take the user's tables, which are on disk, and the file system of the source."""
        self._user_tables, self._filesystem = user_tables, filesystem
        self._read = functools.cache(_read_table)
        self._source_has = functools.cache(filesystem.is_file)

    def check_user_tables(self, run: SourceRun) -> None:
        """Read each of the user's tables that may describe a run, so that a faulty one raises.

        A table must be readable even if an earlier one already has the run.
        """
        for path in self._user_tables:
            if not DISK.is_file(path):
                self._read(path, run.suite, DISK)
            self._row_in_user_table(path, run)

    def _row_in_user_table(self, path: Path, run: SourceRun) -> ParameterRow:
        """Return a run's row in one of the user's tables, or an empty one.

        A table that only numbers its runs is of the set in its file name, or else of the one set
        that is selected. If neither tells, `SourceError` is raised.
        """
        if not table_may_describe(path, run.suite, run.volume):
            return {}
        table = self._read(path, run.suite, DISK)
        if run.name not in table and run.name.partition("_")[2] in table:
            selected = run.selected_sets | {run.set}
            sets = sets_in_file_name(path, selected) or selected
            if len(sets) > 1:
                raise SourceError(
                    f"{path} numbers its runs, but does not say whether they are of "
                    f"{listing(sorted(sets))}. Choose one with --set, put it in the file's name, "
                    "or add a column `Name`."
                )
            if run.set not in sets:
                return {}
        return find_parameter_row(table, run.name)

    def find_run_row(
        self, run: SourceRun, stored_run: Run | None, likeliest: Path | None = None
    ) -> tuple[ParameterRow, Path | None]:
        """Return a run's parameters and their file, or `({}, None)` to keep the lake's.

        The order of preference is: the user's tables, a stored row from a table that the user named
        earlier, the source's tables, and CMD's labels unless the stored row has other parameters.
        Of the source's tables, the `likeliest` is tried first, which saves the search for it.
        """
        for path in self._user_tables:
            if row := self._row_in_user_table(path, run):
                return row, path
        if stored_run is not None and stored_run.table_named:
            return {}, None
        paths = chain(filter(None, [likeliest]), source_table_paths(run, self._filesystem))
        for path in filter(self._source_has, paths):
            if row := find_parameter_row(self._read(path, run.suite, self._filesystem), run.name):
                return row, path
        row, labels = self._find_label_row(run)
        if stored_run and not stored_run.table_row.keys() <= row.keys():
            return {}, None
        return row, labels

    def _find_label_row(self, run: SourceRun) -> tuple[ParameterRow, Path | None]:
        """Return a run's parameters from the label file of its CMD arrays, and that file's path.

        The result is `({}, None)` if there is none.
        """
        # A folder that is named after the run is its own, and has no arrays of a whole set.
        for path in (folder for folder in run.folders if folder.name != run.name):
            folder = run.in_source(SourceFolder.listed(self._filesystem, path))
            row, labels = find_label_row(folder, run.key)
            if row:
                return row, labels
        return {}, None


def source_table_paths(run: SourceRun, filesystem: FileSystem) -> Iterator[Path]:
    """Yield the paths at which the source may have a run's table, also following linked folders."""
    for folder in run.folders:
        for location in dict.fromkeys([folder, filesystem.real_path(folder)]):
            yield from candidate_table_paths(location, run.suite, run.volume, run.set)
            yield from run_table_paths(location, run.suite, run.set, run.name)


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
