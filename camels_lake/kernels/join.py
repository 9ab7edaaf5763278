"""Finding 64-bit IDs among many others, in six bytes for each beside the IDs themselves."""

import numpy as np

from camels_lake.jit import inline, kernel
from camels_lake.kernels.machine import prefetch

ABSENT = -1
BYTES_PER_ID = 15  # the ID, its share of the table, and its mark

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_AHEAD = 16


@inline
def _home(key: np.uint64, slots: int) -> np.int64:
    mixed = key * _GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * _GOLDEN
    return np.int64(((mixed >> _HALF) * np.uint64(slots)) >> _HALF)


@inline
def _slot(key: np.uint64, keys: np.ndarray, table: np.ndarray) -> np.int64:
    """The slot that holds a key, or the free one where it would go."""
    slot = _home(key, len(table))
    while table[slot] != ABSENT and keys[table[slot]] != key:
        slot = slot + 1 if slot + 1 < len(table) else np.int64(0)
    return slot


@kernel
def _insert(keys: np.ndarray, table: np.ndarray) -> int:
    repeated = ABSENT
    for place in range(len(keys)):
        prefetch(table, _home(keys[min(place + _AHEAD, len(keys) - 1)], len(table)))
        slot = _slot(keys[place], keys, table)
        if table[slot] == ABSENT:
            table[slot] = place
        else:
            repeated = place
    return repeated


@kernel
def _find(wanted: np.ndarray, keys: np.ndarray, table: np.ndarray, places: np.ndarray) -> None:
    last = len(wanted) - 1
    for row in range(len(wanted)):
        prefetch(table, _home(wanted[min(row + 2 * _AHEAD, last)], len(table)))
        prefetch(keys, np.int64(max(0, table[_home(wanted[min(row + _AHEAD, last)], len(table))])))
        places[row] = table[_slot(wanted[row], keys, table)]


@kernel
def _mark(places: np.ndarray, marks: np.ndarray) -> int:
    for place in places:
        if place != ABSENT:
            if marks[place]:
                return place
            marks[place] = True
    return ABSENT


def _as_keys(ids: np.ndarray) -> np.ndarray:
    return np.require(ids, np.uint64, ["C", "W"])


class IdIndex:
    """A hash table of IDs. Threads may share one for `find`."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = _as_keys(ids)
        self._table = np.full(len(ids) * 3 // 2 + 1, ABSENT, np.int32)
        self.duplicate = self._id_at(_insert(self.ids, self._table))  # one of them, if any
        self.claimed = np.zeros(len(ids), bool)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The first place of each ID, or ABSENT."""
        places = np.empty(len(ids), np.int32)
        _find(_as_keys(ids), self.ids, self._table, places)
        return places

    def claim(self, places: np.ndarray) -> int | None:
        """Mark what `find` gave as claimed. Returns an ID that is claimed twice, if any."""
        return self._id_at(_mark(places, self.claimed))

    def _id_at(self, place: int) -> int | None:
        return None if place == ABSENT else int(self.ids[place])
