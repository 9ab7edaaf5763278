"""Gadget's units and header, which most codes share, and the snapshots of the N-body twins."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path

import h5py
import numpy as np
from numcodecs import Blosc

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.codes.simulation_code import (
    OutputHeader,
    Populations,
    compute_columns,
    stored_dtype,
)
from camels_lake.synthetic.model.lattice import BLOCK_ROWS, split_into_blocks
from camels_lake.synthetic.model.populations import PARTICLE_TYPE_COUNT, ParticlePopulation

GADGET_UNITS = {
    "UnitLength_in_cm": 3.085678e21,
    "UnitMass_in_g": 1.989e43,
    "UnitVelocity_in_cm_per_s": 1e5,
}

_ZSTD_LEVEL = 5
# These numbers are defined by HDF5's Blosc filter, which stores them with each dataset.
_BLOSC_FILTER, _BLOSC_FILTER_REVISION, _BLOSC_FORMAT_VERSION, _BLOSC_ZSTD_CODE = 32001, 2, 2, 5


def write_twin_snapshot(
    path: Path, header: OutputHeader, population: ParticlePopulation, fields: Collection[str]
) -> None:
    """Write an N-body snapshot as one Blosc-compressed file.

    As in the release, positions and velocities are float32 with their lowest bits set to zero.
    """
    count = len(population.sites)
    chunk_rows = min(BLOCK_ROWS, count)
    dropped_bits = {"Coordinates": 7 if count >= 512**3 else 8, "Velocities": 11}

    def shuffle(name: str) -> int:
        """Return the Blosc shuffle mode of a field."""
        return Blosc.BITSHUFFLE if name in dropped_bits else Blosc.SHUFFLE

    def encode(sites: np.ndarray) -> dict[str, bytes]:
        """Return one compressed chunk of each field, for a block of sites."""
        chunks = {}
        for name, column in population.compute_columns(sites, fields).items():
            chunk = np.zeros((chunk_rows, *column.shape[1:]), stored_dtype(column))
            chunk[: len(column)] = column
            if name in dropped_bits:
                bits = chunk.view(np.uint32)
                bits &= 2**32 - 2 ** dropped_bits[name]
            chunks[name] = Blosc("zstd", _ZSTD_LEVEL, shuffle(name)).encode(chunk)
        return chunks

    with h5py.File(path, "w", locking=False) as file:
        file.create_group("Header").attrs.update(snapshot_header(header, {1: population}))
        file.create_group("CompressionInfo").attrs["json"] = json.dumps({"truncbits": dropped_bits})
        first_rows = population.compute_columns(population.sites[:1], fields)
        datasets = {
            name: _create_blosc_dataset(
                file,
                f"PartType1/{name}",
                (count, *row.shape[1:]),
                stored_dtype(row),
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
        compression=_BLOSC_FILTER,
        compression_opts=settings,
        allow_unknown_filter=True,
    )


def common_header(header: OutputHeader) -> dict[str, object]:
    """Return the header attributes that Arepo's snapshots and group catalogs have in common."""
    return {
        "Time": header.a,
        "Redshift": header.redshift,
        "BoxSize": header.box_size,
        "Omega0": header.cosmology.omega_matter,
        "OmegaLambda": 1 - header.cosmology.omega_matter,
        "HubbleParam": header.cosmology.h,
        "Git_commit": np.bytes_("synthetic"),
        "Git_date": np.bytes_("synthetic"),
        "Synthetic": np.int32(1),
    }


def snapshot_header(
    header: OutputHeader,
    populations: Populations,
    counts_in_file: Mapping[int, int] | None = None,
    pieces: int = 1,
) -> dict[str, object]:
    """Return the attributes of a snapshot's `Header` group, with all that Arepo adds to Gadget's.

    `counts_in_file` has the particles of each type in this one of the `pieces`, by default all.
    """
    this_file, total = np.zeros((2, PARTICLE_TYPE_COUNT), np.int64)
    masses = np.zeros(PARTICLE_TYPE_COUNT)
    for particle_type, population in populations.items():
        total[particle_type] = count = len(population.sites)
        this_file[particle_type] = counts_in_file[particle_type] if counts_in_file else count
        masses[particle_type] = population.mass
    is_hydro = 0 in populations
    return {
        "NumPart_ThisFile": this_file.astype(np.int32),
        "NumPart_Total": (total % 2**32).astype(np.uint32),
        "NumPart_Total_HighWord": (total // 2**32).astype(np.uint32),
        "NumFilesPerSnapshot": np.int32(pieces),
        "MassTable": masses,
        "OmegaBaryon": header.cosmology.omega_baryon if is_hydro else 0.0,
        "Composition_vector_length": np.int32(0),
        **common_header(header),
        **{f"Flag_{name}": np.int32(is_hydro) for name in ("Sfr", "Cooling", "Feedback")},
        **{f"Flag_{name}": np.int32(0) for name in ("StellarAge", "Metals", "DoublePrecision")},
        **GADGET_UNITS,
    }


def basic_header(header: OutputHeader, populations: Populations) -> dict[str, object]:
    """Return the header of a one-file snapshot whose particles all have their own masses.

    It has only Gadget's attributes, and so states neither units nor the baryon density.
    """
    arepo_only = ("Git_", "Unit", "OmegaBaryon", "Composition_")
    attributes = snapshot_header(header, populations) | {"MassTable": np.zeros(PARTICLE_TYPE_COUNT)}
    return {name: value for name, value in attributes.items() if not name.startswith(arepo_only)}


def write_single_file(
    path: Path, attributes: Mapping[str, object], populations: Populations, fields: Collection[str]
) -> None:
    """Write a snapshot with these header attributes, and gzip datasets that have no attributes."""
    with h5py.File(path, "w", locking=False) as file:
        file.create_group("Header").attrs.update(attributes)
        for particle_type, population in populations.items():
            for name, column in compute_columns(population, population.sites, fields).items():
                file.create_dataset(
                    f"PartType{particle_type}/{name}", data=column, shuffle=True, compression="gzip"
                )
