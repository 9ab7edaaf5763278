"""Refusing a snapshot whose particles, taken together, cannot be those of its header's box.

Both faults come from a unit that differs between the header and the data.
"""

from pathlib import Path

import numpy as np

from camels_lake.box.physics import CRITICAL_DENSITY
from camels_lake.errors import SourceError
from camels_lake.ingestion.conversion.particle_tables import map_blocks
from camels_lake.schema.fields import SPECIES
from camels_lake.schema.header import Header
from camels_lake.sources.products.particle_values import FEWEST_TO_JUDGE, SMALLEST_SPAN, check_span
from camels_lake.store.manifest import SnapshotManifest
from camels_lake.store.storage import Storage

# Too little mass is no fault, since a file may hold only some types, or a part of the box.
_MOST_MASS_OVER_MEAN = 1e3
_COARSE_TYPES = "PartType2", "PartType3"


def check_particles_fill_box(path: Path, storage: Storage, manifest: SnapshotManifest) -> None:
    """Raise `SourceError` if the positions of all types together span almost none of the box.

    The positions are read only if the spatial index leaves that open. Nothing is judged while the
    types that fill a box have yet to be ingested.
    """
    if not _stored_types_fill_box(manifest):
        return
    tables = [table for table in manifest.tables.values() if table.cells]
    slab_rows = sum(np.diff(table.cells.slab_offsets) for table in tables if table.cells)
    if np.sum(slab_rows) < FEWEST_TO_JUDGE:
        return
    if np.count_nonzero(slab_rows) > 2 + SMALLEST_SPAN * np.size(slab_rows):
        return
    corners = [
        corner
        for table in tables
        for block in map_blocks(_corners, storage, table.columns["Coordinates"])
        for corner in block
    ]
    check_span(path, "particles", np.array(corners), manifest.header.box_size)


def _stored_types_fill_box(manifest: SnapshotManifest) -> bool:
    """Return whether the types whose positions are stored must span the box, if any types do.

    Gas or dark matter does, except in a zoom, which needs its coarse types too.
    """
    stored = {name for name, table in manifest.tables.items() if table.cells}
    left_out = {name for name, table in manifest.tables.items() if table.has_positions} - stored
    has_smooth_matter = not stored.isdisjoint([SPECIES["gas"], SPECIES["dm"]])
    return not left_out or (has_smooth_matter and left_out.isdisjoint(_COARSE_TYPES))


def _corners(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest of some positions along each axis."""
    return positions.min(axis=0), positions.max(axis=0)


def check_total_mass(path: Path, header: Header, mass: float) -> None:
    """Raise `SourceError` if a total `mass` in Msun/h is far more than the box can contain."""
    expected = header.cosmology["Omega0"] * CRITICAL_DENSITY * header.size**3
    if mass > _MOST_MASS_OVER_MEAN * expected:
        raise SourceError(
            f"{path}: the particles weigh {mass:.3g} Msun/h, but a box of {header.size:g} Mpc/h "
            f"contains about {expected:.3g}. Correct the header's units of mass and length."
        )
