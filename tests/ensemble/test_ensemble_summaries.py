"""Bands, cosmic variance, responses and rebinning, and the selection of a 1P series."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.schema.parameters import PARAMETERS
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import random_particles, write_parameter_table
from tests.helpers.small_lakes import ingest_and_open, single_box_lake

NAMES = list(PARAMETERS)
STEPS = {15: (1, 2, 3, 4), 29: (-1, 1, 2, 3), 30: (-4, -3, -2, -1), 32: (-4, -3, -2, -1)}


def in_prior_measure(parameter, value):
    """Return the logarithm of `value` if the parameter's prior is logarithmic, else `value`."""
    return np.log(value) if parameter.log else value


def one_parameter_rows(numbers=range(1, 36)):
    """Return the parameters of 1P runs under the release's names, with uneven steps."""
    fiducial = {name: p.fiducial for name, p in PARAMETERS.items()}
    rows = {"1P_p1_0": fiducial}
    for number in numbers:
        p = PARAMETERS[NAMES[number - 1]]
        for step in STEPS.get(number, (-2, -1, 1, 2)):
            shift = (0.1 * step + 0.01 * step**2) * (1 if p.log else np.ptp(p.range))
            value = p.fiducial * np.exp(shift) if p.log else p.fiducial + shift
            rows[f"1P_p{number}_{step}".replace("-", "n")] = fiducial | {p.name: value}
    return rows


