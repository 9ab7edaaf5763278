"""Find and read the map arrays of the CAMELS Multifield Dataset (CMD).

One array has the maps of one field for every run of a set, so a run reads only its own part of it.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, outlook_of
from camels_lake.schema.header import TableHeader
from camels_lake.schema.suites import RELEASE, nbody_name
from camels_lake.schema.twins import RunKey
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.formats.npy import NpyFile
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.partial_downloads import flag_if_still_arriving
from camels_lake.sources.products.cmd_labels import MapSetFiles, MapSetRows, identify_rows
from camels_lake.sources.reader_output import LazyField, TableFields, TableSet

_FILE_NAME = re.compile(
    r"Maps_(?P<field>.+?)_(?P<tag>(?P<nbody>Nbody_)?(?P<suite>[^_]+))_(?P<set>[^_]+)"
    r"_z=(?P<z>\d+\.\d+)\.npy"
)
_SPARSE_FIELD = "Mstar"  # No other field has long stretches of exact zeros.
_END_PIXELS = 4096  # This many pixels at each map's end are checked for an unfinished download.


class MapSetError(SourceError):
    """The map arrays of one set cannot be used, which matters only if that set is selected."""

    def __init__(self, error: SourceError, map_set: MapSetFiles) -> None:
        """Copy the message and outlook of `error`, and record the map set's suite and set."""
        super().__init__(str(error), outlook=outlook_of(error))
        self.suite, self.set = map_set.suite, map_set.set


def _find_map_sets(folder: SourceFolder) -> list[MapSetFiles]:
    """Group the map arrays in a folder by their suite and set."""
    arrays = defaultdict(list)
    for name in folder.entries:
        if match := _FILE_NAME.fullmatch(name):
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
        arrays = _open_arrays(map_set.paths, map_set.filesystem)
        return identify_rows(map_set, arrays[0].shape, volume)


def find_mapped_runs(
    folder: SourceFolder, volume: str | None, is_selected: Callable[[str, str], bool]
) -> Iterator[tuple[str, str, str, str] | MapSetError]:
    """Yield (suite, volume, set, name) for each run in a folder's map arrays, or a set's error.

    `volume` is assumed if the files do not show theirs. `is_selected` takes "suite" or "set" and a
    name, and says whether to look at those arrays.
    """
    for map_set in _find_map_sets(folder):
        if not (is_selected("suite", map_set.suite) and is_selected("set", map_set.set)):
            continue
        try:
            rows = _rows_of_map_set(map_set, volume)
        except SourceError as error:
            yield MapSetError(error, map_set)
        else:
            yield from ((map_set.suite, rows.volume, map_set.set, name) for name in rows.row_of_run)


def _map_sets_with_run(
    folder: SourceFolder, run: RunKey
) -> Iterator[tuple[MapSetFiles, MapSetRows]]:
    """Yield each map set in a folder that contains a run, together with the set's rows.

    A map set that cannot be read is skipped, unless the fault may be temporary, which is raised.
    """
    suite, volume, name = run
    for map_set in _find_map_sets(folder):
        if map_set.suite == suite and name.startswith(f"{map_set.set}_"):
            try:
                rows = _rows_of_map_set(map_set, volume)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    raise
                continue  # `find_mapped_runs` has reported this, once for the whole set.
            if rows.volume == volume and name in rows.row_of_run:
                yield map_set, rows


def find_maps(folder: SourceFolder, run: RunKey) -> list[FileSet]:
    """Return a file set for each redshift at which the arrays in a folder have maps of a run."""
    file_sets: list[FileSet] = []
    for map_set, rows in _map_sets_with_run(folder, run):
        paths_by_redshift = defaultdict(list)
        for path in map_set.paths:
            paths_by_redshift[_name_part(path, "z")].append(path)
        run_share = rows.row_of_run[run[2]], rows.row_count
        file_sets += [
            folder.file_set(paths, named_a=1 / (1 + float(z)), run_share=run_share)
            for z, paths in paths_by_redshift.items()
        ]
    return file_sets


def find_label_row(folder: SourceFolder, run: RunKey) -> tuple[ParameterRow, Path | None]:
    """Return a run's parameters from a CMD label file in a folder, and that file's path.

    The result is `({}, None)` if no label file lists the run.
    """
    for map_set, rows in _map_sets_with_run(folder, run):
        if rows.labels:
            return rows.labels[rows.row_of_run[run[2]]], map_set.label_path
    return {}, None


def probe_maps(files: FileSet) -> TableHeader:
    """Return a header with the scale factor from the arrays' names. No file is opened."""
    return TableHeader(files.named_a)


def read_maps(files: FileSet) -> TableSet:
    """Return one run's maps as the table `maps`, with a lazy, flattened column for each field.

    The header's `totals` are the number of slabs per axis and the number of pixels per side.
    """
    arrays, (row, run_count) = _open_arrays(files.paths, files.filesystem), files.run_share
    map_count, pixels, _ = arrays[0].shape
    maps_per_run = map_count // run_count
    fields: TableFields = {}
    for array in arrays:
        load = functools.partial(_load_maps, array, row * maps_per_run, (row + 1) * maps_per_run)
        name = _name_part(array.path, "field")
        fields[name] = LazyField((maps_per_run * pixels**2,), array.native_dtype, load)
    header = TableHeader(files.named_a, totals=(maps_per_run // 3, pixels))
    # A chunk is a map, since a training loader reads them one at a time.
    return TableSet(header, {"maps": fields}, chunk_rows={"maps": pixels**2})


def _name_part(path: Path, part: str) -> str:
    """Return one part of an array's file name, such as "field" or "z"."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    return match[part]


def _open_arrays(paths: tuple[Path, ...], filesystem: FileSystem) -> list[NpyFile]:
    """Read and check the headers of some arrays of maps, and return the arrays.

    Raises `SourceError` unless all hold square maps of floats, in the same shape, and
    `UnfinishedError` if one is no NumPy file, has the wrong length or ends in zeros.
    """
    arrays = [NpyFile.open(path, filesystem) for path in paths]
    for array in arrays:
        path, shape = array.path, array.shape
        if array.dtype.kind != "f" or len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
            raise SourceError(
                f"{path} holds {array.dtype} of shape {shape}, not square maps of floats."
            )
        if _has_blank_map(path, array.last_values(min(_END_PIXELS, math.prod(shape[1:])))[None]):
            raise UnfinishedError(f"{path} ends in zeros, as after an unfinished download.")
        if shape != arrays[0].shape:
            raise SourceError(
                f"{path} has shape {shape}, but {paths[0].name} has {arrays[0].shape}. Move the "
                "one that is wrong out of the folder."
            )
    return arrays


def _has_blank_map(path: Path, maps: np.ndarray) -> bool:
    """Return whether any of `maps` ends in 4096 zero pixels, as a stopped download can leave it.

    The answer is always False for smaller maps, and for the field Mstar (named by `path`), which
    has real stretches of zeros.
    """
    ends = maps.reshape(len(maps), -1)[:, -_END_PIXELS:]
    can_tell = _name_part(path, "field") != _SPARSE_FIELD and ends.shape[1] == _END_PIXELS
    return can_tell and not ends.any(axis=1).all()


def _load_maps(array: NpyFile, start: int, stop: int) -> np.ndarray:
    """Read a range of maps as one flat array. Raise `UnfinishedError` if one of them is blank."""
    values = array.read(start, stop)
    if _has_blank_map(array.path, values):
        raise UnfinishedError(
            f"{array.path} has blanks in maps {start} to {stop - 1}, as after an unfinished "
            "download."
        )
    return values.reshape(-1)
