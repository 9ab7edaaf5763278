"""The particles of a species as weighted points for a power spectrum, and their shot noise."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from camels_lake.box import Box, ParticleField, Particles, read_fields
from camels_lake.box.physics import hubble_rate
from camels_lake.errors import SourceError
from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.blocks import LazyBlock, block_ranges
from camels_lake.kernels.spatial.cells import cell_grid_shape
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.runtime.devices import Device
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, QUANTITIES, SPECIES
from camels_lake.schema.header import omega_lambda_of
from camels_lake.stats.clustering.weighted_halos import (
    WeightedHalos,
    check_weights_have_mean,
    weight_scale,
)
from camels_lake.stats.species import component_names


class WeightedParticles(NamedTuple):
    """A species whose spectrum is measured, with the weight that each particle carries."""

    species: str
    weight: str  # a field, or a product of fields
    wind: bool  # whether winds count as stars

    @property
    def component_names(self) -> list[str]:
        """The names of the particle types that make up the species."""
        return component_names(self.species, self.wind)

    @property
    def is_indexed(self) -> bool:
        """Whether the lake's index has the sums that the shot noise needs.

        It has them only for whole particle types that are weighted by mass.
        """
        return self.weight == "Masses" and set(self.component_names) <= set(PARTICLE_TYPES)

    @property
    def types_with_mass(self) -> list[int]:
        """The numbers of the whole particle types in the species, apart from that of tracers."""
        names = set(self.component_names) - {SPECIES["tracers"]}
        return [number for number, name in enumerate(PARTICLE_TYPES) if name in names]

    def components(self, box: Box) -> list[Particles]:
        """Open those particle types of the species that have mass in this box."""
        opened = (box.species(name) for name in self.component_names)
        return [particles for particles in opened if particles.is_matter]


def slab_count(box: Box, of_particles: bool = True) -> int:
    """Return the number of slabs along x that points are sorted into for painting.

    It is the number in the stored snapshot, or a default if no particles are painted.
    """
    if of_particles and box.slab_count:
        return box.slab_count
    return cell_grid_shape(1)[0]


def particle_stream(
    box: Box, source: WeightedParticles, redshift_space: bool, device: Device, total: float = 1.0
) -> ParticleStream:
    """Return weighted particles in the form that the painting kernels take, in blocks for `device`.

    `total` is about the sum of the weights. Nothing is read until the stream is painted.
    """
    backend = backend_of(device)
    readers = [
        (particles.slab_offsets, _block_reader(particles, source.weight, redshift_space, total))
        for particles in source.components(box)
    ]

    def read_slabs(first_slab: int, last_slab: int) -> Iterator[LazyBlock[WeightedPoints]]:
        """Yield the unread blocks of every particle type in a range of slabs."""
        for offsets, block_of in readers:
            ranges = backend.block_ranges(offsets[first_slab], offsets[last_slab])
            yield from starmap(block_of, ranges)

    rows = sum(offsets[-1] for offsets, _ in readers)
    return ParticleStream(box.header.box_size, slab_count(box), read_slabs, rows)


def _block_reader(
    particles: Particles, weight: str, redshift_space: bool, total: float
) -> Callable[[int, int], LazyBlock[WeightedPoints]]:
    """Return a function that turns (start, stop) into an unread block of weighted particles.

    Positions are in code units, and with `redshift_space` moved along z by their velocities.
    Weights other than masses are scaled to suit their `total`.
    """
    if redshift_space:
        positions = _redshift_space_positions(particles)
    else:
        positions = particles.field("Coordinates", "code")
    if weight == "Masses":  # leaving masses in code units saves a pass over them
        weights = particles.field(weight, "code")
        scale = QUANTITIES["mass"].scale("comoving", particles.header.frame)
    else:
        weights, scale = particles.field_product(weight), weight_scale(total)
    if weight == "Masses" and (shared_mass := particles.table_mass):

        def equal_points(xyz: np.ndarray) -> WeightedPoints:
            """Return the positions with a single weight, the mass that all particles share."""
            return WeightedPoints(xyz, np.ones_like(xyz[:1, 0], "f4"), scale * shared_mass)

        return particles.block_reader([positions], equal_points)
    dtype = np.float32 if weights.dtype == np.float32 else np.float64

    def weighted_points(xyz: np.ndarray, values: np.ndarray) -> WeightedPoints:
        """Return the positions with `values` as their weights, in contiguous floats."""
        return WeightedPoints(xyz, values.astype(dtype, order="C", copy=False), scale)

    return particles.block_reader([positions, weights], weighted_points)


def _redshift_space_positions(particles: Particles) -> ParticleField:
    """Return the positions that a distant observer on the z axis infers, in code units."""
    frame, cosmology = particles.header.frame, particles.header.cosmology
    velocity_scale = particles.quantity("Velocities").scale("comoving", frame)
    length_scale = QUANTITIES["length"].scale("comoving", frame)
    rate = hubble_rate(frame.a, cosmology["Omega0"], omega_lambda_of(cosmology))
    factor = velocity_scale / (frame.a * rate * length_scale)

    def displace(positions: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """Return the positions in float64, each moved along z by its peculiar velocity.

        A z that is then not finite raises a SourceError.
        """
        moved = positions.astype(np.float64)
        moved[:, 2] += factor * velocities[:, 2].astype(np.float64)
        if not np.isfinite(moved[:, 2].sum()):  # painting would put such a particle at z = 0
            raise SourceError(f"{particles.label}: a velocity is not finite.")
        return moved

    inputs = [particles.field(name, "code") for name in ("Coordinates", "Velocities")]
    return ParticleField.computed(displace, inputs, {})


def shot_noise_and_totals(
    box: Box, first: WeightedParticles | WeightedHalos, second: WeightedParticles | WeightedHalos
) -> tuple[float, dict[WeightedParticles, float]]:
    """Return a spectrum's shot noise, and the total weight of each set of particles that was read.

    The noise is sum(w1 w2) / (sum(w1) sum(w2)) in units of the box's volume, where the first sum is
    over the points that are in both sets. It is NaN if a set has no weight, and 0 between different
    kinds of object. Particles are read only if the lake's index lacks the sums of their weights.
    """
    if isinstance(first, WeightedHalos):
        if isinstance(second, WeightedParticles) and second.weight != "Masses":
            return 0.0, {second: _sum_weights(box, second, second)[0]}
        return first.shot_noise(box, second), {}
    if isinstance(second, WeightedHalos):
        return shot_noise_and_totals(box, second, first)
    if first.is_indexed and second.is_indexed:
        sums = np.zeros((2, len(PARTICLE_TYPES)))
        for particle_type in {*first.component_names, *second.component_names}:
            sums[:, PARTICLE_TYPES.index(particle_type)] = box.species(particle_type).mass_sums
        return float(shot_noise_from_index(sums[0], sums[1], first, second)), {}
    first_total, second_total, product_total = _sum_weights(box, first, second)
    noise = product_total / first_total / second_total if first_total and second_total else math.nan
    return noise, {first: first_total, second: second_total}


def shot_noise_from_index(
    mass: np.ndarray, squared_mass: np.ndarray, first: WeightedParticles, second: WeightedParticles
) -> np.ndarray:
    """Return the shot noise of mass-weighted particles, in units of the box's volume.

    `mass` and `squared_mass` are the index's sums over (..., particle type), and the result lacks
    that last axis. It is NaN where a species has no particles.
    """
    first_types = set(map(PARTICLE_TYPES.index, first.component_names))
    second_types = set(map(PARTICLE_TYPES.index, second.component_names))

    def sum_over_types(values: np.ndarray, types: set[int]) -> np.ndarray:
        """Return the sum of the entries `types` along the last axis, or zeros if there are none."""
        return sum((values[..., index] for index in sorted(types)), np.zeros(values.shape[:-1]))

    shared = sum_over_types(squared_mass, first_types & second_types)
    with np.errstate(invalid="ignore"):  # without particles it is 0 / 0, which is NaN
        return shared / sum_over_types(mass, first_types) / sum_over_types(mass, second_types)


def _sum_weights(
    box: Box, first: WeightedParticles, second: WeightedParticles
) -> tuple[float, float, float]:
    """Read the weights of two sets of particles, and return sum(w1), sum(w2) and sum(w1 w2).

    Raises a UsageError if either weight mostly cancels.
    """
    sources = first, second
    by_type = [{part.particle_type: part for part in source.components(box)} for source in sources]
    if first == second:
        by_type[1] = by_type[0]  # so that each column is read once

    def sum_block(block: tuple[str, int, int]) -> list[float]:
        """Return the sums of w1, w2, w1 w2, |w1| and |w2| over some rows of one particle type."""
        particle_type, start, stop = block
        weights = np.zeros((2, stop - start))
        sides = [side for side in (0, 1) if particle_type in by_type[side]]
        fields = [
            by_type[side][particle_type].field_product(sources[side].weight) for side in sides
        ]
        for side, values in zip(sides, read_fields(fields, start, stop), strict=True):
            members = by_type[side][particle_type].species_rows(start, stop)
            weights[side, members] = values[members]
        return [*weights.sum(axis=1), np.einsum("i,i", *weights), *abs(weights).sum(axis=1)]

    row_counts = {
        particle_type: part.stored_rows for side in by_type for particle_type, part in side.items()
    }
    blocks = [
        (particle_type, *span)
        for particle_type, rows in row_counts.items()
        for span in block_ranges(0, rows)
    ]
    totals = np.sum([[0.0] * 5, *thread_map(sum_block, blocks)], axis=0).tolist()
    first_total, second_total, product_total, first_absolute, second_absolute = totals
    check_weights_have_mean(box, first.weight, first_total, first_absolute)
    check_weights_have_mean(box, second.weight, second_total, second_absolute)
    return first_total, second_total, product_total
