"""Giving each stored particle its halo, and refusing a catalog that does not fit its snapshot."""

import math
from collections.abc import Callable

import numpy as np

from camels_lake.box.catalog import NONE, Catalog
from camels_lake.box.members import (
    HALOS,
    OWNER,
    PARTICLE_IDS,
    SUBFIND,
    farthest,
    is_joined,
    placed_kinds,
)
from camels_lake.box.particles import Particles
from camels_lake.box.snapshot import Snapshot
from camels_lake.errors import SourceError
from camels_lake.ingestion.report import drop_command
from camels_lake.kernels.cutouts import patches_between, survey
from camels_lake.kernels.join import ABSENT, BYTES_PER_ID, IdIndex
from camels_lake.resources import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.sources.tabular import Fields
from camels_lake.store.manifest import BLOCK_ROWS, SOURCE_ROW

_FAR = 1 << 30
_BYTES_PER_HALO = 300


def memory_for_owners(stored: Snapshot) -> int:
    """The owners, and then either the index of IDs or the copy that is being written."""
    sheets, tables = stored.sheets(SUBFIND).sheets, stored.manifest.tables
    rows = [tables[kind].rows for kind in placed_kinds(stored)] or [0]
    listed = sheets["IDs"].rows if is_joined(stored) else 0
    halos = sheets["Group"].rows + sheets["Subhalo"].rows
    passing = 200 * min(max(rows), BLOCK_ROWS) + _BYTES_PER_HALO * halos
    return 4 * sum(rows) + max(4 * max(rows), BYTES_PER_ID * listed) + passing


def member_tables(stored: Snapshot) -> dict[str, Fields]:
    """The tables that `box.members` reads."""
    return _Settlement(stored).tables()


