"""Pictures: where things are drawn, on which scale, and under which labels."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import LogNorm, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser

import camels_lake as cl
from camels_lake import plot
from camels_lake.plot.figures import UNKNOWN_COLOUR
from camels_lake.plot.labels import typeset_units
from camels_lake.schema.fields import QUANTITIES
from camels_lake.schema.maps import MAP_FIELDS


@pytest.fixture(scope="module")
def lake(demo_folder):
    return cl.open_lake(demo_folder / "lake").sel(z=0)


@pytest.fixture(scope="module")
def maps(lake):
    region = {"center": (1, 10, 20), "width": 8}
    return lake.sel(run="SB35_0").maps(["Mgas", "T"], 4, 1, **region).compute()


@pytest.fixture
def ax():
    return plot.new_figure().axes[0]


def colour_at(ax, x, y):
    """Return the rendered colour at a point, so that no convention of imshow is assumed."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    column, row = ax.transData.transform((x, y)).astype(int)
    return np.asarray(canvas.buffer_rgba())[::-1][row, column] / 255


@pytest.mark.parametrize(
    ("axis", "names", "extent"),
    [("x", "yz", (6, 14, 16, 24)), ("y", "zx", (16, 24, -3, 5)), ("z", "xy", (-3, 5, 6, 14))],
)
def test_axes_show_the_box_s_own_coordinates(maps, ax, axis, names, extent):
    plot.image(maps.Mgas.sel(axis=axis).transpose("v", ...), ax=ax)
    assert [ax.get_xlabel(), ax.get_ylabel()] == [f"${name}$ [cMpc/$h$]" for name in names]
    assert ax.images[0].get_extent() == pytest.approx(extent)
    assert ax.get_title() == f"SB35_0, redshift 0.00, slab 0 along {axis}"


def test_u_runs_across_zero_is_lowest_and_nan_is_grey(maps, ax):
    field = maps.Mgas.sel(axis="z", slab=0).copy(data=np.full((4, 4), 10.0))
    field[3, 0], field[0, 3], field[1, 0] = 1e6, np.nan, 0
    plot.image(field, limits=(1, 1e4), cmap="viridis", ax=ax)
    viridis = plt.colormaps["viridis"]
    expected = {(4, 7): viridis(1.0), (0, 7): viridis(0.0), (-2, 13): to_rgba(UNKNOWN_COLOUR)}
    for point, colour in expected.items():
        np.testing.assert_allclose(colour_at(ax, *point), colour, atol=0.01)


@pytest.mark.parametrize(
    ("values", "kind", "cmap"),
    [
        (np.geomspace(1e-40, 1e-9, 16), LogNorm, "magma"),
        (np.linspace(100, 300, 16), Normalize, "magma"),
        (np.linspace(-10, 300, 16), Normalize, "RdBu_r"),
        (np.linspace(-300, -1, 16), Normalize, "magma"),
        (np.zeros(16), Normalize, "RdBu_r"),
        (np.full(16, np.nan), Normalize, "magma"),
    ],
)
def test_the_scale_suits_the_values(maps, ax, values, kind, cmap):
    field = maps.Mgas.sel(axis="z", slab=0).copy(data=values.reshape(4, 4).astype("f4"))
    (drawn,) = plot.image(field, ax=ax).images
    assert (type(drawn.norm), drawn.cmap.name) == (kind, cmap)
    assert drawn.norm.vmin < drawn.norm.vmax
    assert (drawn.norm.vmin == -drawn.norm.vmax) == (cmap == "RdBu_r")


def test_a_plane_of_a_grid_has_the_grid_s_axes(lake, ax):
    plot.image(lake.sel(run="SB35_0").grids("Mgas", 4, "cic").Mgas.isel(y=0), ax=ax)
    assert ax.get_xlabel()[:3] + ax.get_ylabel()[:3] == "$x$$z$"
    assert ax.images[0].get_extent() == pytest.approx([-3.125, 21.875] * 2)


