"""A snapshot as the model sees it: for each particle type, its rows and how to make them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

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
ALL_FIELDS = tuple({**GAS_FIELDS, **STAR_FIELDS, **BLACK_HOLE_FIELDS, **TRACER_FIELDS})


@dataclass(frozen=True)
class ParticlePopulation:
    """The particles of one type. `mass` is that of each, or 0 where they have their own."""

    sites: np.ndarray
    make_particles: Callable[[np.ndarray], MatterParticles]
    fields: FieldMakers
    mass: float = 0.0

    def compute_columns(self, sites: np.ndarray, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """Those of the `wanted` fields that this type has, for some of its sites."""
        particles = self.make_particles(sites)
        return {name: make(particles) for name, make in self.fields.items() if name in wanted}


def nbody_population(epoch: Epoch) -> ParticlePopulation:
    return ParticlePopulation(
        epoch.lattice.morton_order,
        partial(MatterParticles, epoch),
        NBODY_FIELDS,
        epoch.lattice.site_mass,
    )


def hydro_populations(galaxies: GalaxyModel, *, tracers: bool) -> dict[int, ParticlePopulation]:
    """By particle type, in group order. Their masses add up to that of the box."""
    epoch, lattice = galaxies.epoch, galaxies.epoch.lattice
    gas = galaxies.baryon_sites(Fate.DIFFUSE, Fate.STAR_FORMING)
    stars = galaxies.baryon_sites(Fate.WIND, Fate.STAR)
    holes = galaxies.baryon_sites(Fate.BLACK_HOLE, Fate.BLACK_HOLE)

    def mass_of(sites: np.ndarray) -> float:
        return sum(
            thread_map(
                lambda block: BaryonParticles(galaxies, block).mass.sum(), split_into_blocks(sites)
            )
        )

    # Thin gas makes up the sum, so that the star-formation rate does not depend on the rest.
    is_cold, particle_mass = galaxies.fate[gas] == Fate.STAR_FORMING, galaxies.physics.particle_mass
    left = particle_mass * lattice.site_count - sum(map(mass_of, (gas[is_cold], stars, holes)))
    dark_mass = lattice.site_mass - particle_mass
    populations = {
        0: ParticlePopulation(
            gas,
            partial(GasParticles, galaxies, mass_scale=left / mass_of(gas[~is_cold])),
            GAS_FIELDS,
        ),
        1: ParticlePopulation(
            galaxies.dark_matter_sites(),
            partial(MatterParticles, epoch),
            DARK_MATTER_FIELDS,
            dark_mass,
        ),
        4: ParticlePopulation(stars, partial(StarParticles, galaxies), STAR_FIELDS),
        5: ParticlePopulation(holes, partial(BlackHoleParticles, galaxies), BLACK_HOLE_FIELDS),
    }
    if tracers:
        # As in IllustrisTNG, the mass table lists the gas that a tracer stands for.
        tracer = partial(MatterParticles, epoch)
        populations[3] = ParticlePopulation(
            lattice.morton_order, tracer, TRACER_FIELDS, particle_mass
        )
    return populations
