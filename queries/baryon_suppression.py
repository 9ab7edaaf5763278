"""The suppression of the matter power spectrum, against the baryon fraction of groups."""

from functools import partial

import numpy as np

import camels_lake as cl

RUNS = 16  # of each set
GROUPS = "Group_M_Crit200 > 1e13"
WAVENUMBERS = 0.5, 2, 5  # h/Mpc


def points(k, lake, ax):
    lake = lake.having("snapshot", "subfind").thin(runs=RUNS)
    lake = lake.having("pk" if lake.has("pk") else "snapshot", twins=True)
    ratio = lake.suppression(published=lake.has("pk")).compute()
    groups = lake.apply(cl.stats.enclosed_masses, species=["baryons", "matter"], where=GROUPS)
    groups = groups.baryon_fraction_over_cosmic.squeeze("r").compute()
    for name in sorted(set(groups["set"].values)):
        of_set = groups.isel(row=groups["set"] == name).groupby("run").mean()
        spectra = ratio.sel(run=of_set.run)
        at_k = [np.interp(k, spectra.k, each, np.nan, np.nan) for each in spectra.values]
        ax.plot(of_set, at_k, "o", label=f"{name} ({of_set.size:,} runs)")
    ax.set_xlabel(r"mean $f_\mathrm{b}$ within $R_\mathrm{200c}$ / ($\Omega_b$ / $\Omega_m$)")
    ax.set(ylabel="hydro over N-body power", title=f"$k$ = {k:g} $h$/Mpc", ymargin=0.35)


if __name__ == "__main__":
    cl.figure_script(*(partial(points, k) for k in WAVENUMBERS))
