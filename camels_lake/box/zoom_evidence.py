"""Recognise a zoom from what a lake stores about its snapshot or its Subfind catalog."""

from collections.abc import Sequence

import numpy as np

from camels_lake.schema.zooms import COARSE, has_coarse_matter
from camels_lake.store.stored_products import StoredProduct
from camels_lake.store.tables.packed_tables import PackedField, PackedTable

_COUNTS, _MASSES = "GroupLenType", "GroupMassType"
CATALOG_EVIDENCE = f"Group/{_COUNTS}", f"Group/{_MASSES}"


def snapshot_is_of_zoom(snapshot: StoredProduct) -> bool:
    """Return whether the index's counts and summed masses of a snapshot show coarse matter."""
    return bool(snapshot.rows[COARSE]) and _has_coarse_matter(snapshot.rows, snapshot.mass)


def groups_are_of_zoom(groups: PackedTable) -> bool:
    """Return whether FoF groups have coarse members, judging by their manifest alone.

    The manifest has the greatest count and mass of each particle type in a group, whose ratio
    stands for the mass of a particle. It outlasts the rows, if those are dropped. Ingestion always
    stores these two fields, except in the release's volumes, whose names say what they are.
    """
    fields = groups.fields
    if _COUNTS not in fields or _MASSES not in fields:
        return False
    counts = _greatest(fields[_COUNTS])
    if len(counts) <= COARSE or not counts[COARSE]:
        return False
    return _has_coarse_matter(counts, _greatest(fields[_MASSES]))


def _greatest(field: PackedField) -> list[float]:
    """Return the greatest value of each component of a field, or [] if it has no stored bounds."""
    bounds = np.frombuffer(field.bounds, field.dtype)
    return bounds.reshape(field.width, -1).max(axis=1).tolist() if len(bounds) else []


def _has_coarse_matter(counts: Sequence[float], masses: Sequence[float]) -> bool:
    """Return whether the count and the summed mass of each particle type are those of a zoom."""
    return has_coarse_matter(
        counts, [mass / max(n, 1) for mass, n in zip(masses, counts, strict=False)]
    )
