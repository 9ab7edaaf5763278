"""A box's particles as the weighted, slab-ordered clouds that the painting kernel takes."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from camels_lake.box import Box, Field, Particles, read_together
from camels_lake.box.physics import hubble_rate
from camels_lake.devices import Device
from camels_lake.errors import SourceError
from camels_lake.kernels.blocks import Block, short_ranges
from camels_lake.kernels.cells import cell_shape
from camels_lake.kernels.paint import Cloud, Points
from camels_lake.resources import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, SPECIES
from camels_lake.stats.halo_clouds import HaloTracer, check_mean

MASSIVE = ("matter", "gas", "dm", "stars", "bh")


def members_of(species: str, wind: bool) -> list[str]:
    """What `Particles` calls the parts of a species. Winds are matter, and with `wind`, stars."""
    if species == "matter":
        return list(PARTICLE_TYPES)
    return [species if species == "stars" and not wind else SPECIES[species]]


def slab_count(box: Box, of_particles: bool = True) -> int:
    return (box.slab_count if of_particles else None) or cell_shape(1)[0]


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
        parts = (box.species(name) for name in self.members)
        return [part for part in parts if part.is_matter]


def cloud_of(box: Box, tracer: Tracer, redshift_space: bool, device: Device) -> Cloud:
    """Nothing is read until the cloud is painted."""
    parts = [(p.slab_offsets, _points(p, tracer.weight, redshift_space)) for p in tracer.parts(box)]

    def read(first_slab: int, last_slab: int) -> Iterator[Block[Points]]:
        for offsets, block in parts:
            yield from starmap(block, short_ranges(offsets[first_slab], offsets[last_slab], device))

    rows = sum(offsets[-1] for offsets, _ in parts)
    return Cloud(box.header.box_size, slab_count(box), read, rows)


def _points(
    particles: Particles, weight: str, redshift_space: bool
) -> Callable[[int, int], Block[Points]]:
    positions = _moved(particles) if redshift_space else particles.field("Coordinates", "code")
    if weight == "Masses":  # as stored, which spares a pass over them
        weights = particles.field(weight, "code")
        scale = QUANTITIES["mass"].scale("comoving", particles.header.frame)
    else:
        weights, scale = particles.product(weight), 1.0
    if weight == "Masses" and (mass := particles.table_mass):
        return particles.block_maker(
            [positions],
            lambda at: Points(at, np.ones_like(at[0, :1], "f4"), scale * mass),
        )
    dtype = np.float32 if weights.dtype == np.float32 else np.float64

    def points(at: np.ndarray, values: np.ndarray) -> Points:
        return Points(at, values.astype(dtype, order="C", copy=False), scale)

    return particles.block_maker([positions, weights], points)


def _moved(particles: Particles) -> Field:
    """Positions as a distant observer on the z axis infers them, in the file's length unit."""
    frame, matter = particles.header.frame, particles.header.cosmology["Omega0"]
    velocity, length = (
        QUANTITIES[name].scale("comoving", frame) for name in ("velocity", "length")
    )
    factor = velocity / (frame.a * hubble_rate(frame.a, matter) * length)

    def move(positions: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        moved = positions.astype(np.float64)
        moved[:, 2] += factor * velocities[:, 2].astype(np.float64)
        if not np.isfinite(moved[:, 2].sum()):  # painting would put such a particle at z = 0
            raise SourceError(f"{particles.label}: a velocity is not finite.")
        return moved

    inputs = [particles.field(name, "code") for name in ("Coordinates", "Velocities")]
    return Field.computed(move, inputs, {})


def shot_noise(box: Box, first: Tracer | HaloTracer, second: Tracer | HaloTracer) -> float:
    """The sum of w1 w2 over the particles in both, over the sums of w1 and of w2."""
    if isinstance(first, HaloTracer):
        return first.shot_noise(box, second)
    if isinstance(second, HaloTracer):
        return second.shot_noise(box, first)
    if first.is_indexed and second.is_indexed:
        sums = np.zeros((2, len(PARTICLE_TYPES)))
        for kind in {*first.members, *second.members}:
            sums[:, PARTICLE_TYPES.index(kind)] = box.species(kind).mass_sums
        return float(indexed_noise(sums[0], sums[1], first, second))
    totals, shared = _summed(box, first, second)
    return shared / totals[0] / totals[1] if all(totals) else math.nan


def indexed_noise(
    mass: np.ndarray, squared_mass: np.ndarray, first: Tracer, second: Tracer
) -> np.ndarray:
    """Return `shot_noise` from the index's sums, whose last axis is the particle type."""
    one, other = ({PARTICLE_TYPES.index(kind) for kind in t.members} for t in (first, second))

    def total(values: np.ndarray, kinds: set[int]) -> np.ndarray:
        return sum((values[..., kind] for kind in sorted(kinds)), np.zeros(values.shape[:-1]))

    with np.errstate(invalid="ignore"):  # without particles it is 0 / 0, which is NaN
        return total(squared_mass, one & other) / total(mass, one) / total(mass, other)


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
        return [*weights.sum(axis=1), np.einsum("i,i", *weights), *abs(weights).sum(axis=1)]

    kinds = {kind: part.stored_rows for side in parts for kind, part in side.items()}
    blocks = [(kind, *span) for kind, rows in kinds.items() for span in short_ranges(0, rows)]
    one, other, shared, *sizes = np.sum([[0.0] * 5, *thread_map(sums, blocks)], axis=0).tolist()
    for tracer, total, size in zip((first, second), (one, other), sizes, strict=True):
        check_mean(box, tracer.weight, total, size)
    return [one, other], shared
