"""Stacks of the rows of a table, such as photometry, profiles or stamps, over the runs of a set."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.docstrings import fill_docstring
from camels_lake.ensemble.each_suite import map_suites
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    check_flags,
    check_units,
    listing,
    refusing_unknown_options,
)
from camels_lake.query.coordinates import label_variable
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.schema.products import ROW
from camels_lake.stats.arrays import nan_percentiles
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels
from camels_lake.stats.halos.stacking import KSZ, VELOCITY, bin_numbers, check_v_rms, stack_rows
from camels_lake.stats.imaging.channels import KSZ_SIGN

_BIN = "_bin"  # the coordinate that carries each row's bin while the table is split
_ROW_LABELS = "suite", "volume", "run", "snapshot", "id"


@fill_docstring
@refusing_unknown_options
@records_provenance
def stack(
    table: xr.Dataset | xr.DataArray,
    x: str | xr.DataArray = "M200c",
    *,
    bins: Bins,
    limits: tuple[float, float] | None = None,
    log: bool = True,
    v_rms: float | None = None,
    velocity: xr.DataArray | None = None,
) -> xr.Dataset:
    """Stack the halos of a table in bins, pooling the runs of each set.

    Each suite and volume is stacked by itself. This reads no particles if the table is lazy.

    Parameters
    ----------
    table
        A table over `row` with one snapshot of each set, or one field of it: a result of
        `cl.stats.aperture_photometry`, `cl.sky.photometry`, `cl.stats.stamps` or
        `cl.stats.profiles`.
    x
        What is binned: the name of a coordinate of the rows, or a column of the catalog that the
        table was made from with ``catalog=``.
    {statistics.STACK_BINS}
    velocity
        For "kSZ", that catalog's column "GroupVel" or "SubhaloVel", which is projected on each
        row's line of sight; or one velocity away from the observer for each row, in km/s. The
        default is the table's own ``velocity``, which `cl.stats.aperture_photometry` records.

    Returns
    -------
    xarray.Dataset
        The stacks in the table's units, with (set, mass) in place of `row`, or (set, x) if `x` is
        no mass. The table of a single `Box` gives no dimension `set`. `redshift` is the median of
        each set's rows.
        {statistics.STACK_VARIABLES}

    See Also
    --------
    cl.stats.sz_stack : A stack for each run.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> table = lake.apply(cl.stats.aperture_photometry, top=5, by="GroupMass", observed_z=0.5)
    >>> stacks = cl.ensemble.stack(table, bins=[1e12, 1e14, 1e16])
    >>> stacks.kSZ.dims, int(stacks.counts.sum())
    (('set', 'mass', 'theta'), 15)
    """
    if not isinstance(table, xr.Dataset | xr.DataArray) or ROW not in table.dims:
        raise UsageError(
            "stack takes a table over `row`, such as aperture_photometry or stamps gives, not "
            f"{getattr(table, 'dims', type(table).__name__)}."
        )
    if not table.sizes[ROW]:
        raise MissingDataError("The table has no rows: nothing met its condition.")
    rows = table if isinstance(table, xr.Dataset) else table.to_dataset(name=table.name or "value")
    if "snapshot" in rows.dims:  # as along branches
        _check_one_snapshot(rows)
        rows = rows.squeeze("snapshot")
    _check_not_renamed(rows)
    check_flags({"log": log}, "log")
    check_v_rms(v_rms, KSZ in rows)
    if are_edges(bins) and limits is not None:
        raise UsageError("limits= has no effect if bins= lists the edges. Leave it out.")
    edges, column = bin_edges("bins", bins, limits, log), _column(rows, "x", x)
    if column.ndim != 1 or column.dtype.kind not in "biuf":
        raise UsageError(f"x is one number for each row, not {column.dtype} over {column.dims}.")
    if log and edges[0] <= 0:
        raise UsageError(f"Bins from {edges[0]:g} have no geometric centres. Pass log=False.")
    units = column.attrs.get("units", "unknown")
    check_units("bins", bins, units)
    check_units("limits", limits, units)
    dim = "mass" if units in ("Msun/h", "Msun") else "x"
    label = {"long_name": column.attrs.get("long_name", column.name or "x"), "units": units}
    coords = bin_labels(dim, edges, label, log)
    numbers = xr.apply_ufunc(
        partial(bin_numbers, edges=edges), column.variable, dask="parallelized", output_dtypes=[int]
    )
    labelled = rows.assign_coords({_BIN: numbers})
    if KSZ in rows:
        labelled = labelled.assign_coords({VELOCITY: _velocities(rows, velocity)})
    elif velocity is not None:
        raise UsageError(f'velocity= has no effect without the field "{KSZ}". Leave it out.')
    stack_all = partial(_stack_all, dim, coords, v_rms)
    if "set" not in rows.coords:
        return stack_all(labelled)
    return map_suites(labelled, partial(_stack_sets, stack_all))


def _check_one_snapshot(table: xr.Dataset) -> None:
    """Raise a UsageError if rows that would be stacked together are of several snapshots."""
    if "snapshot" in table.coords and len(numbers := np.unique(table["snapshot"])) > 1:
        is_dim, last = "snapshot" in table.dims, numbers[-1]
        choice = f"sel(snapshot={last})" if is_dim else f"isel(row=table.snapshot == {last})"
        raise UsageError(
            f"This table has several snapshots, which a stack would mix: {listing(numbers)}. "
            f"Choose one, as in table.{choice}, or use cl.stats.sz_stack."
        )


def _check_not_renamed(table: xr.Dataset) -> None:
    """Raise a UsageError for kSZ under another name, whose plain mean would cancel to noise."""
    for name, field in table.items():
        if name != KSZ and field.attrs.get("sign") == KSZ_SIGN:
            raise UsageError(
                f'{name} was made from "{KSZ}", which is weighted by velocity only under that '
                "name. Keep the name, or convert the stack instead. For a plain mean, as of its "
                "square, call drop_attrs() on the field."
            )


def _column(table: xr.Dataset, option: str, column: Any) -> xr.DataArray:
    """Return a coordinate of the table's rows by its name, or a column that lines up with them.

    Raises a UsageError for a column of other halos, or of the same ones in another order.
    """
    if not isinstance(column, xr.DataArray):
        names = [str(name) for name, each in table.variables.items() if each.dims == (ROW,)]
        check_choice(f"column for {option}=", column, names)
        return table[column]
    shared = [name for name in _ROW_LABELS if name in column.coords and name in table.coords]
    if column.sizes.get(ROW) != table.sizes[ROW] or not all(
        np.all(column[name].values == table[name].values) for name in shared
    ):
        raise UsageError(
            f"{option}= does not list the table's {table.sizes[ROW]:,} halos in the same order. "
            "Make the table with catalog=, and pass a column of that catalog."
        )
    return column


def _velocities(table: xr.Dataset, velocity: xr.DataArray | None) -> xr.Variable:
    """Return each row's velocity away from the observer, in km/s."""
    if velocity is None and VELOCITY not in table.variables:
        raise UsageError(
            f"{KSZ} is stacked by velocity, which this table does not record. Make it with "
            "catalog=halos, and pass velocity=halos.GroupVel or halos.SubhaloVel."
        )
    column = _column(table, "velocity", VELOCITY if velocity is None else velocity)
    if (units := column.attrs.get("units", "km/s")) != "km/s":
        raise UsageError(f"velocity is in km/s, not {units}. Read the catalog in comoving units.")
    if column.ndim == 1:
        return column.variable
    vectors = column.variable.transpose(ROW, ...)
    if vectors.shape[1:] != (3,) or not {"sight", "rotation"} & set(table.coords):
        raise UsageError(
            f"velocity has shape {vectors.shape}. It takes a number for each row or, if the table "
            "records its lines of sight, a vector."
        )
    sights = table["sight"] if "sight" in table.coords else table["rotation"].sel(direction="sight")
    return (xr.Variable((ROW, "xyz"), vectors.data) * sights.variable).sum("xyz", skipna=False)


