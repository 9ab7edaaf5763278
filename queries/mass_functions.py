"""The abundance of halos and of galaxies by mass, and of subhalos by temperature."""

import camels_lake as cl

RUNS = 16  # of each set, for the temperatures, which read snapshots


def halos(lake, ax):
    counts = lake.having("subfind").apply(cl.stats.halo_mass_function, per_dex=True)
    cl.plot.bands(cl.ensemble.bands(counts), log=True, ax=ax).set_title("Halos")


def galaxies(lake, ax):
    counts = lake.having("subfind").apply(cl.stats.stellar_mass_function, per_dex=True)
    cl.plot.bands(cl.ensemble.bands(counts), log=True, ax=ax).set_title("Galaxies")


def temperatures(lake, ax):
    lake = lake.having("snapshot", "subfind").thin(runs=RUNS)
    counts = lake.apply(cl.stats.subhalo_temperature_function)
    cl.plot.bands(cl.ensemble.bands(counts), log=True, ax=ax).set_title("Subhalos")


if __name__ == "__main__":
    cl.figure_script(halos, galaxies, temperatures)
