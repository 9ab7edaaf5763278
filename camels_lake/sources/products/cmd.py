"""The map arrays of the CAMELS Multifield Dataset (CMD), each of which holds a whole set."""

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

_NAME = re.compile(
    r"Maps_(?P<field>.+?)_(?P<tag>(?P<nbody>Nbody_)?(?P<suite>[^_]+))_(?P<set>[^_]+)"
    r"_z=(?P<z>\d+\.\d+)\.npy"
)
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_SPARSE = "Mstar"  # no other field has a long stretch of exact zeros

_RunKey = tuple[str, str, str]


class MapSetError(SourceError):
    """The arrays of one set cannot be used, which matters only if that set is wanted."""

    def __init__(self, error: SourceError, stack: MapSetFiles) -> None:
        super().__init__(str(error), outlook=outlook_of(error))
        self.suite, self.set = stack.suite, stack.set


def _stacks(folder: Path, remote: RemoteSource | None) -> list[MapSetFiles]:
    arrays = defaultdict(list)
    for name in remote.list_folder(folder) if remote else (e.name for e in list_folder(folder)):
        if match := _NAME.fullmatch(name):
            suite = RELEASE.cmd_suites.get(match["suite"], match["suite"])
            suite = nbody_name(suite) if match["nbody"] else suite
            arrays[suite, match["set"], match["tag"]].append(folder / name)
    return [
        MapSetFiles(suite, set_name, tuple(paths), folder / f"params_{set_name}_{tag}.txt")
        for (suite, set_name, tag), paths in arrays.items()
    ]


def _rows(stack: MapSetFiles, volume: str | None, remote: RemoteSource | None) -> MapSetRows:
    version = remote or FileSet((*stack.paths, *stack.metadata_paths(volume))).signature()
    return _remembered_rows(stack, volume, version)


@functools.lru_cache(maxsize=32)  # each of a set's thousand runs asks
def _remembered_rows(
    stack: MapSetFiles, volume: str | None, version: str | RemoteSource
) -> MapSetRows:
    if isinstance(version, str):
        with flag_if_still_arriving(FileSet(stack.paths)):
            return identify_rows(stack, _common_shape(stack.paths), volume)
    with tempfile.TemporaryDirectory() as name, report_remote_paths(stack.label_path, Path(name)):
        local = _mirror_map_set(version, stack, volume, Path(name))
        return identify_rows(local, _common_shape(local.paths), volume)


def find_mapped_runs(
    folder: Path,
    volume: str | None,
    remote: RemoteSource | None = None,
    wants: Callable[[str, str], bool] = lambda word, name: True,
) -> Iterator[tuple[str, str, str, str] | MapSetError]:
    """Suite, volume, set and name of each run. `volume` serves where the files do not tell."""
    for stack in _stacks(folder, remote):
        if not (wants("suite", stack.suite) and wants("set", stack.set)):
            continue
        try:
            rows = _rows(stack, volume, remote)
        except SourceError as error:
            yield MapSetError(error, stack)
        else:
            yield from ((stack.suite, rows.volume, stack.set, name) for name in rows.row_of_run)


def _holding(
    folder: Path, run: _RunKey, remote: RemoteSource | None
) -> Iterator[tuple[MapSetFiles, MapSetRows]]:
    suite, volume, name = run
    if remote and folder.name == name:  # a run's own folder is not worth a request
        return
    for stack in _stacks(folder, remote):
        if stack.suite == suite and name.startswith(f"{stack.set}_"):
            try:
                rows = _rows(stack, volume, remote)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    raise
                continue  # `find_mapped_runs` has reported it, once for the whole set
            if rows.volume == volume and name in rows.row_of_run:
                yield stack, rows


def find_maps(folder: Path, run: _RunKey, remote: RemoteSource | None = None) -> list[FileSet]:
    found: list[FileSet] = []
    kind = functools.partial(RemoteMapFiles, remote=remote) if remote else FileSet
    for stack, rows in _holding(folder, run, remote):
        outputs = defaultdict(list)
        for path in stack.paths:
            outputs[_word(path, "z")].append(path)
        share = rows.row_of_run[run[2]], rows.row_count
        found += [kind(tuple(paths), stem=z, run_share=share) for z, paths in outputs.items()]
    return found


