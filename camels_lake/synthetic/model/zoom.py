"""Turn the model's box into the high-resolution region of a zoom, inside a coarse parent box."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from camels_lake.synthetic.model.cosmology import MPC
from camels_lake.synthetic.model.epoch import GroupMembership
from camels_lake.synthetic.model.group_catalog import SyntheticCatalog
from camels_lake.synthetic.model.matter import FieldMakers, MatterParticles
from camels_lake.synthetic.model.populations import ParticlePopulation
from camels_lake.synthetic.model.random_draws import RandomDraws

PARENT_BOX_SIZE = 200 * MPC

_COARSE_TYPE = 2
_COARSE_SIDE = 8  # The coarse particles per side of the parent box.
_INTRUDER_MASS = 8  # The mass of a coarse particle in a group, in lattice sites.
_CONTAMINATION = 0.1  # The least share of a contaminated group's mass that is coarse.


class ZoomRegion:
    """The particles and the groups of `membership`, moved to the middle of the parent box.

    The target is the halo of the second longest group of an N-body run, so that a hydro run and its
    twin agree on it. It lies at the centre. The groups that precede it in the catalog are
    contaminated: each has coarse particles, of type 2, among its unbound members. Groups are moved
    whole, so none is cut at the region's edge. Lengths are in comoving kpc/h.
    """

    def __init__(self, membership: GroupMembership) -> None:
        """Choose the target, and give the groups before it their coarse particles."""
        self.membership = membership
        self.epoch = epoch = membership.epoch
        self.group_centres = epoch.position[membership.groups]
        longest = GroupMembership.for_nbody(epoch).groups[:2]
        target = longest[-1] if len(longest) else 0
        self.target_position = epoch.position[target]

        contaminated = membership.groups[: max(membership.group_row[target], 0)]
        site_counts = np.bincount(epoch.central, epoch.site_count)[contaminated]
        counts = np.ceil(_CONTAMINATION * site_counts / _INTRUDER_MASS).astype(np.int64)
        self.intruder_group = np.repeat(np.arange(len(contaminated)), counts)
        self.intruder_mass = _INTRUDER_MASS * epoch.lattice.site_mass
        self.first_coarse_id = np.uint64(3 * epoch.lattice.site_count + 1)

    def embed_particles(
        self, populations: Mapping[int, ParticlePopulation]
    ) -> dict[int, ParticlePopulation]:
        """Return the populations at their positions in the parent box, and the coarse matter."""
        embedded = {_COARSE_TYPE: self._coarse_population()}
        for particle_type, population in populations.items():
            fields = dict(population.fields)
            if "Coordinates" in fields:
                fields["Coordinates"] = lambda block: self._move_particles(block, block.position)
            if "BirthPos" in fields:
                fields["BirthPos"] = lambda block: self._move_particles(
                    block, block.birth_position()
                )
            embedded[particle_type] = replace(population, fields=fields)
        return embedded

    def embed_catalog(self, catalog: SyntheticCatalog) -> SyntheticCatalog:
        """Return the catalog with positions in the parent box, and with the coarse members."""
        if not catalog.groups:
            return catalog
        groups = {name: column.copy() for name, column in catalog.groups.items()}
        subhalos = dict(catalog.subhalos)
        for name in ("Pos", "CM"):
            groups[f"Group{name}"][:] = self._move(groups[f"Group{name}"], self.group_centres)
            if subhalos:
                centres = self.group_centres[subhalos["SubhaloGrNr"]]
                moved = self._move(subhalos[f"Subhalo{name}"], centres)
                subhalos[f"Subhalo{name}"] = moved.astype(np.float32)
        counts = np.bincount(self.intruder_group, minlength=len(self.group_centres))
        for name, added in {"GroupLen": counts, "GroupMass": counts * self.intruder_mass}.items():
            groups[f"{name}Type"][:, _COARSE_TYPE] = added
            groups[name] += groups[f"{name}Type"][:, _COARSE_TYPE]
        return replace(catalog, groups=groups, subhalos=subhalos)

    def with_coarse_ids(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the IDs of groups with these `lengths`, each followed by its coarse members'."""
        coarse_ids = self.first_coarse_id + np.arange(len(self.intruder_group), dtype=np.uint64)
        return np.insert(ids, np.cumsum(lengths)[self.intruder_group], coarse_ids)

    def _coarse_population(self) -> ParticlePopulation:
        """Return the coarse particles: those in groups, and then a lattice with the other mass."""
        epoch, group = self.epoch, self.intruder_group
        draws = RandomDraws(epoch.lattice.seed, np.arange(len(group)))
        centres = self.group_centres[group]
        offsets = 0.05 * epoch.lattice.spacing * draws.normal_vectors("intruder")
        cells = np.indices((_COARSE_SIDE,) * 3).reshape(3, -1).T
        grid = (cells + 0.5) * PARENT_BOX_SIZE / _COARSE_SIDE
        grid = grid[np.abs(grid - PARENT_BOX_SIZE / 2).max(axis=1) > epoch.lattice.box_size / 2]
        positions = np.vstack([self._move(centres + offsets, centres), grid])

        outer_mass = epoch.cosmology.mean_density * (PARENT_BOX_SIZE**3 - epoch.lattice.box_size**3)
        masses = np.full(len(positions), self.intruder_mass)
        masses[len(group) :] = (outer_mass - len(group) * self.intruder_mass) / len(grid)
        fields: FieldMakers = {
            "Coordinates": lambda rows: positions[rows],
            "Velocities": lambda rows: np.zeros((len(rows), 3)),
            "ParticleIDs": lambda rows: self.first_coarse_id + rows.astype(np.uint64),
            "Masses": lambda rows: masses[rows],
        }
        return ParticlePopulation(np.arange(len(positions)), np.asarray, fields)

    def _move_particles(self, block: MatterParticles, positions: np.ndarray) -> np.ndarray:
        """Return where `positions`, one for each particle of a block, lie in the parent box."""
        centres = self.epoch.position[self.epoch.central[block.halo]]
        return self._move(positions, block.combine(centres, block.position[block.outside]))

    def _move(self, positions: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Return positions in the parent box, each in the periodic image nearest to its anchor."""
        size = self.epoch.lattice.box_size
        steps = np.stack([anchors - self.target_position, positions - anchors])
        return PARENT_BOX_SIZE / 2 + ((steps + size / 2) % size - size / 2).sum(axis=0)
