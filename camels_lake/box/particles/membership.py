"""Read which halo and subhalo each particle belongs to, as ingestion assigned them.

The stored table HALOS has a row for each subhalo and then for each group. A particle's owner is a
row of that table: its subhalo's, or its group's if it is in no subhalo, or otherwise NO_ID.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import NO_ID, with_gaps
from camels_lake.box.field_names import ID_FIELDS
from camels_lake.box.particles.fields import FieldSource, ParticleField
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, listing
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.column_choice import column_names
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.zooms import IS_TARGET
from camels_lake.store.records import fingerprint

if TYPE_CHECKING:
    from camels_lake.kernels.halos.id_index import IdIndex

SUBFIND = "subfind"
HALOS = "Halos"
OWNER = "owner"
PARTICLE_IDS = "ParticleIDs"

_SPARSE_MATCHES = 8  # with this many particles for each wanted ID, most searches find nothing
_SMALLEST_GROUP = 20  # FoF keeps no smaller group, and fewer particles would prove nothing

# The catalog's columns that decide or check the membership, by whether it lists its members' IDs.
_INPUTS_BY_ORDER = column_names(
    {
        "Group": ["GroupLenType", "GroupMass", "GroupNsubs", "GroupPos"],
        "Subhalo": ["SubhaloLenType"],
    }
)
CATALOG_INPUTS = _INPUTS_BY_ORDER | column_names(
    {"Group": ["GroupLen"], "Subhalo": ["SubhaloLen", "SubhaloPos"], "IDs": ["ID"]}
)


def max_member_distance(member_counts: np.ndarray, particle_count: int) -> np.ndarray:
    """Return how far a halo's members can plausibly lie from its centre, on average.

    A greater distance shows that a catalog does not belong to a snapshot. The limit is twice the
    radius that would contain the members at the mean density, some ten times the halo's own.

    Parameters
    ----------
    member_counts
        The number of particles in each halo.
    particle_count
        The number of such particles in the whole box.

    Returns
    -------
    numpy.ndarray
        The limit for each halo, as a fraction of the side of the box. It is infinite for a halo
        with fewer than 20 members, which are too few to judge by.

    Examples
    --------
    >>> cl.box.max_member_distance(np.array([10, 1000]), 256**3).round(2)
    array([ inf, 0.05])
    """
    radius = np.cbrt(3 * member_counts.astype(float) / (4 * np.pi * particle_count))
    return np.where(member_counts < _SMALLEST_GROUP, np.inf, 2 * radius)


def lists_member_ids(reader: BoxReader) -> bool:
    """Return whether the catalog lists its members' IDs. If not, the snapshot is in group order."""
    id_table = reader.table_manifest(SUBFIND).tables.get("IDs")
    return id_table is not None and id_table.rows > 0


def types_with_positions(reader: BoxReader) -> list[str]:
    """Return the particle types that have positions, which are those that can be members."""
    return [name for name, table in reader.manifest.tables.items() if table.has_positions]