def find_label_row(
    folders: tuple[Path, ...], run: _RunKey, remote: RemoteSource | None
) -> tuple[ParameterRow, Path | None]:
    """A run's parameters from a label file in one of its folders, and that file."""
    for folder in folders:
        if remote or any(folder.glob("params_*.txt")):
            for stack, rows in _holding(folder, run, remote):
                if rows.labels:
                    return rows.labels[rows.row_of_run[run[2]]], stack.label_path
    return {}, None


def probe_maps(files: FileSet) -> TableHeader:
    return TableHeader(1 / (1 + float(files.stem)))


def read_maps(files: FileSet) -> TableSet:
    """Each field's maps end to end, in one table. The header's `totals` is (slabs, pixels)."""
    (row, runs), (maps, pixels, _) = files.run_share, _common_shape(files.paths)
    each = maps // runs
    fields: TableFields = {}
    for path in files.paths:
        load = functools.partial(_load, path, slice(row * each, (row + 1) * each))
        fields[_word(path, "field")] = LazyField((each * pixels**2,), _header(path)[1], load)
    header = TableHeader(probe_maps(files).a, totals=(each // 3, pixels))
    # A chunk is a map, since a training loader reads them one at a time.
    return TableSet(header, {"maps": fields}, chunk_rows={"maps": pixels**2})


def _word(path: Path, word: str) -> str:
    match = _NAME.fullmatch(path.name)
    assert match is not None
    return match[word]


def _header(path: Path) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of an array of maps that is all there."""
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
    if size != (whole := start + math.prod(shape) * dtype.itemsize):
        raise UnfinishedError(
            f"{path} has {size:,} bytes, but its header calls for {whole:,}. Download it again."
        )
    if _has_blank(path, _mapped(path)[-1:]):
        raise UnfinishedError(f"{path} ends in zeros, as after an unfinished download.")
    return shape, dtype.newbyteorder("=")


def _common_shape(paths: tuple[Path, ...]) -> tuple[int, ...]:
    first, *others = (_header(path)[0] for path in paths)
    for path, shape in zip(paths[1:], others, strict=True):
        if shape != first:
            raise SourceError(
                f"{path} has shape {shape}, but {paths[0].name} has {first}. Move one away."
            )
    return first


def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _has_blank(path: Path, maps: np.ndarray) -> bool:
    """A stopped download can leave a file of full length, with zeros where it never wrote."""
    ends = maps.reshape(len(maps), -1)[:, -_END_PIXELS:]
    dense = _word(path, "field") != _SPARSE and ends.shape[1] == _END_PIXELS
    return dense and not ends.any(axis=1).all()


def _load(path: Path, maps: slice) -> np.ndarray:
    mapped = _mapped(path)[maps]
    values = np.array(mapped, mapped.dtype.newbyteorder("="), order="C")
    if _has_blank(path, values):
        raise UnfinishedError(
            f"{path} has blanks in maps {maps.start} to {maps.stop - 1}, as after an unfinished "
            "download."
        )
    return values.reshape(-1)


_HEADER_BYTES = 4096
_END_PIXELS = 4096  # of each map, which tell whether its download was finished


@dataclass(frozen=True)
class RemoteMapFiles(RemoteFileSet):
    def _download(self, path: Path, stamp: FileVersion, copy: Path) -> None:
        _copy_ends(self.remote, path, copy)
        maps, (row, runs) = np.load(copy, mmap_mode="r"), self.run_share
        if not maps.flags.c_contiguous:  # so a run's maps are spread over all of it
            row, runs = 0, 1
        start = maps.offset + row * maps.nbytes // runs
        with copy.open("r+b") as file:
            file.seek(start)
            self.remote.download_range(path, stamp, start, start + maps.nbytes // runs, file)


def _mirror_map_set(
    remote: RemoteSource, stack: MapSetFiles, volume: str | None, place: Path
) -> MapSetFiles:
    """Enough of a stack, under `place`, to tell which runs it holds."""
    for path in stack.metadata_paths(volume, remote.exists):
        local_copy_path(path, place).write_bytes(remote.read_small_file(path))
    for path in stack.paths:
        _copy_ends(remote, path, local_copy_path(path, place))
    paths = tuple(local_copy_path(path, place) for path in stack.paths)
    return replace(stack, paths=paths, label_path=local_copy_path(stack.label_path, place))


def _copy_ends(remote: RemoteSource, path: Path, copy: Path) -> None:
    end = remote.read_range(path, -8 * _END_PIXELS, None)
    with copy.open("wb") as file:
        file.write(remote.read_range(path, 0, _HEADER_BYTES))
        file.seek(remote.file_version(path).size - len(end))
        file.write(end)
