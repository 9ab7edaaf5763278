"""Summaries, ratios and rebinning of results over several suites and volumes."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.ensemble import bands, cosmic_variance, per_run, ratio, rebin, response
from camels_lake.query.joining.arrays import join_results
from tests.helpers.handmade_snapshots import (
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)
from tests.helpers.two_suites import RUNS, SIMBA, SUITES, TNG, masses_of

BY_HAND = {"coords": "different", "compat": "equals", "join": "outer"}


@pytest.fixture(scope="module")
def both(two_suites_path):
    return cl.open_lake(two_suites_path, suite=SUITES, cache=False).sel(snapshot=60)


def total_mass(lake):
    return per_run(lake.catalog("halos", "GroupMass", missing="nan").GroupMass, "sum")


def ready_to_concat(lake):
    """Return each suite's total masses with only the coordinates that both suites have."""
    kept = {"suite", "volume", "run", "set", "seed", "Omega0", "redshift"}
    return [part.drop_vars(set(part.coords) - kept) for part in map(total_mass, lake.split())]


def totals(suite, set_name):
    return [masses_of(suite, run, 60).sum() for run in RUNS[suite] if run.startswith(set_name)]


def result_of(suite, runs, values, volume="L25n256", **labels):
    """Return a hand-made result of one suite and volume, with `labels` along `run`."""
    coords = {name: ("run", np.array(column, float)) for name, column in labels.items()}
    coords |= {"run": runs, "set": ("run", [run.partition("_")[0] for run in runs])}
    coords |= {"suite": suite.removesuffix("_DM"), "volume": volume}
    return xr.DataArray(values, coords, "run", attrs={"suite": suite, "volume": volume})


@pytest.mark.parametrize("dim", [None, "suite", "run", "model"])
def test_summaries_never_pool_suites(both, dim):
    result = xr.concat(ready_to_concat(both), dim, **BY_HAND) if dim else total_mass(both)
    summary, scatter = bands(result), cosmic_variance(result)
    assert dask.is_dask_collection(summary)
    assert summary.dims == ("model" if dim == "model" else "suite", "set", "band")
    assert summary.suite.values.tolist() == SUITES
    assert summary.n_runs.sel(set=["CV", "EX", "LH"]).values.tolist() == [[3, 0, 3], [2, 1, 2]]
    for number, suite in enumerate(SUITES):
        for name in ("CV", "LH"):
            expected = np.percentile(totals(suite, name), [16, 50, 84])
            assert_allclose(summary[number].sel(set=name), expected, 1e-6)
        assert_allclose(scatter[number], np.std(totals(suite, "CV"), ddof=1), 1e-5)
    assert summary[0].sel(set="EX").isnull().all()


@pytest.mark.parametrize("by_hand", [False, True])
def test_bands_of_a_table_never_pool_suites(both, by_hand):
    parts = [part.catalog("halos", "GroupMass") for part in both.split()]
    table = (
        xr.concat(parts, "row", **BY_HAND)
        if by_hand
        else both.catalog("halos", "GroupMass", missing="nan")
    )
    summary = bands(table.sortby("id")).sel(set="CV")
    for suite in SUITES:
        masses = np.concatenate([masses_of(suite, r, 60) for r in RUNS[suite] if "CV" in r])
        assert_allclose(summary.GroupMass.sel(suite=suite, band="median"), np.median(masses), 1e-6)
        assert summary.n_rows.sel(suite=suite) == len(masses)


def test_runs_of_one_name_without_their_suites_are_refused(both):
    result = xr.concat(ready_to_concat(both), "run", coords="minimal", compat="override")
    with pytest.raises(cl.UsageError, match="nothing says which suite"):
        bands(result)


def test_each_suite_responds_to_its_own_parameters():
    runs, steps = ["1P_p1_0", "1P_p3_n1", "1P_p3_1"], np.array([1, 0.5, 2])
    parts = [
        result_of(TNG, runs, 3 * np.log(steps), WindEnergyIn1e51erg=3.6 * steps),
        result_of(SIMBA, runs, 5 * np.log(steps), A_SN1=steps),
        result_of("Astrid", ["LH_0"], [1.0], Omega0=[0.2]),
    ]
    slopes = response(join_results(parts))
    assert slopes.parameter.values.tolist() == ["WindEnergyIn1e51erg", "A_SN1"]
    assert_allclose(slopes, [[3, np.nan], [np.nan, 5], [np.nan, np.nan]])
    assert slopes.log.values.tolist() == [[True, False], [False, True], [False, False]]
    curves = slopes * xr.DataArray([1, 2], {"mass": [1, 2]})
    ax = cl.plot.responses(curves, ax=cl.plot.new_figure().axes[0])
    assert [line.get_label().partition(",")[0] for line in ax.lines] == SUITES
    assert_allclose(ax.lines[1].get_ydata(), np.array([5, 10]) * np.log(16))


