"""Splitting a result into the parts of its suites and volumes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.query.coordinates import label_variable
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import nbody_name

_NOT_PARAMETERS = ("redshift", "shot_noise")  # the other float coordinates along `run`


def suite_and_volume(part: xr.DataArray | xr.Dataset) -> tuple[str, str]:
    """Return the names of the one suite and volume of a result. One that is unknown is empty."""
    names = []
    for name in LIST_DIMS:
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
    for name in LIST_DIMS:
        parts = [piece for part in parts for piece in _split(part, name)]
    return parts


def _split(result: Any, name: str) -> list[Any]:
    """Split a result by its coordinate `name`, which is "suite" or "volume"."""
    if name not in result.coords or not result[name].ndim:
        return [result]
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
        return [_with_label(result.isel({dim: n}), name, v) for n, v in enumerate(names)]
    parts = [_with_label(result.isel({dim: rows}), name, v) for v, rows in _rows_by_label(labels)]
    return parts or [result.drop_vars(name)]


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
        part = part.assign_attrs({name: suite_and_volume(part)[LIST_DIMS.index(name)]})
    return part


def run_numbers(part: xr.DataArray | xr.Dataset, *, every: bool = False) -> dict[str, np.ndarray]:
    """Return the seeds and parameters of the runs of one suite and volume, by name.

    A lazy coordinate may be part of the result, whose data it would read. So unless `every` one is
    asked for, only the seed and the main cosmological parameters are computed.
    """
    return {
        str(name): coord.values
        for name, coord in part.coords.variables.items()
        if coord.dims == ("run",) and coord.dtype.kind == "f" and name not in _NOT_PARAMETERS
        if every or coord.chunks is None or name in ("seed", "Omega0", "sigma8")
    }


def has_run(part: xr.DataArray | xr.Dataset) -> np.ndarray:
    """Return which runs of a part its suite and volume have, as a mask over `run`.

    A result over several suites lists the runs of all. One that a suite lacks has no parameters,
    and no redshift or values. Those are computed only for the runs without parameters.
    """
    numbers = list(run_numbers(part).values())
    known: Any = np.isfinite(numbers).any(axis=0) if numbers else np.ones(part.sizes["run"], bool)
    if not known.all():
        doubtful = part.isel(run=~known)
        signs = [doubtful] if isinstance(doubtful, xr.DataArray) else list(doubtful.values())
        if "redshift" in part.coords and "run" in part["redshift"].dims:
            signs = [doubtful["redshift"]]
        found = [sign.variable.notnull() for sign in signs if "run" in sign.dims]
        known[~known] = np.any([f.any(set(f.dims) - {"run"}).values for f in found], axis=0)
    return known
