"""Training sets of several suites."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers.two_suites import RUNS, SIMBA, SUITES, TNG, row_of

EVERY_RUN = [(suite, run) for suite in SUITES for run in RUNS[suite]]
ALL_TRAIN = cl.learn.Split(fractions=(1, 0, 0))


@pytest.fixture(scope="module")
def both(two_suites_path, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return cl.open_lake(two_suites_path, suite=SUITES, cache=cache).sel(snapshot=60)


def test_spectra_of_two_suites_make_one_set(both):
    data = cl.learn.spectra_set(both, mesh=8, split=ALL_TRAIN)
    assert list(zip(data.columns["suite"], data.run, strict=True)) == EVERY_RUN
    assert_allclose(data.theta[:, 0], [row_of(*names)["Omega0"] for names in EVERY_RUN])
    parts = [cl.learn.spectra_set(part, mesh=8, split=ALL_TRAIN) for part in both.split()]
    assert_array_equal(data.log_power, np.concatenate([part.log_power for part in parts]))
    assert_allclose(data.x.mean(axis=0), 0, atol=1e-5)
    assert "train 11 of 11 runs" in repr(data)
    assert sorted(data.with_shuffled_labels().theta[:, 0]) == sorted(data.theta[:, 0])
    assert_array_equal(data.for_lake(both.sel(suite=SIMBA)).x, data.x[len(RUNS[TNG]) :])


def test_feedback_labels_cannot_span_suites(tmp_path):
    for suite in (SIMBA, "Astrid"):
        cl.synthetic.write_archive(
            tmp_path / "release", suite=suite, runs="LH_0", particles=8, products="subfind"
        )
    cl.ingest(tmp_path / "release", tmp_path / "lake")
    lake = cl.open_lake(tmp_path / "lake", suite=[SIMBA, "Astrid"]).sel(z=0)
    with pytest.raises(cl.UsageError, match="cosmological labels alone"):
        cl.learn.graphs_set(lake, where="SubhaloMass > 0", labels="A_SN1", split=ALL_TRAIN)


def test_each_graph_has_the_nodes_of_its_own_suite(both):
    options = {"where": "SubhaloMass > 0", "split": ALL_TRAIN}
    data = cl.learn.graphs_set(both, **options)
    alone = cl.learn.graphs_set(both.sel(suite=SIMBA), **options)
    for sample in range(len(alone)):
        assert_array_equal(data.graph(len(RUNS[TNG]) + sample).pos, alone.graph(sample).pos)


def test_each_map_is_read_from_its_own_suite(both, tmp_path):
    lake, options = both.sel(run=["CV_0"]), {"pixels": 4, "slabs": 1, "kernel": "cic"}
    data = cl.learn.maps_set(lake, split=ALL_TRAIN, **options)
    expected = np.concatenate([data.for_lake(part).read() for part in lake.split()])
    assert not np.allclose(expected[:3], expected[3:])
    data.save(tmp_path / "set")
    for version in (data, cl.learn.open_set(tmp_path / "set"), data.reading_from(both)):
        assert_array_equal(version.read(), expected)
    with pytest.raises(cl.MissingDataError, match="maps of SIMBA"):
        data.reading_from(lake.sel(suite=TNG)).read()
