"""Find and read the map arrays of the CAMELS Multifield Dataset (CMD).

One array has the maps of one field for every run of a set. From a web server, only the selected
runs' maps are downloaded, into a sparse copy: a file of the array's full length that contains
only the bytes which the reader will touch.
"""

import functools
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, outlook_of
from camels_lake.schema.header import TableHeader
from camels_lake.schema.suites import RELEASE, nbody_name
from camels_lake.sources.files import FileSet, list_folder
from camels_lake.sources.parameter_tables import ParameterRow
from camels_lake.sources.partial_downloads import flag_if_still_arriving
from camels_lake.sources.products.cmd_labels import MapSetFiles, MapSetRows, identify_rows
from camels_lake.sources.reader_output import LazyField, TableFields, TableSet
from camels_lake.sources.web.downloads import RemoteFileSet, local_copy_path, report_remote_paths
from camels_lake.sources.web.server import FileVersion, RemoteSource

_FILE_NAME = re.compile(
    r"Maps_(?P<field>.+?)_(?P<tag>(?P<nbody>Nbody_)?(?P<suite>[^_]+))_(?P<set>[^_]+)"
    r"_z=(?P<z>\d+\.\d+)\.npy"
)
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_SPARSE_FIELD = "Mstar"  # No other field has long stretches of exact zeros.
_HEADER_BYTES = 4096  # This is enough for the header of a `.npy` file.
_END_PIXELS = 4096  # This many pixels at each map's end are checked for an unfinished download.

_RunKey = tuple[str, str, str]  # The suite, the volume and the run's name.


class MapSetError(SourceError):
    """The map arrays of one set cannot be used, which matters only if that set is selected."""

    def __init__(self, error: SourceError, map_set: MapSetFiles) -> None:
        """Copy the message and outlook of `error`, and record the map set's suite and set."""
        super().__init__(str(error), outlook=outlook_of(error))
        self.suite, self.set = map_set.suite, map_set.set


def _find_map_sets(folder: Path, remote: RemoteSource | None) -> list[MapSetFiles]:
    """Group the map arrays in a local or remote folder by their suite and set."""
    arrays = defaultdict(list)
    names = remote.list_folder(folder) if remote else [entry.name for entry in list_folder(folder)]
    for name in names:
        if match := _FILE_NAME.fullmatch(name):
            suite = RELEASE.cmd_suites.get(match["suite"], match["suite"])
            suite = nbody_name(suite) if match["nbody"] else suite
            arrays[suite, match["set"], match["tag"]].append(folder / name)
    return [
        MapSetFiles(suite, set_name, tuple(paths), folder / f"params_{set_name}_{tag}.txt")
        for (suite, set_name, tag), paths in arrays.items()
    ]


def _rows_of_map_set(
    map_set: MapSetFiles, volume: str | None, remote: RemoteSource | None
) -> MapSetRows:
    """Return a map set's volume, the row of each run, and the rows' parameters.

    The answer is cached: for local files until they change, and for remote ones as long as `remote`
    is used.
    """
    if remote:
        return _identify_remote_rows(map_set, volume, remote)
    signature = FileSet((*map_set.paths, *map_set.metadata_paths(volume))).signature()
    return _identify_local_rows(map_set, volume, signature)


# Each of a set's thousand runs asks for the same rows, hence the caches.
@functools.lru_cache(maxsize=32)
def _identify_local_rows(map_set: MapSetFiles, volume: str | None, signature: str) -> MapSetRows:
    """Identify the rows of a map set on disk. `signature` serves only as part of the cache key."""
    with flag_if_still_arriving(FileSet(map_set.paths)):
        return identify_rows(map_set, _common_shape(map_set.paths), volume)


@functools.lru_cache(maxsize=32)
def _identify_remote_rows(
    map_set: MapSetFiles, volume: str | None, remote: RemoteSource
) -> MapSetRows:
    """Identify the rows of a map set on a web server, from temporary sparse copies."""
    with tempfile.TemporaryDirectory() as name, report_remote_paths(map_set.label_path, Path(name)):
        local = _mirror_map_set(remote, map_set, volume, Path(name))
        return identify_rows(local, _common_shape(local.paths), volume)


