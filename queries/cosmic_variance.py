"""Cosmic variance: the scatter among the CV runs, which differ only in their seeds."""

import camels_lake as cl


def scatter(result, title, ax):
    spread = cl.ensemble.cosmic_variance(result, relative=True)
    name = f"CV ({(result['set'] == 'CV').sum():d} runs)"
    cl.plot.curve(spread, name=name, label="standard deviation over mean", ax=ax)
    ax.set(title=title, ylim=(0, None), autoscaley_on=True)


def spectrum(lake, ax):
    pk = lake.power_spectrum(published=lake.has("pk"), missing="drop")
    scatter(pk, "Matter power spectrum", ax)


def galaxies(lake, ax):
    counts = lake.having("subfind").apply(cl.stats.stellar_mass_function)
    scatter(counts, "Stellar mass function", ax)


def stellar_to_halo(lake, ax):
    ratio = lake.having("subfind").apply(cl.stats.stellar_to_halo_ratio).value
    scatter(ratio, "Stellar-to-halo mass ratio", ax)


if __name__ == "__main__":
    cl.figure_script(spectrum, galaxies, stellar_to_halo, sets="CV")
