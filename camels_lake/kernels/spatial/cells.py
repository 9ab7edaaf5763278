"""The spatial order of particles: a stable counting sort by cell, with x slowest."""

import itertools

import numpy as np

from camels_lake.kernels.intrinsics.memory import prefetch
from camels_lake.runtime.compiling import inline, kernel
from camels_lake.runtime.threads import cores, thread_map

# Slabs stay thin even in a small box, so that a fine mesh is painted a few planes at a time.
_FEWEST_SLABS = 128
_ROWS_PER_CELL = 64


def cell_grid_shape(rows: int) -> tuple[int, int, int]:
    """The grid for a box whose largest species has this many rows. Sides are powers of two."""
    side = 1 << max(0, round(np.log2(rows / _ROWS_PER_CELL) / 3))
    return max(side, _FEWEST_SLABS), side, side


@inline
def box_fraction(position: float, inverse_size: float) -> float:
    """A coordinate as a fraction of the periodic box, in [0, 1)."""
    fraction = position * inverse_size
    fraction -= np.floor(fraction)
    return fraction if fraction < 1.0 else 0.0


@inline
def wrapped_position(position: float, size: float) -> float:
    """Move a coordinate by whole boxes to the slab that it is stored in, which it may just miss."""
    boxes = np.rint(position * (1.0 / size) - box_fraction(position, 1.0 / size))
    return position - size * boxes


@kernel
def find_cells(
    positions: np.ndarray, size: float, shape: tuple[int, int, int], cells: np.ndarray
) -> int:
    """Fill `cells` with each particle's cell. Returns the first row that is not finite, or -1."""
    inverse_size = 1.0 / size
    for row in range(len(positions)):
        x, y, z = positions[row, 0], positions[row, 1], positions[row, 2]
        if not (np.isfinite(x) and np.isfinite(y) and np.isfinite(z)):
            return row
        slab = int(box_fraction(x, inverse_size) * shape[0])
        line = slab * shape[1] + int(box_fraction(y, inverse_size) * shape[1])
        cells[row] = line * shape[2] + int(box_fraction(z, inverse_size) * shape[2])
    return -1


@kernel
def _count_keys(keys: np.ndarray, counts: np.ndarray) -> None:
    for key in keys:
        counts[key] += 1


@kernel
def _starts_from_counts(counts: np.ndarray, offsets: np.ndarray) -> None:
    total = 0
    for key in range(counts.shape[1]):
        offsets[key] = total
        for part in range(counts.shape[0]):
            count = counts[part, key]
            counts[part, key] = total
            total += count
    offsets[-1] = total


@kernel
def _assign_ranks(keys: np.ndarray, next_place: np.ndarray) -> None:
    for row in range(len(keys)):
        key = keys[row]
        keys[row] = next_place[key]
        next_place[key] += 1


def rank_in_place(keys: np.ndarray, key_count: int) -> np.ndarray:
    """Replace each uint32 key by its row in stable sorted order. Returns where each key starts."""
    parts = np.array_split(keys, min(cores(), 8, 1 + len(keys) // (1 << 20)))
    counts = np.zeros((len(parts), key_count), np.uint32)
    offsets = np.empty(key_count + 1, np.uint32)
    list(thread_map(lambda pair: _count_keys(*pair), zip(parts, counts, strict=True)))
    _starts_from_counts(counts, offsets)
    list(thread_map(lambda pair: _assign_ranks(*pair), zip(parts, counts, strict=True)))
    return offsets


@kernel
def _scatter_rows(
    words: np.ndarray, places: np.ndarray, first: int, out: np.ndarray, unroll: tuple[int, ...]
) -> None:
    last = len(places) - 1
    for row in range(len(places)):
        prefetch(out, (np.int64(places[min(row + 32, last)]) - first) * out.shape[1])
        place = np.uint64(places[row] - first)
        for word in range(len(unroll) if len(unroll) < 4 else words.shape[1]):
            out[place, word] = words[row, word]


def scatter_rows(rows: np.ndarray, places: np.ndarray, out: np.ndarray, first: int = 0) -> None:
    """`out[places - first] = rows`, without the GIL, for rows of any type and shape."""
    size = rows[:1].nbytes
    word = next(f"u{width}" for width in (8, 4, 1) if size % width == 0)
    source, target = (array.reshape(len(array), -1).view(word) for array in (rows, out))
    # The length of a tuple is known at compile time, which unrolls the copy of a short row.
    _scatter_rows(source, places, first, target, (0,) * min(source.shape[1], 4))


def key_ranges(offsets: np.ndarray) -> list[tuple[int, int, int]]:
    """Each key that has rows, with the range of them."""
    spans = enumerate(itertools.pairwise(offsets.tolist()))
    return [(key, start, stop) for key, (start, stop) in spans if stop > start]
