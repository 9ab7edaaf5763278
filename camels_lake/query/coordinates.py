"""The coordinates that label the boxes of a result: run, snapshot, set, redshift and parameters."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.query.selections.selection import Selection
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.stored_products import redshift_of

GRID_DIMS = ("run", "snapshot")


def label_variable(
    dims: str | tuple[str, ...], values: ArrayLike, attrs: dict[str, Any] | None = None
) -> xr.Variable:
    """Return a coordinate variable whose values, if they are text, can be both plotted and saved.

    Plotting needs text of fixed width, whereas saving needs it encoded with variable width.
    """
    values = np.asarray(values)
    return xr.Variable(dims, values, attrs, {"dtype": object} if values.dtype.kind == "U" else None)


def box_coordinates(selection: Selection, *, parameters: bool = True) -> dict[str, xr.Variable]:
    """Return the coordinates over run and snapshot that every result carries.

    These are `run`, `snapshot`, `set`, `redshift` and, optionally, the runs' `parameters`. A box
    that has no redshift of its own gets its N-body twin's, or else NaN.
    """
    # Runs and their twins get the same redshifts, or xarray would drop them from a ratio.
    a = selection.own_grid.a
    if np.isnan(a).any():
        a = np.where(np.isnan(a), selection.twin_grid.a, a)
    coords = {
        "run": label_variable("run", [run.name for run in selection.runs]),
        "snapshot": xr.Variable("snapshot", np.array(selection.snapshots)),
        "set": label_variable("run", [run.set for run in selection.runs]),
        "redshift": xr.Variable(GRID_DIMS, redshift_of(a)),
    }
    if not parameters:
        return coords
    for name, values in selection.parameters.items():
        parameter = PARAMETERS.get(name)
        attrs = {"description": parameter.meaning, "symbol": parameter.symbol} if parameter else {}
        coords[name] = xr.Variable("run", values, attrs)
    return coords


def row_labels(selection: Selection, present: np.ndarray) -> dict[str, np.ndarray]:
    """Return, by name, flat arrays of the run, snapshot, set and redshift of the `present` boxes.

    `present` is a mask over (run, snapshot). Products of a whole run get only the run and the set.
    """
    sizes = dict(zip(GRID_DIMS, present.shape, strict=True))
    coords = box_coordinates(selection, parameters=False)
    is_whole_run = selection.snapshots == (WHOLE_RUN,)
    names = ("run", "set") if is_whole_run else ("run", "snapshot", "set", "redshift")
    by_box = {name: coords[name].set_dims(sizes).values[present] for name in names}
    # As objects, all the rows of a box share one string instead of each having a copy.
    return {name: v.astype(object) if v.dtype.kind == "U" else v for name, v in by_box.items()}


def drop_scalar_dims(dataset: xr.Dataset, selection: Selection) -> xr.Dataset:
    """Return a Dataset without the run or snapshot dimension, if `sel` was given a scalar for it.

    A result of whole runs also loses its `snapshot` and `redshift` coordinates.
    """
    dataset = dataset.isel({dim: 0 for dim in GRID_DIMS if dim not in selection.dims})
    is_whole_run = selection.snapshots == (WHOLE_RUN,)
    return dataset.drop_vars(["snapshot", "redshift"]) if is_whole_run else dataset
