"""Parameters that the methods of `Trees` share."""

START = """
start
    The objects to follow: a result of `Lake.catalog` or `Box.catalog` for any of these runs and
    outputs, in which a FoF halo stands for its central subhalo. For a single box, it may be one
    ID or a list: rows of the subhalo catalog, or IDs of Consistent-Trees.
"""

FIELDS = """
fields
    The name of a field, or a list of names. A field that the trees lack is read from the
    catalog of each output. By default, "Mass" for SubLink and "Mvir" for Consistent-Trees.
"""

UNITS = """
units
    The unit system: "comoving" (comoving Mpc/h, Msun/h, peculiar km/s), "physical" (Mpc, Msun,
    peculiar km/s) or "code" (the stored values). Each node is converted with its own output's a.
"""

MISSING = """
missing
    What to do about a run without trees, or a field that needs a catalog that the lake lacks.
    "raise" makes either an error, and "nan" leaves gaps. "drop" leaves out the starts of runs
    without trees.
"""