def rows_with_ids(
    particles: FieldSource, name: str, index: "IdIndex"
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Search the ID field `name` for the IDs of an index, block by block.

    Each block gives the stored rows that match, and the position of each row's ID in `index.ids`.
    """
    ids = particles.field(name, "code")
    if len(index.ids) * _SPARSE_MATCHES <= particles.stored_rows:
        index.prepare_for_misses()

    def search_block(block: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the matching rows of one block, and their IDs' positions in the index."""
        start, stop, _ = block
        rows, slots = index.matches(ids.read(start, stop))
        return rows + start, slots

    return thread_map(search_block, particles.block_ranges())


def _needed_columns(reader: BoxReader) -> list[tuple[str, str]]:
    """Return the (table, field) of each Subfind column from which membership is assigned."""
    tables = reader.table_manifest(SUBFIND).tables
    length = "Len" if lists_member_ids(reader) else "LenType"
    needs = {
        "Group": [("Group", f"Group{length}"), ("Group", "GroupPos")],
        "Subhalo": [("Group", "GroupNsubs"), ("Subhalo", f"Subhalo{length}")],
        "IDs": [("IDs", "ID")],
    }
    return [column for name, table in tables.items() if table.rows for column in needs[name]]


def membership_columns(reader: BoxReader) -> dict[str, frozenset[str]]:
    """Return the source's columns from which membership is assigned, for "snapshot" and "subfind".

    Only the two manifests are read, and they need not store any column.
    """
    by_id = lists_member_ids(reader)
    in_catalog = column_names(reader.table_manifest(SUBFIND).source_fields)
    fields = {"Coordinates", PARTICLE_IDS} if by_id else {"Coordinates"}
    tables = reader.manifest.tables
    of_particles = {
        name: fields.intersection(tables[name].source_fields)
        for name in types_with_positions(reader)
    }
    return {
        SNAPSHOT: column_names(of_particles),
        SUBFIND: in_catalog & (CATALOG_INPUTS if by_id else _INPUTS_BY_ORDER),
    }


def membership_obstacle(reader: BoxReader, *, to_assign: bool = False) -> str | None:
    """Return why the stored snapshot and catalog cannot give membership, or None if they can.

    Columns that were freed are an obstacle only `to_assign` it. Checking it takes their hashes.
    """
    catalog_tables = reader.table_manifest(SUBFIND).tables
    needed = _needed_columns(reader)
    lacking = [name for table, name in needed if name not in catalog_tables[table].source_fields]
    if lacking:
        return f"the catalog has no {listing(lacking)}."
    for particle_type in types_with_positions(reader) if lists_member_ids(reader) else ():
        table = reader.manifest.tables[particle_type]
        if PARTICLE_IDS not in table.source_fields:
            return (
                f"the catalog lists its members by ID, but the source's {particle_type} has no IDs."
            )
        if PARTICLE_IDS not in table.columns:
            return (
                f"the catalog lists its members by ID, but {PARTICLE_IDS} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {PARTICLE_IDS}`."
            )
    columns = membership_columns(reader)
    stored = reader.manifest.columns if to_assign else reader.manifest.known_columns
    if left_out := sorted(columns[SNAPSHOT] - stored):
        return (
            f"{left_out[0]} was not ingested. "
            "Add it with `camels-lake ingest SOURCE LAKE --fields Coordinates`."
        )
    if left_out := sorted(columns[SUBFIND] - reader.table_manifest(SUBFIND).columns):
        return (
            f"the catalog's {left_out[0]} was not ingested. "
            f"Add it with `camels-lake ingest SOURCE LAKE --products {SUBFIND}`."
        )
    return None


def membership_fingerprint(reader: BoxReader) -> str:
    """Return a fingerprint of all inputs of the membership, and record a dependency on each."""
    catalog_tables, tables = reader.table_manifest(SUBFIND).tables, reader.manifest.tables
    contents = {
        f"{SUBFIND}/{table}/{name}": catalog_tables[table].fields[name].fingerprint
        for table, name in _needed_columns(reader)
    }
    for particle_type in types_with_positions(reader):
        for name in ("Coordinates", PARTICLE_IDS if lists_member_ids(reader) else "source_row"):
            contents[f"{particle_type}/{name}"] = tables[particle_type].columns[name].fingerprint
    for name in (f"{SUBFIND}/", *contents):
        reader.record_dependency(name)
    return fingerprint([contents, reader.manifest.header.box_size])


def membership_is_current(reader: BoxReader) -> bool:
    """Return whether a membership is stored that was made from the present snapshot and catalog.

    Records a dependency on every input of the membership.
    """
    made_from = None
    if reader.has(MEMBERS):
        made_from = reader.table_manifest(MEMBERS).attributes["/"]["basis"].value
    # The fingerprint is computed even without a membership, to record the dependencies.
    return bool(made_from == membership_fingerprint(reader))


class Membership:
    """The reader of one box's stored membership.

    Making one raises a MissingDataError unless the membership was made from the present snapshot
    and catalog.
    """

    def __init__(self, reader: BoxReader) -> None:
        """Open the stored membership, and record dependencies on everything it was made from.

        Raises a MissingDataError if it is absent or out of date, or cannot be assigned.
        """
        reader.supply(MEMBERS)
        # These are recorded before any error, since a function may catch it and go on.
        reader.record_dependency(f"{SUBFIND}/")
        reader.has(MEMBERS)
        if obstacle := membership_obstacle(reader):
            raise MissingDataError(
                f"{reader.label}: the members of halos are unknown, as {obstacle}"
            )
        if not membership_is_current(reader):
            raise MissingDataError(
                f"{reader.label}: the members of halos were not assigned for this snapshot and "
                "catalog. `camels-lake ingest SOURCE LAKE` does that, or says why it cannot."
            )
        self._reader = reader
        self._halos = reader.table_reader(MEMBERS, HALOS)
        self._subhalo_count = Catalog(reader, "subhalos").rows

    def owner_field(self, particle_type: str) -> ParticleField:
        """Return the field that gives the owner of each stored row of a particle type.

        The owner is the row in HALOS of the particle's subhalo, else that of its group, else NO_ID.
        """
        is_stored = particle_type in self._reader.table_manifest(MEMBERS).tables
        owners = self._reader.table_reader(MEMBERS, particle_type) if is_stored else None

        def read_owners(start: int, stop: int) -> np.ndarray | int:
            """Read the owners of a range of rows, or return one NO_ID if none are stored."""
            return owners.read(OWNER, slice(start, stop)) if owners else NO_ID

        return ParticleField.generated(read_owners, np.dtype(np.int32), (), {})

    def locate(self, kind: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the patch of cells that contains each halo or subhalo, and its members' owners.

        The patches are over (object, 6). The owners are over (object, 3): the object's own row of
        HALOS, then the start and stop of its subhalos' rows.
        """
        rows = ids + (self._subhalo_count if kind == "halos" else 0)
        owner_ranges = np.column_stack([rows, self._halos.read("subhalos", rows)])
        return self._halos.read("cells", rows).astype(np.int64), owner_ranges

    def ids_by_owner(self, kind: str) -> np.ndarray:
        """Return an array that maps an owner to the ID of its halo or subhalo, or to NO_ID.

        The array ends with an extra NO_ID, which the owner NO_ID, being -1, indexes.
        """
        ids = np.full(self._halos.table.rows + 1, NO_ID)
        if kind == "halos":
            ids[:-1] = self._halos.read("group")
        else:
            ids[: self._subhalo_count] = np.arange(self._subhalo_count)
        return ids


def catalog_with_field(name: str) -> str | None:
    """Return "halos" or "subhalos" if `name` is that catalog's field or ID field, or else None."""
    if name == IS_TARGET:
        return "halos"
    for kind, id_field in ID_FIELDS.items():
        if name == id_field or name.partition("[")[0] in CATALOG_KINDS[kind].fields:
            return kind
    return None


def halo_field(reader: BoxReader, particle_type: str, name: str, units: Units) -> ParticleField:
    """Return a field that gives each particle the ID or a field of its halo or subhalo.

    A particle that is in none gets NaN, or NO_ID for IDs and other 64-bit integers.
    """
    kind, membership = catalog_with_field(name), Membership(reader)
    assert kind is not None
    owners, object_name = membership.owner_field(particle_type), kind.removesuffix("s")
    ids_by_owner = cache(lambda: membership.ids_by_owner(kind))
    if name == ID_FIELDS[kind]:

        def make(start: int, stop: int, empty: Callable[..., np.ndarray]) -> np.ndarray:
            """Read the owners of a range of stored rows, and return their IDs in the catalog."""
            from camels_lake.kernels.halos.members import relabel  # Numba is slow to import

            ids = empty((stop - start,), np.int64)
            relabel(owners.read(start, stop), ids_by_owner(), ids)
            return ids

        attrs = {"long_name": f"ID of its {object_name}, or {NO_ID}", "units": "1"}
        return ParticleField(make, np.dtype(np.int64), (), attrs)
    column = Catalog(reader, kind, units).column(name)

    def read_with_gaps(ids: np.ndarray) -> np.ndarray:
        """Read the catalog's column at these IDs, with a placeholder wherever the ID is NO_ID."""
        values = with_gaps(column.read(ids[ids != NO_ID]), ids != NO_ID)
        return values == 1 if name == IS_TARGET else values  # a condition has no gaps

    values_by_owner = cache(lambda: read_with_gaps(ids_by_owner()))
    example = read_with_gaps(np.empty(0, np.int64))
    attrs = column.attrs | {"long_name": f"{object_name}'s {column.attrs['long_name']}"}

    def read_values(start: int, stop: int) -> np.ndarray:
        """Return the value of each particle's halo or subhalo, for a range of stored rows."""
        return values_by_owner()[owners.read(start, stop)]

    return ParticleField.generated(read_values, example.dtype, example.shape[1:], attrs)
