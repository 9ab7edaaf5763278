"""Stacked kinetic and thermal SZ signals around massive halos, as seen at z = 0.5 by ACT."""

from functools import partial

import camels_lake as cl

RUNS = 16  # of each set
MASSES = [1e13, 1e16]  # M200c in Msun/h
SKY = {"beam": 1.6, "observed_z": 0.5, "where": f"Group_M_Crit200 >= {MASSES[0]}"}
PANELS = {
    "kSZ": (2.7255e6, r"velocity-weighted $T_\mathrm{kSZ}$ [$\mu$K arcmin$^2$]"),
    "y": (1, r"Compton $y$ [arcmin$^2$]"),
}


def stack(field, lake, ax):
    factor, label = PANELS[field]
    ax.set(xlabel="radius of the compensated aperture [arcmin]", ylabel=label)
    lake = lake.having("snapshot", "subfind").thin(runs=RUNS)
    table = lake.apply(cl.stats.aperture_photometry, **SKY)  # one pass, then cached
    stacks = cl.ensemble.stack(table, bins=MASSES).isel(mass=0).compute()
    for name in stacks["set"].values:
        one = stacks.sel(set=name)
        value, error = factor * one[field], factor * one[f"{field}_error"]
        [line] = ax.plot(one.theta, value, label=f"{name} ({int(one.counts):,} halos)")
        ax.fill_between(one.theta, value - error, value + error, color=line.get_color(), alpha=0.2)


if __name__ == "__main__":
    cl.figure_script(*(partial(stack, field) for field in PANELS))
