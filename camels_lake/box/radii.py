"""The smoothing radii of one particle type: from the cache, or computed on either device."""

from typing import TYPE_CHECKING

import numpy as np

from camels_lake.box.particles import Particles
from camels_lake.box.tracing import step_cache_of, trace
from camels_lake.devices import Device, resolve
from camels_lake.kernels.radii import Slabs, neighbour_radii, radii_bytes
from camels_lake.kernels.reach import Surroundings
from camels_lake.resources import memory
from camels_lake.schema.maps import SMOOTHING
from camels_lake.store.records import fingerprint

if TYPE_CHECKING:
    from camels_lake.box.box import Box
    from camels_lake.kernels.gpu.radii import Resident

_VERSION = 1


def stored_radii(box: "Box", kind: str, device: Device, near: Surroundings | None) -> np.ndarray:
    """Return the radius of every stored row, in the file's length unit.

    Those that cannot reach `near` may be 0.
    """
    for key in dict.fromkeys([_cache_key(kind), _cache_key(kind, near)]):
        if (cached := step_cache_of(box).find_step(box, key)) is not None:
            return cached

    def compute(fresh: "Box") -> np.ndarray:
        particles = fresh.species(kind)
        with memory.reserve(memory_for_radii(particles), f"The radii of {box.label}"):
            if near or resolve(device) == "cpu":
                return neighbour_radii(_slabs(particles), SMOOTHING.neighbours, near)
            from camels_lake.kernels.gpu import card, radii

            with card.task():
                return radii.on_host(_on_gpu(particles))

    found, reads = trace(box, compute)
    step_cache_of(box).store_step(box, _cache_key(kind, near), found, reads)
    return found


def resident_radii(box: "Box", kind: str) -> "Resident | np.ndarray":
    """Return the same within a task on the GPU, where a species stays if there is room for it.

    Radii that are computed go to the cache in the background.
    """
    from camels_lake.kernels.gpu import card
    from camels_lake.kernels.gpu.radii import on_host

    if (cached := step_cache_of(box).find_step(box, _cache_key(kind))) is not None:
        return cached
    found, reads = trace(box, lambda fresh: _on_gpu(fresh.species(kind)))

    def keep(radii: np.ndarray) -> None:
        step_cache_of(box).store_step(box, _cache_key(kind), radii, reads)

    if isinstance(found, np.ndarray) or not card.has_required_room():
        found = on_host(found)
        keep(found)
    elif step_cache_of(box).stores_steps:
        card.download_and_then(found.radii, keep)
    return found


def _cache_key(kind: str, near: Surroundings | None = None) -> str:
    return fingerprint(
        ["radii", _VERSION, kind, SMOOTHING.neighbours, *(near.recipe if near else [])]
    )


def _on_gpu(particles: Particles) -> "Resident | np.ndarray":
    from camels_lake.kernels.gpu import radii, self_check

    field = particles.field("Coordinates", "code")
    size, offsets = particles.header.box_size, particles.slab_offsets
    positions = radii.Positions(size, offsets, field.dtype, field.make)
    self_check.check_radii()
    return radii.neighbour_radii(positions, SMOOTHING.neighbours)


def _slabs(particles: Particles) -> Slabs:
    read = particles.field("Coordinates", "code").read
    return Slabs(particles.header.box_size, particles.slab_offsets, read)


def memory_for_radii(particles: Particles) -> int:
    """Return the bytes that computing a species' radii takes on the CPU."""
    return radii_bytes(_slabs(particles))
