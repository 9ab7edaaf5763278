"""Sums over gas cells, each in one pass and in double precision."""

import numpy as np

from camels_lake.runtime.compiling import kernel, vector_kernel


@vector_kernel
def add_ionisation_sums(
    sums: np.ndarray,
    mass: np.ndarray,
    volume: np.ndarray,
    neutral: np.ndarray,
    electrons: np.ndarray,
    counted: np.ndarray,
) -> None:
    """Add the sums that the ionised fractions of gas need to the output `sums`, of length 7.

    They are the mass and the volume of all cells, and then five sums over the `counted` cells:
    their mass, volume, ionised mass, ionised volume, and mass times `electrons`. The other
    arguments are over the cells: `neutral` is the neutral fraction, and `counted` is a Boolean
    mask. The abundances of a cell that is not counted are ignored, even if they are NaN.
    """
    all_mass = all_volume = counted_mass = counted_volume = 0.0
    ionised_mass = ionised_volume = electron_mass = 0.0
    for cell in range(len(mass)):
        cell_mass, cell_volume = np.float64(mass[cell]), np.float64(volume[cell])
        all_mass += cell_mass
        all_volume += cell_volume
        # All values are loaded first, so that the choices need no branch.
        is_counted, cell_neutral, cell_electrons = counted[cell], neutral[cell], electrons[cell]
        cell_mass = cell_mass if is_counted else np.float64(0)
        cell_volume = cell_volume if is_counted else np.float64(0)
        ionised = 1.0 - cell_neutral if is_counted else 0.0
        counted_mass += cell_mass
        counted_volume += cell_volume
        ionised_mass += cell_mass * ionised
        ionised_volume += cell_volume * ionised
        electron_mass += cell_mass * (np.float64(cell_electrons) if is_counted else 0.0)
    sums[0] += all_mass
    sums[1] += all_volume
    sums[2] += counted_mass
    sums[3] += counted_volume
    sums[4] += ionised_mass
    sums[5] += ionised_volume
    sums[6] += electron_mass


@vector_kernel
def add_line_fit_sums(
    sums: np.ndarray, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> None:
    """Add the weighted sums of 1, x, y, x², xy and y², for a least-squares line, to `sums`.

    `sums` is the output, of length 6. Without `weights`, each point has a weight of one.
    """
    total = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
    for row in range(len(x)):
        weight = 1.0 if weights is None else np.float64(weights[row])
        weighted_x, weighted_y = weight * x[row], weight * y[row]
        total += weight
        sum_x += weighted_x
        sum_y += weighted_y
        sum_xx += weighted_x * x[row]
        sum_xy += weighted_x * y[row]
        sum_yy += weighted_y * y[row]
    for index, value in enumerate((total, sum_x, sum_y, sum_xx, sum_xy, sum_yy)):
        sums[index] += value


@kernel
def rows_within_limits(x: np.ndarray, y: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows at which x and y both lie strictly between their limits.

    `limits` is [[x_low, x_high], [y_low, y_high]]. Rows with NaN are left out.
    """
    rows, count = np.empty(len(x), np.intp), 0
    (x_low, x_high), (y_low, y_high) = limits
    for row in range(len(x)):
        rows[count] = row
        count += (x[row] > x_low) & (x[row] < x_high) & (y[row] > y_low) & (y[row] < y_high)
    return rows[:count]
