"""Parameters and results that several statistics, and the `Lake` methods that run them, share."""

BOX = """\
box
    The run and output to compute, as `Lake.box` gives it. `Lake.apply` passes each box of a
    selection in turn, and takes the other parameters as keywords.
"""

_DEVICE = """\
device
    Where to compute. "auto" uses the GPU of a worker that has one, and otherwise the CPU. "cpu"
    always uses the CPU. "gpu" fails if there is no GPU.
"""

# Power spectra

PAINTED_SPECIES = """\
species
    The particles ("matter", "gas", "dm", "stars" or "bh") or the catalog ("halos", "subhalos" or
    "rockstar") whose density is measured. A list adds the dimension ``species``. A species
    without particles gives NaN.
"""

PAINTING = """\
window
    How a particle is assigned to the mesh: "ngp", "cic", "tsc" or "pcs". The window is always
    divided out of the spectrum.
interlaced
    Whether to average with a second mesh that is shifted by half a cell, which cancels most
    aliasing.
"""

PAINTED_WEIGHT = """\
weight
    What each particle carries: a field, or a product of fields such as
    ``"ElectronPressure*Volume"``. For a catalog, an expression of its fields. The spectrum is
    that of the weight's density over its mean density. By default particles carry their mass, and
    halos count equally. A density or pressure of the gas is refused unless it is multiplied by
    ``Volume`` or a mass, and so is a weight whose values mostly cancel.
"""

PAINTED_CUT = """\
where
    A condition that chooses the rows of a catalog, such as ``"SubhaloMass > 1e11"``, in comoving
    Mpc/h and Msun/h. It cannot be used with particles alone. By default all rows count.
redshift_space
    Whether to move particles along z by v_z / (a H), as a distant observer would infer.
"""

PAINTED_WIND_AND_DEVICE = f"""\
wind
    Whether wind particles count as stars, as they do in CAMELS. They always count as matter.
{_DEVICE}"""

POWER_SPECTRUM = f"""\
{PAINTED_SPECIES}\
mesh
    The number of mesh nodes along each side of the box. The default is twice the number of
    particles per side, or 256 if the spectrum involves only catalogs.
{PAINTING}\
remove_shot_noise
    Whether to subtract the coordinate ``shot_noise`` from the monopole.
{PAINTED_WEIGHT}\
cross
    A second species, which makes the result a cross spectrum.
cross_weight
    The weight of the second species, with the same meaning and default as `weight`.
{PAINTED_CUT}\
multipoles
    Whether to add the dimension ``ell`` = 0, 2, 4, with the multipoles about the z axis.
{PAINTED_WIND_AND_DEVICE}"""

# Maps, grids and stamps

MAP_FIELDS = """\
fields
    One name or several, all computed from one read of the particles. The named maps are:

    - "Mgas", "Mcdm", "Mstar", "Mtot", "HI": the mass of gas, dark matter, stars, all matter or
      atomic hydrogen per area, in (Msun/h)/(cMpc/h)^2.
    - "ne": the comoving electron density, integrated along the line of sight.
    - "T" in K, "P" (comoving pressure), "Z" (metal fraction), "B" in G, and the speeds "Vgas" and
      "Vcdm" in km/s: means weighted by mass.
    - "MgFe": the mass of magnesium over that of iron.
    - "y", "tau": the Compton y and the Thomson optical depth.
    - "kSZ": the kinetic SZ effect, as the relative change of the CMB's temperature. The line of
      sight points away from the observer, and gas that moves along it is negative. Not for grids.

    Any other name is a particle field of `species`, and needs a `weight`.
"""

WEIGHTING = """\
weight
    How to weight a particle field: another field, such as "Masses", for a weighted mean, or "sum"
    for a density. Named maps have their own weighting, and ignore this option.
species
    Whose particle fields are deposited: "gas" (the default), "dm", "stars", "bh" or "matter".
    Named maps have their own species, and ignore this option.
wind
    Whether wind particles count in "Mstar", as they do in CAMELS. They always count in "Mtot".
"""

MAP_KERNEL = """\
kernel
    The shape of a gas cell or dark-matter particle. "sphere", the default, is a uniform sphere
    that reaches the 32nd nearest neighbour. "spline" is the SPH cubic spline of the same radius,
    which is smoother and quicker in fine maps, but less accurate. "tracers" samples the sphere
    with the 1,000 points that the published maps used. With these three, stars and black holes
    are points. "cic" makes every particle one pixel wide, and needs no radii.
"""

_REGION = """\
center
    The centre (x, y, z) of a region, in comoving Mpc/h. The region wraps around the periodic box.
    The default is the centre of the box.
width
    The side of the region in comoving Mpc/h, at most that of the box, which is the default. It
    needs a `center`.
"""

