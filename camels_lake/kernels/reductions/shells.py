"""Sorting the particles around a centre into spherical shells or rings, and summing over them."""

import functools

import numpy as np

from camels_lake.kernels.reductions.histograms import guess_slot, make_bin_lookup
from camels_lake.kernels.spatial.cutouts import nearest_offset
from camels_lake.runtime.compiling import kernel

NO_LINE_OF_SIGHT = -1  # as the axis of sight, this asks for spherical shells


@functools.lru_cache(maxsize=16)
def shell_guesses(edges: tuple[float, ...]) -> np.ndarray:
    """Return the `guesses` of a `BinLookup` of squared distances, in units of the last edge."""
    return make_bin_lookup((np.array(edges) / edges[-1]) ** 2).guesses


@kernel
def rows_in_shells(
    spans: np.ndarray,
    positions: np.ndarray,
    scale: float,
    size: float,
    center: np.ndarray,
    edges: np.ndarray,
    guesses: np.ndarray,
    sight: int,
    half_depth: float,
    radius: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the (start, stop) spans that lie in a shell, and the shell of each.

    `size` is the side of the periodic box, and `scale` converts `positions` to the unit of the
    other lengths. `guesses` are the `shell_guesses` of the `edges`, or of any multiple of them. A
    shell includes its inner edge, and the last its outer edge too.

    With `sight=NO_LINE_OF_SIGHT` the shells are spherical. If `sight` is an axis, they are rings
    around it, which reach `half_depth` along it. In both cases, particles farther than `radius`
    from the centre are left out.
    """
    most = (spans[:, 1] - spans[:, 0]).sum()
    rows, distances, count = np.empty(most, np.uint32), np.empty(most), np.uint64(0)
    squares = edges * edges
    inner, outer, (cx, cy, cz) = squares[0], squares[-1], center
    of_x, of_y, of_z = 1.0 * (sight != 0), 1.0 * (sight != 1), 1.0 * (sight != 2)
    for start, stop in spans:
        for row in range(np.uint64(start), np.uint64(stop)):
            x = nearest_offset(positions[row, 0] * scale - cx, size)
            y = nearest_offset(positions[row, 1] * scale - cy, size)
            z = nearest_offset(positions[row, 2] * scale - cz, size)
            squared = of_x * x * x + of_y * y * y + of_z * z * z
            along = x if sight == 0 else y if sight == 1 else z if sight == 2 else 0.0
            within = (abs(along) <= half_depth) & (squared + along * along <= radius * radius)
            rows[count], distances[count] = row, squared
            count += np.uint64(within & (inner <= squared) & (squared <= outer))
    shells, inverse, last = np.empty(count, np.uint32), 1 / outer, np.uint32(len(edges) - 1)
    squares[-1] = np.nan  # which no distance reaches, so the last shell includes its outer edge
    for index in range(count):
        squared = distances[index]
        slot = min(guess_slot(squared * inverse, guesses), last)
        slot = np.uint32(slot + (squared >= squares[slot]))  # the usual step, without a branch
        while squared >= squares[slot]:
            slot = np.uint32(slot + 1)
        shells[index] = slot - 1
    return rows[:count], shells


@kernel
def add_to_shells(
    rows: np.ndarray, shells: np.ndarray, values: np.ndarray, sums: np.ndarray
) -> None:
    """Add the `values` of some `rows` to the entries `shells` of the output `sums`."""
    for index in range(len(rows)):
        sums[shells[index]] += values[rows[index]]
