"""Which halo and subhalo each particle belongs to, as ingestion settled it.

A particle's owner is a row of the table HALOS, which has the subhalos and then the groups: its
subhalo's row, or its group's if it is in no subhalo, or NONE.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import NO_ID, with_gaps
from camels_lake.box.field_names import ID_FIELDS
from camels_lake.box.particles.fields import ParticleField
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, listing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import MEMBERS
from camels_lake.store.records import fingerprint

SUBFIND = "subfind"
HALOS = "Halos"
OWNER = "owner"
PARTICLE_IDS = "ParticleIDs"

_SMALLEST_GROUP = 20  # FoF keeps none smaller, and fewer particles would prove nothing


def max_member_distance(members: np.ndarray, total: int) -> np.ndarray:
    """How far from a halo its members can lie on average, in sides of a box of `total` particles.

    Twice the radius that held them at the mean density, which is some ten times the halo's own.
    """
    radius = np.cbrt(3 * members.astype(float) / (4 * np.pi * total))
    return np.where(members < _SMALLEST_GROUP, np.inf, 2 * radius)


def lists_member_ids(stored: BoxReader) -> bool:
    """Whether the catalog lists its members' IDs. If not, the snapshot is in group order."""
    listed = stored.table_manifest(SUBFIND).sheets.get("IDs")
    return listed is not None and listed.rows > 0


def types_with_positions(stored: BoxReader) -> list[str]:
    """The particle types that can be members: those with positions."""
    return [kind for kind, table in stored.manifest.tables.items() if table.cells]


def _needed_columns(stored: BoxReader) -> list[tuple[str, str]]:
    sheets, length = (
        stored.table_manifest(SUBFIND).sheets,
        "Len" if lists_member_ids(stored) else "LenType",
    )
    needs = {
        "Group": [("Group", f"Group{length}"), ("Group", "GroupPos")],
        "Subhalo": [("Group", "GroupNsubs"), ("Subhalo", f"Subhalo{length}")],
        "IDs": [("IDs", "ID")],
    }
    return [c for name, sheet in sheets.items() if sheet.rows for c in needs[name]]


def membership_obstacle(stored: BoxReader) -> str | None:
    """Why membership cannot be settled from the snapshot and catalog that the lake has."""
    sheets = stored.table_manifest(SUBFIND).sheets
    if lacking := [n for table, n in _needed_columns(stored) if n not in sheets[table].fields]:
        return f"the catalog has no {listing(lacking)}."
    for kind in types_with_positions(stored) if lists_member_ids(stored) else ():
        table = stored.manifest.tables[kind]
        if PARTICLE_IDS not in table.source_fields:
            return f"the catalog lists its members by ID, but the source's {kind} has no IDs."
        if PARTICLE_IDS not in table.columns:
            return (
                f"the catalog lists its members by ID, but {PARTICLE_IDS} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {PARTICLE_IDS}`."
            )
    return None


def membership_fingerprint(stored: BoxReader) -> str:
    """A fingerprint of all that membership is made from, which then counts as read."""
    sheets, tables = stored.table_manifest(SUBFIND).sheets, stored.manifest.tables
    contents = {
        f"{SUBFIND}/{table}/{name}": sheets[table].fields[name].fingerprint
        for table, name in _needed_columns(stored)
    }
    for kind in types_with_positions(stored):
        for name in ("Coordinates", PARTICLE_IDS if lists_member_ids(stored) else "source_row"):
            contents[f"{kind}/{name}"] = tables[kind].columns[name].fingerprint
    for name in (f"{SUBFIND}/", *contents):
        stored.record_dependency(name)
    return fingerprint([contents, stored.manifest.header.box_size])


def membership_is_current(stored: BoxReader) -> bool:
    made_from = (
        stored.has(MEMBERS) and stored.table_manifest(MEMBERS).attributes["/"]["basis"].value
    )
    return bool(made_from == membership_fingerprint(stored))


class Membership:
    """The membership of one box. Raises unless it was made from today's snapshot and catalog."""

    def __init__(self, stored: BoxReader) -> None:
        # What is recorded before an error counts too: a function may go on without members.
        stored.record_dependency(f"{SUBFIND}/")
        stored.has(MEMBERS)
        if why := membership_obstacle(stored):
            raise MissingDataError(f"{stored.label}: the members of halos are unknown, as {why}")
        if not membership_is_current(stored):
            raise MissingDataError(
                f"{stored.label}: the members of halos were not settled for this snapshot and "
                "catalog. `camels-lake ingest SOURCE LAKE` does that, or says why it cannot."
            )
        self.stored = stored
        self._halos = stored.table_reader(MEMBERS, HALOS)
        self._subhalos = Catalog(stored, "subhalos").rows

    def owners(self, kind: str) -> ParticleField:
        """Of each stored row of a particle type."""
        held = kind in self.stored.table_manifest(MEMBERS).sheets
        reader = self.stored.table_reader(MEMBERS, kind) if held else None

        def values(start: int, stop: int) -> np.ndarray | int:
            return reader.read(OWNER, slice(start, stop)) if reader else NO_ID

        return ParticleField.generated(values, np.dtype(np.int32), (), {})

    def whereabouts(self, kind: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each halo or subhalo: its patch of cells; and its row, then its subhalos' range."""
        rows = ids + (self._subhalos if kind == "halos" else 0)
        claims = np.column_stack([rows, self._halos.read("subhalos", rows)])
        return self._halos.read("cells", rows).astype(np.int64), claims

    def ids(self, kind: str) -> np.ndarray:
        """The halo or subhalo of each owner, and a last NONE for the owner NONE to find."""
        ids = np.full(self._halos.table.rows + 1, NO_ID)
        if kind == "halos":
            ids[:-1] = self._halos.read("group")
        else:
            ids[: self._subhalos] = np.arange(self._subhalos)
        return ids


def catalog_of(name: str) -> str | None:
    """The kind of catalog that a particle's field of this name comes from, if any."""
    return next(
        (k for k, own in ID_FIELDS.items() if name == own or name in CATALOG_KINDS[k].fields), None
    )


def halo_field(stored: BoxReader, particle_type: str, name: str, units: Units) -> ParticleField:
    """The ID of each particle's halo or subhalo, or a field of that from the catalog."""
    kind, members = catalog_of(name), Membership(stored)
    assert kind is not None
    owners, whose = members.owners(particle_type), kind.removesuffix("s")
    ids_by_owner = cache(lambda: members.ids(kind))
    if name == ID_FIELDS[kind]:

        def make(start: int, stop: int, empty: Callable[..., np.ndarray]) -> np.ndarray:
            from camels_lake.kernels.halos.members import relabel  # Numba, which is slow to import

            ids = empty((stop - start,), np.int64)
            relabel(owners.read(start, stop), ids_by_owner(), ids)
            return ids

        attrs = {"long_name": f"ID of its {whose}, or {NO_ID}", "units": "1"}
        return ParticleField(make, np.dtype(np.int64), (), attrs)
    column = Catalog(stored, kind, units).column(name)

    def of(ids: np.ndarray) -> np.ndarray:
        return with_gaps(column.read(ids[ids != NO_ID]), ids != NO_ID)

    by_owner, example = cache(lambda: of(ids_by_owner())), of(np.empty(0, np.int64))
    attrs = column.attrs | {"long_name": f"{whose}'s {column.attrs['long_name']}"}

    def values(start: int, stop: int) -> np.ndarray:
        return by_owner()[owners.read(start, stop)]

    return ParticleField.generated(values, example.dtype, example.shape[1:], attrs)
