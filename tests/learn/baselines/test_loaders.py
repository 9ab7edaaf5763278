"""The PyTorch loaders: their order, labels, augmentation and use of memory."""

import os
import shutil
import threading
import tracemalloc
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np
import pytest
import torch

import camels_lake as cl
from camels_lake.learn.map_stream import MapStream
from tests.helpers.handmade_sets import cmd_lake, random_maps

ALL_TRAIN = cl.learn.Split(fractions=(1, 0, 0))
MEMORY = 1_000_000  # a quarter of the maps


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return cmd_lake(tmp_path_factory.mktemp("loaders"), {"Mtot": random_maps(16, side=64)})[0]


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "quadrants"])
def maps(lake, request):
    return cl.learn.maps_set(lake, published=True, quadrants=request.param, split=ALL_TRAIN)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    root, runs = tmp_path_factory.mktemp("boxes"), [f"SB35_{n}" for n in range(5)]
    options = {"particles": 8, "products": ["snapshot", "subfind"], "twins": False, "pieces": 1}
    cl.synthetic.write_archive(root / "archive", runs=runs, **options)
    cl.ingest(root / "archive", root / "lake", progress=False)
    return cl.open_lake(root / "lake")


def read_epoch(batches):
    """Return the inputs, labels and rows of one epoch, each joined into one array."""
    return [torch.cat(part).numpy() for part in zip(*batches, strict=True)]


def test_an_epoch_has_every_map_once_with_its_labels_in_one_of_eight_turns(maps, monkeypatch):
    monkeypatch.delattr(os, "fork")
    batches = cl.learn.loader(maps, 7, memory=MEMORY, workers=3)
    x, y, rows = read_epoch(batches)
    assert sorted(rows) == list(range(len(maps)))
    assert (x.dtype, len(batches)) == (np.float32, -(-len(maps) // 7))
    np.testing.assert_array_equal(y, maps.y[rows])
    unturned = maps.read(rows)
    turns = [np.rot90(side, n, (2, 3)) for side in (unturned, unturned.mT) for n in range(4)]
    matches = np.array([(x == turned).all(axis=(1, 2, 3)) for turned in turns])
    assert (matches.sum(axis=0) == 1).all()
    assert matches.mean(axis=1).min() > 0.06


def test_batches_follow_the_seed_and_the_epoch_but_not_the_workers(maps):
    one, many, other = (
        cl.learn.loader(maps, 8, memory=MEMORY, seed=seed, workers=workers)
        for seed, workers in [(1, 1), (1, 5), (2, 5)]
    )
    first, second = read_epoch(one), read_epoch(one)
    many.epoch = 1
    np.testing.assert_equal(read_epoch(many), second)
    assert not np.array_equal(first[2], second[2])
    assert not np.array_equal(first[2], read_epoch(other)[2])


class EagerExecutor(Executor):
    """An executor that finishes work at once, so that memory use is greatest and repeatable."""

    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future


def test_runs_are_mixed_within_the_cap_on_memory(maps, monkeypatch):
    monkeypatch.setattr("camels_lake.runtime.threads._pool", EagerExecutor)
    monkeypatch.setattr("camels_lake.learn.loaders.ThreadPoolExecutor", lambda _: EagerExecutor())
    # NumPy's own arrays in place of mapped pages, which tracemalloc cannot see.
    monkeypatch.setattr(
        MapStream, "allocate", lambda _, count: np.empty((count, *maps.shape), "f4")
    )
    batches = cl.learn.loader(maps, 8, memory=MEMORY, workers=8)
    arrays, distinct, peak = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)], [], 0
    tracemalloc.start()
    try:
        for batch in batches:
            distinct.append(len(set(maps.run[batch.rows])))
            traces = tracemalloc.take_snapshot().filter_traces(arrays).traces
            peak = max(peak, sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
    assert MEMORY / 4 < peak < MEMORY < maps.read().nbytes / 3
    assert np.mean(distinct) > 0.9 * 16 * (1 - (15 / 16) ** 8)
    with pytest.raises(cl.ResourceError, match="lower batch_size"):
        cl.learn.loader(maps, 128, memory="1 MB")


def test_other_sides_come_in_order_and_unturned(lake):
    data = cl.learn.maps_set(lake, published=True, quadrants=True)
    validation = data["validation"].take(np.r_[0:40:2, 1:40:2])
    x, _, rows = read_epoch(cl.learn.loader(validation, 9, drop_last=True))
    assert rows.tolist() == list(range(36))
    np.testing.assert_array_equal(x, validation.read(rows))
    with pytest.raises(cl.UsageError, match="one side"):
        cl.learn.loader(data)


def test_leaving_an_epoch_early_leaves_no_thread(maps):
    batches = cl.learn.loader(maps, 4, memory=MEMORY)
    read_epoch(batches)
    before = {thread.name for thread in threading.enumerate()}
    next(iter(batches))
    added = {thread.name for thread in threading.enumerate()} - before
    assert all(name.startswith("camels-lake") for name in added)


def test_computed_maps_spectra_and_profiles_keep_their_labels(boxes):
    spectra = cl.learn.spectra_set(boxes, split=ALL_TRAIN)
    profiles = cl.learn.profiles_set(boxes, "Y", split=ALL_TRAIN)
    maps = cl.learn.maps_set(boxes, ["Mgas", "Mstar"], kernel="cic", split=ALL_TRAIN)
    for data, inputs in (spectra, spectra.x), (profiles, profiles.x_with_mass), (maps, maps.read()):
        x, y, rows = read_epoch(cl.learn.loader(data, 2, augment=False, memory=40_000))
        assert sorted(rows) == list(range(len(data))) != rows.tolist()
        np.testing.assert_equal([x, y], [inputs[rows], data.y[rows]])


def test_a_batch_of_graphs_keeps_them_apart(boxes):
    data = cl.learn.graphs_set(boxes, 12, where="SubhaloLen > 0", split=ALL_TRAIN)
    batches = list(cl.learn.loader(data, 3))
    assert sorted(torch.cat([batch.rows for batch in batches])) == list(range(5))
    for batch in batches:
        np.testing.assert_array_equal(batch.y, data.y[batch.rows])
        for index, row in enumerate(batch.rows.tolist()):
            graph, nodes = data.graph(row), (batch.batch == index).nonzero()[:, 0]
            edges = batch.batch[batch.edge_index[0]] == index
            ends, attributes = batch.edge_index[:, edges] - nodes[0], batch.edge_attr[edges]
            actual = [part.numpy() for part in (batch.x[nodes], ends, attributes, batch.u[index])]
            np.testing.assert_equal(actual, list(graph[:4]))


def test_a_set_that_has_lost_its_cache_gets_no_loader_without_room(boxes):
    data = cl.learn.maps_set(boxes, kernel="cic", pixels=96, split=ALL_TRAIN)
    cramped = cl.open_lake(data.source["lake"], cache_size=2e6)
    moved = data.reading_from(cramped)
    assert (
        len(read_epoch(cl.learn.loader(moved))[0]) == 150
    )  # they are all there, so none is written
    shutil.rmtree(Path(data.source["lake"], "cache", "large"))
    with pytest.raises(cl.ResourceError, match="every epoch would compute them again"):
        cl.learn.loader(moved)
