"""A box's particles as the weighted, slab-ordered clouds that the painting kernel takes."""

from collections.abc import Callable, Iterator

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.particles import Particles
from camels_lake.kernels.cells import cell_shape
from camels_lake.kernels.paint import Cloud, Points
from camels_lake.schema.fields import MATTER, QUANTITIES, SPECIES

MASSIVE = ("matter", "gas", "dm", "stars", "bh")
_READ_ROWS = 1 << 17  # few enough to be painted before they leave the processor's cache


def members_of(species: str, wind: bool) -> list[str]:
    """What `Particles` calls the parts of a species. With `wind`, type 4 is taken whole."""
    kinds = MATTER if species == "matter" else [SPECIES[species]]
    return ["stars" if kind == SPECIES["stars"] and not wind else kind for kind in kinds]


def slab_count(box: Box) -> int:
    tables = box.stored.manifest.tables.values()
    return next((table.cells.shape for table in tables if table.cells), cell_shape(1))[0]


def cloud_of(box: Box, species: str, wind: bool) -> Cloud:
    """Particles weighted by their mass in Msun/h. Nothing is read until it is painted."""
    parts = [Particles(box.stored, name) for name in members_of(species, wind)]
    readers = [_slab_reader(part) for part in parts if part.stored_rows]

    def read(first_slab: int, last_slab: int) -> Iterator[Points]:
        for reader in readers:
            yield from reader(first_slab, last_slab)

    return Cloud(box.stored.manifest.header.box_size, slab_count(box), read)


def _slab_reader(particles: Particles) -> Callable[[int, int], Iterator[Points]]:
    positions, masses = (particles.field(name, "code") for name in ("Coordinates", "Masses"))
    scale = QUANTITIES["mass"].scale("comoving", particles.header.frame)
    shared_mass = np.array([particles.table_mass]) if particles.table_mass else None
    assert particles.table and particles.table.cells
    offsets = particles.table.cells.slab_offsets

    def read(first_slab: int, last_slab: int) -> Iterator[Points]:
        start, end = offsets[first_slab], offsets[last_slab]
        while start < end:
            stop = min(end, (start // _READ_ROWS + 1) * _READ_ROWS)
            members = particles.members(start, stop)
            weights = masses.read(start, stop)[members] if shared_mass is None else shared_mass
            yield Points(positions.read(start, stop)[members], weights, scale)
            start = stop

    return read
