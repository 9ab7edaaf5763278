"""Swift-EAGLE's snapshots, as SWIFT writes them: in Mpc and 1e10 Msun without h, cell by cell.

Every numeric attribute is an array, and each dataset states its own units and power of a.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from camels_lake.synthetic.codes.simulation_code import (
    OutputHeader,
    Populations,
    SimulationCode,
    compute_columns,
    dark_matter_masses,
    first_nine_elements,
)
from camels_lake.synthetic.model.astrophysics import Fate
from camels_lake.synthetic.model.baryons import element_fractions
from camels_lake.synthetic.model.cosmology import MPC
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.gas import GasParticles
from camels_lake.synthetic.model.matter import FieldMakers, MatterParticles

# The units in cgs, by their symbols. That of time is 1 Mpc over 1 km/s.
_UNITS = {"U_M": 1.98841e43, "U_L": 3.08567758e24, "U_t": 3.08567758e19, "U_T": 1.0, "U_I": 1.0}
_UNIT_NAMES = {
    "U_M": "mass",
    "U_L": "length",
    "U_t": "time",
    "U_T": "temperature",
    "U_I": "current",
}
_YEARS_PER_TIME_UNIT = _UNITS["U_t"] / 3.15576e7

# The powers of a and of the units of mass, length, time and temperature, and the fields with them.
_FIELDS_BY_SCALING = {
    (1, 0, 1, 0, 0): "Coordinates SmoothingLengths",
    (0, 0, 1, -1, 0): "Velocities",
    (0, 1, 0, 0, 0): "Masses InitialMasses DynamicalMasses SubgridMasses",
    (0, 1, 0, -1, 0): "StarFormationRates AccretionRates",
    (-1, 0, 2, -2, 0): "Potentials",
    (-2, 0, 2, -2, 0): "InternalEnergies",
    (-3, 1, -3, 0, 0): "Densities",
    (-5, 1, -1, -2, 0): "Pressures",
    (0, 0, 0, 0, 1): "Temperatures",
}
_SCALINGS = {name: key for key, names in _FIELDS_BY_SCALING.items() for name in names.split()}
_STORED_AS_PHYSICAL = ("ParticleIDs", "BirthScaleFactors")

_TYPE_COUNT = 7
_LINK_NAMES = {0: "GasParticles", 1: "DMParticles", 4: "StarsParticles", 5: "BHParticles"}
_ELEMENTS = [
    "Hydrogen",
    "Helium",
    "Carbon",
    "Nitrogen",
    "Oxygen",
    "Neon",
    "Magnesium",
    "Silicon",
    "Iron",
]
_NO_GROUP = 2147483647
_CHUNK_ROWS = 2**20
_PARTICLES_PER_CELL_SIDE = 16


def _write_snapshot(
    paths: Sequence[Path], header: OutputHeader, populations: Populations, fields: Collection[str]
) -> None:
    """Write a snapshot to the one path in `paths`, sorting each particle type by cell."""
    box_size = header.box_size / (MPC * header.cosmology.h)
    counts = np.zeros(_TYPE_COUNT, np.int64)
    counts[list(populations)] = [len(population.sites) for population in populations.values()]
    side = max(round(counts[1] ** (1 / 3)) // _PARTICLES_PER_CELL_SIDE, 3)
    with h5py.File(paths[0], "w", locking=False) as file:
        for name, attributes in _metadata(header, box_size, counts, side).items():
            _set_attributes(file.require_group(name), attributes)
        file["Cells/Centres"] = (np.indices((side,) * 3).reshape(3, -1).T + 0.5) * box_size / side
        for name in ("ElementMassFractions", "SmoothedElementMassFractions"):
            file[f"SubgridScheme/NamedColumns/{name}"] = np.array(_ELEMENTS, "S32")
        for particle_type, population in populations.items():
            if not (columns := compute_columns(population, population.sites, fields)):
                continue
            group = file.create_group(f"PartType{particle_type}")
            file[_LINK_NAMES[particle_type]] = h5py.SoftLink(group.name)
            count = counts[particle_type]
            totals = {"NumberOfParticles": count, "TotalNumberOfParticles": count}
            _set_attributes(group, totals | {"NumberOfFields": np.int32(len(columns))})
            order = _write_cells(file["Cells"], particle_type, columns["Coordinates"], box_size)
            for name in list(columns):
                _write_dataset(group, name, columns.pop(name)[order], header.a)


def _metadata(
    header: OutputHeader, box_size: float, counts: np.ndarray, side: int
) -> dict[str, Mapping[str, Any]]:
    """Return the attributes of each group that holds no particles, for `side` cubed cells."""
    cosmology = header.cosmology
    age = cosmology.age(np.array(header.a)) / _YEARS_PER_TIME_UNIT
    time = {"Redshift": header.redshift, "Scale-factor": header.a}
    units = {f"Unit {_UNIT_NAMES[unit]} in cgs ({unit})": value for unit, value in _UNITS.items()}
    return {
        "Header": {
            **time,
            "Time": age,
            "Code": "SWIFT",
            "RunName": "synthetic",
            "OutputType": "FullVolume",
            "BoxSize": [box_size] * 3,
            "Dimension": np.int32(3),
            "NumFilesPerSnapshot": np.int32(1),
            "ThisFile": np.int32(0),
            "NumPartTypes": np.int32(_TYPE_COUNT),
            "NumPart_ThisFile": counts,
            "NumPart_Total": (counts % 2**32).astype(np.uint32),
            "NumPart_Total_HighWord": (counts // 2**32).astype(np.uint32),
            "MassTable": np.zeros(_TYPE_COUNT),
            "Synthetic": np.int32(1),
        },
        "Cosmology": {
            **time,
            "Cosmological run": np.int32(1),
            "h": cosmology.h,
            "H0 [internal units]": 100 * cosmology.h,
            "Universe age [internal units]": age,
            "Omega_m": cosmology.omega_matter,
            "Omega_b": cosmology.omega_baryon,
            "Omega_cdm": cosmology.omega_matter - cosmology.omega_baryon,
            "Omega_lambda": 1 - cosmology.omega_matter,
            **dict.fromkeys(("Omega_k", "Omega_r", "T_CMB_0 [K]", "w_a"), 0.0),
            "w_0": -1.0,
        },
        "Units": units,
        "InternalCodeUnits": units,
        "Code": {"Code": "SWIFT", "Code Version": "synthetic"},
        "HydroScheme": {"Adiabatic index": np.float32(5 / 3), "Kernel function": "Wendland C2"},
        "SubgridScheme": {"Chemistry Model": "EAGLE"},
        "Cells/Meta-data": {
            "dimension": np.full(3, side, np.int32),
            "nr_cells": np.int32(side**3),
            "size": [box_size / side] * 3,
        },
    }


def _set_attributes(target: h5py.HLObject, attributes: Mapping[str, Any]) -> None:
    """Store strings as bytes, and numbers as arrays even if they are single."""
    for name, value in attributes.items():
        target.attrs[name] = np.bytes_(value) if isinstance(value, str) else np.atleast_1d(value)


def _write_cells(
    cells: h5py.Group, particle_type: int, positions: np.ndarray, box_size: float
) -> np.ndarray:
    """Write where each cell's particles of one type lie in the file, and return their order."""
    shape = cells["Meta-data"].attrs["dimension"]
    indices = (positions * (shape[0] / box_size)).astype(np.int32)
    cell = np.ravel_multi_index(tuple(indices.T), shape, mode="clip")
    counts = np.bincount(cell, minlength=math.prod(shape))
    name = f"PartType{particle_type}"
    cells[f"Counts/{name}"] = counts
    cells[f"OffsetsInFile/{name}"] = np.cumsum(counts) - counts
    cells[f"Files/{name}"] = np.zeros(len(counts), np.int32)
    return np.argsort(cell, kind="stable")


