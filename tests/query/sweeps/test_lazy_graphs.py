"""A sweep makes Dask tasks only for the boxes that are computed, on threads and on clusters."""

import pickle
import shutil
from contextlib import contextmanager
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client

import camels_lake as cl
from camels_lake.box.box import Box
from camels_lake.query.library_internals import LazyLayer
from camels_lake.store import log_excerpts
from tests.helpers.call_log import CallLog
from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.small_lakes import ingest_and_open, write_run

RUNS = [f"CV_{number}" for number in range(6)]
OUTPUTS = {61: 0.5, 90: 1.0}
LOOPBACK = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lazy")
    for count, run in enumerate(RUNS):
        for number, a in OUTPUTS.items():
            write_run(root, random_particles(dm=8 + count + number), run, number=number, a=a)
            write_run(root, random_particles(dm=8), run, "IllustrisTNG_DM", number=number, a=a)
    ingest_and_open(root)
    return root


@pytest.fixture
def lake(root):
    return cl.open_lake(root / "lake", cache=False)


@pytest.fixture
def by_reference(monkeypatch):
    """Make sweeps send workers a reference to the commit log, as large ones do, not an excerpt."""
    monkeypatch.setattr(log_excerpts, "LARGEST_EXCERPT", 0)
    monkeypatch.setattr(log_excerpts, "_opened", {})


def count(box):
    return float(box.count("dm"))


def count_and_time(box):
    return {"count": count(box), "a": box.a}


def counts(lake, variables=1):
    """Return a lazy particle count. A box takes one task with one variable, and three with two."""
    if variables == 1:
        return lake.apply(count, 0.0)
    return lake.apply(count_and_time, {"count": 0.0, "a": 0.0})["count"]


@contextmanager
def tasks_made():
    """Yield a set that gains the key of each task that a `LazyLayer` makes."""
    keys, make = set(), LazyLayer.task

    def recording_task(layer, key):
        keys.add(key)
        return make(layer, key)

    with mock.patch.object(LazyLayer, "task", recording_task):
        yield keys


def test_building_a_sweep_makes_no_tasks_and_hardly_a_box(lake):
    with (
        tasks_made() as made,
        mock.patch("camels_lake.query.selections.boxes.Box", wraps=Box) as boxes,
    ):
        power = lake.power_spectrum(mesh=4)
        repr(power), power._repr_html_()
    assert not made and boxes.call_count <= 2 < power[..., 0].size
    expected = cl.stats.power_spectrum(lake.sel(run="CV_4", snapshot=90).box(), mesh=4)
    assert power.shot_noise.sel(run="CV_4", snapshot=90) == expected.shot_noise > 0


@pytest.mark.parametrize("variables", [1, 2])
@pytest.mark.parametrize(
    ("use", "expected", "boxes"),
    [
        (lambda hydro, nbody: hydro.sel(run="CV_2", snapshot=90), 100, 1),
        (lambda hydro, nbody: (hydro / nbody).sel(run="CV_2", snapshot=90), 12.5, 2),
        (lambda hydro, nbody: (hydro - nbody).sel(run=["CV_3", "CV_0"])[:, 0], [64, 61], 4),
        (lambda hydro, nbody: (hydro - nbody).mean("snapshot").sel(run="CV_1"), 76.5, 4),
        (lambda hydro, nbody: xr.concat([hydro, nbody], "side")[0, 1, 1], 99, 1),
        (lambda hydro, nbody: xr.concat([hydro, nbody], "side")[1, 1, 1], 8, 1),
    ],
)
def test_only_the_tasks_of_the_wanted_boxes_are_made(lake, variables, use, expected, boxes):
    with tasks_made() as made:
        values = use(counts(lake, variables), counts(lake.nbody, variables)).values
    assert values.tolist() == expected and len(made) == boxes * variables


def test_a_sweep_is_an_ordinary_dask_collection(lake):
    lazy = counts(lake, 2)
    expected = [[8 + run + number for number in OUTPUTS] for run in range(len(RUNS))]
    lazy.data.dask.validate()
    (optimized,) = dask.optimize(lazy.data)
    (plain,) = dask.compute(lazy.data, optimize_graph=False)
    for same in (optimized, plain, lazy.persist(), pickle.loads(pickle.dumps(lazy))):
        np.testing.assert_array_equal(same, expected)
    assert lazy.data.to_delayed()[2, 1].compute().tolist() == [[100]]


def test_a_list_that_repeats_itself_computes_each_box_once(lake):
    seen = CallLog()
    twice = lake.sel(run=["CV_1", "CV_0", "CV_1"], snapshot=[90, 61, 90])
    values = twice.apply(lambda box: seen.append(box.run) or count(box), 0.0).values
    assert values.tolist() == [[99, 70, 99], [98, 69, 98], [99, 70, 99]]
    assert len(seen.all()) == 4


@pytest.mark.server
def test_a_large_sweep_leaves_the_index_out_of_what_it_sends(lake, by_reference):
    ratio = counts(lake) / counts(lake.nbody)
    folder_id = lake.sel(run="CV_3", snapshot=90).box()._reader.snapshot_product.folder_id
    assert folder_id.encode() not in pickle.dumps(ratio.data)
    with Client(processes=False, n_workers=1, **LOOPBACK), tasks_made() as made:
        assert ratio.sel(run=["CV_3"], snapshot=90).values.tolist() == [101 / 8]
    assert len(made) == 2


def test_workers_see_the_lake_as_it_was_opened(tmp_path, by_reference):
    write_run(tmp_path, random_particles(dm=8))
    lazy = counts(ingest_and_open(tmp_path))
    early = pickle.dumps(lazy)
    write_run(tmp_path, random_particles(dm=27))
    assert counts(ingest_and_open(tmp_path)).values.tolist() == [27]
    late = pickle.dumps(lazy)
    assert pickle.loads(late).values.tolist() == [8] and not log_excerpts._opened
    assert pickle.loads(early).values.tolist() == [8]  # from the entries, past the checkpoint


def test_workers_refuse_another_lake_at_the_same_path(tmp_path, by_reference):
    write_run(tmp_path, random_particles(dm=8))
    sent = pickle.dumps(counts(ingest_and_open(tmp_path)))
    shutil.rmtree(tmp_path / "lake")
    ingest_and_open(tmp_path)
    with pytest.raises(cl.OutdatedError, match="is not there now"):
        pickle.loads(sent).compute()
