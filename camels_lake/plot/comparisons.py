"""The figure that compares generated maps or grids with true ones."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_count, refusing_unknown_options
from camels_lake.plot.ensemble_curves import draw_band
from camels_lake.plot.figures import add_panels
from camels_lake.plot.labels import axis_label
from camels_lake.plot.maps import draw_image, plane_of
from camels_lake.plot.power_spectra import set_k_axis
from camels_lake.plot.scales import below_nyquist, colour_norm, set_y_scale
from camels_lake.stats.arrays import nan_percentiles
from camels_lake.stats.clustering.mesh_arrays import Field, Meshes, open_meshes

_SIDES = {"truth": "-", "model": "--"}  # the style of each one's lines
_NEEDED = {"transfer", *(f"{side}_{name}" for side in _SIDES for name in ("power", "pdf"))}


@fill_docstring
@refusing_unknown_options
def comparison(
    result: xr.Dataset,
    model: Field | None = None,
    truth: Field | None = None,
    *,
    example: int = 0,
    figure: Figure | None = None,
) -> Figure:
    """Draw the comparison of generated and true meshes: examples, PDFs, P(k), T(k) and r(k).

    The spectra are the median of all meshes, with the 16th to 84th percentiles shaded, up to the
    Nyquist frequency. The PDFs are those of all their pixels together. A lazy result is computed
    now.

    Parameters
    ----------
    result
        A result of `cl.stats.compare_meshes`, or part of one.
    model
        The generated meshes that were compared. With `truth`, it adds a picture of one of each, on
        one colour scale. Of a grid, the first plane is shown.
    truth
        The true meshes that were compared.
    example
        Which mesh to show, counted from 0 through all the leading dimensions.
    {plots.FIGURE}

    Returns
    -------
    matplotlib.figure.Figure
        The figure. Meshes that were not paired have no panel for r(k).

    Examples
    --------
    >>> truth = np.random.default_rng(0).lognormal(size=(10, 64, 64))
    >>> blurred = (truth + np.roll(truth, 1, axis=1)) / 2
    >>> result = cl.stats.compare_meshes(blurred, truth, size=25, ndim=2)
    >>> [ax.get_title() for ax in cl.plot.comparison(result, blurred, truth).axes[:2]]
    ['truth', 'model']
    """
    if not isinstance(result, xr.Dataset) or not set(result) >= _NEEDED:
        raise UsageError("A comparison draws a result of cl.stats.compare_meshes(model, truth).")
    if (model is None) != (truth is None) or (example and model is None):
        raise UsageError("To show examples, pass both the model and the truth.")
    planes = [] if model is None else _examples(result, model, truth, example)
    result = result.compute()
    quotients = {"transfer": "$T(k)$", "correlation": "$r(k)$"}
    quotients = {name: symbol for name, symbol in quotients.items() if name in result}
    count = len(planes) + 2 + len(quotients)
    figure = add_panels(figure, count, 2 if count == 4 else 3)
    axes = iter(figure.axes)
    if planes:
        # A few negative pixels of a model must not take the logarithmic scale from a density.
        norm = colour_norm(planes[0].values, "auto", None)
        for side, plane in zip(_SIDES, planes, strict=True):
            draw_image(next(axes), plane, norm, None).set_title(side)
    _draw_pdfs(next(axes), result)
    ax = next(axes)
    for side, style in _SIDES.items():
        _draw_spectra(ax, result[f"{side}_power"], "$P(k)$", side, style)
    set_y_scale(ax, True)
    ax.legend(frameon=False)
    for (name, symbol), ax in zip(quotients.items(), axes, strict=True):
        _draw_spectra(ax, result[name], f"{result[name].long_name} {symbol}", name, "-")
        ax.axhline(1, color="0.6", linewidth=0.8, zorder=0)
    return figure


def _examples(result: xr.Dataset, model: Field, truth: Field, number: int) -> list[xr.DataArray]:
    """Return a computed plane of the true mesh of this number, and one of its model."""
    fields, is_paired = {"truth": truth, "model": model}, "correlation" in result
    meshes = open_meshes("comparison", fields, result.attrs.get("ndim"), paired=is_paired)
    if is_paired:
        sizes = {dim: each.array.sizes[dim] for each in meshes[::-1] for dim in each.other_dims}
        choices = [_position(sizes, number)] * 2
    else:
        choices = [_position({d: m.array.sizes[d] for d in m.other_dims}, number) for m in meshes]
    of_truth, of_model = (_plane(result, *each) for each in zip(meshes, choices, strict=True))
    return [of_truth, of_truth.copy(data=of_model.values) if is_paired else of_model]


def _position(sizes: dict[Any, int], number: int) -> dict[Any, Any]:
    """Return the index along each dimension of the mesh of this number."""
    check_count("example", number, 0, int(np.prod(list(sizes.values()))) - 1)
    return dict(zip(sizes, np.unravel_index(number, list(sizes.values())), strict=True))


def _plane(result: xr.Dataset, meshes: Meshes, position: dict[Any, Any]) -> xr.DataArray:
    """Return the map at a position, or the first plane of the grid, labelled for a picture."""
    *across, first, second = meshes.pixel_dims
    plane = meshes.array.isel(position | dict.fromkeys(across, 0), missing_dims="ignore")
    plane = plane.transpose(first, second)
    if "kernel" not in plane.attrs:
        fundamental = float(result.k_high[0] - result.k_low[0])
        is_comoving = result.k.attrs.get("units") == "h/Mpc"
        plane = plane_of(plane.data, 2 * np.pi / fundamental if is_comoving else None)
    return plane_of(plane).assign_attrs(result.value.attrs)


def _draw_spectra(ax: Axes, spectra: xr.DataArray, name: str, label: str, style: str) -> None:
    """Draw the median and scatter of all meshes' spectra, and call the vertical axis `name`."""
    spectra = below_nyquist(spectra).transpose("k", ...)
    values = spectra.values.reshape(len(spectra), spectra[:1].size)
    draw_band(ax, spectra.k, nan_percentiles(values, (16, 50, 84)).T, label, style)
    set_k_axis(ax, spectra.k)
    ax.set_ylabel(axis_label(spectra, name))


def _draw_pdfs(ax: Axes, result: xr.Dataset) -> None:
    """Draw the PDF of all true pixels and of all generated ones, over the bins that have any."""
    low, high = result.value_low.values, result.value_high.values
    is_log = result.value.attrs.get("scale") == "log"
    densities = []
    for side in _SIDES:
        pdfs = result[f"{side}_pdf"].transpose(..., "value")
        mean = np.ma.masked_invalid(pdfs.values.reshape(-1, len(low))).mean(axis=0).filled(0)
        if is_log and pdfs.units != "dex^-1":
            mean = mean * (high - low) / np.log10(high / low)
        densities.append(mean)
    filled = np.flatnonzero(np.any(densities, axis=0))
    shown = slice(filled[0], filled[-1] + 1) if len(filled) else slice(None)
    edges = np.append(low[shown], high[shown][-1])
    for (side, style), density in zip(_SIDES.items(), densities, strict=True):
        ax.stairs(density[shown], edges, label=side, linestyle=style, linewidth=1.5)
    set_y_scale(ax, True)
    ylabel = "probability density per dex" if is_log else axis_label(result.truth_pdf)
    ax.set(xscale="log" if is_log else "linear", xlabel=axis_label(result.value), ylabel=ylabel)
    ax.legend(frameon=False)
