"""One snapshot, put together from its files and checked for being whole."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.fields import PARTICLE_TYPES, WIND_MARKER
from camels_lake.schema.header import Attributes, Header
from camels_lake.sources.files import FileSet, find_numbered_hdf5
from camels_lake.sources.formats.gadget_header import PieceHeader, read_snapshot_header
from camels_lake.sources.formats.hdf5 import (
    HDF5Dataset,
    HDF5File,
    list_objects,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_segments import Segment, split_into_segments

# Without these, rows could not be put in order, nor stars told from winds.
REQUIRED_FIELDS = ("Coordinates", WIND_MARKER)
_ZERO_TAIL = 32


@dataclass
class SourceColumn:
    """One field of one particle type, over all pieces."""

    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    attributes: Attributes
    rows: int = 0
    stored_bytes: int = 0
    segments: list[tuple[int, Segment]] = field(default_factory=list)  # with its piece's first row

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * int(np.prod(self.row_shape))


@dataclass
class SourceTable:
    """One particle type."""

    fields: list[str]
    columns: dict[str, SourceColumn] = field(default_factory=dict)  # the chosen fields
    rows: int = 0


@dataclass
class SourceSnapshot:
    header: Header
    attributes: dict[str, Attributes]  # of each group, from the first piece that has it
    tables: dict[str, SourceTable] = field(default_factory=dict)
    piece_rows: list[tuple[int, ...]] = field(default_factory=list)
    other_datasets: set[str] = field(default_factory=set)  # that belong to no particle


def find_snapshots(folder: Path) -> list[FileSet]:
    return find_numbered_hdf5(folder, ("snapshot", "snap"), "snapdir")


def read_snapshot(
    files: FileSet, fields: Collection[str] | None, *, sample: bool = False
) -> SourceSnapshot:
    """Describe the chosen fields (None: all) without reading them.

    With `sample`, stop once enough pieces have been seen to estimate the whole, and leave out the
    attributes.
    """
    snapshot = None
    for path in files.paths:
        with open_hdf5(path) as file:
            names = list_objects(path, file)
            piece = read_snapshot_header(path, file)
            if snapshot is None:
                _check_limit(path, piece.header)
                # Merging tools leave the old number of pieces in the header.
                if len(files.paths) > 1 or piece.rows != piece.header.rows:
                    files.check_pieces(piece.pieces)
                snapshot = SourceSnapshot(
                    piece.header, {"/": read_attributes(file)} if file.attrs else {}
                )
            for name, is_group in names.items():
                if is_group and not sample and name not in snapshot.attributes:
                    snapshot.attributes[name] = read_attributes(file[name])
            _check_same_output(path, piece.header, files.paths[0], snapshot.header)
            _add_piece(snapshot, path, file, names, piece, fields, sample)
        if sample and path != files.paths[-1] and _is_representative(snapshot, len(files.paths)):
            return snapshot
    assert snapshot is not None
    _check_totals(files, snapshot)
    return snapshot


def _check_limit(path: Path, header: Header) -> None:
    for kind, listed in zip(PARTICLE_TYPES, header.rows, strict=True):
        if listed > limits.PARTICLES.most:
            raise SourceError(
                f"{path}: the header lists {listed:,} particles of {kind}, but the limit is "
                f"{limits.PARTICLES.most:,}."
            )


def _is_representative(sample: SourceSnapshot, pieces: int) -> bool:
    """Totals far above what the pieces suggest would inflate the estimate for a whole job."""
    totals, expected = sample.header.rows, pieces * np.mean([sum(r) for r in sample.piece_rows])
    return len(sample.tables) == np.count_nonzero(totals) and sum(totals) <= 2 * int(expected)


def read_scale_factor(files: FileSet) -> float | None:
    """The time in the first header that can be read, whatever else is wrong with the files."""
    for path in files.paths:
        with suppress(SourceError), open_hdf5(path) as file:
            list_objects(path, file)  # refuses a header that is a link to another file
            return read_snapshot_header(path, file).header.frame.a
    return None


def _check_same_output(path: Path, header: Header, first_path: Path, first: Header) -> None:
    for name in Header.__struct_fields__:
        if getattr(header, name) != getattr(first, name):
            raise SourceError(
                f"{path} is not of the same snapshot as {first_path.name}: their headers give "
                f"{name} {getattr(header, name)} and {getattr(first, name)}."
            )


def _check_totals(files: FileSet, snapshot: SourceSnapshot) -> None:
    for kind, listed in zip(PARTICLE_TYPES, snapshot.header.rows, strict=True):
        held = snapshot.tables[kind].rows if kind in snapshot.tables else 0
        if held != listed:
            raise SourceError(
                f"{files.paths[0]}: the header lists {listed:,} particles of {kind}, but the "
                f"snapshot's files hold {held:,}."
            )
    if not snapshot.tables:
        raise SourceError(f"{files.paths[0]} holds no particles.")


def _add_piece(
    snapshot: SourceSnapshot,
    path: Path,
    file: HDF5File,
    names: dict[str, bool],
    piece: PieceHeader,
    fields: Collection[str] | None,
    sample: bool,
) -> None:
    present: dict[str, list[str]] = {kind: [] for kind in PARTICLE_TYPES}
    for name in (name for name, is_group in names.items() if not is_group):
        kind, _, short_name = name.rpartition("/")
        if kind in present:
            present[kind].append(short_name)
        else:
            snapshot.other_datasets.add(name)
    snapshot.piece_rows.append(piece.rows)
    for kind, rows in zip(PARTICLE_TYPES, piece.rows, strict=True):
        if rows and not present[kind]:
            raise SourceError(f"{path}: the header lists {rows:,} of {kind}, but it has no data.")
        if rows:
            table = snapshot.tables.setdefault(kind, SourceTable(present[kind]))
            uneven = set(table.fields) ^ set(present[kind])
            if uneven := {name for name in uneven if _is_chosen(name, fields)}:
                raise SourceError(
                    f"{path} and the pieces before it differ in the fields of {kind}: "
                    f"{listing(sorted(uneven))}."
                )
            table.rows += rows
        for name in (name for name in present[kind] if _is_chosen(name, fields)):
            dataset = open_dataset(path, file, f"{kind}/{name}")
            if len(dataset) != rows:
                raise SourceError(
                    f"{path}: the header lists {rows:,} particles of {kind} in this file, but "
                    f"{name} has {len(dataset):,} rows."
                )
            if rows:
                _add_dataset(snapshot.tables[kind], name, path, dataset, sample)


def _is_chosen(name: str, fields: Collection[str] | None) -> bool:
    return fields is None or name in fields or name in REQUIRED_FIELDS


def _add_dataset(
    table: SourceTable, name: str, path: Path, dataset: HDF5Dataset, sample: bool
) -> None:
    dtype, row_shape = dataset.dtype.newbyteorder("="), dataset.shape[1:]
    label = dataset.name
    if name not in table.columns:
        attributes = {} if sample else read_attributes(dataset)
        table.columns[name] = SourceColumn(label, dtype, row_shape, attributes)
    column = table.columns[name]
    if (dtype, row_shape) != (column.dtype, column.row_shape):
        raise SourceError(
            f"{path}: rows of {label} are {dtype} {row_shape}, but {column.dtype} "
            f"{column.row_shape} in the pieces before it."
        )
    if name == "Coordinates" and (row_shape != (3,) or dtype not in (np.float32, np.float64)):
        raise SourceError(f"{path}: {label} is {dtype} {dataset.shape}, not (n, 3) floats.")
    column.segments += [(column.rows, segment) for segment in split_into_segments(path, dataset)]
    column.rows += len(dataset)
    column.stored_bytes += dataset.id.get_storage_size()
    # Raw data has no checksum, and a download that stopped can leave a full-length file of zeros.
    checkable = name in ("Coordinates", "Masses", "ParticleIDs") and len(dataset) >= _ZERO_TAIL
    if checkable and not dataset.filters and not dataset.high_level[-_ZERO_TAIL:].any():
        raise UnfinishedError(f"{path}: {label} ends in zeros, as after an unfinished download.")
