"""The Lyman-alpha forest: the 1D power spectrum of its flux, and the distribution of that flux."""

import camels_lake as cl

RUNS = 4  # of each set: every box is a pass over its gas
SPECTRA = {"count": 200}  # Add mean_flux= to scale every box to an observed value.


def forest(statistic, lake):
    return cl.ensemble.bands(lake.having("snapshot").thin(runs=RUNS).apply(statistic, **SPECTRA))


def power(lake, ax):
    bands = forest(cl.stats.flux_power_spectrum, lake)
    cl.plot.bands(bands, log=True, ax=ax).set_title("Flux power spectrum")


def distribution(lake, ax):
    cl.plot.bands(forest(cl.stats.flux_pdf, lake), ax=ax).set(title="Flux PDF", xscale="linear")


if __name__ == "__main__":
    cl.figure_script(power, distribution)
