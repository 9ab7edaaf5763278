"""Halos of a hydro run and of its N-body twin, matched by the dark matter that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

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
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import SourceError, check_choice
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, block_ranges
from camels_lake.kernels.halos.duplicate_ids import (
    MAX_COPIES,
    most_repeated,
    pair_copies,
    squared_distances,
)
from camels_lake.kernels.halos.id_index import ABSENT, BYTES_PER_ID, IdIndex
from camels_lake.kernels.halos.members import labelled_particles, pack_label_pairs
from camels_lake.kernels.spatial.cutouts import nearest_image
from camels_lake.results import statistic
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES
from camels_lake.schema.products import ROW, SNAPSHOT

T = TypeVar("T")

_DM = PARTICLE_TYPES.index(SPECIES["dm"])
# With fewer particles in halos than this, a lack of matches proves nothing, since a few halos near
# the finder's threshold need not be in both boxes.
_MIN_MEMBERS_TO_CHECK = 1000
_BLOCK_ROW_BYTES = 150  # for a row of a block that is being read, and of those that wait their turn
_LONG_NAMES = {
    "twin_id": f"ID of the twin's that shares most of its dark matter, or {NO_ID}",
    "shared": "dark-matter particles in both",
    "fraction": "share of its own dark matter that is in the twin's",
    "twin_fraction": "share of the twin's dark matter that is in it",
    "mutual": "the twin's best match is this one",
}


@fill_docstring
@dataclass(frozen=True)
class MatchHalos:
    """Match each halo to the halo of the N-body twin that contains most of its dark matter.

    Particles are identified by their IDs. Copies of a duplicate ID are paired so that their halos
    lie nearest to each other. Reads the Subfind catalogs and the dark matter's IDs of both boxes.

    Parameters
    ----------
    {statistics.BOX}
    kind
        Whether to match Subfind's "halos" or its "subhalos".

    Returns
    -------
    xarray.Dataset
        A table over ``row``, in the order of the catalog, with each halo's ``id`` and:

        - ``twin_id``: the ID of its match, or -1 if it shares no particle with any halo. Of equal
          matches, the lowest ID is taken.
        - ``shared``: the number of dark-matter particles that are in both.
        - ``fraction``, ``twin_fraction``: that number over the halo's own dark-matter particles,
          and over those of its match.
        - ``mutual``: whether this halo is also the best match of its match.

    Raises
    ------
    SourceError
        If the two boxes number their dark matter differently.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> matches = cl.stats.match_halos(box)
    >>> list(matches), matches.twin_id.dims
    (['twin_id', 'shared', 'fraction', 'twin_fraction', 'mutual'], ('row',))
    """

    kind: str = "halos"

    def reads_twin(self) -> bool:
        """Return True, since the twin's halos are those that are matched."""
        return True

    def memory(self, box: Box) -> int:
        """Return the bytes of the index of the IDs in halos, and of the blocks being read."""
        members = box.catalog_columns("halos").read(f"GroupLenType[{_DM}]").sum(dtype=np.int64)
        block_rows = min(box.row_counts()[_DM], cores() * ROWS_PER_BLOCK["cpu"])
        return (BYTES_PER_ID + 5) * int(members) + _BLOCK_ROW_BYTES * block_rows

    def compute(self, box: Box) -> xr.Dataset:
        """Read the dark matter's IDs in the box and its twin, and return the table of matches.

        Raises a SourceError if the two boxes number their dark matter differently.
        """
        kind = self.kind
        check_choice("kind of catalog", kind, ID_FIELDS)
        prefix = "Group" if kind == "halos" else "Subhalo"
        sizes, twin_sizes = (
            each.catalog_columns(kind).read(f"{prefix}LenType[{_DM}]") for each in (box, box.nbody)
        )
        overlaps = _count_overlaps(box, kind, int(sizes.sum(dtype=np.int64)))
        table = _match_table(overlaps, sizes, twin_sizes, kind)
        if min(sizes.sum(), twin_sizes.sum()) >= _MIN_MEMBERS_TO_CHECK:
            _check_same_numbering(box, table, sizes)
        return table


match_halos = statistic(MatchHalos, id="match_halos", version=1, needs=(SNAPSHOT, "subfind"))


class _Overlaps(NamedTuple):
    """Every pair of a halo and a halo of the twin that share dark matter."""

    halos: np.ndarray
    twin_halos: np.ndarray
    shared: np.ndarray  # the number of particles in both


def _map_member_blocks(
    box: Box, kind: str, function: Callable[[np.ndarray, np.ndarray], T]
) -> Iterator[T]:
    """Yield `function(particle IDs, halo IDs)` for each block of the dark matter that is in halos.

    The fields are opened at once. Blocks are read, on all cores, when the result is iterated.
    """
    particles = box.species("dm")
    fields = [particles.field(n, "code", ("Matching",)) for n in (PARTICLE_IDS, ID_FIELDS[kind])]

    def read_block(rows: tuple[int, int]) -> T:
        """Read the rows (start, stop), and return `function` of the particles in halos."""
        return function(*labelled_particles(*read_fields(fields, *rows)))

    retain_freed_blocks()
    return thread_map(read_block, list(block_ranges(0, particles.stored_rows)) or [(0, 0)])


