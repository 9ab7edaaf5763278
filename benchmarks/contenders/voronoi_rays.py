"""h5py and vortrace: a process for each core reads, and OpenMP traces the rays."""

import numpy as np
from clock import compete
from reading import Snapshot
from vortrace.Cvortrace import PointCloud, Projection, ReductionMode

ELECTRONS = 0.76 * 1e10 * 1.989e33 / 3.085678e21**3 / 1.67262178e-24  # per code density


def dispersion_measures(source: str, count: int, axis: str = "z") -> dict:
    """Its C++ classes are used directly, which spares the Python wrapper's list of IDs."""
    snapshot = Snapshot(source)
    fields = {"Coordinates": 3, "Density": 1, "ElectronAbundance": 1, "StarFormationRate": 1}
    positions, density, abundance, rate = snapshot.read([0], fields, as_stored=True)
    size, a, h = (float(snapshot.header[name]) for name in ("BoxSize", "Time", "HubbleParam"))
    cloud = PointCloud()
    cloud.loadPoints(positions, density * abundance * (rate <= 0), [0, size] * 3, periodic=True)
    cloud.buildTree()
    rays = size * np.random.default_rng(0).random((count, 2))
    # A periodic ray is traced in two halves, since its ends would lie in one cell.
    points = [
        np.roll(np.column_stack([rays, np.full(count, depth)]), "xyz".index(axis) + 1, axis=1)
        for depth in (0, size / 2, size)
    ]
    projection = Projection(np.concatenate(points[:2]), np.concatenate(points[1:]))
    projection.makeProjection(cloud, ReductionMode.Sum)
    columns = np.reshape(projection.returnProjection(), (2, count)).sum(axis=0)
    return {"DM": columns * ELECTRONS * 1e3 * h / a}


compete(globals())
