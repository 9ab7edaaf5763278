"""Finding 64-bit IDs among many others, in a few bytes for each beside the IDs themselves."""

import numpy as np

from camels_lake.kernels.intrinsics.memory import prefetch
from camels_lake.runtime.compiling import inline, kernel

ABSENT = -1
_MAX_DENSE_SPACING = (
    3  # numbers in their range for each ID, up to which the table has a slot for all
)
BYTES_PER_ID = 8 + 4 * _MAX_DENSE_SPACING + 1  # the ID, its share of the table, and its mark

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_PREFETCH_ROWS = 16


@inline
def _hash_slot(key: np.uint64, slots: int) -> np.int64:
    mixed = key * _GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * _GOLDEN
    return np.int64(((mixed >> _HALF) * np.uint64(slots)) >> _HALF)


@inline
def _probe(key: np.uint64, keys: np.ndarray, table: np.ndarray) -> np.int64:
    """The slot that holds a key, or the free one where it would go."""
    slot = _hash_slot(key, len(table))
    while table[slot] != ABSENT and keys[table[slot]] != key:
        slot = slot + 1 if slot + 1 < len(table) else np.int64(0)
    return slot


@kernel
def _insert_hashed(keys: np.ndarray, table: np.ndarray) -> int:
    repeated = ABSENT
    for place in range(len(keys)):
        prefetch(table, _hash_slot(keys[min(place + _PREFETCH_ROWS, len(keys) - 1)], len(table)))
        slot = _probe(keys[place], keys, table)
        if table[slot] == ABSENT:
            table[slot] = place
        else:
            repeated = place
    return repeated


@kernel
def _find_hashed(
    wanted: np.ndarray, keys: np.ndarray, table: np.ndarray, places: np.ndarray
) -> None:
    last = len(wanted) - 1
    for row in range(len(wanted)):
        prefetch(table, _hash_slot(wanted[min(row + 2 * _PREFETCH_ROWS, last)], len(table)))
        prefetch(
            keys,
            np.int64(
                max(0, table[_hash_slot(wanted[min(row + _PREFETCH_ROWS, last)], len(table))])
            ),
        )
        places[row] = table[_probe(wanted[row], keys, table)]


@kernel
def _insert_dense(keys: np.ndarray, least: np.uint64, table: np.ndarray) -> int:
    repeated = ABSENT
    for place in range(len(keys)):
        if table[keys[place] - least] == ABSENT:
            table[keys[place] - least] = place
        else:
            repeated = place
    return repeated


@kernel
def _find_dense(
    wanted: np.ndarray, least: np.uint64, table: np.ndarray, places: np.ndarray
) -> None:
    for row in range(len(wanted)):
        slot = wanted[row] - least  # which wraps around below zero
        places[row] = table[slot] if slot < np.uint64(len(table)) else ABSENT


@kernel
def _mark_claimed(places: np.ndarray, marks: np.ndarray) -> int:
    for place in places:
        if place != ABSENT:
            if marks[place]:
                return place
            marks[place] = True
    return ABSENT


def _as_keys(ids: np.ndarray) -> np.ndarray:
    return np.require(ids, np.uint64, ["C", "W"])


class IdIndex:
    """A table of IDs, hashed unless they are as dense as dark matter's. Threads may `find`."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = _as_keys(ids)
        self._least = self.ids.min(initial=np.iinfo(np.uint64).max)
        span = int(self.ids.max(initial=0)) - int(self._least) + 1
        self._is_dense = 0 < span <= _MAX_DENSE_SPACING * len(ids)
        self._table = np.full(span if self._is_dense else len(ids) * 3 // 2 + 1, ABSENT, np.int32)
        if self._is_dense:
            repeated = _insert_dense(self.ids, self._least, self._table)
        else:
            repeated = _insert_hashed(self.ids, self._table)
        self.duplicate = self._id_at(repeated)  # one of them, if any
        self.claimed = np.zeros(len(ids), bool)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The first place of each ID, or ABSENT."""
        places = np.empty(len(ids), np.int32)
        if self._is_dense:
            _find_dense(_as_keys(ids), self._least, self._table, places)
        else:
            _find_hashed(_as_keys(ids), self.ids, self._table, places)
        return places

    def claim(self, places: np.ndarray) -> int | None:
        """Mark what `find` gave as claimed. Returns an ID that is claimed twice, if any."""
        return self._id_at(_mark_claimed(places, self.claimed))

    def _id_at(self, place: int) -> int | None:
        return None if place == ABSENT else int(self.ids[place])
