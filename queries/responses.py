"""The parameters that change each statistic most, from the runs that vary one at a time."""

import numpy as np

import camels_lake as cl


def respond(result, title, ax):
    slopes = cl.ensemble.response(result, relative=True)  # reads three runs for each parameter
    cl.plot.responses(slopes, most=5, label=r"$\Delta\ln$ over the parameter's range", ax=ax)
    ax.set_title(title)


def spectrum(lake, ax):
    pk = lake.power_spectrum(published=lake.has("pk"), missing="drop")
    respond(pk, "Matter power spectrum", ax)


def galaxies(lake, ax):
    counts = lake.having("subfind").apply(cl.stats.stellar_mass_function, bins=5)
    respond(counts, "Stellar mass function", ax)


def star_formation(lake, ax):
    rates = lake.having("sfr").apply(cl.stats.star_formation_rate_density, z=np.linspace(0, 6, 31))
    respond(rates, "Star-formation-rate density", ax)


if __name__ == "__main__":
    cl.figure_script(spectrum, galaxies, star_formation, sets="1P")
