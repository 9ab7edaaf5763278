"""Arepo's log of star formation."""

from pathlib import Path

import numpy as np

from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.model.astrophysics import (
    MAX_COLD_GAS_RATIO,
    MSUN_PER_CODE_MASS,
    Astrophysics,
    Fate,
    StarFormationQueue,
)
from camels_lake.synthetic.model.epoch import output_scale_factor
from camels_lake.synthetic.model.lattice import split_into_blocks


def write_sfr_log(path: Path, physics: Astrophysics) -> None:
    """A time step at each of the release's outputs, written or not, and one between each two."""
    halos, lattice = physics.halos, physics.halos.lattice
    outputs = [output_scale_factor(number, lattice.seed) for number in range(len(SCALE_FACTORS))]
    times = np.interp(np.arange(0, len(outputs) - 0.5, 0.5), np.arange(len(outputs)), outputs)
    members = halos.member_sites(
        halos.draws.ids, 0 * halos.final_site_count, halos.final_site_count
    )
    chosen = [
        sites[StarFormationQueue(physics, sites).turn < 1 + MAX_COLD_GAS_RATIO]
        for sites in split_into_blocks(members)
    ]
    sites = np.concatenate(chosen)
    queue, rates = StarFormationQueue(physics, sites), physics.star_formation_rate(sites)
    masses = physics.mass(sites)

    rate, stars = np.zeros((2, len(times)))
    for step, redshift in enumerate(1 / times - 1):
        fates = queue.fates(redshift, halos.bound_counts_at(redshift))
        rate[step] = rates[fates[Fate.STAR_FORMING] & ~fates[Fate.STAR]].sum()
        stars[step] = masses[fates[Fate.STAR]].sum()
    years = np.diff(lattice.cosmology.age(times), prepend=0)
    expected = rate * years * lattice.cosmology.h / MSUN_PER_CODE_MASS
    path.parent.mkdir(parents=True, exist_ok=True)
    table = np.column_stack([times, expected, rate, rate, np.diff(stars, prepend=0), stars])
    np.savetxt(path, table, "%14e")
