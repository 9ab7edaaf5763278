"""Write snapshot files: Arepo's gzip pieces for hydro runs, and one lossy Blosc file for twins.

HDF5 compresses on one thread, so chunks are compressed here and handed to it ready-made.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
from numcodecs import Blosc

from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import CODE_UNITS, quantity_of
from camels_lake.sources.formats.hdf5_filters import BLOSC
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.lattice import BLOCK_ROWS, split_into_blocks
from camels_lake.synthetic.model.populations import PARTICLE_TYPE_COUNT, ParticlePopulation

_GZIP_LEVEL = 4
_GZIP_SEGMENT_BYTES = 2**21
_GZIP_SAMPLE_BYTES = 2**13
_ZSTD_LEVEL = 5
# These numbers are defined by HDF5's Blosc filter, which stores them with each dataset.
_BLOSC_FILTER_REVISION, _BLOSC_FORMAT_VERSION, _BLOSC_ZSTD_CODE = 2, 2, 5


def write_hydro_snapshot(
    paths: Sequence[Path],
    epoch: Epoch,
    populations: Mapping[int, ParticlePopulation],
    fields: Collection[str],
) -> None:
    """Write a hydro snapshot with one piece at each path, sharing each particle type evenly.

    `populations` is by particle type number. Each type gets those of `fields` that it has.
    """
    shares = {
        particle_type: np.array_split(population.sites, len(paths))
        for particle_type, population in sorted(populations.items())
    }
    for piece, path in enumerate(paths):
        sites_by_type = {
            particle_type: share[piece]
            for particle_type, share in shares.items()
            if len(share[piece])
        }
        with h5py.File(path, "w", locking=False) as file:
            _write_header(file, epoch, populations, sites_by_type, len(paths))
            for particle_type, sites in sites_by_type.items():
                group = file.create_group(f"PartType{particle_type}")
                population = populations[particle_type]
                for name, column in _compute_columns(population, sites, fields).items():
                    _write_gzip_dataset(group, name, column)


def write_twin_snapshot(
    path: Path, epoch: Epoch, population: ParticlePopulation, fields: Collection[str]
) -> None:
    """Write an N-body snapshot as one Blosc-compressed file.

    As in the release, positions and velocities are float32 with their lowest bits set to zero.
    """
    count = len(population.sites)
    chunk_rows = min(BLOCK_ROWS, count)
    dropped_bits = {"Coordinates": 7 if epoch.lattice.side >= 512 else 8, "Velocities": 11}

    def shuffle(name: str) -> int:
        """Return the Blosc shuffle mode of a field."""
        return Blosc.BITSHUFFLE if name in dropped_bits else Blosc.SHUFFLE

    def encode(sites: np.ndarray) -> dict[str, bytes]:
        """Return one compressed chunk of each field, for a block of sites."""
        chunks = {}
        for name, column in population.compute_columns(sites, fields).items():
            chunk = np.zeros((chunk_rows, *column.shape[1:]), _stored_dtype(column))
            chunk[: len(column)] = column
            if name in dropped_bits:
                bits = chunk.view(np.uint32)
                bits &= 2**32 - 2 ** dropped_bits[name]
            chunks[name] = Blosc("zstd", _ZSTD_LEVEL, shuffle(name)).encode(chunk)
        return chunks

    with h5py.File(path, "w", locking=False) as file:
        _write_header(file, epoch, {1: population}, {1: population.sites}, pieces=1)
        file.create_group("CompressionInfo").attrs["json"] = json.dumps({"truncbits": dropped_bits})
        first_rows = population.compute_columns(population.sites[:1], fields)
        datasets = {
            name: _create_blosc_dataset(
                file,
                f"PartType1/{name}",
                (count, *row.shape[1:]),
                _stored_dtype(row),
                chunk_rows,
                shuffle(name),
            )
            for name, row in first_rows.items()
        }
        for index, chunks in enumerate(thread_map(encode, split_into_blocks(population.sites))):
            for name, dataset in datasets.items():
                dataset.id.write_direct_chunk((index * chunk_rows, 0)[: dataset.ndim], chunks[name])


def _create_blosc_dataset(
    file: h5py.File,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    chunk_rows: int,
    shuffle: int,
) -> h5py.Dataset:
    """Create an empty dataset that declares the Blosc filter, for chunks compressed elsewhere.

    The filter itself (from hdf5plugin) need not be installed, so this records the settings that
    the filter would have recorded.
    """
    chunk_shape = (chunk_rows, *shape[1:])
    settings = (
        _BLOSC_FILTER_REVISION,
        _BLOSC_FORMAT_VERSION,
        dtype.itemsize,
        math.prod(chunk_shape) * dtype.itemsize,
        _ZSTD_LEVEL,
        shuffle,
        _BLOSC_ZSTD_CODE,
    )
    return file.create_dataset(
        name,
        shape,
        dtype,
        chunks=chunk_shape,
        compression=BLOSC,
        compression_opts=settings,
        allow_unknown_filter=True,
    )


def common_header(epoch: Epoch) -> dict[str, object]:
    """Return the header attributes that snapshots and group catalogs have in common."""
    return {
        "Time": epoch.a,
        "Redshift": epoch.redshift,
        "BoxSize": epoch.lattice.box_size,
        "Omega0": epoch.cosmology.omega_matter,
        "OmegaLambda": 1 - epoch.cosmology.omega_matter,
        "HubbleParam": epoch.cosmology.h,
        "Git_commit": np.bytes_("synthetic"),
        "Git_date": np.bytes_("synthetic"),
        "Synthetic": np.int32(1),
    }


def _write_header(
    file: h5py.File,
    epoch: Epoch,
    populations: Mapping[int, ParticlePopulation],
    sites_in_file: Mapping[int, np.ndarray],
    pieces: int,
) -> None:
    """Write the `Header` group of one snapshot file, given its sites of each particle type."""
    this_file, total = np.zeros((2, PARTICLE_TYPE_COUNT), np.int64)
    masses = np.zeros(PARTICLE_TYPE_COUNT)
    for particle_type, population in populations.items():
        this_file[particle_type] = len(sites_in_file.get(particle_type, ()))
        total[particle_type] = len(population.sites)
        masses[particle_type] = population.mass
    cosmology, is_hydro = epoch.cosmology, 0 in populations
    hydro_flags = ("Sfr", "Cooling", "Feedback")
    file.create_group("Header").attrs.update(
        NumPart_ThisFile=this_file.astype(np.int32),
        NumPart_Total=(total % 2**32).astype(np.uint32),
        NumPart_Total_HighWord=(total // 2**32).astype(np.uint32),
        NumFilesPerSnapshot=np.int32(pieces),
        MassTable=masses,
        OmegaBaryon=cosmology.omega_baryon if is_hydro else 0.0,
        Composition_vector_length=np.int32(0),
        **common_header(epoch),
        **{f"Flag_{name}": np.int32(is_hydro) for name in hydro_flags},
        **{f"Flag_{name}": np.int32(0) for name in ("StellarAge", "Metals", "DoublePrecision")},
        **CODE_UNITS,
    )


def _stored_dtype(column: np.ndarray) -> np.dtype:
    """Return float32 for a column of floats, or else the column's own dtype."""
    return np.dtype(np.float32) if column.dtype.kind == "f" else column.dtype


