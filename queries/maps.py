"""One slab of one run in six of the Multifield Dataset's fields. Choose the run with --run."""

from functools import partial

import camels_lake as cl

FIELDS = ["Mtot", "Mgas", "HI", "T", "P", "Z"]


def slab(field, lake, ax):
    published = lake.has("cmd") and not lake.has("snapshot")
    lake = lake.having("cmd" if published else "snapshot")
    first = lake.sel(run=lake.index.run.values[0])
    maps = first.maps(field, None if published else 256, axis="z", published=published)
    cl.plot.image(maps[field].isel(slab=0), ax=ax)


if __name__ == "__main__":
    cl.figure_script(*(partial(slab, field) for field in FIELDS), overlay=False)
