"""Arepo's log of star formation."""

from pathlib import Path

import numpy as np

from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.epoch import output_time
from camels_lake.synthetic.lattice import blocks
from camels_lake.synthetic.physics import MOST_COLD, MSUN_PER_CODE_MASS, Fate, Physics, Queue


def write_sfr(path: Path, physics: Physics) -> None:
    """A time step at each of the release's outputs, written or not, and one between each two."""
    halos, lattice = physics.halos, physics.halos.lattice
    outputs = [output_time(number, lattice.seed) for number in range(len(SCALE_FACTORS))]
    times = np.interp(np.arange(0, len(outputs) - 0.5, 0.5), np.arange(len(outputs)), outputs)
    members = halos.member_sites(halos.draws.things, 0 * halos.size, halos.size)
    chosen = [sites[Queue(physics, sites).turn < 1 + MOST_COLD] for sites in blocks(members)]
    sites = np.concatenate(chosen)
    queue, rates = Queue(physics, sites), physics.star_formation_rate(sites)
    masses = physics.mass(sites)

    rate, stars = np.zeros((2, len(times)))
    for step, redshift in enumerate(1 / times - 1):
        fates = queue.fates(redshift, halos.bound_at(redshift))
        rate[step] = rates[fates[Fate.STAR_FORMING] & ~fates[Fate.STAR]].sum()
        stars[step] = masses[fates[Fate.STAR]].sum()
    years = np.diff(lattice.cosmology.age(times), prepend=0)
    expected = rate * years * lattice.cosmology.h / MSUN_PER_CODE_MASS
    path.parent.mkdir(parents=True, exist_ok=True)
    table = np.column_stack([times, expected, rate, rate, np.diff(stars, prepend=0), stars])
    np.savetxt(path, table, "%14e")