def _compute_columns(
    population: ParticlePopulation, sites: np.ndarray, fields: Collection[str]
) -> dict[str, np.ndarray]:
    """Compute `fields` for these sites on all cores, in the dtypes that hydro snapshots store.

    Floats are float32, except `Coordinates` in float64. Fields that the type lacks are left out.
    """
    columns: dict[str, np.ndarray] = {}
    parts = thread_map(
        lambda block: population.compute_columns(block, fields), split_into_blocks(sites)
    )
    for index, part in enumerate(parts):
        for name, values in part.items():
            if index == 0:
                dtype = np.float64 if name == "Coordinates" else _stored_dtype(values)
                columns[name] = np.empty((len(sites), *values.shape[1:]), dtype)
            columns[name][index * BLOCK_ROWS : (index + 1) * BLOCK_ROWS] = values
    return columns


def _write_gzip_dataset(group: h5py.Group, name: str, column: np.ndarray) -> None:
    """Write a column as one shuffled gzip chunk, with Arepo's unit attributes."""
    dataset = group.create_dataset(
        name,
        column.shape,
        column.dtype,
        chunks=column.shape,
        shuffle=True,
        compression=_GZIP_LEVEL,
    )
    dataset.id.write_direct_chunk((0,) * column.ndim, _shuffle_and_deflate(column))
    quantity = quantity_of(name)
    length, mass, velocity = quantity.dimensions
    to_cgs = math.prod(u**d for u, d in zip(CODE_UNITS.values(), quantity.dimensions, strict=True))
    dataset.attrs.update(
        a_scaling=float(quantity.a),
        h_scaling=float(quantity.h),
        length_scaling=float(length),
        mass_scaling=float(mass),
        velocity_scaling=float(velocity),
        to_cgs=to_cgs if any(quantity.dimensions) else 0.0,
    )


def _shuffle_and_deflate(column: np.ndarray) -> bytes:
    """Return a column byte-shuffled and compressed as one zlib stream, using all cores."""
    planes = column.reshape(-1, 1).view(np.uint8).T
    starts = range(0, column.size, _GZIP_SEGMENT_BYTES)
    segments = [plane[start : start + _GZIP_SEGMENT_BYTES] for plane in planes for start in starts]
    stream, checksum = [b"\x78\x5e"], zlib.adler32(b"")
    for plain, deflated in thread_map(_deflate_segment, segments):
        stream.append(deflated)
        checksum = zlib.adler32(plain, checksum)
    last_block = b"\x03\x00"
    return b"".join([*stream, last_block, checksum.to_bytes(4)])


def _deflate_segment(segment: np.ndarray) -> tuple[bytes, bytes]:
    """Return a segment's plain bytes, and their raw deflate blocks, which can be concatenated."""
    plain = np.ascontiguousarray(segment).tobytes()
    # The low bytes of floats do not compress. zlib would find that out too, but only slowly.
    sample = plain[-_GZIP_SAMPLE_BYTES:]
    is_noise = len(zlib.compress(sample, 1)) >= len(sample) == _GZIP_SAMPLE_BYTES
    deflater = zlib.compressobj(0 if is_noise else _GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
    return plain, deflater.compress(plain) + deflater.flush(zlib.Z_SYNC_FLUSH)
