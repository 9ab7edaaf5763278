"""The density of atomic hydrogen, which columns and Lyman-alpha spectra share."""

from functools import partial

import numpy as np

from camels_lake.box import Box, ParticleField
from camels_lake.box.physics import HYDROGEN, atomic_hydrogen_mass
from camels_lake.errors import MissingDataError, NotIngestedError


def open_neutral_density(box: Box, needed_for: tuple[str, ...]) -> ParticleField:
    """Open the comoving mass density of neutral hydrogen, with the share that each cell stores."""
    field = partial(box.species("gas").field, units="comoving", needed_for=needed_for)
    return ParticleField.computed(
        lambda total, neutral: HYDROGEN * total.astype(float) * neutral,
        [field("Density"), field("NeutralHydrogenAbundance")],
        {},
    )


def open_atomic_density(box: Box, needed_for: tuple[str, ...]) -> ParticleField:
    """Open `HIMass` per comoving volume. A simulation without metals forms no molecules."""
    gas = box.species("gas")
    if not gas.marks_star_formation:
        return open_neutral_density(box, needed_for)
    field = partial(gas.field, units="comoving", needed_for=needed_for)
    try:
        mass = field("HIMass")
    except NotIngestedError:
        raise
    except MissingDataError:
        names = "Masses", "Density", "NeutralHydrogenAbundance", "StarFormationRate"
        mass = ParticleField.computed(
            lambda m, density, neutral, rate: atomic_hydrogen_mass(
                m, density, neutral, rate, np.zeros_like(m), box.a, box.h
            ),
            list(map(field, names)),
            {},
        )
    return ParticleField.computed(partial(np.divide, dtype=float), [mass, field("Volume")], {})
