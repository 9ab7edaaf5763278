"""Periodic fields as series of cosines and sines, and their transforms by matrix products.

A series is an array over (p_x, n_x, p_y, p_z, n_y, n_z). It has the amplitude of the product of
three waves of n >= 0 periods across the box, each a cosine where p = 0 and a sine where p = 1. The
series of a field that is even along every axis has only the cosines.

A shell has far fewer n along an axis than a mesh has nodes, so small matrix products beat an FFT,
and the mesh can have any even size. Its nodes are at the centres of cells, so the waves are needed
in one octant only: the other seven are its mirror images. `half` is half the mesh's side.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.bispectra.triangles import Shell
from camels_lake.runtime.threads import thread_for_each

_MIRRORS = np.array([[1, 1], [1, -1]])
# The sign of each of a series' eight parts, in each of the eight octants. It is symmetric.
_OCTANT_SIGNS = np.kron(np.kron(_MIRRORS, _MIRRORS), _MIRRORS)

# Given rows of values and a number of columns, returns the sum of each of some triple products.
ProductSums = Callable[[Any, int], np.ndarray]


class ArrayDevice(NamedTuple):
    """What array code needs to know of the CPU or the GPU."""

    xp: Any  # the module NumPy or CuPy
    threads: int
    block_nodes: int  # about how many of a mesh's nodes to work on at a time
    matrix_context: Callable[[], AbstractContextManager[None]]  # for a thread's matrix products
    on_host: Callable[[Any], np.ndarray]
    empty: Callable[[tuple[int, ...], Any], Any]
    product_sums: Callable[[np.ndarray], ProductSums]  # takes row numbers over (product, factor)

    def for_each(self, work: Callable[..., None], items: Iterable[Any], **options: Any) -> None:
        """Call `thread_for_each` on the device's threads, for work that multiplies matrices."""

        def in_context(*arguments: Any) -> None:
            """Work on one item."""
            with self.matrix_context():
                work(*arguments)

        thread_for_each(in_context, items, threads=self.threads, **options)

    def for_each_slice(self, work: Callable[[slice], None], count: int, nodes_each: int) -> None:
        """Call `work` on slices that divide `count` planes, of `nodes_each`, into blocks."""
        step = max(1, 4 * self.block_nodes // nodes_each)
        blocks = [slice(first, min(first + step, count)) for first in range(0, count, step)]
        thread_for_each(work, blocks, threads=self.threads)


def squared_lengths(reach: int, xp: Any) -> Any:
    """Return |n|^2 over (n_x, n_y, n_z), for components from 0 to `reach`."""
    squares = xp.arange(reach + 1, dtype=np.int32) ** 2
    return squares[:, None, None] + (squares[:, None] + squares)


def series_of_ones(reach: int, xp: Any) -> Any:
    """Return the even, float64 series of the field whose modes are all 1.

    Its amplitudes are the numbers of modes that differ from each n only in sign.
    """
    signs = xp.asarray([1.0] + [2.0] * reach)
    return (signs[:, None, None] * (signs[:, None] * signs))[None, :, None, None]


def series_of_modes(modes: Any, device: ArrayDevice) -> Any:
    """Return the float32 series of a real field, given its modes as `rfftn` of an odd mesh."""
    xp, count = device.xp, modes.shape[2]
    series = xp.empty((2, count, 2, 2, count, count), np.float32)
    negative = -xp.arange(count)

    def convert(xs: slice) -> None:
        """Fill in a slice of n_x."""
        up, down = modes[xs], modes[negative[xs]]
        for p_x, along_x in enumerate([up + down, (up - down) * np.complex64(1j)]):
            up, down = along_x[:, :count], along_x[:, negative]
            for p_y, along_y in enumerate([up + down, (up - down) * np.complex64(1j)]):
                series[p_x, xs, p_y, 0] = 2 * along_y.real
                series[p_x, xs, p_y, 1] = -2 * along_y.imag

    device.for_each_slice(convert, count, 8 * count**2)
    # Along each axis, n = 0 is its own negative, and was counted twice.
    series[:, 0] *= 0.5
    series[..., 0, :] *= 0.5
    series[..., 0] *= 0.5
    series[:, :, :, 1, :, 0] = 0
    return series


def power_series(first: Any, second: Any, device: ArrayDevice) -> Any:
    """Return the even part of the series with the modes Re(first conj(second)), in float64."""
    count = first.shape[1]
    power = series_of_ones(count - 1, device.xp)

    def multiply(xs: slice) -> None:
        """Fill in a slice of n_x."""
        products = (first[:, xs] * second[:, xs]).sum(axis=(0, 2, 3), keepdims=True)
        power[:, xs] = products / power[:, xs]

    device.for_each_slice(multiply, count, 8 * count**2)
    return power


def sums_by_length(amplitudes: Any, device: ArrayDevice) -> np.ndarray:
    """Return the float64 sums of a series' amplitudes for each |n|^2, on the host."""
    xp, count = device.xp, amplitudes.shape[1]
    folded = amplitudes.sum(axis=(0, 2, 3)).astype(np.float64, copy=False)
    lengths = squared_lengths(count - 1, xp).ravel()
    return device.on_host(xp.bincount(lengths, folded.ravel(), (count + 1) ** 2))


def sums_in_shells(by_length: np.ndarray, shells: list[Shell] | tuple[Shell, ...]) -> np.ndarray:
    """Return the sum within each shell of an array over |n|^2."""
    return np.array([by_length[start:stop].sum() for start, stop in shells])


def up_to(series: Any, reach: int) -> Any:
    """Return a view of a series without the n that exceed `reach`."""
    return series[:, : reach + 1, :, :, : reach + 1, : reach + 1]


@lru_cache(maxsize=16)
def _waves(half: int, reach: int, dtype: np.dtype) -> np.ndarray:
    """Return the cosines and sines at the nodes of half a mesh's side, over (p, node, n)."""
    steps = np.outer(2 * np.arange(half) + 1, np.arange(reach + 1)) % (4 * half)
    angles = steps * (np.pi / (2 * half))
    return np.array([np.cos(angles), np.sin(angles)], dtype)


class MeshTransform:
    """The transform between series like `example`, up to `reach`, and a mesh of side 2 `half`.

    Values on the mesh are flat, over (octant, x, y, z). An even series has only one octant.
    """

    def __init__(self, half: int, reach: int, example: Any, xp: Any) -> None:
        """Put the matrices of the transform on the device."""
        self.half, self.parts, self.dtype, self._xp = half, len(example), example.dtype, xp
        waves = _waves(half, reach, self.dtype)[: self.parts]
        self._to_nodes = xp.asarray(waves)
        self._to_numbers = xp.asarray(np.ascontiguousarray(waves.swapaxes(1, 2)))
        self._signs = xp.asarray(_OCTANT_SIGNS.astype(self.dtype))

    def shell_along_x(self, series: Any, shell: Shell, xs: slice) -> Any:
        """Return a series' part in a shell at a slice of x, over (p_x, p_y, p_z, x, n_y, n_z)."""
        xp, count, parts = self._xp, shell.reach + 1, self.parts
        lengths = squared_lengths(shell.reach, xp)
        inside = ((lengths >= shell.start) & (lengths < shell.stop)).astype(self.dtype)
        amplitudes = up_to(series, shell.reach) * inside[:, None, None]
        planes = self._to_nodes[:, xs, :count] @ amplitudes.reshape(parts, count, -1)
        return planes.reshape(parts, -1, parts, parts, count, count).transpose(0, 2, 3, 1, 4, 5)

    def to_values(self, planes: Any, out: Any) -> None:
        """Transform some x of `shell_along_x` along y and z, and write the values to `out`."""
        xp, count, parts = self._xp, planes.shape[-1], self.parts
        lines = xp.empty((*planes.shape[:4], self.half, count), self.dtype)
        xp.matmul(self._to_nodes[:, None, None, :, :count], planes, out=lines)
        lines, along_z = lines.reshape(parts, parts, parts, -1, count), self._to_numbers[:, :count]
        if parts == 1:
            xp.matmul(lines, along_z, out=out.reshape(1, 1, 1, -1, self.half))
        else:
            xp.matmul(self._signs, (lines @ along_z).reshape(8, -1), out=out.reshape(8, -1))

    def from_values(self, values: Any, count: int) -> Any:
        """Return the sums over y and z of values times each wave with n < `count`.

        The result is over (p_x, x, p_y, p_z, n_y, n_z).
        """
        parts = (self.parts,) * 3
        if self.parts > 1:
            values = self._signs @ values.reshape(8, -1)
        lines = values.reshape(*parts, -1, self.half) @ self._to_nodes[:, :, :count]
        lines = lines.reshape(*parts, -1, self.half, count)
        return (self._to_numbers[:, None, None, :count] @ lines).transpose(0, 3, 1, 2, 4, 5)

    def from_planes(self, planes: Any) -> Any:
        """Return the mean of a field times each term of a series, from `from_values` at all x."""
        parts, count = self.parts, planes.shape[-1]
        along_x = self._to_numbers[:, :count] / self.dtype.type((parts * self.half) ** 3)
        means = along_x @ planes.reshape(parts, self.half, -1)
        return means.reshape(parts, count, parts, parts, count, count)
