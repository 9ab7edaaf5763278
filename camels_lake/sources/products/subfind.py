"""Read a FoF and Subfind catalog from its pieces, and check that it is complete."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.runtime.threads import taking_turns
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice
from camels_lake.schema.fields import QUANTITIES
from camels_lake.schema.halos import halo_quantity
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.sources.files import (
    FileSet,
    SourceFolder,
    find_numbered_hdf5,
    pieces_of_named_file,
)
from camels_lake.sources.formats.gadget_header import HeaderValues
from camels_lake.sources.formats.hdf5 import (
    DatasetChoice,
    HDF5Dataset,
    HDF5File,
    has_hdf5_object,
    is_group,
    is_one_of_several_files,
    object_names,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_retries import fetching_between_attempts
from camels_lake.sources.formats.hdf5_segments import Segment, split_into_segments
from camels_lake.sources.products.particle_values import FEWEST_TO_JUDGE, check_span
from camels_lake.sources.reader_output import LazyField, TableFields, TableOutline, TableSet

# How the header's row count of each table is named, in the versions of Arepo and Gadget.
_COUNT_PREFIXES = {"Group": ("Ngroups",), "Subhalo": ("Nsubgroups", "Nsubhalos"), "IDs": ("Nids",)}
_LENGTH_FIELDS = {"Group": "GroupLen", "Subhalo": "SubhaloLen"}


class _CatalogPieceHeader(NamedTuple):
    """The header of one file of a catalog, with its row counts and the number of files."""

    header: TableHeader
    rows: tuple[int, ...]  # The number of rows of each table in this file.
    pieces: int


class _FieldPiece(NamedTuple):
    """The rows of one field that one file contains."""

    rows: int
    dtype: np.dtype
    row_shape: tuple[int, ...]
    segments: list[Segment]


def find_catalogs(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return the files of each catalog in a run's folder or in its `groups_NNN` folders."""
    return find_numbered_hdf5(folder, ("groups", "fof_subhalo_tab", "fof_tab"), "groups")


def recognise_catalog(folder: SourceFolder, name: str) -> FileSet | None:
    """Return the files of a catalog of any name, or None if the named file has no FoF groups."""
    has_groups = has_hdf5_object(folder.path / name, folder.filesystem, "Group")
    return pieces_of_named_file(folder, name, is_one_of_several_files) if has_groups else None


@fetching_between_attempts
def probe_catalog(files: FileSet) -> TableHeader:
    """Return a catalog's time, box size, cosmology and total rows, from its first piece."""
    with open_hdf5(files.paths[0], files.filesystem) as file:
        return _read_piece_header(files.paths[0], file, files.length_unit).header


def _read_piece_header(path: Path, file: h5py.File, length_unit: str | None) -> _CatalogPieceHeader:
    """Read and check the header of one file of a catalog."""
    values = HeaderValues(path, file, "Subfind catalog", length_unit)

    def row_counts(suffix: str) -> tuple[int, ...]:
        """Return the header's row counts of `Group`, `Subhalo` and `IDs`.

        `suffix` is "_Total" or "_ThisFile". An absent count is 0, but that of groups is required.
        """
        counts = []
        for table, prefixes in _COUNT_PREFIXES.items():
            spellings = [prefix + suffix for prefix in prefixes]
            name = next((name for name in spellings if name in values), spellings[0])
            counts.append(int(values.values(name, None if table == "Group" else 0)[0]))
        return tuple(counts)

    frame = values.frame()
    size = values.positive("BoxSize") * frame.unit_ratios[0] / 1000
    header = TableHeader(frame.a, size, values.cosmology(), frame.unit_ratios, row_counts("_Total"))
    return _CatalogPieceHeader(header, row_counts("_ThisFile"), int(values.positive("NumFiles", 1)))


