"""Assigning each stored particle to its halo, and checking that the catalog fits the snapshot.

A particle's *owner* is a row of the table HALOS, which lists the subhalos and then the groups: the
row of its subhalo, or of its group if it is in no subhalo. Members are identified by the IDs that
the catalog lists. If it lists none, the source snapshot is in *group order*: group by group, and
within a group subhalo by subhalo, followed by the group's unbound particles.
"""

import math
from collections.abc import Callable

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
from camels_lake.box.reader import BoxReader
from camels_lake.errors import SourceError
from camels_lake.kernels.halos.id_index import ABSENT, BYTES_PER_ID, IdIndex
from camels_lake.kernels.spatial.cutouts import measure_owner_extents, patches_from_corners
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.sources.reader_output import TableFields
from camels_lake.store.manifest import BLOCK_ROWS, SOURCE_ROW
from camels_lake.upkeep.report import drop_command

_FAR_CELL = 1 << 30
_BYTES_PER_HALO = 300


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
    return _HaloAssignment(reader).tables()


class _HaloAssignment:
    """The state of assigning one box's particles to halos, with the checks along the way."""

    def __init__(self, reader: BoxReader) -> None:
        """Read the catalog, find each owner's group and its position, and start empty totals.

        Raises `SourceError` if the box sizes differ, `GroupNsubs` does not add up to the subhalos,
        or a group's position is not finite.
        """
        self.reader = reader
        self.groups, self.subhalos = Catalog(reader, "halos"), Catalog(reader, "subhalos")
        self.by_id, size = lists_member_ids(reader), reader.manifest.header.size
        stated = reader.table_manifest(SUBFIND).header.size
        if not math.isclose(stated, size, rel_tol=1e-5):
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
        # The lowest and highest cell of each owner's members, which start as an empty range.
        self.corners = np.empty((len(self.group_of), 2, 3), np.int32)
        self.corners[:, 0], self.corners[:, 1] = _FAR_CELL, -_FAR_CELL
        # For each group, the number of its members and the sum of their distances from it.
        self.distances = np.zeros((self.groups.rows, 2))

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
        tables: dict[str, TableFields] = {}
        particle_tables = self.reader.manifest.tables
        shape = next(
            (table.cells.shape for table in particle_tables.values() if table.cells), (1, 1, 1)
        )
        index = self._id_index() if self.by_id else None
        if self.groups.rows:
            for particle_type in types_with_positions(self.reader):
                particles = Particles(self.reader, particle_type)
                tables[particle_type] = {OWNER: self._assign_particles(particles, shape, index)}
        if index and not index.claimed.all():
            absent = index.ids[~index.claimed]
            raise self.mismatch_error(
                f"no particle has {len(absent):,} of its IDs, such as {absent[0]}"
            )
        for number, particle_type in enumerate(PARTICLE_TYPES):
            if not self.by_id and particle_type not in particle_tables:
                # This raises if groups claim members of a type that the snapshot lacks.
                self._owner_lookup(f"LenType[{number}]", 0, particle_type)
        self._check_members_are_near()
        return tables | {HALOS: self._halo_table(shape)}

    def _halo_table(self, shape: tuple[int, int, int]) -> TableFields:
        """Return the table HALOS: each owner's group, range of subhalos, and patch of cells.

        A group's patch also covers its subhalos. A subhalo's range of subhalos is empty.
        """
        corners, first_group = self.corners, self.subhalos.rows
        for side, widen in enumerate((np.minimum, np.maximum)):
            widen.at(corners[first_group:, side], self.hosts, corners[:first_group, side].copy())
        stops, ranges = np.cumsum(self.subhalo_counts), np.zeros((len(corners), 2))
        ranges[first_group:] = np.column_stack([stops - self.subhalo_counts, stops])
        patches = patches_from_corners(corners[:, 0], corners[:, 1], shape)
        halos = {"group": self.group_of, "subhalos": ranges, "cells": patches}
        return {name: values.astype(np.int32) for name, values in halos.items()}

    def _id_index(self) -> IdIndex:
        """Return an index of the catalog's member IDs, checking their number and uniqueness."""
        index = IdIndex(self.reader.table_reader(SUBFIND, "IDs").read("ID"))
        if index.duplicate is not None:
            raise self.mismatch_error(f"it lists duplicate IDs, such as {index.duplicate}")
        if (members := self.groups.read("GroupLen").sum(dtype=np.int64)) != len(index.ids):
            raise self.mismatch_error(f"it lists {len(index.ids):,} IDs for {members:,} members")
        return index

    def _owner_lookup(self, length: str, available: int, noun: str) -> Callable[..., np.ndarray]:
        """Return a function that maps positions in group order to owners.

        `length` ends the names of the catalog's length fields, such as "Len" or "LenType[0]".
        Raises if subhalos overflow their groups, or the groups have more than the `available`
        members, which the message calls `noun`. The function gives `NO_ID` for a position beyond
        the last group.
        """
        subhalo_lengths = self.subhalos.read(f"Subhalo{length}").astype(np.int64)
        group_lengths = self.groups.read(f"Group{length}").astype(np.int64)
        in_subhalos = np.bincount(self.hosts, subhalo_lengths, len(group_lengths))
        unbound = group_lengths - in_subhalos.astype(np.int64)
        if (unbound < 0).any() or (subhalo_lengths < 0).any():
            raise self.mismatch_error(f"its Subhalo{length} do not fit into its Group{length}")
        if group_lengths.sum() > available:
            raise self.mismatch_error(
                f"its groups hold {group_lengths.sum():,} of the {available:,} {noun}"
            )
        order = np.argsort(self.group_of, kind="stable")
        stops = np.cumsum(np.append(subhalo_lengths, unbound)[order])
        owners = np.append(order, NO_ID).astype(np.int32)
        return lambda positions: owners[stops.searchsorted(positions, "right")]

    def _assign_particles(
        self, particles: Particles, shape: tuple[int, int, int], index: IdIndex | None
    ) -> np.ndarray:
        """Return the owner of each stored particle of one type as int32, or `NO_ID` if it has none.

        Particles are matched by ID if an `index` is given, which marks their IDs as claimed, and
        otherwise by group order. `self.corners` and `self.distances` are updated. Duplicate IDs, or
        counts that contradict the catalog, raise `SourceError`.
        """
        particle_type = particles.particle_type
        length_field = f"LenType[{PARTICLE_TYPES.index(particle_type)}]"
        if index:
            owner_at = self._owner_lookup("Len", len(index.ids), "IDs")
        else:
            owner_at = self._owner_lookup(length_field, particles.stored_rows, particle_type)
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

        sums, size = np.zeros((len(self.group_of), 2)), particles.header.box_size
        blocks = [slice(start, stop) for start, stop, _ in particles.block_ranges()]
        for rows, ranks, block in thread_map(assign_block, blocks, ahead=3):
            if index and (duplicate := index.claim(ranks)) is not None:
                raise self.mismatch_error(
                    f"members go by ID, but the snapshot has duplicate IDs, such as {duplicate}"
                )
            measure_owner_extents(
                owners[rows], block, size, shape, self.anchors, self.corners, sums
            )
        group_sums = np.column_stack([np.bincount(self.group_of, column) for column in sums.T])
        self.distances += group_sums
        if "GroupLenType" in self.reader.table_manifest(SUBFIND).tables["Group"].fields:
            self._check_counts(
                group_sums[:, 0], self.groups.read(f"Group{length_field}"), particle_type
            )
        return owners

    def _check_counts(self, assigned: np.ndarray, listed: np.ndarray, particle_type: str) -> None:
        """Raise unless each group got as many particles of a type as the catalog lists."""
        wrong = np.flatnonzero(assigned != listed)
        if wrong.size:
            group = wrong[0]
            raise self.mismatch_error(
                f"group {group:,} should have {listed[group]:,} of {particle_type}, "
                f"but its IDs match {assigned[group]:,.0f}"
            )

    def _check_members_are_near(self) -> None:
        """Raise if any group's members lie too far from it on average to be really its own."""
        counts, sums = self.distances.T
        tables, size = self.reader.manifest.tables, self.reader.manifest.header.size
        total = max(1, sum(table.rows for table in tables.values() if table.cells))
        distances = sums / np.maximum(1, counts)
        far = np.flatnonzero(distances > max_member_distance(counts, total))
        if far.size:
            how = "by its IDs" if self.by_id else "by group order, since it lists no IDs"
            raise self.mismatch_error(
                f"{how}, the members of {far.size:,} groups lie far from them; those of group "
                f"{far[0]:,} are {distances[far[0]] * size:.3g} Mpc/h away on average"
            )
