"""The columns `contamination` and `is_target`, which Subfind's catalogs of a zoom have."""

from collections.abc import Callable

import numpy as np

from camels_lake.box.catalogs.columns import CatalogColumn
from camels_lake.schema.zooms import COARSE, CONTAMINATION, FINE, IS_TARGET, MAX_CONTAMINATION
from camels_lake.store.tables.row_layout import RowLayout, RowSelection

ColumnOpener = Callable[[str], CatalogColumn]


def contamination_column(open_column: ColumnOpener, kind: str) -> CatalogColumn:
    """Return each halo's or subhalo's mass of coarse matter over that of its fine dark matter.

    It is infinite for an object without fine dark matter that has coarse matter. `kind` is "halos"
    or "subhalos".
    """
    fine, coarse = _mass_columns(open_column, kind)

    def read(rows: RowSelection) -> np.ndarray:
        """Read the two masses of some rows, and return their ratio."""
        coarse_mass = coarse.read(rows).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(coarse_mass == 0, 0.0, coarse_mass / fine.read(rows))

    return CatalogColumn(CONTAMINATION, read, long_name="coarse over fine dark matter, by mass")


def target_column(open_column: ColumnOpener, layout: RowLayout) -> CatalogColumn:
    """Return whether each FoF halo is the first of its box with under 5% contamination.

    Halos are sorted by their number of particles, so that is the largest such halo. `layout` says
    at which row each box starts.
    """
    fine, coarse = _mass_columns(open_column, "halos")

    def target_of(box: int) -> int:
        """Return the row of a box's target, or -1 if all its halos are contaminated."""
        rows = slice(*layout.starts[box : box + 2].tolist())
        is_clean = coarse.read(rows).astype(float) / MAX_CONTAMINATION < fine.read(rows)
        return rows.start + int(is_clean.argmax()) if is_clean.any() else -1

    def read(rows: RowSelection) -> np.ndarray:
        """Find the targets of the boxes that some rows are in, and mark them among those rows."""
        numbers = layout.row_numbers(rows)
        boxes = np.unique(layout.starts[1:].searchsorted(numbers, "right"))
        return np.isin(numbers, list(map(target_of, boxes.tolist())))

    return CatalogColumn(IS_TARGET, read, long_name="is the target of the zoom")


def _mass_columns(open_column: ColumnOpener, kind: str) -> tuple[CatalogColumn, CatalogColumn]:
    """Open the masses of fine dark matter and of coarse matter in the halos or subhalos."""
    field = "GroupMassType" if kind == "halos" else "SubhaloMassType"
    return open_column(f"{field}[{FINE}]"), open_column(f"{field}[{COARSE}]")
