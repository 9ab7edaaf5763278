"""The parameters that the statistics of maps and grids share."""

from camels_lake.docstrings.statistics import MAP_OPTIONS

FIELD = """\
Maps or grids: one field of a lake's maps, grids or stamps, computed or published; any other
DataArray; a NumPy, memory-mapped, Dask or CuPy array; or the path of a .npy file.
"""

SIZE = """\
size
    The side of one map or grid, in comoving Mpc/h. A lake's results carry their own.
"""

NDIM = """\
ndim
    2 for maps or 3 for grids: the number of last axes that make one mesh. It is not needed for
    dimensions named u and v, or x, y and z, nor for a shape that only maps can have.
"""

SPECTRUM = """\
contrast
    Whether each mesh is divided by its own mean, to give the spectrum of its contrast. Pass False
    for a field that is already a contrast, a logarithm or a velocity. The spectrum then has the
    square of the field's units too.
periodic
    False tapers each mesh's edges with a Hann window, and corrects the power for that. True
    transforms the values as they are. By default, meshes whose labels show that they are not
    periodic are refused, and those without labels get a warning if their edges plainly differ.
window
    The mass-assignment window to divide out: "none", "ngp", "cic", "tsc" or "pcs", or a list with
    one for each field. By default it is "cic" for a lake's meshes of that kernel, and else "none".
"""

BIN_SCALES = """\
log
    Whether a number of bins is spaced evenly in the logarithm. By default it is if no value or
    limit is negative, and the positive ones span more than a factor of 30.
per_dex
    Whether to divide by the width of a bin in log10, rather than by its width in the field's units.
"""

PDF = f"""\
limits
    The lowest and the highest edge, if `bins` is a number. By default they span the finite
    values, which needs an array that is not lazy.
{BIN_SCALES}"""

OF_A_BOX = f"""\
field
    One name, as for `cl.stats.maps`: a named map such as "Mgas" or "T", or a particle field with a
    `weight`.
{MAP_OPTIONS}\
ndim
    2 for the box's maps, or 3 for its grid, which has no `slabs`, `axis` or `depth`.
published
    Whether to read the meshes of the CAMELS Multifield Dataset, in place of the particles.
    Options that those files cannot honour, such as another `kernel`, are then refused.
"""