def _write_dataset(group: h5py.Group, name: str, column: np.ndarray, a: float) -> None:
    """Write a column with SWIFT's lossless filters and its unit attributes."""
    dataset = group.create_dataset(
        name,
        data=column,
        chunks=(min(len(column), _CHUNK_ROWS), *column.shape[1:]),
        shuffle=True,
        compression=4,
        fletcher32=True,
    )
    a_power, *unit_powers = _SCALINGS.get(name, (0, 0, 0, 0, 0))
    powers = dict(zip(_UNITS, [*unit_powers, 0], strict=True))
    to_cgs = math.prod(_UNITS[unit] ** power for unit, power in powers.items())
    exponents = {"a-scale": a_power, "h-scale": 0, **powers}
    factors = [f"{symbol}^{power}" for symbol, power in {"a": a_power, **powers}.items() if power]
    attributes = {
        **{f"{symbol} exponent": np.float32(power) for symbol, power in exponents.items()},
        "Conversion factor to CGS (not including cosmological corrections)": to_cgs,
        "Conversion factor to physical CGS (including cosmological corrections)": (
            to_cgs * a**a_power
        ),
        "Expression for physical CGS units": " ".join(factors),
        "Description": f"Synthetic {name}",
        "Lossy compression filter": "None",
        "Value stored as physical": np.uint8(name in _STORED_AS_PHYSICAL),
        "Property can be converted to comoving": np.uint8(name not in _STORED_AS_PHYSICAL),
    }
    _set_attributes(dataset, attributes)


