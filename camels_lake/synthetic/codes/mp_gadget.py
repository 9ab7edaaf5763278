"""Astrid's snapshots, as MP-Gadget's converter writes them: in Gadget's units, with TNG's names."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from camels_lake.synthetic.codes.gadget import basic_header, write_single_file
from camels_lake.synthetic.codes.simulation_code import (
    OutputHeader,
    Populations,
    SimulationCode,
    dark_matter_masses,
    first_nine_elements,
)
from camels_lake.synthetic.model.astrophysics import Fate
from camels_lake.synthetic.model.baryons import element_fractions
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.matter import NBODY_FIELDS, FieldMakers

_GENERATION = np.uint64(2**56)  # A star's ID is that of its gas plus this, too much for a float.


def _write_snapshot(
    paths: Sequence[Path], header: OutputHeader, populations: Populations, fields: Collection[str]
) -> None:
    """Write a snapshot to the one path in `paths`. Every header attribute is an array."""
    values = basic_header(header, populations) | {"OmegaBaryon": header.cosmology.omega_baryon}
    attributes = {name: np.array(value, ndmin=1) for name, value in values.items()}
    write_single_file(paths[0], attributes, populations, fields)


def _baryon_ids(galaxies: GalaxyModel, sites: np.ndarray) -> np.ndarray:
    """Return the IDs of the baryon particles at these sites."""
    ids = sites.astype(np.uint64) + np.uint64(galaxies.epoch.lattice.site_count + 1)
    return np.where(galaxies.fate[sites] == Fate.STAR, ids + _GENERATION, ids)


_BARYON_FIELDS: FieldMakers = {
    **NBODY_FIELDS,
    "ParticleIDs": lambda block: _baryon_ids(block.galaxies, block.sites),
    "Masses": lambda block: block.mass,
}
_METAL_FIELDS: FieldMakers = {
    "GFM_Metallicity": lambda block: block.metallicity,
    "GFM_Metals": lambda block: first_nine_elements(element_fractions(block.metallicity)),
}

MP_GADGET = SimulationCode(
    {
        0: {
            **_BARYON_FIELDS,
            **_METAL_FIELDS,
            "Density": lambda gas: gas.density,
            "InternalEnergy": lambda gas: gas.internal_energy,
            "ElectronAbundance": lambda gas: gas.electron_abundance,
            "NeutralHydrogenAbundance": lambda gas: gas.neutral_fraction,
            "StarFormationRate": lambda gas: gas.star_formation_rate(),
            "SmoothingLength": lambda gas: 3 * gas.cell_size,
        },
        1: {**NBODY_FIELDS, "Masses": dark_matter_masses},
        4: {
            **_BARYON_FIELDS,
            **_METAL_FIELDS,
            "GFM_StellarFormationTime": lambda stars: stars.birth_scale_factor,
        },
        5: {
            **_BARYON_FIELDS,
            "BH_Mass": lambda holes: holes.hole_mass,
            "BH_Mdot": lambda holes: holes.accretion_rate(),
        },
    },
    _write_snapshot,
    required_fields=("Coordinates", "Masses"),
    baryon_ids=_baryon_ids,
    catalog_elements=first_nine_elements,
    sfr_columns=(
        *("a", "expected", "rate", "rate", "formed"),
        *("step", "star-forming particles", "new stars"),
    ),
)
