"""h5py and Corrfunc: a run on each core, or OpenMP within a single run."""

import functools
from pathlib import Path

import h5py
import numpy as np
from clock import ALL_CORES, compete, pool
from Corrfunc.theory import DD, DDsmu, wp
from numpy.polynomial import Legendre

MU_BINS = 100


def counts(
    folder: str,
    dtype: str,
    threads: int,
    run: int,
    bins: list[float],
    pi_max: float = 0,
    weight: str = "",
    multipoles: bool = False,
) -> np.ndarray:
    with h5py.File(Path(folder, f"{Path(folder).name}_{run}", "groups_090.hdf5")) as file:
        size, subhalos = file["Header"].attrs["BoxSize"] / 1e3, file["Subhalo"]
        galaxies = subhalos["SubhaloLenType"][:][:, 4] >= 20
        xyz = (subhalos["SubhaloPos"][:][galaxies] * np.float32(1e-3)).T.astype(dtype, order="C")
        weights = subhalos[weight][:][galaxies].astype(dtype) if weight else None
    # Coarser cells than the default are quicker for a small catalog.
    cells = {"xbin_refine_factor": 1, "ybin_refine_factor": 1} if xyz.shape[1] < 10_000 else {}
    if pi_max:
        return wp(size, pi_max, threads, bins, *xyz, **cells)["npairs"]
    if multipoles:
        found = DDsmu(1, threads, bins, 1.0, MU_BINS, *xyz, boxsize=size, **cells)["npairs"]
        mu = (np.arange(MU_BINS) + 0.5) / MU_BINS
        return np.array([found.reshape(-1, MU_BINS) @ Legendre.basis(n)(mu) for n in (0, 2, 4)])
    if weight:
        options = {"weights1": weights, "weight_type": "pair_product"}
        found = DD(1, threads, bins, *xyz, boxsize=size, **options, **cells)
        return found["npairs"] * found["weightavg"]
    return DD(1, threads, bins, *xyz, boxsize=size, **cells)["npairs"]


def pairs(source_folder: str, runs: int, dtype: str, **options: object) -> dict:
    if runs == 1:
        return {"DD": counts(source_folder, dtype, ALL_CORES, 0, **options)}
    work = functools.partial(counts, source_folder, dtype, 1, **options)
    return {"DD": np.array(pool().map(work, range(runs)))}


compete(globals())
