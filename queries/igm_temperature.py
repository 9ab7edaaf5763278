"""The intergalactic medium through time: T = T0 overdensity^(gamma - 1), and its ionisation."""

from functools import partial

import camels_lake as cl

RUNS, SNAPSHOTS = 4, 8  # of each set: every box is a pass over its gas


def history(statistic, variable, title, lake, ax):
    lake = lake.sel(z=slice(0, 6)).having("snapshot").thin(runs=RUNS, snapshots=SNAPSHOTS)
    values = lake.apply(statistic, missing="nan")[variable]
    cl.plot.bands(cl.ensemble.bands(values), ax=ax).set_title(title)


if __name__ == "__main__":
    cl.figure_script(
        partial(history, cl.stats.igm_temperature, "T0", "$T_0$"),
        partial(history, cl.stats.igm_temperature, "gamma", r"$\gamma$"),
        partial(history, cl.stats.ionisation_history, "electrons", "Ionisation, by mass"),
        history=True,
    )
