"""Radial profiles of the gas around massive halos: medians and bands over each set's halos."""

from functools import partial

import numpy as np

import camels_lake as cl

RUNS = 16  # of each set
HALOS = "Group_M_Crit200 > 1e13"
EDGES = np.geomspace(0.05, 2.5, 18)  # in R200c
FIELDS = ["density", "temperature", "metallicity", "pressure", "y", "bremsstrahlung"]


def profile(field, lake, ax):
    lake = lake.having("snapshot", "subfind").thin(runs=RUNS)
    table = lake.apply(cl.stats.profiles, where=HALOS, bins=EDGES)  # one pass, then cached
    if field not in table:
        raise cl.MissingDataError(table.left_out)
    cl.plot.bands(cl.ensemble.bands(table[field]), log=True, ax=ax)


if __name__ == "__main__":
    cl.figure_script(*(partial(profile, field) for field in FIELDS))
