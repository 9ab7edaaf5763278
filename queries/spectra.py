"""Power spectra of matter and of gas, and the suppression of power by baryons."""

import camels_lake as cl

RUNS = 16  # of each set, if the spectra must be computed from snapshots


def with_spectra(lake, *, twins=False):
    if lake.has("pk"):
        return lake.having("pk", twins=twins)
    return lake.having("snapshot", twins=twins).thin(runs=RUNS)


def matter(lake, ax):
    power = with_spectra(lake).power_spectrum("matter", published=lake.has("pk"))
    cl.plot.bands(cl.ensemble.bands(power), ax=ax).set_title("Matter")


def gas(lake, ax):
    power = with_spectra(lake).power_spectrum("gas", published=lake.has("pk"))
    cl.plot.bands(cl.ensemble.bands(power), ax=ax).set_title("Gas")


def suppression(lake, ax):
    ratio = with_spectra(lake, twins=True).suppression(published=lake.has("pk"))
    cl.plot.bands(cl.ensemble.bands(ratio), label="hydro over N-body power", ax=ax)
    ax.set_title("Suppression")


if __name__ == "__main__":
    cl.figure_script(matter, gas, suppression)