MAP_OPTIONS = f"""\
pixels
    The number of pixels along each side. The default is one for each mean particle spacing.
slabs
    The number of slabs along each line of sight. By default they are about 5 comoving Mpc/h
    thick. A particle belongs wholly to the slab that contains its centre.
{MAP_KERNEL}\
axis
    The lines of sight: "x", "y", "z" or a list of them. The image axes (u, v) are (y, z) along x,
    (z, x) along y, and (x, y) along z.
{_REGION}\
depth
    The extent of the region along the line of sight, in comoving Mpc/h. The default is its width.
    It needs a `center`.
{WEIGHTING}{_DEVICE}"""

MAPS = MAP_FIELDS + MAP_OPTIONS

GRIDS = f"""\
fields
    One name or several, as for `cl.stats.maps`: a named map such as "Mgas" or "T", or a particle
    field with a `weight`. Sums are per volume, so masses are in (Msun/h)/(cMpc/h)^3.
pixels
    The number of voxels along each side. The default is one for each mean particle spacing.
kernel
    The shape of a gas cell or dark-matter particle. "sphere" is a uniform sphere that reaches the
    32nd nearest neighbour, and "spline" is the SPH cubic spline of the same radius. With these
    two, stars and black holes are points. "cic" makes every particle one voxel wide, and needs no
    radii.
{_REGION}{WEIGHTING}{_DEVICE}"""

# Pairs of halos

PAIR_OPTIONS = """\
kind
    The catalog: Subfind's "halos" or "subhalos", or "rockstar".
where
    A condition that chooses its rows, such as ``"SubhaloLenType[stars] >= 20"``, in comoving Mpc/h
    and Msun/h. By default all rows count.
top
    The number of those rows to keep in each box, which gives samples of equal number density.
by
    The field or expression whose largest values `top` keeps.
weight
    An expression of the catalog's fields. Each pair then counts as the product of its two weights.
    A weight whose values mostly cancel is refused. By default all rows count equally.
bins
    The edges of the bins in comoving Mpc/h, or the number of bins between `limits`. A bin includes
    its lower edge and not its upper one. The edges lie between 0 and half the side of the box.
limits
    The lowest and the highest edge in comoving Mpc/h, if `bins` is a number.
log
    Whether that number of bins is spaced evenly in the logarithm, and not linearly.
cross
    The catalog of a second sample, which makes the result a cross-correlation. It may be the same
    as `kind`, and a row that is in both samples is then not paired with itself.
cross_where
    The `where` of the second sample. By default all its rows count, whatever `where` is.
cross_top
    The `top` of the second sample.
cross_by
    The `by` of the second sample.
cross_weight
    The `weight` of the second sample.
redshift_space
    Whether to move objects along z by v_z / (a H), as a distant observer would infer.
"""

PAIR_MULTIPOLES = """\
multipoles
    Whether to add the dimension ``ell`` = 0, 2, 4, with the multipoles about the z axis.
"""

# Statistics in bins of a catalog's field

CATALOG_KIND = """\
kind
    The catalog: Subfind's "halos" or "subhalos", or "rockstar".
"""

BINNED_FIELD = """\
x
    What is binned: a field of the catalog, or an expression of its fields.
"""

BINNING = """\
where
    A condition that chooses the rows, such as ``"is_central"``. It replaces the default
    condition, if there is one. None chooses all rows.
bins
    The edges of the bins, or the number of bins between `limits`. A bin includes its lower edge,
    and the last bin its upper edge too.
limits
    The lowest and the highest edge, if `bins` is a number. Masses are in Msun/h by default.
log
    Whether a number of bins is spaced evenly in the logarithm of `x`, rather than in `x`.
reduced
    Whether to bin `x` / Omega0, with the run's own Omega0, as the CAMELS library does for halos.
centers
    Whether the bins are labelled with their "geometric" or "arithmetic" centres. None means
    geometric if `log` is true, and otherwise arithmetic.
units
    The units of the fields, the bins and `where`: "comoving" (Msun/h and comoving Mpc/h) or
    "physical" (Msun and Mpc).
"""

BINNED_OPTIONS = BOX + CATALOG_KIND + BINNED_FIELD + BINNING

PER_DEX = """\
per_dex
    Whether to divide by the width of a bin in log10(x), rather than by its width in `x`.
"""

SUMMARY = """\
summary
    How the values in a bin are summarised: "median", "mean", a percentile from 0 to 100, or a
    rising list of percentiles, which adds the dimension ``percentile``.
"""

RELATION_OPTIONS = f"""\
{BINNED_OPTIONS}{SUMMARY}\
y
    What is summarised: a field of the catalog, or an expression of its fields. Rows where it is
    NaN or plus infinity are left out.
"""

BIN_LABELS = """\
The bins' dimension is ``mass`` if `x` is a mass and ``x`` otherwise, or ``reduced_mass`` and
``reduced_x`` with `reduced`. Coordinates such as ``mass_low`` and ``mass_high`` are the edges.
"""

