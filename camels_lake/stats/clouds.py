"""A box's particles as the weighted, slab-ordered clouds that the painting kernel takes."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.fields import Field, read_together
from camels_lake.box.particles import Particles
from camels_lake.kernels.cells import cell_shape
from camels_lake.kernels.paint import Cloud, Points
from camels_lake.resources import in_order
from camels_lake.schema.fields import MATTER, PARTICLE_TYPES, QUANTITIES, SPECIES

MASSIVE = ("matter", "gas", "dm", "stars", "bh")
_READ_ROWS = 1 << 17  # few enough to be painted before they leave the processor's cache


def members_of(species: str, wind: bool) -> list[str]:
    """What `Particles` calls the parts of a species. Winds are matter, and with `wind`, stars."""
    if species == "matter":
        return MATTER
    return [species if species == "stars" and not wind else SPECIES[species]]


def slab_count(box: Box) -> int:
    tables = box.stored.manifest.tables.values()
    return next((table.cells.shape for table in tables if table.cells), cell_shape(1))[0]


def short_ranges(start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(end, (start // _READ_ROWS + 1) * _READ_ROWS)
        yield start, stop
        start = stop


class Tracer(NamedTuple):
    """What a spectrum is of."""

    species: str
    weight: str
    wind: bool

    @property
    def members(self) -> list[str]:
        return members_of(self.species, self.wind)

    @property
    def is_indexed(self) -> bool:
        """Whether the lake's index holds the sums of its weights."""
        return self.weight == "Masses" and set(self.members) <= set(PARTICLE_TYPES)

    def parts(self, box: Box) -> list[Particles]:
        parts = (Particles(box.stored, name) for name in self.members)
        return [part for part in parts if part.stored_rows]


def cloud_of(box: Box, tracer: Tracer, redshift_space: bool) -> Cloud:
    """Nothing is read until the cloud is painted."""
    readers = [_slab_reader(part, tracer.weight, redshift_space) for part in tracer.parts(box)]

    def read(first_slab: int, last_slab: int) -> Iterator[Points]:
        for reader in readers:
            yield from reader(first_slab, last_slab)

    return Cloud(box.stored.manifest.header.box_size, slab_count(box), read)


def _slab_reader(
    particles: Particles, weight: str, redshift_space: bool
) -> Callable[[int, int], Iterator[Points]]:
    fields = [_moved(particles) if redshift_space else particles.field("Coordinates", "code")]
    scale, shared, frame = 1.0, None, particles.header.frame
    if weight == "Masses":  # as stored, which spares a pass over them
        masses, scale = particles.field(weight, "code"), QUANTITIES["mass"].scale("comoving", frame)
        shared = np.array([particles.table_mass]) if particles.table_mass else None
        fields += [masses] if shared is None else []
    else:
        fields.append(particles.product(weight))
    offsets = particles.slab_offsets

    def read(first_slab: int, last_slab: int) -> Iterator[Points]:
        for start, stop in short_ranges(offsets[first_slab], offsets[last_slab]):
            members = particles.members(start, stop)
            positions, *weights = (array[members] for array in read_together(fields, start, stop))
            yield Points(positions, _as_floats(weights[0]) if shared is None else shared, scale)

    return read


def _as_floats(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, values.dtype if values.dtype == np.float32 else np.float64)


def _moved(particles: Particles) -> Field:
    """Positions as a distant observer on the z axis infers them, in the file's length unit."""
    frame, matter = particles.header.frame, particles.header.cosmology["Omega0"]
    hubble = 100 * math.sqrt(matter / frame.a**3 + 1 - matter)  # km/s per Mpc/h
    velocity, length = (
        QUANTITIES[name].scale("comoving", frame) for name in ("velocity", "length")
    )
    factor = velocity / (frame.a * hubble * length)

    def move(positions: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        moved = positions.astype(np.float64)
        moved[:, 2] += factor * velocities[:, 2].astype(np.float64)
        return moved

    inputs = [particles.field(name, "code") for name in ("Coordinates", "Velocities")]
    return Field.computed(move, inputs, {})


def shot_noise(box: Box, first: Tracer, second: Tracer) -> float:
    """The sum of w1 w2 over the particles in both, over the sums of w1 and w2: a share of the box."""
    if first.is_indexed and second.is_indexed:
        unit = box.stored.unit
        one, other = ({PARTICLE_TYPES.index(kind) for kind in t.members} for t in (first, second))
        totals = [math.fsum(unit.mass[kind] for kind in kinds) for kinds in (one, other)]
        shared = math.fsum(unit.squared_mass[kind] for kind in one & other)
    else:
        totals, shared = _summed(box, first, second)
    return shared / totals[0] / totals[1] if all(totals) else math.nan


def _summed(box: Box, first: Tracer, second: Tracer) -> tuple[list[float], float]:
    parts = [{part.kind: part for part in tracer.parts(box)} for tracer in (first, second)]
    if first == second:
        parts[1] = parts[0]

    def sums(block: tuple[str, int, int]) -> list[float]:
        kind, start, stop = block
        weights = np.zeros((2, stop - start))
        present = [
            (n, parts[n][kind], t.weight) for n, t in enumerate((first, second)) if kind in parts[n]
        ]
        values = read_together([part.product(weight) for _, part, weight in present], start, stop)
        for (side, part, _), array in zip(present, values, strict=True):
            members = part.members(start, stop)
            weights[side, members] = array[members]
        return [*weights.sum(axis=1), np.einsum("i,i", *weights)]

    kinds = {kind: part.stored_rows for side in parts for kind, part in side.items()}
    blocks = [(kind, *span) for kind, rows in kinds.items() for span in short_ranges(0, rows)]
    one, other, shared = np.sum([[0.0] * 3, *in_order(sums, blocks)], axis=0).tolist()
    return [one, other], shared
