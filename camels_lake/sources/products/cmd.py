"""Find the runs in the arrays of the CAMELS Multifield Dataset (CMD), and each run's files.

One array has the maps, or the 3D grids, of one field for every run of a set. A *map set* is all
such arrays of one set in one folder.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from camels_lake.errors import SourceError, outlook_of
from camels_lake.schema.header import TableHeader
from camels_lake.schema.products import CMD_PRODUCTS
from camels_lake.schema.suites import RELEASE, nbody_name
from camels_lake.schema.twins import RunKey
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.partial_downloads import flag_if_still_arriving
from camels_lake.sources.products.cmd_arrays import ARRAY_NAMES, name_part, open_arrays
from camels_lake.sources.products.cmd_labels import MapSetFiles, MapSetRows, identify_rows


class MapSetError(SourceError):
    """The map arrays of one set cannot be used, which matters only if that set is selected."""

    def __init__(self, error: SourceError, map_set: MapSetFiles) -> None:
        """Copy the message and outlook of `error`, and record the map set's names."""
        super().__init__(str(error), outlook=outlook_of(error))
        self.suite, self.set = map_set.suite, map_set.set
        self.product = "cmd_grids" if map_set.has_grids else "cmd"


def _find_map_sets(product: str, folder: SourceFolder) -> list[MapSetFiles]:
    """Group the arrays of "cmd" or "cmd_grids" in a folder by their suite and set."""
    arrays = defaultdict(list)
    for name in folder.entries:
        if match := ARRAY_NAMES[product].fullmatch(name):
            suite = RELEASE.cmd_suites.get(match["suite"], match["suite"])
            suite = nbody_name(suite) if match["nbody"] else suite
            arrays[suite, match["set"], match["tag"]].append(folder.path / name)
    return [
        MapSetFiles(
            suite,
            set_name,
            tuple(paths),
            folder.path / f"params_{set_name}_{tag}.txt",
            folder.filesystem,
            product == "cmd_grids",
        )
        for (suite, set_name, tag), paths in arrays.items()
    ]


def _rows_of_map_set(map_set: MapSetFiles, volume: str | None) -> MapSetRows:
    """Return a map set's volume, the row of each run, and the rows' parameters.

    The answer is cached until the files change. A web server's files count as unchanged for as long
    as its `FileSystem` is used.
    """
    if map_set.filesystem.is_remote:
        return _identify_rows(map_set, volume, "")
    signature = FileSet((*map_set.paths, *map_set.metadata_paths(volume))).signature()
    return _identify_rows(map_set, volume, signature)


@functools.lru_cache(maxsize=32)  # Each of a set's thousand runs asks for the same rows.
def _identify_rows(map_set: MapSetFiles, volume: str | None, signature: str) -> MapSetRows:
    """Identify the rows of a map set. `signature` serves only as part of the cache key."""
    with flag_if_still_arriving(FileSet(map_set.paths, filesystem=map_set.filesystem)):
        arrays = open_arrays(map_set.paths, map_set.filesystem)
        return identify_rows(map_set, arrays[0].shape, volume)


def find_mapped_runs(
    product: str, folder: SourceFolder, volume: str | None, is_selected: Callable[[str, str], bool]
) -> Iterator[tuple[str, str, str, str] | MapSetError]:
    """Yield (suite, volume, set, name) for each run in a folder's CMD arrays, or a set's error.

    `volume` is assumed if the files do not show theirs. `is_selected` takes "suite" or "set" and a
    name, and says whether to look at those arrays.
    """
    for map_set in _find_map_sets(product, folder):
        if not (is_selected("suite", map_set.suite) and is_selected("set", map_set.set)):
            continue
        try:
            rows = _rows_of_map_set(map_set, volume)
        except SourceError as error:
            yield MapSetError(error, map_set)
        else:
            yield from ((map_set.suite, rows.volume, map_set.set, name) for name in rows.row_of_run)


def _map_sets_with_run(
    product: str, folder: SourceFolder, run: RunKey
) -> Iterator[tuple[MapSetFiles, MapSetRows]]:
    """Yield each map set in a folder that contains a run, together with the set's rows.

    A map set that cannot be read is skipped, unless the fault may be temporary, which is raised.
    """
    suite, volume, name = run
    for map_set in _find_map_sets(product, folder):
        if map_set.suite == suite and name.startswith(f"{map_set.set}_"):
            try:
                rows = _rows_of_map_set(map_set, volume)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    raise
                continue  # `find_mapped_runs` has reported this, once for the whole set.
            if rows.volume == volume and name in rows.row_of_run:
                yield map_set, rows


def find_arrays(product: str, folder: SourceFolder, run: RunKey) -> list[FileSet]:
    """Return a file set for each redshift at which the arrays in a folder show a run."""
    file_sets: list[FileSet] = []
    for map_set, rows in _map_sets_with_run(product, folder, run):
        paths_by_redshift = defaultdict(list)
        for path in map_set.paths:
            paths_by_redshift[float(name_part(path, "z"))].append(path)
        run_share = rows.row_of_run[run[2]], rows.row_count
        file_sets += [
            folder.file_set(paths, named_a=1 / (1 + z), run_share=run_share)
            for z, paths in paths_by_redshift.items()
        ]
    return file_sets


def find_label_row(folder: SourceFolder, run: RunKey) -> tuple[ParameterRow, Path | None]:
    """Return a run's parameters from a CMD label file in a folder, and that file's path.

    The result is `({}, None)` if no label file lists the run.
    """
    for product in CMD_PRODUCTS:
        for map_set, rows in _map_sets_with_run(product, folder, run):
            if rows.labels:
                return rows.labels[rows.row_of_run[run[2]]], map_set.label_path
    return {}, None


def probe_arrays(files: FileSet) -> TableHeader:
    """Return a header with the scale factor from the arrays' names. No file is opened."""
    return TableHeader(files.named_a)
