"""Small lakes of hand-made boxes, and ways to watch what is asked of them."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np

import camels_lake as cl
from camels_lake.runtime import memory, threads
from camels_lake.store.arrays.columns import ColumnReader
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.paths import PEERS

VOLUME = "L25n20"  # not one of the release's, so that any scale factor will do


def write_run(root, data, run="CV_0", suite="IllustrisTNG", **snapshot):
    write_snapshot(run_folder(root / "release", run, suite=suite, volume=VOLUME), data, **snapshot)


def ingest_and_open(root, fields=None, **opening):
    """Everything written under `root`, without a cache unless one is asked for."""
    cl.ingest(root / "release", root / "lake", fields=fields)
    return cl.open_lake(root / "lake", **{"cache": False} | opening).sel(snapshot=61)


def single_box_lake(root, data, *, fields=None, cache=False, **snapshot):
    """A selection of one box that holds these particles."""
    write_run(root, data, **snapshot)
    return ingest_and_open(root, fields, cache=cache).sel(run="CV_0")


def dark_matter(positions, **fields):
    return {"PartType1": {"Coordinates": np.asarray(positions), **fields}}


def real_boxes(shared_data, root):
    """The boxes that Arepo and Gadget-4 wrote, by the names that the peers' answers use."""
    cl.ingest(shared_data / "arepo", root / "arepo", fields=["mass", "T"])
    cl.ingest(shared_data / "gadget4", root / "gadget4", suite="Gadget", set="CV", run="CV_0")
    arepo, gadget = (cl.open_lake(root / name, cache=False) for name in ("arepo", "gadget4"))
    hydro = {f"arepo{n}": arepo.sel(run="CV_0", snapshot=n) for n in (0, 4, 11)}
    twins = {f"{name}_twin": box.nbody for name, box in hydro.items()}
    return hydro | twins | {"gadget4": gadget.sel(run="CV_0", snapshot=2)}


def peer_answers(peer):
    with np.load(PEERS / f"{peer}.npz") as answers:
        return dict(answers)


def in_source_order(lake, species, values):
    return np.asarray(values)[np.argsort(lake.box().particles(species, []).source_row.values)]


@contextmanager
def thread_limit(count):
    def forget():
        threads.cores.cache_clear()
        threads._pool.cache_clear()

    try:
        with mock.patch.dict(os.environ, CAMELS_LAKE_THREADS=str(count)):
            forget()
            yield
    finally:
        forget()


def memory_limit(size):
    return mock.patch.object(memory.memory, "limit", int(size))


@contextmanager
def particle_reads():
    """Gives a list that grows by `PartType0/Masses`, or the like, at each read of a column."""
    reads, read = [], ColumnReader.read

    def noting(reader, *rows):
        key = reader.column.shard_key(0)
        if "PartType" in key:
            reads.append("/".join(key[key.index("PartType") :].split("/")[:2]))
        return read(reader, *rows)

    with mock.patch.object(ColumnReader, "read", noting):
        yield reads
