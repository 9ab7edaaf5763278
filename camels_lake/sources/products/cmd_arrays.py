"""Check the arrays of the CAMELS Multifield Dataset (CMD), and read one run's part of them."""

import functools
import math
import re
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice
from camels_lake.schema.header import TableHeader
from camels_lake.sources.files import FileSet
from camels_lake.sources.filesystem import FileSystem
from camels_lake.sources.formats.npy import NpyFile
from camels_lake.sources.reader_output import LazyField, TableFields, TableOutline, TableSet

_FIELD_AND_SET = r"(?P<field>.+?)_(?P<tag>(?P<nbody>Nbody_)?(?P<suite>[^_]+))_(?P<set>[^_]+)"
_REDSHIFT = r"z=(?P<z>\d+\.\d+)\.npy"
ARRAY_NAMES = {
    "cmd": re.compile(rf"Maps_{_FIELD_AND_SET}(?P<side>)_{_REDSHIFT}"),
    "cmd_grids": re.compile(rf"Grids_{_FIELD_AND_SET}_(?P<side>\d+)_{_REDSHIFT}"),
}
_MAPS = "maps"
_SPARSE_FIELDS = "Mstar", "Z", "MgFe"  # No other field has long stretches of exact zeros.
_END_PIXELS = 4096  # This many pixels at each map's end are checked for an unfinished download.


def read_maps(files: FileSet, choice: ColumnChoice = ALL_COLUMNS) -> TableSet:
    """Return one run's maps as the table `maps`, with a lazy, flat column for each chosen field.

    The header's `totals` are the number of slabs per axis and the number of pixels per side.
    """
    paths, (row, run_count) = chosen_paths(files, choice), files.run_share
    arrays = open_arrays(paths or files.paths[:1], files.filesystem)
    map_count, pixels, _ = arrays[0].shape
    maps_per_run = map_count // run_count
    outline = TableOutline(maps_per_run * pixels**2, [name_part(p, "field") for p in files.paths])
    fields: TableFields = {}
    for path, array in zip(paths, arrays, strict=False):
        load = functools.partial(_load_maps, array, row * maps_per_run, (row + 1) * maps_per_run)
        fields[name_part(path, "field")] = LazyField((outline.rows,), array.native_dtype, load)
    header = TableHeader(files.named_a, totals=(maps_per_run // 3, pixels))
    # A chunk is a map, since a training loader reads them one at a time.
    chunk_rows = {_MAPS: pixels**2}
    return TableSet(header, {_MAPS: fields}, chunk_rows=chunk_rows, outlines={_MAPS: outline})


def read_grids(files: FileSet, choice: ColumnChoice = ALL_COLUMNS) -> TableSet:
    """Return one run's 3D grids, with a lazy, flat column for each chosen field.

    There is a table for each size of grid, which is named for its side, such as "128". The header's
    `totals` are those sides, smallest first.
    """
    row, _ = files.run_share
    sides = tuple(sorted({int(name_part(path, "side")) for path in files.paths}))
    outlines = {str(side): TableOutline(side**3, []) for side in sides}
    for table, name in map(_column_of, files.paths):
        outlines[table].fields.append(name)
    tables: dict[str, TableFields] = {table: {} for table in outlines}
    for array in open_arrays(chosen_paths(files, choice), files.filesystem):
        table, name = _column_of(array.path)
        load = functools.partial(_load_maps, array, row, row + 1)
        tables[table][name] = LazyField((outlines[table].rows,), array.native_dtype, load)
    return TableSet(
        TableHeader(files.named_a, totals=sides),
        tables,
        chunk_rows={str(side): side**2 for side in sides},
        outlines=outlines,
    )


def _column_of(path: Path) -> tuple[str, str]:
    """Return the table and the field in which an array's file is stored."""
    side = name_part(path, "side")
    return str(int(side)) if side else _MAPS, name_part(path, "field")


def chosen_paths(files: FileSet, choice: ColumnChoice) -> tuple[Path, ...]:
    """Return the files of those maps or grids that a choice reads."""
    return tuple(path for path in files.paths if choice.reads(*_column_of(path)))


def name_part(path: Path, part: str) -> str:
    """Return one part of an array's file name: "field", "z", or "side", which is "" for maps."""
    matches = (pattern.fullmatch(path.name) for pattern in ARRAY_NAMES.values())
    return next(filter(None, matches))[part]


def open_arrays(paths: tuple[Path, ...], filesystem: FileSystem) -> list[NpyFile]:
    """Read and check the headers of some arrays of one set, and return the arrays.

    Raises `SourceError` unless all hold floats: square maps in one shape, or as many grids each, of
    the side in their names. Raises `UnfinishedError` if one is no NumPy file, has the wrong length
    or ends in zeros.
    """
    arrays = [NpyFile.open(path, filesystem) for path in paths]
    for array in arrays:
        path, shape, first_shape = array.path, array.shape, arrays[0].shape
        if side := name_part(path, "side"):
            expected, fits = f"grids of {side}^3", shape[1:] == (int(side),) * 3
            agrees = shape[:1] == first_shape[:1]
        else:
            expected, fits = "square maps of", len(shape) == 3 and shape[1] == shape[2]
            agrees = shape == first_shape
        if array.dtype.kind != "f" or not fits or 0 in shape:
            raise SourceError(
                f"{path} holds {array.dtype} of shape {shape}, not {expected} floats."
            )
        if _has_blank_map(path, array.last_values(min(_END_PIXELS, math.prod(shape[1:])))[None]):
            raise UnfinishedError(f"{path} ends in zeros, as after an unfinished download.")
        if not agrees:
            raise SourceError(
                f"{path} has shape {shape}, but {paths[0].name} has {first_shape}. Move the one "
                "that is wrong out of the folder."
            )
    return arrays


def _has_blank_map(path: Path, maps: np.ndarray) -> bool:
    """Return whether any map or grid ends in 4096 zeros, as a stopped download can leave it.

    The answer is always False for smaller maps, and for stars and metals (named by `path`), which
    have real stretches of zeros.
    """
    ends = maps.reshape(len(maps), -1)[:, -_END_PIXELS:]
    can_tell = name_part(path, "field") not in _SPARSE_FIELDS and ends.shape[1] == _END_PIXELS
    return can_tell and not ends.any(axis=1).all()


def _load_maps(array: NpyFile, start: int, stop: int) -> np.ndarray:
    """Read a range of maps or grids as one flat array. Raise `UnfinishedError` if one is blank."""
    values = array.read(start, stop)
    if _has_blank_map(array.path, values):
        raise UnfinishedError(
            f"{array.path} has blanks in maps {start} to {stop - 1}, as after an unfinished "
            "download."
        )
    return values.reshape(-1)
