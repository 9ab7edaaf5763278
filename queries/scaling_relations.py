"""Scaling relations of halos and galaxies: medians in bins of mass, then bands over runs."""

from functools import partial

import camels_lake as cl

RELATIONS = [
    cl.stats.stellar_to_halo_ratio,
    cl.stats.baryon_fraction,
    cl.stats.black_hole_mass,
    cl.stats.circular_velocity,
    cl.stats.galaxy_size,
    cl.stats.star_formation_rate,
    cl.stats.gas_metallicity,
    cl.stats.galaxy_overdensity,
]


def relation(statistic, lake, ax):
    binned = lake.having("subfind").apply(statistic)
    medians = binned.value.where(binned.counts >= 3)
    cl.plot.bands(cl.ensemble.bands(medians), log=statistic is not cl.stats.baryon_fraction, ax=ax)


if __name__ == "__main__":
    cl.figure_script(*(partial(relation, statistic) for statistic in RELATIONS), columns=4)
