"""Joining the variables of several suites' or volumes' results, for arrays and tables alike."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.coordinates import TRIANGLE_EDGES, labels_match
from camels_lake.query.joining.attributes import joined_attrs
from camels_lake.query.joining.placement import Part, Stretch, has_gaps, placed

Result = xr.DataArray | xr.Dataset
Gap = Callable[[np.dtype], np.ndarray]  # gives the value that fills gaps in values of some type

_ARRAY = "<array>"  # the name of a DataArray's values among its variables


class Member(NamedTuple):
    """One of the results that are joined."""

    name: str  # its suite, its volume or both, as messages and attributes give them
    variables: Mapping[Hashable, xr.Variable]
    data_names: list[Hashable]
    own_dims: dict[Hashable, int]  # the sizes of `suite` and `volume`, if it has those dimensions
    stretches: dict[Hashable, list[Stretch]]  # along each dimension whose labels are joined

    @classmethod
    def of(cls, result: Result, dims: Sequence[str]) -> "Member":
        """Return the member for a result, without stretches. `dims` say what to name it after."""
        name = " ".join(",".join(labels_of(result, dim)) for dim in dims)
        own: dict[Hashable, int] = {dim: result.sizes[dim] for dim in dims if dim in result.dims}
        if isinstance(result, xr.Dataset):
            return cls(name, dict(result.variables), list(result.data_vars), own, {})
        values = result.variable.copy(deep=False)
        values.attrs = {key: value for key, value in result.attrs.items() if key == "units"}
        return cls(name, {_ARRAY: values, **result.coords.variables}, [_ARRAY], own, {})


def labels_of(result: Result, name: str) -> list[Any]:
    """Return the values of one of a result's coordinates as a list, even if it is a scalar."""
    return np.ravel(result.coords.variables[name].values).tolist()


def holders_of(members: Sequence[Member]) -> dict[Hashable, list[Member]]:
    """Return the members that have each variable, by the variable's name."""
    names = dict.fromkeys(name for member in members for name in member.variables)
    return {name: [member for member in members if name in member.variables] for name in names}


def is_lazy(variable: xr.Variable) -> bool:
    """Return whether a variable is a Dask array. Asking for its `chunks` takes far longer."""
    return not isinstance(variable, xr.IndexVariable) and isinstance(variable.data, da.Array)


def is_shared(name: Hashable, holders: Sequence[Member]) -> bool:
    """Return whether a variable is in memory, and is the same in all the members that have it."""
    first, *others = variables = [member.variables[name] for member in holders]
    return not any(map(is_lazy, variables)) and all(
        (other.dims, other.shape) == (first.dims, first.shape)
        and other.attrs.get("units") == first.attrs.get("units")
        and labels_match(first.values, other.values)
        for other in others
    )


def unlike_bins_error(dim: Hashable, members: Sequence[Member]) -> UsageError:
    """Return the error for results whose labels along one of their own dimensions differ."""

    def describe(member: Member) -> str:
        """Return the number of a member's labels, and the first and last of them."""
        labels = member.variables[dim].values.tolist()
        ends = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in labels[:1] + labels[-1:]]
        return f"{member.name} has {len(labels):,}, from {' to '.join(ends) or 'none'}"

    other = next(member for member in members if not is_shared(dim, [members[0], member]))
    if dim == "triangle" or dim in TRIANGLE_EDGES:
        return UsageError(
            f"The triangles of {members[0].name} and {other.name} have different shells, since a "
            "number of shells follows the size of the box. Give bins= the same edges in h/Mpc."
        )
    problem = f"The bins of {dim} differ: {describe(members[0])}, and {describe(other)}."
    if dim == "k":
        return UsageError(
            f"{problem} Make the same query of each part of lake.split(), and pass the list of "
            "results to cl.ensemble.rebin, which gives them common bins."
        )
    return UsageError(
        f"{problem} Choose options that give all the same bins, or compute each part of "
        "lake.split() by itself. For bins of k, cl.ensemble.rebin then takes the list of results."
    )


def joined_variable(
    name: Hashable,
    holders: Sequence[Member],
    leading: Sequence[str],
    sizes: Mapping[Hashable, int],
    steps: Mapping[Hashable, int],
    gap: Gap,
) -> xr.Variable:
    """Return one variable of all its holders, over the `leading` dimensions and then its own.

    `sizes` are those of the dimensions whose labels are joined. `steps` are the lengths of chunks,
    where they are not to be the holders'. Raises `UsageError` unless the holders agree on the
    variable's units and on its other dimensions.
    """
    variables = _conforming(name, holders, leading, sizes)
    first = variables[0]
    dims = (*leading, *(dim for dim in first.dims if dim not in leading))
    shape = tuple(sizes[dim] if dim in sizes else first.sizes[dim] for dim in dims)
    parts = [
        Part(
            variable.data,
            tuple(
                member.stretches[dim] if dim in sizes else [Stretch(0, 0, size)]
                for dim, size in zip(dims, shape, strict=True)
            ),
            tuple(axis for axis, dim in enumerate(dims) if dim not in variable.dims),
        )
        for member, variable in zip(holders, variables, strict=True)
    ]
    dtype = _common_type(name, holders)
    filler = gap(dtype) if has_gaps(parts, shape) else np.zeros((), dtype)
    own_chunks = [variable.chunksizes for variable in variables if is_lazy(variable)]
    lengths = [
        max(1, steps.get(dim) or min((max(c.get(dim, (1,))) for c in own_chunks), default=size))
        for dim, size in zip(dims, shape, strict=True)
    ]
    values = placed(parts, shape, filler, lengths)
    attrs = joined_attrs([(m.name, m.variables[name].attrs) for m in holders], leading)
    return xr.Variable(dims, values, attrs, first.encoding, fastpath=True)


