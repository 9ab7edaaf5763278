"""Read Rockstar's binary files, `halos_N.K.bin`: chunk K covers part of the box at output N."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.header import Attribute, Attributes, TableHeader, curved_cosmology
from camels_lake.sources.cosmology_limits import check_cosmology
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.reader_output import LazyField, TableFields

_MAGIC, _REVISION, _HEADER_BYTES = 0xFADEDACEC0C0D0D0, 2, 256


def _struct_dtype(*members: tuple[str, str]) -> np.dtype:
    """Return the dtype of a C struct, from pairs of a type and its space-separated member names."""
    return np.dtype(
        [(name, dtype) for dtype, names in members for name in names.split()], align=True
    )


_HEADER = _struct_dtype(
    ("<u8", "magic"),
    ("<i8", "snap chunk"),
    ("<f4", "scale Om Ol h0"),
    ("(2,3)<f4", "bounds"),
    ("<i8", "num_halos num_particles"),
    ("<f4", "box_size particle_mass"),
    ("<i8", "particle_type"),
    ("<i4", "format_revision"),
    ("S12", "version"),
)
# The members of Rockstar's `struct halo`, under the names that its text files give them.
_LEADING_MEMBERS = (
    ("<i8", "id"),
    ("<f4", "x y z vx vy vz core_vx core_vy core_vz bulk_vx bulk_vy bulk_vz"),
    ("<f4", "Mvir_all Rvir child_r vmax_r Mvir vmax rvmax rs Rs_Klypin vrms Jx Jy Jz E Spin"),
    ("<f4", "M200b M200c M500c M2500c Xoff Voff b_to_a c_to_a A[x] A[y] A[z]"),
    ("<f4", "b_to_a(500c) c_to_a(500c) A[x](500c) A[y](500c) A[z](500c)"),
    ("<f4", "Spin_Bullock T/|U| M_pe_Behroozi M_pe_Diemer"),
)
_TRAILING_MEMBERS = (
    ("<i8", "Np num_child_particles p_start desc flags n_core"),
    ("<f4", "min_pos_err min_vel_err min_bulkvel_err"),
)
_PLAIN_HALO = _struct_dtype(*_LEADING_MEMBERS, ("<f4", "Halfmass_Radius"), *_TRAILING_MEMBERS)
_GALAXIES_HALO = _struct_dtype(
    *_LEADING_MEMBERS,
    *_TRAILING_MEMBERS,
    ("<i4", "Type"),
    ("<f4", "SM Gas BH_Mass peak_density av_density"),
)


class BinaryChunk(NamedTuple):
    """The contents of one binary file: its header, its halo records and their particles' IDs."""

    header: np.void
    halos: np.ndarray
    particle_ids: np.ndarray  # Grouped by halo, in the order of `halos`.


def _read_array(path: Path, dtype: np.dtype | str, count: int, offset: int) -> np.ndarray:
    """Read up to `count` items from the byte `offset` of a file."""
    try:
        return np.fromfile(path, dtype, count, offset=offset)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def is_rockstar_binary(path: Path, filesystem: FileSystem) -> bool:
    """Return whether a file begins with the magic number of Rockstar's binary format."""
    with filesystem.open(path) as file:
        return file.read(8) == _MAGIC.to_bytes(8, "little")


