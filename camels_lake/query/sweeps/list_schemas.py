"""Checking that the results of several suites or volumes can be joined, before computing them."""

from collections.abc import Hashable, Sequence

import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.joining.tables import joined_components
from camels_lake.query.joining.variables import Member
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.result_schema import ResultSchema


def check_schemas(dims: Sequence[str], parts: Sequence[tuple[Selection, ResultSchema]]) -> None:
    """Raise `UsageError` unless results like these can be joined along `dims`.

    They must not use those names themselves, and must all be arrays, or tables with the same bins.
    """
    members: list[Member] = []
    for selection, schema in parts if dims else ():
        variables = schema.example.variables
        names = {*variables, *(dim for variable in variables.values() for dim in variable.dims)}
        if taken := names.intersection(dims):
            raise UsageError(
                f"The result uses the name {min(taken)!r}, which labels boxes in a list. Give that "
                "variable or dimension another name."
            )
        name = " ".join(getattr(selection, dim) for dim in dims)
        if schema.is_table != parts[0][1].is_table:
            raise UsageError(f"The results of {members[0].name} and {name} are not both tables.")
        shared: dict[Hashable, xr.Variable] = {
            key: xr.Variable(variables[key].dims, variables[key].values) for key in schema.shared
        }
        members.append(Member(name, shared, [], {}, {}))
    if parts[0][1].is_table:
        joined_components(members)
