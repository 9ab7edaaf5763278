"""SIMBA's snapshots, as its version of Gizmo writes them.

The units are Gadget's. Gas with dust states its ionisation per hydrogen nucleus, and gas without
dust as mass fractions, in `ElectronAbundance`, `NeutralHydrogenAbundance` and the Grackle fields.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from camels_lake.synthetic.codes.gadget import basic_header, write_single_file
from camels_lake.synthetic.codes.simulation_code import (
    OutputHeader,
    Populations,
    SimulationCode,
    dark_matter_masses,
    single_precision_positions,
)
from camels_lake.synthetic.model.astrophysics import Fate
from camels_lake.synthetic.model.baryons import (
    HYDROGEN_FRACTION,
    BaryonParticles,
    element_fractions,
)
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.gas import GasParticles
from camels_lake.synthetic.model.matter import FieldMakers

_HELIUM_PER_HYDROGEN = (1 - HYDROGEN_FRACTION) / (4 * HYDROGEN_FRACTION)  # By number.
_DUST_PER_METAL = 0.3
# The shares of sulphur and of calcium in the metals that the model does not name.
_SULPHUR_SHARE, _CALCIUM_SHARE = 0.6, 0.08
# The shares of the diffuse gas, and of the stars, that have another particle's ID.
_COPYING_GAS_SHARE, _COPYING_STAR_SHARE = 0.01, 0.1


def _write_snapshot(
    paths: Sequence[Path], header: OutputHeader, populations: Populations, fields: Collection[str]
) -> None:
    """Write a snapshot to the one path in `paths`."""
    flags = {"Flag_Metals": 11, "Flag_StellarAge": 1, "Flag_IC_Info": 3}
    attributes = basic_header(header, populations) | {k: np.int32(v) for k, v in flags.items()}
    write_single_file(paths[0], attributes, populations, fields)


def _baryon_ids(galaxies: GalaxyModel, sites: np.ndarray) -> np.ndarray:
    """Return the 32-bit IDs of the baryon particles at these sites, some of which repeat.

    A few stars have the ID of a neighbour in their halo, and a few particles of the diffuse gas
    that of a distant member of a group.
    """
    halos, members = galaxies.epoch.halos, galaxies.membership.sites
    fate, draw = galaxies.fate[sites], galaxies.physics.draws(sites).uniform("copy")
    originals = sites.copy()
    stars = np.flatnonzero((fate == Fate.STAR) & (draw < _COPYING_STAR_SHARE))
    first = halos.first_member[halos.owner[sites[stars]]]
    originals[stars] = halos.members[first + halos.rank[sites[stars]] - 1]
    if len(members):
        gas = np.flatnonzero((fate == Fate.DIFFUSE) & (draw < _COPYING_GAS_SHARE))
        originals[gas] = members[(draw[gas] / _COPYING_GAS_SHARE * len(members)).astype(int)]
    return originals.astype(np.uint32) + np.uint32(galaxies.epoch.lattice.site_count + 1)


def _eleven_elements(fractions: np.ndarray) -> np.ndarray:
    """Return H, He, C, N, O, Ne, Mg, Si, S, Ca and Fe from the model's ten element fractions."""
    iron, others = fractions[:, 8], fractions[:, 9]
    return np.column_stack(
        [fractions[:, :8], _SULPHUR_SHARE * others, _CALCIUM_SHARE * others, iron]
    )


def _metallicity_columns(block: BaryonParticles) -> np.ndarray:
    """Return `Metallicity`, which has the total of all metals where hydrogen would be."""
    columns = _eleven_elements(element_fractions(block.metallicity))
    columns[:, 0] = block.metallicity
    return columns


def _has_dust(gas: GasParticles) -> np.ndarray:
    """Return whether each particle carries dust, which only enriched gas in groups does."""
    return (gas.fate >= Fate.HOT) & (gas.metallicity > 0)


def _hydrogen(gas: GasParticles) -> np.ndarray:
    """Return the sum of HI and HII: 1 in gas with dust, or else hydrogen's share of the mass."""
    return np.where(_has_dust(gas), 1, HYDROGEN_FRACTION * (1 - gas.metallicity))


def _helium(gas: GasParticles) -> np.ndarray:
    """Return the sum of HeI, HeII and HeIII: per hydrogen nucleus with dust, or else by mass."""
    return np.where(_has_dust(gas), _HELIUM_PER_HYDROGEN, 1 - HYDROGEN_FRACTION)


_COMMON_FIELDS: FieldMakers = {
    "Coordinates": single_precision_positions,
    "Velocities": lambda block: block.velocity,
    "Potential": lambda block: block.potential(),
}
_BARYON_FIELDS: FieldMakers = {
    **_COMMON_FIELDS,
    "ParticleIDs": lambda block: _baryon_ids(block.galaxies, block.sites),
    "Masses": lambda block: block.mass,
}
_GAS_FIELDS: FieldMakers = {
    **_BARYON_FIELDS,
    "Density": lambda gas: gas.density,
    "InternalEnergy": lambda gas: gas.internal_energy,
    "SmoothingLength": lambda gas: 2.5 * gas.cell_size,
    "StarFormationRate": lambda gas: gas.star_formation_rate(),
    "Metallicity": _metallicity_columns,
    "Dust_Masses": lambda gas: _DUST_PER_METAL * _has_dust(gas) * gas.metallicity * gas.mass,
    "ElectronAbundance": lambda gas: _hydrogen(gas) * gas.electron_abundance,
    "NeutralHydrogenAbundance": lambda gas: _hydrogen(gas) * gas.neutral_fraction,
    "GrackleHI": lambda gas: _hydrogen(gas) * gas.neutral_fraction,
    "GrackleHII": lambda gas: _hydrogen(gas) * (1 - gas.neutral_fraction),
    "GrackleHM": lambda gas: np.zeros(len(gas.sites)),
    # In the model, each of helium's two electrons is as likely to be bound as hydrogen's.
    "GrackleHeI": lambda gas: _helium(gas) * gas.neutral_fraction**2,
    "GrackleHeII": lambda gas: _helium(gas) * 2 * gas.neutral_fraction * (1 - gas.neutral_fraction),
    "GrackleHeIII": lambda gas: _helium(gas) * (1 - gas.neutral_fraction) ** 2,
}

GIZMO = SimulationCode(
    {
        0: _GAS_FIELDS,
        1: {
            **_COMMON_FIELDS,
            "ParticleIDs": lambda block: block.particle_ids(0).astype(np.uint32),
            "Masses": dark_matter_masses,
        },
        4: {
            **_BARYON_FIELDS,
            "Metallicity": _metallicity_columns,
            "StellarFormationTime": lambda stars: stars.birth_scale_factor,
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
    catalog_elements=_eleven_elements,
    sfr_columns=("a", "expected", "rate", "rate", "formed"),
)