@fetching_between_attempts
def read_catalog(files: FileSet, choice: ColumnChoice = ALL_COLUMNS) -> TableSet:
    """Check a catalog, and return its tables `Group`, `Subhalo` and `IDs` with lazy fields.

    They have the fields of the `choice`, and an empty table has all. Missing, inconsistent or
    zero-filled pieces raise `SourceError`. Datasets outside those tables are left out, with a note.
    """
    # Every field of the source is listed, but one that is not opened has no pieces.
    parts: dict[str, dict[str, list[_FieldPiece]]] = {table: {} for table in _COUNT_PREFIXES}
    rows_in_pieces: Counter[str] = Counter()
    attributes: dict[str, Attributes] = {}
    other_datasets: set[str] = set()
    first_header = None
    for path in files.paths:
        with taking_turns(), open_hdf5(path, files.filesystem) as file:
            names = object_names(path, file)
            piece = _read_piece_header(path, file, files.length_unit)
            # Merging tools leave the old number of pieces, and the first piece's rows.
            is_merged = (
                len(files.paths) == 1 and _stored_row_counts(file, names) == piece.header.totals[:2]
            )
            if first_header is None and not is_merged:
                files.check_pieces(piece.pieces)
            first_header = first_header or piece.header
            if piece.header != first_header:
                raise SourceError(
                    f"{path} is not of the same catalog as {files.paths[0].name}: their headers "
                    f"give {piece.header} and {first_header}."
                )
            counts = first_header.totals if is_merged else piece.rows
            rows = dict(zip(_COUNT_PREFIXES, counts, strict=True))
            totals = dict(zip(_COUNT_PREFIXES, first_header.totals, strict=True))
            rows_in_pieces.update(rows)
            parents = {name.rpartition("/")[0] for name in names}
            for name in names:
                table, _, field = name.rpartition("/")
                is_field = table in parts and name not in parents
                is_chosen = not is_field or not totals[table] or choice.reads(table, field)
                if not (is_chosen or _is_needed_for_checks(files, table, field, parts[table])):
                    parts[table].setdefault(field, [])
                    continue
                dataset = _open_field(path, file, name) if is_field else None
                if dataset is not None:
                    field_piece = _describe_field_piece(path, dataset, rows[table])
                    parts[table].setdefault(field, []).append(field_piece)
                elif not is_group(file, name):
                    other_datasets.add(name)
                    continue
                if is_chosen and name not in attributes:
                    attributes[name] = read_attributes(file[name] if dataset is None else dataset)
    assert first_header is not None
    box_size = 1000 * first_header.size / first_header.unit_ratios[0]  # in code units
    if not _has_rows(parts["IDs"]):  # The catalog of a snapshot in group order only counts them.
        parts["IDs"], totals["IDs"], rows_in_pieces["IDs"] = {}, 0, 0
    tables, outlines = {}, {}
    for table, total in totals.items():
        fields = parts[table]
        chosen = {name: fields[name] for name in fields if not total or choice.reads(table, name)}
        tables[table] = _join_pieces(files, table, chosen, total, box_size)
        outlines[table] = TableOutline(total, list(fields))
        _check_row_count(files, table, total, rows_in_pieces[table] if fields else 0)
    _check_halos_have_particles(files, parts, totals, box_size)
    notes = []
    if other_datasets:
        left_out = listing(sorted(other_datasets))
        notes.append(f"Datasets outside the catalog's tables were left out: {left_out}.")
    non_empty = {name: values for name, values in attributes.items() if values}
    return TableSet(first_header, tables, non_empty, notes=notes, outlines=outlines)


def catalog_datasets(files: FileSet, choice: ColumnChoice) -> DatasetChoice:
    """Return the datasets that `read_catalog` uses in each piece, so that they can be fetched."""

    def count_rows(path: Path, file: HDF5File) -> dict[str, tuple[int, int]]:
        """Return each table's rows in this file and in all."""
        piece = _read_piece_header(path, file, files.length_unit)
        totals = piece.header.totals
        rows = piece.rows if len(files.paths) > 1 else totals  # which suits merged files too
        return dict(zip(_COUNT_PREFIXES, zip(rows, totals, strict=True), strict=True))

    def choose(path: Path, file: HDF5File, names: list[str]) -> dict[str, bool]:
        """Return the chosen ones among a file's datasets, and those of IDs, which are opened."""
        split = {name: name.rpartition("/")[::2] for name in names}
        return {
            name: choice.reads(table, field)
            for name, (table, field) in split.items()
            if table == "IDs" or (table in _COUNT_PREFIXES and choice.reads(table, field))
        }

    return DatasetChoice(count_rows, choose)


def _is_needed_for_checks(
    files: FileSet, table: str, field: str, parts: dict[str, list[_FieldPiece]]
) -> bool:
    """Return whether a field must be opened although it is not chosen, given its table's `parts`.

    Only the datasets of IDs show whether any are stored. The halos' lengths reveal a download that
    stopped, so they matter for a copy on disk, and not for the files on a server.
    """
    if table == "IDs":
        return not _has_rows(parts)
    return field == _LENGTH_FIELDS[table] and not files.filesystem.is_remote


