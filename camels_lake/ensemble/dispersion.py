"""The dispersion measure to a source at any redshift, from rays through a run's outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.physics import LIGHT
from camels_lake.errors import MissingDataError, UsageError, is_number, refusing_unknown_options
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.stats.bins import checked_increasing

_HUBBLE_DISTANCE = LIGHT / 100  # Mpc/h
_NEARLY_TODAY = 0.11  # the highest redshift of an output that may stand in for z = 0
_REDSHIFT_SLACK = 0.02  # in 1 + z: an output at z = 1.99 is meant for z = 2
_DEFAULT_REDSHIFTS, _NODES = 50, 2049
_UNITS = "pc/cm^3"


@refusing_unknown_options
@records_provenance
def macquart_relation(
    rays: xr.Dataset | xr.DataArray, *, z: float | Sequence[float] | None = None
) -> xr.Dataset:
    """Join the outputs of each run into the mean dispersion measure to redshift z, and its spread.

    The way to a source is filled with copies of the box, each shifted at random, so that their
    means and their variances add. A copy at redshift z has the mean and the variance of the
    comoving electron column that are interpolated linearly in z between the outputs, and its DM is
    that column times 1 + z. Distances are those of a flat universe with the run's own Omega0. This
    reads no data if the rays are lazy.

    Parameters
    ----------
    rays
        A result of `cl.stats.sightlines` with "DM", for random rays through several snapshots. One
        of them must be at about z = 0. Snapshots that are NaN are passed over.
    z
        The rising redshifts of the sources. The default is 50 even steps up to the highest output.

    Returns
    -------
    xarray.Dataset
        ``DM`` and its standard deviation ``sigma_DM`` in pc/cm^3, and the dimensionless
        ``F`` = sqrt(z) sigma_DM / DM. ``z`` replaces ``snapshot`` and ``sightline``. They are NaN
        beyond a run's highest output, and for a run that has none near z = 0.

    Examples
    --------
    >>> run = cl.open_lake("demo/lake").sel(run="CV_0").having("snapshot")
    >>> relation = cl.ensemble.macquart_relation(run.apply(cl.stats.sightlines), z=[0.5, 1])
    >>> relation.DM.dims, relation.DM.units
    (('z',), 'pc/cm^3')
    """
    dm = _checked_dm(rays)
    if z is None:
        highest = float(dm.redshift.max())
        sources = np.linspace(0, highest, _DEFAULT_REDSHIFTS + 1)[1:]
    else:
        listed = [z] if is_number(z) else z
        sources = checked_increasing("The redshifts in z=", listed, 1, limits.REDSHIFTS.most)
        if sources[0] < 0:
            raise UsageError(f"z= takes the redshifts of sources, not {sources[0]:g}.")
    moments = dm.mean("sightline", skipna=False), dm.var("sightline", skipna=False, ddof=1)
    labels = dm.redshift.broadcast_like(dm.snapshot), dm.Omega0, dm.length
    mean, variance = xr.apply_ufunc(
        partial(_summed_over_boxes, sources),
        *moments,
        *(label.variable for label in labels),
        input_core_dims=[["snapshot"]] * 3 + [[]] * 2,
        output_core_dims=[["z"]] * 2,
        vectorize=True,
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=[float, float],
        dask_gufunc_kwargs={"output_sizes": {"z": len(sources)}, "allow_rechunk": True},
    )
    spread = np.sqrt(variance)
    variables = {
        "DM": (mean, "mean dispersion measure", _UNITS),
        "sigma_DM": (spread, "standard deviation of the dispersion measure", _UNITS),
        "F": (np.sqrt(sources) * spread / mean.where(mean > 0), "F = z^1/2 sigma_DM / DM", "1"),
    }
    attrs = {key: value for key, value in dm.attrs.items() if key not in ("sum", "per", "units")}
    attrs["joining"] = "independent boxes, interpolated linearly in z between the outputs"
    result = xr.Dataset(
        {
            name: values.assign_attrs(attrs, long_name=long_name, units=units)
            for name, (values, long_name, units) in variables.items()
        },
        {"z": ("z", sources, {"long_name": "redshift", "units": "1", "scale": "linear"})},
        attrs | {"long_name": "dispersion measure against redshift"},
    )
    for name in set(result.coords) & set(dm.coords):
        result[name].attrs = dm[name].attrs
    return result


def _checked_dm(rays: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """Return the DM of whole rays over snapshots, or raise an error that says what is amiss."""
    dm = rays.get("DM") if isinstance(rays, xr.Dataset) else rays
    is_dm = isinstance(dm, xr.DataArray) and dm.attrs.get("units") == _UNITS
    if dm is None or not is_dm or not {"length", "redshift", "Omega0"} <= set(dm.coords):
        raise UsageError(
            'macquart_relation takes the result of lake.apply(cl.stats.sightlines, fields="DM") '
            "with its units and coordinates, for rays through the whole box and not about halos."
        )
    if "distance" in dm.dims:
        raise UsageError("macquart_relation takes whole rays. Leave out bins= of sightlines.")
    sizes = {dim: dm.sizes.get(dim, 1) for dim in ("snapshot", "sightline")}
    if min(sizes.values()) < 2:
        raise MissingDataError(
            "macquart_relation needs at least two snapshots and two rays, but this has "
            f"{sizes['snapshot']} and {sizes['sightline']}. Select more, as with z=slice(0, 2)."
        )
    if not (lowest := float(dm.redshift.min())) <= _NEARLY_TODAY:
        raise MissingDataError(
            f"The lowest output is at z = {lowest:.3g}, but the way to a source starts at z = 0. "
            "Select that output too."
        )
    return dm


def _summed_over_boxes(
    sources: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    redshifts: np.ndarray,
    omega_matter: float,
    length: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return one run's mean DM to each of the `sources`, and its variance.

    The `means` and `variances` are those of the DM through a box of side `length` at `redshifts`.
    """
    known = np.flatnonzero(np.isfinite(means + redshifts))
    known = known[np.argsort(redshifts[known])]
    outputs = redshifts[known]
    if not len(known) or outputs[0] > _NEARLY_TODAY:
        return np.full(len(sources), np.nan), np.full(len(sources), np.nan)
    highest = outputs[-1] + _REDSHIFT_SLACK * (1 + outputs[-1])
    z = np.union1d(np.linspace(0, highest, _NODES), sources[sources < highest])
    boxes_per_z = _HUBBLE_DISTANCE / length / np.sqrt(omega_matter * ((1 + z) ** 3 - 1) + 1)

    def total(moments: np.ndarray, power: int) -> np.ndarray:
        """Add up a moment of the boxes' DM, which goes as this power of 1 + z at a fixed column."""
        comoving = np.interp(z, outputs, moments[known] / (1 + outputs) ** power)
        per_z = comoving * (1 + z) ** power * boxes_per_z
        sums = np.append(0, np.cumsum(np.diff(z) * (per_z[1:] + per_z[:-1]) / 2))
        return np.interp(sources, z, sums, right=np.nan)

    return total(means, 1), total(variances, 2)
