"""Halos of a hydro run and of its N-body twin, matched by the dark matter that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from camels_lake.box import (
    ID,
    ID_FIELDS,
    NO_ID,
    PARTICLE_IDS,
    POSITION_FIELDS,
    Box,
    max_member_distance,
    read_fields,
)
from camels_lake.errors import SourceError, check_choice
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, block_ranges
from camels_lake.kernels.halos.id_index import BYTES_PER_ID, IdIndex
from camels_lake.kernels.halos.members import labelled_particles, pack_label_pairs
from camels_lake.kernels.spatial.cutouts import nearest_image
from camels_lake.results import statistic
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES
from camels_lake.schema.products import ROW, SNAPSHOT

T = TypeVar("T")

_DM = PARTICLE_TYPES.index(SPECIES["dm"])
_ENOUGH_TO_OVERLAP = 1000  # members; a few halos at the threshold need not be in both boxes
_PASSING_ROW_BYTES = 150  # in a block that is being read, and in those that wait their turn
_MEANINGS = {
    "twin_id": f"ID of the twin's that shares most of its dark matter, or {NO_ID}",
    "shared": "dark-matter particles in both",
    "fraction": "share of its own dark matter that is in the twin's",
    "twin_fraction": "share of the twin's dark matter that is in it",
    "mutual": "the twin's best match is this one",
}


def _members(box: Box, kind: str, then: Callable[[np.ndarray, np.ndarray], T]) -> Iterator[T]:
    """Block by block, on all cores: `then` of the IDs of dark matter in halos, and those halos."""
    particles = box.species("dm")
    fields = [particles.field(n, "code", ("Matching",)) for n in (PARTICLE_IDS, ID_FIELDS[kind])]

    def read(block: tuple[int, int]) -> T:
        return then(*labelled_particles(*read_fields(fields, *block)))

    retain_freed_blocks()
    return thread_map(read, list(block_ranges(0, particles.stored_rows)) or [(0, 0)])


def _ambiguous(box: Box, duplicate: int) -> SourceError:
    return SourceError(
        f"{box.label}: halos cannot be matched, as its dark matter has duplicate IDs, "
        f"such as {duplicate}."
    )


def _best(own: np.ndarray, other: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Among the pairs, each halo's with the most shared; of equals, the lowest ID's."""
    order = np.lexsort((other, -shared, own))
    return order[np.diff(own[order], prepend=NO_ID) != 0]


@dataclass(frozen=True)
class MatchHalos:
    """For each of the halos or subhalos, the twin's that holds most of its dark matter.

    A table over `row`, with `id`, `twin_id` (-1 if it shares nothing with any), the number
    `shared`, that as a `fraction` of its own dark-matter particles and as a `twin_fraction` of the
    twin's, and whether the match is `mutual`. Reads the dark matter's IDs in both boxes.
    """

    kind: str = "halos"

    def memory(self, box: Box) -> int:
        members = box.catalog_columns("halos").read(f"GroupLenType[{_DM}]").sum(dtype=np.int64)
        passing = min(box.row_counts()[_DM], cores() * ROWS_PER_BLOCK["cpu"])
        return (BYTES_PER_ID + 5) * int(members) + _PASSING_ROW_BYTES * passing

    def compute(self, box: Box) -> xr.Dataset:
        return _match(box, self.kind)


match_halos = statistic(MatchHalos, id="match_halos", version=1, needs=(SNAPSHOT, "subfind"))


def _match(box: Box, kind: str) -> xr.Dataset:
    check_choice("kind of catalog", kind, ID_FIELDS)
    twin, length = box.nbody, "Group" if kind == "halos" else "Subhalo"
    own_sizes, twin_sizes = (
        each.catalog_columns(kind).read(f"{length}LenType[{_DM}]") for each in (box, twin)
    )

    def tally(some: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, Any]:
        places = index.find(some)
        return places, np.unique(pack_label_pairs(places, halos, owners), return_counts=True)

    theirs, filled = _members(twin, kind, tally), 0
    ids = np.empty(own_sizes.sum(dtype=np.int64), np.uint64)
    halos = np.empty(len(ids), np.int32)
    for some, owners in _members(box, kind, lambda *both: both):
        ids[filled : filled + len(some)], halos[filled : filled + len(some)] = some, owners
        filled += len(some)
    index = IdIndex(ids[:filled])
    if index.duplicate is not None:
        raise _ambiguous(box, index.duplicate)
    tallies = []
    for places, counted in theirs:
        if (duplicate := index.claim(places)) is not None:
            raise _ambiguous(twin, duplicate)
        tallies.append(counted)
    seen, counts = map(np.concatenate, zip(*tallies, strict=True))
    pairs, back = np.unique(seen, return_inverse=True)
    shared = np.bincount(back, counts).astype(np.int64)
    table = _table(pairs >> 32, pairs & 0xFFFFFFFF, shared, own_sizes, twin_sizes, kind)
    if min(own_sizes.sum(), twin_sizes.sum()) >= _ENOUGH_TO_OVERLAP:
        _check_alike(box, table, own_sizes)
    return table


def _check_alike(box: Box, table: xr.Dataset, sizes: np.ndarray) -> None:
    """IDs that were given out differently match nothing, or halos in different places."""
    best, kind = table.isel({ROW: table.shared.values.argmax()}), table.attrs["kind"]
    if best.shared:
        own, theirs = (
            each.catalog_columns(kind).read(POSITION_FIELDS[kind], best[name].values[None])
            for each, name in ((box, ID), (box.nbody, "twin_id"))
        )
        distance = np.linalg.norm(nearest_image((own - theirs) / box.size, 1.0))
        if distance <= max_member_distance(sizes.max(), box.count("dm")):
            return
    raise SourceError(
        f"{box.label} and its twin do not number their dark matter alike, or began from "
        f"other phases: their {kind} share no IDs, or those that share most lie far apart."
    )


def _table(
    own: np.ndarray,
    other: np.ndarray,
    shared: np.ndarray,
    own_sizes: np.ndarray,
    twin_sizes: np.ndarray,
    kind: str,
) -> xr.Dataset:
    best = _best(own, other, shared)
    matched = {
        "twin_id": other[best],
        "shared": shared[best],
        "fraction": shared[best] / own_sizes[own[best]],
        "twin_fraction": shared[best] / twin_sizes[other[best]],
        "mutual": np.isin(best, _best(other, own, shared)),
    }
    table = xr.Dataset(coords={ID: (ROW, np.arange(len(own_sizes)))}, attrs={"kind": kind})
    for name, values in matched.items():
        column = np.full(len(own_sizes), NO_ID if name == "twin_id" else 0, values.dtype)
        column[own[best]] = values
        table[name] = ROW, column, {"long_name": _MEANINGS[name], "units": "1"}
    return table
