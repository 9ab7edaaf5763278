"""The integrated Compton parameter Y within R200c of massive halos, against their mass."""

import camels_lake as cl

RUNS = 16  # of each set
MASS = r"$M_\mathrm{200c}$ [M$_\odot$/$h$]"


def points(lake, ax, slope):
    lake = lake.having("snapshot", "subfind").thin(runs=RUNS)
    table = lake.apply(cl.stats.compton_y, where="Group_M_Crit200 > 1e13").compute()
    for name in sorted(set(table["set"].values)):
        halos = table.isel(row=table["set"] == name)
        scaled = halos.Y.where(halos.Y > 0) / (halos.M200c / 1e14) ** slope
        ax.loglog(halos.M200c, scaled, ".", label=f"{name} ({scaled.size:,} halos)")


def relation(lake, ax):
    ax.set(xlabel=MASS, ylabel=r"$Y$ within $R_\mathrm{200c}$ [Mpc$^2$]")
    points(lake, ax, slope=0)


def against_self_similar(lake, ax):
    ax.set(xlabel=MASS, ylabel=r"$Y$ / ($M$ / $10^{14}$ M$_\odot\,h^{-1}$)$^{5/3}$ [Mpc$^2$]")
    points(lake, ax, slope=5 / 3)


if __name__ == "__main__":
    cl.figure_script(relation, against_self_similar)
