"""Names that come from files stay text in pictures and in the files that are written."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.cbook import is_math_text
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text

import camels_lake as cl
from camels_lake.export.files import save_xarray
from camels_lake.plot.labels import axis_label

ODD = r"$\nonsense{$ <b>[/red]"
SHOWN = r"\$∖nonsense{\$ <b>[/red]"  # noqa: RUF001 - matplotlib draws \$ as a dollar sign
pieces = st.sampled_from([*"$\\{}^_%#h2 .-", "Msun", "M200c", "1e", "pi"])
names = st.lists(pieces, min_size=1, max_size=6).map("".join)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(names, names)
@example("$x", "\\h")
@example("\\M200c", "$$h$$")
def test_any_name_and_units_make_a_label_that_can_be_drawn(name, units):
    label = axis_label(xr.DataArray(0, attrs={"long_name": name, "units": units}))
    assert label.count(r"\$") == (name + units).count("$")
    if is_math_text(label):
        MathTextParser("path").parse(label)


def test_names_are_not_mathtext_in_any_picture():
    attrs = {"long_name": ODD, "units": ODD, "suite": ODD}
    runs = {"run": [ODD, "b"], "set": ("run", [ODD] * 2), ODD: ("run", [1.0, 2.0])}
    curves = xr.DataArray(np.full((2, 3), 9.0), runs | {"k": [1, 2, 3]}, ("run", "k"), ODD, attrs)
    plane = xr.DataArray(np.eye(2), {"u": [1, 2], "v": [1, 2], "run": ODD}, ("u", "v"), ODD, attrs)
    slopes = xr.DataArray([[1.0, 2]], {"parameter": [ODD], "k": [1, 2]}, attrs=attrs)
    figure = cl.plot.new_figure(3)
    first, second, third = figure.axes
    cl.plot.spectra(curves, hue=ODD, ax=first)
    bands = cl.ensemble.bands(curves)
    cl.plot.bands(bands, bands.assign_attrs(suite="other"), ax=second)
    cl.plot.responses(slopes.assign_coords(span=("parameter", [1])), ax=third)
    panel = cl.plot.panel(plane.to_dataset(), figure=type(figure)())
    texts = [text.get_text() for drawn in (figure, panel) for text in drawn.findobj(Text)]
    assert sum(SHOWN in text for text in texts) >= 8
    assert not [text for text in texts if "nonsense" in text.replace(SHOWN, "")]


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_slash_in_a_field_s_name_makes_no_group(tmp_path, suffix):
    table = xr.Dataset({"T/|U|": ("row", [0.5, 0.6], {"units": "1"}), "Mvir": ("row", [1, 2])})
    save_xarray(table, tmp_path / f"halos{suffix}", overwrite=False)
    options = {"consolidated": False} if suffix == ".zarr" else {"engine": "h5netcdf"}
    with xr.open_dataset(tmp_path / f"halos{suffix}", **options) as saved:
        assert saved["T_over_|U|"].values.tolist() == [0.5, 0.6]
        assert saved["T_over_|U|"].attrs == {"units": "1", "source_name": "T/|U|"}
