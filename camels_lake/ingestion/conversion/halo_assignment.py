"""Giving each stored particle its halo, and refusing a catalog that does not fit its snapshot."""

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


def assignment_memory_needed(stored: BoxReader) -> int:
    """The owners, and then either the index of IDs or the copy that is being written."""
    sheets, tables = stored.table_manifest(SUBFIND).sheets, stored.manifest.tables
    rows = [tables[kind].rows for kind in types_with_positions(stored)] or [0]
    listed = sheets["IDs"].rows if lists_member_ids(stored) else 0
    halos = sheets["Group"].rows + sheets["Subhalo"].rows
    passing = 200 * min(max(rows), BLOCK_ROWS) + _BYTES_PER_HALO * halos
    return 4 * sum(rows) + max(4 * max(rows), BYTES_PER_ID * listed) + passing


def member_tables(stored: BoxReader) -> dict[str, TableFields]:
    """The tables that `box.members` reads."""
    return _HaloAssignment(stored).tables()


class _HaloAssignment:
    def __init__(self, stored: BoxReader) -> None:
        self.stored = stored
        self.groups, self.subhalos = Catalog(stored, "halos"), Catalog(stored, "subhalos")
        self.joined, size = lists_member_ids(stored), stored.manifest.header.size
        if not math.isclose(
            stated := stored.table_manifest(SUBFIND).header.size, size, rel_tol=1e-5
        ):
            raise self.mismatch_error(f"its box is {stated:g} Mpc/h, and the snapshot's {size:g}")
        self.counts = np.zeros(self.groups.rows, np.int64)  # of subhalos
        if self.subhalos.rows:
            self.counts[:] = self.groups.read("GroupNsubs")
        if self.counts.sum() != self.subhalos.rows or (self.counts < 0).any():
            raise self.mismatch_error(
                f"GroupNsubs counts {self.counts.sum():,} of its {self.subhalos.rows:,} subhalos"
            )
        numbers = np.arange(self.groups.rows)
        self.hosts = numbers.repeat(self.counts)
        self.group_of = np.append(self.hosts, numbers)  # each owner
        self.anchors = (self.groups.read("GroupPos").astype(float) / size)[self.group_of]
        if not np.isfinite(self.anchors).all():
            raise self.mismatch_error("some of its GroupPos are not finite")
        self.anchors %= 1
        self.corners = np.empty((len(self.group_of), 2, 3), np.int32)
        self.corners[:, 0], self.corners[:, 1] = _FAR_CELL, -_FAR_CELL
        self.distances = np.zeros((self.groups.rows, 2))  # how many were summed, and their sum

    def mismatch_error(self, why: str) -> SourceError:
        return SourceError(
            f"The Subfind catalog of {self.stored.label} does not fit its snapshot: {why}. "
            "Both were ingested, but halos have no members. Replace the wrong one in the source "
            "and ingest again; or, to do without the catalog, move it out of the source and run "
            f"{drop_command(self.stored.run, self.stored.snapshot, SUBFIND)}."
        )

    def tables(self) -> dict[str, TableFields]:
        tables: dict[str, TableFields] = {}
        held = self.stored.manifest.tables
        shape = next((table.cells.shape for table in held.values() if table.cells), (1, 1, 1))
        index = self._id_index() if self.joined else None
        for kind in types_with_positions(self.stored) if self.groups.rows else ():
            tables[kind] = {
                OWNER: self._assign_particles(Particles(self.stored, kind), shape, index)
            }
        if index and not index.claimed.all():
            absent = index.ids[~index.claimed]
            raise self.mismatch_error(
                f"no particle has {len(absent):,} of its IDs, such as {absent[0]}"
            )
        for number, kind in enumerate(PARTICLE_TYPES):
            if not self.joined and kind not in held:
                self._owner_lookup(f"LenType[{number}]", 0, kind)
        self._check_members_are_near()
        corners, first_group = self.corners, self.subhalos.rows
        for side, widen in enumerate((np.minimum, np.maximum)):
            widen.at(corners[first_group:, side], self.hosts, corners[:first_group, side].copy())
        stops, ranges = np.cumsum(self.counts), np.zeros((len(corners), 2))
        ranges[first_group:] = np.column_stack([stops - self.counts, stops])
        patches = patches_from_corners(corners[:, 0], corners[:, 1], shape)
        halos = {"group": self.group_of, "subhalos": ranges, "cells": patches}
        return tables | {HALOS: {name: values.astype(np.int32) for name, values in halos.items()}}

    def _id_index(self) -> IdIndex:
        index = IdIndex(self.stored.table_reader(SUBFIND, "IDs").read("ID"))
        if index.duplicate is not None:
            raise self.mismatch_error(f"it lists duplicate IDs, such as {index.duplicate}")
        if (members := self.groups.read("GroupLen").sum(dtype=np.int64)) != len(index.ids):
            raise self.mismatch_error(f"it lists {len(index.ids):,} IDs for {members:,} members")
        return index

    def _owner_lookup(self, length: str, available: int, what: str) -> Callable[..., np.ndarray]:
        """From places in group order to owners: each group has its subhalos, then its rest."""
        bound = self.subhalos.read(f"Subhalo{length}").astype(np.int64)
        whole = self.groups.read(f"Group{length}").astype(np.int64)
        rest = whole - np.bincount(self.hosts, bound, len(whole)).astype(np.int64)
        if (rest < 0).any() or (bound < 0).any():
            raise self.mismatch_error(f"its Subhalo{length} do not fit into its Group{length}")
        if whole.sum() > available:
            raise self.mismatch_error(
                f"its groups hold {whole.sum():,} of the {available:,} {what}"
            )
        order = np.argsort(self.group_of, kind="stable")
        stops = np.cumsum(np.append(bound, rest)[order])
        owners = np.append(order, NO_ID).astype(np.int32)
        return lambda places: owners[stops.searchsorted(places, "right")]

    def _assign_particles(
        self, particles: Particles, shape: tuple[int, int, int], index: IdIndex | None
    ) -> np.ndarray:
        kind = particles.particle_type
        of_type = f"LenType[{PARTICLE_TYPES.index(kind)}]"
        if index:
            owner_at = self._owner_lookup("Len", len(index.ids), "IDs")
        else:
            owner_at = self._owner_lookup(of_type, particles.stored_rows, kind)
        keys = particles.field(PARTICLE_IDS if index else SOURCE_ROW, "code")
        positions = particles.field("Coordinates", "code")
        owners = np.empty(particles.stored_rows, np.int32)

        def fill(rows: slice) -> tuple[slice, np.ndarray, np.ndarray]:
            places = keys.read(rows.start, rows.stop)
            places = index.find(places) if index else places.astype(np.int64)
            owners[rows] = NO_ID
            owners[rows][places != ABSENT] = owner_at(places[places != ABSENT])
            return rows, places, positions.read(rows.start, rows.stop)

        sums, size = np.zeros((len(self.group_of), 2)), particles.header.box_size
        blocks = [slice(start, stop) for start, stop, _ in particles.block_ranges()]
        for rows, places, block in thread_map(fill, blocks, ahead=3):
            if index and (twice := index.claim(places)) is not None:
                raise self.mismatch_error(
                    f"members go by ID, but the snapshot has duplicate IDs, such as {twice}"
                )
            measure_owner_extents(
                owners[rows], block, size, shape, self.anchors, self.corners, sums
            )
        found = np.column_stack([np.bincount(self.group_of, column) for column in sums.T])
        self.distances += found
        if "GroupLenType" in self.stored.table_manifest(SUBFIND).sheets["Group"].fields:
            self._check_counts(found[:, 0], self.groups.read(f"Group{of_type}"), kind)
        return owners

    def _check_counts(self, found: np.ndarray, listed: np.ndarray, kind: str) -> None:
        for group in np.flatnonzero(found != listed)[:1]:
            raise self.mismatch_error(
                f"group {group:,} should have {listed[group]:,} of {kind}, "
                f"but its IDs match {found[group]:,.0f}"
            )

    def _check_members_are_near(self) -> None:
        counts, sums = self.distances.T
        tables, size = self.stored.manifest.tables, self.stored.manifest.header.size
        total = max(1, sum(table.rows for table in tables.values() if table.cells))
        distances = sums / np.maximum(1, counts)
        far = np.flatnonzero(distances > max_member_distance(counts, total))
        if far.size:
            how = "by its IDs" if self.joined else "by group order, since it lists no IDs"
            raise self.mismatch_error(
                f"{how}, the members of {far.size:,} groups lie far from them; those of group "
                f"{far[0]:,} are {distances[far[0]] * size:.3g} Mpc/h away on average"
            )
