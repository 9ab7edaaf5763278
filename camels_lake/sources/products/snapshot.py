"""Describe a snapshot from the headers and datasets of its pieces, and check its completeness."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.codes import DEFAULT_CODE, Code
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice, column_names
from camels_lake.schema.fields import FIELDS, PARTICLE_TYPES, SPECIES, WIND_MARKER
from camels_lake.schema.header import Attributes, Header, TableHeader
from camels_lake.schema.zooms import has_coarse_matter
from camels_lake.sources.files import (
    FileSet,
    SourceFolder,
    find_numbered_hdf5,
    pieces_of_named_file,
)
from camels_lake.sources.formats.gadget_header import (
    PieceHeader,
    read_snapshot_header,
    snapshot_code,
)
from camels_lake.sources.formats.hdf5 import (
    DatasetChoice,
    HDF5Dataset,
    HDF5File,
    has_hdf5_object,
    is_one_of_several_files,
    list_objects,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_retries import fetching_between_attempts
from camels_lake.sources.formats.hdf5_segments import Segment, split_into_segments
from camels_lake.sources.products.particle_values import ValidRange, valid_range
from camels_lake.sources.web.datasets import fetch_metadata

# In a complete file, none of these fields ends in this many rows of zeros.
_NONZERO_FIELDS = ("Coordinates", "Masses", "ParticleIDs")
_TAIL_ROWS = 32
# Statistics and derived fields rely on the shapes of these. Other fields may have any.
_FORMULA_INPUTS = {
    *("Velocities", "Masses", "ParticleIDs", "Density", "InternalEnergy", "ElectronAbundance"),
    *("NeutralHydrogenAbundance", "StarFormationRate", "MagneticField", WIND_MARKER),
}
_GAS, _TRACERS = (PARTICLE_TYPES.index(SPECIES[name]) for name in ("gas", "tracers"))


@dataclass
class SourceColumn:
    """One field of one particle type, and the segments that make it up across all pieces."""

    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    attributes: Attributes
    valid_range: ValidRange | None = None
    rows: int = 0
    stored_bytes: int = 0
    # Each segment comes with the row of the whole column at which its piece starts.
    segments: list[tuple[int, Segment]] = field(default_factory=list)

    @property
    def row_bytes(self) -> int:
        """The size of one decoded row in bytes."""
        return self.dtype.itemsize * int(np.prod(self.row_shape))


@dataclass
class SourceTable:
    """One particle type: the names of all its fields, and a column for each requested field."""

    fields: list[str]
    columns: dict[str, SourceColumn] = field(default_factory=dict)
    rows: int = 0


@dataclass
class SourceSnapshot:
    """A snapshot's header and the locations of its data, without the particles' values.

    Attributes
    ----------
    attributes
        The attributes of each HDF5 group, from the first piece that has the group.
    tables
        The particle types that have particles, by group name.
    piece_rows
        For each piece, the number of particles of each type.
    other_datasets
        The names of the datasets outside the `PartType*` groups.
    code
        The simulation code that wrote the files.
    absent_tracers
        The number of tracers that the files' header counts, but that were removed from them.
        `header` does not count these.
    """

    header: Header
    attributes: dict[str, Attributes]
    tables: dict[str, SourceTable] = field(default_factory=dict)
    piece_rows: list[tuple[int, ...]] = field(default_factory=list)
    other_datasets: set[str] = field(default_factory=set)
    code: Code = DEFAULT_CODE
    absent_tracers: int = 0


def find_snapshots(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return the files of each snapshot in a run's folder or in its `snapdir_NNN` folders."""
    return find_numbered_hdf5(folder, ("snapshot", "snap"), "snapdir")


def recognise_snapshot(folder: SourceFolder, name: str) -> FileSet | None:
    """Return the files of a snapshot of any name, or None if the named file has no particles."""
    has_particles = has_hdf5_object(folder.path / name, folder.filesystem, *PARTICLE_TYPES)
    return pieces_of_named_file(folder, name, is_one_of_several_files) if has_particles else None


