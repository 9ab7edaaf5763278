"""The toy model of structure and galaxy formation behind the synthetic archive.

Every site of a cubic lattice becomes one dark-matter particle and, in a hydro run, one baryon
particle. Each stage builds on the ones before it:

1. `lattice`: the initial density field.
2. `halos`: which sites each halo will ever contain, and when halos grow and merge.
3. `epoch`: the halos' masses, positions and velocities at one time.
4. `astrophysics` and `galaxies`: which baryons are gas, stars, winds or black holes.
5. `matter`, `baryons`, `gas` and `populations`: the fields of the particles.
6. `group_catalog` and `merger_trees`: what halo finders and tree codes would report.
7. `zoom`: the same box as the high-resolution region of a larger one.

Values are in code units unless stated otherwise: comoving kpc/h, 1e10 Msun/h and km/s.
"""
