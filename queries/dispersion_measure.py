"""The dispersion measure of fast radio bursts against redshift: its mean and its spread."""

from functools import partial

import camels_lake as cl

RUNS, SNAPSHOTS, RAYS = 4, 6, 5000  # of each set: every box is a pass over its gas


def relation(variable, title, lake, ax):
    lake = lake.sel(z=slice(0, 3)).having("snapshot").thin(runs=RUNS, snapshots=SNAPSHOTS)
    rays = lake.apply(cl.stats.sightlines, count=RAYS, missing="nan")
    values = cl.ensemble.macquart_relation(rays)[variable]
    cl.plot.bands(cl.ensemble.bands(values), log=False, ax=ax).set_title(title)


if __name__ == "__main__":
    cl.figure_script(
        partial(relation, "DM", "Mean"), partial(relation, "sigma_DM", "Spread"), history=True
    )
