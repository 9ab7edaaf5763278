"""The smoothing radii of one particle type, taken from the cache or computed on any device."""

import numpy as np

from camels_lake.box.particles.species import Particles
from camels_lake.box.tracing import TracedBox, reader_of, step_cache_of, trace
from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.backends.interface import DeviceRadii, StoredPositions
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.runtime.devices import Device, resolve_device
from camels_lake.runtime.memory import memory
from camels_lake.schema.maps import SMOOTHING
from camels_lake.store.records import fingerprint

_VERSION = 1


def stored_radii(
    box: TracedBox, particle_type: str, device: Device, near: TargetRegions | None
) -> np.ndarray:
    """Return the smoothing radius of every stored row of a particle type, such as "PartType0".

    Radii are in the snapshot's own length unit, and are cached. With `near`, the radii of spheres
    that cannot reach that region may be 0.
    """
    cache = step_cache_of(box)
    for key in dict.fromkeys([_cache_key(particle_type), _cache_key(particle_type, near)]):
        if (cached := cache.find_step(box, key)) is not None:
            return cached
    # Only the CPU saves work by searching a part of the box.
    backend = backend_of("cpu" if near else resolve_device(device))

    def compute_radii(traced_box: TracedBox) -> np.ndarray:
        """Search for the radii once there is enough memory, and return them on the host."""
        particles = Particles(reader_of(traced_box), particle_type)
        purpose = f"The radii of {reader_of(box).label}"
        with memory.reserve(radii_memory(particles), purpose), backend.task():
            radii = backend.neighbour_radii(_positions_of(particles), SMOOTHING.neighbours, near)
            return backend.radii_on_host(radii)

    radii, dependencies = trace(box, compute_radii)
    cache.store_step(box, _cache_key(particle_type, near), radii, dependencies)
    return radii


def resident_radii(box: TracedBox, particle_type: str, device: Device = "gpu") -> DeviceRadii:
    """Return the radii of `stored_radii` to a caller that is already within a task on `device`.

    If they have to be computed and the device has room, the result is a pair (positions, radii)
    that stays in its memory, and the radii go to the cache in the background. Otherwise it is a
    NumPy array of radii.
    """
    cache, backend = step_cache_of(box), backend_of(device)
    if (cached := cache.find_step(box, _cache_key(particle_type))) is not None:
        return cached

    def compute_radii(traced_box: TracedBox) -> DeviceRadii:
        """Search for all the radii on the device, and return them without copying to the host."""
        positions = _positions_of(Particles(reader_of(traced_box), particle_type))
        return backend.neighbour_radii(positions, SMOOTHING.neighbours)

    radii, dependencies = trace(box, compute_radii)

    def store_in_cache(values: np.ndarray) -> None:
        """Cache the host's copy of the radii, with the inputs that they were computed from."""
        cache.store_step(box, _cache_key(particle_type), values, dependencies)

    return backend.keep_radii(radii, store_in_cache if cache.stores_steps else None)


def radii_memory(particles: Particles, device: Device = "cpu") -> int:
    """Return the bytes of host memory that computing the smoothing radii of a species takes.

    A statistic that uses `Box.stored_radii` includes this in its ``memory``. Reads no particles.

    Parameters
    ----------
    particles
        The species, as `Box.species` gives it.
    device
        Where the radii are computed. A GPU keeps its search tree in its own memory.

    Returns
    -------
    int
        The number of bytes.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> cl.box.radii_memory(box.species("gas")) > 0
    True
    """
    return backend_of(device).radii_bytes(_positions_of(particles))


def _cache_key(particle_type: str, near: TargetRegions | None = None) -> str:
    """Return the key of a particle type's cached radii: all of them, or those around a region."""
    return fingerprint(
        [
            "radii",
            _VERSION,
            particle_type,
            SMOOTHING.neighbours,
            *(near.cache_key_parts if near else []),
        ]
    )


def _positions_of(particles: Particles) -> StoredPositions:
    """Open the stored positions of a particle type for the neighbour search. Reads no particles."""
    field = particles.field("Coordinates", "code")
    size, offsets = particles.header.box_size, particles.slab_offsets
    return StoredPositions(size, offsets, field.dtype, field.read, field.make)
