"""The smoothing radii of one particle type: from the cache, or computed on either device."""

from typing import TYPE_CHECKING

import numpy as np

from camels_lake.box.particles.species import Particles
from camels_lake.box.tracing import step_cache_of, trace
from camels_lake.kernels.spatial.radii import SlabPositions, neighbour_radii, radii_bytes
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.runtime.devices import Device, resolve_device
from camels_lake.runtime.memory import memory
from camels_lake.schema.maps import SMOOTHING
from camels_lake.store.records import fingerprint

if TYPE_CHECKING:
    from camels_lake.box.box import Box
    from camels_lake.kernels.gpu.radii import ResidentSpecies

_VERSION = 1


def stored_radii(box: "Box", kind: str, device: Device, near: TargetRegions | None) -> np.ndarray:
    """Return the radius of every stored row, in the file's length unit.

    Those that cannot reach `near` may be 0.
    """
    for key in dict.fromkeys([_cache_key(kind), _cache_key(kind, near)]):
        if (cached := step_cache_of(box).find_step(box, key)) is not None:
            return cached

    def compute(fresh: "Box") -> np.ndarray:
        particles = fresh.species(kind)
        with memory.reserve(radii_memory(particles), f"The radii of {box.label}"):
            if near or resolve_device(device) == "cpu":
                return neighbour_radii(_slabs(particles), SMOOTHING.neighbours, near)
            from camels_lake.kernels.gpu import radii, scheduling

            with scheduling.task():
                return radii.radii_on_host(_on_gpu(particles))

    found, reads = trace(box, compute)
    step_cache_of(box).store_step(box, _cache_key(kind, near), found, reads)
    return found


def resident_radii(box: "Box", kind: str) -> "ResidentSpecies | np.ndarray":
    """Return the same within a task on the GPU, where a species stays if there is room for it.

    Radii that are computed go to the cache in the background.
    """
    from camels_lake.kernels.gpu import scheduling
    from camels_lake.kernels.gpu.radii import radii_on_host

    if (cached := step_cache_of(box).find_step(box, _cache_key(kind))) is not None:
        return cached
    found, reads = trace(box, lambda fresh: _on_gpu(fresh.species(kind)))

    def keep(radii: np.ndarray) -> None:
        step_cache_of(box).store_step(box, _cache_key(kind), radii, reads)

    if isinstance(found, np.ndarray) or not scheduling.has_required_memory():
        found = radii_on_host(found)
        keep(found)
    elif step_cache_of(box).stores_steps:
        scheduling.download_in_background(found.radii, keep)
    return found


def _cache_key(kind: str, near: TargetRegions | None = None) -> str:
    return fingerprint(
        ["radii", _VERSION, kind, SMOOTHING.neighbours, *(near.cache_key_parts if near else [])]
    )


def _on_gpu(particles: Particles) -> "ResidentSpecies | np.ndarray":
    from camels_lake.kernels.gpu import radii, self_check

    field = particles.field("Coordinates", "code")
    size, offsets = particles.header.box_size, particles.slab_offsets
    positions = radii.HostPositions(size, offsets, field.dtype, field.make)
    self_check.check_radii()
    return radii.neighbour_radii(positions, SMOOTHING.neighbours)


def _slabs(particles: Particles) -> SlabPositions:
    read = particles.field("Coordinates", "code").read
    return SlabPositions(particles.header.box_size, particles.slab_offsets, read)


def radii_memory(particles: Particles) -> int:
    """Return the bytes that computing a species' radii takes on the CPU."""
    return radii_bytes(_slabs(particles))
