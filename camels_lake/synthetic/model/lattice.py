"""The initial conditions: a Gaussian field on a lattice whose sites become the particles."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import fft

from camels_lake.runtime.threads import cores
from camels_lake.synthetic.model.cosmology import LinearCosmology

# The number of rows computed at a time. It is small enough to stay in the CPU cache, and it is the
# chunk length of the release's twins.
BLOCK_ROWS = 65536

_TILE_SIDE = 32


def split_into_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive slices of an array, each of at most `BLOCK_ROWS` rows."""
    return (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))


class Lattice:
    """A periodic box of `side` cubed sites, with a seeded Gaussian density field.

    A site is a lattice point, which becomes one particle of each kind. Sites are numbered with x
    slowest. `seed` fixes the field's phases, and `cosmology` its spectrum. `box_size` and all other
    lengths are in comoving kpc/h. `site_mass` is the mass of all matter per site, in 1e10 Msun/h.
    """

    def __init__(self, cosmology: LinearCosmology, side: int, box_size: float, seed: int) -> None:
        """Draw the density field's Fourier modes, with the cosmology's linear power spectrum."""
        self.cosmology, self.side, self.box_size, self.seed = cosmology, side, box_size, seed
        self.site_count = side**3
        self.spacing = box_size / side
        self.site_mass = cosmology.mean_density * self.spacing**3
        self.index_type = np.int32 if self.site_count < 2**31 else np.int64

        noise = np.random.default_rng(seed).standard_normal((side,) * 3, dtype=np.float32)
        self._modes = fft.rfftn(noise, norm="forward", workers=cores())
        k = np.sqrt(np.arange(1, side**2)) * 2 * np.pi / box_size
        self._scale_modes(self._modes, np.append(0, np.sqrt(cosmology.power(k) / self.spacing**3)))

    def cells_of(self, sites: np.ndarray) -> np.ndarray:
        """Return the (x, y, z) lattice indices of each site, as an (n, 3) array."""
        rows, z = np.divmod(sites, self.side)
        return np.stack([*np.divmod(rows, self.side), z], axis=1)

    def sites_of(self, cells: np.ndarray) -> np.ndarray:
        """Return the site number of each row of (x, y, z) lattice indices."""
        return cells @ np.array([self.side**2, self.side, 1], self.index_type)

    def overdensity(self, smoothing: float, side: int) -> np.ndarray:
        """Return today's linear overdensity, Gaussian-smoothed, on a mesh of `side` cubed cells.

        `smoothing` is the Gaussian's radius in kpc/h. The mesh must be no finer than the lattice.
        """
        kept = _integer_frequencies(side)
        modes = self._modes[np.ix_(kept, kept, np.arange(side // 2 + 1))]
        return _to_mesh(self._scale_modes(modes, self._gaussian_filter(smoothing)))

    def displacement(self, smoothing: float) -> np.ndarray:
        """Return today's Zel'dovich displacement of each site, (n, 3), from the smoothed field.

        The result and `smoothing`, the radius of the Gaussian filter, are in comoving kpc/h.
        """
        weights = self._gaussian_filter(smoothing) / np.maximum(np.arange(self.side**2), 1)
        gradient = 1j * _integer_frequencies(self.side) * self.box_size / (2 * np.pi)
        displacement = np.empty((self.site_count, 3), np.float32)
        for axis, slope in enumerate(np.ix_(gradient, gradient, gradient[: self.side // 2 + 1])):
            modes = self._scale_modes(self._modes * slope.astype(np.complex64), weights)
            displacement[:, axis] = _to_mesh(modes).ravel()
        return displacement

    @cached_property
    def morton_order(self) -> np.ndarray:
        """All sites along a Morton curve, which imitates a simulation code's domain order."""
        tile = _morton_cells(min(_TILE_SIDE, self.side))
        parts = []
        for corner in _morton_cells(-(-self.side // _TILE_SIDE)) * _TILE_SIDE:
            cells = corner + tile
            if corner.max() + _TILE_SIDE > self.side:
                cells = cells[(cells < self.side).all(axis=1)]
            parts.append(self.sites_of(cells))
        return np.concatenate(parts)

    def _gaussian_filter(self, smoothing: float) -> np.ndarray:
        """Return a Gaussian filter of radius `smoothing`, indexed by squared integer frequency."""
        return np.exp(-0.5 * (2 * np.pi * smoothing / self.box_size) ** 2 * np.arange(self.side**2))

    @staticmethod
    def _scale_modes(modes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Multiply `modes` in place by `weights[squared integer frequency]`, and return them."""
        squares = _integer_frequencies(len(modes)) ** 2
        in_plane = squares[:, None] + squares[: modes.shape[2]]
        # Denormal numbers would slow the transforms down many times.
        weights = np.where(weights > 1e-12 * weights.max(), weights, 0).astype(np.float32)
        for plane, square in zip(modes, squares, strict=True):
            plane *= weights[square + in_plane]
        return modes


def _integer_frequencies(side: int) -> np.ndarray:
    """Return the signed integer frequencies of an FFT of length `side`, in FFT order."""
    return fft.ifftshift(np.arange(side) - side // 2)


def _to_mesh(modes: np.ndarray) -> np.ndarray:
    """Return the real mesh that has these Fourier modes, which may be overwritten."""
    shape = (len(modes),) * 3
    return fft.irfftn(modes, shape, norm="forward", overwrite_x=True, workers=cores())


def _morton_cells(side: int) -> np.ndarray:
    """Return the (x, y, z) indices of all cells of a cube, in Morton order."""
    octants = np.indices((2, 2, 2), np.int32).reshape(3, 8).T
    cells = np.zeros((1, 3), np.int32)
    for _ in range((side - 1).bit_length()):
        cells = (2 * cells[:, None] + octants).reshape(-1, 3)
    return cells[(cells < side).all(axis=1)]
