"""The quotient of two results, with the units and name of a ratio."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.ensemble.pairing import check_runs_pair
from camels_lake.ensemble.reduction import ArrayOrDataset
from camels_lake.errors import UsageError, listing
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.suite_parts import suite_and_volume
from camels_lake.results.provenance_attributes import records_provenance
from camels_lake.schema.products import ROW

_BIN_TOLERANCE = 1e-9  # relative
_BOX_DIMS = *LIST_DIMS, *GRID_DIMS
_OBJECT_COORDS = [*_BOX_DIMS, "id", "start_snapshot", "start_id"]  # which identify a table's row
_TRIANGLE_EDGES = [f"k{side}_{end}" for side in "123" for end in ("low", "high")]
_DROPPED_COORDS = ["shot_noise", "device"]  # which describe one term, but not the quotient


@records_provenance
def ratio(numerator: ArrayOrDataset, denominator: ArrayOrDataset) -> ArrayOrDataset:
    """Divide one result by another, and label the quotient as a ratio.

    `a / b` gives the same numbers, but xarray leaves on them whatever `units` and `long_name` both
    terms have, and silently drops the bins that differ. Here the bins must be the same, and only
    suites, volumes, runs and snapshots that one term lacks are left out. This reads no data if the
    terms are lazy.

    Runs are paired by name. Between two suites, that needs their seeds and cosmologies to be known
    and the same, as in the CV set but not in LH. Between two volumes, their cosmologies must agree.

    Parameters
    ----------
    numerator
        A DataArray or a Dataset. Either term may lack dimensions of the other, such as `run`.
    denominator
        A result of the same type, with the same bins. Of two Datasets, the variables that both
        have are divided.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The quotient over the dimensions of both terms, lazy if they are, and NaN where the
        denominator is zero. Its `units` are "1" if both terms have the same.

    Raises
    ------
    UsageError
        If the bins differ, if runs of one name are not the same universe, or if the rows of two
        tables are not the same objects.

    Examples
    --------
    >>> cv = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> suppression = cl.ensemble.ratio(cv.power_spectrum(), cv.nbody.power_spectrum())
    >>> suppression.dims, suppression.units, suppression.long_name
    (('run', 'k'), '1', 'power spectrum ratio')
    """
    kind = xr.Dataset if isinstance(numerator, xr.Dataset) else xr.DataArray
    if not all(isinstance(term, kind) for term in (numerator, denominator)):
        raise UsageError(
            "A ratio is of two DataArrays or of two Datasets, not of "
            f"{type(numerator).__name__} and {type(denominator).__name__}."
        )
    above, below = _align_terms(*_with_own_origins(numerator, denominator))
    if isinstance(numerator, xr.DataArray):
        return _divide_arrays(above, below)
    names = [name for name in above if name in below]
    if not names:
        raise UsageError(f"{listing(above)} and {listing(below)} have no variable in common.")
    quotients = {name: _divide_arrays(above[name], below[name]) for name in names}
    return xr.Dataset(quotients, attrs=_ratio_attrs(above.attrs, below.attrs, "result"))


def _with_own_origins(above: Any, below: Any) -> tuple[Any, Any]:
    """Return terms whose attributes name their own suites or volumes, if each has another one.

    A part of a result over a list names the whole list, and the quotient loses the coordinate.
    """
    terms = [above, below]
    for axis, dim in enumerate(LIST_DIMS):
        are_scalar = all(dim in term.coords and not term[dim].ndim for term in terms)
        if are_scalar and above[dim].item() != below[dim].item():
            names = [suite_and_volume(term)[axis] for term in terms]
            terms = [t.assign_attrs({dim: name}) for t, name in zip(terms, names, strict=True)]
            for term in terms:
                term.attrs.pop(f"{dim}s", None)
    return terms[0], terms[1]


def _align_terms(above: Any, below: Any) -> tuple[Any, Any]:
    """Return the numerator and denominator, cut to the runs and snapshots that both have.

    Coordinates that would conflict, or mean nothing for a quotient, are dropped. Raises a
    UsageError if their bins or rows differ, or if they share no run or no snapshot.
    """
    bin_dims = [dim for dim in above.dims if dim in below.dims and dim not in _BOX_DIMS]
    for dim in bin_dims:
        # A bispectrum's triangles are only numbered, so their shells tell whether they are alike.
        edges = [name for name in _TRIANGLE_EDGES if name in above.coords and name in below.coords]
        names = [dim, *edges] if dim == "triangle" else [dim]
        if not all(_same_bins(above[name], below[name]) for name in names):
            advice = "`cl.ensemble.rebin` gives" if dim == "k" else "Choose or compute"
            raise UsageError(f"The terms of the ratio differ along {dim}. {advice} the same bins.")
    if ROW in bin_dims and not _same_objects(above, below):
        raise UsageError(
            "The rows of these tables are not the same objects. Pair halos with their twins by "
            "`cl.stats.match_halos`, or divide summaries of the tables."
        )
    if ROW not in bin_dims:
        check_runs_pair(above, below)
    # Bins that differ by rounding get one coordinate, or the alignment would drop them.
    below = below.assign_coords(
        {dim: above[dim].variable for dim in bin_dims if dim in above.coords}
    )
    terms = _drop_conflicting_coords(above, below), _drop_conflicting_coords(below, above)
    above, below = xr.align(*terms, join="inner", copy=False)
    if empty := [dim for dim in _BOX_DIMS if above.sizes.get(dim) == 0]:
        raise UsageError(f"The terms of the ratio have no {empty[0]} in common.")
    return above, below


def _same_bins(first: xr.DataArray, second: xr.DataArray) -> bool:
    """Return whether two coordinates have the same units and values, floats to within rounding."""
    if first.size != second.size or first.attrs.get("units") != second.attrs.get("units"):
        return False
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return second.dtype.kind != "f" or np.allclose(first, second, _BIN_TOLERANCE, 0)


def _drop_conflicting_coords(term: Any, other: Any) -> Any:
    """Return `term` without the coordinates that `other` has over more dimensions.

    The labels of one reference run would conflict with those of all runs, and xarray would drop
    both. `shot_noise` and `device`, which mean nothing for a quotient, are dropped too.
    """
    shared = (name for name in term.coords if name in other.coords)
    narrower = [name for name in shared if set(term[name].dims) < set(other[name].dims)]
    return term.drop_vars([*narrower, *_DROPPED_COORDS], errors="ignore")


def _same_objects(first: Any, second: Any) -> bool:
    """Return whether the rows of two tables are the same objects of the same suite.

    Only coordinates with the same dimensions in both are compared. So a branch of a tree, which is
    identified by its start, can be divided by its own value at one output.
    """
    shared = [name for name in _OBJECT_COORDS if name in first.coords and name in second.coords]
    comparable = [
        name for name in shared if first[name].dims == second[name].dims and name not in first.dims
    ]
    same_rows = all(np.array_equal(first[name], second[name]) for name in comparable)
    # Twins have the coordinate `suite` of their hydro runs, but other halos.
    return same_rows and all(first.attrs.get(k) == second.attrs.get(k) for k in ("suite", "suites"))


def _divide_arrays(above: Any, below: Any) -> Any:
    """Return `above / below`, labelled as a ratio. It is NaN where `below` is zero."""
    attrs = _ratio_attrs(above.attrs, below.attrs, above.name or "result")
    attrs["units"] = _ratio_units(*(term.attrs.get("units", "unknown") for term in (above, below)))
    quotient = above / below.where(below.variable != 0)
    return quotient.drop_attrs(deep=False).assign_attrs(attrs).rename("ratio")


def _ratio_units(above: str, below: str) -> str:
    """Return the units of a quotient, given those of its numerator and denominator.

    Equal units give "1", and "unknown" in either gives "unknown".
    """
    if "unknown" in (above, below):
        return "unknown"
    if below == "1":
        return above
    return "1" if above == below else f"({above})/({below})"


def _ratio_attrs(above: dict[str, Any], below: dict[str, Any], name: object) -> dict[str, Any]:
    """Return a ratio's attributes: those that both terms agree on, and a new long name.

    A suite, volume or recipe in which the terms differ is given as "above / below". `name` stands
    in for a term's long name if it has none.
    """
    attrs = {
        key: value
        for key, value in above.items()
        if key in below and np.array_equal(value, below[key])
    }
    for key in ("suite", "suites", "volume", "volumes", "recipe"):
        if key in above and key in below and key not in attrs:
            attrs[key] = f"{above[key]} / {below[key]}"
    first, second = above.get("long_name", name), below.get("long_name", name)
    return attrs | {"long_name": f"{first} ratio" if first == second else f"{first} over {second}"}
