"""Indexes in memory, for a layer of particles in which many apertures share the same cells.

A layer is a group of x slabs that `ApertureScan` reads at once.

The high-resolution region of a zoom, or a rich cluster, fills only a few cells of the stored index.
Testing all their particles against each of thousands of small halos would take far longer than
reading them. So the layer is sorted once more, and each aperture tests only its own candidates.
"""

import numpy as np

from camels_lake.box.particles.apertures import Apertures
from camels_lake.kernels.spatial.cells import find_cells, rank_in_place, scatter_rows
from camels_lake.kernels.spatial.cutouts import (
    covering_patches,
    merge_row_ranges,
    patch_row_ranges,
)

# Sorting pays once each particle of a layer would be tested this many times.
_TESTS_PER_ROW = 16

_GRID_SHAPE = 64, 64, 64
_MAX_REPEATS = 1 << 16  # the most times that the grid repeats along a side of the box
# An aperture with fewer rows to test gains nothing from an index.
_FEW_ROWS = 4096
# Collecting and sorting a candidate takes about as long as testing this many rows in order.
_CANDIDATE_COST = 8


def is_crowded(rows_to_test: np.ndarray, rows: int) -> bool:
    """Return whether a layer of `rows` is worth an index, given what each aperture would test."""
    return bool(rows_to_test[rows_to_test >= _FEW_ROWS].sum() > _TESTS_PER_ROW * rows)


class LayerIndex:
    """The rows of a layer, sorted by a key. A subclass says which keys an aperture can contain."""

    def __init__(self, keys: np.ndarray, key_count: int) -> None:
        """Sort the rows by their uint32 `keys`, which are below `key_count` and are overwritten."""
        self._offsets = rank_in_place(keys, key_count).astype(np.int64)
        self._order = np.empty_like(keys)
        scatter_rows(np.arange(len(keys), dtype=keys.dtype), keys, self._order)

    def _spans(self, number: int) -> np.ndarray:
        """Return the (start, stop) ranges of the sorted order in which an aperture's rows lie."""
        raise NotImplementedError

    def candidates(self, number: int, rows_to_test: int) -> np.ndarray | None:
        """Return ascending rows of the layer that include all those of the aperture `number`.

        Returns None if it is quicker to test the `rows_to_test` that the stored index gives.
        """
        if rows_to_test < _FEW_ROWS:
            return None
        spans = self._spans(number)
        if _CANDIDATE_COST * (spans[:, 1] - spans[:, 0]).sum() > rows_to_test:
            return None
        return np.sort(self._order.take(merge_row_ranges(spans)[0])).astype(np.int64)


class PositionIndex(LayerIndex):
    """An index for spheres and cuboids: a fine grid, repeated periodically to fill the box.

    Its cells are about as large as a typical aperture, wherever the crowded region lies. Particles
    from different repeats share a cell, and the exact test tells them apart.
    """

    def __init__(self, positions: np.ndarray, apertures: Apertures, numbers: np.ndarray) -> None:
        """Sort a layer's `positions`, in code units, for the apertures `numbers` that reach it."""
        self._numbers, chosen = numbers, apertures[numbers]
        half_sides = chosen.bounding_half_widths
        side = max(_GRID_SHAPE[0] * float(np.median(half_sides)), chosen.size / _MAX_REPEATS)
        period = chosen.size / max(1, int(chosen.size / side))
        self._patches = covering_patches(chosen.centers, half_sides, period, _GRID_SHAPE)
        cells = np.zeros(len(positions), np.uint32)
        find_cells(positions, period / chosen.scale, _GRID_SHAPE, cells)
        super().__init__(cells, int(np.prod(_GRID_SHAPE)))

    def _spans(self, number: int) -> np.ndarray:
        """Return the ranges of the sorted order that lie in the cells that an aperture touches."""
        at = self._numbers.searchsorted(number)
        return patch_row_ranges(self._patches[at : at + 1], _GRID_SHAPE, 0, self._offsets)[0]


class OwnerIndex(LayerIndex):
    """An index for the members of halos, which sorts the particles by their owner."""

    def __init__(self, owners: np.ndarray, owner_ranges: np.ndarray) -> None:
        """Sort a layer's `owners`. `owner_ranges` are those of `Membership.locate`."""
        self._owner_ranges = owner_ranges
        last = max(int(owners.max(initial=0)), int(owner_ranges.max()))
        super().__init__((owners + 1).astype(np.uint32), last + 2)  # key 0 is for no owner

    def _spans(self, number: int) -> np.ndarray:
        """Return the ranges of the sorted order that an object and its subhalos own."""
        own, first, stop = self._owner_ranges[number] + 1
        return self._offsets[[[own, own + 1], [first, stop]]]
