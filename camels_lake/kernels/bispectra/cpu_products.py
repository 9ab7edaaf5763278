"""The CPU as a device for array code, with a compiled loop for the sums of triple products."""

import numpy as np

from camels_lake.kernels.bispectra.series import ArrayDevice, ProductSums
from camels_lake.kernels.intrinsics.simd import aligned_empty
from camels_lake.runtime.blas import one_blas_thread
from camels_lake.runtime.compiling import vector_kernel

BLOCK_NODES = 1 << 17
_COLUMNS = 2048  # that are summed in the values' own precision, while the rows are in the cache


def cpu_device(threads: int) -> ArrayDevice:
    """Return the CPU, with this many threads."""
    return ArrayDevice(
        np, threads, BLOCK_NODES, one_blas_thread, np.asarray, aligned_empty, _product_sums
    )


def _product_sums(factors: np.ndarray) -> ProductSums:
    """Return a function that sums the products of the rows `factors[product]` of an array.

    BLAS would spend most of its time copying the operands of such thin matrix products.
    """
    first, second, third = factors.T
    rows = factors.max() + 1
    # A tile is four first factors, one second and three thirds: 12 sums, which fit in registers.
    first_start = _tile_starts(first, second, 4)
    third_start = _tile_starts(third, first_start * rows + second, 3)
    numbers = np.ravel_multi_index((first_start, second, third_start), (rows,) * 3)
    numbers, tile_of = np.unique(numbers, return_inverse=True)
    tiles = np.stack(np.unravel_index(numbers, (rows,) * 3), axis=1)
    places = 12 * tile_of + 3 * (first - first_start) + third - third_start

    def sums_of(values: np.ndarray, columns: int) -> np.ndarray:
        """Return the float64 sum of each product over the first `columns` of the values."""
        sums = np.zeros((len(tiles), 12))
        _add_tiles(values, columns, tiles, sums)
        return sums.take(places)

    return sums_of


def _tile_starts(rows: np.ndarray, groups: np.ndarray, length: int) -> np.ndarray:
    """Return where the tile of each row starts, if tiles follow on from its group's least row."""
    least = np.full(groups.max() + 1, rows.max())
    np.minimum.at(least, groups, rows)
    return rows - (rows - least[groups]) % length


@vector_kernel
def _add_tiles(values: np.ndarray, columns: int, tiles: np.ndarray, sums: np.ndarray) -> None:
    """Add the sums of the products of rows i + a, j and l + c to the output `sums[tile, 3 a + c]`.

    `tiles` has (i, j, l). A row beyond the last is replaced by the last.
    """
    last, zero = len(values) - 1, values.dtype.type(0)
    for start in range(0, columns, _COLUMNS):
        span = np.uint64(start), np.uint64(min(start + _COLUMNS, columns))
        for tile in range(len(tiles)):
            a0, b, c0 = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
            a1, a2, a3 = min(a0 + 1, last), min(a0 + 2, last), min(a0 + 3, last)
            c1, c2 = min(c0 + 1, last), min(c0 + 2, last)
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = s11 = zero
            for at in range(span[0], span[1]):
                middle = values[b, at]
                u, v, w = middle * values[c0, at], middle * values[c1, at], middle * values[c2, at]
                a = values[a0, at]
                s0, s1, s2 = s0 + a * u, s1 + a * v, s2 + a * w
                a = values[a1, at]
                s3, s4, s5 = s3 + a * u, s4 + a * v, s5 + a * w
                a = values[a2, at]
                s6, s7, s8 = s6 + a * u, s7 + a * v, s8 + a * w
                a = values[a3, at]
                s9, s10, s11 = s9 + a * u, s10 + a * v, s11 + a * w
            totals = s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11
            for place in range(12):
                sums[tile, place] += totals[place]