@fetching_between_attempts
def probe_snapshot(files: FileSet) -> TableHeader:
    """Return a snapshot's time, box size, cosmology and particle counts, from its first piece.

    Raises `SourceError` if pieces are missing, or there are too many particles.
    """
    with open_hdf5(files.paths[0], files.filesystem) as file:
        piece = read_snapshot_header(files.paths[0], file, files.length_unit)
    _check_first_piece(files, piece)
    header, frame = piece.header, piece.header.frame
    return TableHeader(frame.a, header.size, header.cosmology, frame.unit_ratios, header.rows)


@fetching_between_attempts
def is_zoom_snapshot(files: FileSet) -> bool:
    """Return whether the header of a snapshot's first piece lists coarse matter."""
    with open_hdf5(files.paths[0], files.filesystem) as file:
        header = read_snapshot_header(files.paths[0], file, files.length_unit).header
    return has_coarse_matter(header.rows, header.mass_table)


def _check_first_piece(files: FileSet, piece: PieceHeader) -> None:
    """Raise `SourceError` if the header lists too many particles, or pieces that are missing."""
    _check_particle_limit(files.paths[0], piece.header)
    # Merging tools leave the old number of pieces in the header.
    totals = list(piece.header.rows)
    if not piece.rows[_TRACERS] and _may_have_tracers(piece.code, piece.header):
        totals[_TRACERS] = 0
    if len(files.paths) > 1 or list(piece.rows) != totals:
        files.check_pieces(piece.pieces)


@fetching_between_attempts
def read_snapshot(
    files: FileSet,
    choice: ColumnChoice = ALL_COLUMNS,
    *,
    sample: bool = False,
    attributes: bool = False,
) -> SourceSnapshot:
    """Check a snapshot's files, and return its header and where its fields' values are stored.

    The datasets of the `choice` are described, but not loaded. Of the rest, only the names are
    read. Missing or inconsistent pieces raise `SourceError`. With `sample`, stop once enough
    pieces have been seen to estimate the size of the snapshot, and read `attributes` only if told
    to. On a web server, which must pass `can_sample`, the sample is the first piece.
    """
    snapshot, is_remote = None, files.filesystem.is_remote
    attributes = attributes or not sample
    if sample and is_remote and not can_sample(files, choice):
        raise SourceError(
            f"{files.paths[0]} cannot be inspected without downloading it, since the server "
            "ignores requests for ranges of bytes. Ingest it first."
        )
    for path in files.paths:
        with open_hdf5(path, files.filesystem) as file:
            objects = list_objects(path, file)
            names = (name.rpartition("/")[2] for name in objects if name.startswith("PartType"))
            piece = read_snapshot_header(path, file, files.length_unit, names)
            if snapshot is None:
                _check_first_piece(files, piece)
                snapshot = SourceSnapshot(
                    piece.header, {"/": read_attributes(file)} if file.attrs else {}
                )
            for name, is_group in objects.items():
                if is_group and attributes and name not in snapshot.attributes:
                    snapshot.attributes[name] = read_attributes(file[name])
            _check_same_output(path, piece.header, files.paths[0], snapshot.header)
            if piece.code is not DEFAULT_CODE:  # a piece without gas may not show its code
                snapshot.code = piece.code
            _add_piece(snapshot, path, file, objects, piece, choice, sample, attributes)
        can_stop = sample and path != files.paths[-1]
        if can_stop and (is_remote or _is_representative(snapshot, len(files.paths))):
            return snapshot
    assert snapshot is not None
    if _lacks_its_tracers(snapshot):
        rows = list(snapshot.header.rows)
        snapshot.absent_tracers, rows[_TRACERS] = rows[_TRACERS], 0
        snapshot.header = replace(snapshot.header, rows=tuple(rows))
    _check_totals(files, snapshot)
    return snapshot


def can_sample(files: FileSet, choice: ColumnChoice) -> bool:
    """Fetch what a sample of a remote snapshot needs, or return False if that is a whole piece."""
    return fetch_metadata(files, snapshot_datasets(files, choice))