def test_equal_names_of_two_suites_are_paired_only_in_the_same_universe(both):
    whole = total_mass(both)
    for above, below in [
        map(total_mass, both.split()),
        (whole, whole.sel(suite=SIMBA)),
        (whole.sel(suite=TNG), whole.sel(suite=SIMBA)),
    ]:
        with pytest.raises(cl.UsageError, match="LH_2, LH_10 are different universes"):
            ratio(above, below)
        with pytest.raises(cl.UsageError, match="LH_10 has seed"):
            ratio(above.sel(run="LH_10"), below.sel(run="LH_10"))
        quotient = ratio(above.isel(run=above.set == "CV"), below.isel(run=below.set == "CV"))
        expected = np.divide(totals(TNG, "CV")[:2], totals(SIMBA, "CV"))
        assert_allclose(np.atleast_2d(quotient)[0, :2], expected, 1e-6)
    assert ratio(whole, whole).dims == ("suite", "run")
    assert ratio(whole, whole.sel(suite=[SIMBA])).suite.values.tolist() == [SIMBA]
    assert ratio(whole, whole.sel(suite=TNG, run="CV_0")).sel(suite=TNG, run="CV_0") == 1


@pytest.mark.parametrize(
    ("suite", "volume", "changes", "message"),
    [
        (SIMBA, "L25n256", {}, None),
        (SIMBA, "L25n256", {"Omega0": np.float32(0.3), "HubbleParam": np.nan}, None),
        ("SIMBA_DM", "L25n256", {"seed": 3999667}, "has seed 3999666 and 3999667"),
        (SIMBA, "L25n256", {"seed": np.nan}, "seed is not known"),
        (SIMBA, "L25n256", {"sigma8": np.nan}, "sigma8 is not known"),
        (SIMBA, "L25n256", {"HubbleParam": 0.7}, "has HubbleParam"),
        ("IllustrisTNG_DM", "L25n256", {"seed": np.nan, "sigma8": np.nan}, None),
        (TNG, "L50n512", {"seed": 7}, None),
        (TNG, "L50n512", {"Omega0": 0.2}, "has Omega0"),
    ],
)
def test_what_a_pair_of_runs_must_share(suite, volume, changes, message):
    labels = {"seed": 3999666, "Omega0": 0.3, "sigma8": 0.8, "HubbleParam": 0.6711}
    above = result_of(TNG, ["CV_2"], [6.0], **{n: [v] for n, v in labels.items()})
    below = result_of(
        suite, ["CV_2"], [3.0], volume, **{n: [v] for n, v in (labels | changes).items()}
    )
    if message is None:
        assert ratio(above, below).item() == 2
    else:
        with pytest.raises(cl.UsageError, match=message):
            ratio(above, below)


def test_a_list_of_volumes_is_rebinned_into_one_result(tmp_path):
    for volume, size, runs in (("L25n256", 25e3, ["CV_0"]), ("L50n512", 50e3, ["CV_0", "CV_1"])):
        for seed, run in enumerate(runs):
            folder = run_folder(tmp_path / "release", run, volume=volume)
            particles = random_particles(dm=300, box=size, seed=seed)
            write_snapshot(folder, particles, number=90, a=1.0, header={"BoxSize": size})
        rows = {run: {"Omega0": 0.3, "sigma8": 0.8} for run in runs}
        write_parameter_table(tmp_path / "release", rows, volume=volume)
    cl.ingest(tmp_path / "release", tmp_path / "lake")
    lake = cl.open_lake(tmp_path / "lake", volume=["L25n256", "L50n512"]).sel(snapshot=90)
    spectra = [part.power_spectrum(mesh=16) for part in lake.split()]
    joined, (small, large) = rebin(spectra, bins=3), rebin(*spectra, bins=3)
    assert dask.is_dask_collection(joined) and joined.dims == ("volume", "run", "k")
    assert_array_equal(joined, [[small[0], np.full(small.k.size, np.nan)], large])
    assert_array_equal(joined.modes, [small.modes, large.modes])
    wide = rebin(joined, bins=[0.1, 2])
    assert_allclose(wide[1, :, 0], np.average(large, 1, large.modes))
    ax = cl.plot.bands(bands(joined), ax=cl.plot.new_figure().axes[0])
    assert [line.get_label() for line in ax.lines] == [
        "L25n256, CV (1 run)",
        "L50n512, CV (2 runs)",
    ]
    with pytest.raises(cl.UsageError, match="different suites or volumes"):
        rebin([spectra[0], spectra[0]])

    paths = cl.export_cmd(lake, tmp_path / "cmd", "Mtot", pixels=4, slabs=1, kernel="cic")
    shapes = {path.parent.name: np.load(path).shape for path in paths if path.suffix == ".npy"}
    assert shapes == {"L25n256": (3, 4, 4), "L50n512": (6, 4, 4)}


def test_nothing_is_computed_to_tell_the_suites_apart(both):
    def refuse(*_, **__):
        raise AssertionError("something was computed")

    cv = total_mass(both.sel(set="CV"))
    cv = cv.assign_coords(of_the_result=cv.variable)
    with dask.config.set(scheduler=refuse):
        results = [bands(cv), cosmic_variance(cv), ratio(cv, cv.sel(suite=SIMBA))]
    assert all(map(dask.is_dask_collection, results))


def test_runs_are_not_paired_once_the_suite_is_dropped(both):
    def terms(set_name):
        masses = total_mass(both.sel(set=set_name))
        return [masses.sel(suite=suite, drop=True) for suite in SUITES]

    assert ratio(*terms("CV")).dims == ("run",)
    with pytest.raises(cl.UsageError, match="different universes"):
        ratio(*terms("LH"))