class _Settlement:
    def __init__(self, stored: Snapshot) -> None:
        self.stored = stored
        self.groups, self.subhalos = Catalog(stored, "halos"), Catalog(stored, "subhalos")
        self.joined, size = is_joined(stored), stored.manifest.header.size
        if not math.isclose(stated := stored.sheets(SUBFIND).header.size, size, rel_tol=1e-5):
            raise self.misfit(f"its box is {stated:g} Mpc/h, and the snapshot's {size:g}")
        self.counts = np.zeros(self.groups.rows, np.int64)  # of subhalos
        if self.subhalos.rows:
            self.counts[:] = self.groups.read("GroupNsubs")
        if self.counts.sum() != self.subhalos.rows or (self.counts < 0).any():
            raise self.misfit(
                f"GroupNsubs counts {self.counts.sum():,} of its {self.subhalos.rows:,} subhalos"
            )
        numbers = np.arange(self.groups.rows)
        self.hosts = numbers.repeat(self.counts)
        self.group_of = np.append(self.hosts, numbers)  # each owner
        self.anchors = (self.groups.read("GroupPos").astype(float) / size)[self.group_of]
        if not np.isfinite(self.anchors).all():
            raise self.misfit("some of its GroupPos are not finite")
        self.anchors %= 1
        self.corners = np.empty((len(self.group_of), 2, 3), np.int32)
        self.corners[:, 0], self.corners[:, 1] = _FAR, -_FAR
        self.distances = np.zeros((self.groups.rows, 2))  # how many were summed, and their sum

    def misfit(self, why: str) -> SourceError:
        return SourceError(
            f"The Subfind catalog of {self.stored.label} does not fit its snapshot: {why}. "
            "Both were ingested, but halos have no members. Replace the wrong one in the source "
            "and ingest again; or, to do without the catalog, move it out of the source and run "
            f"{drop_command(self.stored.run, self.stored.number, SUBFIND)}."
        )

    def tables(self) -> dict[str, Fields]:
        tables: dict[str, Fields] = {}
        held = self.stored.manifest.tables
        shape = next((table.cells.shape for table in held.values() if table.cells), (1, 1, 1))
        index = self._index() if self.joined else None
        for kind in placed_kinds(self.stored) if self.groups.rows else ():
            tables[kind] = {OWNER: self._owners(Particles(self.stored, kind), shape, index)}
        if index and not index.claimed.all():
            absent = index.ids[~index.claimed]
            raise self.misfit(f"no particle has {len(absent):,} of its IDs, such as {absent[0]}")
        for number, kind in enumerate(PARTICLE_TYPES):
            if not self.joined and kind not in held:
                self._edges(f"LenType[{number}]", 0, kind)
        self._check_near()
        corners, first_group = self.corners, self.subhalos.rows
        for side, widen in enumerate((np.minimum, np.maximum)):
            widen.at(corners[first_group:, side], self.hosts, corners[:first_group, side].copy())
        stops, ranges = np.cumsum(self.counts), np.zeros((len(corners), 2))
        ranges[first_group:] = np.column_stack([stops - self.counts, stops])
        patches = patches_between(corners[:, 0], corners[:, 1], shape)
        halos = {"group": self.group_of, "subhalos": ranges, "cells": patches}
        return tables | {HALOS: {name: values.astype(np.int32) for name, values in halos.items()}}

    def _index(self) -> IdIndex:
        index = IdIndex(self.stored.sheet(SUBFIND, "IDs").read("ID"))
        if index.duplicate is not None:
            raise self.misfit(f"it lists duplicate IDs, such as {index.duplicate}")
        if (members := self.groups.read("GroupLen").sum(dtype=np.int64)) != len(index.ids):
            raise self.misfit(f"it lists {len(index.ids):,} IDs for {members:,} members")
        return index

    def _edges(self, length: str, available: int, what: str) -> Callable[..., np.ndarray]:
        """From places in group order to owners: each group has its subhalos, then its rest."""
        bound = self.subhalos.read(f"Subhalo{length}").astype(np.int64)
        whole = self.groups.read(f"Group{length}").astype(np.int64)
        rest = whole - np.bincount(self.hosts, bound, len(whole)).astype(np.int64)
        if (rest < 0).any() or (bound < 0).any():
            raise self.misfit(f"its Subhalo{length} do not fit into its Group{length}")
        if whole.sum() > available:
            raise self.misfit(f"its groups hold {whole.sum():,} of the {available:,} {what}")
        order = np.argsort(self.group_of, kind="stable")
        stops = np.cumsum(np.append(bound, rest)[order])
        owners = np.append(order, NONE).astype(np.int32)
        return lambda places: owners[stops.searchsorted(places, "right")]

    def _owners(
        self, particles: Particles, shape: tuple[int, int, int], index: IdIndex | None
    ) -> np.ndarray:
        kind = particles.kind
        of_type = f"LenType[{PARTICLE_TYPES.index(kind)}]"
        if index:
            owner_at = self._edges("Len", len(index.ids), "IDs")
        else:
            owner_at = self._edges(of_type, particles.stored_rows, kind)
        keys = particles.field(PARTICLE_IDS if index else SOURCE_ROW, "code")
        positions = particles.field("Coordinates", "code")
        owners = np.empty(particles.stored_rows, np.int32)

        def fill(rows: slice) -> tuple[slice, np.ndarray, np.ndarray]:
            places = keys.read(rows.start, rows.stop)
            places = index.find(places) if index else places.astype(np.int64)
            owners[rows] = NONE
            owners[rows][places != ABSENT] = owner_at(places[places != ABSENT])
            return rows, places, positions.read(rows.start, rows.stop)

        sums, size = np.zeros((len(self.group_of), 2)), particles.header.box_size
        blocks = [slice(start, stop) for start, stop, _ in particles.blocks()]
        for rows, places, block in thread_map(fill, blocks, ahead=3):
            if index and (twice := index.claim(places)) is not None:
                raise self.misfit(
                    f"members go by ID, but the snapshot has duplicate IDs, such as {twice}"
                )
            survey(owners[rows], block, size, shape, self.anchors, self.corners, sums)
        found = np.column_stack([np.bincount(self.group_of, column) for column in sums.T])
        self.distances += found
        if "GroupLenType" in self.stored.sheets(SUBFIND).sheets["Group"].fields:
            self._check_counts(found[:, 0], self.groups.read(f"Group{of_type}"), kind)
        return owners

    def _check_counts(self, found: np.ndarray, listed: np.ndarray, kind: str) -> None:
        for group in np.flatnonzero(found != listed)[:1]:
            raise self.misfit(
                f"group {group:,} should have {listed[group]:,} of {kind}, "
                f"but its IDs match {found[group]:,.0f}"
            )

    def _check_near(self) -> None:
        counts, sums = self.distances.T
        tables, size = self.stored.manifest.tables, self.stored.manifest.header.size
        total = max(1, sum(table.rows for table in tables.values() if table.cells))
        distances = sums / np.maximum(1, counts)
        far = np.flatnonzero(distances > farthest(counts, total))
        if far.size:
            how = "by its IDs" if self.joined else "by group order, since it lists no IDs"
            raise self.misfit(
                f"{how}, the members of {far.size:,} groups lie far from them; those of group "
                f"{far[0]:,} are {distances[far[0]] * size:.3g} Mpc/h away on average"
            )
