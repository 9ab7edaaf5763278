"""Concatenating the tables of several suites and volumes along `row`."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import missing_values
from camels_lake.query.coordinates import label_variable
from camels_lake.query.joining.placement import Stretch, stretches_of
from camels_lake.query.joining.variables import (
    Member,
    Result,
    holders_of,
    is_lazy,
    is_shared,
    joined_result,
    joined_variable,
    labels_of,
    nan_gap,
    unlike_bins_error,
)
from camels_lake.query.library_internals import repeat_along_rows
from camels_lake.runtime.text_encoding import TEXT
from camels_lake.schema.products import ROW


def join_tables(tables: Sequence[Result], dims: Sequence[str], rows_per_chunk: int) -> Any:
    """Return tables one after another, with those of suite and volume in `dims` along `row`.

    A column or a component that only some tables have is NaN in the rows of the others, or -1 if
    it is a 64-bit integer.
    """
    if not dims:
        return tables[0]
    members = [Member.of(table, dims) for table in tables]
    lengths = [table.sizes[ROW] for table in tables]
    for number, member in enumerate(members):
        member.stretches[ROW] = [Stretch(0, sum(lengths[:number]), lengths[number])]
    components = joined_components(members)
    sizes: dict[Hashable, int] = {dim: len(names) for dim, names in components.items()}
    steps = sizes | {ROW: rows_per_chunk}
    sizes[ROW] = sum(lengths)
    variables: dict[Hashable, xr.Variable] = {}
    for name, holders in holders_of(members).items():
        first = holders[0].variables[name]
        if name in dims:
            names = [labels_of(table, str(name))[0] for table in tables]
            variables[name] = _repeated(names, tables, rows_per_chunk)
        elif name in components:
            variables[name] = label_variable(str(name), components[name], first.attrs)
        elif ROW in first.dims:
            variables[name] = joined_variable(name, holders, (), sizes, steps, _column_gap)
        elif is_shared(name, holders):
            variables[name] = first
        else:
            raise unlike_bins_error(name, holders)
    return joined_result(tables, members, variables, dims)


def joined_components(members: Sequence[Member]) -> dict[Hashable, list[str]]:
    """Return the union of the names along each dimension of components that members differ in.

    Each member gains its stretches along those. Bins that differ raise `UsageError`.
    """
    components = {}
    for dim, holders in holders_of(members).items():
        first = holders[0].variables[dim]
        if dim == ROW or first.dims != (dim,) or is_shared(dim, holders):
            continue
        if first.dtype.kind not in "UO":
            raise unlike_bins_error(dim, holders)
        own = [member.variables[dim].values.tolist() for member in holders]
        components[dim] = list(dict.fromkeys(chain(*own)))
        for member, names in zip(holders, own, strict=True):
            member.stretches[dim] = stretches_of(names, components[dim])
    return components


def _repeated(names: list[str], tables: Sequence[Result], step: int) -> xr.Variable:
    """Return each table's suite or volume for all of its rows, lazily if the runs' names are."""
    values, lengths = np.array(names, TEXT), [table.sizes[ROW] for table in tables]
    if not is_lazy(tables[0].coords.variables["run"]):
        return repeat_along_rows(values, lengths)

    ends = np.cumsum(lengths)
    rows = da.arange(ends[-1], chunks=step)
    lazy = rows.map_blocks(_names_at, names=tuple(names), ends=tuple(ends), meta=values[:0])
    return xr.Variable(ROW, lazy)


def _names_at(rows: np.ndarray, names: tuple[str, ...], ends: tuple[int, ...]) -> np.ndarray:
    """Return the name of the table that each row is in, given the row after each table's last."""
    return np.array(names, TEXT)[np.searchsorted(ends, rows, "right")]


def _column_gap(dtype: np.dtype) -> np.ndarray:
    """Return what a catalog has where it has no value: NaN, -1 for 64-bit IDs, or ""."""
    return nan_gap(dtype) if dtype.kind in "UOc" else missing_values(np.empty(0, dtype), ())