def _conforming(
    name: Hashable, holders: Sequence[Member], leading: Sequence[str], sizes: Mapping[Hashable, int]
) -> list[xr.Variable]:
    """Return each holder's variable with its dimensions in one order, or raise `UsageError`."""
    variables: list[xr.Variable] = []
    for member in holders:
        variable = member.variables[name]
        rest = [dim for dim in variable.dims if dim not in leading]
        if variables and set(rest) == set(variables[0].dims) - set(leading):
            rest = [dim for dim in variables[0].dims if dim not in leading]
        # A member may itself have several suites, and a variable that they share.
        if variable.dims != (*member.own_dims, *rest):
            variable = variable.set_dims(member.own_dims | {d: variable.sizes[d] for d in rest})
        variables.append(variable)
    forms = [
        (
            [
                (d, None if d in sizes else n)
                for d, n in zip(v.dims, v.shape, strict=True)
                if d not in leading
            ],
            v.attrs.get("units"),
        )
        for v in variables
    ]
    for member, form in zip(holders, forms, strict=True):
        if form != forms[0]:
            raise UsageError(
                f"{_spoken(name)} is {_describe(*forms[0])} in {holders[0].name}, but "
                f"{_describe(*form)} in {member.name}. Choose options that make them alike, or "
                "query each part of lake.split() by itself."
            )
    return variables


def _describe(dims: list[tuple[Hashable, int | None]], units: str | None) -> str:
    """Return a phrase with a variable's dimensions, the sizes that matter, and its units."""
    sizes = ", ".join(str(dim) if size is None else f"{dim}: {size}" for dim, size in dims)
    return f"over ({sizes}) " + (f"in units of {units}" if units else "without units")


def _common_type(name: Hashable, holders: Sequence[Member]) -> np.dtype:
    """Return the type that fits all holders' values. Raise `UsageError` if only some are text."""
    dtypes = [member.variables[name].dtype for member in holders]
    if len(set(dtypes)) == 1:
        return dtypes[0]
    is_text = [dtype.kind in "UO" for dtype in dtypes]
    if any(is_text) and not all(is_text):
        text, number = (holders[is_text.index(value)].name for value in (True, False))
        raise UsageError(
            f"{_spoken(name)} is text in {text}, but a number in {number}. Return one type for all."
        )
    common = np.result_type(*dtypes)
    # NumPy would join signed and unsigned 64-bit IDs as floats, and round them.
    are_integers = all(dtype.kind in "iu" for dtype in dtypes)
    return np.dtype(np.int64) if are_integers and common.kind == "f" else common


def _spoken(name: Hashable) -> str:
    """Return how a message refers to a variable."""
    return "The result" if name == _ARRAY else str(name)


def nan_gap(dtype: np.dtype) -> np.ndarray:
    """Return the gap of a statistic's values: NaN, for which whole numbers become floats, or ""."""
    if dtype.kind in "UO":
        return np.array("", dtype)
    return np.array(np.nan, dtype if dtype.kind in "fc" else float)


def joined_result(
    results: Sequence[Result],
    members: Sequence[Member],
    variables: Mapping[Hashable, xr.Variable],
    dims: Sequence[str],
) -> Any:
    """Return the joined `variables` as an object of the results' kind, with their attributes.

    A result without data or attributes only lends its coordinates.
    """
    data_names = dict.fromkeys(name for member in members for name in member.data_names)
    coords = {name: variable for name, variable in variables.items() if name not in data_names}
    named = [(m.name, r.attrs) for m, r in zip(members, results, strict=True) if r.attrs]
    attrs = joined_attrs(named, dims)
    for dim in dims:
        # These name N-body suites as such, whereas the coordinate has their hydro suites' names.
        names = (str(own.get(dim) or own.get(f"{dim}s", "")).split(", ") for _, own in named)
        attrs[f"{dim}s"] = ", ".join(dict.fromkeys(name for each in names for name in each if name))
    if _ARRAY not in data_names:
        return xr.Dataset({name: variables[name] for name in data_names}, coords, attrs)
    if len(data_names) > 1:
        raise UsageError("Some suites or volumes give one array, and others several variables.")
    array = xr.Dataset({_ARRAY: variables[_ARRAY]}, coords)[_ARRAY]
    array.name = next(result.name for result in results if isinstance(result, xr.DataArray))
    array.attrs = attrs
    return array
