"""Write the star-formation log, `sfr.txt`, as Arepo does."""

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
    """Write a run's star-formation rate and stellar mass over time, in Arepo's six columns.

    There is a row at each of the release's 91 outputs, whether or not it is written, and one
    halfway between each two.

    The columns are the scale factor, the stellar mass expected to form in the step, the rate in
    Msun/yr (twice), the stellar mass formed in the step, and its running total. Masses are in
    1e10 Msun/h.
    """
    halos, lattice = physics.halos, physics.halos.lattice
    outputs = [output_scale_factor(number, lattice.seed) for number in range(len(SCALE_FACTORS))]
    scale_factors = np.interp(
        np.arange(0, len(outputs) - 0.5, 0.5), np.arange(len(outputs)), outputs
    )
    members = halos.member_sites(
        halos.draws.ids, 0 * halos.final_site_count, halos.final_site_count
    )
    cold_sites = [
        sites[StarFormationQueue(physics, sites).priority < 1 + MAX_COLD_GAS_RATIO]
        for sites in split_into_blocks(members)
    ]
    sites = np.concatenate(cold_sites)
    queue, site_rates = StarFormationQueue(physics, sites), physics.star_formation_rate(sites)
    site_masses = physics.mass(sites)

    total_rate, stellar_mass = np.zeros((2, len(scale_factors)))
    for step, redshift in enumerate(1 / scale_factors - 1):
        fates = queue.fates(redshift, halos.bound_counts_at(redshift))
        total_rate[step] = site_rates[fates[Fate.STAR_FORMING] & ~fates[Fate.STAR]].sum()
        stellar_mass[step] = site_masses[fates[Fate.STAR]].sum()
    years = np.diff(lattice.cosmology.age(scale_factors), prepend=0)
    expected_mass = total_rate * years * lattice.cosmology.h / MSUN_PER_CODE_MASS
    path.parent.mkdir(parents=True, exist_ok=True)
    table = np.column_stack(
        [
            scale_factors,
            expected_mass,
            total_rate,
            total_rate,
            np.diff(stellar_mass, prepend=0),
            stellar_mass,
        ]
    )
    np.savetxt(path, table, "%14e")
