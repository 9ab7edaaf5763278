"""Describe each particle type of a snapshot: which sites it has, and how to compute its fields."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.model.astrophysics import Fate
from camels_lake.synthetic.model.baryons import (
    BLACK_HOLE_FIELDS,
    STAR_FIELDS,
    BaryonParticles,
    BlackHoleParticles,
    StarParticles,
)
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.gas import GAS_FIELDS, GasParticles
from camels_lake.synthetic.model.lattice import split_into_blocks
from camels_lake.synthetic.model.matter import (
    DARK_MATTER_FIELDS,
    NBODY_FIELDS,
    TRACER_FIELDS,
    FieldMakers,
    MatterParticles,
)

PARTICLE_TYPE_COUNT = 6


@dataclass(frozen=True)
class ParticlePopulation:
    """The particles of one type in one snapshot.

    Attributes
    ----------
    sites
        The site of each particle, in the order of the files.
    make_particles
        The function that turns some of those sites into a block of particles.
    fields
        The function that computes each field from such a block.
    mass
        The mass of every particle in 1e10 Msun/h, or 0 if each has its own.
    """

    sites: np.ndarray
    make_particles: Callable[[np.ndarray], Any]
    fields: FieldMakers
    mass: float = 0.0

    def compute_columns(self, sites: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
        """Compute the fields in `names` that this particle type has, for some of its sites."""
        particles = self.make_particles(sites)
        return {name: compute(particles) for name, compute in self.fields.items() if name in names}


def nbody_population(epoch: Epoch) -> ParticlePopulation:
    """Return the dark matter of an N-body twin, which has all the mass, in Morton order."""
    return ParticlePopulation(
        epoch.lattice.morton_order,
        partial(MatterParticles, epoch),
        NBODY_FIELDS,
        epoch.lattice.site_mass,
    )


def hydro_populations(galaxies: GalaxyModel, *, tracers: bool) -> dict[int, ParticlePopulation]:
    """Return a hydro snapshot's particles by type number, in group order.

    The types are gas (0), dark matter (1), stars and winds (4) and black holes (5), whose masses
    sum to the box's. With `tracers` there is also type 3, in Morton order and not in that sum.
    """
    epoch, lattice = galaxies.epoch, galaxies.epoch.lattice
    gas = galaxies.baryon_sites(Fate.DIFFUSE, Fate.STAR_FORMING)
    stars = galaxies.baryon_sites(Fate.WIND, Fate.STAR)
    black_holes = galaxies.baryon_sites(Fate.BLACK_HOLE, Fate.BLACK_HOLE)

    def mass_of(sites: np.ndarray) -> float:
        """Return the total mass of the baryon particles at these sites, before any scaling."""
        return sum(
            thread_map(
                lambda block: BaryonParticles(galaxies, block).mass.sum(), split_into_blocks(sites)
            )
        )

    # Only the thin gas is scaled to give the right total, so the star-formation rate is unaffected.
    is_cold, particle_mass = galaxies.fate[gas] == Fate.STAR_FORMING, galaxies.physics.particle_mass
    thin_gas_mass = particle_mass * lattice.site_count - sum(
        map(mass_of, (gas[is_cold], stars, black_holes))
    )
    dark_mass = lattice.site_mass - particle_mass
    populations = {
        0: ParticlePopulation(
            gas,
            partial(GasParticles, galaxies, mass_scale=thin_gas_mass / mass_of(gas[~is_cold])),
            GAS_FIELDS,
        ),
        1: ParticlePopulation(
            galaxies.dark_matter_sites(),
            partial(MatterParticles, epoch),
            DARK_MATTER_FIELDS,
            dark_mass,
        ),
        4: ParticlePopulation(stars, partial(StarParticles, galaxies), STAR_FIELDS),
        5: ParticlePopulation(
            black_holes, partial(BlackHoleParticles, galaxies), BLACK_HOLE_FIELDS
        ),
    }
    if tracers:
        # As in IllustrisTNG, the mass table lists the gas that a tracer stands for.
        make_tracers = partial(MatterParticles, epoch)
        populations[3] = ParticlePopulation(
            lattice.morton_order, make_tracers, TRACER_FIELDS, particle_mass
        )
    return populations