def lazy_result(runs, values, **coords):
    """Return `values`, over (run, mass), as a lazy result with these coordinates along `run`."""
    coords = {n: ("run", v) for n, v in (coords | {"set": [r.split("_")[0] for r in runs]}).items()}
    coords |= {"run": runs, "mass": np.geomspace(1e10, 1e13, values.shape[1])}
    attrs = {"units": "km/s", "long_name": "speed"}
    return xr.DataArray(values, coords, ("run", "mass"), "value", attrs).chunk(
        run=max(3, len(runs) // 4)
    )


@pytest.fixture
def scattered():
    """Return a result of 8 CV and 12 SB35 runs, in which some bins are partly or wholly NaN."""
    values = np.random.default_rng(0).lognormal(size=(20, 4))
    values[::3, 1] = values[:, 2] = values[1:, 3] = np.nan
    runs = [f"CV_{n}" for n in range(8)] + [f"SB35_{n}" for n in range(12)]
    return lazy_result(runs, values, redshift=np.linspace(1, 1.01, 20))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Return a lake of catalogs for four 1P series, with twins where the cosmology varies."""
    root, rows = tmp_path_factory.mktemp("series"), one_parameter_rows([2, 4, 15, 30])
    for seed, (run, row) in enumerate(rows.items()):
        header, has_twin = (
            {n: row[n] for n in ("Omega0", "HubbleParam")},
            run[3:6] in ("p1_", "p2_"),
        )
        for suite in ["IllustrisTNG", "IllustrisTNG_DM"][: 1 + has_twin]:
            folder = product_folder(root / "release", "FOF_Subfind", run, suite=suite)
            write_catalog(folder, random_halos(seed=seed), header=header)
    write_parameter_table(root / "release", {run: row | {"seed": 18} for run, row in rows.items()})
    return ingest_and_open(root)


def test_bands_are_numpys_percentiles_of_each_set(scattered):
    summary = cl.ensemble.bands(scattered, percentiles=(5, 90))
    assert dask.is_dask_collection(summary)
    assert (summary.dims, summary.units, summary.n_runs.values.tolist()) == (
        ("set", "band", "mass"),
        "km/s",
        [8, 12],
    )
    for name, rows in (("CV", slice(8)), ("SB35", slice(8, None))):
        expected = np.nanpercentile(scattered.values[rows, :2], [5, 50, 90], axis=0)
        assert_allclose(summary.sel(set=name)[:, :2], expected)
    assert summary[..., 2].isnull().all()
    assert_allclose(summary.redshift, 1.005)
    xr.testing.assert_equal(
        cl.ensemble.bands(scattered.to_dataset(), percentiles=(5, 90)).value, summary
    )


def test_cosmic_variance_is_the_scatter_of_cv_alone(scattered):
    summary, of_cv = cl.ensemble.cosmic_variance(scattered), scattered.values[:8, :2]
    assert dask.is_dask_collection(summary)
    assert_allclose(summary, [*np.nanstd(of_cv, axis=0, ddof=1), np.nan, np.nan])
    relative = cl.ensemble.cosmic_variance(scattered, relative=True, ddof=0)
    assert_allclose(relative[:2], np.nanstd(of_cv, axis=0) / np.nanmean(of_cv, axis=0))
    assert (summary.units, relative.units) == ("km/s", "1")
    with pytest.raises(cl.MissingDataError, match="two CV runs"):
        cl.ensemble.cosmic_variance(scattered[7:])


def test_a_planted_response_to_every_parameter_is_recovered():
    rows, slopes = one_parameter_rows(), np.random.default_rng(0).normal(size=35)
    columns = {name: np.array([row[name] for row in rows.values()]) for name in NAMES}
    spans = np.array([np.ptp(in_prior_measure(p, np.array(p.range))) for p in PARAMETERS.values()])
    shifts = (
        np.array(
            [
                in_prior_measure(p, columns[n]) - in_prior_measure(p, p.fiducial)
                for n, p in PARAMETERS.items()
            ]
        ).T
        / spans
    )
    straight = 9 + shifts @ slopes
    values = np.stack([straight, straight + (shifts**2).sum(axis=1), np.exp(straight), straight], 1)
    values[list(rows).index("1P_p3_1"), 3] = np.nan
    result = lazy_result(list(rows), values, **columns)[::-1]
    summary = cl.ensemble.response(result)
    assert dask.is_dask_collection(summary)
    assert summary.parameter.values.tolist() == NAMES
    assert summary.log.values.tolist() == [p.log for p in PARAMETERS.values()]
    over_range = (summary * summary.span).values
    assert_allclose(over_range[:, :2].T, [slopes, slopes], 1e-7)
    assert np.flatnonzero(np.isnan(over_range[:, 3])).tolist() == [2]
    assert_allclose(cl.ensemble.response(result, relative=True)[:, 2], slopes / spans, 1e-7)
    fitted = cl.ensemble.response(result, method="fit")[:, 1] * spans
    used = [(shift != 0) | ~shifts.any(axis=1) for shift in shifts.T]
    assert_allclose(
        fitted, [np.polyfit(shifts[u, n], values[u, 1], 1)[0] for n, u in enumerate(used)], 1e-7
    )


def test_a_response_needs_the_fiducial_run_and_the_values(lake):
    result = lake.apply(cl.stats.mass_function)
    assert cl.ensemble.response(result).number.values.tolist() == ["p2", "p4", "p15", "p30"]
    with pytest.raises(cl.MissingDataError, match="1P_p1_0, is not among"):
        cl.ensemble.response(result.drop_sel(run="1P_p1_0"))
    with pytest.raises(cl.MissingDataError, match="sigma8 have the values nan"):
        cl.ensemble.response(result.assign_coords(sigma8=result.sigma8 * np.nan))
    with pytest.raises(cl.UsageError, match="over `run`"):
        cl.ensemble.response(result[0])


def test_another_suite_numbers_its_own_parameters():
    runs, values = ["1P_p1_0", "1P_p3_n1", "1P_p3_1"], np.array([1, 0.5, 2])
    summary = cl.ensemble.response(lazy_result(runs, 3 * values[:, None], A_SN1=values))
    assert summary.parameter.item() == "A_SN1"
    assert_allclose(summary, 3)


@pytest.mark.parametrize(
    ("parameter", "steps"),
    [
        ("p4", "n2 n1 0 1 2"),
        ("RadioFeedbackFactor", "n2 n1 0 1 2"),
        ("A_AGN1", "n2 n1 0 1 2"),
        ("P15", "0 1 2 3 4"),
        ("uvbh0deltaz", "n4 n3 n2 n1 0"),
    ],
)
def test_vary_sorts_the_fiducial_run_into_the_series(lake, parameter, steps):
    runs = lake.vary(parameter).index.run.values
    assert [run.rpartition("_")[2] for run in runs] == steps.split()
    assert len({run.split("_")[1] for run in runs if run != "1P_p1_0"}) == 1


def test_a_series_has_its_twins_and_colours_a_plot(lake):
    shared = lake.vary("p4").nbody.apply(cl.stats.mass_function)
    assert_array_equal(shared, [shared.sel(run="1P_p1_0").values] * 5)
    series = lake.vary("sigma_8")
    twins = series.nbody.apply(cl.stats.mass_function)
    assert_array_equal(twins, series.apply(cl.stats.mass_function))
    ax = cl.plot.new_figure().axes[0]
    assert len(twins.plot(hue="sigma8", ax=ax)) == 5


def test_vary_lists_the_parameters_that_are_varied(lake):
    with pytest.raises(cl.MissingDataError, match=r"varies p3\. They vary: sigma8, Radio"):
        lake.vary("p3")
    with pytest.raises(cl.UsageError, match="Did you mean 'sigma8'"):
        lake.vary("sigma88")


def test_boxes_of_two_sizes_share_their_new_bins(tmp_path):
    spectra = []
    for size, mesh in ((25, 16), (50, 48)):
        data, header = random_particles(dm=500, box=size * 1000.0), {"BoxSize": size * 1000.0}
        spectra.append(
            single_box_lake(tmp_path / str(size), data, header=header).power_spectrum(mesh=mesh)
        )
    small, large = cl.ensemble.rebin(*spectra, bins=3)
    assert dask.is_dask_collection(large)
    assert_allclose(large.k_high, np.array([2, 4, 8]) * 2 * np.pi / 25)
    assert (large / small).notnull().sum() == 3
    # Every mode of the larger box, counted on its own lattice.
    n = np.linalg.norm(np.indices((33,) * 3) - 16, axis=0)
    assert_array_equal(large.modes, np.histogram(n[n < 16], [2, 4, 8, 16])[0] / 2)
    assert_allclose(large.k_mean[0], n[(n >= 2) & (n < 4)].mean() * 2 * np.pi / 50)
    fine = spectra[1].compute()
    assert_allclose(large[1], np.average(fine[3:7], weights=fine.modes[3:7]))
    explicit = cl.ensemble.rebin(fine, bins=[0.01, 0.02, *large.k_high.values[:2]])
    assert_allclose(explicit[[0, 2]], [np.nan, large[1]])
    assert large.units == fine.units


def test_bands_are_drawn_and_overlaid(scattered):
    first = cl.ensemble.bands(scattered.assign_attrs(volume="L50n512"))
    second = cl.ensemble.bands((2 * scattered[:8]).assign_attrs(volume="L25n256").to_dataset())
    ax = cl.plot.bands(first, second, ax=cl.plot.new_figure().axes[0])
    assert [line.get_label() for line in ax.lines] == [
        f"L50n512, CV ({first.n_runs[0]:d} runs)",
        f"L50n512, SB35 ({first.n_runs[1]:d} runs)",
        f"L25n256, CV ({second.n_runs[0]:d} runs)",
    ]
    assert_allclose(ax.lines[2].get_ydata(), 2 * first.sel(set="CV", band="median"))
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([heights.min(), heights.max()], [first[0, 0, :2].min(), first[0, 2, :2].max()])
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "speed [km/s]")
    with pytest.raises(cl.UsageError, match=r"ensemble\.bands"):
        cl.plot.bands(scattered)
    with pytest.raises(cl.UsageError, match="their units"):
        cl.plot.bands(first, first.assign_attrs(units="K"))
