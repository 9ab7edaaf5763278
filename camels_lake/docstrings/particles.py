"""Parameters of the calls that read particles."""

SPECIES = """
species
    One of "gas", "dm", "stars" (without winds), "wind", "bh" and "tracers"; or a particle type,
    such as "PartType2", which is the coarse matter of a zoom.
"""

FIELDS = """
fields
    The name of a field, or a list of names. By default, all that were ingested. A name may be
    a derived field, such as "Temperature"; a component, such as "Velocities[2]"; or "GroupID",
    "SubhaloID" or a Subfind field, which describe each particle's halo or subhalo.
"""

UNITS = """
units
    The unit system: "comoving" (comoving Mpc/h, Msun/h, peculiar km/s), "physical" (Mpc, Msun,
    peculiar km/s) or "code" (the stored values, bit for bit).
"""

RECENTER = """
recenter
    Whether to give a cutout's positions relative to its centre, as nearest periodic images in
    float64.
"""

BY_ID = """
ids
    The `ParticleIDs` to read, or the `TracerID` of tracers, in place of a cutout. Rows then come in
    this order, with the coordinates `particle_id`, `particle_type` and `copies`. The species may
    then be "baryons", which finds gas that has become a star, a wind or a black hole. With
    `recenter`, one of `center=`, `halo=` and `subhalo=` gives the centre.
missing
    What to do about an ID that no particle of the species has. "raise" makes it an error, "nan"
    gives a row of NaN (-1 for 64-bit integers), and "drop" leaves it out.
duplicates
    What to do about an ID that several particles have, as in SIMBA. "raise" makes it an error,
    "nan" gives a row of NaN, and "all" gives a row for each of them.
"""

REGION = """
**region
    Options that choose a cutout; without them, the whole box is read. `halo=` or `subhalo=`,
    an ID in the Subfind catalog, alone gives that object's members. With `radius=` or `width=`,
    either of them or `center=` (x, y and z) gives all particles in a periodic sphere or cuboid.
    Lengths are in `units`, and `width` is one full side or three. Around a halo, a size may be
    a multiple of a length in the catalog, such as "2 * Group_R_Crit200". In a zoom, the ID
    "target" stands for the target halo, or for its central subhalo.
"""

REGIONS = """
**regions
    The options of `Box.particles` that choose a cutout, with many values. `center=` is over
    (cutout, xyz), and `halo=` or `subhalo=` is a list of IDs or a result of `Box.catalog`.
    `radius=` is broadcast to (cutout,), and `width=` to (cutout, xyz). Lengths are in `units`.
"""