def _in_mpc(block: MatterParticles, lengths: np.ndarray) -> np.ndarray:
    """Convert lengths from the model's kpc/h to Mpc."""
    return lengths / (MPC * block.epoch.cosmology.h)


def _without_h(block: MatterParticles, masses: np.ndarray) -> np.ndarray:
    """Convert masses from the model's 1e10 Msun/h to 1e10 Msun."""
    return masses / block.epoch.cosmology.h


def _densities(gas: GasParticles) -> np.ndarray:
    """Return the comoving densities in 1e10 Msun per cubic Mpc."""
    return gas.density * gas.epoch.cosmology.h**2 * MPC**3


def _internal_energies(gas: GasParticles) -> np.ndarray:
    """Return the comoving thermal energies per unit mass, which are a^2 times the physical ones."""
    return gas.internal_energy * gas.epoch.a**2


def _star_formation_rates(gas: GasParticles) -> np.ndarray:
    """Return the rates, or for gas that once formed stars minus the scale factor of that time."""
    rates = gas.star_formation_rate() * _YEARS_PER_TIME_UNIT / 1e10
    stopped_at = gas.epoch.a * gas.draws.uniform("quenched", 0.5, 1)
    return np.where(gas.fate == Fate.EJECTED, -stopped_at, rates)


def _own_group_ids(block: MatterParticles) -> np.ndarray:
    """Return the groups of SWIFT's own FoF finder, whose numbers are not Subfind's rows."""
    return block.combine(block.epoch.central[block.halo] + 1, _NO_GROUP).astype(np.int64)


def _baryon_ids(galaxies: GalaxyModel, sites: np.ndarray) -> np.ndarray:
    """Return the IDs of the baryon particles at these sites."""
    return MatterParticles(galaxies.epoch, sites).particle_ids(1)


_COMMON_FIELDS: FieldMakers = {
    "Coordinates": lambda block: _in_mpc(block, block.wrap(block.position)),
    "Velocities": lambda block: block.velocity * block.epoch.a**0.5,
    "ParticleIDs": lambda block: block.particle_ids(1),
    "Potentials": lambda block: block.potential(),
    "FOFGroupIDs": _own_group_ids,
}
_GAS_AND_STAR_FIELDS: FieldMakers = {
    **_COMMON_FIELDS,
    "Masses": lambda block: _without_h(block, block.mass),
    **dict.fromkeys(
        ("MetalMassFractions", "SmoothedMetalMassFractions"), lambda block: block.metallicity
    ),
    **dict.fromkeys(
        ("ElementMassFractions", "SmoothedElementMassFractions"),
        lambda block: first_nine_elements(element_fractions(block.metallicity)),
    ),
}

SWIFT = SimulationCode(
    {
        0: {
            **_GAS_AND_STAR_FIELDS,
            "Densities": _densities,
            "InternalEnergies": _internal_energies,
            "Pressures": lambda gas: 2 / 3 * _densities(gas) * _internal_energies(gas),
            "Temperatures": lambda gas: gas.temperature,
            "SmoothingLengths": lambda gas: _in_mpc(gas, 1.2348 * gas.cell_size),
            "StarFormationRates": _star_formation_rates,
        },
        1: {
            **_COMMON_FIELDS,
            "ParticleIDs": lambda block: block.particle_ids(0),
            "Masses": lambda block: _without_h(block, dark_matter_masses(block)),
        },
        4: {
            **_GAS_AND_STAR_FIELDS,
            "InitialMasses": lambda stars: _without_h(stars, stars.initial_mass()),
            "BirthScaleFactors": lambda stars: stars.birth_scale_factor,
        },
        5: {
            **_COMMON_FIELDS,
            "DynamicalMasses": lambda holes: _without_h(holes, holes.mass),
            "SubgridMasses": lambda holes: _without_h(holes, holes.hole_mass),
            # The model's unit of time is 1 kpc over 1 km/s.
            "AccretionRates": lambda holes: holes.accretion_rate() * MPC,
        },
    },
    _write_snapshot,
    required_fields=("Coordinates", "Masses", "DynamicalMasses"),
    baryon_ids=_baryon_ids,
    catalog_elements=first_nine_elements,
)
