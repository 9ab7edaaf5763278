"""Parameters of the calls that compute a result for every box of a selection."""

MISSING = """
missing
    What to do about a gap, which is a selected box that lacks a product that is needed. "raise"
    makes it an error. "nan" fills it with NaN, so integers become floats; a table just has no rows
    for it. "drop" leaves out the snapshots that no run has, and then the runs that still have gaps.
"""

ERRORS = """
errors
    What to do about a box whose computation fails. "raise" raises its error once the other boxes
    are done, and "nan" gives a warning and treats the box as a gap.
"""

RECORD_DEVICE = """
record_device
    Whether to add the lazy coordinate `device`, which says whether each box was computed on a
    "cpu" or a "gpu". xarray computes such a coordinate whenever it combines two results.
"""

FUNCTION = """
f
    The statistic: any callable `f(box, **options)` that takes a `Box`, or one declared with
    `cl.statistic`, such as those of `cl.stats`. It returns a number, an array, a dict of those, a
    DataArray, a Dataset or a DataFrame.
"""

TEMPLATE = """
template
    An example of what `f` returns, with the right shape and type. By default, the template that
    `f` declares is used; without either, one box is computed at once to find the shape.
"""

VERSION = """
version
    A number or name that turns caching on for `f`. Change it when a file or an installed package
    that `f` uses changes; changes to your own code and variables are noticed without that. By
    default, `f` is cached only if it declares a version.
"""

NEEDS = """
needs
    The product or products, such as "snapshot" or "subfind", without which a box is a gap. By
    default, those that `f` declares. Failing that, if the boxes differ in their products and no
    `template` is given, `f` is tried on one box to see which it reads.
"""
