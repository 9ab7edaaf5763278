"""Following a statistic that has a row for each halo along main branches."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import ID, NO_ID
from camels_lake.box.particles.apertures import POSITION_FIELDS
from camels_lake.errors import UsageError
from camels_lake.query.branches.branch_sweep import (
    BoxName,
    BranchSweep,
    branch_groups,
    join_graphs,
    with_boxes,
)
from camels_lake.query.branches.grids import Layout, Placement, lazy_grids
from camels_lake.query.selections.boxes import GAP
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings, parse_arguments
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.record import Provenance
from camels_lake.results.statistics.statistic import SelectionContext, Statistic
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import ROW, SNAPSHOT, WHOLE_RUN_PRODUCTS
from camels_lake.stats.halos.samples import CatalogRowLabels

_CATALOG = "catalog"  # the option through which a statistic learns its halos


def _as_catalog(kind: str, box: BoxName, ids: np.ndarray) -> dict[str, Any]:
    """Return the option `catalog` as a table of one box's IDs, like a result of `Box.catalog`."""
    (suite, volume, run), snapshot = box
    attrs = {"kind": kind, "suite": suite, "volume": volume, "run": run, "snapshot": snapshot}
    return {_CATALOG: xr.Dataset(coords={ID: (ROW, ids.copy())}, attrs=attrs)}


def _as_labels(box: BoxName, ids: np.ndarray) -> dict[str, Any]:
    """Return the option `catalog` of one box in the form that built-in statistics give it."""
    (suite, volume, run), snapshot = box
    runs, snapshots = np.full(len(ids), run), np.full(len(ids), snapshot)
    return {_CATALOG: CatalogRowLabels((suite, volume), runs, snapshots, ids)}


def halo_sweeps(
    listed: SelectionList,
    cache: Cache,
    branches: xr.Dataset,
    kind: str,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
    wanted: np.ndarray,
) -> list[BranchSweep]:
    """Return the sweeps of a statistic over the objects at the `wanted` cells of some branches.

    Each box's `catalog` has its distinct objects, by ascending ID.
    """
    sweeps, wanted = [], wanted & (branches[ID].values != NO_ID)
    for group in branch_groups(listed, branches):
        source = group.selection.stored_names
        no_halos = _as_catalog(kind, ((*source, ""), 0), np.empty(0, np.int64))
        context = SelectionContext(group.selection.has_any, None, source, (source,))
        bound = statistic.bind(statistic.complete_options(**options, **no_halos), context)
        needs = settings.needs or bound.needs or (SNAPSHOT, CATALOG_KINDS[kind].product)
        if WHOLE_RUN_PRODUCTS.issuperset(needs):
            needs += (CATALOG_KINDS[kind].product,)
        sweep = BranchSweep(group, cache, bound, replace(settings, needs=needs), branches, wanted)
        if not sweep.is_empty:
            takes_labels = isinstance(bound.options[_CATALOG], CatalogRowLabels)
            make = _as_labels if takes_labels else partial(_as_catalog, kind)
            sweep.build(make, sweep.distinct_ids(branches), [branches[ID].values[group.rows]])
        sweeps.append(sweep)
    return sweeps


def _place_halos(
    ids_by_run: list[np.ndarray],
    by_box: list[np.ndarray],
    run: int,
    output: int,
    box: int,
    rows: slice,
) -> Placement:
    """Return the rows of a box's table, which has the IDs `by_box[box]`, for some branches."""
    ids, distinct = ids_by_run[run][rows, output], by_box[box]
    return Placement(
        len(distinct), distinct, np.where(ids == NO_ID, GAP, distinct.searchsorted(ids))
    )


def follow_statistic(
    listed: SelectionList,
    cache: Cache,
    branches: xr.Dataset,
    kind: str,
    f: Callable[..., Any],
    options: dict[str, Any],
) -> tuple[Any, Provenance]:
    """Return a statistic over the (row, snapshot) of some branches, and its sweep's provenance."""
    template, version = options.pop("template", None), options.pop("version", None)
    statistic, options, settings = parse_arguments(
        f, template, version, "raise", options.pop("needs", ()), options
    )
    if _CATALOG not in statistic.__signature__.parameters or statistic.has_terms:
        raise UsageError(
            f"{statistic.id} cannot be followed, since it does not take its halos as `catalog`. "
            "Pass a statistic such as cl.stats.profiles, a function f(box, catalog), or a species."
        )
    for name in (_CATALOG, "where", "top", "by") if statistic.is_built_in else (_CATALOG,):
        if name in options:
            raise UsageError(f"{name}= has no effect in follow, whose start chooses the halos.")
    if statistic.is_built_in and kind not in POSITION_FIELDS:
        raise UsageError(
            f"{statistic.id} measures Subfind's halos, but these trees link Rockstar's. Use "
            'trees("sublink"), or a function of your own.'
        )
    if settings.parameters or settings.record_device:
        raise UsageError("follow takes neither parameters= nor record_device=. Leave them out.")
    everywhere = np.ones(branches[ID].shape, bool)
    sweeps = halo_sweeps(listed, cache, branches, kind, statistic, options, settings, everywhere)
    record, present, layouts = join_graphs(sweeps), ~everywhere, []
    for sweep in sweeps:
        present[sweep.group.rows] = sweep.cells != GAP
        ids_by_run = [branches[ID].values[rows] for rows in sweep.group.rows_by_run()]
        place = partial(_place_halos, ids_by_run, sweep.prepared)
        layouts.append(Layout(list(map(len, ids_by_run)), place))
    order = np.concatenate([sweep.group.rows for sweep in sweeps]).argsort()
    result = lazy_grids(sweeps, layouts, ROW, order)
    labels = branches.assign_coords(
        present=(branches[ID].dims, present, {"long_name": "has a node, and data to measure it"})
    )
    taken = {*result.variables, *result.dims} - {"snapshot"}
    result = result.assign_coords({n: v for n, v in labels.variables.items() if n not in taken})
    first = next(with_boxes(sweeps))
    own_attrs, sole_variable = result.attrs, first.graph.schema.example.sole_variable
    followed = result[sole_variable] if sole_variable else result
    described = copy.copy(first.bound)  # whose own catalog is only a stand-in for each box's
    described.options = {name: v for name, v in described.options.items() if name != _CATALOG}
    followed.attrs = described.attrs | own_attrs | followed.attrs
    return followed, record