def _count_overlaps(box: Box, kind: str, member_count: int) -> _Overlaps:
    """Count the dark matter that each halo of a box shares with each halo of its twin.

    `member_count` is the number of dark-matter particles in the box's own halos.
    """
    twin = box.nbody

    def count_pairs(twin_ids: np.ndarray, twin_halos: np.ndarray) -> tuple[np.ndarray, Any]:
        """Match a block of the twin's particles to the box's by ID, and count the halo pairs.

        Returns their positions in the index of IDs, and (the distinct pairs, the particles that
        each shares). A pair is one integer, with the halo in its upper 32 bits and the twin's
        below.
        """
        positions = index.find(twin_ids)
        return positions, np.unique(
            pack_label_pairs(positions, halos, twin_halos), return_counts=True
        )

    # Opening the twin first reports a missing field before anything is read.
    twin_blocks = _map_member_blocks(twin, kind, count_pairs)
    ids, halos, filled = np.empty(member_count, np.uint64), np.empty(member_count, np.int32), 0
    for block_ids, block_halos in _map_member_blocks(box, kind, lambda *both: both):
        end = filled + len(block_ids)
        ids[filled:end], halos[filled:end] = block_ids, block_halos
        filled = end
    index = IdIndex(ids[:filled])
    block_counts = []
    for positions, pairs_and_counts in twin_blocks:
        index.claim(positions)
        block_counts.append(pairs_and_counts)
    if len(repeated := index.repeated_ids()):
        block_counts += _duplicate_corrections(box, kind, index, halos, IdIndex(repeated))
    all_pairs, counts = map(np.concatenate, zip(*block_counts, strict=True))
    pairs, inverse = np.unique(all_pairs, return_inverse=True)
    shared = np.bincount(inverse, counts).astype(np.int64)
    pairs, shared = pairs[shared > 0], shared[shared > 0]
    return _Overlaps(pairs >> 32, pairs & 0xFFFFFFFF, shared)


def _duplicate_corrections(
    box: Box, kind: str, index: IdIndex, halos: np.ndarray, repeated: IdIndex
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (pairs of halos, counts) to add for the particles that have a `repeated` ID.

    `index` has the IDs of the box's members, and `halos` their halos. So far, each copy in the twin
    was paired with the box's first. These counts undo that, and pair copies by their halos'
    distance. Reads the twin's IDs again. Raises a SourceError if an ID has far too many copies.
    """

    def copies_among(ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the IDs and halos of those members whose ID is repeated."""
        is_copy = repeated.find(ids) != ABSENT
        return ids[is_copy], labels[is_copy]

    ids, own_halos = copies_among(index.ids, halos[: len(index.ids)])
    twin_blocks = _map_member_blocks(box.nbody, kind, copies_among)
    twin_ids, twin_halos = map(np.concatenate, zip(*twin_blocks, strict=True))
    centers = []
    for each, copy_ids, copy_halos in ((box, ids, own_halos), (box.nbody, twin_ids, twin_halos)):
        duplicate, count = most_repeated(copy_ids)
        if count > MAX_COPIES:
            raise SourceError(
                f"{each.label}: halos cannot be matched, as its dark matter's IDs identify "
                f"nothing: {count:,} particles have the ID {duplicate}."
            )
        positions = each.catalog_columns(kind).read(POSITION_FIELDS[kind], copy_halos)
        centers.append(np.nan_to_num(positions.astype(float)) / each.size)
    own, twins = pair_copies(
        ids, twin_ids, lambda own, twins: squared_distances(centers[0][own], centers[1][twins])
    )
    counted = pack_label_pairs(index.find(twin_ids), halos, twin_halos)
    paired = pack_label_pairs(own.astype(np.int32), own_halos, twin_halos[twins])
    return [(counted, np.full(len(counted), -1)), (paired, np.ones(len(paired), int))]


def _best_pairs(halos: np.ndarray, partners: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Return, for each distinct halo in rising order, the index of its best pair.

    The arrays have an entry for each pair. The best has the most `shared` particles, and ties go to
    the partner with the lowest ID.
    """
    order = np.lexsort((partners, -shared, halos))
    return order[np.diff(halos[order], prepend=NO_ID) != 0]


def _match_table(
    overlaps: _Overlaps, sizes: np.ndarray, twin_sizes: np.ndarray, kind: str
) -> xr.Dataset:
    """Return the table of `match_halos`, with each halo's best match in the twin.

    `sizes` and `twin_sizes` count each halo's dark-matter particles. A halo without a match gets a
    `twin_id` of -1, and zeros elsewhere.
    """
    halos, twin_halos, shared = overlaps
    best = _best_pairs(halos, twin_halos, shared)
    matched = {
        "twin_id": twin_halos[best],
        "shared": shared[best],
        "fraction": shared[best] / sizes[halos[best]],
        "twin_fraction": shared[best] / twin_sizes[twin_halos[best]],
        "mutual": np.isin(best, _best_pairs(twin_halos, halos, shared)),
    }
    table = xr.Dataset(coords={ID: (ROW, np.arange(len(sizes)))}, attrs={"kind": kind})
    for name, values in matched.items():
        column = np.full(len(sizes), NO_ID if name == "twin_id" else 0, values.dtype)
        column[halos[best]] = values
        table[name] = ROW, column, {"long_name": _LONG_NAMES[name], "units": "1"}
    return table


def _check_same_numbering(box: Box, table: xr.Dataset, sizes: np.ndarray) -> None:
    """Raise a SourceError unless the pair of halos that shares most particles lies close together.

    If a box and its twin number their particles differently, halos match nothing, or far-off halos.
    """
    best, kind = table.isel({ROW: table.shared.values.argmax()}), table.attrs["kind"]
    if best.shared:
        position, twin_position = (
            each.catalog_columns(kind).read(POSITION_FIELDS[kind], best[name].values[None])
            for each, name in ((box, ID), (box.nbody, "twin_id"))
        )
        distance = np.linalg.norm(nearest_image((position - twin_position) / box.size, 1.0))
        if distance <= max_member_distance(sizes.max(), box.count("dm")):
            return
    raise SourceError(
        f"{box.label} and its twin do not number their dark matter alike, or began from "
        f"other phases: their {kind} share no IDs, or those that share most lie far apart."
    )
