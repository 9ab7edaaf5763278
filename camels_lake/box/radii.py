"""The smoothing radii of one particle type."""

import numpy as np

from camels_lake.box.particles import Particles
from camels_lake.devices import Device, resolve
from camels_lake.kernels.radii import Slabs, neighbour_radii
from camels_lake.kernels.reach import Surroundings
from camels_lake.resources import cores, memory
from camels_lake.schema.maps import SMOOTHING


def _slabs(particles: Particles) -> Slabs:
    read = particles.field("Coordinates", "code").read
    return Slabs(particles.header.box_size, particles.slab_offsets, read)


def _lanes(slabs: Slabs) -> int:
    return max(1, min(cores(), len(slabs.stretches()), memory.budget // 2 // slabs.lane_bytes()))


def memory_for_radii(particles: Particles) -> int:
    slabs = _slabs(particles)
    return 4 * particles.stored_rows + _lanes(slabs) * slabs.lane_bytes()


def compute_radii(particles: Particles, device: Device, near: Surroundings | None) -> np.ndarray:
    """For every stored row, in the file's length unit. Those that cannot reach `near` may be 0."""
    slabs = _slabs(particles)
    with memory.reserve(memory_for_radii(particles), f"The radii of {particles.snapshot.label}"):
        if near:
            return neighbour_radii(slabs, SMOOTHING.neighbours, _lanes(slabs), near.search)
        if resolve(device) == "cpu":
            return neighbour_radii(slabs, SMOOTHING.neighbours, _lanes(slabs))
        from camels_lake.kernels.gpu import card, neighbours

        with card.reserved():
            lanes = max(1, min(_lanes(slabs), card.budget() // slabs.lane_bytes()))
            return neighbour_radii(slabs, SMOOTHING.neighbours, lanes, neighbours.kth_distances)
