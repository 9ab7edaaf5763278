"""Snapshot files: Arepo's gzip pieces for hydro runs, one lossy Blosc file for twins.

HDF5 compresses on one thread, so chunks are compressed here and handed to it ready-made.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import CODE_UNITS, quantity_of
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.lattice import BLOCK_ROWS, split_into_blocks
from camels_lake.synthetic.model.populations import PARTICLE_TYPE_COUNT, ParticlePopulation

_GZIP_LEVEL = 4
_GZIP_SEGMENT = 2**21
_GZIP_SAMPLE = 2**13
_ZSTD_LEVEL = 5


def write_hydro_snapshot(
    paths: Sequence[Path],
    epoch: Epoch,
    populations: Mapping[int, ParticlePopulation],
    fields: Collection[str],
) -> None:
    """Write one piece to each path, with an even share of every particle type."""
    shares = {kind: np.array_split(each.sites, len(paths)) for kind, each in populations.items()}
    for piece, path in enumerate(paths):
        sites = {kind: share[piece] for kind, share in sorted(shares.items()) if len(share[piece])}
        with h5py.File(path, "w") as file:
            _write_header(file, epoch, populations, sites, len(paths))
            for kind in sites:
                group = file.create_group(f"PartType{kind}")
                for name, column in _columns(populations[kind], sites[kind], fields).items():
                    _write_gzip(group, name, column)


def write_twin_snapshot(
    path: Path, epoch: Epoch, population: ParticlePopulation, fields: Collection[str]
) -> None:
    """Write float32 values with their low bits zeroed, as the release's N-body files have them."""
    import hdf5plugin
    from numcodecs import Blosc

    count = len(population.sites)
    chunk_rows = min(BLOCK_ROWS, count)
    dropped_bits = {"Coordinates": 7 if epoch.lattice.side >= 512 else 8, "Velocities": 11}

    def shuffle(name: str) -> int:
        return Blosc.BITSHUFFLE if name in dropped_bits else Blosc.SHUFFLE

    def encode(sites: np.ndarray) -> dict[str, bytes]:
        chunks = {}
        for name, column in population.compute_columns(sites, fields).items():
            chunk = np.zeros((chunk_rows, *column.shape[1:]), _stored_type(column))
            chunk[: len(column)] = column
            if name in dropped_bits:
                bits = chunk.view(np.uint32)
                bits &= 2**32 - 2 ** dropped_bits[name]
            chunks[name] = Blosc("zstd", _ZSTD_LEVEL, shuffle(name)).encode(chunk)
        return chunks

    with h5py.File(path, "w") as file:
        _write_header(file, epoch, {1: population}, {1: population.sites}, pieces=1)
        file.create_group("CompressionInfo").attrs["json"] = json.dumps({"truncbits": dropped_bits})
        datasets = {
            name: file.create_dataset(
                f"PartType1/{name}",
                (count, *row.shape[1:]),
                _stored_type(row),
                chunks=(chunk_rows, *row.shape[1:]),
                **hdf5plugin.Blosc("zstd", _ZSTD_LEVEL, shuffle(name)),
            )
            for name, row in population.compute_columns(population.sites[:1], fields).items()
        }
        for index, chunks in enumerate(thread_map(encode, split_into_blocks(population.sites))):
            for name, dataset in datasets.items():
                dataset.id.write_direct_chunk((index * chunk_rows, 0)[: dataset.ndim], chunks[name])


def common_header(epoch: Epoch) -> dict[str, object]:
    """What the headers of snapshots and of group catalogs share."""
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
    in_this_file: Mapping[int, np.ndarray],
    pieces: int,
) -> None:
    here, total = np.zeros((2, PARTICLE_TYPE_COUNT), np.int64)
    masses = np.zeros(PARTICLE_TYPE_COUNT)
    for kind, population in populations.items():
        here[kind], total[kind] = len(in_this_file.get(kind, ())), len(population.sites)
        masses[kind] = population.mass
    cosmology, is_hydro = epoch.cosmology, 0 in populations
    physics = ("Sfr", "Cooling", "Feedback")
    file.create_group("Header").attrs.update(
        NumPart_ThisFile=here.astype(np.int32),
        NumPart_Total=(total % 2**32).astype(np.uint32),
        NumPart_Total_HighWord=(total // 2**32).astype(np.uint32),
        NumFilesPerSnapshot=np.int32(pieces),
        MassTable=masses,
        OmegaBaryon=cosmology.omega_baryon if is_hydro else 0.0,
        Composition_vector_length=np.int32(0),
        **common_header(epoch),
        **{f"Flag_{name}": np.int32(is_hydro) for name in physics},
        **{f"Flag_{name}": np.int32(0) for name in ("StellarAge", "Metals", "DoublePrecision")},
        **CODE_UNITS,
    )


def _stored_type(column: np.ndarray) -> np.dtype:
    return np.dtype(np.float32) if column.dtype.kind == "f" else column.dtype


def _columns(
    population: ParticlePopulation, sites: np.ndarray, fields: Collection[str]
) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    parts = thread_map(
        lambda block: population.compute_columns(block, fields), split_into_blocks(sites)
    )
    for index, part in enumerate(parts):
        for name, values in part.items():
            if index == 0:
                dtype = np.float64 if name == "Coordinates" else _stored_type(values)
                columns[name] = np.empty((len(sites), *values.shape[1:]), dtype)
            columns[name][index * BLOCK_ROWS : (index + 1) * BLOCK_ROWS] = values
    return columns


def _write_gzip(group: h5py.Group, name: str, column: np.ndarray) -> None:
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
    """One zlib stream, joined from segments that were deflated side by side."""
    planes = column.reshape(-1, 1).view(np.uint8).T
    starts = range(0, column.size, _GZIP_SEGMENT)
    segments = [plane[start : start + _GZIP_SEGMENT] for plane in planes for start in starts]
    stream, checksum = [b"\x78\x5e"], zlib.adler32(b"")
    for plain, deflated in thread_map(_deflate, segments):
        stream.append(deflated)
        checksum = zlib.adler32(plain, checksum)
    last_block = b"\x03\x00"
    return b"".join([*stream, last_block, checksum.to_bytes(4)])


def _deflate(segment: np.ndarray) -> tuple[bytes, bytes]:
    plain = np.ascontiguousarray(segment).tobytes()
    # zlib would store the low bytes of floats as they are too, but only after a slow search.
    sample = plain[-_GZIP_SAMPLE:]
    is_noise = len(zlib.compress(sample, 1)) >= len(sample) == _GZIP_SAMPLE
    deflater = zlib.compressobj(0 if is_noise else _GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
    return plain, deflater.compress(plain) + deflater.flush(zlib.Z_SYNC_FLUSH)
