"""Discs and compensated apertures, convolved with a Gaussian beam, as tables for the kernel."""

import functools
import math

import numpy as np
from scipy.special import chndtr

from camels_lake.kernels.reductions.radial_filters import TabulatedFilters
from camels_lake.stats.imaging.angles import RING_RADIUS, SIGMA_PER_FWHM

_TAIL = 5  # in sigma; a disc gets under 3e-7 of a particle that is this far outside it
_NODES_PER_SIGMA = 32  # with which a particle's weight is within 1e-4 of the filter's


@functools.lru_cache(maxsize=8)
def aperture_filters(radii: tuple[float, ...], beam: float, compensated: bool) -> TabulatedFilters:
    """Return the weight of a particle in each aperture, by its distance from the centre.

    `radii`, the beam's full width at half maximum and the result's reach are in arcminutes.
    """
    inner = np.array(radii)
    outer = RING_RADIUS * inner if compensated else inner
    if beam == 0:
        edges = np.union1d(inner, outer)
        discs, wider = (
            1.0 * (np.append(edges, np.inf) <= each[:, None]) for each in (inner, outer)
        )
        reach, ring_edges = edges[-1], edges / edges[-1]
    else:
        sigma = beam * SIGMA_PER_FWHM
        reach, ring_edges = outer[-1] + _TAIL * sigma, np.empty(0)
        nodes = np.linspace(0, reach, math.ceil(_NODES_PER_SIGMA * reach / sigma) + 1)
        discs, wider = (_blurred_discs(each, sigma, nodes) for each in (inner, outer))
    values = 2 * discs - wider if compensated else discs
    return TabulatedFilters(values, float(reach), ring_edges)


def _blurred_discs(radii: np.ndarray, sigma: float, nodes: np.ndarray) -> np.ndarray:
    """Return the share of a Gaussian around each node that falls in each disc, over (disc, node).

    The values suit linear interpolation, whose integral is then exactly the disc's area.
    """
    radius, distance = np.broadcast_arrays(radii[:, None] / sigma, nodes / sigma)
    shares, rim = 1.0 * (distance < radius), abs(distance - radius) < 2 * _TAIL
    shares[rim] = chndtr(radius[rim] ** 2, 2, distance[rim] ** 2)
    # On average, a chord lies above its curve by a twelfth of the second difference.
    shares -= np.diff(np.pad(shares, ((0, 0), (1, 1)), "reflect"), 2) / 12
    shares[:, -1] = 0
    areas = 2 * np.pi * nodes[1] * np.maximum(nodes, nodes[1] / 6)  # under each node's triangle
    return shares * (np.pi * radii**2 / (shares * areas).sum(axis=1))[:, None]