def find_mapped_runs(
    folder: Path,
    volume: str | None,
    remote: RemoteSource | None = None,
    is_selected: Callable[[str, str], bool] = lambda level, name: True,
) -> Iterator[tuple[str, str, str, str] | MapSetError]:
    """Yield (suite, volume, set, name) for each run in a folder's map arrays, or a set's error.

    `volume` is assumed if the files do not show theirs. `is_selected` takes "suite" or "set" and a
    name, and says whether to look at those arrays.
    """
    for map_set in _find_map_sets(folder, remote):
        if not (is_selected("suite", map_set.suite) and is_selected("set", map_set.set)):
            continue
        try:
            rows = _rows_of_map_set(map_set, volume, remote)
        except SourceError as error:
            yield MapSetError(error, map_set)
        else:
            yield from ((map_set.suite, rows.volume, map_set.set, name) for name in rows.row_of_run)


def _map_sets_with_run(
    folder: Path, run: _RunKey, remote: RemoteSource | None
) -> Iterator[tuple[MapSetFiles, MapSetRows]]:
    """Yield each map set in a folder that contains a run, together with the set's rows.

    A map set that cannot be read is skipped, unless the fault may be temporary, which is raised.
    """
    suite, volume, name = run
    if remote and folder.name == name:  # A run's own folder has no map arrays, so save the request.
        return
    for map_set in _find_map_sets(folder, remote):
        if map_set.suite == suite and name.startswith(f"{map_set.set}_"):
            try:
                rows = _rows_of_map_set(map_set, volume, remote)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    raise
                continue  # `find_mapped_runs` has reported this, once for the whole set.
            if rows.volume == volume and name in rows.row_of_run:
                yield map_set, rows


def find_maps(folder: Path, run: _RunKey, remote: RemoteSource | None = None) -> list[FileSet]:
    """Return a file set for each redshift at which the arrays in a folder have maps of a run."""
    file_sets: list[FileSet] = []
    make_file_set = functools.partial(RemoteMapFiles, remote=remote) if remote else FileSet
    for map_set, rows in _map_sets_with_run(folder, run, remote):
        paths_by_redshift = defaultdict(list)
        for path in map_set.paths:
            paths_by_redshift[_name_part(path, "z")].append(path)
        run_share = rows.row_of_run[run[2]], rows.row_count
        file_sets += [
            make_file_set(tuple(paths), stem=z, run_share=run_share)
            for z, paths in paths_by_redshift.items()
        ]
    return file_sets


def find_label_row(
    folders: tuple[Path, ...], run: _RunKey, remote: RemoteSource | None
) -> tuple[ParameterRow, Path | None]:
    """Return a run's parameters from a CMD label file in `folders`, and that file's path.

    The result is `({}, None)` if no label file lists the run.
    """
    for folder in folders:
        if remote or any(folder.glob("params_*.txt")):
            for map_set, rows in _map_sets_with_run(folder, run, remote):
                if rows.labels:
                    return rows.labels[rows.row_of_run[run[2]]], map_set.label_path
    return {}, None


def probe_maps(files: FileSet) -> TableHeader:
    """Return a header with the scale factor from the arrays' names. No file is opened."""
    return TableHeader(1 / (1 + float(files.stem)))


