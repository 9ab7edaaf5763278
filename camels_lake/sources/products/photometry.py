"""Find and read the published photometry of galaxies: one HDF5 file for all outputs of a run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.runtime.threads import taking_turns
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.photometry import GALAXIES, OUTPUTS, SUBHALO_INDEX, band_name, band_units
from camels_lake.schema.suites import RELEASE, RUN_NAME, VOLUME_NAME, default_volume
from camels_lake.schema.twins import RunKey
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.formats.hdf5 import (
    HDF5File,
    list_objects,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_segments import Segment, read_dataset, split_into_segments
from camels_lake.sources.layout import tree_name
from camels_lake.sources.reader_output import LazyField, TableFields, TableSet

_FILE_NAME = re.compile(rf"(?P<suite>[^_.]+)_(?P<run>{RUN_NAME.pattern})_photometry\.hdf5")
_DATASET = re.compile(r"snap_(?P<number>\d+)/(?P<path>.+)")
_SUITES = {suite.lower(): suite for suite in RELEASE.suites}  # SIMBA's files say "Simba".


class _BandPart(NamedTuple):
    """One band at one output: the rows that it fills in the joined table, and its stored values."""

    rows: slice
    segments: list[Segment]


def _runs_by_file(folder: SourceFolder) -> Iterator[tuple[str, str, str, str]]:
    """Yield the name of each photometry file in a folder, with its suite, set and run."""
    for match in filter(None, map(_FILE_NAME.fullmatch, folder.entries)):
        suite = _SUITES.get(match["suite"].lower(), match["suite"])
        yield match[0], suite, match["set"], match["run"]


def find_photometry_runs(
    folder: SourceFolder, volume: str | None, is_selected: Callable[[str, str], bool]
) -> Iterator[tuple[str, str, str, str]]:
    """Yield (suite, volume, set, name) for each photometry file in a folder, without opening it.

    The volume is the one in the folder's path. Without one, it is the suite's default in the
    release's layout, and elsewhere `volume` if that is given. `is_selected` is unused.
    """
    in_path = next(filter(VOLUME_NAME.fullmatch, folder.path.parts[:-3:-1]), None)
    stated = None if tree_name(folder.path) == "Photometry" else volume
    for _, suite, set_name, run in _runs_by_file(folder):
        yield suite, in_path or stated or default_volume(suite), set_name, run


def find_photometry(folder: SourceFolder, run: RunKey) -> list[FileSet]:
    """Return a list with the file set of a run's photometry, if a folder has it."""
    suite, _, name = run
    of_run = folder.only(lambda file_name: file_name.endswith(f"_{name}_photometry.hdf5"))
    return [
        folder.file_set([folder.path / file_name])
        for file_name, its_suite, _, its_run in _runs_by_file(of_run)
        if (its_suite, its_run) == (suite, name)
    ]


def probe_photometry(files: FileSet) -> TableHeader:
    """Return an empty header, since photometry states no single time, box size or cosmology."""
    return TableHeader()


def read_photometry(files: FileSet) -> TableSet:
    """Check a file of photometry, and return the tables of `schema/photometry.py`.

    A band is NaN at the outputs that lack it. Other datasets are left out, with a note. Raises
    `SourceError` if there is no photometry, or an output's datasets do not fit its subhalo IDs.
    """
    [path] = files.paths
    parts: dict[str, list[_BandPart]] = defaultdict(list)
    attributes: dict[str, Attributes] = {}
    ids, stops = [], [0]
    with taking_turns(), open_hdf5(path) as file:
        outputs, left_out = _datasets_by_output(path, file)
        for number, datasets in outputs.items():
            ids.append(_read_subhalo_ids(path, file, number, datasets.pop(SUBHALO_INDEX, None)))
            stops.append(stops[-1] + len(ids[-1]))
            for band, name in datasets.items():
                dataset = open_dataset(path, file, name)
                if dataset.shape != ids[-1].shape:
                    raise SourceError(
                        f"{path}: {name} has shape {dataset.shape}, but its output has "
                        f"{len(ids[-1]):,} galaxies."
                    )
                if band not in parts and (stated := read_attributes(dataset)):
                    attributes[band] = stated
                rows = slice(*stops[-2:])
                parts[band].append(_BandPart(rows, split_into_segments(path, dataset)))
    galaxies: TableFields = {SUBHALO_INDEX: np.concatenate(ids)}
    for band, band_parts in parts.items():
        dtypes = {segment.dtype for part in band_parts for segment in part.segments}
        dtype = np.result_type(np.float32, *dtypes)
        load = partial(_load_band, band_parts, stops[-1], dtype)
        galaxies[band] = LazyField((stops[-1],), dtype, load)
    index: TableFields = {"snapshot": np.array(list(outputs)), "stop": np.array(stops[1:])}
    notes = [f"Datasets that are no photometry were left out: {listing(left_out)}."]
    tables = {GALAXIES: galaxies, OUTPUTS: index}
    return TableSet(TableHeader(), tables, attributes, notes=notes if left_out else [])


def _datasets_by_output(path: Path, file: HDF5File) -> tuple[dict[int, dict[str, str]], list[str]]:
    """Return {output: {column name: dataset}} in order of output, and the other datasets' names.

    Raises `SourceError` if there is no output, or two datasets would get the same column name.
    """
    outputs: dict[int, dict[str, str]] = defaultdict(dict)
    left_out = []
    for name in (name for name, is_group in list_objects(path, file).items() if not is_group):
        match = _DATASET.fullmatch(name)
        column = band_name(match["path"]) if match else ""
        if not match or not (column == SUBHALO_INDEX or band_units(column)):
            left_out.append(name)
        elif (other := outputs[int(match["number"])].setdefault(column, name)) != name:
            raise SourceError(f"{path}: {name} and {other} would both be the column {column}.")
    if not outputs:
        raise SourceError(f"{path} holds no photometry: it has no snap_NNN/{SUBHALO_INDEX}.")
    return dict(sorted(outputs.items())), left_out


def _read_subhalo_ids(path: Path, file: HDF5File, number: int, name: str | None) -> np.ndarray:
    """Read the dataset `name`, which has the subhalo IDs of output `number`, as int64.

    Raises `SourceError` if `name` is None, or the IDs are not distinct whole numbers from 0 up.
    """
    if name is None:
        raise SourceError(f"{path}: output {number} has bands, but no {SUBHALO_INDEX}.")
    stored = read_dataset(path, open_dataset(path, file, name))
    if stored.ndim != 1 or not ((stored >= 0) & (stored < 2**53) & (stored % 1 == 0)).all():
        raise SourceError(f"{path}: {name} is not a list of rows of a Subfind catalog.")
    if len(np.unique(stored)) < len(stored):
        raise UnfinishedError(f"{path}: {name} repeats a subhalo, as after an unfinished download.")
    return stored.astype(np.int64)


def _load_band(parts: list[_BandPart], rows: int, dtype: np.dtype) -> np.ndarray:
    """Read one band at all outputs into an array of `rows` values, with NaN where it is absent."""
    values = np.full(rows, np.nan, dtype)
    for part in (part for part in parts if part.segments):
        stored = np.empty(part.rows.stop - part.rows.start, part.segments[0].dtype)
        for segment in part.segments:
            segment.read_into(stored)
        values[part.rows] = stored
    return values
