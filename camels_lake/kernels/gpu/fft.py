"""Fourier transforms on the GPU, with plans that are kept from one box to the next.

CuPy keeps plans for each thread, and consecutive boxes run on different threads. Only the task
that has the GPU calls these functions, so one set of plans serves all threads.
"""

from typing import Any

import cupy
from cupyx.scipy.fftpack import get_fft_plan

_MAX_PLANS = 6  # a spectrum needs up to five

_plans: dict[tuple[int, ...], Any] = {}


def transform_planes(planes: Any) -> Any:
    """Return the real 2D FFT of each plane of a contiguous float32 array (x, y, z)."""
    with _plan(planes, (1, 2), "R2C"):
        return cupy.fft.rfft2(planes, axes=(1, 2))


def transform_along_x(values: Any) -> Any:
    """Return the Fourier transform of a complex64 array along the first of its three axes."""
    lines = cupy.ascontiguousarray(values.swapaxes(0, 2))
    with _plan(lines, (2,), "C2C"):
        return cupy.fft.fft(lines, axis=2).swapaxes(0, 2)


def forget_plans() -> None:
    """Free the cached FFT plans and their work areas."""
    _plans.clear()


def _plan(array: Any, axes: tuple[int, ...], kind: str) -> Any:
    """Return the cached FFT plan for an array's shape and these axes, making it if necessary.

    `kind` is "R2C" or "C2C". Plans for another size of mesh are freed first.
    """
    key = *axes, *array.shape  # it ends with the side of the mesh
    if key not in _plans:
        if len(_plans) == _MAX_PLANS or any(other[-1] != key[-1] for other in _plans):
            forget_plans()
        # A work area taken from the memory pool could keep a whole mesh's block from being freed.
        with cupy.cuda.using_allocator(None):
            try:
                _plans[key] = get_fft_plan(array, axes=axes, value_type=kind)
            except cupy.cuda.runtime.CUDARuntimeError:  # the pool's free blocks may fill the GPU
                cupy.get_default_memory_pool().free_all_blocks()
                _plans[key] = get_fft_plan(array, axes=axes, value_type=kind)
    return _plans[key]
