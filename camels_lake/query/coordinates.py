"""The coordinates that label the boxes of a result: run, snapshot, set, redshift and parameters."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.query.selections.selection import Selection
from camels_lake.runtime.text_encoding import text_encoding
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.suites import RELEASE, base_run, hydro_name, known_parameters
from camels_lake.store.stored_products import redshift_of

GRID_DIMS = ("run", "snapshot")
# A bispectrum's triangles are only numbered, so these edges tell whether two have the same bins.
TRIANGLE_EDGES = tuple(f"k{side}_{end}" for side in "123" for end in ("low", "high"))

_ZOOMS = RELEASE.paired_set
_ZOOM_COLUMNS = {
    _ZOOMS.mass_column: "log10 of the M200c in Msun/h that the zoom's target was chosen to have",
    _ZOOMS.base_column: "Number of a surrogate zoom's base run, or NaN for a base run",
}


def label_variable(
    dims: str | tuple[str, ...], values: ArrayLike, attrs: dict[str, Any] | None = None
) -> xr.Variable:
    """Return a coordinate variable whose values, if they are text, can be plotted and saved."""
    values = np.asarray(values)
    return xr.Variable(dims, values, attrs, text_encoding() if values.dtype.kind == "U" else None)


def labels_match(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two coordinates are equal, allowing for rounding errors in floats."""
    if np.array_equal(one, other):  # the usual case, and ten times as quick to find
        return True
    are_floats = one.dtype.kind == other.dtype.kind == "f"
    return are_floats and np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True)


def known_scale_factors(selection: Selection) -> np.ndarray:
    """Return each box's scale factor in the lake, or else its N-body twin's, or else NaN.

    A hydro box that has yet to be fetched does not get its twin's, which differs by a time step.
    """
    # Runs and their twins get the same redshifts, or xarray would drop them from a ratio.
    a = selection.own_grid.a
    takes_twin = np.isnan(a)
    if selection.source and not selection.of_twins:
        takes_twin &= ~selection.own_grid.occupied
    return np.where(takes_twin, selection.twin_grid.a, a) if takes_twin.any() else a


def suite_coordinates(selection: Selection) -> dict[str, xr.Variable]:
    """Return the scalar coordinates `suite` and `volume`. Twins get those of their hydro runs."""
    return {name: label_variable((), getattr(selection, name)) for name in ("suite", "volume")}


def box_coordinates(selection: Selection, *, parameters: bool = True) -> dict[str, xr.Variable]:
    """Return the coordinates over run and snapshot that every result carries.

    These are `suite`, `volume`, `run`, `snapshot`, `set`, `redshift` and, optionally, the runs'
    `parameters`. A box that has no redshift of its own gets its N-body twin's, or else NaN.
    """
    coords = suite_coordinates(selection) | {
        "run": label_variable("run", [run.name for run in selection.runs]),
        "snapshot": xr.Variable("snapshot", np.array(selection.snapshots)),
        "set": label_variable("run", [run.set for run in selection.runs]),
        "redshift": xr.Variable(GRID_DIMS, redshift_of(known_scale_factors(selection))),
    }
    if not parameters:
        return coords
    known, suite = known_parameters(selection.suite), hydro_name(selection.suite)
    for name, values in selection.parameters.items():
        attrs = {}
        if parameter := known.get(name):
            # Arithmetic on results drops their own `suite`, but keeps that of their coordinates.
            attrs = {"description": parameter.meaning, "symbol": parameter.symbol, "suite": suite}
        coords[name] = xr.Variable("run", values, attrs)
    if any(run.set == _ZOOMS.set for run in selection.runs):
        coords |= _zoom_coordinates(selection)
    return coords


def _zoom_coordinates(selection: Selection) -> dict[str, xr.Variable]:
    """Return the coordinates of zooms: their target's mass, and which of them are pairs."""
    unknown = np.full(len(selection.runs), np.nan)
    coords = {
        name: xr.Variable("run", selection.parameters.get(name, unknown), {"description": text})
        for name, text in _ZOOM_COLUMNS.items()
    }
    bases = [base_run(run.name, run.table_row) for run in selection.runs]
    description = "The base run of the zoom's pair, whose two runs have the same halo and seed"
    return coords | {"base_run": label_variable("run", bases, {"description": description})}


def suite_of_result(result: xr.DataArray | xr.Dataset) -> str:
    """Return the suite whose parameters label a result, or "" unless it has just one."""
    if (suite := result.coords.get("suite")) is not None and suite.dtype.kind in "UO":
        names = set(np.ravel(suite).tolist())
        return hydro_name(names.pop()) if len(names) == 1 else ""
    stated = (holder.attrs.get("suite") for holder in (*result.coords.values(), result))
    return str(next(filter(None, stated), ""))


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
