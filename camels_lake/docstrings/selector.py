"""Parameters with which ingestion and upkeep choose runs, outputs and products."""

OPTIONS = """
suite
    The suites, such as "IllustrisTNG": a name, a list, or a slice that includes both its ends. A
    hydro suite's name also selects its N-body twins. By default, all.
volume
    The volumes, such as "L50n512", given in the same ways. By default, all.
set
    The sets, such as "CV", given in the same ways. By default, all.
run
    The runs, such as "SB35_0" or ``slice("SB35_0", "SB35_99")``. By default, all.
snapshot
    The snapshot numbers: a number, a list, or a slice that includes both its ends. By default, all.
z
    Redshifts to use instead of `snapshot`. A number or a list selects the nearest outputs that all
    the selected sets of a suite and volume have, and a slice those in its range.
"""

PRODUCTS = """
products
    One or more of "snapshot", "subfind", "rockstar", "sublink", "sublink_gal", "consistent_trees",
    "sfr", "pk", "cmd", "cmd_grids" and "photometry". By default, all that are found.
"""

LENGTH_UNIT = """
length_unit
    "kpc/h" or "Mpc/h": the unit of length of snapshots and Subfind catalogs whose headers state
    none. By default it is kpc/h, and such a file is refused if its box is under 5,000 units wide.
"""

SCRATCH = """
scratch
    A folder on disk for downloads, and for sorting boxes that do not fit in memory. By default it
    lies in the lake when writing to one on disk, and otherwise in your cache folder.
"""

CACHE = """
cache
    A further cache to take results from, as given to `cl.open_lake`. The lake's own cache and your
    cache folder are always included.
"""
