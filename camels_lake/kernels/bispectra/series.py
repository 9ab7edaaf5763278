"""Periodic fields as series of cosines and sines, and their transforms by matrix products.

A series has the amplitude of each product of three waves, one along each of x, y and z. A wave is a
cosine (t = 0) or a sine (t = 1) of n = 2 j + q periods across the box, where q is 0 or 1. The array
is over (t, q, j) of x, then of y, then of z. A field that is even along every axis has only t = 0.

A shell has far fewer n along an axis than a mesh has nodes, so small matrix products beat an FFT.
The mesh's nodes are at the centres of cells, and its side is a multiple of 4. So the sum of the
waves of one (t, q) is needed along a quarter of a side only: the rest differs from it in sign.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.bispectra.triangles import Shell
from camels_lake.runtime.threads import thread_for_each

# The sign of the waves of each (t, q), after reflecting x or not, and after adding half the box or
# not. The matrix is symmetric.
_SIGNS = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]])
_KIND_AXES = 0, 3, 6  # those of t in a series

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


def _periods(count: int) -> np.ndarray:
    """Return n over (q, j), for `count` values of j."""
    return np.arange(2 * count).reshape(count, 2).T


def _on_each_axis(values: np.ndarray, xp: Any) -> list[Any]:
    """Return an array over (q, j) three times, shaped to lie along x, y and z of a series."""
    on_device = xp.asarray(np.ascontiguousarray(values))
    return [on_device.reshape(1, *values.shape, *[1] * later) for later in (6, 3, 0)]


def _squared_lengths(count: int, xp: Any) -> Any:
    """Return |n|^2 in the shape of an even series with `count` values of j."""
    x, y, z = _on_each_axis(_periods(count).astype(np.int32) ** 2, xp)
    return x + (y + z)


def series_of_ones(reach: int, xp: Any) -> Any:
    """Return the even, float64 series of the field whose modes are all 1, up to n = `reach`.

    Its amplitudes are the numbers of modes that differ from each n only in sign.
    """
    x, y, z = _on_each_axis(np.where(_periods(reach // 2 + 1), 2.0, 1.0), xp)
    return x * (y * z)


def series_of_modes(modes: Any, device: ArrayDevice) -> Any:
    """Return the float32 series of a real field, given its modes as `rfftn` of an odd mesh."""
    xp, reach = device.xp, modes.shape[2] - 1
    count = reach // 2 + 1
    series = xp.empty((2, 2, count) * 3, np.float32)
    # If the series ends one n beyond the modes, that n gets a copy, which lies in no shell.
    n = xp.asarray(np.ascontiguousarray(np.minimum(_periods(count), reach)))

    def convert(js: slice) -> None:
        """Fill in a slice of j along x."""
        up, down = modes[n[:, js]], modes[-n[:, js]]
        for t_x, along_x in enumerate([up + down, (up - down) * np.complex64(1j)]):
            up, down = along_x[:, :, n], along_x[:, :, -n]
            for t_y, along_y in enumerate([up + down, (up - down) * np.complex64(1j)]):
                along_z = along_y.take(n, axis=4)
                series[t_x, :, js, t_y, :, :, 0] = 2 * along_z.real
                series[t_x, :, js, t_y, :, :, 1] = -2 * along_z.imag

    device.for_each_slice(convert, count, 64 * count**2)
    # Along each axis, n = 0 is its own negative, and was counted twice.
    series[:, 0, 0] *= 0.5
    series[:, :, :, :, 0, 0] *= 0.5
    series[..., 0, 0, 0] *= 0.5
    series[..., 1, 0, 0] = 0
    return series


def power_series(first: Any, second: Any, device: ArrayDevice) -> Any:
    """Return the even part of the series with the modes Re(first conj(second)), in float64."""
    count = first.shape[-1]
    power = series_of_ones(2 * count - 1, device.xp)

    def multiply(js: slice) -> None:
        """Fill in a slice of j along x."""
        products = _sum_over_kinds(first[:, :, js] * second[:, :, js])
        power[:, :, js] = products / power[:, :, js]

    device.for_each_slice(multiply, count, 64 * count**2)
    return power


def _sum_over_kinds(amplitudes: Any) -> Any:
    """Return the sum of a series' cosines and sines for each n, in the shape of an even series."""
    for axis in _KIND_AXES:  # which is faster than all at once
        amplitudes = amplitudes.sum(axis=axis, keepdims=True)
    return amplitudes


