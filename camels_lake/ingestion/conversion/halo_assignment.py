"""Assigning each stored particle to its halo, and checking that the catalog fits the snapshot.

A particle's *owner* is a row of the table HALOS, which lists the subhalos and then the groups: the
row of its subhalo, or of its group if it is in no subhalo. Members are identified by the IDs that
the catalog lists. If it lists none, the source snapshot is in *group order*: group by group, and
within a group subhalo by subhalo, followed by the group's unbound particles.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import NO_ID
from camels_lake.box.particles.membership import (
    HALOS,
    OWNER,
    PARTICLE_IDS,
    SUBFIND,
    lists_member_ids,
    max_member_distance,
    types_with_positions,
)
from camels_lake.box.particles.species import Particles
from camels_lake.box.physics import CRITICAL_DENSITY
from camels_lake.box.reader import BoxReader
from camels_lake.errors import SourceError
from camels_lake.ingestion.conversion.duplicate_members import Entries, choose_copies, find_copies
from camels_lake.kernels.halos.duplicate_ids import MAX_COPIES, most_repeated
from camels_lake.kernels.halos.id_index import ABSENT, BYTES_PER_ID, IdIndex
from camels_lake.kernels.spatial.cutouts import measure_owner_extents, patches_from_corners
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES
from camels_lake.sources.reader_output import TableFields
from camels_lake.store.manifest import BLOCK_ROWS, SOURCE_ROW
from camels_lake.upkeep.report import drop_command

_FAR_CELL = 1 << 30
_BYTES_PER_HALO = 400
_TRACERS = SPECIES["tracers"]


def assignment_memory_needed(reader: BoxReader) -> int:
    """Return the peak memory, in bytes, of assigning a box's particles to halos.

    That is the owners, plus the larger of the index of IDs and the copy that is being written.
    """
    catalog_tables, tables = reader.table_manifest(SUBFIND).tables, reader.manifest.tables
    rows = [tables[particle_type].rows for particle_type in types_with_positions(reader)] or [0]
    listed_ids = catalog_tables["IDs"].rows if lists_member_ids(reader) else 0
    halos = catalog_tables["Group"].rows + catalog_tables["Subhalo"].rows
    temporary = 200 * min(max(rows), BLOCK_ROWS) + _BYTES_PER_HALO * halos
    return 4 * sum(rows) + max(4 * max(rows), BYTES_PER_ID * listed_ids) + temporary


def member_tables(reader: BoxReader) -> dict[str, TableFields]:
    """Compute a box's membership tables: the owners of each particle type, and the table HALOS.

    Raises `SourceError` if the Subfind catalog does not fit the snapshot.
    """
    try:
        return _HaloAssignment(reader).tables()
    except SourceError:
        if _id_widths_differ(reader):
            # A converter may have cut the IDs down to 32 bits, or widened them with their sign.
            with suppress(SourceError):
                return _HaloAssignment(reader, low_32_bits=True).tables()
        raise


def _id_widths_differ(reader: BoxReader) -> bool:
    """Return whether the catalog lists members' IDs, in another integer size than the snapshot."""
    if not lists_member_ids(reader):
        return False
    tables = reader.manifest.tables
    dtypes = [tables[name].columns[PARTICLE_IDS].dtype for name in types_with_positions(reader)]
    dtypes.append(reader.table_manifest(SUBFIND).tables["IDs"].fields["ID"].dtype)
    return len({np.dtype(dtype).itemsize for dtype in dtypes}) > 1


def _length_of_type(particle_type: str) -> str:
    """Return the end of the name of the catalog's counts of one type, such as "LenType[0]"."""
    return f"LenType[{PARTICLE_TYPES.index(particle_type)}]"


