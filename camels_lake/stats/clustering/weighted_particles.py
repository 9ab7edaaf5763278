"""A box's particles as the weighted, slab-ordered clouds that the painting kernel takes."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from camels_lake.box import Box, ParticleField, Particles, read_fields
from camels_lake.box.physics import hubble_rate
from camels_lake.errors import SourceError
from camels_lake.kernels.blocks import LazyBlock, block_ranges
from camels_lake.kernels.spatial.cells import cell_grid_shape
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.runtime.devices import Device
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, SPECIES
from camels_lake.stats.clustering.weighted_halos import WeightedHalos, check_mean

MASSIVE = ("matter", "gas", "dm", "stars", "bh")


def members_of(species: str, wind: bool) -> list[str]:
    """What `Particles` calls the parts of a species. Winds are matter, and with `wind`, stars."""
    if species == "matter":
        return list(PARTICLE_TYPES)
    return [species if species == "stars" and not wind else SPECIES[species]]


def slab_count(box: Box, of_particles: bool = True) -> int:
    return (box.slab_count if of_particles else None) or cell_grid_shape(1)[0]


class WeightedParticles(NamedTuple):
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


def particle_stream(
    box: Box, tracer: WeightedParticles, redshift_space: bool, device: Device
) -> ParticleStream:
    """Nothing is read until the cloud is painted."""
    parts = [(p.slab_offsets, _points(p, tracer.weight, redshift_space)) for p in tracer.parts(box)]

    def read(first_slab: int, last_slab: int) -> Iterator[LazyBlock[WeightedPoints]]:
        for offsets, block in parts:
            yield from starmap(block, block_ranges(offsets[first_slab], offsets[last_slab], device))

    rows = sum(offsets[-1] for offsets, _ in parts)
    return ParticleStream(box.header.box_size, slab_count(box), read, rows)


def _points(
    particles: Particles, weight: str, redshift_space: bool
) -> Callable[[int, int], LazyBlock[WeightedPoints]]:
    positions = _moved(particles) if redshift_space else particles.field("Coordinates", "code")
    if weight == "Masses":  # as stored, which spares a pass over them
        weights = particles.field(weight, "code")
        scale = QUANTITIES["mass"].scale("comoving", particles.header.frame)
    else:
        weights, scale = particles.field_product(weight), 1.0
    if weight == "Masses" and (mass := particles.table_mass):
        return particles.block_reader(
            [positions],
            lambda at: WeightedPoints(at, np.ones_like(at[0, :1], "f4"), scale * mass),
        )
    dtype = np.float32 if weights.dtype == np.float32 else np.float64

    def points(at: np.ndarray, values: np.ndarray) -> WeightedPoints:
        return WeightedPoints(at, values.astype(dtype, order="C", copy=False), scale)

    return particles.block_reader([positions, weights], points)


def _moved(particles: Particles) -> ParticleField:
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
    return ParticleField.computed(move, inputs, {})


def shot_noise(
    box: Box, first: WeightedParticles | WeightedHalos, second: WeightedParticles | WeightedHalos
) -> float:
    """The sum of w1 w2 over the particles in both, over the sums of w1 and of w2."""
    if isinstance(first, WeightedHalos):
        return first.shot_noise(box, second)
    if isinstance(second, WeightedHalos):
        return second.shot_noise(box, first)
    if first.is_indexed and second.is_indexed:
        sums = np.zeros((2, len(PARTICLE_TYPES)))
        for kind in {*first.members, *second.members}:
            sums[:, PARTICLE_TYPES.index(kind)] = box.species(kind).mass_sums
        return float(indexed_noise(sums[0], sums[1], first, second))
    totals, shared = _summed(box, first, second)
    return shared / totals[0] / totals[1] if all(totals) else math.nan


def indexed_noise(
    mass: np.ndarray, squared_mass: np.ndarray, first: WeightedParticles, second: WeightedParticles
) -> np.ndarray:
    """Return `shot_noise` from the index's sums, whose last axis is the particle type."""
    one, other = ({PARTICLE_TYPES.index(kind) for kind in t.members} for t in (first, second))

    def total(values: np.ndarray, kinds: set[int]) -> np.ndarray:
        return sum((values[..., kind] for kind in sorted(kinds)), np.zeros(values.shape[:-1]))

    with np.errstate(invalid="ignore"):  # without particles it is 0 / 0, which is NaN
        return total(squared_mass, one & other) / total(mass, one) / total(mass, other)


def _summed(
    box: Box, first: WeightedParticles, second: WeightedParticles
) -> tuple[list[float], float]:
    parts = [{part.particle_type: part for part in tracer.parts(box)} for tracer in (first, second)]
    if first == second:
        parts[1] = parts[0]

    def sums(block: tuple[str, int, int]) -> list[float]:
        kind, start, stop = block
        weights = np.zeros((2, stop - start))
        present = [
            (n, parts[n][kind], t.weight) for n, t in enumerate((first, second)) if kind in parts[n]
        ]
        values = read_fields(
            [part.field_product(weight) for _, part, weight in present], start, stop
        )
        for (side, part, _), array in zip(present, values, strict=True):
            members = part.species_rows(start, stop)
            weights[side, members] = array[members]
        return [*weights.sum(axis=1), np.einsum("i,i", *weights), *abs(weights).sum(axis=1)]

    kinds = {kind: part.stored_rows for side in parts for kind, part in side.items()}
    blocks = [(kind, *span) for kind, rows in kinds.items() for span in block_ranges(0, rows)]
    one, other, shared, *sizes = np.sum([[0.0] * 5, *thread_map(sums, blocks)], axis=0).tolist()
    for tracer, total, size in zip((first, second), (one, other), sizes, strict=True):
        check_mean(box, tracer.weight, total, size)
    return [one, other], shared