RELATION_VARIABLES = f"""\
``value`` is NaN in an empty bin, and ``counts`` is the number of rows in each bin.
{BIN_LABELS}"""

# Statistics with a row for each halo

HALO_CHOICE = """\
where
    A condition that chooses the halos of each box, such as ``"Group_M_Crit200 > 1e13"``, or
    ``"is_target"`` in a zoom. By default all halos are used.
top
    How many halos to keep in each box: those with the largest `by`.
by
    The field that ranks the halos for `top`.
kind
    Subfind's "halos" or "subhalos". The default is the kind of `catalog`, or else "halos".
catalog
    A result of `Lake.catalog` that lists the halos, in place of `where`, `top` and `by`. The
    result lines up with it row for row, so its boxes must all be selected, in the same order.
"""

HALO_ROWS = """\
Each row has the coordinates ``id``, ``M200c`` and ``R200c``, which for a subhalo are its host's
mass and radius. A halo for which a length of the catalog is zero gets NaN.
"""

APERTURE = """\
radius
    The radius around the halo's position, at most half the box: a number (in comoving Mpc/h by
    default), or a multiple of a length of the catalog, such as ``"2 * Group_R_Crit500"``.
depth
    The full length along `axis` of a cylinder, given like `radius`. By default the aperture is a
    sphere.
axis
    The axis of the cylinder: "x", "y" or "z".
members
    Whether to count only the halo's own particles, rather than all those in the aperture.
"""

# Beams, aperture photometry and stacks

BEAM = """\
beam
    The full width at half maximum of the Gaussian beam, in arcminutes.
"""

OBSERVED_Z = """\
observed_z
    The redshift at which to place the gas, keeping its physical sizes. The default is each box's
    own, which must then be at least 0.01. Distances follow each run's own cosmology.
"""

SKY_IMAGES = """\
images
    A result of `Lake.maps` or `cl.stats.stamps`, or one field of it, with its coordinates and
    attributes. The fields must be sums, such as "y", "kSZ" or "Mgas", and not means.
"""

IMAGE_BOX = """\
box
    The `Box` that gives the redshift and cosmology of images that were computed from it directly.
    By default they are those that a lake's result records, for a flat universe.
"""

FILTER = """\
radii
    The radii of the apertures in arcminutes, in rising order.
compensated
    Whether to subtract the ring from each radius to sqrt(2) times it, which has the disc's area.
    Anything uniform then gives zero.
"""

PHOTOMETRY = f"""\
fields
    One name or several: "kSZ" (the relative change of the CMB's temperature), "y", "tau", or any
    other named map that is a sum, such as "Mgas" or "Mtot".
{HALO_CHOICE}\
{FILTER}\
{BEAM}\
    With 0 there is no beam, and apertures that are smaller than the gas cells are noisy.
{OBSERVED_Z}\
depth
    The full length along the line of sight, centred on the halo: a number of comoving Mpc/h, or a
    multiple of a length of the catalog. The default is the side of the box.
rotation
    The line of sight, which points away from the observer: "x", "y" or "z"; the last row of a
    3 x 3 matrix, as for `cl.stats.stamps`; or "random", which gives each halo its own.
seed
    The seed of random lines of sight, which are those of `cl.stats.stamps`.
"""

STACK_BINS = """\
bins
    The edges of the bins, or their number. A bin includes its lower edge, and not its upper one.
limits
    The lowest and highest edge, for a number of bins.
log
    Whether a number of bins is spaced evenly in the logarithm, and centres are geometric.
v_rms
    The rms velocity along the line of sight, in km/s, to which the stack of "kSZ" is scaled. The
    default is that of each bin's own halos.
"""

STACK_VARIABLES = """\
A field is the mean over a bin's halos. "kSZ" is instead ``-v_rms * sum(kSZ * v) / sum(v**2)``,
where v is a halo's velocity away from the observer, so gas that moves with its halo gives a
positive ``tau * v_rms / c``. Each field has its jackknife error over halos, such as ``kSZ_error``.
``counts`` has the number of halos and, with "kSZ", ``v_rms`` the velocity used. NaN is skipped. An
empty bin is NaN, and so is the error of one halo.
"""

# Temperatures of subhalos

SUBHALO_GAS = """\
where
    A condition that chooses the subhalos, in Msun/h and comoving Mpc/h. By default all are used.
radius
    The radius around ``SubhaloPos``: a multiple of a length of the catalog, such as
    ``"2 * SubhaloHalfmassRadType[stars]"``, or a number of comoving Mpc/h. The default is the
    half-mass radius of all matter.
members
    Whether to count only the subhalo's own cells, rather than all gas in the sphere.
star_forming
    How to treat star-forming cells. "excluded" leaves them out. "stored" and "neutral" count them
    at their effective temperature.
"""
