"""Choosing which of the particles that share an ID is the member that a catalog lists.

SIMBA's snapshots repeat IDs, within a particle type and between types. Each entry in the catalog's
list gets a copy of its own, the one nearest to the halo or subhalo that lists it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from camels_lake.box.particles.fields import read_rows
from camels_lake.box.particles.membership import PARTICLE_IDS, rows_with_ids
from camels_lake.box.particles.species import Particles
from camels_lake.kernels.halos.duplicate_ids import pair_copies, squared_distances
from camels_lake.kernels.halos.id_index import IdIndex

_WRONG_TYPE_COST = 1.0  # more than any squared distance in a periodic box of side 1


class Copies(NamedTuple):
    """Every particle that has one of the repeated IDs."""

    ids: np.ndarray
    types: np.ndarray  # indices into the list of particle types that was searched
    rows: np.ndarray  # in the stored table of that type
    positions: np.ndarray  # over (copy, 3), in sides of the box


class Entries(NamedTuple):
    """Every entry of a catalog's list of members that has one of the repeated IDs."""

    ids: np.ndarray
    centers: np.ndarray  # of the halo or subhalo that lists it, over (entry, 3), in box sides
    sizes: np.ndarray  # the number of members of that halo or subhalo
    # Over (entry, type): whether the catalog's counts leave it room for a member of that type.
    has_room: np.ndarray


def find_copies(particle_types: Sequence[Particles], repeated: IdIndex) -> Copies:
    """Read the IDs of all the particles, and return those whose ID is in an index."""
    parts = []
    for number, particles in enumerate(particle_types):
        blocks = rows_with_ids(particles, PARTICLE_IDS, repeated)
        rows, slots = map(np.concatenate, zip(*blocks, strict=True))
        [positions] = read_rows([particles.field("Coordinates", "code")], rows)
        fractions = positions.astype(float) / particles.header.box_size
        parts.append((repeated.ids[slots], np.full(len(rows), number), rows, fractions))
    return Copies(*map(np.concatenate, zip(*parts, strict=True)))


def choose_copies(entries: Entries, copies: Copies) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the entries, and of the copy that each stands for.

    A copy is passed over if its halo already has all its members of that type. Where several
    entries have one ID, distances count in units of each halo's radius, so that a subhalo gets the
    nearer copy, and its group's unbound particles the farther.
    """
    squared_radii = np.maximum(1, entries.sizes) ** (2 / 3)

    def cost(entry: np.ndarray, copy: np.ndarray) -> np.ndarray:
        """Return how badly each copy fits each entry."""
        squared = squared_distances(entries.centers[entry], copies.positions[copy])
        has_room = entries.has_room[entry, copies.types[copy]]
        return squared / squared_radii[entry] + np.where(has_room, 0, _WRONG_TYPE_COST)

    return pair_copies(entries.ids, copies.ids, cost)
