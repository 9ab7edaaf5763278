"""The index of a selection: a Dataset that says what is stored for each of its boxes."""

import numpy as np
import xarray as xr

from camels_lake.query.coordinates import GRID_DIMS, box_coordinates, drop_scalar_dims
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.schema.products import PRODUCTS, SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.stored_products import redshift_of, species_counts


def index_of(listed: SelectionList) -> xr.Dataset:
    """Return the Dataset of `Lake.index`: what is stored for each selected box."""
    indexes = list(map(_index_of_part, listed.parts))
    if not listed.dims:
        return indexes[0]
    from camels_lake.query.joining.arrays import join_arrays, zero_gap  # which imports Dask

    return join_arrays(listed, indexes, gap=zero_gap)


def _index_of_part(selection: Selection) -> xr.Dataset:
    """Return the index of one suite and volume."""
    grid = selection.grid
    listed = {*selection.log.product_rows, *(["subfind"] if selection.source else [])}
    in_lake = [product for product in STORED_PRODUCTS if product in listed]
    sizes = sum(
        grid.values(product, "bytes")
        for product in {SNAPSHOT, *in_lake}
        if not STORED_PRODUCTS[product].whole_run
    )

    def known(product: str, counts: np.ndarray) -> np.ndarray:
        """Return counts from the log, which with a source are NaN until they are fetched."""
        return np.where(grid.has(product), counts, np.nan) if selection.source else counts

    twins = selection.twin_grid
    columns = {
        "present": (grid.has_data(SNAPSHOT), {"long_name": "particles were ingested"}),
        "all_fields": (grid.values(SNAPSHOT, "complete"), {"long_name": "with every field"}),
        "dropped": (grid.values(SNAPSHOT, "dropped"), {"long_name": "only results are left"}),
        "nbody_present": (twins.has_data(SNAPSHOT), {"long_name": "and the twin's were"}),
        "box_size": (grid.first_known("box_size"), {"units": "cMpc/h"}),
        "bytes": (sizes, {"long_name": "size in the lake, trees aside", "units": "B"}),
    }
    particles = species_counts(grid.values(SNAPSHOT, "rows"), grid.values(SNAPSHOT, "wind"))
    for species, counts in particles.items():
        columns[f"n_{species}"] = known(SNAPSHOT, counts), {"long_name": f"particles of {species}"}
    if selection.source:
        for name, product in (("in_source", SNAPSHOT), ("subfind_in_source", "subfind")):
            plural = PRODUCTS[product].plural
            columns[name] = grid.offered(product), {"long_name": f"{plural} can be fetched"}
    variables = {
        name: xr.Variable(GRID_DIMS, values, attrs) for name, (values, attrs) in columns.items()
    }
    for product in in_lake:
        if product in PRODUCTS and product != SNAPSHOT:
            variables[f"has_{product}"] = _product_flags(selection, product)
    if "subfind" in in_lake:
        rows = grid.values("subfind", "rows")
        for table, (name, text) in enumerate(
            {"halos": "FoF groups", "subhalos": "subhalos"}.items()
        ):
            counts = known("subfind", rows[..., table])
            variables[f"n_{name}"] = xr.Variable(GRID_DIMS, counts, {"long_name": text})
    coords = box_coordinates(selection)
    if selection.source and (outputs := selection.listed_outputs):
        planned = np.take(outputs.scale_factors, selection.snapshots)
        coords["nominal_redshift"] = xr.Variable("snapshot", redshift_of(planned))
    index = xr.Dataset(variables, coords, provenance(selection))
    return drop_scalar_dims(index, selection)


def _product_flags(selection: Selection, product: str) -> xr.Variable:
    """Return whether each box has a product, or each run if it is a product of whole runs.

    The result is a boolean variable over (run, snapshot), or over `run` alone.
    """
    attrs = {"long_name": f"{PRODUCTS[product].plural} were ingested"}
    if PRODUCTS[product].whole_run:
        return xr.Variable("run", selection.requiring((product,)).grid.present[:, 0], attrs)
    return xr.Variable(GRID_DIMS, selection.grid.has_data(product), attrs)
