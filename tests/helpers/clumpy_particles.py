"""Particles in Gaussian clumps, whose correlation function is far from zero at all separations."""

import numpy as np

from tests.helpers.handmade_snapshots import BOX, random_particles


def clumpy_particles(count=1200, clumps=12):
    """Return gas and dark matter, each of `count` particles, in the same clumps.

    Their positions use RandomState, whose stream never changes, since saved answers depend on them.
    """
    random, data = np.random.RandomState(3), random_particles(gas=count, dm=count, stars=10, bh=1)
    centres, widths = random.uniform(0, BOX, (clumps, 3)), np.geomspace(100, 2500, clumps)
    for kind in ("PartType0", "PartType1"):
        host = random.randint(clumps, size=count)
        offsets = random.normal(size=(count, 3)) * widths[host, None]
        data[kind]["Coordinates"] = (centres[host] + offsets) % BOX
    return data
