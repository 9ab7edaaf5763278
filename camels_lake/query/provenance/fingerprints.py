"""Fingerprints of the inputs of a query, made from the commit log alone.

They use each product's `content_id`, which stays the same when fields are added or freed.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from camels_lake.query.selections.box_grid import NO_RUN, BoxGrid
from camels_lake.query.selections.selection import Selection
from camels_lake.results.provenance.record import Inputs
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.trees import TREE_KINDS
from camels_lake.store.records import digest, fingerprint
from camels_lake.store.stored_products import Run


def with_fingerprints(inputs: Inputs, selection: Selection) -> Inputs:
    """Return `inputs` with the fingerprints that its products and parameters have in a selection.

    The selection must have no source, so that only what its lake stores counts.
    """
    contents, linked = [], []
    runs = {run.key: run for run in selection.runs}
    for grid, products in _grids(inputs, selection):
        used = [grid.runs[row] for row in np.unique(grid.run_indices).tolist() if row != NO_RUN]
        runs |= {run.key: run for run in used}
        contents.append([_contents(grid, products), digest(np.nan_to_num(grid.a).tobytes())])
        linked += _linked_catalogs(grid, used, products)
    parameters: list[Any]
    if inputs.on_demand:  # Fetching a run adds the parameters in its headers, and perhaps its twin.
        parameters = [[run.set, run.table_row, run.fixed] for run in selection.runs]
    else:
        parameters = list(map(_parameters, runs.values()))
    return msgspec.structs.replace(
        inputs,
        fingerprint=fingerprint(contents),
        parameters=fingerprint(parameters),
        tree_catalogs=fingerprint(linked) if linked else "",
    )


def catalogs_of_trees(products: Iterable[str]) -> dict[str, str]:
    """Return the catalog product that each of the merger trees among some products links."""
    kinds = (name for name in products if name in TREE_KINDS)
    return {kind: CATALOG_KINDS[TREE_KINDS[kind].catalog].product for kind in kinds}


def _grids(inputs: Inputs, selection: Selection) -> Iterator[tuple[BoxGrid, tuple[str, ...]]]:
    """Yield the boxes that a query read, and their twins if it read those, with the products."""
    yield selection.grid, inputs.products
    if inputs.twin_products:
        yield selection.twin_grid, inputs.twin_products


def _contents(grid: BoxGrid, products: Iterable[str]) -> dict[str, str]:
    """Return a digest of the boxes' content IDs for each of the products that any box has."""
    digests = {}
    for product in filter(grid.log.product_rows.__contains__, products):
        if (stored := grid.has(product)).any():
            ids = grid.values(product, "content_id")
            if (is_older := stored & (ids == b"")).any():
                ids = np.where(is_older, grid.values(product, "folder_id"), ids)
            digests[product] = digest(ids.tobytes())
    return digests


def _linked_catalogs(grid: BoxGrid, runs: list[Run], products: Iterable[str]) -> list[object]:
    """Return the outputs and content IDs of all the catalogs that the runs' stored trees link."""
    linked: list[object] = []
    for trees, catalog in catalogs_of_trees(products).items():
        with_trees, catalogs = (grid.log.product_rows.get(name, {}) for name in (trees, catalog))
        for run in runs:
            if run.key in with_trees and (rows := catalogs.get(run.key)) is not None:
                ids = np.where(rows["content_id"] == b"", rows["folder_id"], rows["content_id"])
                linked.append([run.name, rows["snapshot"].tobytes(), ids.tobytes()])
    return linked


def _parameters(run: Run) -> list[object]:
    """Return the parameters that label a run's results, and the cosmology that converts units."""
    header = run.cosmology or run.catalog_cosmology
    precise = [header.get(name) for name in ("HubbleParam", "Omega0", "OmegaLambda")]
    return [run.set, run.parameters, precise]
