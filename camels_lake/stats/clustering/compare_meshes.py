"""The usual comparison of generated maps or grids with true ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_flags, refusing_unknown_options
from camels_lake.results import derived_from
from camels_lake.stats.bins import Bins
from camels_lake.stats.clustering.mesh_arrays import (
    Field,
    Meshes,
    open_meshes,
    shared_coords,
)
from camels_lake.stats.clustering.mesh_pdf import measure_pdf, pdf_edges
from camels_lake.stats.clustering.mesh_spectrum import MeshSpectra

_DEFAULT_BINS = 50
# Lazy meshes cannot show their range. These bins of 0.05 dex span that of every named map.
_WIDE_EDGES = np.geomspace(1e-30, 1e20, 1001)
_TRUTHS = "truth_sample"


@fill_docstring
@refusing_unknown_options
def compare_meshes(
    model: Field,
    truth: Field,
    *,
    size: float | None = None,
    ndim: int | None = None,
    paired: bool = True,
    contrast: bool = True,
    periodic: bool | None = None,
    window: str | Sequence[str] | None = None,
    bins: Bins | None = None,
    limits: Sequence[float] | None = None,
    log: bool | None = None,
    per_dex: bool = False,
) -> xr.Dataset:
    """Compare generated maps or grids with true ones, by their spectra and their PDFs.

    This takes arrays and not a box, and needs no lake. What depends on a lazy argument is lazy, and
    the rest is computed now, on all cores.

    Parameters
    ----------
    model
        {meshes.FIELD}
    truth
        The true meshes, given in any of the same ways and in the same units. A plain array takes
        the labels of a DataArray beside it.
    {meshes.SIZE}
    {meshes.NDIM}
    paired
        Whether each mesh of the model is meant to match one of the truth, as in a translation
        between fields. Either may lack leading dimensions of the other. If false, they are two
        samples of any sizes, and each model is compared with the mean spectrum of the truths.
    {meshes.SPECTRUM}
    bins
        The edges of the PDFs' bins in the fields' own units, or the number of bins between
        `limits`. By default there are 50. Lazy densities without `limits` get bins of 0.05 dex
        from 1e-30 to 1e20 instead.
    {meshes.PDF}

    Returns
    -------
    xarray.Dataset
        For each mesh, over ``k``: ``model_power``, ``truth_power`` and ``cross_power`` as from
        `cl.stats.mesh_spectrum`; ``transfer``, the square root of the model's power over the
        truth's; and ``correlation``, the cross power over the square root of their product. Over
        ``value``: ``model_pdf`` and ``truth_pdf`` as from `cl.stats.mesh_pdf`. If not `paired`, the
        truths lie along ``truth_sample``, and there is no cross power or correlation.

    See Also
    --------
    camels_lake.plot.comparison : Draw the result.

    Examples
    --------
    >>> truth = np.random.default_rng(0).lognormal(size=(10, 64, 64))
    >>> blurred = (truth + np.roll(truth, 1, axis=1)) / 2
    >>> result = cl.stats.compare_meshes(blurred, truth, size=25, ndim=2)
    >>> result.transfer.dims, bool((result.transfer <= 1).all())
    (('sample', 'k'), True)
    """
    check_flags({"paired": paired, "contrast": contrast}, "paired contrast")
    given = open_meshes("compare_meshes", {"model": model, "truth": truth}, ndim, paired=paired)
    if all(each.is_of_lake for each in given) and given[0].units != given[1].units:
        raise UsageError(
            f"The model is in {given[0].units} and the truth in {given[1].units}, so their PDFs "
            "cannot share bins. For the cross spectrum of two fields, use cl.stats.mesh_spectrum."
        )
    options: Any = {"size": size, "contrast": contrast, "periodic": periodic, "window": window}
    spectra = MeshSpectra(given, **options)
    edges = _edges(given, contrast, bins, limits, log)
    like = given[0] if given[1].units == "unknown" else given[1]
    model_pdf, truth_pdf = (measure_pdf(meshes, edges, per_dex, like) for meshes in given)
    if paired:
        model_power, truth_power, cross = spectra.measure([(0, 0), (1, 1), (0, 1)])
        correlation = _quotient(cross, np.sqrt(model_power.variable * truth_power.variable))
        of_pairs = {
            "correlation": _unitless(correlation, "cross-correlation"),
            "cross_power": cross,
        }
        reference = truth_power.variable
    else:
        [model_power], [truth_power] = spectra.measure([(0, 0)]), spectra.measure([(1, 1)])
        truth_power, truth_pdf = (_as_sample(each) for each in (truth_power, truth_pdf))
        count = truth_power.variable.count(_TRUTHS)
        of_pairs, reference = {}, truth_power.variable.sum(_TRUTHS) / count.where(count > 0)
    variables = {
        "transfer": _unitless(_quotient(model_power, reference) ** 0.5, "transfer function"),
        **of_pairs,
        "model_power": model_power,
        "truth_power": truth_power,
        "model_pdf": model_pdf,
        "truth_pdf": truth_pdf,
    }
    coords = shared_coords(given if paired else given[:1])
    for dim, labelled in (("k", model_power), ("value", model_pdf)):
        coords |= {n: c for n, c in labelled.coords.variables.items() if c.dims == (dim,)}
    values = {name: each.variable for name, each in variables.items()}
    result = xr.Dataset(values, coords, {"ndim": given[0].ndim})
    options |= {"bins": bins, "limits": limits, "log": log, "per_dex": per_dex}
    options |= {"ndim": ndim, "paired": paired}
    return derived_from(result, "compare_meshes", [each.array for each in given], options)


def _edges(
    meshes: list[Meshes], is_density: bool, bins: Bins | None, limits: Any, log: bool | None
) -> np.ndarray:
    """Return the edges of the bins that both PDFs share."""
    is_left_open = bins is None and limits is None and log in (None, True)
    if is_left_open and is_density and any(each.is_lazy for each in meshes):
        return _WIDE_EDGES
    return pdf_edges(meshes, _DEFAULT_BINS if bins is None else bins, limits, log)


def _as_sample(result: xr.DataArray) -> xr.DataArray:
    """Return a result of the truths with all their dimensions as one, which has no labels."""
    values = result.data.reshape(math.prod(result.shape[:-1]), result.shape[-1])
    return xr.DataArray(values, dims=(_TRUTHS, result.dims[-1]), attrs=result.attrs)


def _quotient(above: xr.DataArray, below: Any) -> xr.DataArray:
    """Return `above / below`, which is NaN where `below` is zero."""
    return above.copy(data=(above.variable / below.where(below > 0)).data)


def _unitless(values: xr.DataArray, long_name: str) -> xr.DataArray:
    """Return a quotient of spectra with this long name, and without units."""
    return values.assign_attrs(long_name=long_name, units="1")