class _HaloAssignment:
    """The state of assigning one box's particles to halos, with the checks along the way."""

    def __init__(self, reader: BoxReader, *, low_32_bits: bool = False) -> None:
        """Read the catalog, find each owner's group and its position, and start empty totals.

        With `low_32_bits`, only the lowest 32 bits of IDs are compared. Raises `SourceError` if the
        box sizes differ, `GroupNsubs` does not add up to the subhalos, or a group's position is not
        finite.
        """
        self.reader, self.low_32_bits = reader, low_32_bits
        self.groups, self.subhalos = Catalog(reader, "halos"), Catalog(reader, "subhalos")
        self.by_id, size = lists_member_ids(reader), reader.manifest.header.size
        stated = reader.table_manifest(SUBFIND).header.size
        if not math.isclose(stated, size, rel_tol=1e-3):
            raise self.mismatch_error(f"its box is {stated:g} Mpc/h, and the snapshot's {size:g}")
        self.subhalo_counts = np.zeros(self.groups.rows, np.int64)  # in each group
        if self.subhalos.rows:
            self.subhalo_counts[:] = self.groups.read("GroupNsubs")
        if self.subhalo_counts.sum() != self.subhalos.rows or (self.subhalo_counts < 0).any():
            raise self.mismatch_error(
                f"GroupNsubs counts {self.subhalo_counts.sum():,} of its "
                f"{self.subhalos.rows:,} subhalos"
            )
        numbers = np.arange(self.groups.rows)
        self.hosts = numbers.repeat(self.subhalo_counts)  # the group of each subhalo
        self.group_of = np.append(self.hosts, numbers)  # the group of each owner
        # The position of each owner's group, as a fraction of the box's side.
        self.anchors = (self.groups.read("GroupPos").astype(float) / size)[self.group_of]
        if not np.isfinite(self.anchors).all():
            raise self.mismatch_error("some of its GroupPos are not finite")
        self.anchors %= 1
        self.particles = [Particles(reader, name) for name in types_with_positions(reader)]
        tables = reader.manifest.tables.values()
        self.shape = next((table.cells.shape for table in tables if table.cells), (1, 1, 1))
        self._clear_totals()
        self.lists_tracers = True  # whether the IDs have an entry for all that `Len` counts
        # For each group, the number of its members whose type is a guess among copies of one ID.
        self.uncertain = np.zeros(self.groups.rows, np.int64)

    def _clear_totals(self) -> None:
        """Set the extents and sums of all owners to those of no members."""
        # The lowest and highest cell of each owner's members, which start as an empty range.
        self.corners = np.empty((len(self.group_of), 2, 3), np.int32)
        self.corners[:, 0], self.corners[:, 1] = _FAR_CELL, -_FAR_CELL
        # Over (type, owner, 2): the number of members, and the sum of their distances.
        self.sums = np.zeros((len(self.particles), len(self.group_of), 2))

    def _catalog_has(self, table: str, field: str) -> bool:
        """Return whether a table of the catalog has a field. An empty table counts as having it."""
        stored = self.reader.table_manifest(SUBFIND).tables[table]
        return not stored.rows or field in stored.source_fields

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the sum over each group of a value that is given for every owner."""
        return np.bincount(self.group_of, values, self.groups.rows)

    def mismatch_error(self, reason: str) -> SourceError:
        """Return the error that says why the catalog does not fit the snapshot, and what to do."""
        return SourceError(
            f"The Subfind catalog of {self.reader.label} does not fit its snapshot: {reason}. "
            "Both were ingested, but halos have no members. Replace the wrong one in the source "
            "and ingest again; or, to do without the catalog, move it out of the source and run "
            f"{drop_command(self.reader.run, self.reader.snapshot, SUBFIND)}."
        )

    def tables(self) -> dict[str, TableFields]:
        """Assign every particle, check the result, and return the membership tables by name."""
        owners: list[np.ndarray] = []
        if self.by_id:
            owners = self._assign_by_id()
        elif self.groups.rows:
            owners = self._assign_by_order()
        self._check_counts()
        self._check_members_are_near()
        names = (particles.particle_type for particles in self.particles)
        tables: dict[str, TableFields] = {
            name: {OWNER: values} for name, values in zip(names, owners, strict=False)
        }
        return tables | {HALOS: self._halo_table()}

    def _halo_table(self) -> TableFields:
        """Return the table HALOS: each owner's group, range of subhalos, and patch of cells.

        A group's patch also covers its subhalos. A subhalo's range of subhalos is empty.
        """
        corners, first_group = self.corners, self.subhalos.rows
        for side, widen in enumerate((np.minimum, np.maximum)):
            widen.at(corners[first_group:, side], self.hosts, corners[:first_group, side].copy())
        stops, ranges = np.cumsum(self.subhalo_counts), np.zeros((len(corners), 2))
        ranges[first_group:] = np.column_stack([stops - self.subhalo_counts, stops])
        patches = patches_from_corners(corners[:, 0], corners[:, 1], self.shape)
        halos = {"group": self.group_of, "subhalos": ranges, "cells": patches}
        return {name: values.astype(np.int32) for name, values in halos.items()}

    def _assign_by_order(self) -> list[np.ndarray]:
        """Return the owners of each type's particles, for a source snapshot in group order."""
        # Each type has its own order, so tracers that were removed from the files shift nothing.
        for name in PARTICLE_TYPES:
            if name not in self.reader.manifest.tables and name != _TRACERS:
                self._owner_lookup(_length_of_type(name), 0, name)  # raises if it has members
        owners = []
        for number, particles in enumerate(self.particles):
            name = particles.particle_type
            owner_at = self._owner_lookup(_length_of_type(name), particles.stored_rows, name)
            owners.append(self._assign_particles(number, owner_at, None))
        return owners

    def _assign_by_id(self) -> list[np.ndarray]:
        """Return the owners of each type's particles, for a catalog that lists its members' IDs."""
        listed = self.reader.table_reader(SUBFIND, "IDs").read("ID")
        index = IdIndex(listed, low_32_bits=self.low_32_bits)
        del listed
        members = self.groups.read("GroupLen").sum(dtype=np.int64)
        if members != len(index.ids):
            if members - self._tracer_counts().sum() != len(index.ids):
                raise self.mismatch_error(
                    f"it lists {len(index.ids):,} IDs for {members:,} members"
                )
            self.lists_tracers = False
        owner_at = self._owner_lookup("Len", len(index.ids), "IDs")
        owners = [self._assign_particles(n, owner_at, index) for n in range(len(self.particles))]
        absent = index.unclaimed()
        if len(absent) and not self._are_tracers(owner_at(absent)):
            raise self.mismatch_error(
                f"no particle has {len(absent):,} of its IDs, such as {index.ids[absent[0]]}"
            )
        if len(repeated_ids := index.repeated_ids()):
            repeated = IdIndex(repeated_ids, low_32_bits=self.low_32_bits)
            ranks = np.flatnonzero(repeated.find(index.ids) != ABSENT)
            self._reassign_copies(owners, repeated, index.ids[ranks], owner_at(ranks))
            self._clear_totals()  # a far copy must not widen the cells that a cutout reads
            for number, of_type in enumerate(owners):
                self._measure_type(number, of_type)
        return owners

    def _tracer_counts(self) -> np.ndarray:
        """Return how many members of each group are tracers, which have no position or are gone."""
        is_matter = _TRACERS in types_with_positions(self.reader)
        if is_matter or not self._catalog_has("Group", "GroupLenType"):
            return np.zeros(self.groups.rows, np.int64)
        return self.groups.read(f"Group{_length_of_type(_TRACERS)}").astype(np.int64)

    def _are_tracers(self, owners: np.ndarray) -> bool:
        """Return whether tracers explain the IDs that no particle has, given those IDs' owners."""
        counts = np.bincount(self.group_of[owners], minlength=self.groups.rows)
        return self.lists_tracers and np.array_equal(counts, self._tracer_counts())

    def _owner_lengths(self, length: str) -> np.ndarray:
        """Return each owner's number of members: a subhalo's own, and a group's unbound ones.

        `length` ends the names of the catalog's length fields, such as "Len" or "LenType[0]".
        """
        subhalo_lengths = self.subhalos.read(f"Subhalo{length}").astype(np.int64)
        group_lengths = self.groups.read(f"Group{length}").astype(np.int64)
        in_subhalos = np.bincount(self.hosts, subhalo_lengths, len(group_lengths))
        return np.append(subhalo_lengths, group_lengths - in_subhalos.astype(np.int64))

    def _owner_lookup(self, length: str, available: int, noun: str) -> Callable[..., np.ndarray]:
        """Return a function that maps positions in group order to owners.

        `length` is as for `_owner_lengths`. Raises if subhalos overflow their groups, or the groups
        have more than the `available` members, which the message calls `noun`. The function gives
        `NO_ID` for a position beyond the last group.
        """
        lengths = self._owner_lengths(length)
        if not self.lists_tracers:
            lengths -= self._owner_lengths(_length_of_type(_TRACERS))
        if (lengths < 0).any():
            raise self.mismatch_error(f"its Subhalo{length} do not fit into its Group{length}")
        if lengths.sum() > available:
            raise self.mismatch_error(
                f"its groups hold {lengths.sum():,} of the {available:,} {noun}"
            )
        order = np.argsort(self.group_of, kind="stable")
        stops, owners = np.cumsum(lengths[order]), np.append(order, NO_ID).astype(np.int32)
        return lambda positions: owners[stops.searchsorted(positions, "right")]

    def _assign_particles(
        self, number: int, owner_at: Callable[..., np.ndarray], index: IdIndex | None
    ) -> np.ndarray:
        """Return the int32 owner of each stored row of `self.particles[number]`, or else `NO_ID`.

        Particles are matched by ID if an `index` is given, which counts their IDs as claimed, and
        otherwise by group order. All copies of a repeated ID go to the first owner that lists it.
        The owners' totals are updated.
        """
        particles = self.particles[number]
        keys = particles.field(PARTICLE_IDS if index else SOURCE_ROW, "code")
        positions = particles.field("Coordinates", "code")
        owners = np.empty(particles.stored_rows, np.int32)

        def assign_block(rows: slice) -> tuple[slice, np.ndarray, np.ndarray]:
            """Set a block's owners, and return its rows, ranks in group order and coordinates."""
            ranks = keys.read(rows.start, rows.stop)
            ranks = index.find(ranks) if index else ranks.astype(np.int64)
            owners[rows] = NO_ID
            owners[rows][ranks != ABSENT] = owner_at(ranks[ranks != ABSENT])
            return rows, ranks, positions.read(rows.start, rows.stop)

        blocks = [slice(start, stop) for start, stop, _ in particles.block_ranges()]
        for rows, ranks, block in thread_map(assign_block, blocks, ahead=3):
            if index:
                index.claim(ranks)
            self._measure(number, owners[rows], block)
        return owners

    def _measure(self, number: int, owners: np.ndarray, positions: np.ndarray) -> None:
        """Add a block of `self.particles[number]` to the extents and sums of its owners."""
        size, totals = self.reader.manifest.header.box_size, (self.corners, self.sums[number])
        measure_owner_extents(owners, positions, size, self.shape, self.anchors, *totals)

    def _measure_type(self, number: int, owners: np.ndarray) -> None:
        """Read the positions of `self.particles[number]`, and add them to their owners' totals."""
        particles = self.particles[number]
        field, blocks = particles.field("Coordinates", "code"), particles.block_ranges()
        positions = thread_map(lambda block: field.read(*block[:2]), blocks, ahead=3)
        for (start, stop, _), block in zip(blocks, positions, strict=True):
            self._measure(number, owners[start:stop], block)

    def _reassign_copies(
        self, owners: list[np.ndarray], repeated: IdIndex, ids: np.ndarray, listers: np.ndarray
    ) -> None:
        """Correct, in place, the `owners` of each type's particles that have a `repeated` ID.

        `ids` are the catalog's entries with such IDs, and `listers` the owners that they are listed
        for. Raises `SourceError` if an ID has more entries than copies, or far too many copies.
        """
        copies = find_copies(self.particles, repeated)
        for repeats in (copies.ids, ids):
            duplicate, count = most_repeated(repeats)
            if count > MAX_COPIES:
                raise self.mismatch_error(
                    f"members go by ID, but the ID {duplicate} occurs {count:,} times"
                )
        # Over (type, owner): the number of members whose ID is not repeated.
        certain = self.sums[..., 0].copy()
        for number, of_type in enumerate(owners):
            rows = copies.rows[copies.types == number]
            np.subtract.at(certain[number], of_type[rows], 1)
            of_type[rows] = NO_ID
        sizes = np.append(self.subhalos.read("SubhaloLen"), self.groups.read("GroupLen"))
        has_room = self._has_room(certain)[:, listers].T
        entries = Entries(ids, self._centers()[listers], sizes[listers], has_room)
        paired, chosen = choose_copies(entries, copies)
        if len(paired) < len(ids):
            raise self.mismatch_error(
                f"it lists duplicate IDs, such as {np.delete(ids, paired)[0]}, more often than the "
                "snapshot has them"
            )
        for number, of_type in enumerate(owners):
            is_of_type = copies.types[chosen] == number
            of_type[copies.rows[chosen[is_of_type]]] = listers[paired[is_of_type]]
        self.uncertain = np.bincount(self.group_of[listers], minlength=self.groups.rows)

    def _centers(self) -> np.ndarray:
        """Return each owner's position in sides of the box: its own if known, else its group's."""
        centers = self.anchors.copy()
        if self._catalog_has("Subhalo", "SubhaloPos"):
            own = self.subhalos.read("SubhaloPos").astype(float) / self.reader.manifest.header.size
            np.copyto(centers[: len(own)], own, where=np.isfinite(own))
        return centers

    def _has_room(self, certain: np.ndarray) -> np.ndarray:
        """Return, over (type, owner), whether the catalog counts more members than are `certain`.

        Where the catalog has no counts by type, or they contradict its IDs, any type has room.
        """
        if not self._catalog_has("Group", "GroupLenType"):
            return np.ones(certain.shape, bool)
        lengths = [_length_of_type(particles.particle_type) for particles in self.particles]
        if self._catalog_has("Subhalo", "SubhaloLenType"):
            room = np.array([self._owner_lengths(length) for length in lengths]) - certain
        else:
            listed = np.array([self.groups.read(f"Group{length}") for length in lengths])
            room = (listed - np.array([*map(self._by_group, certain)]))[:, self.group_of]
        return (room > 0) | (room < 0).any(axis=0)

    def _check_counts(self) -> None:
        """Raise unless each group got as many particles of each type as the catalog lists."""
        if not self._catalog_has("Group", "GroupLenType"):
            return
        for particles, sums in zip(self.particles, self.sums, strict=True):
            name, assigned = particles.particle_type, self._by_group(sums[:, 0])
            listed = self.groups.read(f"Group{_length_of_type(name)}")
            wrong = np.flatnonzero(np.abs(assigned - listed) > self.uncertain)
            if wrong.size:
                group = wrong[0]
                raise self.mismatch_error(
                    f"group {group:,} should have {listed[group]:,} of {name}, "
                    f"but its IDs match {assigned[group]:,.0f}"
                )

    def _check_members_are_near(self) -> None:
        """Raise if any group's members lie too far from it on average to be really its own."""
        counts, sums = map(self._by_group, self.sums.sum(axis=0).T)
        header = self.reader.manifest.header
        total = max(1, sum(particles.stored_rows for particles in self.particles))
        limits = max_member_distance(counts, total)
        if self._catalog_has("Group", "GroupMass"):
            # In a zoom simulation, a few coarse particles stand for a large share of the box.
            box_mass = header.cosmology["Omega0"] * CRITICAL_DENSITY * header.size**3
            shares = self.groups.read("GroupMass").astype(float) / box_mass
            limits *= np.cbrt(np.fmax(1, shares * total / np.maximum(1, counts)))
        distances = sums / np.maximum(1, counts)
        far = np.flatnonzero(distances > limits)
        if far.size:
            how = "by its IDs" if self.by_id else "by group order, since it lists no IDs"
            raise self.mismatch_error(
                f"{how}, the members of {far.size:,} groups lie far from them; those of group "
                f"{far[0]:,} are {distances[far[0]] * header.size:.3g} Mpc/h away on average"
            )
