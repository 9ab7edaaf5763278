"""Coarser grids for large splines, so that a particle's cost does not grow with the resolution.

Level 0 is the map or grid itself, and each further level has cells 1.4 times as wide. A particle
goes to the first level on which it spans few enough cells. At the end, each coarse cell is smoothed
over the pixels as a quadratic B-spline, which conserves mass and makes nothing negative. That
blurs the particle, so it is first shrunk to make up for it.

Spheres stay on level 0. Blurring the sharp rim of a dense one would change the weighted means of
the thin gas around it many times over.
"""

import math
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.imaging.footprints import PixelWindow
from camels_lake.runtime.compiling import inline, kernel

_LARGEST_RADIUS = 5.0  # the largest radius on any level, in that level's cells

# A coarse level subtracts this from the square of a radius in cells, to offset its blur. A spline's
# variance is 3/40 of that square, and a cell and its B-spline add 1/12 + 1/4 to the variance. The
# pixels are closest to the exact ones if only seven eighths of that increase is offset.
_SHRINKAGE = 7 / 8 * (1 / 3) / (3 / 40)

_TAPS = 4  # the most coarse cells that reach one pixel, along one axis


class GridLevel(NamedTuple):
    """One level: a grid of some coarseness, and the range of particle radii deposited on it.

    The defaults describe the map or grid itself, with all particles at their full radii.
    """

    cells: int  # the cells along a side, borders included
    cells_per_pixel: float = 1.0
    border: int = 0  # cells beyond each edge of the window, whose B-splines reach into it
    above: float = -math.inf  # the level takes radii above this, in pixels
    up_to: float = math.inf  # the largest radius that it takes, in pixels
    shrinkage: float = 0.0  # subtracted from the square of a radius in cells, to offset the blur

    def window(self, pixels: PixelWindow) -> PixelWindow:
        """Return the window whose pixels are this level's cells, given the window of level 0."""
        if not self.border:
            return pixels
        cell = 1 / (pixels.scale * self.cells_per_pixel)
        x, y, z = (low - self.border * cell for low in pixels.origin)
        return PixelWindow(pixels.size, (x, y, z), self.cells * cell, self.cells)


# The columns of a map's table of levels: the fields of `GridLevel`, and its first cell in the sums.
CELLS, CELLS_PER_PIXEL, BORDER, ABOVE, UP_TO, SHRINKAGE, FIRST_CELL = range(7)


def plan_levels(window: PixelWindow, kernel: str, largest_radius: float) -> list[GridLevel]:
    """Return the levels that a smoothing kernel needs for radii up to `largest_radius`.

    A level is a grid for one range of radii. The first is the window itself, and the others are
    ever coarser. `largest_radius` is in the unit of the positions. The last level also takes any
    larger particle, which only costs more time. Kernels other than "spline" have one level.
    """
    pixels = window.pixels
    if kernel != "spline":
        return [GridLevel(pixels)]
    levels = [GridLevel(pixels, up_to=_LARGEST_RADIUS)]
    while levels[-1].up_to < largest_radius * window.scale:
        ratio = 0.5 ** (len(levels) / 2)
        cells = math.ceil(pixels * ratio)
        if window.width == window.size:
            ratio = cells / pixels  # whole cells fill the box, so it stays periodic
        radii = levels[-1].up_to, _LARGEST_RADIUS / ratio
        levels.append(GridLevel(cells + 2, ratio, 1, *radii, _SHRINKAGE))
    return [*levels[:-1], levels[-1]._replace(up_to=math.inf)]


@inline
def level_for(radius: float, table: np.ndarray) -> int:
    """Return the number of the level that takes a radius in pixels, from a table of levels."""
    level = 0
    while radius > table[level, UP_TO]:
        level += 1
    return level


@inline
def radius_on_level(radius: float, cells_per_pixel: float, shrinkage: float) -> float:
    """Return a radius converted from pixels to a level's cells, and shrunk to offset the blur."""
    if shrinkage == 0:
        return radius
    cells = radius * cells_per_pixel
    return np.sqrt(cells * cells - shrinkage)


def add_coarse_level(level: GridLevel, coarse: np.ndarray, first: int, fine: np.ndarray) -> None:
    """Interpolate a coarse level's sums to the pixels, and add them to the output `fine`.

    Both arrays have two or three spatial axes, and then one of channels. `fine` is contiguous, and
    is the part of the map or grid that starts at row `first`.
    """
    ratio = level.cells_per_pixel
    low = int(first * ratio)
    part = np.ascontiguousarray(coarse[low : int((first + len(fine)) * ratio) + _TAPS])
    if not part.any():
        return
    for axis in range(fine.ndim - 2, 0, -1):
        wider = np.zeros((*part.shape[:axis], *fine.shape[axis:]))
        before = math.prod(part.shape[:axis])
        source, target = (array.reshape(before, array.shape[axis], -1) for array in (part, wider))
        _refine_axis(source, 0, ratio, 0, target)
        part = wider
    _refine_axis(part.reshape(1, len(part), -1), low, ratio, first, fine.reshape(1, len(fine), -1))


@inline
def _b_spline_below(offset: float) -> float:
    """Return the integral of the quadratic B-spline up to `offset` cells from its centre."""
    distance = min(abs(offset), 1.5)
    beyond = ((1.5 - distance) ** 3 - 3 * max(0.5 - distance, 0.0) ** 3) / 6
    return 1 - beyond if offset > 0 else beyond


@kernel
def _refine_axis(
    coarse: np.ndarray, first_cell: int, ratio: float, first_pixel: int, fine: np.ndarray
) -> None:
    """Share the cells along the middle axis of `coarse` among the pixels of the output `fine`.

    Both arrays have three axes. Their middle axes start at `first_cell` and at `first_pixel`, and
    `ratio` is the number of cells per pixel.
    """
    pixels = fine.shape[1]
    cells, weights = np.empty((pixels, _TAPS), np.uint64), np.empty((pixels, _TAPS))
    for pixel in range(pixels):
        low, high = (first_pixel + pixel) * ratio, (first_pixel + pixel + 1) * ratio
        for tap in range(_TAPS):
            cell = int(low) + tap
            centre = cell - 0.5  # the first cell is the border
            weights[pixel, tap] = _b_spline_below(high - centre) - _b_spline_below(low - centre)
            cells[pixel, tap] = min(cell - first_cell, coarse.shape[1] - 1)
    for outer in range(len(fine)):
        for pixel in range(pixels):
            a, b, c, d = cells[pixel, 0], cells[pixel, 1], cells[pixel, 2], cells[pixel, 3]
            for inner in range(np.uint64(fine.shape[2])):
                fine[outer, pixel, inner] += (
                    weights[pixel, 0] * coarse[outer, a, inner]
                    + weights[pixel, 1] * coarse[outer, b, inner]
                    + weights[pixel, 2] * coarse[outer, c, inner]
                    + weights[pixel, 3] * coarse[outer, d, inner]
                )
