"""py-sphviewer2, with the radii given."""

import time

import numpy as np
import sphviewer2
from clock import compete
from reading import Snapshot, on_all_cores, shared_array

# Its fastest setting. The default of 4 is slower, and hardly closer to a converged map.
CELLS_PER_RADIUS = 2


def maps(source: str, radii: str, pixels: int, slabs: int) -> dict:
    """Dark matter maps. A core for each map is faster than two threads on one."""
    snapshot = Snapshot(source)
    positions = snapshot.read([1], {"Coordinates": 3})[0]
    size, reach = snapshot.size, np.load(radii, mmap_mode="r")
    mass = 1e10 * snapshot.header["MassTable"][1]
    images = shared_array((3, slabs, pixels, pixels))
    rendering = shared_array((3, slabs), np.float64)
    settings = {"r_max": pixels.bit_length() - 1, "target_cells_per_h": CELLS_PER_RADIUS}

    def project(place: tuple[int, int]) -> None:
        axis, slab = place
        along = positions[:, axis] * np.float32(slabs / size)
        rows = np.flatnonzero(along.astype(np.int32) % slabs == slab)
        chosen = positions.take(rows, axis=0)
        # Its images have y first.
        x, y, z = (chosen[:, (axis + n) % 3].astype(np.float64) for n in (2, 1, 0))
        particles = x, y, z, reach.take(rows).astype(np.float64), np.full(len(rows), mass)
        start = time.perf_counter()
        images[place] = sphviewer2.render(*particles, size, num_threads=1, **settings)[0]
        rendering[place] = time.perf_counter() - start

    on_all_cores(project, list(np.ndindex(3, slabs)))
    return {"Mcdm": images, "rendering_core_seconds": rendering.sum()}


compete(globals())