def _read_header(path: Path, filesystem: FileSystem = DISK) -> np.void:
    """Read a binary file's header record, and check its magic number, revision and cosmology."""
    with filesystem.open(path) as file:
        data = file.read(_HEADER.itemsize)
    records = np.frombuffer(data, _HEADER, len(data) // _HEADER.itemsize)
    if not len(records) or records[0]["magic"] != _MAGIC:
        raise SourceError(
            f"{path} does not begin as a binary file of Rockstar does. If its download failed, "
            "copy it again."
        )
    [header] = records
    if header["format_revision"] != _REVISION:
        raise SourceError(
            f"{path} is in revision {header['format_revision']} of Rockstar's format, but only "
            f"revision {_REVISION} can be read. Ingest the text lists without it."
        )
    if not all(0 < header[name] < np.inf for name in ("scale", "box_size", "Om", "h0")):
        raise SourceError(f"{path}: the header lacks a scale factor, box size or cosmology.")
    stated = _to_table_header(header)
    check_cosmology(path, stated.cosmology, stated.a)
    return header


def _to_table_header(header: np.void) -> TableHeader:
    """Return the scale factor, box size and cosmology of a binary header record."""
    # Converting through text keeps a float32 0.3 from becoming 0.30000001.
    a, size, matter, h = (float(str(header[name])) for name in ("scale", "box_size", "Om", "h0"))
    curved = curved_cosmology(matter, float(str(header["Ol"])))
    return TableHeader(a, size, {"Omega0": matter, "HubbleParam": h} | curved)


def probe_binary(path: Path, filesystem: FileSystem) -> TableHeader:
    """Return the scale factor, box size and cosmology, reading only a binary file's header."""
    return _to_table_header(_read_header(path, filesystem))


def read_chunk(path: Path) -> BinaryChunk:
    """Read one binary file, and return its header, its halo records and their particles' IDs.

    The file's size shows whether Rockstar or Rockstar-Galaxies wrote it, and whether it has IDs; if
    not, their array is empty. A size or particle count that contradicts the header raises
    `UnfinishedError`.
    """
    header, size = _read_header(path), path.stat().st_size
    halo_count, particle_count = int(header["num_halos"]), int(header["num_particles"])
    # Rockstar can be told to leave out the IDs, and counts them all the same.
    layout_of_size = {
        _HEADER_BYTES + halo_count * record.itemsize + 8 * id_count: (record, id_count)
        for id_count in (0, particle_count)
        for record in (_GALAXIES_HALO, _PLAIN_HALO)
    }
    if size not in layout_of_size or min(halo_count, particle_count) < 0:
        raise UnfinishedError(
            f"{path} has {size:,} bytes, which fits neither Rockstar's nor Rockstar-Galaxies' "
            f"records of its {halo_count:,} halos and {particle_count:,} particles. Copy it again."
        )
    record, id_count = layout_of_size[size]
    records = _read_array(path, record, halo_count, _HEADER_BYTES)
    ids = _read_array(path, "<i8", id_count, _HEADER_BYTES + records.nbytes)
    # There is no checksum, and a stopped download can leave a full-length file that ends in zeros.
    if records["Np"].sum() != particle_count or ids[-2:].tolist() == [0, 0]:
        raise UnfinishedError(
            f"{path}: the halos' particles are not the {particle_count:,} that the header "
            "lists, as after an unfinished download. Copy it again."
        )
    return BinaryChunk(header, records, ids)


def read_binary(paths: Sequence[Path]) -> tuple[dict[str, TableFields], Attributes]:
    """Read and join all chunks of one output. Return its tables, and the headers as attributes.

    The table `binary` has the halos. The table `particles` has their members, if the files list
    them. Raises `SourceError` if the chunks overlap, leave part of the box out, or are of different
    catalogs.
    """
    chunks = [read_chunk(path) for path in paths]
    if len(chunks) > 1 or not _is_from_serial_run(chunks[0]):
        _check_chunks_fill_box(paths, [chunk.header for chunk in chunks])
    non_empty = [chunk for chunk in chunks if len(chunk.halos)] or chunks[:1]
    if len({(chunk.halos.dtype, len(chunk.particle_ids) > 0) for chunk in non_empty}) > 1:
        raise SourceError(f"{paths[0]} and its other chunks are not of the same Rockstar run.")
    halos = {
        name: np.concatenate([chunk.halos[name] for chunk in non_empty])
        for name in non_empty[0].halos.dtype.names or ()
    }
    ids, id_dtype = [chunk.particle_ids for chunk in chunks], np.dtype(np.int64)
    shape = (sum(map(len, ids)),)
    tables: dict[str, TableFields] = {"binary": dict(halos)}
    if shape[0] == halos["Np"].sum():
        tables["particles"] = {
            "ParticleIDs": LazyField(shape, id_dtype, lambda: np.concatenate(ids)),
            "halo_id": LazyField(shape, id_dtype, lambda: halos["id"].repeat(halos["Np"])),
        }
    headers = np.array([chunk.header for chunk in chunks])
    attributes = {name: Attribute.from_value(headers[name]) for name in _HEADER.names or ()}
    return tables, attributes


def _is_from_serial_run(chunk: BinaryChunk) -> bool:
    """Return whether Rockstar wrote a chunk as a single process, so that it is the whole catalog.

    The header then gives the extent of the halos instead of a region's bounds. That extent includes
    Rockstar's first halo even if the halo is not written, which can move one end of each axis.
    """
    low, high = chunk.header["bounds"]
    positions = np.stack([chunk.halos[axis] for axis in "xyz"], axis=1)
    if not len(positions):
        return bool(np.all(low == high))
    return bool(np.all((low == positions.min(axis=0)) | (high == positions.max(axis=0))))


def _check_chunks_fill_box(paths: Sequence[Path], headers: list[np.void]) -> None:
    """Raise `SourceError` unless the chunks are of one output and cover the box without overlap.

    No header gives the number of chunks, so this is the only way to notice a missing one.
    """
    first = _to_table_header(headers[0])
    bounds = np.array([header["bounds"] for header in headers], float) / headers[0]["box_size"]
    low, high = bounds.clip(0, 1).transpose(1, 0, 2)
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        overlap = np.minimum(high[:index], high[index]) - np.maximum(low[:index], low[index])
        if _to_table_header(header) != first or np.any(np.all(overlap > 0, axis=1)):
            raise SourceError(
                f"{path} is not of the same catalog as the chunks before it: it differs in time "
                "or cosmology, or covers the same part of the box. Replace or remove it."
            )
    covered = (high - low).prod(axis=1).sum()
    if covered < 1 - 1e-6:
        raise UnfinishedError(
            f"{paths[0].parent} is incomplete: the chunks {listing(path.name for path in paths)} "
            f"cover {covered:.2%} of the box. Restore the others and run again."
        )
