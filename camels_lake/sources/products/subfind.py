"""One FoF and Subfind catalog, put together from its pieces and checked for being whole."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.runtime.threads import taking_turns
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.sources.files import FileSet, find_numbered_hdf5
from camels_lake.sources.formats.gadget_header import HeaderValues
from camels_lake.sources.formats.hdf5 import (
    HDF5Dataset,
    HDF5File,
    is_group,
    object_names,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_segments import Segment, split_into_segments
from camels_lake.sources.reader_output import LazyField, TableFields, TableSet

# The word for each table's rows in the header, in each version of Arepo and Gadget.
_COUNTS = {"Group": ("Ngroups",), "Subhalo": ("Nsubgroups", "Nsubhalos"), "IDs": ("Nids",)}


class _Piece(NamedTuple):
    header: TableHeader
    rows: tuple[int, ...]  # of each table, in this file
    pieces: int


class _Part(NamedTuple):
    """What one file holds of one field."""

    rows: int
    dtype: np.dtype
    row_shape: tuple[int, ...]
    segments: list[Segment]


def find_catalogs(folder: Path, run: object) -> list[FileSet]:
    return find_numbered_hdf5(folder, ("groups", "fof_subhalo_tab"), "groups")


def probe_catalog(files: FileSet) -> TableHeader:
    with open_hdf5(files.paths[0]) as file:
        object_names(files.paths[0], file)  # refuses a header that is a link to another file
        return read_catalog_header(files.paths[0], file)


def read_catalog_header(path: Path, file: h5py.File) -> TableHeader:
    return _read_header(path, file).header


def _read_header(path: Path, file: h5py.File) -> _Piece:
    header = HeaderValues(path, file, "Subfind catalog")

    def counts(ending: str) -> tuple[int, ...]:
        spelt = (
            next((word + ending for word in words if word + ending in header), words[0] + ending)
            for words in _COUNTS.values()
        )
        return tuple(int(header.values(n, 0 if "ids" in n else None)[0]) for n in spelt)

    frame = header.frame()
    size = header.positive("BoxSize") * frame.unit_ratios[0] / 1000
    about = TableHeader(frame.a, size, header.cosmology(), frame.unit_ratios, counts("_Total"))
    return _Piece(about, counts("_ThisFile"), int(header.positive("NumFiles", 1)))


def read_catalog(files: FileSet) -> TableSet:
    """Check a catalog's headers and datasets. Each field is read only when it is used."""
    parts: dict[str, dict[str, list[_Part]]] = {table: defaultdict(list) for table in _COUNTS}
    attributes: dict[str, Attributes] = {}
    others: set[str] = set()
    first = None
    for path in files.paths:
        with taking_turns(), open_hdf5(path) as file:
            names, piece = object_names(path, file), _read_header(path, file)
            # Merging tools leave the old number of pieces, and the first piece's rows.
            merged = len(files.paths) == 1 and _lengths(file, names) == piece.header.totals[:2]
            if first is None and not merged:
                files.check_pieces(piece.pieces)
            first = first or piece.header
            if piece.header != first:
                raise SourceError(
                    f"{path} is not of the same catalog as {files.paths[0].name}: their headers "
                    f"give {piece.header} and {first}."
                )
            rows = dict(zip(_COUNTS, first.totals if merged else piece.rows, strict=True))
            for name in names:
                table, _, field = name.rpartition("/")
                dataset = _open_field(path, file, name) if table in parts else None
                if dataset is not None:
                    parts[table][field].append(_part(path, dataset, rows[table]))
                elif not is_group(file, name):
                    others.add(name)
                    continue
                if name not in attributes:
                    attributes[name] = read_attributes(file[name] if dataset is None else dataset)
    assert first is not None
    tables = {
        table: _joined(files, table, parts[table], total)
        for table, total in zip(_COUNTS, first.totals, strict=True)
    }
    _check_lengths(files, tables)
    notes = [f"Datasets outside the catalog's tables were left out: {listing(sorted(others))}."]
    kept = {name: found for name, found in attributes.items() if found}
    return TableSet(first, tables, kept, notes=notes if others else [])


def _open_field(path: Path, file: HDF5File, name: str) -> HDF5Dataset | None:
    """Open a member of a table, or return None for a group. Asking first would be slower."""
    try:
        return open_dataset(path, file, name)
    except KeyError:
        if is_group(file, name):
            return None
        raise


def _lengths(file: h5py.File, names: list[str]) -> tuple[int, ...]:
    def length(table: str) -> int:
        datasets = (n for n in names if n.startswith(f"{table}/") and not is_group(file, n))
        return next((sum(file[name].shape[:1]) for name in datasets), 0)

    return length("Group"), length("Subhalo")


def _part(path: Path, dataset: HDF5Dataset, listed: int) -> _Part:
    rows = len(dataset)
    # The catalog of a snapshot in group order counts its IDs without storing them.
    if rows != listed and (rows or not dataset.name.startswith("IDs/")):
        raise SourceError(
            f"{path}: the header lists {listed:,} rows for {dataset.name}, but it has {rows:,}."
        )
    dtype = dataset.dtype.newbyteorder("=")
    return _Part(rows, dtype, dataset.shape[1:], split_into_segments(path, dataset))


def _joined(files: FileSet, table: str, parts: dict[str, list[_Part]], total: int) -> TableFields:
    if table == "IDs" and not any(piece.rows for pieces in parts.values() for piece in pieces):
        return {}
    if total and not parts:
        raise SourceError(
            f"{files.paths[0]}: the header lists {total:,} rows of {table}, but there are none."
        )
    fields: TableFields = {}
    for name, pieces in parts.items():
        pieces = [piece for piece in pieces if piece.rows] or pieces[:1]
        if len({(piece.dtype, piece.row_shape) for piece in pieces}) > 1:
            raise SourceError(
                f"{files.paths[0]}: the pieces differ in the type or width of {name}."
            )
        if (rows := sum(piece.rows for piece in pieces)) != total:
            raise UnfinishedError(
                f"{files.paths[0]} is incomplete: the header lists {total:,} rows of {table}, but "
                f"the catalog's files hold {rows:,} of {name}."
            )
        shape = rows, *pieces[0].row_shape
        fields[name] = LazyField(shape, pieces[0].dtype, partial(_load, shape, pieces))
    return fields


def _load(shape: tuple[int, ...], pieces: list[_Part]) -> np.ndarray:
    values, start = np.empty(shape, pieces[0].dtype), 0
    for piece in pieces:
        for segment in piece.segments:
            segment.read_into(values[start : start + piece.rows])
        start += piece.rows
    return values


def _check_lengths(files: FileSet, tables: dict[str, TableFields]) -> None:
    """Raw data has no checksum, and a stopped download can leave a full-length file of zeros."""
    for table, name in (("Group", "GroupLen"), ("Subhalo", "SubhaloLen")):
        if not np.all(has_particles := np.asarray(tables[table].get(name, 1)) > 0):
            row = int(np.argmin(has_particles))
            raise UnfinishedError(
                f"{files.paths[0]}: row {row:,} of the catalog's {table} has no particles, "
                "as after an unfinished download."
            )