def _has_rows(parts: dict[str, list[_FieldPiece]]) -> bool:
    """Return whether any of the opened datasets of a table has rows."""
    return any(piece.rows for pieces in parts.values() for piece in pieces)


def _check_row_count(files: FileSet, table: str, total: int, found: int) -> None:
    """Raise `SourceError` unless the rows that were `found` of a table are the header's `total`."""
    if total and not found:
        raise SourceError(
            f"{files.paths[0]}: the header lists {total:,} rows of {table}, but there are none."
        )
    if found != total:
        raise UnfinishedError(
            f"{files.paths[0]} is incomplete: the header lists {total:,} rows of {table}, but "
            f"the catalog's files hold {found:,}."
        )


def _open_field(path: Path, file: HDF5File, name: str) -> HDF5Dataset | None:
    """Open a field of a table, or return None if `name` is a group."""
    try:  # This is faster than asking first whether it is a group.
        return open_dataset(path, file, name)
    except KeyError:
        if is_group(file, name):
            return None
        raise


def _stored_row_counts(file: h5py.File, names: list[str]) -> tuple[int, ...]:
    """Return the numbers of groups and of subhalos in a file, from its datasets, not its header."""

    def length(table: str) -> int:
        """Return the length of a table's first dataset, or 0 if it has none."""
        datasets = (n for n in names if n.startswith(f"{table}/") and not is_group(file, n))
        return next((sum(file[name].shape[:1]) for name in datasets), 0)

    return length("Group"), length("Subhalo")


def _describe_field_piece(path: Path, dataset: HDF5Dataset, header_rows: int) -> _FieldPiece:
    """Describe one file's dataset. Raise `SourceError` if its length contradicts the header."""
    rows = len(dataset)
    # The catalog of a snapshot in group order counts its IDs without storing them.
    if rows != header_rows and (rows or not dataset.name.startswith("IDs/")):
        raise SourceError(
            f"{path}: the header lists {header_rows:,} rows for {dataset.name}, but it has "
            f"{rows:,}."
        )
    dtype = dataset.dtype.newbyteorder("=")
    return _FieldPiece(rows, dtype, dataset.shape[1:], split_into_segments(path, dataset))


def _join_pieces(
    files: FileSet, table: str, parts: dict[str, list[_FieldPiece]], total: int, box_size: float
) -> TableFields:
    """Return a table's lazy fields, checking that their pieces agree and add up to `total`.

    Otherwise `SourceError` is raised.
    """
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
        load = partial(_load_field, files.paths[0], name, shape, pieces, box_size)
        fields[name] = LazyField(shape, pieces[0].dtype, load)
    return fields


def _load_field(
    path: Path, name: str, shape: tuple[int, ...], pieces: list[_FieldPiece], box_size: float
) -> np.ndarray:
    """Read all pieces of the field `name` into a new array of the given shape.

    Raises `SourceError`, which names `path`, for a negative mass, or for halos whose positions span
    almost none of `box_size`, which is in code units.
    """
    values, start = np.empty(shape, pieces[0].dtype), 0
    for piece in pieces:
        for segment in piece.segments:
            segment.read_into(values[start : start + piece.rows])
        start += piece.rows
    if halo_quantity(name) is QUANTITIES["mass"] and (values < 0).any():
        raise SourceError(
            f"{path}: {name} holds {np.nanmin(values):g}, but no mass can be negative. If the "
            "catalog is damaged, copy it again."
        )
    if name == "GroupPos" and values.ndim == 2 and len(values) >= FEWEST_TO_JUDGE:
        check_span(path, "halos", np.array([[x.min(), x.max()] for x in values.T]).T, box_size)
    return values


def _check_halos_have_particles(
    files: FileSet,
    parts: dict[str, dict[str, list[_FieldPiece]]],
    totals: dict[str, int],
    box_size: float,
) -> None:
    """Raise `UnfinishedError` if a group or a subhalo has no particles, if that was opened.

    Uncompressed data has no checksum, and a stopped download can leave a full-length file of zeros.
    """
    for table, name in _LENGTH_FIELDS.items():
        if not (pieces := parts[table].get(name)):
            continue
        lengths = _join_pieces(files, table, {name: pieces}, totals[table], box_size)[name]
        has_particles = np.asarray(lengths) > 0
        if not np.all(has_particles):
            row = int(np.argmin(has_particles))
            raise UnfinishedError(
                f"{files.paths[0]}: row {row:,} of the catalog's {table} has no particles, "
                "as after an unfinished download."
            )
