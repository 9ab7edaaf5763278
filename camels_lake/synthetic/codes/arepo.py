"""IllustrisTNG's snapshots, as Arepo writes them: in group order, in pieces, and with gzip.

The model computes its fields in Arepo's units and under Arepo's names. HDF5 compresses on one
thread, so chunks are compressed here and handed to it ready-made.
"""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.codes.gadget import GADGET_UNITS, snapshot_header
from camels_lake.synthetic.codes.simulation_code import (
    OutputHeader,
    Populations,
    SimulationCode,
    compute_columns,
    single_precision_positions,
)
from camels_lake.synthetic.model.baryons import BLACK_HOLE_FIELDS, STAR_FIELDS
from camels_lake.synthetic.model.gas import GAS_FIELDS
from camels_lake.synthetic.model.matter import DARK_MATTER_FIELDS, TRACER_FIELDS

_GZIP_LEVEL = 4
_GZIP_SEGMENT_BYTES = 2**21
_GZIP_SAMPLE_BYTES = 2**13

# The powers of a, of h, and of the units of length, mass and velocity, and the fields with them.
_FIELDS_BY_SCALING = {
    (1, -1, 1, 0, 0): "Coordinates SubfindHsml BirthPos BH_Hsml",
    (0.5, 0, 0, 0, 1): "Velocities BirthVel",
    (0, 0, 0, 0, 1): "SubfindVelDisp GFM_WindDMVelDisp",
    (-1, 0, 0, 0, 2): "Potential",
    (0, 0, 0, 0, 2): "InternalEnergy BH_U",
    (-3, 2, -3, 1, 0): "Density SubfindDensity SubfindDMDensity BH_Density",
    (0, -1, 0, 1, 0): "Masses GFM_WindHostHaloMass GFM_InitialMass BH_Mass BH_HostHaloMass "
    "BH_CumMassGrowth_QM BH_CumMassGrowth_RM",
    (-2, 0, -1, 1, 3): "EnergyDissipation",
    (-2, 1, -1.5, 0.5, 1): "MagneticField",
    (-3, 2, -2.5, 0.5, 1): "MagneticFieldDivergence",
    (2, -1, 0, 1, 2): "BH_CumEgyInjection_QM BH_CumEgyInjection_RM",
    (0, 0, -1, 1, 1): "BH_Mdot BH_MdotBondi BH_MdotEddington",
    (-3, 2, -3, 1, 2): "BH_Pressure",
    (-4, 2, -3, 1, 2): "BH_BPressure",
}
_SCALINGS = {name: key for key, names in _FIELDS_BY_SCALING.items() for name in names.split()}


def write_arepo_snapshot(
    paths: Sequence[Path], header: OutputHeader, populations: Populations, fields: Collection[str]
) -> None:
    """Write a snapshot with one piece at each path, sharing each particle type evenly.

    Each type gets those of `fields` that it has. A type that has none is counted in the header
    but gets no group, like the tracers of a snapshot from which they were removed.
    """
    shares = {
        particle_type: np.array_split(population.sites, len(paths))
        for particle_type, population in sorted(populations.items())
    }
    for piece, path in enumerate(paths):
        counts = {particle_type: len(share[piece]) for particle_type, share in shares.items()}
        attributes = snapshot_header(header, populations, counts, len(paths))
        with h5py.File(path, "w", locking=False) as file:
            file.create_group("Header").attrs.update(attributes)
            for particle_type, share in shares.items():
                if columns := compute_columns(populations[particle_type], share[piece], fields):
                    group = file.create_group(f"PartType{particle_type}")
                    for name, column in columns.items():
                        _write_gzip_dataset(group, name, column)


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
    a, h, *dimensions = map(float, _SCALINGS.get(name, (0, 0, 0, 0, 0)))
    length, mass, velocity = dimensions
    to_cgs = math.prod(u**d for u, d in zip(GADGET_UNITS.values(), dimensions, strict=True))
    dataset.attrs.update(
        a_scaling=a,
        h_scaling=h,
        length_scaling=length,
        mass_scaling=mass,
        velocity_scaling=velocity,
        to_cgs=to_cgs if any(dimensions) else 0.0,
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


AREPO = SimulationCode(
    {0: GAS_FIELDS, 1: DARK_MATTER_FIELDS, 3: TRACER_FIELDS, 4: STAR_FIELDS, 5: BLACK_HOLE_FIELDS},
    write_arepo_snapshot,
    required_fields=("Coordinates", "GFM_StellarFormationTime"),
    sfr_columns=("a", "expected", "rate", "rate", "formed", "total"),
)
# The volume L25n256 has been released with its positions in float32.
SINGLE_PRECISION_AREPO = replace(
    AREPO,
    fields={
        particle_type: {**fields, "Coordinates": single_precision_positions}
        for particle_type, fields in AREPO.fields.items()
        if "Coordinates" in fields
    },
)
