"""Which halo and subhalo each particle belongs to, as ingestion settled it.

A particle's owner is a row of the table HALOS, which has the subhalos and then the groups: its
subhalo's row, or its group's if it is in no subhalo, or NONE.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from camels_lake.box.catalog import NONE, Catalog, with_gaps
from camels_lake.box.fields import Field
from camels_lake.box.particles import ID_FIELDS
from camels_lake.box.snapshot import Snapshot
from camels_lake.errors import MissingDataError, listing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import KINDS
from camels_lake.schema.products import MEMBERS
from camels_lake.store.records import fingerprint

SUBFIND = "subfind"
HALOS = "Halos"
OWNER = "owner"
PARTICLE_IDS = "ParticleIDs"

_SMALLEST_GROUP = 20  # FoF keeps none smaller, and fewer particles would prove nothing


def farthest(members: np.ndarray, total: int) -> np.ndarray:
    """How far from a halo its members can lie on average, in sides of a box of `total` particles.

    Twice the radius that held them at the mean density, which is some ten times the halo's own.
    """
    radius = np.cbrt(3 * members.astype(float) / (4 * np.pi * total))
    return np.where(members < _SMALLEST_GROUP, np.inf, 2 * radius)


def is_joined(stored: Snapshot) -> bool:
    """Whether the catalog lists its members' IDs. If not, the snapshot is in group order."""
    listed = stored.sheets(SUBFIND).sheets.get("IDs")
    return listed is not None and listed.rows > 0


def placed_kinds(stored: Snapshot) -> list[str]:
    """The particle types that can be members: those with positions."""
    return [kind for kind, table in stored.manifest.tables.items() if table.cells]


def _needed_columns(stored: Snapshot) -> list[tuple[str, str]]:
    sheets, length = stored.sheets(SUBFIND).sheets, "Len" if is_joined(stored) else "LenType"
    needs = {
        "Group": [("Group", f"Group{length}"), ("Group", "GroupPos")],
        "Subhalo": [("Group", "GroupNsubs"), ("Subhalo", f"Subhalo{length}")],
        "IDs": [("IDs", "ID")],
    }
    return [c for name, sheet in sheets.items() if sheet.rows for c in needs[name]]


def obstacle(stored: Snapshot) -> str | None:
    """Why membership cannot be settled from the snapshot and catalog that the lake has."""
    sheets = stored.sheets(SUBFIND).sheets
    if lacking := [n for table, n in _needed_columns(stored) if n not in sheets[table].fields]:
        return f"the catalog has no {listing(lacking)}."
    for kind in placed_kinds(stored) if is_joined(stored) else ():
        table = stored.manifest.tables[kind]
        if PARTICLE_IDS not in table.source_fields:
            return f"the catalog lists its members by ID, but the source's {kind} has no IDs."
        if PARTICLE_IDS not in table.columns:
            return (
                f"the catalog lists its members by ID, but {PARTICLE_IDS} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {PARTICLE_IDS}`."
            )
    return None


def basis(stored: Snapshot) -> str:
    """A fingerprint of all that membership is made from, which then counts as read."""
    sheets, tables = stored.sheets(SUBFIND).sheets, stored.manifest.tables
    contents = {
        f"{SUBFIND}/{table}/{name}": sheets[table].fields[name].fingerprint
        for table, name in _needed_columns(stored)
    }
    for kind in placed_kinds(stored):
        for name in ("Coordinates", PARTICLE_IDS if is_joined(stored) else "source_row"):
            contents[f"{kind}/{name}"] = tables[kind].columns[name].fingerprint
    for name in (f"{SUBFIND}/", *contents):
        stored.record(name)
    return fingerprint([contents, stored.manifest.header.box_size])


def is_current(stored: Snapshot) -> bool:
    made_from = stored.has(MEMBERS) and stored.sheets(MEMBERS).attributes["/"]["basis"].value
    return bool(made_from == basis(stored))


class Members:
    """The membership of one box. Raises unless it was made from today's snapshot and catalog."""

    def __init__(self, stored: Snapshot) -> None:
        # What is recorded before an error counts too: a function may go on without members.
        stored.record(f"{SUBFIND}/")
        stored.has(MEMBERS)
        if why := obstacle(stored):
            raise MissingDataError(f"{stored.label}: the members of halos are unknown, as {why}")
        if not is_current(stored):
            raise MissingDataError(
                f"{stored.label}: the members of halos were not settled for this snapshot and "
                "catalog. `camels-lake ingest SOURCE LAKE` does that, or says why it cannot."
            )
        self.stored = stored
        self._halos = stored.sheet(MEMBERS, HALOS)
        self._subhalos = Catalog(stored, "subhalos").rows

    def owners(self, kind: str) -> Field:
        """Of each stored row of a particle type."""
        held = kind in self.stored.sheets(MEMBERS).sheets
        reader = self.stored.sheet(MEMBERS, kind) if held else None

        def values(start: int, stop: int) -> np.ndarray | int:
            return reader.read(OWNER, slice(start, stop)) if reader else NONE

        return Field.generated(values, np.dtype(np.int32), (), {})

    def whereabouts(self, kind: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each halo or subhalo: its patch of cells; and its row, then its subhalos' range."""
        rows = ids + (self._subhalos if kind == "halos" else 0)
        claims = np.column_stack([rows, self._halos.read("subhalos", rows)])
        return self._halos.read("cells", rows).astype(np.int64), claims

    def ids(self, kind: str) -> np.ndarray:
        """The halo or subhalo of each owner, and a last NONE for the owner NONE to find."""
        ids = np.full(self._halos.sheet.rows + 1, NONE)
        if kind == "halos":
            ids[:-1] = self._halos.read("group")
        else:
            ids[: self._subhalos] = np.arange(self._subhalos)
        return ids


def catalog_of(name: str) -> str | None:
    """The kind of catalog that a particle's field of this name comes from, if any."""
    return next((k for k, own in ID_FIELDS.items() if name == own or name in KINDS[k].fields), None)


def halo_field(stored: Snapshot, particle_type: str, name: str, units: Units) -> Field:
    """The ID of each particle's halo or subhalo, or a field of that from the catalog."""
    kind, members = catalog_of(name), Members(stored)
    assert kind is not None
    owners, whose = members.owners(particle_type), kind.removesuffix("s")
    ids_by_owner = cache(lambda: members.ids(kind))
    if name == ID_FIELDS[kind]:

        def make(start: int, stop: int, empty: Callable[..., np.ndarray]) -> np.ndarray:
            from camels_lake.kernels.members import relabel  # Numba, which is slow to import

            ids = empty((stop - start,), np.int64)
            relabel(owners.read(start, stop), ids_by_owner(), ids)
            return ids

        attrs = {"long_name": f"ID of its {whose}, or {NONE}", "units": "1"}
        return Field(make, np.dtype(np.int64), (), attrs)
    column = Catalog(stored, kind, units).column(name)

    def of(ids: np.ndarray) -> np.ndarray:
        return with_gaps(column.read(ids[ids != NONE]), ids != NONE)

    by_owner, example = cache(lambda: of(ids_by_owner())), of(np.empty(0, np.int64))
    attrs = column.attrs | {"long_name": f"{whose}'s {column.attrs['long_name']}"}

    def values(start: int, stop: int) -> np.ndarray:
        return by_owner()[owners.read(start, stop)]

    return Field.generated(values, example.dtype, example.shape[1:], attrs)
