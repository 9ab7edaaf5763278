"""Small lakes of hand-made boxes, and ways to limit and observe what queries do with them."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np

import camels_lake as cl
from camels_lake.runtime import memory, threads
from camels_lake.store.arrays.columns import ColumnReader
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.paths import PEERS

VOLUME = "L25n20"  # not a volume of the release, so that any scale factor is allowed


def write_run(root, data, run="CV_0", suite="IllustrisTNG", **snapshot):
    """Write one snapshot with the particles `data` into the release under `root`."""
    write_snapshot(run_folder(root / "release", run, suite=suite, volume=VOLUME), data, **snapshot)


def ingest_and_open(root, fields=None, **opening):
    """Ingest the release under `root`, and return its snapshot 61, by default without a cache."""
    cl.ingest(root / "release", root / "lake", fields=fields)
    return cl.open_lake(root / "lake", **{"cache": False} | opening).sel(snapshot=61)


def single_box_lake(root, data, *, fields=None, cache=False, **snapshot):
    """Return a `Lake` of one box that contains the particles `data`."""
    write_run(root, data, **snapshot)
    return ingest_and_open(root, fields, cache=cache).sel(run="CV_0")


def dark_matter(positions, **fields):
    """Return the particle data of a box that has only dark matter, at these positions in ckpc/h."""
    return {"PartType1": {"Coordinates": np.asarray(positions), **fields}}


def real_boxes(shared_data, root):
    """Ingest the boxes that Arepo and Gadget-4 wrote, and return them by name.

    The names are those that the saved answers of other codes use.
    """
    cl.ingest(shared_data / "arepo", root / "arepo", fields=["mass", "T"])
    cl.ingest(shared_data / "gadget4", root / "gadget4", suite="Gadget", set="CV", run="CV_0")
    arepo, gadget = (cl.open_lake(root / name, cache=False) for name in ("arepo", "gadget4"))
    hydro = {f"arepo{n}": arepo.sel(run="CV_0", snapshot=n) for n in (0, 4, 11)}
    twins = {f"{name}_twin": box.nbody for name, box in hydro.items()}
    return hydro | twins | {"gadget4": gadget.sel(run="CV_0", snapshot=2)}


def peer_answers(peer):
    """Return the saved arrays that another analysis code gave for `real_boxes`."""
    with np.load(PEERS / f"{peer}.npz") as answers:
        return dict(answers)


def in_source_order(lake, species, values):
    """Return per-particle `values` reordered from the lake's spatial order to the source file's."""
    return np.asarray(values)[np.argsort(lake.box().particles(species, []).source_row.values)]


@contextmanager
def thread_limit(count):
    """Run the `with` block with this many compute threads."""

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
    """Return a context in which the memory limit is `size` bytes."""
    return mock.patch.object(memory.memory, "limit", int(size))


@contextmanager
def particle_reads():
    """Yield a list that gains a name such as `PartType0/Masses` whenever a column is read."""
    reads, read = [], ColumnReader.read

    def recording_read(reader, *rows):
        key = reader.column.shard_key(0)
        if "PartType" in key:
            reads.append("/".join(key[key.index("PartType") :].split("/")[:2]))
        return read(reader, *rows)

    with mock.patch.object(ColumnReader, "read", recording_read):
        yield reads
