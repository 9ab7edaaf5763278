"""The shape of the grid of cells into which a snapshot's particles are sorted.

All types share one grid, so that a slab of any of them covers the same range of x.
"""

from collections.abc import Iterable

from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.header import Header
from camels_lake.schema.zooms import has_coarse_matter
from camels_lake.store.manifest import SnapshotManifest


def new_grid_shape(header: Header, types_with_positions: Iterable[str]) -> tuple[int, int, int]:
    """Return the numbers of cells along x, y and z for a snapshot, whichever types are ingested."""
    from camels_lake.kernels.spatial.cells import cell_grid_shape  # Numba is slow to import

    rows = (header.rows[PARTICLE_TYPES.index(name)] for name in types_with_positions)
    is_zoom = has_coarse_matter(header.rows, header.mass_table)
    return cell_grid_shape(max(rows, default=0), is_zoom=is_zoom)


def grid_shape(manifest: SnapshotManifest) -> tuple[int, int, int] | None:
    """Return the shape that a stored snapshot's grid has or will have; None without positions."""
    for table in manifest.tables.values():
        if table.cells:
            return table.cells.shape
    types = [name for name, table in manifest.tables.items() if table.has_positions]
    return new_grid_shape(manifest.header, types) if types else None
