"""The labels of a selection, and the index that says what it holds."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.query.selection import Selection
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.suites import nbody_name
from camels_lake.store.units import redshift_of, species_counts

GRID = ("run", "snapshot")


def label(
    dims: str | tuple[str, ...], values: ArrayLike, attrs: dict[str, Any] | None = None
) -> xr.Variable:
    """A coordinate that both plots, which needs text of fixed width, and saves, which does not."""
    values = np.asarray(values)
    return xr.Variable(dims, values, attrs, {"dtype": object} if values.dtype.kind == "U" else None)


def labels(selection: Selection) -> dict[str, xr.Variable]:
    """The coordinates over (run, snapshot) that every result carries."""
    # The same for runs and their twins, or a ratio of the two would lose its redshifts.
    grids = selection.own, selection.twins
    a = np.select([grid.present for grid in grids], [grid.units["a"] for grid in grids], np.nan)
    coords = {
        "run": label("run", [run.name for run in selection.runs]),
        "snapshot": xr.Variable("snapshot", np.array(selection.snapshots)),
        "set": label("run", [run.set for run in selection.runs]),
        "redshift": xr.Variable(GRID, redshift_of(a)),
    }
    for name, values in selection.parameters.items():
        known = PARAMETERS.get(name)
        attrs = {"description": known.meaning, "symbol": known.symbol} if known else {}
        coords[name] = xr.Variable("run", values, attrs)
    return coords


def provenance(selection: Selection) -> dict[str, Any]:
    suite = nbody_name(selection.suite) if selection.of_twins else selection.suite
    return {"suite": suite, "volume": selection.volume, "runs": selection.describe_runs()}


def drop_scalar_dims(dataset: xr.Dataset, selection: Selection) -> xr.Dataset:
    return dataset.isel({dim: 0 for dim in GRID if dim not in selection.dims})


def index_of(selection: Selection) -> xr.Dataset:
    units, present = selection.grid.units, selection.grid.present
    columns = {
        "present": (present, {"long_name": "particles were ingested"}),
        "all_fields": (units["complete"], {"long_name": "every field of the source was ingested"}),
        "nbody_present": (selection.twins.present, {"long_name": "the N-body twin was ingested"}),
        "box_size": (np.where(present, units["box_size"], np.nan), {"units": "cMpc/h"}),
        "bytes": (units["bytes"], {"long_name": "size in the lake", "units": "B"}),
    }
    for species, counts in species_counts(units["rows"], units["wind"]).items():
        columns[f"n_{species}"] = counts, {"long_name": f"particles of {species}"}
    variables = {name: (GRID, values.copy(), attrs) for name, (values, attrs) in columns.items()}
    return drop_scalar_dims(
        xr.Dataset(variables, labels(selection), provenance(selection)), selection
    )
