"""A fast Fourier transform of square maps whose side is a power of two, as nearly all are.

NumPy's transform works on 4 lines at a time, and takes most of the time of a map's spectrum. This
one has radix 4, works on 16 lines at a time, and can be called from a kernel. For maps of 256
pixels a side with AVX-512, it takes a quarter of the time of NumPy's or SciPy's.
"""

from typing import NamedTuple

import numpy as np

from camels_lake.kernels.intrinsics.simd import (
    LANES,
    Vector,
    aligned_empty,
    lane,
    load,
    load_at,
    load_columns,
    store,
    store_at,
    store_pairs,
)
from camels_lake.runtime.compiling import inline, kernel


class MapTransform(NamedTuple):
    """The tables and the working arrays with which one thread transforms maps of one size."""

    roots: np.ndarray  # exp(-2 pi i n / side), as pairs of float32
    order: np.ndarray  # each n with its bits reversed
    lines: np.ndarray  # over (point, real or imaginary, line)
    half: np.ndarray  # a map transformed along one axis, over (real or imaginary, mode, column)


def can_transform(side: int) -> bool:
    """Return whether `transform_map` takes maps of this many pixels a side."""
    return side >= 2 * LANES and side.bit_count() == 1


def make_transform(side: int) -> MapTransform:
    """Return what `transform_map` needs for maps of this many pixels a side."""
    return MapTransform(
        np.exp(-2j * np.pi * np.arange(side) / side).astype(np.complex64).view(np.float32),
        np.arange(side).reshape((2,) * (side.bit_length() - 1)).T.ravel(),
        aligned_empty((side, 2, LANES), np.float32),
        # Rows whose length is a power of two would all compete for the same sets of the cache.
        aligned_empty((2, side // 2 + LANES, side + LANES), np.float32),
    )


@kernel
def transform_map(pixels: np.ndarray, transform: MapTransform, out: np.ndarray) -> None:
    """Write `numpy.fft.rfft2(pixels.T)` to `out`, as pairs. Both are contiguous and float32."""
    roots, order, lines, half = transform
    side, length = len(pixels), half.shape[2]
    nyquist, imaginary, width = side // 2, half[0].size, out.shape[1]
    starts = np.arange(LANES) * length
    half[:, nyquist:] = 0
    for column in range(0, side, 2 * LANES):
        # Two real columns are transformed as one complex line, and parted by their symmetry.
        for n in range(side):
            start = n * side + column
            _set(lines, n, load_at(pixels, start), load_at(pixels, start + LANES))
        _transform_lines(lines, roots)
        for n in range(nyquist + 1):
            (a, b), (c, d) = _get(lines, order[n]), _get(lines, order[-n & (side - 1)])
            start = n * length + column
            store_at(half, start, (a + c) * 0.5)
            store_at(half, start + imaginary, (b - d) * 0.5)
            store_at(half, start + LANES, (b + d) * 0.5)
            store_at(half, start + LANES + imaginary, (c - a) * 0.5)
    for row in range(0, nyquist + 1, LANES):
        for first in range(0, side, 8):
            real = load_columns(half, starts, row * length + first)
            imag = load_columns(half, starts, row * length + first + imaginary)
            for n in range(8):
                _set(lines, first + n, real[n], imag[n])
        _transform_lines(lines, roots)
        for n in range(side):
            a, b = _get(lines, order[n])
            if row < nyquist:
                store_pairs(out, n * width + 2 * row, a, b)
            else:  # The other lanes are padding.
                out[n, side], out[n, side + 1] = lane(a, 0), lane(b, 0)


@kernel
def _transform_lines(lines: np.ndarray, roots: np.ndarray) -> None:
    """Transform 16 complex lines over (point, real or imaginary, line) in place.

    This decimates in frequency, so the modes end up in the order of their reversed bits.
    """
    side = span = len(lines)
    while span >= 4:
        quarter, step = span // 4, side // span
        for start in range(0, side, span):
            for offset in range(quarter):
                n, turn = start + offset, offset * step
                (a, b), (c, d) = _get(lines, n), _get(lines, n + 2 * quarter)
                (e, f), (g, h) = _get(lines, n + quarter), _get(lines, n + 3 * quarter)
                a, b, c, d = a + c, b + d, a - c, b - d
                e, f, g, h = e + g, f + h, e - g, f - h
                _set(lines, n, a + e, b + f)
                _set_turned(lines, n + quarter, a - e, b - f, roots, 2 * turn)
                _set_turned(lines, n + 2 * quarter, c + h, d - g, roots, turn)
                _set_turned(lines, n + 3 * quarter, c - h, d + g, roots, 3 * turn)
        span = quarter
    if span == 2:
        for n in range(0, side, 2):
            (a, b), (c, d) = _get(lines, n), _get(lines, n + 1)
            _set(lines, n, a + c, b + d)
            _set(lines, n + 1, a - c, b - d)


@inline
def _get(lines: np.ndarray, n: int) -> tuple[Vector, Vector]:
    """Return the real and imaginary parts of point `n` of the lines."""
    return load(lines, 2 * n), load(lines, 2 * n + 1)


@inline
def _set(lines: np.ndarray, n: int, real: Vector, imag: Vector) -> None:
    """Set point `n` of the lines."""
    store(lines, 2 * n, real)
    store(lines, 2 * n + 1, imag)


@inline
def _set_turned(
    lines: np.ndarray, n: int, real: Vector, imag: Vector, roots: np.ndarray, turn: int
) -> None:
    """Set point `n` of the lines to a value times number `turn` of the roots of unity."""
    cos, sin = roots[np.uint64(2 * turn)], roots[np.uint64(2 * turn + 1)]
    _set(lines, n, real * cos - imag * sin, real * sin + imag * cos)
