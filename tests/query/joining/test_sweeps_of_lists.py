"""A sweep over a list of suites or volumes equals the separate sweeps."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.execution.task_descriptions import find_tracked
from camels_lake.query.joining.arrays import join_results
from camels_lake.query.library_internals import LazyLayer
from tests.helpers.dask_clients import local_client
from tests.query.joining.conftest import ASTRID, LARGE, SIMBA, SMALL, TNG, assert_part_equals


def count(box):
    return box.count("dm") + box.snapshot


def few_rows(box):
    masses = box.catalog("halos", "GroupMass").GroupMass.values[: box.snapshot % 4 + 1]
    return pd.DataFrame({"mass": masses} | ({"jets": masses > 0} if box.suite == SIMBA else {}))


SWEEPS = {
    "spectrum": lambda lake, **o: lake.power_spectrum(["dm", "gas"], mesh=8, **o),
    "maps": lambda lake, **o: lake.maps(["Mcdm", "Mgas"], 4, 1, "cic", **o),
    "batched": lambda lake, **o: lake.apply(cl.stats.halo_mass_function, **o),
    "own": lambda lake, **o: lake.apply(count, **o),
}


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_a_list_equals_the_separate_sweeps_and_has_no_more_tasks(opened, sweep):
    both = sweep(opened([TNG, SIMBA]))
    separate = [sweep(opened(suite)) for suite in (TNG, SIMBA)]
    assert list(both.sizes)[:3] == ["suite", "run", "snapshot"]
    assert len(both.__dask_graph__()) <= sum(len(each.__dask_graph__()) for each in separate)
    computed = pickle.loads(pickle.dumps(both)).compute()
    for alone in separate:
        assert_part_equals(computed, alone)
    assert both.attrs["recipe"] == separate[0].attrs["recipe"]


@pytest.mark.parametrize("name", ["spectrum", "batched", "own"])
def test_runs_and_outputs_that_a_suite_lacks_are_gaps(opened, name, tmp_path):
    lake, sweep = opened([ASTRID, TNG]), SWEEPS[name]
    with pytest.raises(cl.MissingDataError, match=f"{TNG} {SMALL} lacks .* runs: LH_3"):
        sweep(lake)
    with_gaps = sweep(lake, missing="nan")
    with_gaps.to_dataset(name="x").to_zarr(tmp_path / "equal_chunks.zarr", consolidated=False)
    with_gaps = with_gaps.compute()
    for suite in (ASTRID, TNG):
        assert_part_equals(with_gaps, sweep(opened(suite)))
    assert with_gaps.sel(suite=ASTRID, run=["LH_1", "LH_10"]).isnull().all()
    dropped = sweep(lake.sel(z=0), missing="drop")
    assert dropped.run.values.tolist() == ["LH_2"] and "dropped for gaps" in dropped.runs
    np.testing.assert_array_equal(dropped, with_gaps.sel(run=["LH_2"], snapshot=90))


def test_a_suite_without_the_product_or_the_volume_is_a_gap(opened):
    lake = opened([ASTRID, TNG]).sel(run="LH_2")
    with pytest.raises(cl.MissingDataError, match=f"{ASTRID} {SMALL} lacks these snapshots: 60"):
        lake.apply(count)
    with pytest.raises(cl.MissingDataError, match=f"of {ASTRID} {SMALL} lack particles"):
        lake.sel(z=1).apply(count)
    counts = lake.sel(z=1).apply(count, missing="nan")
    np.testing.assert_array_equal(counts, [np.nan, 12**3 + 60])
    assert counts.Omega0.notnull().all()
    assert lake.sel(z=1).apply(count, missing="drop").suite.values.tolist() == [TNG]

    pairs = opened([TNG, SIMBA], [SMALL, LARGE]).sel(z=0)
    counts = pairs.apply(count, missing="nan")
    assert counts.count("run").values.tolist() == [[3, 1], [3, 0]]
    with pytest.raises(cl.MissingDataError, match="leaves nothing"):
        pairs.apply(count, missing="drop")


@pytest.mark.slow
def test_runs_and_outputs_that_one_part_did_not_choose_are_no_gaps(opened, tmp_path):
    lake = opened([TNG, SIMBA]).sel(z=0)
    omega = lake.index.Omega0
    for least in np.sort(omega.values.ravel())[[1, 3]].tolist():
        inside = omega >= least
        for missing in ("raise", "drop"):
            counts = lake.sel(Omega0=slice(least, 1)).apply(count, missing=missing)
            np.testing.assert_array_equal(counts.notnull(), inside.loc[counts.suite, counts.run])
            assert counts.count() == inside.sum() < 6

    for volume, snapshot in ((SMALL, 60), (LARGE, 61)):
        options = {"particles": 4, "products": ["snapshot"], "twins": False, "volume": volume}
        cl.synthetic.write_archive(tmp_path / "s", snapshots=[snapshot, 90], **options)
    cl.ingest(tmp_path / "s", tmp_path / "lake", fields=["mass"], progress=False)
    volumes = cl.open_lake(tmp_path / "lake", volume=[SMALL, LARGE]).sel(run="CV_0", z=[0, 1])
    for missing in ("raise", "drop"):
        counts = volumes.apply(count, missing=missing) - 64
        np.testing.assert_array_equal(counts, [[90, 60, np.nan], [90, np.nan, 61]])


def test_twins_line_up_with_their_runs(opened):
    lake = opened([TNG, SIMBA]).sel(z=0)
    suppression = lake.power_spectrum(mesh=8) / lake.nbody.power_spectrum(mesh=8)
    for part in lake.split():
        alone = part.power_spectrum(mesh=8) / part.nbody.power_spectrum(mesh=8)
        assert alone.suite.item() in (TNG, SIMBA) and "Omega0" in alone.coords
        assert_part_equals(suppression, alone)


def test_bins_that_differ_are_refused_and_can_be_joined_once_they_agree(opened):
    lake = opened(TNG, [SMALL, LARGE]).sel(z=0)
    with pytest.raises(cl.UsageError, match=r"bins of k differ: L25n256 has .*rebin"):
        lake.power_spectrum(mesh=8, missing="nan")
    with pytest.raises(cl.UsageError, match="bins of u differ"):
        lake.maps("Mcdm", 4, 1, missing="nan")
    spectra = cl.ensemble.rebin(*(part.power_spectrum(mesh=16) for part in lake.split()), bins=3)
    joined = join_results(spectra)
    assert joined.dims == ("volume", "run", "k") and joined.modes.dims == ("volume", "k")
    for alone in spectra:
        assert_part_equals(joined, alone)
    with pytest.raises(cl.UsageError, match="different suites or volumes"):
        join_results([spectra[0], spectra[0]])


def test_variables_that_only_some_suites_have_are_nan_and_unlike_ones_are_refused(opened):
    lake = opened([TNG, SIMBA]).sel(z=0)
    result = lake.apply(lambda box: {"n": 1} | ({"jets": 2} if box.suite == SIMBA else {}))
    np.testing.assert_array_equal(result.jets, [[np.nan] * 3, [2] * 3])
    assert result.n.dtype.kind == "i"
    with pytest.raises(cl.UsageError, match=r"units of K in IllustrisTNG, but .* keV in SIMBA"):
        lake.apply(lambda b: xr.DataArray(1.0, attrs={"units": "K" if b.suite == TNG else "keV"}))
    with pytest.raises(cl.UsageError, match="uses the name 'suite'"):
        lake.apply(lambda box: {"suite": 1.0})


def test_a_result_keeps_its_own_volume_and_loses_that_of_another_query(opened):
    lake = opened(SIMBA).sel(z=0)
    assert lake.apply(lambda box: {"volume": box.size**3}).volume.values.tolist() == [25**3] * 3
    example = opened(TNG).sel(run="LH_1", z=0).apply(count).compute()
    example = example.drop_vars(set(example.coords) - {"suite", "volume"})
    assert lake.apply(count, template=example).suite.item() == SIMBA


def test_a_suite_in_which_every_box_fails_is_left_out_only_on_request(opened):
    def fails(box):
        return 1 / (box.suite != TNG)

    lake = opened([TNG, SIMBA]).sel(z=0)
    with pytest.raises(ZeroDivisionError):
        lake.apply(fails, template=0.0).compute()
    with pytest.warns(Warning, match=f"failed in {TNG} {SMALL}"):
        np.testing.assert_array_equal(lake.apply(fails, errors="nan"), [[np.nan] * 3, [1] * 3])


def test_tasks_are_made_only_for_the_boxes_that_are_computed(opened):
    with mock.patch.object(LazyLayer, "task", autospec=True, side_effect=LazyLayer.task) as made:
        counts = opened([TNG, SIMBA]).apply(count, template=0)
        assert not made.called
        assert counts.sel(suite=SIMBA, run="LH_2", snapshot=60).compute() == 12**3 + 60
    assert len({call.args[1] for call in made.call_args_list}) == 2  # the chunk's, and its box's
    tracked = find_tracked(dict(counts.__dask_graph__()).items())
    assert len({box for calls in tracked.values() for box in calls[0].boxes}) == 12


def test_tables_carry_their_suites(opened, tmp_path):
    table = opened([TNG, SIMBA]).apply(few_rows)
    assert (table.suite.dims, table.volume.item()) == (("row",), SMALL)
    table.to_zarr(tmp_path / "equal_chunks.zarr", consolidated=False)
    for suite in (TNG, SIMBA):
        alone, rows = opened(suite).apply(few_rows), table.isel(row=table.suite.values == suite)
        for name in ("mass", "run", "snapshot", "redshift"):
            np.testing.assert_array_equal(rows[name], alone[name])
        np.testing.assert_array_equal(rows.jets, 1 if suite == SIMBA else np.nan)


def test_estimate_adds_up_the_suites(opened):
    lake = opened([TNG, SIMBA]).sel(z=0)
    whole, *parts = (x.estimate(cl.stats.power_spectrum, mesh=8) for x in [lake, *lake.split()])
    assert (whole.boxes, whole.bytes_to_read) == (6, sum(part.bytes_to_read for part in parts))
    assert whole.memory_per_task == max(part.memory_per_task for part in parts)


@pytest.mark.slow
@pytest.mark.server
def test_a_cluster_gives_the_same_results(opened):
    lake = opened([ASTRID, TNG]).sel(z=0)
    sweeps = [*SWEEPS.values(), lambda lake, **o: lake.apply(few_rows, **o)]
    expected = [sweep(lake, missing="nan").compute() for sweep in sweeps]
    with local_client():
        for sweep, result in zip(sweeps, expected, strict=True):
            xr.testing.assert_equal(sweep(lake, missing="nan").compute(), result)
