"""Clustered maps and grids, and their spectra by the definition. They need only NumPy."""

import numpy as np

SIZE = 37.0


def gaussian(side, ndim=2, count=3, seed=0, slope=-2.0):
    """Return periodic Gaussian fields of unit variance, whose power falls as k to the `slope`."""
    axes, shape = tuple(range(1, ndim + 1)), (side,) * ndim
    noise = np.random.default_rng(seed).normal(size=(count, *shape))
    amplitude = np.maximum(np.linalg.norm(wavevectors(side, ndim), axis=0), 1) ** (slope / 2)
    fields = np.fft.ifftn(np.fft.fftn(noise, axes=axes) * amplitude, axes=axes).real
    return fields / fields.std()


def lognormal(side, ndim=2, count=3, seed=0, slope=-2.0):
    """Return periodic densities in float32, with a mean of about 1e11."""
    return (6e10 * np.exp(gaussian(side, ndim, count, seed, slope))).astype(np.float32)


def wavevectors(side, ndim):
    """Return the whole-number vector of each mode of a full transform, over (axis, ...)."""
    return np.array(np.meshgrid(*[np.fft.fftfreq(side) * side] * ndim, indexing="ij")).round()


def contrast(mesh):
    return mesh / mesh.mean(dtype=float) - 1


def spectrum(first, second=None, size=SIZE, order=0):
    """Return k, the mode counts and the power of one mesh as it is, from a full complex FFT."""
    side, ndim = len(first), first.ndim
    n = wavevectors(side, ndim).reshape(ndim, -1)
    length = np.sqrt((n**2).sum(axis=0))
    # Each mode is here with its conjugate, except for those that are their own.
    count = np.where((2 * n % side == 0).all(axis=0), 1, 0.5)
    modes = np.bincount(length.astype(int), count)[1:]
    one, other = (
        np.fft.fftn(np.asarray(m, float)) for m in (first, first if second is None else second)
    )
    power = (one * other.conj()).real.ravel() * size**ndim / side ** (2 * ndim)
    power /= np.sinc(n / side).prod(axis=0) ** (2 * order)
    k, power = (np.bincount(length.astype(int), count * v)[1:] / modes for v in (length, power))
    return k * 2 * np.pi / size, modes, power


def spectra(densities, **options):
    """Return the power of the contrast of each density."""
    return np.array([spectrum(contrast(mesh), **options)[2] for mesh in densities])
