"""The usual conversion: h5py datasets as Dask arrays, written with `to_zarr`."""

import os
from collections import defaultdict
from collections.abc import Callable

import dask
import dask.array as da
import h5py
from clock import OUTPUT, compete, store_summary
from reading import Snapshot


def conversion(source: str) -> Callable:
    pieces = defaultdict(list)
    for path in Snapshot(source).paths:
        for kind, group in h5py.File(path).items():
            for name, dataset in group.items() if kind.startswith("PartType") else ():
                pieces[f"{kind}/{name}"].append(da.from_array(dataset, dataset.chunks, name=False))
    arrays = {name: da.concatenate(parts).rechunk({0: 1 << 20}) for name, parts in pieces.items()}
    dask.compute(*(a.to_zarr(str(OUTPUT / name), compute=False) for name, a in arrays.items()))
    os.sync()  # a lake is on disk when `ingest` returns
    return lambda: store_summary(OUTPUT)


compete(globals())