def test_a_panel_has_each_field_and_no_empty_axes(maps):
    figure = plot.panel(maps.sel(axis="x"), columns=3, figure=Figure())
    assert [ax.get_title() for ax in figure.axes] == ["Mgas", "T"]
    assert figure.axes[1].images[0].colorbar.ax.get_ylabel() == "gas temperature [K]"


def test_a_composite_is_bright_where_dense_and_red_where_hot(maps, ax):
    slab = maps.sel(axis="z", slab=0).copy(deep=True)
    slab["Mgas"][:] = np.array([0, 1e10, 1e11, 1e12])[:, None]
    slab["T"][:] = [1e4, 1e5, np.nan, 1e7]
    plot.composite(slab[["T", "Mgas"]], density=(1e9, 1e12), temperature=(1e4, 1e7), ax=ax)
    pixels, (key,) = ax.images[0].get_array(), ax.child_axes
    assert not pixels[:, 0].any()
    assert (np.diff(pixels.sum(axis=2), axis=1) > 0).all()
    assert (pixels[0, 2].argmax(), pixels[3, 2].argmax()) == (2, 0)
    np.testing.assert_allclose(colour_at(key, 1e11, 1e5)[:3], pixels[1, 2], atol=0.04)


def test_without_axes_a_picture_goes_to_pyplot(maps):
    plt.switch_backend("agg")
    assert plot.image(maps["T"].sel(axis="z")).figure is plt.gcf()
    plt.close("all")


def test_every_unit_is_typeset():
    assert typeset_units("(1e10 Msun/h)/cm^-3") == r"(10$^{10}$ M$_\odot$/$h$)/cm$^{-3}$"
    for item in [*QUANTITIES.values(), *MAP_FIELDS.values()]:
        for units in item.units:
            assert MathTextParser("path").parse(typeset_units(units)).width > 0


def test_a_log_colour_bar_has_plain_ticks(lake, ax):
    plot.spectra(lake.vary("p4").power_spectrum(), hue="RadioFeedbackFactor", ax=ax)
    ticks = [text.get_text() for text in ax.figure.axes[1].get_yticklabels(which="both")]
    assert ticks == ["0.25", "0.5", "1", "2", "4"]
    assert ax.get_ylabel() == "power spectrum [(Mpc/$h$)$^{3}$]"
    assert len({tuple(line.get_color()) for line in ax.lines}) == 5


def test_a_ratio_has_no_units(lake):
    sb = lake.sel(set="SB35")
    power = sb.power_spectrum()
    others = sb.nbody.power_spectrum(), sb.power_spectrum("stars"), power.mean("run")
    for other in others:
        ax = plot.spectra(cl.ensemble.ratio(power, other), ax=plot.new_figure().axes[0])
        assert ax.get_ylabel() == "ratio of power spectra"
    for combined in (power / others[0], power / others[1], power + others[0]):
        ax = plot.spectra(combined, ax=plot.new_figure().axes[0])
        assert ax.get_ylabel() == "power spectrum, combined"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda maps: plot.image(maps), "one field"),
        (lambda maps: plot.image(maps.Mgas), r"several along axis \(3\)"),
        (lambda maps: plot.image(maps.Mgas[0, 0, 0]), r"over \(u, v\)"),
        (lambda maps: plot.image(maps.Mgas[0], scale="log", limits=(0, 1)), "positive"),
        (lambda maps: plot.image(maps.Mgas[0], cmap="virids"), "Did you mean 'viridis'"),
        (lambda maps: plot.composite(maps[["T"]]), "Mgas and T"),
        (lambda maps: plot.spectra(maps.Mgas), r"over \(run, k\)"),
    ],
)
def test_data_that_cannot_be_drawn_is_refused_with_the_reason(maps, draw, message):
    with pytest.raises(cl.UsageError, match=message):
        draw(maps)
