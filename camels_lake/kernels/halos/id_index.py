"""A look-up table of 64-bit particle IDs, which needs only a few extra bytes for each ID."""

import numpy as np

from camels_lake.kernels.intrinsics.memory import prefetch
from camels_lake.runtime.compiling import inline, kernel

ABSENT = -1
# IDs are dense, and need no hashing, if their range is at most this many times their number.
_MAX_DENSE_SPACING = 3
BYTES_PER_ID = 8 + 4 * _MAX_DENSE_SPACING + 1  # the ID, its table slots and its count of claims

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_PREFETCH_ROWS = 16
_FILTER_BITS_PER_ID = 32


@inline
def _hash_slot(key: np.uint64, slots: int) -> np.int64:
    """Return the slot of a hash table at which the search for a key starts."""
    mixed = key * _GOLDEN
    mixed = (mixed ^ (mixed >> _HALF)) * _GOLDEN
    return np.int64(((mixed >> _HALF) * np.uint64(slots)) >> _HALF)


@inline
def _probe(key: np.uint64, keys: np.ndarray, table: np.ndarray) -> np.int64:
    """Return the hash table's slot that has a key's index, or the free slot where it belongs."""
    slot = _hash_slot(key, len(table))
    while table[slot] != ABSENT and keys[table[slot]] != key:
        slot = slot + 1 if slot + 1 < len(table) else np.int64(0)
    return slot


@kernel
def _insert_hashed(keys: np.ndarray, table: np.ndarray) -> int:
    """Fill the hash `table` with each key's index. Return a repeated key's index, or ABSENT."""
    repeated = ABSENT
    for index in range(len(keys)):
        prefetch(table, _hash_slot(keys[min(index + _PREFETCH_ROWS, len(keys) - 1)], len(table)))
        slot = _probe(keys[index], keys, table)
        if table[slot] == ABSENT:
            table[slot] = index
        else:
            repeated = index
    return repeated


@kernel
def _find_hashed(
    queries: np.ndarray, keys: np.ndarray, table: np.ndarray, indices: np.ndarray
) -> None:
    """Fill the output `indices` with each query's index in `keys`, or ABSENT, by the hash table."""
    last = len(queries) - 1
    for row in range(len(queries)):
        prefetch(table, _hash_slot(queries[min(row + 2 * _PREFETCH_ROWS, last)], len(table)))
        prefetch(
            keys,
            np.int64(
                max(0, table[_hash_slot(queries[min(row + _PREFETCH_ROWS, last)], len(table))])
            ),
        )
        indices[row] = table[_probe(queries[row], keys, table)]


@kernel
def _insert_dense(keys: np.ndarray, lowest: np.uint64, table: np.ndarray) -> int:
    """Set `table[key - lowest]` to each key's index. Return a repeated key's index, or ABSENT."""
    repeated = ABSENT
    for index in range(len(keys)):
        if table[keys[index] - lowest] == ABSENT:
            table[keys[index] - lowest] = index
        else:
            repeated = index
    return repeated


@kernel
def _find_dense(
    queries: np.ndarray, lowest: np.uint64, table: np.ndarray, indices: np.ndarray
) -> None:
    """Fill the output `indices` with `table[query - lowest]`, or ABSENT outside the table."""
    for row in range(len(queries)):
        slot = queries[row] - lowest  # unsigned, so an ID below the lowest becomes huge
        indices[row] = table[slot] if slot < np.uint64(len(table)) else ABSENT


@inline
def _filter_bit(key: np.uint64, words: int) -> tuple[np.uint64, np.uint64]:
    """Return which of a filter's 64-bit `words` has a key's bit, and that bit's mask."""
    mixed = (key ^ (key >> _HALF)) * _GOLDEN
    word = ((mixed >> _HALF) * np.uint64(words)) >> _HALF
    return word, np.uint64(1) << ((mixed >> np.uint64(26)) & np.uint64(63))


@kernel
def _fill_filter(keys: np.ndarray, words: np.ndarray) -> None:
    """Set each key's bit in the filter `words`."""
    for key in keys:
        word, mask = _filter_bit(key, len(words))
        words[word] |= mask


@kernel
def _pass_filter(queries: np.ndarray, words: np.ndarray, rows: np.ndarray) -> int:
    """Fill the output `rows` with those of the queries whose bits are set. Return their number."""
    count = np.uint64(0)
    for row in range(len(queries)):
        word, mask = _filter_bit(queries[row], len(words))
        rows[count] = row  # always written, so that there is no branch to mispredict
        count += np.uint64((words[word] & mask) != 0)
    return int(count)


