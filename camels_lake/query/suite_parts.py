"""Splitting a result into its suites and volumes, and putting such parts together again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.coordinates import label_variable
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import natural_key, nbody_name

SUITE_DIMS = ("suite", "volume")

# The dimensions along which the parts may differ. Each gets the union of their labels.
_LABEL_DIMS = ("volume", "run", "snapshot", "start_snapshot", "set", "parameter")
_COUNTS = ("n_runs", "n_rows")


def suite_and_volume(part: xr.DataArray | xr.Dataset) -> tuple[str, str]:
    """Return the names of the one suite and volume of a result. One that is unknown is empty."""
    names = []
    for name in SUITE_DIMS:
        stated = str(part.attrs.get(name, ""))
        # `xr.concat` leaves the attributes of its first argument on all, so a coordinate wins.
        if name in part.coords and not part[name].ndim:
            label = str(part[name].item())
            listed = str(part.attrs.get(f"{name}s", stated)).partition(" / ")[0].split(", ")
            stated = nbody_name(label) if nbody_name(label) in listed else label
        names.append(stated)
    return names[0], names[1]


def split_suites(result: Any) -> list[Any]:
    """Return the part of a result that each suite and volume has, in the result's order.

    They may be dimensions, or coordinates along `row`, `run` or any other. Each part has them as
    scalar coordinates. Nothing is computed but those coordinates.
    """
    parts = [result]
    for name in SUITE_DIMS:
        parts = [piece for part in parts for piece in _split(part, name)[1]]
    return parts


def map_suites(result: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the part of each suite and volume, and join what it returns along them.

    Where it returns None, the joined result is NaN. If it does so for all, None is returned.
    """

    def map_along(names: Sequence[str], whole: Any) -> Any:
        """Split along the first of `names`, map each part along the rest, and join the results."""
        if not names:
            return function(whole)
        dim, parts = _split(whole, names[0])
        mapped = [map_along(names[1:], part) for part in parts]
        if dim is None:
            return mapped[0]
        found = [part for part in mapped if part is not None]
        if not found:
            return None
        blank = found[0].where(False)
        filled = [
            _with_label(blank if new is None else new, names[0], old[names[0]].item())
            for old, new in zip(parts, mapped, strict=True)
        ]
        return join_along(filled, dim)

    return map_along(SUITE_DIMS, result)


def join_along(parts: Sequence[Any], dim: str) -> Any:
    """Stack results along a new first dimension, of which each has a scalar coordinate or none.

    Runs, snapshots, sets and parameters that a part lacks are NaN in it. The parts' bins must be
    the same. Labels of runs get the new dimension, and so does any coordinate that differs.
    """
    labels = {
        name: _union([part[name].values.tolist() for part in parts], name)
        for name in _LABEL_DIMS
        if name in parts[0].dims and name in parts[0].coords
    }
    set_of_run = {}
    if "run" in labels and all("set" in part.coords for part in parts):
        for part in parts:
            set_of_run |= zip(part["run"].values.tolist(), part["set"].values.tolist(), strict=True)
        parts = [part.drop_vars("set") for part in parts]
    parts = [_reindexed(part, labels) for part in parts]
    coords: dict[Any, xr.Variable] = {}
    for name in dict.fromkeys(name for part in parts for name in part.coords):
        coords[name] = _joined_coordinate(name, parts, dim)
    if set_of_run:
        coords["set"] = label_variable("run", [set_of_run[run] for run in labels["run"]])
    joined = xr.concat(
        [part.drop_vars(list(part.coords)) for part in parts],
        dim,
        combine_attrs="drop_conflicts",
        **({"data_vars": "all"} if isinstance(parts[0], xr.Dataset) else {}),
    )
    for name in SUITE_DIMS:
        stated = dict.fromkeys(str(part.attrs[name]) for part in parts if name in part.attrs)
        if len(stated) > 1:
            joined.attrs[f"{name}s"] = ", ".join(stated)
    if "runs" in parts[0].attrs:
        joined.attrs["runs"] = "; ".join(dict.fromkeys(part.attrs["runs"] for part in parts))
    return joined.assign_coords(coords)


def _split(result: Any, name: str) -> tuple[str | None, list[Any]]:
    """Split a result by its coordinate `name`, and return a dimension to join along and the parts.

    The dimension is None if there is nothing to split.
    """
    if name not in result.coords or not result[name].ndim:
        return None, [result]
    labels = result[name].variable
    # If the names lie over several dimensions, as after concatenating twice, all but one repeat.
    for dim in labels.dims[::-1]:
        if labels.ndim > 1 and (labels == labels.isel({dim: 0})).all():
            labels = labels.isel({dim: 0})
    if labels.ndim > 1:
        raise UsageError(
            f"The coordinate `{name}` varies over {labels.dims}, but one dimension is expected. "
            f"Open the lake with a list, as in {name}=[...], instead of concatenating results."
        )
    (dim,) = labels.dims
    if dim not in (ROW, "run"):
        names = labels.values.tolist()
        return dim, [_with_label(result.isel({dim: n}), name, v) for n, v in enumerate(names)]
    parts = [_with_label(result.isel({dim: rows}), name, v) for v, rows in _rows_by_label(labels)]
    return name if len(parts) > 1 else None, parts or [result.drop_vars(name)]


