"""Gas statistics with scida, on Dask's threads, with the arithmetic of the tuned h5py loops.

It reads its own merged, uncompressed copy of the snapshot. The first try makes and opens that.
"""

import functools
import os

import dask
import numpy as np
from clock import OUTPUT, compete
from gas_h5py import READ_ROWS, SUMMED_ROWS, mean_density, phase_diagram_of, phase_sums
from reading import Snapshot

# It writes its settings and its copies below the home folder.
HOME = OUTPUT.with_name("scida")
HOME.mkdir(exist_ok=True)
os.environ |= {"HOME": str(HOME), "SCIDA_CACHE_PATH": str(HOME / "cache")}


@functools.cache
def _opened(source: str) -> tuple[Snapshot, dict]:
    import scida

    options = {"units": False, "catalog": "none", "virtualcache": False, "chunksize": READ_ROWS}
    return Snapshot(source), scida.load(source, **options).data["PartType0"]


def phase_diagram(source: str) -> dict:
    snapshot, gas = _opened(source)
    scale = 1e3 / mean_density(snapshot)

    @dask.delayed
    def summed(*block: np.ndarray) -> np.ndarray:
        starts = range(0, len(block[0]), SUMMED_ROWS)
        return sum(phase_sums(scale, *(v[at : at + SUMMED_ROWS] for v in block)) for at in starts)

    names = "Density", "InternalEnergy", "ElectronAbundance", "Masses"
    blocks = zip(*(gas[name].to_delayed() for name in names), strict=True)
    return phase_diagram_of(sum(dask.compute(*(summed(*block) for block in blocks))))


def star_formation_rate_density(source: str) -> dict:
    snapshot, gas = _opened(source)
    rate = gas["StarFormationRate"].sum().compute()
    return {"value": rate / (snapshot.size / snapshot.header["HubbleParam"]) ** 3}


compete(globals())
