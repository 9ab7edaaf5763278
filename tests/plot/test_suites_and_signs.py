"""Plots keep suites apart, hide no negative value, and take no label from the values."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake import plot
from tests.helpers.two_suites import RUNS, SIMBA, SUITES, TNG

K = np.geomspace(0.1, 10, 9)
SIGNED = np.array([900, 300, 40, 2, -30, -9, -2, -0.5, -0.1])


@pytest.fixture(scope="module")
def both(two_suites_path):
    return cl.open_lake(two_suites_path, suite=SUITES, cache=False).sel(snapshot=60)


@pytest.fixture(scope="module")
def power(both):
    return both.power_spectrum(mesh=8, missing="nan").compute()


@pytest.fixture
def ax():
    return plot.new_figure().axes[0]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def spectrum(values):
    """Return one run's hand-made spectrum."""
    attrs = {"long_name": "power spectrum", "units": "(Mpc/h)^3"}
    coords = {"run": ["CV_0"], "k": K, "set": ("run", ["CV"]), "Omega0": ("run", [0.3])}
    return xr.DataArray([values], coords, ("run", "k"), attrs=attrs)


def shows_all(ax, values):
    """Return whether each of the values has its own height within the axes."""
    ax.get_ylim()  # which applies the automatic limits
    points = np.column_stack([np.ones(len(values)), np.sort(values)])
    heights = (ax.transData - ax.transAxes).transform(points)[:, 1]
    return bool(heights[0] >= 0 and heights[-1] <= 1 and (np.diff(heights) > 0).all())


def test_bands_and_curves_name_each_suite(power, ax):
    summary = cl.ensemble.bands(power)
    plot.bands(summary, ax=ax)
    assert legend(ax) == [
        f"{TNG}, CV (3 runs)",
        f"{TNG}, LH (3 runs)",
        f"{SIMBA}, CV (2 runs)",
        f"{SIMBA}, LH (2 runs)",
        f"{SIMBA}, EX (1 run)",
    ]
    median = summary.sel(suite=SIMBA, set="CV", band="median")
    assert_allclose(ax.lines[2].get_ydata(), median[~median.beyond_nyquist])
    assert ax.get_ylabel() == "power spectrum [(Mpc/$h$)$^{3}$]"
    scatter = cl.ensemble.cosmic_variance(power)
    other = plot.curve(scatter, name="CV", ax=plot.new_figure().axes[0])
    assert legend(other) == [f"CV, {TNG}", f"CV, {SIMBA}"]


def test_spectra_have_a_colour_or_a_style_for_each_suite(power, ax):
    plot.spectra(power, ax=ax)
    assert legend(ax) == SUITES
    counts = [len(RUNS[suite]) for suite in SUITES]
    assert [line.get_color() for line in ax.lines] == np.repeat(["C0", "C1"], counts).tolist()
    by_hue = plot.spectra(power, hue="Omega0", ax=plot.new_figure().axes[0])
    assert [line.get_linestyle() for line in by_hue.lines] == np.repeat(
        ["-", "--"], counts
    ).tolist()
    assert_allclose(by_hue.lines[0].get_color(), by_hue.lines[counts[0]].get_color())


def test_pictures_say_which_suite_they_show(both):
    maps = both.sel(run="CV_0").maps("Mtot", 4, 1, "cic", axis="z").compute()
    titles = [panel.get_title() for panel in plot.panel(maps, figure=Figure()).axes]
    assert [title.split(",")[0] for title in titles] == [f"Mtot\n{suite}" for suite in SUITES]
    with pytest.raises(cl.UsageError, match=r"suite \(2\)"):
        plot.image(maps.Mtot)


def test_profiles_are_not_pooled_and_keep_a_negative_band():
    values = np.array([[-50, 2], [100, 3], [200, 4], [7, 8.0]])
    coords = {"r": [0.1, 1], "suite": ("row", [TNG, TNG, TNG, SIMBA])}
    table = xr.Dataset({"v": (("row", "r"), values)}, coords)
    (ax,) = plot.profiles(table, figure=Figure()).axes
    assert legend(ax) == [f"{TNG}, 3 halos", f"{SIMBA}, 1 halos"]
    assert_allclose([line.get_ydata() for line in ax.lines], [[100, 3], [7, 8]])
    assert shows_all(ax, [-2, 3, 100])


def test_a_spectrum_near_one_is_no_ratio(ax):
    plot.spectra(spectrum(np.linspace(2, 0.5, 9)), ax=ax)
    assert (ax.get_ylabel(), ax.get_yscale()) == ("power spectrum [(Mpc/$h$)$^{3}$]", "log")


@pytest.mark.parametrize(
    "values", [SIGNED, -abs(SIGNED[:4].repeat(3)[:9]) - K, np.linspace(-3, 5, 9)]
)
@pytest.mark.parametrize("over_log", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        plot.spectra,
        lambda power, ax: plot.curve(power[0], ax=ax),
        lambda power, ax: plot.bands(cl.ensemble.bands(power), log=True, ax=ax),
    ],
)
def test_no_negative_value_is_lost(ax, draw, values, over_log):
    if over_log:
        plot.spectra(spectrum(K**-2), ax=ax)
    draw(spectrum(values), ax=ax)
    assert ax.get_yscale() != "log"
    assert_allclose(ax.lines[-1].get_ydata(), values)
    plot.spectra(spectrum(K**-2), ax=ax)  # A later curve hides none of them either.
    assert shows_all(ax, values)


def test_a_logarithmic_colour_scale_keeps_both_signs(ax):
    field = xr.DataArray(SIGNED.reshape(3, 3), {"u": [1, 2, 3], "v": [1, 2, 3]})
    (image,) = plot.image(field, scale="log", ax=ax).images
    assert_allclose(image.get_array().T, field)
    assert (np.diff(image.norm(np.sort(SIGNED))) > 0).all()
    with pytest.raises(cl.UsageError, match="Mgas has negative"):
        plot.composite(xr.Dataset({"Mgas": field, "T": abs(field)}))


def test_one_suite_over_another_is_not_labelled_as_a_spectrum(power, ax):
    above, below = (power.sel(suite=suite, run=["CV_0", "CV_1"]) for suite in SUITES)
    assert plot.spectra(above / below, ax=ax).get_ylabel() == "power spectrum, combined"
    quotient = cl.ensemble.ratio(above, below)
    assert quotient.attrs["suite"] == f"{TNG} / {SIMBA}"
    assert plot.spectra(quotient, ax=ax).get_ylabel() == "ratio of power spectra"
    assert "suites" in above.attrs
