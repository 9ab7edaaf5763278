"""Write the star-formation log, `sfr.txt`, with the columns of a simulation code."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from camels_lake.synthetic.model.astrophysics import (
    MAX_COLD_GAS_RATIO,
    MSUN_PER_CODE_MASS,
    Astrophysics,
    Fate,
    StarFormationQueue,
)
from camels_lake.synthetic.model.epoch import output_scale_factor
from camels_lake.synthetic.model.lattice import split_into_blocks


def write_sfr_log(
    path: Path, physics: Astrophysics, nominal: Mapping[int, float], columns: Sequence[str]
) -> None:
    """Write a run's star-formation rate and stellar mass over time.

    There is a row at each of the set's outputs, whose `nominal` scale factors are given by number,
    and one halfway between each two.

    The `columns` are chosen from "a", the "rate" in Msun/yr, the stellar mass "expected" to form in
    the step, that "formed" in it and its running "total" (all in 1e10 Msun/h), the "step" in ln a,
    and the numbers of "star-forming particles" and of "new stars".
    """
    halos, lattice = physics.halos, physics.halos.lattice
    outputs = [output_scale_factor(number, a, lattice.seed) for number, a in nominal.items()]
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

    total_rate, stellar_mass, forming_count, star_count = np.zeros((4, len(scale_factors)))
    for step, redshift in enumerate(1 / scale_factors - 1):
        fates = queue.fates(redshift, halos.bound_counts_at(redshift))
        is_star, is_forming = fates[Fate.STAR], fates[Fate.STAR_FORMING] & ~fates[Fate.STAR]
        total_rate[step], forming_count[step] = site_rates[is_forming].sum(), is_forming.sum()
        stellar_mass[step], star_count[step] = site_masses[is_star].sum(), is_star.sum()
    years = np.diff(lattice.cosmology.age(scale_factors), prepend=0)
    history = {
        "a": scale_factors,
        "rate": total_rate,
        "expected": total_rate * years * lattice.cosmology.h / MSUN_PER_CODE_MASS,
        "formed": np.diff(stellar_mass, prepend=0),
        "total": stellar_mass,
        "step": np.gradient(np.log(scale_factors)),
        "star-forming particles": forming_count,
        "new stars": np.diff(star_count, prepend=0),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack([history[name] for name in columns]), "%14e")