def snapshot_datasets(files: FileSet, choice: ColumnChoice) -> DatasetChoice:
    """Return the datasets that `read_snapshot` uses in each piece, so that they can be fetched."""

    def count_rows(path: Path, file: HDF5File) -> dict[str, tuple[int, int]]:
        """Return each particle type's rows in this file and in all."""
        piece = read_snapshot_header(path, file, files.length_unit)
        counts = zip(piece.rows, piece.header.rows, strict=True)
        return dict(zip(PARTICLE_TYPES, counts, strict=True))

    def choose(path: Path, file: HDF5File, names: list[str]) -> dict[str, bool]:
        """Return the chosen ones among a file's datasets, all of whose values are read."""
        split = [name.rpartition("/")[::2] for name in names]
        fields = {kind: [name for group, name in split if group == kind] for kind in PARTICLE_TYPES}
        code = snapshot_code(path, file, (name for names in fields.values() for name in names))
        chosen = {kind: choice.particle_fields_to_read(kind, fields[kind], code) for kind in fields}
        return dict.fromkeys(column_names(chosen), True)

    return DatasetChoice(count_rows, choose)


def _may_have_tracers(code: Code, header: Header) -> bool:
    """Return whether type 3 can be tracers, which follow gas. Otherwise it is matter."""
    return code.has_tracers and header.rows[_GAS] > 0


def _lacks_its_tracers(snapshot: SourceSnapshot) -> bool:
    """Return whether the header counts tracers, of which the pieces read so far have none."""
    is_absent = snapshot.header.rows[_TRACERS] > 0 and SPECIES["tracers"] not in snapshot.tables
    return is_absent and _may_have_tracers(snapshot.code, snapshot.header)


def _check_particle_limit(path: Path, header: Header) -> None:
    """Raise `SourceError` if the header lists more particles of a type than can be ingested."""
    for particle_type, header_count in zip(PARTICLE_TYPES, header.rows, strict=True):
        if header_count > limits.PARTICLES.most:
            raise SourceError(
                f"{path}: the header lists {header_count:,} particles of {particle_type}, "
                f"but the limit is {limits.PARTICLES.most:,}."
            )


def _is_representative(sample: SourceSnapshot, piece_count: int) -> bool:
    """Return whether the pieces read so far are enough to estimate the snapshot's size.

    They must include every particle type, and roughly bear out the header's totals. Wrong totals
    that are far too high would inflate the estimate for a whole job.
    """
    totals = list(sample.header.rows)
    if _lacks_its_tracers(sample):
        totals[_TRACERS] = 0
    expected = piece_count * np.mean([sum(rows) for rows in sample.piece_rows])
    return len(sample.tables) == np.count_nonzero(totals) and sum(totals) <= 2 * int(expected)


def _check_same_output(path: Path, header: Header, first_path: Path, first: Header) -> None:
    """Raise `SourceError` if a piece's header differs from that of the first piece."""
    for name in Header.__struct_fields__:
        if getattr(header, name) != getattr(first, name):
            raise SourceError(
                f"{path} is not of the same snapshot as {first_path.name}: their headers give "
                f"{name} {getattr(header, name)} and {getattr(first, name)}."
            )


def _check_totals(files: FileSet, snapshot: SourceSnapshot) -> None:
    """Raise `SourceError` if the pieces have no particles, or other totals than the header's."""
    for particle_type, header_count in zip(PARTICLE_TYPES, snapshot.header.rows, strict=True):
        file_count = snapshot.tables[particle_type].rows if particle_type in snapshot.tables else 0
        if file_count != header_count:
            raise SourceError(
                f"{files.paths[0]}: the header lists {header_count:,} particles of "
                f"{particle_type}, but the snapshot's files hold {file_count:,}."
            )
    if not snapshot.tables:
        raise SourceError(f"{files.paths[0]} holds no particles.")


