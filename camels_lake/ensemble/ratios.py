"""The quotient of two results, labelled as one."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.ensemble.reduction import Stacked
from camels_lake.errors import UsageError, listing
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.schema.products import ROW

_ROUNDING = 1e-9
_OF_AN_OBJECT = [*GRID_DIMS, "id", "start_snapshot", "start_id"]
_OF_ONE_TERM = ["shot_noise", "device"]  # coordinates that say nothing of a quotient


def ratio(numerator: Stacked, denominator: Stacked) -> Stacked:
    """One result over another, with the `units` and `long_name` of a ratio. Lazy if they are.

    `a / b` gives the same numbers, but xarray leaves on them whatever labels both terms have, and
    silently drops the bins that differ. Here the bins must be the same, and only runs and
    snapshots that one term lacks are left out. Over zero the ratio is NaN. Of two Datasets, the
    variables that both have are divided. Either term may lack dimensions, such as `run`.
    """
    kind = xr.Dataset if isinstance(numerator, xr.Dataset) else xr.DataArray
    if not all(isinstance(term, kind) for term in (numerator, denominator)):
        raise UsageError(
            "A ratio is of two DataArrays or of two Datasets, not of "
            f"{type(numerator).__name__} and {type(denominator).__name__}."
        )
    above, below = _aligned(numerator, denominator)
    if isinstance(numerator, xr.DataArray):
        return _quotient(above, below)
    if not (names := [name for name in above if name in below]):
        raise UsageError(f"{listing(above)} and {listing(below)} have no variable in common.")
    quotients = {name: _quotient(above[name], below[name]) for name in names}
    return xr.Dataset(quotients, attrs=_attrs(above.attrs, below.attrs, "result"))


def _aligned(above: Any, below: Any) -> tuple[Any, Any]:
    bins = [dim for dim in above.dims if dim in below.dims and dim not in GRID_DIMS]
    for dim in bins:
        own, other = above[dim], below[dim]
        same = own.size == other.size and own.attrs.get("units") == other.attrs.get("units")
        if own.dtype.kind == other.dtype.kind == "f":
            same = same and np.allclose(own, other, _ROUNDING, 0)
        if not same or (own.dtype.kind != "f" and not np.array_equal(own, other)):
            advice = "`cl.ensemble.rebin` gives" if dim == "k" else "Choose or compute"
            raise UsageError(f"The terms of the ratio differ along {dim}. {advice} the same bins.")
    if ROW in bins and not _are_the_same_objects(above, below):
        raise UsageError(
            "The rows of these tables are not the same objects. Pair halos with their twins by "
            "`cl.stats.match_halos`, or divide summaries of the tables."
        )
    below = below.assign_coords({dim: above[dim].variable for dim in bins if dim in above.coords})
    terms = _without_narrower_labels(above, below), _without_narrower_labels(below, above)
    above, below = xr.align(*terms, join="inner", copy=False)
    if empty := [dim for dim in GRID_DIMS if above.sizes.get(dim) == 0]:
        raise UsageError(f"The terms of the ratio have no {empty[0]} in common.")
    return above, below


def _without_narrower_labels(term: Any, other: Any) -> Any:
    """Those of one reference run would conflict with those of all runs, and both would be lost."""
    shared = (name for name in term.coords if name in other.coords)
    narrower = [name for name in shared if set(term[name].dims) < set(other[name].dims)]
    return term.drop_vars([*narrower, *_OF_ONE_TERM], errors="ignore")


def _are_the_same_objects(one: Any, other: Any) -> bool:
    """A branch is known by its start, so it may be divided by its own value at one output."""
    shared = (name for name in _OF_AN_OBJECT if name in one.coords and name in other.coords)
    labels = (
        name for name in shared if one[name].dims == other[name].dims and name not in one.dims
    )
    same = all(np.array_equal(one[name], other[name]) for name in labels)
    return same and one.attrs.get("suite") == other.attrs.get("suite")


def _quotient(above: Any, below: Any) -> Any:
    own, other = (term.attrs.get("units", "unknown") for term in (above, below))
    units = own if other == "1" else "1" if own == other else f"({own})/({other})"
    attrs = _attrs(above.attrs, below.attrs, above.name or "result")
    attrs["units"] = "unknown" if "unknown" in (own, other) else units
    quotient = above / below.where(below.variable != 0)
    return quotient.drop_attrs(deep=False).assign_attrs(attrs).rename("ratio")


def _attrs(own: dict[str, Any], other: dict[str, Any], name: object) -> dict[str, Any]:
    """Those that hold for both, and the suites and recipes of each."""
    attrs = {key: v for key, v in own.items() if key in other and np.array_equal(v, other[key])}
    for key in ("suite", "volume", "recipe"):
        if key in own and key in other and key not in attrs:
            attrs[key] = f"{own[key]} / {other[key]}"
    first, second = (term.get("long_name", name) for term in (own, other))
    return attrs | {"long_name": f"{first} ratio" if first == second else f"{first} over {second}"}
