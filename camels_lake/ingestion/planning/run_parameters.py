"""Giving a run its parameters, and refusing a table that is not about these snapshots."""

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
    """The user's tables first, then those in the source tree. Each is read once."""

    def __init__(self, named: tuple[Path, ...], remote: RemoteSource | None) -> None:
        self._named, self._remote = named, remote
        self._read = functools.cache(self._read_table)
        self._exists = functools.cache(os.path.isfile)

    def _read_table(self, path: Path, suite: str) -> dict[str, ParameterRow]:
        if not (self._remote and isinstance(path, WebPath)):
            DownloadLeftovers().check_complete([path])
            return read_parameter_table(path, suite)
        with tempfile.TemporaryDirectory() as name, report_remote_paths(path, Path(name)):
            (copy := local_copy_path(path, Path(name))).write_bytes(
                self._remote.read_small_file(path)
            )
            return read_parameter_table(copy, suite)

    def check_user_tables(self, run: SourceRun) -> None:
        """A table that the user named must read, even where an earlier one has the run."""
        for path in self._named:
            if not self._exists(path) or table_may_describe(path, run.suite, run.volume):
                self._read(path, run.suite)

    def find_run_row(self, run: SourceRun, held: Run | None) -> tuple[ParameterRow, Path | None]:
        """The run's row and its file, or neither if the row that the lake holds should stay.

        That outranks the source's if the user named its table, and CMD's labels if it says more.
        """
        paths = (path for path in self._named if table_may_describe(path, run.suite, run.volume))
        stays = held is not None and held.table_named
        for path in itertools.chain(paths, () if stays else self._source_tables(run)):
            if row := find_parameter_row(self._read(path, run.suite), run.name):
                return row, path
        if stays:
            return {}, None
        row, labels = find_label_row(run.folders, run.key, self._remote)
        return (row, labels) if not held or held.table_row.keys() <= row.keys() else ({}, None)

    def _source_tables(self, run: SourceRun) -> Iterator[Path]:
        exists = self._remote.exists if self._remote else self._exists
        return filter(exists, source_table_paths(run))


def source_table_paths(run: SourceRun) -> Iterator[Path]:
    """Where the source may have the run's table, also where a linked folder leads."""
    for folder in run.folders:
        linked = [] if isinstance(folder, WebPath) else [Path(os.path.realpath(folder))]
        for place in dict.fromkeys([folder, *linked]):
            yield from candidate_table_paths(place, run.suite, run.volume, run.set)


def check_table_matches_header(
    run: Run, folder: Path, table: Path | None, held: Run | None
) -> None:
    """Also a row that the lake holds and will keep, and that no snapshot has yet confirmed."""
    row = run.table_row or (held.table_row if held and not held.cosmology else {})
    if name := run.conflicting_parameter(run.cosmology, row):
        origin = table or "The table of an earlier ingestion"
        raise SourceError(
            f"{origin} gives {run.name} {name} = {row[name]:g}, but the header in "
            f"{folder} has {run.cosmology[name]:g}, so the table is about another run. "
            "Name the right one with --parameters."
        )


def cosmology_conflict_notes(run: Run, path: Path, cosmology: ParameterRow) -> list[str]:
    """A note if a catalog's header contradicts the run's snapshots or table, which are believed."""
    name = run.conflicting_parameter(cosmology)
    if name is None:
        return []
    return [
        f"{path} has {name} = {cosmology[name]:g}, but the run's {run.parameters[name]:g} is used."
    ]


def check_same_box_size(run: Run, path: Path, size: float, usual: float, product: str) -> None:
    """The release's volumes have runs, outputs and files of the same names."""
    if size and not math.isclose(size, usual, rel_tol=1e-3):
        raise SourceError(
            f"{path} is of a box of {size:g} Mpc/h, but the {product} files of {run.name} have "
            f"{usual:g}. Put each volume in a folder of its own. If the lake holds the wrong one, "
            "drop that first."
        )


def check_same_cosmology(run: Run, path: Path, cosmology: ParameterRow) -> None:
    if name := run.conflicting_parameter(cosmology, run.cosmology):
        raise SourceError(
            f"{path} has {name} = {cosmology[name]:g}, but the other snapshots of {run.name} have "
            f"{run.cosmology[name]:g}, so it is of another simulation. Give that its own name, or "
            "replace all of the run's snapshots in one ingestion."
        )