def _rows_by_label(labels: xr.Variable) -> Iterator[tuple[str, slice | np.ndarray]]:
    """Yield each distinct label with its positions, which are a slice if they are consecutive."""
    codes, names = pd.factorize(labels.values)
    for code, name in enumerate(names):
        rows = np.flatnonzero(codes == code)
        is_range = rows[-1] - rows[0] + 1 == len(rows)
        yield str(name), slice(rows[0], rows[-1] + 1) if is_range else rows


def _with_label(part: Any, name: str, label: str) -> Any:
    """Return a part with a scalar suite or volume, and an attribute that agrees if it has one."""
    part = part.assign_coords({name: label_variable((), label)})
    if name in part.attrs:
        part = part.assign_attrs({name: suite_and_volume(part)[SUITE_DIMS.index(name)]})
    return part


def _union(lists: list[list[Any]], dim: str) -> list[Any]:
    """Return all the labels of some lists: in the order of one that has all, or else sorted.

    Only runs and snapshots are sorted. Other labels stay in the order in which they first occur.
    """
    union = list(dict.fromkeys(label for labels in lists for label in labels))
    if complete := [labels for labels in lists if len(set(labels)) == len(union)]:
        return complete[0]
    if dim == "run":
        return sorted(union, key=natural_key)
    return sorted(union) if dim.endswith("snapshot") else union


def _filler(name: object, dtype: np.dtype) -> Any:
    """Return what a coordinate holds where a part lacks it: NaN, or else 0, False or no text."""
    return 0 if name in _COUNTS else {"b": False, "U": "", "O": ""}.get(dtype.kind, np.nan)


def _reindexed(part: Any, labels: dict[str, list[Any]]) -> Any:
    """Return a part with exactly these labels along each dimension, and gaps for new ones."""
    new = {dim: names for dim, names in labels.items() if part[dim].values.tolist() != names}
    if not new:
        return part
    fillers = {name: _filler(name, coord.dtype) for name, coord in part.coords.items()}
    coords = {dim: label_variable(dim, names, part[dim].attrs) for dim, names in new.items()}
    return part.reindex(new, fill_value=fillers).assign_coords(coords)


def _joined_coordinate(name: object, parts: Sequence[Any], dim: str) -> xr.Variable:
    """Return one coordinate of the joined parts, which have been given the same labels."""
    found = [part[name].variable if name in part.coords else None for part in parts]
    first = next(variable for variable in found if variable is not None)
    labels_boxes = name == "redshift" or not set(first.dims).isdisjoint(_LABEL_DIMS)
    is_shared = name != dim and not labels_boxes and all(map(first.equals, found))
    if name in first.dims or is_shared:
        return first
    blank = xr.Variable((), _filler(name, first.dtype), first.attrs)
    variables = [blank if variable is None else variable for variable in found]
    sizes = {d: size for variable in variables for d, size in variable.sizes.items()}
    full = [variable.to_base_variable().set_dims(sizes) for variable in variables]
    joined = xr.Variable.concat(full, dim, combine_attrs="drop_conflicts")
    if joined.dtype.kind == "U":
        return label_variable(tuple(map(str, joined.dims)), joined.values, joined.attrs)
    return joined


def has_run(part: xr.DataArray | xr.Dataset) -> np.ndarray:
    """Return which runs of a part its suite and volume have, as a mask over `run`.

    A result over several suites lists the runs of all. One that a suite lacks has no parameters,
    and no redshift or values. Those are computed only for the runs without parameters.
    """
    numbers = [
        coord.values
        for name, coord in part.coords.items()
        if coord.dims == ("run",) and coord.dtype.kind == "f" and name != "redshift"
    ]
    known = np.isfinite(numbers).any(axis=0) if numbers else np.ones(part.sizes["run"], bool)
    if not known.all():
        doubtful = part.isel(run=~known)
        signs = [doubtful] if isinstance(doubtful, xr.DataArray) else list(doubtful.values())
        if "redshift" in part.coords and "run" in part["redshift"].dims:
            signs = [doubtful["redshift"]]
        found = [sign.variable.notnull() for sign in signs if "run" in sign.dims]
        known[~known] = np.any([f.any(set(f.dims) - {"run"}).values for f in found], axis=0)
    return known
