"""The bispectrum on the GPU: the CPU's array code, with CuPy's arrays. It has no kernels itself."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import cupy
import numpy as np

from camels_lake.kernels.bispectra.bispectrum import (
    BispectrumJob,
    Measurement,
    device_bytes,
    measure_bispectrum,
)
from camels_lake.kernels.bispectra.series import ArrayDevice, ProductSums
from camels_lake.kernels.gpu import scheduling, spectrum
from camels_lake.kernels.spectra.paint import ParticleStream

_BLOCK_NODES = 1 << 21


def require_memory(job: BispectrumJob) -> None:
    """Raise `ResourceError` if this bispectrum needs more memory than the GPU has."""
    modes = 32 * (job.triangles.reach + 1) ** 3

    def needed(mesh: int) -> int:
        """Return the bytes of GPU memory for the same triangles, with `mesh` cells per side."""
        estimator = replace(job.estimator, mesh=mesh, interlaced=False)  # one mesh at a time
        painting = spectrum.bytes_needed(estimator, 1, job.slabs) + modes
        # `_product_sums` copies a block in float64, which takes as much as five more threads.
        return device_bytes(job, painting, 6, _BLOCK_NODES)

    scheduling.require_memory(needed, job.estimator.mesh, "mesh")


def measure(stream: ParticleStream, job: BispectrumJob) -> Measurement:
    """Return the bispectrum of particles on the host, in a GPU task."""
    device = ArrayDevice(
        cupy, 1, _BLOCK_NODES, nullcontext, cupy.asnumpy, cupy.empty, _product_sums
    )
    modes_of = partial(spectrum.contrast_modes, estimator=job.estimator, reach=job.triangles.reach)
    return measure_bispectrum(stream, job, modes_of, device)


def _product_sums(factors: np.ndarray) -> ProductSums:
    """Return a function that sums the products of the rows `factors[product]` of an array.

    All the products that share their second factor are one matrix product.
    """
    groups = []
    for middle in np.unique(factors[:, 1]).tolist():
        members = np.flatnonzero(factors[:, 1] == middle)
        own = factors[members][:, [0, 2]]
        spans = list(map(slice, own.min(axis=0).tolist(), (own.max(axis=0) + 1).tolist()))
        groups.append((middle, spans, members, tuple((own - own.min(axis=0)).T)))

    def sums_of(values: Any, columns: int) -> np.ndarray:
        """Return the float64 sum of each product over the first `columns` of the values."""
        rows, sums = values[:, :columns].astype(np.float64), np.empty(len(factors))
        for middle, (firsts, thirds), members, places in groups:
            sums[members] = cupy.asnumpy(rows[firsts] @ (rows[thirds] * rows[middle]).T)[places]
        return sums

    return sums_of