def _stack_all(dim: str, coords: dict[str, Any], v_rms: float | None, table: Any) -> xr.Dataset:
    """Return the labelled stacks of all rows of a table."""
    _check_one_snapshot(table)
    fields = {
        name: field.variable
        for name, field in table.items()
        if ROW in field.dims and field.dtype.kind in "biuf"
    }
    if not fields:
        raise UsageError("The table has no field of numbers to stack.")
    velocities = table[VELOCITY].variable if KSZ in fields else None
    bins = len(coords[dim][1])
    stacks = stack_rows(fields, table[_BIN].variable, velocities, v_rms, dim, bins)
    dims = {name for stacked in stacks.values() for name in stacked.dims}
    kept = {name: c.variable for name, c in table.coords.items() if dims.issuperset(c.dims)}
    if "redshift" in table.coords:
        median = nan_percentiles(np.atleast_1d(table["redshift"].values), [50])[0]
        kept["redshift"] = xr.Variable((), median, table["redshift"].attrs)
    return xr.Dataset(stacks, kept | coords, table.attrs)


def _stack_sets(stack_all: Any, table: Any) -> xr.Dataset | None:
    """Return the stacks of each set of one suite and volume, or None if it has no rows."""
    sets = np.broadcast_to(table["set"].values, table.sizes[ROW])
    if not sets.size:
        return None
    names = list(dict.fromkeys(sets.tolist()))
    unlabelled = table.drop_vars("set")
    stacks = [stack_all(unlabelled.isel({ROW: np.flatnonzero(sets == name)})) for name in names]
    of_sets = ["redshift"] if "redshift" in table.coords else []  # their outputs may differ
    joined = xr.concat(stacks, "set", data_vars="all", coords=of_sets, compat="override")
    return joined.assign_coords(set=label_variable("set", names))
