"""What the synthetic archive needs to know of a simulation code, and what the codes share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from camels_lake.runtime.threads import thread_map
from camels_lake.synthetic.model.cosmology import LinearCosmology
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.lattice import BLOCK_ROWS, split_into_blocks
from camels_lake.synthetic.model.matter import FieldMakers, MatterParticles
from camels_lake.synthetic.model.populations import ParticlePopulation

Populations = Mapping[int, ParticlePopulation]  # A snapshot's particles by type number.


@dataclass(frozen=True)
class OutputHeader:
    """An output's scale factor, its cosmology, and the side of its box in comoving kpc/h."""

    a: float
    cosmology: LinearCosmology
    box_size: float

    @classmethod
    def of(cls, epoch: Epoch) -> "OutputHeader":
        """Return the header of the model's periodic box at `epoch`."""
        return cls(epoch.a, epoch.cosmology, epoch.lattice.box_size)

    @property
    def redshift(self) -> float:
        """The redshift, computed from the scale factor `a`."""
        return 1 / self.a - 1


@dataclass(frozen=True)
class SimulationCode:
    """The conventions of the code that ran a suite.

    Attributes
    ----------
    fields
        For each particle type, the function that computes each stored field from a block of the
        model's particles.
    write_snapshot
        The function that writes the named fields of some populations, one piece to each path.
    required_fields
        The fields that are written whichever others are asked for.
    baryon_ids
        The function that gives the IDs of the baryon particles at some sites. It is None if the
        snapshots are in group order, so that the catalogs list no IDs.
    catalog_elements
        The function that turns the model's ten element fractions into a catalog's columns.
    sfr_columns
        The columns of `sfr.txt`, or none if the code writes no such file.
    """

    fields: Mapping[int, FieldMakers]
    write_snapshot: Callable[[Sequence[Path], OutputHeader, Populations, Collection[str]], None]
    required_fields: tuple[str, ...]
    baryon_ids: Callable[[GalaxyModel, np.ndarray], np.ndarray] | None = None
    catalog_elements: Callable[[np.ndarray], np.ndarray] = np.asarray
    sfr_columns: tuple[str, ...] = ()

    @property
    def field_names(self) -> tuple[str, ...]:
        """The names of the stored fields of all particle types."""
        return tuple(dict.fromkeys(name for fields in self.fields.values() for name in fields))

    @property
    def is_in_group_order(self) -> bool:
        """Whether the snapshots list their particles group by group."""
        return self.baryon_ids is None

    def stored_populations(self, epoch: Epoch, populations: Populations) -> Populations:
        """Return the model's populations with this code's fields, in the order of its files."""
        stored = {}
        for particle_type, population in populations.items():
            sites = population.sites
            if not self.is_in_group_order:
                sites = _in_morton_order(epoch, sites)
            stored[particle_type] = replace(
                population, sites=sites, fields=self.fields[particle_type]
            )
        return stored


def compute_columns(
    population: ParticlePopulation, sites: np.ndarray, fields: Collection[str]
) -> dict[str, np.ndarray]:
    """Compute `fields` for these sites on all cores, leaving out those that the type lacks.

    Floats become float32, except that `Coordinates` keep their precision.
    """
    columns: dict[str, np.ndarray] = {}
    parts = thread_map(
        lambda block: population.compute_columns(block, fields), split_into_blocks(sites)
    )
    for index, part in enumerate(parts):
        for name, values in part.items():
            if index == 0:
                dtype = values.dtype if name == "Coordinates" else stored_dtype(values)
                columns[name] = np.empty((len(sites), *values.shape[1:]), dtype)
            columns[name][index * BLOCK_ROWS : (index + 1) * BLOCK_ROWS] = values
    return columns


def stored_dtype(column: np.ndarray) -> np.dtype:
    """Return float32 for a column of floats, or else the column's own dtype."""
    return np.dtype(np.float32) if column.dtype.kind == "f" else column.dtype


def single_precision_positions(block: MatterParticles) -> np.ndarray:
    """Return wrapped positions as float32, which may round to the side of the box."""
    return block.wrap(block.position).astype(np.float32)


def dark_matter_masses(block: MatterParticles) -> np.ndarray:
    """Return the mass of each dark-matter particle of a hydro run, in 1e10 Msun/h."""
    mass = block.epoch.lattice.site_mass * (1 - block.epoch.cosmology.baryon_fraction)
    return np.full(len(block.sites), mass)


def first_nine_elements(fractions: np.ndarray) -> np.ndarray:
    """Return H, He, C, N, O, Ne, Mg, Si and Fe from the model's ten element fractions."""
    return fractions[:, :9]


def _in_morton_order(epoch: Epoch, sites: np.ndarray) -> np.ndarray:
    """Return the same sites in the order of the lattice's Morton curve."""
    is_included = np.zeros(epoch.lattice.site_count, bool)
    is_included[sites] = True
    return epoch.lattice.morton_order[is_included[epoch.lattice.morton_order]]
