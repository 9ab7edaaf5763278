"""Summarising each suite and volume of a result by itself, and joining the summaries."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.query.coordinates import label_variable
from camels_lake.query.joining.arrays import join_results
from camels_lake.query.joining.attributes import joined_attrs
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.suite_parts import split_suites
from camels_lake.schema.products import ROW

_LABEL_DIMS = "set", "parameter"  # along which summaries differ, and get the union of their labels
# What a summary's coordinates hold for a set or parameter that only other suites have.
_FILLERS = {"n_runs": 0, "n_rows": 0, "number": "", "log": False}


def map_suites(result: Any, summarise: Callable[[Any], Any]) -> Any:
    """Return `summarise` of each suite and volume of a result, joined along `suite` and `volume`.

    Where it returns None, the joined result is NaN. If it does so for all, None is returned.
    """
    labels = [result[name] for name in LIST_DIMS if name in result.coords]
    if other := [
        dim for label in labels for dim in label.dims if dim not in (*LIST_DIMS, ROW, "run")
    ]:
        # The user has concatenated results along a dimension of their own, which is kept.
        pieces = [result.isel({other[0]: n}) for n in range(result.sizes[other[0]])]
        found = [s for piece in pieces if (s := map_suites(piece, summarise)) is not None]
        if not found:
            return None
        options: Any = {"coords": "different", "compat": "equals", "join": "exact"}
        return xr.concat(_with_same_labels(found), other[0], **options)
    parts = split_suites(result)
    summaries = list(map(summarise, parts))
    listed = [dim for dim in LIST_DIMS if dim in result.dims]
    example = next((summary for summary in summaries if summary is not None), None)
    if example is None or (len(parts) == 1 and not listed):
        return example
    blank = example.where(False).drop_vars(["redshift", *_FILLERS], errors="ignore")
    labelled = []
    for part, summary in zip(parts, summaries, strict=True):
        names = {
            d: label_variable((), part[d].values if d in part.coords else "") for d in LIST_DIMS
        }
        if summary is None:  # Without attributes, it lends nothing of the example but its shape.
            summary = blank.drop_attrs(deep=False).assign_attrs(_units_of(example))
        labelled.append(summary.assign_coords(names))
    joined = join_results([part.expand_dims(listed) for part in _with_same_labels(labelled)])
    joined.attrs = _joined_attrs(result, joined, [s for s in summaries if s is not None])
    return _with_own_labels(joined).drop_vars(set(LIST_DIMS) - set(result.coords))


def _with_own_labels(joined: Any) -> Any:
    """Return joined summaries whose counts and labels lie over all suites, even if they agree."""
    sizes = {dim: joined.sizes[dim] for dim in LIST_DIMS if dim in joined.dims}
    coords = {}
    for name in (name for name in (*_FILLERS, "span", "redshift") if name in joined.coords):
        coord, filler = joined[name].variable, _FILLERS.get(name, "")
        if not isinstance(filler, str):
            coord = coord.fillna(filler).astype(type(filler))
        coord = coord.set_dims(sizes | dict(coord.sizes))
        coords[name] = label_variable(coord.dims, coord.values.copy(), coord.attrs)
    return joined.assign_coords(coords)


def _units_of(summary: Any) -> dict[str, Any]:
    """Return the units of a summary as its only attribute, if it has any."""
    return {key: value for key, value in summary.attrs.items() if key == "units"}


def _joined_attrs(result: Any, joined: Any, summaries: list[Any]) -> dict[Any, Any]:
    """Return the attributes of joined summaries, given those that are not blank."""
    dims = [dim for dim in LIST_DIMS if dim in joined.dims]
    named = [(" ".join(str(s[dim].values) for dim in dims), s.attrs) for s in summaries]
    attrs = joined_attrs(named, dims)
    for dim in dims:
        if stated := result.attrs.get(f"{dim}s"):
            attrs[f"{dim}s"] = stated
        elif dim in result.attrs:  # of the first of some results that the user has concatenated
            attrs[f"{dim}s"] = ", ".join(dict.fromkeys(s.attrs[dim] for s in summaries))
    return attrs


def _with_same_labels(summaries: list[Any]) -> list[Any]:
    """Return summaries over all the sets or parameters that any has, in the order first seen."""
    for dim in _LABEL_DIMS:
        if dim in summaries[0].dims:
            union = list(dict.fromkeys(np.concatenate([s[dim].values for s in summaries]).tolist()))
            summaries = [
                summary.reindex({dim: union}, fill_value=_FILLERS).assign_coords(
                    {dim: label_variable(dim, union)}
                )
                for summary in summaries
            ]
    return summaries
