"""Parameters that the statistics along rays share."""

from camels_lake.docstrings.statistics import HALO_CHOICE

RAYS = f"""\
{HALO_CHOICE}\
positions
    The rays' positions as an (n, 2) array in comoving Mpc/h, in the image axes of maps: (y, z)
    along x, (z, x) along y, and (x, y) along z. A flat list is read in pairs. By default the rays
    are random.
count
    The number of random rays, 1,000 by default. With `impact`, it is the number in each ring around
    each halo, 8 by default.
axis
    The direction of the rays: "x", "y" or "z".
seed
    The seed of random rays, which are the same in every box, or of the angles of rays about halos.
impact
    One or more rising impact parameters, at which rings of evenly spaced rays surround each chosen
    halo. They are in comoving Mpc/h, unless `scale` is given.
scale
    The unit of `impact`: a length of the catalog, such as "Group_R_Crit200".
"""

KERNEL = """\
kernel
    How gas fills space. The default is the code's own: "voronoi" for Arepo, which gives each point
    to the nearest cell, "amr" for the cubes of Ramses, and otherwise its SPH kernel. Those are
    "cubic", "quartic", "quintic", "wendland_c2", "wendland_c4" and "wendland_c6". "top_hat" spreads
    each cell over a sphere whose radius is the cube root of its volume, as fake_spectra does.
"""
