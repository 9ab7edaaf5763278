"""The cosmic history of star formation, from each run's log or else from its gas."""

import numpy as np

import camels_lake as cl

RUNS, SNAPSHOTS = 4, 8  # of each set, if there are no logs


def history(lake, ax):
    density = cl.stats.star_formation_rate_density
    if lake.has("sfr"):
        rates = lake.having("sfr").apply(density, z=np.linspace(0, 10, 101))
        summary = cl.ensemble.bands(rates)
    else:
        lake = lake.having("snapshot").thin(runs=RUNS, snapshots=SNAPSHOTS)
        summary = cl.ensemble.bands(lake.apply(density, source="gas", missing="nan"))
    cl.plot.bands(summary, log=True, ax=ax)


if __name__ == "__main__":
    cl.figure_script(history, history=True)
