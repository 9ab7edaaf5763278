"""A snapshot as the model sees it: for each particle type, its rows and how to make them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from camels_lake.resources import thread_map
from camels_lake.synthetic.baryons import BLACK_HOLES, STARS, Baryons, BlackHoles, Stars
from camels_lake.synthetic.epoch import Epoch
from camels_lake.synthetic.galaxies import Galaxies
from camels_lake.synthetic.gas import GAS, Gas
from camels_lake.synthetic.lattice import blocks
from camels_lake.synthetic.matter import DARK_MATTER, NBODY, TRACERS, Fields, Matter
from camels_lake.synthetic.physics import Fate

PARTICLE_TYPES = 6
FIELDS = tuple({**GAS, **STARS, **BLACK_HOLES, **TRACERS})


@dataclass(frozen=True)
class Population:
    """The particles of one type. `mass` is that of each, or 0 where they have their own."""

    sites: np.ndarray
    particles: Callable[[np.ndarray], Matter]
    fields: Fields
    mass: float = 0.0

    def columns(self, sites: np.ndarray, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """Those of the `wanted` fields that this type has, for some of its sites."""
        particles = self.particles(sites)
        return {name: make(particles) for name, make in self.fields.items() if name in wanted}


def nbody_population(epoch: Epoch) -> Population:
    return Population(epoch.lattice.curve, partial(Matter, epoch), NBODY, epoch.lattice.site_mass)


def hydro_populations(galaxies: Galaxies, *, tracers: bool) -> dict[int, Population]:
    """By particle type, in group order. Their masses add up to that of the box."""
    epoch, lattice = galaxies.epoch, galaxies.epoch.lattice
    gas = galaxies.baryon_sites(Fate.DIFFUSE, Fate.STAR_FORMING)
    stars = galaxies.baryon_sites(Fate.WIND, Fate.STAR)
    holes = galaxies.baryon_sites(Fate.BLACK_HOLE, Fate.BLACK_HOLE)

    def mass_of(sites: np.ndarray) -> float:
        return sum(thread_map(lambda block: Baryons(galaxies, block).mass.sum(), blocks(sites)))

    # Thin gas makes up the sum, so that the star-formation rate does not depend on the rest.
    is_cold, particle_mass = galaxies.fate[gas] == Fate.STAR_FORMING, galaxies.physics.particle_mass
    left = particle_mass * lattice.count - sum(map(mass_of, (gas[is_cold], stars, holes)))
    dark_mass = lattice.site_mass - particle_mass
    populations = {
        0: Population(gas, partial(Gas, galaxies, mass_scale=left / mass_of(gas[~is_cold])), GAS),
        1: Population(galaxies.dark_matter_sites(), partial(Matter, epoch), DARK_MATTER, dark_mass),
        4: Population(stars, partial(Stars, galaxies), STARS),
        5: Population(holes, partial(BlackHoles, galaxies), BLACK_HOLES),
    }
    if tracers:
        # As in IllustrisTNG, the mass table lists the gas that a tracer stands for.
        tracer = partial(Matter, epoch)
        populations[3] = Population(lattice.curve, tracer, TRACERS, particle_mass)
    return populations