def _add_piece(
    snapshot: SourceSnapshot,
    path: Path,
    file: HDF5File,
    objects: dict[str, bool],
    piece: PieceHeader,
    choice: ColumnChoice,
    sample: bool,
    with_attributes: bool,
) -> None:
    """Add one file's requested datasets to `snapshot`, checking them against its header.

    Its row counts, and the names of its datasets outside the particle groups, are recorded too.
    Raises `SourceError` if its rows contradict its header, or its requested fields differ from
    those of earlier pieces.
    """
    present: dict[str, list[str]] = {particle_type: [] for particle_type in PARTICLE_TYPES}
    for name in (name for name, is_group in objects.items() if not is_group):
        particle_type, _, short_name = name.rpartition("/")
        if particle_type in present:
            present[particle_type].append(short_name)
        elif name.partition("/")[0] not in piece.code.unread_groups:
            snapshot.other_datasets.add(name)
    piece_rows = list(piece.rows)
    if not present[SPECIES["tracers"]] and _may_have_tracers(piece.code, piece.header):
        piece_rows[_TRACERS] = 0  # if other pieces have tracers, the totals will not agree
    snapshot.piece_rows.append(tuple(piece_rows))
    for particle_type, rows in zip(PARTICLE_TYPES, piece_rows, strict=True):
        names = present[particle_type]
        if rows and not names:
            raise SourceError(
                f"{path}: the header lists {rows:,} of {particle_type}, but it has no data."
            )
        requested = choice.particle_fields_to_read(particle_type, names, snapshot.code)
        if rows:
            table = snapshot.tables.setdefault(particle_type, SourceTable(names))
            earlier = choice.particle_fields_to_read(particle_type, table.fields, snapshot.code)
            if mismatched := requested ^ earlier:
                raise SourceError(
                    f"{path} and the pieces before it differ in the fields of {particle_type}: "
                    f"{listing(sorted(mismatched))}."
                )
            table.rows += rows
        for name in sorted(requested, key=names.index):
            dataset = open_dataset(path, file, f"{particle_type}/{name}")
            if len(dataset) != rows:
                raise SourceError(
                    f"{path}: the header lists {rows:,} particles of {particle_type} in this "
                    f"file, but {name} has {len(dataset):,} rows."
                )
            if rows:
                common_name = snapshot.code.common_name(name)
                _check_row_shape(path, dataset, common_name)
                valid = valid_range(common_name, piece.header.box_size)
                _add_dataset(
                    snapshot.tables[particle_type],
                    name,
                    path,
                    dataset,
                    valid,
                    sample,
                    with_attributes,
                )


def _check_row_shape(path: Path, dataset: HDF5Dataset, common_name: str) -> None:
    """Raise `SourceError` if an input of the formulas has the wrong number of components."""
    if common_name in _FORMULA_INPUTS:
        width = FIELDS[common_name].width
        if dataset.shape[1:] != (() if width == 1 else (width,)):
            expected = "one number" if width == 1 else f"{width} components"
            raise SourceError(
                f"{path}: {dataset.name} has shape {dataset.shape}, but it must have {expected} "
                "for each particle."
            )


def _add_dataset(
    table: SourceTable,
    name: str,
    path: Path,
    dataset: HDF5Dataset,
    valid: ValidRange | None,
    sample: bool,
    with_attributes: bool,
) -> None:
    """Append one piece's segments to the column `name` of `table`, creating the column if need be.

    Raises `SourceError` if the dtype or row shape differs from earlier pieces, or positions are not
    (n, 3) floats. Uncompressed positions, masses or IDs that end in zeros raise `UnfinishedError`.
    """
    dtype, row_shape = dataset.dtype.newbyteorder("="), dataset.shape[1:]
    label = dataset.name
    if name not in table.columns:
        attributes = read_attributes(dataset) if with_attributes else {}
        table.columns[name] = SourceColumn(label, dtype, row_shape, attributes, valid)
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
    should_check = name in _NONZERO_FIELDS and not dataset.filters and len(dataset) >= _TAIL_ROWS
    if sample and dataset.file.filesystem.is_remote:
        return  # The check would cost a request.
    if should_check and not dataset.high_level[-_TAIL_ROWS:].any():
        raise UnfinishedError(f"{path}: {label} ends in zeros, as after an unfinished download.")