def sums_by_length(amplitudes: Any, device: ArrayDevice) -> np.ndarray:
    """Return the float64 sums of a series' amplitudes for each |n|^2, on the host."""
    xp, count = device.xp, amplitudes.shape[-1]
    weights = _sum_over_kinds(amplitudes).astype(np.float64, copy=False).ravel()
    return device.on_host(xp.bincount(_squared_lengths(count, xp).ravel(), weights, 4 * count**2))


def sums_in_shells(by_length: np.ndarray, shells: list[Shell] | tuple[Shell, ...]) -> np.ndarray:
    """Return the sum within each shell of an array over |n|^2."""
    return np.array([by_length[start:stop].sum() for start, stop in shells])


def up_to(series: Any, reach: int) -> Any:
    """Return the view of a series that has all n up to `reach`, and at most one more."""
    return series[(slice(None), slice(None), slice(reach // 2 + 1)) * 3]


@lru_cache(maxsize=64)
def _waves(side: int, dtype: np.dtype) -> np.ndarray:
    """Return the waves at the nodes of a quarter of a mesh's side, over (2 t + q, node, j)."""
    nodes = 2 * np.arange(side // 4)[:, None] + 1
    angles = nodes * _periods(side // 2)[:, None] % (2 * side) * (np.pi / side)
    return np.concatenate([np.cos(angles), np.sin(angles)], dtype=dtype)


class MeshTransform:
    """The transform between series like `example` and a mesh with `side` nodes along the box.

    The nodes are in an order of its own. For an even series, it has only half of them along each
    axis, since the others are their mirror images. `nodes` is the number that it has.
    """

    def __init__(self, side: int, example: Any, xp: Any) -> None:
        """Put the matrices of the transform on the device."""
        self._parts, self._quarter, self._xp = 2 * len(example), side // 4, xp
        self.nodes, self.dtype = self._parts * self._quarter, example.dtype
        waves = _waves(side, self.dtype)[: self._parts]
        self._to_nodes = xp.asarray(waves)
        self._to_waves = xp.asarray(np.ascontiguousarray(waves.swapaxes(1, 2)))
        self._signs = xp.asarray(_SIGNS[: self._parts, : self._parts].astype(self.dtype))

    def shell_along_x(self, series: Any, shell: Shell, xs: slice) -> Any:
        """Return a series' part in a shell on some planes, over (x, 2 t + q and j of y, rest).

        The ends of the slice `xs` are multiples of 4, or the number of nodes.
        """
        xp, count, parts = self._xp, shell.reach // 2 + 1, self._parts
        lengths = _squared_lengths(count, xp)
        inside = ((lengths >= shell.start) & (lengths < shell.stop)).astype(self.dtype)
        amplitudes = (up_to(series, shell.reach) * inside).reshape(parts, count, -1)
        sums = self._to_nodes[:, xs.start // parts : xs.stop // parts, :count] @ amplitudes
        return (self._signs @ sums.swapaxes(0, 1)).reshape(-1, parts, count, parts * count)

    def to_values(self, planes: Any, out: Any) -> None:
        """Transform some of `shell_along_x` along y and z, and write the values to a flat array."""
        _, parts, count, _ = planes.shape
        sums = self._to_nodes[:, :, :count] @ planes
        lines = (self._signs @ sums.reshape(len(planes), parts, -1)).reshape(-1, parts, count)
        sums = self._xp.empty((parts, len(lines), self._quarter), self.dtype)
        self._xp.matmul(lines.swapaxes(0, 1), self._to_waves[:, :count], out=sums)
        self._xp.matmul(self._signs, sums.reshape(parts, -1), out=out.reshape(parts, -1))

    def from_values(self, values: Any, out: Any) -> None:
        """Write the sums over each plane of values times waves, shaped as `shell_along_x` is."""
        planes, parts, count, _ = out.shape
        sums = (self._signs @ values.reshape(parts, -1)).reshape(parts, -1, self._quarter)
        lines = self._xp.empty((planes * self.nodes, parts, count), self.dtype)
        self._xp.matmul(sums, self._to_nodes[:, :, :count], out=lines.swapaxes(0, 1))
        sums = self._signs @ lines.reshape(planes, parts, -1)
        sums = sums.reshape(planes, parts, self._quarter, -1)
        self._xp.matmul(self._to_waves[:, :count], sums, out=out)

    def from_planes(self, planes: Any) -> Any:
        """Return the mean of a field times each term of a series, from `from_values` at all x."""
        _, parts, count, _ = planes.shape
        sums = self._signs @ planes.reshape(self._quarter, parts, -1)
        waves = self._to_waves[:, :count] / self.dtype.type(self.nodes**3)
        return (waves @ sums.swapaxes(0, 1)).reshape((parts // 2, 2, count) * 3)
