"""The distribution of the values of ready-made maps and grids."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_flags, check_units, refusing_unknown_options
from camels_lake.kernels.reductions.histograms import make_bin_lookup
from camels_lake.kernels.reductions.pixel_values import shares_in_bins, value_range
from camels_lake.limits import BINS
from camels_lake.results import derived_from
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels
from camels_lake.stats.clustering.mesh_arrays import (
    Field,
    Meshes,
    for_each_mesh,
    open_meshes,
)

_MIN_LOG_RATIO = 30  # of the limits, above which a number of bins is logarithmic by default


@fill_docstring
@refusing_unknown_options
def mesh_pdf(
    field: Field,
    *,
    bins: Bins,
    ndim: int | None = None,
    limits: Sequence[float] | None = None,
    log: bool | None = None,
    per_dex: bool = False,
) -> xr.DataArray:
    """Compute the distribution of the pixels' values in each map or grid.

    This takes an array and not a box, and needs no lake. The result is lazy if the array is, and is
    otherwise computed now, on all cores. The meshes need not be periodic or square.

    Parameters
    ----------
    field
        {meshes.FIELD}
    bins
        The edges of the bins in the field's own units, or the number of bins between `limits`. A
        bin includes its lower edge, and the last bin its upper edge too.
    {meshes.NDIM}
    {meshes.PDF}

    Returns
    -------
    xarray.DataArray
        The probability density, with the dimension ``value`` in place of the pixels'. It is the
        share of a mesh's pixels in a bin, over the bin's width. Pixels outside the bins count
        towards the total, but NaN does not. ``value_low`` and ``value_high`` are the edges.

    Examples
    --------
    >>> maps = cl.open_lake("demo/lake").sel(set="CV", z=0).maps("Mgas", 32, kernel="cic").Mgas
    >>> pdf = cl.stats.mesh_pdf(maps, bins=np.geomspace(1e9, 1e14, 26), per_dex=True)
    >>> pdf.dims, pdf.units
    (('run', 'axis', 'slab', 'value'), 'dex^-1')
    """
    [meshes] = open_meshes("mesh_pdf", {"field": field}, ndim)
    pdf = measure_pdf(meshes, pdf_edges([meshes], bins, limits, log), per_dex, meshes)
    options = {"bins": bins, "ndim": ndim, "limits": limits, "log": log, "per_dex": per_dex}
    return derived_from(pdf, "mesh_pdf", [meshes.array], options)


def pdf_edges(meshes: Sequence[Meshes], bins: Bins, limits: Any, log: bool | None) -> np.ndarray:
    """Return the edges of the bins that the options of `mesh_pdf` ask for.

    A number of bins without limits spans the values of all the meshes, which are then read. The
    last of them decides whether the bins are logarithmic.
    """
    for option, value in (("bins", bins), ("limits", limits)):
        check_units(option, value, meshes[-1].array.attrs.get("units"))
    if are_edges(bins):
        if limits is not None or log is not None:
            raise UsageError("limits= and log= have no effect when bins lists the edges.")
        return bin_edges("bins", bins)
    BINS.check("bins", bins)
    if log is not None:
        check_flags({"log": log}, "log")
    if limits is None:
        limits, log = _limits_of_values(meshes, log)
    elif log is None:
        low, high = bin_edges("bins", 1, limits, log=False)
        log = high > _MIN_LOG_RATIO * low > 0
    return bin_edges("bins", bins, limits, log)


def _limits_of_values(meshes: Sequence[Meshes], log: bool | None) -> tuple[list[float], bool]:
    """Return limits that span the finite values of some meshes, and whether to use logarithms."""
    if lazy := [each for each in meshes if each.is_lazy]:
        raise UsageError(
            f"{lazy[0].subject} is lazy, so the range of its values is not known. Give the bins' "
            "edges, or limits=(low, high)."
        )
    ranges = np.array([value_range(each.variable.data, each.ndim) for each in meshes])
    if log is None:
        least, least_positive, greatest = ranges[-1].tolist()
        log = least >= 0 and greatest > _MIN_LOG_RATIO * least_positive
    low, high = float(ranges[:, 1 if log else 0].min()), float(ranges[:, 2].max())
    if low > high:  # no value can lie in a bin
        low = high = 1.0
    margin = 0.0 if low < high else abs(low) / 2 or 0.5
    return [low - margin, high + margin], log


def measure_pdf(meshes: Meshes, edges: np.ndarray, per_dex: bool, like: Meshes) -> xr.DataArray:
    """Return the labelled PDF of each mesh, whose values have the name and units of `like`."""
    check_flags({"per_dex": per_dex}, "per_dex")
    if per_dex and edges[0] <= 0:
        raise UsageError(f"With per_dex, the bins start above 0, not at {edges[0]:g}.")
    widths = np.diff(np.log10(edges) if per_dex else edges)
    measure = partial(_densities, make_bin_lookup(edges), widths, meshes.ndim)
    # The units are added afterwards: the logarithm of a map keeps them, and must not be refused.
    coords = bin_labels("value", edges, {"long_name": like.name or "value", "units": ""})
    for _, _, attrs in coords.values():
        attrs["units"] = like.units
    units = like.units if like.units in ("1", "unknown") else f"1/({like.units})"
    pdf = for_each_mesh(measure, [meshes], {"value": len(widths)}).assign_coords(coords)
    attrs = {"long_name": "probability density", "units": "dex^-1" if per_dex else units}
    return pdf.assign_attrs(attrs, pixels=math.prod(meshes.sides)).rename("pdf")


def _densities(lookup: Any, widths: np.ndarray, ndim: int, values: Any) -> np.ndarray:
    """Return the share of each mesh's pixels in each bin, over the bins' `widths`."""
    return shares_in_bins(values, ndim, lookup) / widths
