"""`Trees.follow`: a statistic, or particles, along main branches."""

import math
from typing import Any

import xarray as xr

from camels_lake.query.branches.halo_statistics import follow_statistic
from camels_lake.query.branches.outputs import at_outputs, with_all_snapshots
from camels_lake.query.branches.particles import ParticleQuery
from camels_lake.query.chunks import evenly_chunked
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.record import record_in, without_provenance
from camels_lake.results.provenance_attributes import describe, with_provenance


def follow(
    listed: SelectionList,
    cache: Cache,
    whole: xr.Dataset,
    kind: str,
    what: Any,
    snapshot: Any,
    options: dict[str, Any],
) -> Any:
    """Return a statistic or a species along some branches, as `Trees.follow` describes.

    `whole` has the `id` of each branch's object, in the catalog `kind`, at every output of the
    trees. `snapshot` chooses the outputs that the result is to have.
    """
    query = ParticleQuery.of(listed, cache, kind, what, options) if isinstance(what, str) else None
    if query and query.options.same_particles:
        whole = with_all_snapshots(listed, whole)
    branches = at_outputs(whole, snapshot)
    if query:
        if query.options.same_particles:
            result, record = query.of_starts(whole, branches)
        else:
            result, record = query.of_progenitors(branches)
        result.attrs["species"] = what
    else:
        result, record = follow_statistic(listed, cache, branches, kind, what, options)
    result.attrs = without_provenance(branches.attrs) | result.attrs | {"kind": kind}
    _even_out_chunks(result)
    terms = [record_in(whole.attrs), record]
    return with_provenance(result, describe("follow", {"kind": kind}, terms=terms))


def _even_out_chunks(result: Any) -> None:
    """Give all the lazy variables of a result equal chunks along their first axis, in place.

    Runs differ in their numbers of halos and particles, but Zarr can store only equal chunks.
    """
    holders = (
        result.variables.values()
        if isinstance(result, xr.Dataset)
        else [result.variable, *result.coords.variables.values()]
    )
    lazy = [variable for variable in holders if variable.chunks and len(variable)]
    mean_heights = (math.ceil(len(variable) / len(variable.data.chunks[0])) for variable in lazy)
    step = min(mean_heights, default=0)
    for variable in lazy:
        variable.data = evenly_chunked(variable.data, step)