def read_maps(files: FileSet) -> TableSet:
    """Return one run's maps as the table `maps`, with a lazy, flattened column for each field.

    The header's `totals` are the number of slabs per axis and the number of pixels per side.
    """
    (row, run_count), (map_count, pixels, _) = files.run_share, _common_shape(files.paths)
    maps_per_run = map_count // run_count
    run_maps = slice(row * maps_per_run, (row + 1) * maps_per_run)
    fields: TableFields = {}
    for path in files.paths:
        _, dtype = _read_array_header(path)
        load = functools.partial(_load_maps, path, run_maps)
        fields[_name_part(path, "field")] = LazyField((maps_per_run * pixels**2,), dtype, load)
    header = TableHeader(probe_maps(files).a, totals=(maps_per_run // 3, pixels))
    # A chunk is a map, since a training loader reads them one at a time.
    return TableSet(header, {"maps": fields}, chunk_rows={"maps": pixels**2})


def _name_part(path: Path, part: str) -> str:
    """Return one part of an array's file name, such as "field" or "z"."""
    match = _FILE_NAME.fullmatch(path.name)
    assert match is not None
    return match[part]


def _read_array_header(path: Path) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and native-endian dtype of a `.npy` file of maps.

    Raises `SourceError` unless it holds square maps of floats, and `UnfinishedError` if it is no
    NumPy file, has the wrong length or ends in zeros.
    """
    try:
        with path.open("rb") as file:
            shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(file)](file)
            start, size = file.tell(), file.seek(0, os.SEEK_END)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError) as error:
        raise UnfinishedError(f"{path} is not a NumPy array. Download it again.") from error
    if dtype.kind != "f" or len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        raise SourceError(f"{path} holds {dtype} of shape {shape}, not square maps of floats.")
    expected_size = start + math.prod(shape) * dtype.itemsize
    if size != expected_size:
        raise UnfinishedError(
            f"{path} has {size:,} bytes, but its header calls for {expected_size:,}. "
            "Download it again."
        )
    if _has_blank_map(path, _memory_map(path)[-1:]):
        raise UnfinishedError(f"{path} ends in zeros, as after an unfinished download.")
    return shape, dtype.newbyteorder("=")


def _common_shape(paths: tuple[Path, ...]) -> tuple[int, ...]:
    """Return the shape that all these arrays have, or raise `SourceError` if they differ."""
    first, *others = (_read_array_header(path)[0] for path in paths)
    for path, shape in zip(paths[1:], others, strict=True):
        if shape != first:
            raise SourceError(
                f"{path} has shape {shape}, but {paths[0].name} has {first}. Move the one that is "
                "wrong out of the folder."
            )
    return first


def _memory_map(path: Path) -> np.ndarray:
    """Open a `.npy` file as a read-only memory map."""
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _has_blank_map(path: Path, maps: np.ndarray) -> bool:
    """Return whether any of `maps` ends in 4096 zero pixels, as a stopped download can leave it.

    The answer is always False for smaller maps, and for the field Mstar (named by `path`), which
    has real stretches of zeros.
    """
    ends = maps.reshape(len(maps), -1)[:, -_END_PIXELS:]
    can_tell = _name_part(path, "field") != _SPARSE_FIELD and ends.shape[1] == _END_PIXELS
    return can_tell and not ends.any(axis=1).all()


def _load_maps(path: Path, maps: slice) -> np.ndarray:
    """Read a range of maps as one flat array. Raise `UnfinishedError` if one of them is blank."""
    mapped = _memory_map(path)[maps]
    values = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    if _has_blank_map(path, values):
        raise UnfinishedError(
            f"{path} has blanks in maps {maps.start} to {maps.stop - 1}, as after an unfinished "
            "download."
        )
    return values.reshape(-1)


@dataclass(frozen=True)
class RemoteMapFiles(RemoteFileSet):
    """Map arrays on a web server, from which only one run's maps are downloaded."""

    def _download(self, path: Path, version: FileVersion, copy: Path) -> None:
        """Write a sparse copy of an array, with its two ends and this run's maps.

        An array in Fortran order is downloaded whole.
        """
        _download_both_ends(self.remote, path, copy)
        maps, (row, run_count) = np.load(copy, mmap_mode="r"), self.run_share
        # In Fortran order, a run's maps are scattered over the whole file.
        if not maps.flags.c_contiguous:
            row, run_count = 0, 1
        start = maps.offset + row * maps.nbytes // run_count
        with copy.open("r+b") as file:
            file.seek(start)
            self.remote.download_range(path, version, start, start + maps.nbytes // run_count, file)


def _mirror_map_set(
    remote: RemoteSource, map_set: MapSetFiles, volume: str | None, folder: Path
) -> MapSetFiles:
    """Copy just enough of a remote map set into `folder` to identify its runs. Return the copy."""
    for path in map_set.metadata_paths(volume, remote.exists):
        local_copy_path(path, folder).write_bytes(remote.read_small_file(path))
    for path in map_set.paths:
        _download_both_ends(remote, path, local_copy_path(path, folder))
    paths = tuple(local_copy_path(path, folder) for path in map_set.paths)
    return replace(map_set, paths=paths, label_path=local_copy_path(map_set.label_path, folder))


def _download_both_ends(remote: RemoteSource, path: Path, copy: Path) -> None:
    """Write a sparse copy of a remote array, with only its header and its last pixels."""
    end = remote.read_range(path, -8 * _END_PIXELS, None)
    with copy.open("wb") as file:
        file.write(remote.read_range(path, 0, _HEADER_BYTES))
        file.seek(remote.file_version(path).size - len(end))
        file.write(end)
