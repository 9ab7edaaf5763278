"""The labels of a selection, and the index that says what it holds."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.products import PRODUCTS, ROW, SNAPSHOT, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.store.stored_products import redshift_of, species_counts

GRID_DIMS = ("run", "snapshot")


def label_variable(
    dims: str | tuple[str, ...], values: ArrayLike, attrs: dict[str, Any] | None = None
) -> xr.Variable:
    """A coordinate that both plots, which needs text of fixed width, and saves, which does not."""
    values = np.asarray(values)
    return xr.Variable(dims, values, attrs, {"dtype": object} if values.dtype.kind == "U" else None)


def box_coordinates(selection: Selection, *, parameters: bool = True) -> dict[str, xr.Variable]:
    """The coordinates over (run, snapshot) that every result carries."""
    # The same for runs and their twins, or a ratio of the two would lose its redshifts.
    a = selection.own_grid.a
    a = np.where(np.isnan(a), selection.twin_grid.a, a) if np.isnan(a).any() else a
    coords = {
        "run": label_variable("run", [run.name for run in selection.runs]),
        "snapshot": xr.Variable("snapshot", np.array(selection.snapshots)),
        "set": label_variable("run", [run.set for run in selection.runs]),
        "redshift": xr.Variable(GRID_DIMS, redshift_of(a)),
    }
    for name, values in selection.parameters.items() if parameters else ():
        known = PARAMETERS.get(name)
        attrs = {"description": known.meaning, "symbol": known.symbol} if known else {}
        coords[name] = xr.Variable("run", values, attrs)
    return coords


def row_labels(selection: Selection, present: np.ndarray) -> dict[str, np.ndarray]:
    """What the rows of a table say of their box, for each box that is `present`."""
    sizes, of_grid = (
        dict(zip(GRID_DIMS, present.shape, strict=True)),
        box_coordinates(selection, parameters=False),
    )
    whole = selection.snapshots == (WHOLE_RUN,)
    names = ("run", "set") if whole else ("run", "snapshot", "set", "redshift")
    by_box = {name: of_grid[name].set_dims(sizes).values[present] for name in names}
    # Rows point to one Python string, which is smaller than a copy of its letters in each.
    return {name: v.astype(object) if v.dtype.kind == "U" else v for name, v in by_box.items()}


def repeat_along_rows(values: np.ndarray, counts: list[int]) -> xr.Variable:
    """A label of each box, along its rows. The usual checks would copy every row's text."""
    return xr.Variable(ROW, values.repeat(counts), fastpath=True)


def drop_scalar_dims(dataset: xr.Dataset, selection: Selection) -> xr.Dataset:
    dataset = dataset.isel({dim: 0 for dim in GRID_DIMS if dim not in selection.dims})
    whole = selection.snapshots == (WHOLE_RUN,)
    return dataset.drop_vars(["snapshot", "redshift"]) if whole else dataset


def index_of(selection: Selection) -> xr.Dataset:
    grid = selection.grid
    held = [product for product in STORED_PRODUCTS if product in selection.log.product_rows]
    sizes = sum(
        grid.values(p, "bytes") for p in {SNAPSHOT, *held} if not STORED_PRODUCTS[p].whole_run
    )
    columns = {
        "present": (grid.has(SNAPSHOT), {"long_name": "particles were ingested"}),
        "all_fields": (grid.values(SNAPSHOT, "complete"), {"long_name": "with every field"}),
        "dropped": (grid.values(SNAPSHOT, "dropped"), {"long_name": "only results are left"}),
        "nbody_present": (selection.twin_grid.has(SNAPSHOT), {"long_name": "and the twin's were"}),
        "box_size": (grid.first_known("box_size"), {"units": "cMpc/h"}),
        "bytes": (sizes, {"long_name": "size in the lake, trees aside", "units": "B"}),
    }
    particles = species_counts(grid.values(SNAPSHOT, "rows"), grid.values(SNAPSHOT, "wind"))
    for species, counts in particles.items():
        columns[f"n_{species}"] = counts, {"long_name": f"particles of {species}"}
    variables = {
        name: xr.Variable(GRID_DIMS, values, attrs) for name, (values, attrs) in columns.items()
    }
    for product in (product for product in held if product in PRODUCTS and product != SNAPSHOT):
        attrs = {"long_name": f"{PRODUCTS[product].plural} were ingested"}
        if PRODUCTS[product].whole_run:
            of_runs = selection.requiring((product,)).grid.present[:, 0]
            variables[f"has_{product}"] = xr.Variable("run", of_runs, attrs)
        else:
            variables[f"has_{product}"] = xr.Variable(GRID_DIMS, grid.has(product), attrs)
    if "subfind" in held:
        rows = grid.values("subfind", "rows")
        variables["n_halos"] = xr.Variable(GRID_DIMS, rows[..., 0], {"long_name": "FoF groups"})
        variables["n_subhalos"] = xr.Variable(GRID_DIMS, rows[..., 1], {"long_name": "subhalos"})
    return drop_scalar_dims(
        xr.Dataset(variables, box_coordinates(selection), provenance(selection)), selection
    )
