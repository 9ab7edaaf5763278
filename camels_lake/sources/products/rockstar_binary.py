"""Rockstar's binary files, `halos_N.K.bin`: one chunk K for each part of the box."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.header import Attribute, Attributes, TableHeader
from camels_lake.sources.reader_output import LazyField, TableFields

_MAGIC, _REVISION, _HEADER_BYTES = 0xFADEDACEC0C0D0D0, 2, 256


def _record(*runs: tuple[str, str]) -> np.dtype:
    return np.dtype([(name, kind) for kind, names in runs for name in names.split()], align=True)


_HEADER = _record(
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
_FIRST = (
    ("<i8", "id"),
    ("<f4", "x y z vx vy vz core_vx core_vy core_vz bulk_vx bulk_vy bulk_vz"),
    ("<f4", "Mvir_all Rvir child_r vmax_r Mvir vmax rvmax rs Rs_Klypin vrms Jx Jy Jz E Spin"),
    ("<f4", "M200b M200c M500c M2500c Xoff Voff b_to_a c_to_a A[x] A[y] A[z]"),
    ("<f4", "b_to_a(500c) c_to_a(500c) A[x](500c) A[y](500c) A[z](500c)"),
    ("<f4", "Spin_Bullock T/|U| M_pe_Behroozi M_pe_Diemer"),
)
_SECOND = (
    ("<i8", "Np num_child_particles p_start desc flags n_core"),
    ("<f4", "min_pos_err min_vel_err min_bulkvel_err"),
)
_PLAIN = _record(*_FIRST, ("<f4", "Halfmass_Radius"), *_SECOND)
_GALAXIES = _record(
    *_FIRST, *_SECOND, ("<i4", "Type"), ("<f4", "SM Gas BH_Mass peak_density av_density")
)


class BinaryChunk(NamedTuple):
    header: np.void
    halos: np.ndarray  # records
    particle_ids: np.ndarray  # halo after halo


def _read(path: Path, dtype: np.dtype | str, count: int, offset: int) -> np.ndarray:
    try:
        return np.fromfile(path, dtype, count, offset=offset)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def _read_header(path: Path) -> np.void:
    found = _read(path, _HEADER, 1, 0)
    if not len(found) or found[0]["magic"] != _MAGIC:
        raise SourceError(
            f"{path} does not begin as a binary file of Rockstar does. If its download failed, "
            "copy it again."
        )
    [header] = found
    if header["format_revision"] != _REVISION:
        raise SourceError(
            f"{path} is in revision {header['format_revision']} of Rockstar's format, but only "
            f"revision {_REVISION} can be read. Ingest the text lists without it."
        )
    if not all(0 < header[name] < np.inf for name in ("scale", "box_size", "Om", "h0")):
        raise SourceError(f"{path}: the header lacks a scale factor, box size or cosmology.")
    return header


def _about(header: np.void) -> TableHeader:
    # By way of text, a float32 0.3 stays 0.3.
    a, size, matter, h = (float(str(header[name])) for name in ("scale", "box_size", "Om", "h0"))
    return TableHeader(a, size, {"Omega0": matter, "HubbleParam": h})


def probe_binary(path: Path) -> TableHeader:
    return _about(_read_header(path))


def read_chunk(path: Path) -> BinaryChunk:
    header, size = _read_header(path), path.stat().st_size
    halos, particles = int(header["num_halos"]), int(header["num_particles"])
    # Rockstar can be told to leave out the IDs, and counts them all the same.
    layouts = {
        _HEADER_BYTES + halos * record.itemsize + 8 * listed: (record, listed)
        for listed in (0, particles)
        for record in (_GALAXIES, _PLAIN)
    }
    if size not in layouts or min(halos, particles) < 0:
        raise UnfinishedError(
            f"{path} has {size:,} bytes, which fits neither Rockstar's nor Rockstar-Galaxies' "
            f"records of its {halos:,} halos and {particles:,} particles. Copy it again."
        )
    record, listed = layouts[size]
    records = _read(path, record, halos, _HEADER_BYTES)
    ids = _read(path, "<i8", listed, _HEADER_BYTES + records.nbytes)
    # There is no checksum, and a stopped download can leave a full-length file that ends in zeros.
    if records["Np"].sum() != particles or ids[-2:].tolist() == [0, 0]:
        raise UnfinishedError(
            f"{path}: the halos' particles are not the {particles:,} that the header lists, as "
            "after an unfinished download. Copy it again."
        )
    return BinaryChunk(header, records, ids)


def read_binary(paths: Sequence[Path]) -> tuple[dict[str, TableFields], Attributes]:
    """All chunks of an output, in order: the tables `binary` and `particles`, and their headers."""
    chunks = [read_chunk(path) for path in paths]
    if len(chunks) > 1 or not _is_serial(chunks[0]):
        _check_whole(paths, [chunk.header for chunk in chunks])
    filled = [chunk for chunk in chunks if len(chunk.halos)] or chunks[:1]
    if len({(chunk.halos.dtype, len(chunk.particle_ids) > 0) for chunk in filled}) > 1:
        raise SourceError(f"{paths[0]} and its other chunks are not of the same Rockstar run.")
    halos = {
        name: np.concatenate([chunk.halos[name] for chunk in filled])
        for name in filled[0].halos.dtype.names or ()
    }
    ids, wide = [chunk.particle_ids for chunk in chunks], np.dtype(np.int64)
    shape = (sum(map(len, ids)),)
    tables: dict[str, TableFields] = {"binary": dict(halos)}
    if shape[0] == halos["Np"].sum():
        tables["particles"] = {
            "ParticleIDs": LazyField(shape, wide, lambda: np.concatenate(ids)),
            "halo_id": LazyField(shape, wide, lambda: halos["id"].repeat(halos["Np"])),
        }
    headers = np.array([chunk.header for chunk in chunks])
    attributes = {name: Attribute.from_value(headers[name]) for name in _HEADER.names or ()}
    return tables, attributes


def _is_serial(chunk: BinaryChunk) -> bool:
    """Run as a single process, Rockstar gives the extent of the halos in place of bounds.

    That includes its first halo even if it is not written, which can move one end of each axis.
    """
    low, high = chunk.header["bounds"]
    places = np.stack([chunk.halos[axis] for axis in "xyz"], axis=1)
    if not len(places):
        return bool(np.all(low == high))
    return bool(np.all((low == places.min(axis=0)) | (high == places.max(axis=0))))


def _check_whole(paths: Sequence[Path], headers: list[np.void]) -> None:
    """No header counts the chunks, but their bounds must fill the box, each part of it once."""
    first = _about(headers[0])
    bounds = np.array([header["bounds"] for header in headers], float) / headers[0]["box_size"]
    low, high = bounds.clip(0, 1).transpose(1, 0, 2)
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        shared = np.minimum(high[:index], high[index]) - np.maximum(low[:index], low[index])
        if _about(header) != first or np.any(np.all(shared > 0, axis=1)):
            raise SourceError(
                f"{path} is not of the same catalog as the chunks before it: it differs in time "
                "or cosmology, or covers the same part of the box. Replace or remove it."
            )
    if (share := (high - low).prod(axis=1).sum()) < 1 - 1e-6:
        raise UnfinishedError(
            f"{paths[0].parent} is incomplete: the chunks {listing(path.name for path in paths)} "
            f"cover {share:.2%} of the box. Restore the others and run again."
        )
