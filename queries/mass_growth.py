"""How today's halos grew: median masses along their main branches, as shares of the last."""

from functools import partial

import camels_lake as cl


def growth(low, high, lake, ax):
    trees, catalog = "sublink", "subfind"
    if lake.has("consistent_trees") and not lake.has("sublink"):
        trees, catalog = "consistent_trees", "rockstar"
    lake = lake.having(trees, catalog)
    shares = lake.apply(cl.stats.mass_growth, trees=trees, bins=[10**low, 10**high], relative=True)
    cl.plot.bands(cl.ensemble.bands(shares.value.isel(mass=0)), log=True, ax=ax)
    ax.set_title(rf"Halos of $10^{{{low}}}$ to $10^{{{high}}}$ M$_\odot$/$h$")


if __name__ == "__main__":
    cl.figure_script(*(partial(growth, low, low + 1) for low in (11, 12, 13)))