@kernel
def _count_claims(indices: np.ndarray, claims: np.ndarray) -> None:
    """Add one to `claims` at each index other than ABSENT, up to a count of two."""
    for index in indices:
        if index != ABSENT and claims[index] < 2:
            claims[index] += 1


class IdIndex:
    """An index that finds the positions of IDs in an array. Several threads may `find` at once.

    `ids` is the array to search. It is kept as uint64, perhaps without a copy, so do not change it.
    The index is a hash table, or a direct one if the IDs are nearly consecutive, as dark matter's
    are. `duplicate` is an ID that occurs more than once, or None. `claims` says how often
    `claim` has counted each ID: 0, 1, or 2 for more than once.

    A signed ID stands for the unsigned number with the same bits. With `low_32_bits`, only the
    lowest 32 bits of any ID are kept and compared.
    """

    def __init__(self, ids: np.ndarray, *, low_32_bits: bool = False) -> None:
        """Build the table of the IDs' positions, and record a repeated ID in `duplicate`."""
        self.low_32_bits = low_32_bits
        self.ids = self._as_keys(ids)
        self._lowest = self.ids.min(initial=np.iinfo(np.uint64).max)
        span = int(self.ids.max(initial=0)) - int(self._lowest) + 1
        self._is_dense = 0 < span <= _MAX_DENSE_SPACING * len(ids)
        self._table = np.full(span if self._is_dense else len(ids) * 3 // 2 + 1, ABSENT, np.int32)
        if self._is_dense:
            repeated = _insert_dense(self.ids, self._lowest, self._table)
        else:
            repeated = _insert_hashed(self.ids, self._table)
        self.duplicate = None if repeated == ABSENT else int(self.ids[repeated])
        self.claims = np.zeros(len(ids), np.uint8)
        self._filter: np.ndarray | None = None

    def prepare_for_misses(self) -> None:
        """Make `matches` faster where most IDs are absent, with a bit filter of 4 bytes an ID."""
        if self._filter is None and not self._is_dense:
            words = np.zeros(len(self.ids) * _FILTER_BITS_PER_ID // 64 + 64, np.uint64)
            _fill_filter(self.ids, words)
            self._filter = words

    def _as_keys(self, ids: np.ndarray) -> np.ndarray:
        """Return IDs as a contiguous, writable uint64 array, the one type that the kernels take."""
        if self.low_32_bits or ids.dtype == np.int32:
            ids = ids.astype(np.uint32, copy=False)
        return np.require(ids, np.uint64, ["C", "W"])

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the index (int32) of each ID's first occurrence in `self.ids`, or else -1."""
        indices = np.empty(len(ids), np.int32)
        if self._is_dense:
            _find_dense(self._as_keys(ids), self._lowest, self._table, indices)
        else:
            _find_hashed(self._as_keys(ids), self.ids, self._table, indices)
        return indices

    def matches(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending positions of those `ids` that the index has, and `find` of them."""
        if self._filter is None:
            indices = self.find(ids)
            rows = np.flatnonzero(indices != ABSENT)
            return rows, indices[rows]
        keys, rows = self._as_keys(ids), np.empty(len(ids), np.int64)
        rows = rows[: _pass_filter(keys, self._filter, rows)]
        indices = self.find(keys[rows])
        return rows[indices != ABSENT], indices[indices != ABSENT]

    def claim(self, indices: np.ndarray) -> None:
        """Count the indices from `find` in `claims`, skipping -1. Only one thread may do so."""
        _count_claims(indices, self.claims)

    def repeated_ids(self) -> np.ndarray:
        """Return the distinct IDs that were claimed, and are listed or claimed more than once."""
        repeated = [np.empty(0, np.uint64)]
        if self.claims.max(initial=0) > 1:
            repeated.append(self.ids[self.claims > 1])
        if self.duplicate is not None:
            # Only the first occurrence of an ID is ever found, so the others are unclaimed.
            unclaimed = self.ids[self.claims == 0]
            repeated.append(unclaimed[self.claims[self.find(unclaimed)] > 0])
        return np.unique(np.concatenate(repeated))

    def unclaimed(self) -> np.ndarray:
        """Return the positions in `ids` of every occurrence of the IDs that were never claimed."""
        positions = np.flatnonzero(self.claims == 0)
        return positions[self.claims[self.find(self.ids[positions])] == 0]
